"""Training's randomness depends only on the seed and the place in the run, so none of it needs saving."""

import random

import numpy as np
import torch

from benchbench._perturb.seeds import seed_for


def seed_at(seed: int, *place: object) -> int:
    return seed_for(seed, "training", " ".join(map(str, place)))


def reseed(seed: int, device: torch.device | None = None) -> None:
    """timm's augmentations and dropout draw from the global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
