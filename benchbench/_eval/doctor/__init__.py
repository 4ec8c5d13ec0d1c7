"""The checks of `benchbench doctor`, which hold a device to the CPU on generated inputs."""
