"""This package holds a device to the CPU on inputs that it makes, for `benchbench doctor`."""
