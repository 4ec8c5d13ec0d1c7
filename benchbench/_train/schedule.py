"""The division of a recipe's epochs into steps, with each step's images, learning rate and seeds.

Every random draw depends only on the recipe's seed and the position in the run, so a checkpoint needs no
generator state. Changing the words that callers pass as `place` would change the trained weights.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted
from benchbench._perturb.seeds import seed_for
from benchbench._train.recipe import Recipe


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


@dataclass(frozen=True)
class Schedule:
    """A recipe's steps on a training set that has `images` images."""

    recipe: Recipe
    images: int

    def __post_init__(self) -> None:
        if self.images < self.recipe.batch_size:
            raise BenchbenchError(
                f"There are {counted(self.images, 'training image')}, fewer than one batch of "
                f"{self.recipe.batch_size:,}. Add --set batch_size=N."
            )

    @property
    def steps_per_epoch(self) -> int:
        """The number of whole batches in an epoch. The remainder is dropped."""
        return self.images // self.recipe.batch_size

    @property
    def steps(self) -> int:
        """The number of steps in all epochs, ignoring max_steps."""
        return self.recipe.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        """The step at which to stop.

        max_steps ends a run early without changing its learning rates, so that it can continue later.
        """
        return min(self.steps, self.recipe.max_steps or self.steps)

    def lr(self, step: int) -> float:
        """Return the learning rate at `step`: a linear warm-up, then a cosine decay.

        It changes at every step, whereas DeiT's script changes it once an epoch.
        """
        settings = self.recipe.optimiser
        scale = self.recipe.batch_size / settings.lr_batch_size if settings.lr_batch_size else 1
        peak = settings.lr * scale
        start, end = (
            lr * (scale if settings.scale_ends else 1) for lr in (settings.warmup_lr, settings.final_lr)
        )
        warmup = round(settings.warmup_epochs * self.steps_per_epoch)
        if step < warmup:
            return start + (peak - start) * step / warmup
        done = (step - warmup) / max(1, self.steps - 1 - warmup)
        return end + (peak - end) * (1 + math.cos(math.pi * done)) / 2

    def batches(self, *epoch: object) -> NDArray[np.int64]:
        """Return an epoch's shuffled image indices, with one row for each step."""
        order = np.random.default_rng(seed_at(self.recipe.seed, "order", *epoch)).permutation(self.images)
        repeats = self.recipe.augment.repeats
        shown = np.repeat(order[: math.ceil(self.images / repeats)], repeats)
        return shown[: self.steps_per_epoch * self.recipe.batch_size].reshape(self.steps_per_epoch, -1)


def check_split(recipe: Recipe, ranks: int) -> None:
    """Refuse a batch size that does not divide into micro-batches that the method can use."""
    passes = ranks * recipe.accumulate
    size, left = divmod(recipe.batch_size, passes)
    split = (
        f"A batch of {recipe.batch_size:,} over {counted(ranks, 'rank')} with accumulate={recipe.accumulate}"
    )
    if left:
        raise BenchbenchError(f"{split} does not split evenly. Make batch_size a multiple of {passes}.")
    shown = size * (2 if recipe.ant.duplicate else 1)
    if recipe.uses_ant and (shown % 2 or shown < 4):
        raise BenchbenchError(
            f"{split} leaves {size} in a micro-batch. ANT cannot split that 50/30/20 into clean images, "
            f"current noise and earlier noise. Make batch_size a multiple of {2 * passes}, "
            f"and at least {4 * passes}."
        )
