"""Figures at one severity, such as 5.top1. No result stores them, so they come from its rows when named."""

from collections.abc import Iterable

import numpy as np

from benchbench._core.text import all_of
from benchbench._metrics.base import Metric, Outcomes, Scoring
from benchbench._results.folder import AnyResult
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Estimate, Floats, Linearised


class AtSeverity(Metric):
    """Top-1 or the error at one severity, averaged over the corruptions that the benchmark's top-1 covers."""

    def __init__(self, severity: int, kind: str) -> None:
        self.severity, self.name = severity, f"{severity}.{kind}"
        self.label = f"{'top-1' if kind == 'top1' else kind} at severity {severity}"
        self.better = "higher" if kind == "top1" else "lower"

    @classmethod
    def named(cls, part: str, kind: str, result: BenchmarkResult) -> "AtSeverity | None":
        """Return the metric of a key that starts with a whole number, unless that is an eps or a name."""
        is_severity = part not in result.corruptions and any(item.severity for item in result.conditions)
        return cls(int(part), kind) if is_severity and kind in ("top1", "error") else None

    def error_weights(self, outcomes: Outcomes) -> Floats | None:
        has_it = np.array([item.severity == self.severity for item in outcomes.benchmark.conditions])
        chosen = has_it & outcomes.required
        return chosen / chosen.sum() if chosen.any() and outcomes.errors.images[chosen].all() else None

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if (weights := self.error_weights(scoring.outcomes)) is None:
            return None
        error = scoring.outcomes.errors.weighted_sum(weights).estimate
        return error.complement() if self.better == "higher" else error

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        if (weights := self.error_weights(outcomes)) is None:
            return None
        error = Linearised.of(outcomes.errors, weights)
        return error.complement() if self.better == "higher" else error


def with_severities(result: AnyResult, name: str, metrics: Iterable[Metric]) -> AnyResult:
    """Return a result with those of the metrics that are at one severity, or with why it has none."""
    stored, wanted = result.benchmarks[name], [item for item in metrics if isinstance(item, AtSeverity)]
    if not (wanted and "top1" in stored.metrics):
        return result
    levels = sorted({item.severity for item in stored.conditions if item.severity})
    scoring, reason = None, "it needs the run's rows (predictions/). Keep the whole run folder."
    if result._has_rows(name):
        scoring = Scoring(Outcomes.of_result(result, name), stored, lambda _: None)
        reason = f"the run has only severit{'ies' if levels[1:] else 'y'} {all_of(list(map(str, levels)))}."
    for metric in wanted:
        found = metric.estimate(scoring) if scoring else None
        stored = metric._added(stored, found or f"No {metric.label}: {reason}")
    return result.model_copy(update={"benchmarks": {**result.benchmarks, name: stored}})
