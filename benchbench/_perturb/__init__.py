"""Perturbations of pixels, after resizing and cropping and before normalisation."""
