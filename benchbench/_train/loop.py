"""The training loop, which takes steps, logs, validates and saves."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn import functional

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.geometry import Geometry
from benchbench._core.device import is_out_of_memory
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.progress import display
from benchbench._core.temporary import handling_signals
from benchbench._core.text import printable
from benchbench._data.decode.pixels import framed
from benchbench._data.index import evenly
from benchbench._models.sources.trained import TrainingCard
from benchbench._results.schema import ModelInfo
from benchbench._stats.intervals import wilson
from benchbench._train.checkpoint import CHECKPOINT_FILE, TrainingState
from benchbench._train.loader import BatchLoader, BatchRequest, MicroBatch, Views
from benchbench._train.metrics_log import MetricsRow, write_plots
from benchbench._train.schedule import Schedule
from benchbench._train.step import Diverged, take_step
from benchbench._train.trainer import Trainer

SHOWN_IMAGES = 8
_SECONDS_BETWEEN_PLOTS = 60


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets. A second signal stops at once.

    The first one only asks, because a step that is cut in two could not be saved.
    """
    asked = threading.Event()

    def ask(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    with handling_signals(ask, signal.SIGINT, signal.SIGTERM):
        yield asked


def _example_images(held_out: BatchLoader) -> Tensor:
    """Return the few held-out images, in 0..1, on which a generator's noise is shown and measured."""
    positions = evenly(len(held_out.dataset), SHOWN_IMAGES)
    pixels = np.concatenate([held_out.views(held_out.dataset.image(position)) for position in positions])
    return torch.from_numpy(pixels).to(held_out.group.device).permute(0, 3, 1, 2) / 255


def plot_training(training: TrainingState, held_out: BatchLoader, folder: Path) -> None:
    """Write the plots of a training as it now stands."""
    clean, title = _example_images(held_out), f"{printable(training.card.name)} after {training.step:,} steps"
    write_plots(training.metrics_log, clean, training.method.noisy_examples(clean), title, folder)


def describe_validation(row: MetricsRow) -> str:
    """Return a row's held-out top-1 and its interval as a phrase."""
    return (
        f"held-out top-1 of {row['val_top1']:.2f} ({row['val_top1_low']:.2f} to {row['val_top1_high']:.2f})"
    )


@dataclass
class Loop:
    """The loop that trains from the state's current step to the schedule's last step."""

    training: TrainingState
    schedule: Schedule
    loader: BatchLoader
    held_out: BatchLoader
    folder: Path
    quiet: bool

    def __post_init__(self) -> None:
        self._is_first = self.loader.group.ranks.is_first
        self._examples = cache(partial(_example_images, self.held_out))
        self._drawn_at = time.monotonic()
        self._saved_step, self._saved_at = self.training.step, time.monotonic()

    def run(self) -> None:
        """Train to the end. Divergence and lack of memory become errors that say what to change."""
        try:
            self._run()
        except Diverged as error:
            raise BenchbenchError(
                f"Training diverged after step {self.training.step:,}: {error}. "
                f"{self.folder / CHECKPOINT_FILE} still holds step {self._saved_step:,}. Resume with --set "
                "precision=fp32, or start again with a lower optimiser.lr or with optimiser.clip_norm."
            ) from None
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise BenchbenchError(
                f"Training on {self.loader.group.device} ran out of memory. Add --set accumulate="
                f"{2 * self.training.recipe.accumulate}, which halves each micro-batch but not the batch "
                f"({describe(error, 160)})."
            ) from None

    def _run(self) -> None:
        training, last = self.training, self.schedule.last_step
        first, started = training.step, time.monotonic()
        bar = nullcontext(lambda *_: None) if self.quiet else display(printable(training.card.name))
        with (
            _stop_requests() as asked,
            bar as show,
            closing(self.loader.steps(self.schedule, first)) as steps,
        ):
            while training.step < last:
                began = time.monotonic()
                loss = self._step(next(steps))
                training.metrics_log.add_step(loss, time.monotonic() - began)
                pace = (time.monotonic() - started) / (training.step - first)
                show(training.step, last, self._status(loss, pace))
                self._record()
                if self.loader.group.any(asked.is_set()):
                    self._save()
                    # Wait for the save, because torchrun ends all ranks as soon as one exits.
                    self.loader.group.ranks.gather(None)
                    raise KeyboardInterrupt

    def _step(self, micro_batches: list[MicroBatch]) -> float:
        training = self.training
        epoch, within = divmod(training.step, self.schedule.steps_per_epoch)
        if not within:
            training.method.before_epoch(
                epoch, partial(self.loader.steps, self.schedule, 0, f"spare {epoch}")
            )
        loss = take_step(training.trainer, training.method, micro_batches, self.schedule.lr(training.step))
        training.step += 1
        return loss

    def _status(self, loss: float, pace: float) -> str:
        step, last = self.training.step, self.schedule.last_step
        rate, left = self.training.recipe.batch_size / pace, timedelta(seconds=round((last - step) * pace))
        return f"step {step:,}/{last:,}, loss {loss:.3f}, {rate:,.0f} images/s, {left} left"

    def _record(self) -> None:
        """Log, validate, save and plot, if each is due after this step."""
        training, schedule, recipe = self.training, self.schedule, self.training.recipe
        step, metrics_log = training.step, training.metrics_log
        validates = step % schedule.steps_per_epoch == 0 or step == schedule.last_step
        if validates or step % recipe.log_every == 0:
            size = recipe.batch_size // (self.loader.group.ranks.count * recipe.accumulate)
            scores = _validate(training.trainer, self.held_out, size) if validates else {}
            scores |= training.method.diagnostics(self._examples)
            row = metrics_log.add_row(
                step=step, epoch=step / schedule.steps_per_epoch, lr=schedule.lr(step - 1), **scores
            )
            if validates and not self.quiet:
                where = f"epoch {row['epoch']:.4g}/{recipe.epochs}: loss {row['loss']:.3f}"
                print(f"{where}, {describe_validation(row)}", file=sys.stderr, flush=True)
            if self._is_first:
                metrics_log.write(self.folder)
        if validates or time.monotonic() - self._saved_at >= 60 * recipe.save_minutes:
            self._save()
        is_due = step == schedule.last_step or time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_PLOTS
        if validates and is_due and self._is_first:
            plot_training(training, self.held_out, self.folder)
            self._drawn_at = time.monotonic()

    def _save(self) -> None:
        if self._is_first:
            self.training.save(self.folder / CHECKPOINT_FILE)
        self._saved_step, self._saved_at = self.training.step, time.monotonic()


def _one_view(geometry: Geometry, image: Image.Image) -> NDArray[np.uint8]:
    return framed(image, geometry)[None]


def standard_view(benchmark: Benchmark, card: TrainingCard) -> Views:
    """Return the transform that resizes and crops a held-out image as `eval` does."""
    model = ModelInfo(arch=card.arch, sha256="", parameters=0, **card.preprocessing)
    # A training that an earlier release began keeps the pixels of its curve.
    preprocess = benchmark.source.preprocess_for(None if card.exif else "standard", model)
    return partial(_one_view, benchmark.source.geometry(model, preprocess))


def _validate(trainer: Trainer, loader: BatchLoader, batch_size: int) -> MetricsRow:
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
