"""What every other package may use: errors, notices, wording, users' files, the device and other ranks."""
