"""One model's side of the loop: full batches in, rows out, and no wait for the device in between."""

import time
from collections import deque

import numpy as np
import torch
from torch import Tensor

from benchbench._benchmarks.table import Benchmark, Condition
from benchbench._engine.readout import Readout
from benchbench._engine.recorder import Recorder
from benchbench._engine.runner import Runner, invalid_logits
from benchbench._engine.transfer import Download
from benchbench._engine.views import Shown, View
from benchbench._errors import log

# Logits are read out many batches at a time, which spreads the fixed costs of that.
_READOUT_LOGITS = 2_000_000
_READOUT_ROWS = 2048
_READOUT_SECONDS = 0.5


class Scorer:
    def __init__(self, runner: Runner, benchmark: Benchmark, recorder: Recorder, batch_size: int) -> None:
        self.runner = runner
        self.batch_size = batch_size
        self._recorder = recorder
        self._readout = Readout(benchmark, runner.device)
        self._most_rows = min(_READOUT_ROWS, _READOUT_LOGITS // len(benchmark.classes))
        # One buffer, since many small tensors among the activations would fragment the heap.
        self._logits = torch.empty(
            self._most_rows + batch_size, len(benchmark.classes), dtype=torch.float32, device=runner.device
        )
        self._waiting: list[View] = []
        """Too few rows for a batch."""
        self._waiting_rows = 0
        self._rows: list[Shown] = []
        self._read_at = time.monotonic()
        self._downloads: deque[tuple[list[Shown], Download]] = deque()

    def show(self, view: View) -> None:
        self._waiting.append(view)
        self._waiting_rows += len(view.rows)
        if self._waiting_rows >= self.batch_size:
            self._run(keeping_rest=True)

    def finish(self) -> None:
        """Scores what is left, and records everything."""
        if self._waiting:
            self._run(keeping_rest=False)
        self.settle()

    def settle(self) -> None:
        """Records what the model has answered so far."""
        self._read_out(leaving=0)

    def _run(self, *, keeping_rest: bool) -> None:
        views, self._waiting, self._waiting_rows = self._waiting, [], 0
        rows = [row for view in views for row in view.rows]
        pixels = torch.cat([view.pixels for view in views]) if views[1:] else views[0].pixels
        while rows and (len(rows) >= self.batch_size or not keeping_rest):
            size = min(self.batch_size, len(rows))
            if (logits := self._forward(pixels[:size])) is None:
                continue
            self._logits[len(self._rows) : len(self._rows) + size] = logits
            self._rows += rows[:size]
            rows, pixels = rows[size:], pixels[size:]
            if len(self._rows) >= self._most_rows or time.monotonic() - self._read_at >= _READOUT_SECONDS:
                # On a GPU the latest is still being computed.
                self._read_out(leaving=int(self.runner.device.type == "cuda"))
        if rows:
            self._waiting, self._waiting_rows = [View(rows, pixels)], len(rows)

    def _forward(self, pixels: Tensor) -> Tensor | None:
        """None after lowering the batch size."""
        try:
            return self.runner.forward(pixels, self.batch_size)
        except torch.OutOfMemoryError:
            tried = self.batch_size if self.runner.compiled else len(pixels)
            if tried == 1:
                raise
        # Out here, where the exception no longer holds the failed pass's tensors.
        self.batch_size = tried // 2
        log.warning(
            "%s ran out of memory, so %s goes on with batches of %d.",
            self.runner.device,
            self.runner.classifier.name,
            self.batch_size,
        )
        return None

    def _read_out(self, *, leaving: int) -> None:
        rows, self._rows = self._rows, []
        if rows:
            labels = np.array([row.label for row in rows], dtype=np.int64)
            self._downloads.append(
                (rows, Download(self._readout(self._logits[: len(rows)], labels), self.runner.device))
            )
        self._read_at = time.monotonic()
        while len(self._downloads) > leaving:
            self._record(*self._downloads.popleft())

    def _record(self, rows: list[Shown], download: Download) -> None:
        outcome = download.arrived()
        invalid = np.isnan(outcome["confidence"])
        sound = int(invalid.argmax()) if invalid.any() else len(rows)
        self._recorder.record(rows[:sound], {name: column[:sound] for name, column in outcome.items()})
        if sound < len(rows):
            row = rows[sound]
            under = "" if row.condition == Condition() else f" under {row.condition}"
            raise invalid_logits(self.runner.classifier.name, row.locate() + under, self.runner.precision)
