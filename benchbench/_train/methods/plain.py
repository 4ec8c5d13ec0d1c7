"""Ordinary training, which is also the base class of the other methods."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from torch import Tensor

from benchbench._train.augment import batches
from benchbench._train.data.loader import MicroBatch
from benchbench._train.schedule import Schedule
from benchbench._train.trainer import Trainer

Steps = Callable[[], Generator[list[MicroBatch], None, None]]


class PlainTraining:
    """Training on the augmented images as they are. Other methods override its hooks.

    Each step calls `before_passes`, then `inputs` for every micro-batch, then `after_passes`. `state` and
    `restore` carry a method's own state through the checkpoint.
    """

    def __init__(self, trainer: Trainer, schedule: Schedule) -> None:
        self.trainer = trainer
        self.augment = schedule.recipe.augment

    def before_epoch(self, epoch: int, extra_steps: Steps) -> None:
        """Prepare for an epoch, counted from 0. `extra_steps` yields batches outside the schedule."""

    def before_passes(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Prepare for a step, before the classifier's forward passes."""

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Turn images in 0..1 and their labels into the network's inputs and its soft targets."""
        return batches.mix(self.normalise_and_erase(images), self.targets(labels), self.augment)

    def after_passes(self) -> None:
        """Finish a step, when the gradients are complete and before the classifier is updated."""

    def diagnostics(self, examples: Callable[[], Tensor]) -> dict[str, float]:
        """Return the method's own columns for a row of the log. `examples` gives a few held-out images."""
        return {}

    def state(self) -> dict[str, Any]:
        """Return what the checkpoint must hold for this method."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned."""

    def normalise_and_erase(self, images: Tensor) -> Tensor:
        """Normalise images in 0..1, then apply random erasing."""
        return batches.erase(self.trainer.normalised(images), self.augment)

    def targets(self, labels: Tensor) -> Tensor:
        """Return the labels as smoothed class distributions."""
        return batches.soft_targets(labels, self.trainer.classes, self.augment)
