"""Benchmarks that use the model's gradients to search for the worst perturbation of each image."""
