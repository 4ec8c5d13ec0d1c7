"""ObjectNet: household objects from unusual viewpoints and against unusual backgrounds."""

from typing import TYPE_CHECKING

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._metrics.metrics import Metric, builtin_metric
from benchbench._metrics.outcomes import Outcomes, Scoring
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Estimate, Flags
from benchbench._stats.paired import Linearised

if TYPE_CHECKING:
    from torch import Tensor

_COLUMN = "prediction_open"


class ObjectNet(Benchmark):
    """The 113 ObjectNet classes that ImageNet has too. The set's terms forbid tuning, so no trial uses it."""

    name = "objectnet"
    metrics = ("top1", "open_top1", "balanced_accuracy", "top5", "ece")
    is_imagenet = False
    # Its terms speak of one pixel, and its files have two.
    border = 2
    caveat = "Top-1 is by the masked rule, in which only ObjectNet's classes compete."

    def own_values(self, logits: "Tensor") -> dict[str, "Tensor"]:
        return {_COLUMN: logits.argmax(1)}

    def notes(self, result: BenchmarkResult) -> list[str]:
        return [f"{self.caveat} By the open rule all 1,000 of ImageNet's do. The two do not compare."]


@builtin_metric
class _OpenTop1(Metric):
    """By the open rule, the best of all ImageNet's classes must be one of those that count as the label."""

    name, label, is_on_leaderboard = "open_top1", "top-1, open rule", True

    @staticmethod
    def _is_right(outcomes: Outcomes) -> Flags:
        group_of = np.full(len(outcomes.benchmark.output_classes), -1)
        for group, members in enumerate(outcomes.benchmark.group_members):
            group_of[members] = group
        return np.asarray(group_of[outcomes.rows[_COLUMN].to_numpy()] == outcomes.label)

    def estimate(self, scoring: Scoring) -> Estimate:
        return scoring.outcomes.means(self._is_right(scoring.outcomes)).weighted_sum(np.ones(1)).estimate

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised:
        return Linearised.of(outcomes.means(self._is_right(outcomes)), np.ones(1))
