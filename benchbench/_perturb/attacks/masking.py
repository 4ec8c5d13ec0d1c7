"""Tests for masked gradients, which cannot guide an attack (Athalye et al. 2018)."""

import torch
from torch import Tensor

from benchbench._perturb.attacks.pgd import Model, gradient_of, log_odds_against, pgd

_UNBOUNDED_STEPS = 30
_UNBOUNDED_STEP_SIZE = 0.05


def gradient_sizes(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """Return the largest magnitude in each image's gradient, or NaN if any entry is NaN."""
    gradient = gradient_of(lambda pixels: log_odds_against(model(pixels), labels), images)
    return gradient.abs().flatten(1).amax(1)


def survives_any_eps(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """Return which images stay correct under PGD with no bound. With useful gradients, none should."""
    survives = torch.ones_like(labels, dtype=torch.bool)
    for _ in range(_UNBOUNDED_STEPS):
        images = pgd(model, images, labels, eps=1, steps=1, step_size=_UNBOUNDED_STEP_SIZE, start=images)
        with torch.no_grad():
            is_right = model(images).argmax(1) == labels
        survives[survives.clone()] = is_right
        images, labels = images[is_right], labels[is_right]
        if not len(labels):
            break
    return survives
