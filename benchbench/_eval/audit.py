"""The audit, which holds a model's speed-ups to the untouched model on a seeded sample of rows.

In fp16 its errors also say how close two logits must be for rounding to have swapped them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from benchbench._results.folder import FP32_ROUNDING, MAX_COMPETING_GAP, PROBE_TOLERANCE, differing_outputs
from benchbench._results.rows import Check
from benchbench._results.schema import Audit

_SHARE = 1 / 200
_FEWEST_AUDITED = 24
_FEWEST_ERRORS = 8
# A quarter of the 1 in 10,000 that is promised, since it is an estimate.
_CHANGED_SHARE = 2.5e-5
# With n errors measured, each counts 1 + this / sqrt(n) times, for the larger ones that are yet unseen.
_CAUTION = 4.0
# The tolerance and rounding of `differing_outputs`. They are several times the worst that rounding does.
_LIMITS = {
    "fp32": (PROBE_TOLERANCE, FP32_ROUNDING),
    "tf32": (0.25, 4e-3),
    "fp16": (0.25, 4e-3),
    "bf16": (1.0, 3e-2),
}
# Where a probability is this far below the highest, its logarithm may be nothing but rounding.
_MAX_GAP_OF_PROBABILITIES = 8.0

Floats = NDArray[np.float32]


class AuditSample:
    """The choice of audited rows. It depends on the image and condition, and not on batches or ranks."""

    def __init__(self, seed: int, images: Sequence[str], conditions: Sequence[str], rows: int) -> None:
        self._images, self._conditions = (
            np.array([xxhash.xxh3_64_intdigest(ascii(name).encode(), seed) for name in names], np.uint64)
            for names in (images, conditions)
        )
        self._limit = max(_SHARE, _FEWEST_AUDITED / max(rows, 1)) * 2**32

    def holds(self, image: NDArray[np.integer], condition: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Return which of these rows are audited."""
        mixed = (self._images[image] ^ self._conditions[condition]) * np.uint64(0x9E3779B97F4A7C15)
        return np.asarray(mixed >> np.uint64(32) < self._limit)


def differing_logits(
    found: Floats, expected: Floats, precision: str, *, are_probabilities: bool
) -> NDArray[np.bool_]:
    """Return which images' logits differ from the untouched model's by more than this precision rounds."""
    gap = _MAX_GAP_OF_PROBABILITIES if are_probabilities else MAX_COMPETING_GAP
    floor = np.nan_to_num(expected.max(1, keepdims=True) - gap, nan=-np.inf)
    return differing_outputs(np.maximum(found, floor), np.maximum(expected, floor), *_LIMITS[precision])


def near_tie_threshold(margins: Floats, errors: Floats) -> float:
    """Return the smallest margin from which on rounding is expected to change hardly any outcome.

    A row's outcome changes if its error exceeds its margin and points the wrong way. So an error e changes
    half of the rows whose margins lie between the threshold and e, and the threshold is raised until the mean
    of that share over all measured errors is small enough.
    """
    if len(errors) < _FEWEST_ERRORS:
        return math.inf
    widened = np.sort(errors) * np.float32(1 + _CAUTION / math.sqrt(len(errors)))
    # The share of rows under each error. It is interpolated, since a small run has few near ties to count.
    steps = np.sort(np.append(margins[margins >= 0], np.float32(0)))
    under = np.interp(widened, steps, np.arange(len(steps))) / len(margins)
    between = under[::-1].cumsum()[::-1] - under * np.arange(len(under), 0, -1)
    return float(widened[np.argmax(between / (2 * len(errors)) <= _CHANGED_SHARE)])


def distrusts_unchecked(audited: int, unchecked: int, failed: int) -> bool:
    """Return whether an audit with these counts of rows leaves all the unchecked ones in doubt."""
    # A run may have been stopped while its audited rows waited, and then finished without speed-ups.
    return failed > 0 or audited < unchecked * _SHARE / 4


class Evidence(NamedTuple):
    """What the rows of one rank say about the speed-ups."""

    margins: Floats
    errors: Floats
    audited: int
    unchecked: int
    has_failed: bool


class AuditLog:
    """The `check`, `margin` and `margin_error` of a job's rows by slot, and the threshold that they give."""

    def __init__(self, rows: int) -> None:
        self.check = np.zeros(rows, np.int8)
        self.margin = np.full(rows, np.nan, np.float32)
        self.threshold = 0.0
        """Margins under it are near ties. Until enough errors are measured, they are left for the end."""
        self.near_share = 0.0
        """The share of the rows in fp16 that are under the threshold, once there are enough to tell."""
        self._errors: list[Floats] = [np.empty(0, np.float32)]
        self._compared = self._compared_before = 0

    def add(self, slots: NDArray[np.integer], columns: Mapping[str, NDArray[Any]]) -> None:
        """Note some rows, and move the threshold each time that the compared ones have grown by half."""
        self.check[slots], self.margin[slots] = columns.get("check", 0), columns.get("margin", np.nan)
        if (errors := columns.get("margin_error")) is None:
            return
        self._errors.append(errors[np.isfinite(errors)])
        self._compared += int(((self.check[slots] > Check.UNCHECKED) & ~np.isnan(self.margin[slots])).sum())
        if self._compared >= max(_FEWEST_ERRORS, 1.5 * self._compared_before):
            margins, errors, *_ = self.evidence()
            if len(errors) >= _FEWEST_ERRORS:
                self.threshold = near_tie_threshold(margins, errors)
            self._compared_before = self._compared
            # Rows that wait to be rerun are not counted yet, and the first few are mostly near ties.
            if len(margins) >= 8 * _FEWEST_AUDITED:
                self.near_share = float((margins < self.threshold).mean())

    def evidence(self) -> Evidence:
        """Return what the rows so far say."""
        margins = self.margin[~np.isnan(self.margin)]
        audited, unchecked, failed = (
            int(np.count_nonzero(self.check == kind))
            for kind in (Check.AUDITED, Check.UNCHECKED, Check.FAILED)
        )
        return Evidence(margins, np.concatenate(self._errors), audited, unchecked, failed > 0)

    def settle(self, of_ranks: Sequence[Evidence]) -> NDArray[np.bool_]:
        """Fix the threshold from all ranks' evidence, and return which rows must be computed again."""
        margins, errors, audited, unchecked, failures = zip(*of_ranks, strict=True)
        self.threshold = near_tie_threshold(np.concatenate(margins), np.concatenate(errors))
        is_doubted = distrusts_unchecked(sum(audited), sum(unchecked), sum(failures)) | (
            self.margin < self.threshold
        )
        return np.asarray((self.check == Check.UNCHECKED) & is_doubted)


def audit_record(rows: pa.Table, threshold: float) -> Audit | None:
    """Return what result.json says about the audit of a benchmark's final rows."""
    if rows["check"].null_count == len(rows):
        return None
    counts = np.bincount(rows["check"].drop_null().to_numpy(), minlength=len(Check) + 1).tolist()
    in_fp16 = len(rows) - rows["margin"].null_count
    return Audit(
        audited=counts[Check.AUDITED] + counts[Check.FAILED],
        rerun=counts[Check.RERUN],
        fp16_rows=in_fp16,
        threshold=float(f"{threshold:.3g}") if in_fp16 and math.isfinite(threshold) else None,
        failed=bool(counts[Check.FAILED]) or None,
    )
