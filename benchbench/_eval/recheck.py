"""The recheck, which computes a sample of stored rows again before any is reused.

A run's identity cannot see all of a model's code, nor that of a transform or perturbation.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchbench._data.index import evenly
from benchbench._eval.inputs import RowPlan
from benchbench._eval.job import Job, Task
from benchbench._eval.predictor import Predictor
from benchbench._eval.stored_rows import Columns, RowCache, RowKeys
from benchbench._options import Options

_ROWS = (64, 256)
_ROWS_PER_CONDITION = 2
# These are shares of a loss's distance from that of even odds. Rounding stays several times below them.
_TOLERANCES = {"fp32": 0.01, "tf32": 0.25, "fp16": 0.25, "bf16": 0.75}
_LEAST_ERROR = 1e-4
# In a few images, another device or decoder may turn a rounded pixel or a quantised activation.
_ODD_SHARE = 0.05


class Recheck(Job):
    """A job for a sample of the stored rows, spread over conditions and classes. It saves nothing."""

    def __init__(self, task: Task, stored: RowCache, options: Options, precision: str) -> None:
        """Take as `precision` the coarsest that may have had a part in the stored or the new rows."""
        super().__init__(task._replace(evaluator=Predictor), options)
        self._stored, self._precision, self._stored_by = stored, precision, task.evaluator

    def start(self, plan: RowPlan) -> None:
        """Draw the sample from these rows."""
        stored, index = self._stored, self.image_index
        known = np.flatnonzero(stored.has_rows(index, plan.entry, plan.condition))
        # Slots come in the order of storage, which may repeat itself at the sample's stride.
        known = np.random.default_rng(0).permutation(known)
        conditions, labels = plan.condition[known], index.labels[index.image[plan.entry[known]]]
        count = int(np.clip(_ROWS_PER_CONDITION * np.count_nonzero(np.bincount(conditions)), *_ROWS))
        spread = np.lexsort((labels, conditions))[evenly(len(known), count)]
        # A rare class falls between those, and a change to it alone can fail a rule.
        present, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
        rarest = np.argsort(sizes, kind="stable")
        missed = rarest[~np.isin(present[rarest], labels[spread])][:count]
        slots = np.union1d(known[spread], known[firsts[missed]])
        rows = stored.find(index, plan.entry[slots], plan.condition[slots])
        slots, rows = slots[rows >= 0], rows[rows >= 0]
        is_kept = ~stored.is_distrusted(rows)
        self._slots, self._rows = slots[is_kept], rows[is_kept]
        self._loss, self._confidence, self._prediction = np.full((3, len(self._slots)), np.nan)
        self.plan, self.lacking = plan, np.zeros(len(plan.entry), bool)
        self.lacking[self._slots] = True

    def record(self, keys: RowKeys, columns: Columns) -> None:
        """Note what the model answers now."""
        places = self._slots.searchsorted(keys["slot"])
        self._loss[places], self._confidence[places] = columns["loss"], columns["confidence"]
        self._prediction[places] = columns["prediction"]

    def has_failed(self) -> bool:
        """Return whether the rows differ by more than rounding can explain."""
        if not len(self._slots):
            return False
        loss, confidence = self._column("loss"), self._column("confidence")
        before, now = (
            np.nan_to_num(np.stack(pair), posinf=1e30)
            for pair in ((loss, -np.log(confidence)), (self._loss, -np.log(self._confidence)))
        )
        even_loss = math.log(len(self.benchmark.class_map.mask or self.benchmark.class_map.labels))
        distance = np.abs(before - even_loss).max(0)
        tolerance = _TOLERANCES[self._precision]
        shares = np.where(np.isnan(self._column("margin")), tolerance, max(tolerance, _TOLERANCES["fp16"]))
        allowed = shares * np.maximum(distance, np.median(distance)) + _LEAST_ERROR
        error = np.abs(now - before).max(0)
        # The stored prediction led every other class by at least this much.
        lead = np.log(confidence / np.maximum(1 - confidence, _LEAST_ERROR))
        error = np.where(self._prediction == self._column("prediction"), error, np.maximum(error, lead))
        # A row that holds an attack's logits shows only that the clean image was right.
        error = np.where(self._stored_by.changed_images(self._stored, self._rows), now[0] - now[1], error)
        spared = 0 if self._precision == "fp32" else _ODD_SHARE * len(error)
        return bool(np.count_nonzero((error > allowed) & ~np.isnan(self._loss)) > spared)

    def _column(self, name: str) -> NDArray[Any]:
        return self._stored.column(name, self._rows, np.nan if name == "margin" else 0).astype(np.float64)
