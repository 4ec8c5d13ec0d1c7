"""The random seeds of training.

Every random draw depends only on the recipe's seed and the position in the run, so a checkpoint needs no
generator state. Changing the words that callers pass as `place` would change the trained weights.
"""

import random

import numpy as np
import torch

from benchbench._perturb.seeds import seed_for


def seed_at(seed: int, *place: object) -> int:
    """Return the seed for one position in the run, such as ("order", epoch)."""
    return seed_for(seed, "training", " ".join(map(str, place)))


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, which timm's augmentations and dropout use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    if device is None or device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
