"""The local Lipschitz constant, estimated as in Yang et al. 2020."""

import torch
from torch import Tensor

from benchbench._perturb.attacks.pgd import Model, gradient_of, project, steepest

_START_DEVIATION = 0.001
_OFFSET = 1e-6


def local_lipschitz(
    model: Model, images: Tensor, noise: Tensor, *, eps: float, steps: int, step_size: float
) -> Tensor:
    """Return a lower bound on each image's local Lipschitz constant within eps.

    The constant is the largest ratio of the L1 change in the logits to the L-infinity change in the pixels.
    `noise` is standard normal, and sets where the search starts.
    """
    with torch.no_grad():
        clean = model(images)

    def ratio(moved: Tensor) -> Tensor:
        # A class that the model has no output for is at minus infinity on both sides.
        change = (model(moved) - clean).masked_fill(clean == -torch.inf, 0)
        return change.abs().sum(1) / (images - moved + _OFFSET).abs().flatten(1).amax(1)

    moved = project(images + _START_DEVIATION * noise, images, eps, "linf")
    for _ in range(steps):
        moved = project(moved + step_size * steepest(gradient_of(ratio, moved), "linf"), images, eps, "linf")
    with torch.no_grad():
        return ratio(moved)
