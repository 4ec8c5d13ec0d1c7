"""Tests of whether a model's gradients can guide an attack at all (Athalye et al. 2018)."""

import torch
from torch import Tensor

from benchbench._perturb.attacks.pgd import Model, gradient_of, log_odds_against, pgd

_UNBOUNDED_STEPS = 30
_UNBOUNDED_STEP_SIZE = 0.05


def gradient_sizes(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """The largest entry of each image's gradient; NaN if any entry is."""
    gradient = gradient_of(lambda pixels: log_odds_against(model(pixels), labels), images)
    return gradient.abs().flatten(1).amax(1)


def survives_any_eps(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    """Free to change every pixel at will, a working attack breaks an image within a few steps."""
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
