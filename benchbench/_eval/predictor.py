"""One model's passes over full batches, and the audit's second passes, without waiting for the device."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.device import Download, rows_at, to_device
from benchbench._core.errors import log
from benchbench._core.notices import warn
from benchbench._eval.audit import differing_logits
from benchbench._eval.device_model import DeviceModel, ForwardFailed
from benchbench._eval.job import Evaluator, Job, ModelInput, lacking_rows
from benchbench._eval.speedups import Runner
from benchbench._eval.stored_rows import Columns, RowKeys
from benchbench._eval.tuning import Tuner
from benchbench._results.rows import Check

_NOT_FINITE = -1.0
"""The margin of logits that overflowed. It is under any threshold."""

_TOP = 5
_WIDEST = 1e30
# Logits are read many batches at a time, which spreads the fixed costs of that.
_READING_LOGITS = 2_000_000
_READING_ROWS = 2048
_READING_SECONDS = 0.5
# Pixels stay on the device until it is known which of them must run again.
_MAX_HELD_BYTES = 512 << 20
_FIRST_RERUN = 8


_Held = tuple[NDArray[np.intp], Tensor]
"""The positions of some unread rows, and their pixels."""


def joined(parts: Sequence[ModelInput]) -> ModelInput:
    """Return the images of all the parts, in their order."""
    if len(parts) == 1:
        return parts[0]
    logits = [part.logits for part in parts if part.logits is not None]
    keys, pixels = np.concatenate([part.keys for part in parts]), torch.cat([part.pixels for part in parts])
    return ModelInput(keys, pixels, torch.cat(logits) if logits else None)


class Predictor(Evaluator):
    """A job's queue of images, which it runs in full batches and records as rows.

    With a `fast` runner, audited rows and near ties join a second queue, for the `plain` one.
    """

    def __init__(
        self, job: Job, plain: Runner, fast: Runner | None, max_rerun_share: float, jobs: int = 1
    ) -> None:
        """Take as `jobs` the number that share the device's memory."""
        self._most_bytes = _MAX_HELD_BYTES // max(jobs, 2)
        self._job, self._plain, self._fast, self._max_rerun_share = job, plain, fast, max_rerun_share
        self._is_half = bool(fast and fast.speedups.half)
        self._device = plain.model.device
        self._reader = LogitReader(job.benchmark, self._device)
        outputs = len(job.benchmark.class_map.outputs)
        self._most_rows = min(_READING_ROWS, _READING_LOGITS // outputs)
        # One buffer, since many small tensors among the activations would fragment the heap.
        rows = self._most_rows + max(plain.batch.size, fast.batch.size if fast else 0)
        self._logits = torch.empty(rows, outputs, dtype=torch.float32, device=self._device)
        self._waiting: list[ModelInput] = []
        self._doubted: list[ModelInput] = []
        self._due = _FIRST_RERUN
        """How many rows the second queue needs before it runs."""
        self._unread: list[RowKeys] = []
        """The rows whose logits are in the buffer."""
        self._unread_rows = self._held_bytes = 0
        self._held: list[_Held] = []
        self._read_at = time.monotonic()
        self._downloads: deque[tuple[Download, Callable[[dict[str, NDArray[Any]]], None]]] = deque()

    @classmethod
    def prepare(cls, model: DeviceModel, benchmark: str, tuner: Tuner, rows: int) -> DeviceModel:
        tuner.compile_early(model, rows)
        return model

    @classmethod
    def start(cls, jobs: Sequence[Job], stack: ExitStack, sharing: int) -> list[Self]:
        model, tuner = jobs[0].model, jobs[0].tuner
        choice = tuner.choose(model, lacking_rows(jobs)) if jobs[0].may_speed_up else tuner.plain
        plain, fast = stack.enter_context(tuner.runners(model, choice, pads=tuner.is_long()))
        return [cls(job, plain, fast, choice.max_rerun_share, sharing) for job in jobs]

    def add(self, images: ModelInput) -> None:
        """Queue some images, and run the model once they fill a batch."""
        self._waiting.append(images)
        if sum(map(len, self._waiting)) >= (self._fast or self._plain).batch.size:
            self._run(keeping_rest=True)
        if self._waiting:
            last = self._waiting[-1]
            self._waiting[-1] = ModelInput(last.keys, self._kept(last.pixels))

    def finish(self) -> None:
        """Run the model on what is still queued, and record everything."""
        if self._waiting:
            self._run(keeping_rest=False)
        self.flush()
        self._rerun(keeping_rest=False)
        self.flush()

    def flush(self) -> None:
        """Record what the model has answered so far."""
        self._read_logits()
        self._receive(leaving=0)

    def _kept(self, pixels: Tensor) -> Tensor:
        """Copy the pixels on a CPU, where they may be a view of the loader's ring."""
        return pixels.clone() if self._device.type == "cpu" else pixels

    def _run(self, *, keeping_rest: bool) -> None:
        images, self._waiting = joined(self._waiting), []
        while len(images) >= ((self._fast or self._plain).batch.size if keeping_rest else 1):
            logits = self._forward(images.pixels)
            batch, images = images[: len(logits)], images[len(logits) :]
            self._logits[self._unread_rows : self._unread_rows + len(batch)] = logits
            if self._fast:
                self._hold(batch, logits)
            self._unread.append(batch.keys)
            self._unread_rows += len(batch)
            is_full = self._unread_rows >= self._most_rows or self._held_bytes >= self._most_bytes
            if is_full or time.monotonic() - self._read_at >= _READING_SECONDS:
                self._read_logits()
                # In a long run on a GPU, waiting for the latest would leave the device without work.
                self._receive(leaving=int(self._plain.batch.pads))
        self._waiting = [images] if len(images) else []

    def _hold(self, batch: ModelInput, logits: Tensor) -> None:
        """Keep the pixels that may have to run again."""
        places = np.arange(len(batch))
        if self._device.type == "cpu" and not self._is_half:
            # There, holding pixels costs a copy, and looking at logits costs no wait.
            places = places[batch.keys["is_audited"] | ~np.isfinite(logits.sum(1).numpy())]
        if len(places):
            self._held.append((self._unread_rows + places, self._kept(rows_at(batch.pixels, places))))
            self._held_bytes += self._held[-1][1].nbytes

    def _forward(self, pixels: Tensor) -> Tensor:
        job, name = self._job, self._plain.model.classifier.name
        if self._fast and job.tuner.has_failed:
            self._go_on_plainly()
        if self._fast and job.audit.near_share > self._max_rerun_share:
            log.info("%s has too many near ties for fp16 to pay, so it goes on in fp32.", name)
            self._go_on_plainly()
        if self._fast:
            try:
                return self._fast(pixels)
            except ForwardFailed as error:
                warn(f"{name} fails with {self._fast.speedups} ({error.cause}), so it runs without.")
                self._go_on_plainly()
        return self._plain(pixels)

    def _go_on_plainly(self) -> None:
        self._read_logits()
        self._fast = None

    def _labels(self, keys: RowKeys) -> Tensor:
        return to_device(keys["label"].astype(np.int64), self._device)

    def _read_logits(self) -> None:
        """Start to bring the unread rows' columns to the host."""
        if self._unread:
            keys, logits = np.concatenate(self._unread), self._logits[: self._unread_rows]
            labels = self._labels(keys)
            columns, then = self._reader.columns(logits, labels), partial(self._job.record, keys)
            if self._fast:
                columns |= self._reader.margins(logits, labels) if self._is_half else {}
                then = partial(self._sort_out, keys, logits.clone(), self._held)
            self._downloads.append((Download(columns, self._device), then))
        self._unread, self._held, self._unread_rows, self._held_bytes = [], [], 0, 0
        self._read_at = time.monotonic()

    def _receive(self, *, leaving: int) -> None:
        while len(self._downloads) > leaving:
            download, then = self._downloads.popleft()
            then(download.arrived())
        self._job.save_if_due()

    def _sort_out(self, keys: RowKeys, logits: Tensor, held: list[_Held], columns: Columns) -> None:
        """Record the rows that stand, and queue the others for the untouched model."""
        is_doubted = keys["is_audited"] | np.isnan(columns["confidence"])
        if self._is_half:
            is_doubted |= columns["margin"] < self._job.audit.threshold
        columns = {**columns, "check": np.full(len(keys), Check.UNCHECKED, np.int8)}
        self._job.record(keys[~is_doubted], {name: column[~is_doubted] for name, column in columns.items()})
        doubted, parts = np.flatnonzero(is_doubted), []
        for places, pixels in held:
            if len(own := np.flatnonzero(is_doubted[places])):
                parts.append(rows_at(pixels, own))
        if parts:
            self._doubted.append(
                ModelInput(keys[doubted], torch.cat(parts), rows_at(logits, doubted).clone())
            )
            # A CPU loses little on a short batch, and so in fp32 it finishes whole batches in their order.
            self._rerun(keeping_rest=self._is_half or self._plain.batch.pads)

    def _rerun(self, *, keeping_rest: bool) -> None:
        if sum(map(len, self._doubted)) < (min(self._due, self._plain.batch.size) if keeping_rest else 1):
            return
        # The first batches are short, since a full one of audited rows would take 50,000 images to gather.
        keeping_rest, self._due = (
            keeping_rest and self._due >= self._plain.batch.size,
            min(4 * self._due, self._plain.batch.size),
        )
        images, self._doubted = joined(self._doubted), []
        while len(images) >= (self._plain.batch.size if keeping_rest else 1):
            exact = self._plain(images.pixels).clone()
            batch, images = images[: len(exact)], images[len(exact) :]
            assert batch.logits is not None
            labels = self._labels(batch.keys)
            # In fp32 an audited row keeps its own digits, so that a resumed run ends as an unbroken one does.
            columns = self._reader.columns(exact if self._is_half else batch.logits, labels)
            columns |= self._reader.margins(batch.logits, labels, exact) if self._is_half else {}
            download = Download(columns | {"found": batch.logits, "expected": exact}, self._device)
            self._downloads.append((download, partial(self._judge, batch.keys)))
        self._doubted = [images] if len(images) else []

    def _judge(self, keys: RowKeys, columns: dict[str, NDArray[Any]]) -> None:
        """Record rows that both runners have computed, and fail the audit if they differ."""
        found, expected, model = columns.pop("found"), columns.pop("expected"), self._plain.model
        check = np.where(keys["is_audited"], Check.AUDITED, Check.RERUN).astype(np.int8)
        # fp16 may overflow, and only the audited rows are a fair sample of its errors.
        is_judged = keys["is_audited"] & (columns["margin"] != _NOT_FINITE) if self._is_half else check > 0
        if len(judged := np.flatnonzero(is_judged)):
            precision = "fp16" if self._is_half else model.precision
            differs = differing_logits(
                found[judged], expected[judged], precision, are_probabilities=model.gives_probabilities
            )
            check[judged[differs]] = Check.FAILED
        if (check == Check.FAILED).any():
            self._job.tuner.has_failed = True
            exact = self._reader.columns(to_device(expected, self._device), self._labels(keys))
            columns |= Download(exact, self._device).arrived()
        self._job.record(keys, columns | {"check": check})


class LogitReader:
    """A converter of logits to columns, on the device. Predictions index all classes, also under a mask."""

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        self._scorer, self._pooling, classes = benchmark.scorer, benchmark.pooling, benchmark.class_map
        self._mask = None if (mask := classes.mask) is None else torch.tensor(mask, device=device)
        self._groups = [torch.tensor(members, device=device) for members in classes.groups]
        self._dependants = [
            (DATA_SETS[name].scorer, torch.tensor(DATA_SETS[name].class_map.mask, device=device))
            for name in benchmark.scorer.dependants
        ]

    def _scores(self, logits: Tensor) -> Tensor:
        """Return what competes: the logits in the mask, or one for each group of classes."""
        if self._mask is not None:
            return logits[:, self._mask]
        if not self._groups:
            return logits
        if self._pooling == "max":
            return torch.stack([logits[:, group].amax(1) for group in self._groups], 1)
        return torch.stack(
            [logits[:, group].logsumexp(1) - math.log(len(group)) for group in self._groups], 1
        )

    def _target(self, label: Tensor) -> Tensor:
        return label[:, None] if self._mask is None else torch.searchsorted(self._mask, label[:, None])

    def columns(self, logits: Tensor, label: Tensor) -> dict[str, Tensor]:
        """Return the columns. Confidence is NaN where the logits give no distribution."""
        scores, target = self._scores(logits), self._target(label)
        best = scores.max(1).indices
        log_probabilities = scores.log_softmax(1)
        own = scores.gather(1, target)
        # Ties go to the lower index, as in argmax, so that rank 1 means a right prediction.
        earlier = torch.arange(scores.shape[1], device=scores.device) < target
        confidence = log_probabilities.gather(1, best[:, None])[:, 0].exp()
        columns = {
            "prediction": best if self._mask is None else self._mask[best],
            "rank": ((scores > own) | ((scores == own) & earlier)).sum(1, dtype=torch.int32) + 1,
            "confidence": confidence.masked_fill(logits.amax(1).isnan(), torch.nan),
            "loss": -log_probabilities.gather(1, target)[:, 0],
        }
        columns |= self._scorer.own_values(logits)
        for other, mask in self._dependants:
            is_other_class = (label[:, None] != mask).all(1)
            for name, values in other.values_for_clean_rows(logits[:, mask], mask).items():
                columns[name] = values.masked_fill(is_other_class, -1)
        return columns

    def margins(self, logits: Tensor, label: Tensor, exact: Tensor | None = None) -> dict[str, Tensor]:
        """Return each row's margin, the smallest gap that decides a stored outcome.

        With the `exact` logits, also return by how much that gap is off.
        """
        gaps = self._gaps(torch.stack([logits] if exact is None else [logits, exact]), label)
        margin, closest = gaps[0].abs().nan_to_num(_WIDEST, _WIDEST).min(1, keepdim=True)
        # A masked class may have a logit of minus infinity, unless it is the label.
        own = self._scores(logits).gather(1, self._target(label))[:, 0]
        is_finite = (logits.amax(1) + own).isfinite()
        found = {"margin": margin[:, 0].masked_fill(~is_finite, _NOT_FINITE)}
        if exact is not None:
            error = (gaps[0] - gaps[1]).gather(1, closest)[:, 0].abs()
            found["margin_error"] = error.masked_fill(~is_finite, torch.nan)
        return found

    def _gaps(self, versions: Tensor, label: Tensor) -> Tensor:
        """Return versions x images x gaps, each between two classes that the first version picks."""

        def between(scores: Tensor, pair: Tensor) -> Tensor:
            return scores.gather(2, pair.expand(len(scores), -1, -1)).diff(dim=2)

        def of_top_two(scores: Tensor) -> Tensor:
            if scores.shape[2] < 2:
                return torch.full_like(scores, torch.inf)
            return between(scores, scores[0].topk(2).indices)

        scores, target = torch.stack([self._scores(logits) for logits in versions]), self._target(label)
        gaps = [of_top_two(scores)]
        if scores.shape[2] > _TOP:
            rival = scores[0].scatter(1, target, -torch.inf).topk(_TOP).indices[:, -1:]
            gaps.append(between(scores, torch.cat([target, rival], 1)))
        # A further column of integers is a prediction among the logits that it was given.
        if _has_predictions(self._scorer.own_values(versions[0, :1])):
            gaps.append(of_top_two(versions))
        for other, mask in self._dependants:
            if _has_predictions(other.values_for_clean_rows(versions[0, :1][:, mask], mask)):
                is_other_class = (label[:, None] != mask).all(1, keepdim=True)
                gaps.append(of_top_two(versions[:, :, mask]).masked_fill(is_other_class, torch.inf))
        return torch.cat(gaps, 2)


def _has_predictions(columns: Mapping[str, Tensor]) -> bool:
    return any(not column.is_floating_point() for column in columns.values())
