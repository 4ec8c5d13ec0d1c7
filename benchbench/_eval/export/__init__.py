"""Export of a corrupted copy of a clean set, for `benchbench data corrupt`."""
