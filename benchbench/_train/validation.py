"""Clean accuracy on the held-out images, measured during training."""

import math
from contextlib import closing
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import Geometry
from benchbench._data.decode.pixels import framed
from benchbench._models.sources.trained import TrainingCard
from benchbench._results.schema import ModelInfo
from benchbench._stats.intervals import wilson
from benchbench._train.data.loader import BatchLoader, BatchRequest, Views
from benchbench._train.metrics_log import MetricsRow
from benchbench._train.step import Diverged
from benchbench._train.trainer import Trainer


def _one_view(geometry: Geometry, image: Image.Image) -> NDArray[np.uint8]:
    return framed(image, geometry)[None]


def standard_view(benchmark: Benchmark, card: TrainingCard) -> Views:
    """Return the transform that resizes and crops a held-out image as `eval` does."""
    model = ModelInfo(arch=card.arch, sha256="", parameters=0, **card.preprocessing)
    # A training that an earlier release began keeps the pixels of its curve.
    preprocess = benchmark.preprocess_for(None if card.exif else "standard", model)
    return partial(_one_view, benchmark.geometry(Condition(), model, preprocess))


def validate(trainer: Trainer, loader: BatchLoader, batch_size: int) -> MetricsRow:
    """Return the held-out loss, and top-1 with its interval. Each image counts once over all ranks."""
    ranks, images = trainer.group.ranks, len(loader.dataset)
    own = np.arange(ranks.index, images, ranks.count)
    requests = [BatchRequest(own[start : start + batch_size]) for start in range(0, len(own), batch_size)]
    sums = torch.zeros(2, device=trainer.group.device)
    with trainer.eval_mode(), torch.no_grad(), closing(loader.micro_batches(requests)) as micro_batches:
        for micro_batch in micro_batches:
            logits = trainer.logits(micro_batch.images)
            sums[0] += functional.cross_entropy(logits, micro_batch.labels, reduction="sum")
            sums[1] += (logits.argmax(1) == micro_batch.labels).sum()
    loss, correct = map(sum, zip(*ranks.gather(sums.tolist()), strict=True))
    if not math.isfinite(loss):
        raise Diverged(f"the validation loss is {loss}")
    top1 = wilson(correct / images, images)
    return {
        "val_loss": loss / images,
        "val_top1": 100 * top1.value,
        "val_top1_low": 100 * top1.low,
        "val_top1_high": 100 * top1.high,
    }
