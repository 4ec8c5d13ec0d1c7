"""Perturbations that are chosen against one model. All act on N x 3 x H x W floats in 0..1."""
