"""One optimiser step, for any training method."""

import math
from collections.abc import Sequence

import torch

from benchbench._core.device import tf32
from benchbench._train.augment import batches
from benchbench._train.data.loader import MicroBatch
from benchbench._train.methods.plain import PlainTraining
from benchbench._train.seeds import reseed
from benchbench._train.trainer import Trainer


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
        inputs, targets = method.inputs(batches.perturb(micro_batch.images, augment), micro_batch.labels)
        with trainer.accumulating(is_last=micro_batch is micro_batches[-1]):
            loss = batches.loss(trainer.training_logits(inputs), targets, augment) / len(micro_batches)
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
