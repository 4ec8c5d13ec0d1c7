"""Figures that are added to a result in memory, from its other figures and from its stored rows."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._metrics.metrics import BUILTIN_METRICS, DerivedMetric, Metric
from benchbench._metrics.outcomes import Scoring
from benchbench._metrics.paired import stored_outcomes
from benchbench._results.result import Result
from benchbench._results.schema import BenchmarkResult, CleanReference, MetricValue
from benchbench._stats.intervals import Estimate


def with_derived_metrics(benchmarks: Mapping[str, BenchmarkResult]) -> dict[str, BenchmarkResult]:
    """Return a run's benchmarks with the metrics that follow from their figures alone."""
    completed = dict(benchmarks)
    for name, scored in benchmarks.items():
        benchmark = recorded_benchmark(name, scored)
        for metric in _lacking(benchmark, scored):
            if isinstance(metric, DerivedMetric):
                completed[name] = _derived(metric, benchmark, completed[name], benchmarks)
    return completed


def with_added_metrics(result: Result, *, with_reasons: bool = True, named: Collection[str] = ()) -> Result:
    """Return a stored result with the metrics that were added after it was scored. No file is changed.

    Without `with_reasons`, a benchmark that gains no figure stays exactly as it was stored. `named` holds
    the metrics that the user asked for, which are added even if they are not by default.
    """
    completed = dict(result.benchmarks)
    for name, stored in result.benchmarks.items():
        # A later release's benchmark or damaged rows must not keep the stored figures from being read.
        with suppress(BenchbenchError):
            benchmark, scored = recorded_benchmark(name, stored), stored
            for metric in _lacking(benchmark, stored):
                if isinstance(metric, DerivedMetric):
                    scored = _derived(metric, benchmark, scored, result.benchmarks)
                elif metric.is_added_to_stored_runs or (metric.name in named and not metric.needs_clean_rows):
                    scored = _from_rows(metric, result, name, scored)
            if with_reasons or scored.metrics != stored.metrics:
                completed[name] = scored
    return result.model_copy(update={"benchmarks": completed})


def _lacking(benchmark: Benchmark, scored: BenchmarkResult) -> list[Metric]:
    """Return the metrics for which a complete result has neither a figure nor a reason."""
    settled = {*scored.metrics, *(scored.withheld or ())}
    names = benchmark.metrics if scored.metrics else ()
    return [BUILTIN_METRICS[name] for name in names if name in BUILTIN_METRICS and name not in settled]


def _derived(
    metric: DerivedMetric, benchmark: Benchmark, scored: BenchmarkResult, run: Mapping[str, BenchmarkResult]
) -> BenchmarkResult:
    if not ((clean := run.get(benchmark.clean)) and clean.metrics):
        return _withheld(
            scored, metric, f"For {metric.label}, run it together with the {benchmark.clean} set."
        )
    found = metric.derive(benchmark, scored, recorded_benchmark(benchmark.clean, clean), clean)
    if isinstance(found, str):
        return _withheld(scored, metric, f"No {metric.label}: {found}")
    reference = scored.clean or CleanReference(
        images=clean.images, paired=False, data_checksum=clean.data_checksum, geometry=clean.geometry
    )
    return _with_figure(scored, metric, found).model_copy(update={"clean": reference})


def _from_rows(metric: Metric, result: Result, name: str, scored: BenchmarkResult) -> BenchmarkResult:
    if not result._has_rows(name):
        reason = (
            f"No {metric.label}: an earlier release scored this result, and its rows (predictions/) are not "
            "beside it. Use the whole run folder, or run its eval command again."
        )
        return _withheld(scored, metric, reason)
    scoring = Scoring(stored_outcomes(result, name), scored, lambda _: None)
    if estimate := metric.estimate(scoring):
        counts = {**(scored.counts or {}), **scoring.counts} or None
        return _with_figure(scored, metric, estimate).model_copy(update={"counts": counts})
    return _withheld(scored, metric, scoring.withheld[metric.name]) if scoring.withheld else scored


def _with_figure(scored: BenchmarkResult, metric: Metric, estimate: Estimate) -> BenchmarkResult:
    figure = MetricValue.of(estimate, 100 if metric.percent else 1)
    figure = figure.model_copy(update={"label": metric.label, "better": metric.better})
    return scored.model_copy(update={"metrics": {**scored.metrics, metric.name: figure}})


def _withheld(scored: BenchmarkResult, metric: Metric, reason: str) -> BenchmarkResult:
    return scored.model_copy(update={"withheld": {**(scored.withheld or {}), metric.name: reason}})
