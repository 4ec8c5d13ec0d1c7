"""These modules put a loaded model on a device and check how it must be run."""
