"""What a run executes on: the device, the CPU and the other processes."""
