"""Effective robustness (Taori et al. 2020): top-1 on a shifted set beyond what clean top-1 predicts."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._manifests import Trend, TrendLine
from benchbench._metrics.base import Metric, Outcomes, Scoring
from benchbench._results.schema import BenchmarkResult, CleanReference
from benchbench._stats.intervals import Estimate, Linearised, difference, on_separate_images

# So few unreadable images move top-1 by 0.1 points at most, which is well within any trend's scatter.
_MAX_SKIPPED_SHARE = 0.001


def _in_percent(share: float) -> float:
    # Rounded as in result.json, so that a stored figure and its rows fall on the same side of a limit.
    return round(100 * share, 6)


def _is_fitted(trend: Trend, clean: float) -> bool:
    return trend.start <= _in_percent(clean) <= trend.lines[-1].up_to


def line_at(trend: Trend, clean: float) -> TrendLine:
    """Return the line that covers this clean top-1, which is a share from 0 to 1, or else the nearest."""
    return next((line for line in trend.lines if _in_percent(clean) <= line.up_to), trend.lines[-1])


def predicted_top1(trend: Trend, clean: float) -> float:
    """Return the shifted top-1 of an ordinary model with this clean top-1. Both are shares from 0 to 1."""
    line = line_at(trend, clean)
    return float(expit(line.slope * logit(clean) + line.intercept))


def _stands_for_whole_set(benchmark: Benchmark, result: BenchmarkResult) -> bool:
    if result.subset or result.coverage != "subset":
        return not result.subset and result.coverage != "incomplete"
    skipped = len(result.skipped)
    is_whole = result.images + skipped == benchmark.manifest.images
    return (result.sample.of_whole_set if result.sample else is_whole) and (
        0 < skipped <= _MAX_SKIPPED_SHARE * result.images
    )


def why_trend_does_not_apply(
    benchmark: Benchmark, result: BenchmarkResult, clean_set: Benchmark, clean: BenchmarkResult
) -> str | None:
    """Return how a run departs from the protocol of the models behind the trend, or None if it does not."""
    trend = benchmark.manifest.trend
    if result.class_subset or clean.class_subset:
        return "the trend is that of models with all 1,000 classes."
    if trend and result.variant != trend.variant:
        way_out = "Run that one." if result.variant else "If it is that one, put that in its folder's name."
        return (
            f"the trend is that of the {trend.variant} variant, and this copy is "
            f"{result.variant or 'of unstated variant'}. {way_out}"
        )
    for data_set, scored in ((clean_set, clean), (benchmark, result)):
        if not _stands_for_whole_set(data_set, scored):
            return (
                f"the trend holds for whole sets, and this is a subset of {data_set.name}, which may be "
                f"easier or harder. Run the whole set, or a planned sample of it."
            )
    if (result.preprocess, result.geometry) != (clean.preprocess, clean.geometry):
        return (
            f"{clean_set.name} and {benchmark.name} were preprocessed differently. Run both in one command."
        )
    return None


class EffectiveRobustness(Metric):
    """Top-1 less that of an ordinary model with the same clean top-1, in points.

    It follows from two figures and needs no rows, so even a result.json on its own gets it.
    """

    name, label = "effective_robustness", "effective robustness"
    is_in_overview = is_on_leaderboard = is_in_points = True
    needs_clean_rows = is_paired_with_clean = True

    def estimate(self, scoring: Scoring) -> None:
        """Return nothing, because `added_to` is called once all the run's benchmarks are scored."""

    def added_to(self, name: str, run: Mapping[str, BenchmarkResult]) -> BenchmarkResult:
        """Return one of a run's benchmarks with this figure, or with the reason that it has none."""
        result = run[name]
        benchmark = recorded_benchmark(name, result)
        if not ((clean := run.get(benchmark.clean)) and clean.metrics):
            reason = f"For {self.label}, run it together with the {benchmark.clean} set."
            return self._added(result, reason)
        found = self._derive(benchmark, result, recorded_benchmark(benchmark.clean, clean), clean)
        if isinstance(found, str):
            return self._added(result, f"No {self.label}: {found}")
        reference = result.clean or CleanReference(
            images=clean.images, paired=False, data_checksum=clean.data_checksum, geometry=clean.geometry
        )
        return self._added(result, found).model_copy(update={"clean": reference})

    def _derive(
        self, benchmark: Benchmark, result: BenchmarkResult, clean_set: Benchmark, clean: BenchmarkResult
    ) -> Estimate | str:
        """Return the figure, whose interval covers the sampling of both sets, or why there is none."""
        if not (trend := benchmark.manifest.trend):
            return f"no trend is known for {benchmark.name}."
        if reason := why_trend_does_not_apply(benchmark, result, clean_set, clean):
            return reason
        own, val = (
            Estimate(top1.value / 100, top1.low / 100, top1.high / 100)
            for top1 in (result.metrics["top1"], clean.metrics["top1"])
        )
        if not _is_fitted(trend, val.value):
            return (
                f"top-1 on {clean_set.name} is {100 * val.value:.2f}, and the trend was fitted only on "
                f"models from {trend.start:.2f} to {trend.lines[-1].up_to:.2f}."
            )
        expected = [predicted_top1(trend, share) for share in (val.value, val.low, val.high)]
        return difference(own, Estimate(expected[0], min(expected), max(expected)))

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        """Return the figure as terms over the images of both sets, by the trend's slope at the run."""
        if not (clean and (trend := outcomes.benchmark.manifest.trend)):
            return None
        own, val = (side.linearised(side.errors).complement() for side in (outcomes, clean))
        if not _is_fitted(trend, val.value):
            return None
        value = predicted_top1(trend, val.value)
        slope = line_at(trend, val.value).slope * value * (1 - value) / (val.value * (1 - val.value))
        expected = replace(
            val, value=value, influence=np.multiply(slope, val.influence), step=slope * val.step
        )
        own, expected = on_separate_images(own, expected)
        return own.less(expected)

    def note(self, benchmark: Benchmark, result: BenchmarkResult) -> str:
        """Return the trend's source, and how far ordinary models lie from it."""
        if not (trend := benchmark.manifest.trend):
            return ""
        scatter = ", and ".join(
            f"from {line.scatter[0]:+.1f} to {line.scatter[1]:+.1f}"
            + (f" at a clean top-1 {_extent(trend, line)}" if trend.lines[1:] else "")
            for line in trend.lines
        )
        return (
            f"Effective robustness on {benchmark.manifest.title} is top-1 in points above the trend of "
            f"{sum(line.models for line in trend.lines):,} {trend.source}. 95% of those lie {scatter}."
        )


def _extent(trend: Trend, line: TrendLine) -> str:
    return f"above {trend.lines[-2].up_to:g}" if line is trend.lines[-1] else f"up to {line.up_to:g}"
