"""One optimiser step, and the hooks by which a training method changes it."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchbench._core.device import tf32
from benchbench._models.sources.trained import Collapse
from benchbench._train import augment_batches
from benchbench._train.loader import MicroBatch
from benchbench._train.schedule import Schedule, reseed
from benchbench._train.trainer import Trainer

Steps = Callable[[], Generator[list[MicroBatch], None, None]]


class PlainTraining:
    """Training on the augmented images as they are. Other methods override its hooks.

    Each step calls `before_passes`, then `inputs` for every micro-batch, then `after_passes`. `state` and
    `restore` carry a method's own state through the checkpoint.
    """

    collapse: Collapse | None = None
    """What `diagnostics` last measured of a collapsed generator, for the checkpoint's card."""

    def __init__(self, trainer: Trainer, schedule: Schedule) -> None:
        self.trainer, self.recipe, self.augment = trainer, schedule.recipe, schedule.recipe.augment

    def before_epoch(self, epoch: int, extra_steps: Steps) -> None:
        """Prepare for an epoch, counted from 0. `extra_steps` yields batches outside the schedule."""

    def before_passes(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Prepare for a step, before the classifier's forward passes."""

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Turn images in 0..1 and their labels into the network's inputs and its soft targets."""
        return augment_batches.mix(self.normalise_and_erase(images), self.targets(labels), self.augment)

    def after_passes(self) -> None:
        """Finish a step, when the gradients are complete and before the classifier is updated."""

    def diagnostics(self, examples: Callable[[], Tensor]) -> dict[str, float]:
        """Return the method's own columns for a row of the log. `examples` gives a few held-out images."""
        return {}

    def noisy_examples(self, images: Tensor) -> Tensor | None:
        """Return the images under the noise that the method has learnt, if it has any, for noise.png."""
        return None

    def state(self) -> dict[str, Any]:
        """Return what the checkpoint must hold for this method."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned."""

    def normalise_and_erase(self, images: Tensor) -> Tensor:
        """Normalise images in 0..1, then apply random erasing."""
        return augment_batches.erase(self.trainer.normalised(images), self.augment)

    def targets(self, labels: Tensor) -> Tensor:
        """Return the labels as smoothed class distributions."""
        return augment_batches.soft_targets(labels, self.trainer.classes, self.augment)


class Diverged(ArithmeticError):
    """The error for a loss, gradient or weight that is no longer finite. Its message says which."""


# The forward pass alone would leave TF32 on in backward passes and in the noise generator. Wrapping the step
# in `arithmetic` would not do, because autocast keeps its cast weights until its outermost block ends.
@tf32(False)
def take_step(
    trainer: Trainer, method: PlainTraining, micro_batches: Sequence[MicroBatch], lr: float
) -> float:
    """Accumulate gradients over the micro-batches, update the weights, and return the ranks' mean loss."""
    device, augment = trainer.group.device, method.augment
    method.before_passes(micro_batches)
    total = torch.zeros((), device=device)
    for micro_batch in micro_batches:
        reseed(micro_batch.seed, device)
        inputs, targets = method.inputs(
            augment_batches.perturb(micro_batch.images, augment), micro_batch.labels
        )
        with trainer.accumulating(is_last=micro_batch is micro_batches[-1]):
            loss = augment_batches.loss(trainer.training_logits(inputs), targets, augment) / len(
                micro_batches
            )
            trainer.scaler.scale(loss).backward()
        total += loss.detach()
    trainer.group.average([total])
    mean_loss, norm = torch.stack([total, trainer.clip()]).tolist()
    if not math.isfinite(mean_loss):
        raise Diverged(f"the loss is {mean_loss}")
    # A scaler probes for the largest scale, so it expects some overflows and skips those steps.
    if not (math.isfinite(norm) or trainer.scaler.is_enabled()):
        raise Diverged(f"the gradient is {norm}")
    method.after_passes()
    trainer.update(lr)
    return float(mean_loss)
