"""Placement of a loaded model on a device, and the checks of how it must be run."""
