"""Paired differences between two runs on one benchmark.

Only the differences are kept, so the rows of one benchmark are freed before the next are read.
"""

import math
from dataclasses import dataclass

from benchbench._benchmarks.base import Condition
from benchbench._metrics.base import Metric
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.paired import pair_runs
from benchbench._metrics.result import Result
from benchbench._report.document import Mark
from benchbench._stats.paired import Change

# result.json rounds to six decimals.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Difference:
    """One figure of a later run minus that of the first, with its paired interval."""

    metric: Metric
    change: Change
    is_narrowed: bool
    """True if it covers only the rows that both runs have, and so is not the gap between their figures."""

    @property
    def verdict(self) -> Mark | None:
        """The word "better" or "worse", or None when the interval contains zero."""
        low, high = self.change.interval()
        if low <= 0 <= high:
            return None
        return "better" if (low > 0) == (self.metric.better == "higher") else "worse"


@dataclass(frozen=True)
class Paired:
    """All the differences between two runs on one benchmark: by figure, class and condition."""

    differences: dict[str, Difference]
    images: int
    is_narrowed: bool
    by_class: dict[str, Change]
    by_condition: dict[Condition, Change]


def paired(first: Result, other: Result, name: str) -> Paired:
    """Pair two runs' rows of the benchmark `name`. Raises NotComparable if they cannot be paired."""
    pair = pair_runs(first, other, name, with_clean=True)
    ours, theirs = (figures_of(result.benchmarks[name]) for result in (first, other))
    differences = {}
    for key in ours:
        if key in theirs and (change := pair.change(key)):
            # The clean rows and the extra corruptions can be narrowed when the others are not.
            is_own = all(
                math.isclose(shared, own[key].value, abs_tol=ROUNDING)
                for shared, own in ((change.first, ours), (change.second, theirs))
            )
            differences[key] = Difference(
                metric_of(key, first.benchmarks[name]), change, pair.is_narrowed or not is_own
            )
    by_class = pair.top1_by_class if "top1" in pair.first.benchmark.metrics else {}
    return Paired(differences, pair.images, pair.is_narrowed, by_class, pair.top1_by_condition)
