"""The usual metrics, the table of all built-in ones, and their lookup by name.

To add one, write its class here, list it in `BUILTIN_METRICS`, and name it in the `metrics` of the benchmarks
that get it.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.display import top1_of
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._benchmarks.source import val_number
from benchbench._core.text import counted, eps_text, printable, read_eps
from benchbench._metrics import benchmark_metrics as own
from benchbench._metrics.agreement import PAIR_METRICS
from benchbench._metrics.base import Metric, Notices, Outcomes, RateMetric, Scoring, pair_with_clean
from benchbench._metrics.effective_robustness import EffectiveRobustness
from benchbench._metrics.groups import TrainingWeightedTop1, WorstGroup
from benchbench._metrics.severities import AtSeverity
from benchbench._results.schema import BenchmarkResult, MetricRecord, MetricValue
from benchbench._stats import calibration
from benchbench._stats.intervals import (
    Codes,
    ConditionMeans,
    Estimate,
    Flags,
    Floats,
    Linearised,
    on_separate_images,
    wilson,
)

# ReaL confirms 90% of val's own labels, and next to none of a copy that was numbered anew.
_MIN_CONFIRMED_LABELS = 0.5
_ORIGINAL_NAMES = "Use a copy of val with the original names, such as ILSVRC2012_val_00000293.JPEG."


class _MeanError(Metric):
    """The error averaged over the required conditions, or over those that `part` names."""

    name, label = "mean_error", "mean error"
    better: Literal["higher", "lower"] = "lower"
    suits_any_benchmark = True

    def __init__(self, part: str | None = None, label: str | None = None) -> None:
        self.part, self.label = part, label or self.label

    def conditions(self, outcomes: Outcomes) -> Flags:
        if self.part is None:
            return outcomes.required
        return outcomes.under(outcomes.benchmark.manifest.groups.get(self.part, [self.part]))

    def weights(self, outcomes: Outcomes, chosen: Flags) -> Floats | None:
        return np.asarray(chosen / chosen.sum())

    def error_weights(self, outcomes: Outcomes) -> Floats | None:
        # An average over only some severities would look right and be wrong.
        chosen = self.conditions(outcomes)
        return (
            self.weights(outcomes, chosen) if chosen.any() and outcomes.errors.images[chosen].all() else None
        )

    def estimate(self, scoring: Scoring) -> Estimate | None:
        weights = self.error_weights(scoring.outcomes)
        return None if weights is None else scoring.outcomes.errors.weighted_sum(weights).estimate

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        weights = self.error_weights(outcomes)
        return None if weights is None else Linearised.of(outcomes.errors, weights)


class _Top1(_MeanError):
    """The share of rows whose highest logit is the label."""

    name, label, better, headline = "top1", "top-1", "higher", True

    def conditions(self, outcomes: Outcomes) -> Flags:
        if self.part is None:
            return outcomes.required
        return np.array([item.eps == read_eps(self.part) for item in outcomes.benchmark.conditions])

    def estimate(self, scoring: Scoring) -> Estimate | None:
        return (error := super().estimate(scoring)) and error.complement()

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        return (error := super().paired(outcomes, clean)) and error.complement()


class _BalancedAccuracy(Metric):
    """The mean of the accuracies of the classes that have images."""

    name, label = "balanced_accuracy", "balanced accuracy"
    suits_any_benchmark = True

    def estimate(self, scoring: Scoring) -> Estimate:
        return scoring.outcomes.by_class.balanced

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised:
        return outcomes.by_class.linearised

    def says_something(self, benchmark: Benchmark, result: BenchmarkResult) -> bool:
        is_top1 = result.metrics[self.name].value == result.metrics["top1"].value
        return bool(benchmark.source.own_classes) or not is_top1


class _Top5(RateMetric):
    """The share of rows whose label is among the five highest logits."""

    name, label = "top5", "top-5"
    suits_any_benchmark = True

    def holds(self, outcomes: Outcomes) -> Flags:
        return np.asarray(outcomes.rank <= 5)

    def says_something(self, benchmark: Benchmark, result: BenchmarkResult) -> bool:
        return len(benchmark.class_map.shown) > 5


class _Ece(Metric):
    """The expected calibration error: the mean gap between confidence and accuracy."""

    name, label, better = "ece", "ECE", "lower"
    suits_any_benchmark = True

    def estimate(self, scoring: Scoring) -> Estimate:
        outcomes = scoring.outcomes
        kept = outcomes.is_scored
        source = outcomes.original[outcomes.source[kept]]
        return calibration.expected_calibration_error(
            outcomes.floats("confidence")[kept], outcomes.correct[kept], source
        )


class _Mce(_MeanError):
    """The mean over corruptions of the error divided by the reference model's (Hendrycks and Dietterich)."""

    name, label, headline = "mce", "mCE", True
    suits_any_benchmark = False

    def weights(self, outcomes: Outcomes, chosen: Flags) -> Floats | None:
        if not outcomes.benchmark.manifest.normaliser:
            return None
        return np.asarray(chosen / chosen.sum() / _reference_errors(outcomes.benchmark))


class _MceWithoutNoise(_Mce):
    """mCE without the noise corruptions, which shows what is left of a lead from training on noise."""

    name, label, headline = "mce_without_noise", "mCE without noise", False
    is_on_leaderboard = True

    def conditions(self, outcomes: Outcomes) -> Flags:
        is_noise = outcomes.under(outcomes.benchmark.manifest.groups.get("noise", ()))
        return outcomes.required & ~is_noise & is_noise.any()


class _RelativeMce(Metric):
    """The rise over the clean error, divided by the reference model's rise."""

    name, label, better = "relative_mce", "relative mCE", "lower"
    needs_clean_rows = is_paired_with_clean = True

    @staticmethod
    def _weights(outcomes: Outcomes, said: Notices) -> Floats | None:
        """Return the weight of each condition's rise. The clean error is subtracted from every severity."""
        normaliser, required = outcomes.benchmark.manifest.normaliser, outcomes.required
        if not normaliser or normaliser.clean_error is None:
            return None
        rises = np.where(required, _reference_errors(outcomes.benchmark) - normaliser.clean_error, 1)
        if (rises > 0).all():
            return np.asarray(required / required.sum() / rises)
        said.warn("No relative mCE: some corruption does not raise the reference's error.")
        return None

    def estimate(self, scoring: Scoring) -> Estimate | None:
        sides = scoring.errors_and_clean_error
        if not sides or (weights := self._weights(scoring.outcomes, scoring)) is None:
            return None
        return sides[0].weighted_sum(weights).less(sides[1], float(weights.sum()))

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        if not clean or (weights := self._weights(outcomes, Notices())) is None:
            return None
        errors, clean_errors = pair_with_clean(Notices(), outcomes, clean)
        if clean_errors is None:
            return None
        return Linearised.of(errors, weights).less(Linearised.of(clean_errors, weights.sum(keepdims=True)))


def _reference_errors(benchmark: Benchmark) -> Floats:
    facts = benchmark.manifest.corruptions
    return np.array([facts[str(item.corruption)].normaliser_error for item in benchmark.conditions])


class Retention(Metric):
    """Top-1 under the perturbations, as a share of top-1 on the same clean images."""

    name = label = "retention"
    needs_clean_rows = is_paired_with_clean = suits_any_benchmark = is_in_overview = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if not (sides := scoring.errors_and_clean_error):
            return None
        if sides[1].estimate.value == 1:
            scoring.warn("Retention is undefined, because none of the clean images is classified right.")
            return None
        return sides[0].mean(scoring.outcomes.required).complement().over(sides[1].complement())

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        sides = clean and _top1_and_clean_top1(outcomes, clean)
        return sides[0].over(sides[1]) if sides and sides[1].value > 0 else None


class _Gap(Metric):
    """Top-1 on the clean set less top-1 on this one, in points."""

    name, label, better = "gap", "gap", "lower"
    needs_clean_rows = is_paired_with_clean = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        sides = scoring.errors_and_clean_error
        return sides[0].mean(scoring.outcomes.required).less(sides[1]) if sides else None

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        sides = clean and _top1_and_clean_top1(outcomes, clean)
        return sides[1].less(sides[0]) if sides else None


def _top1_and_clean_top1(outcomes: Outcomes, clean: Outcomes) -> tuple[Linearised, Linearised] | None:
    is_paired = outcomes.benchmark.source.shows_clean_images
    errors, clean_errors = (
        pair_with_clean(Notices(), outcomes, clean) if is_paired else (outcomes.errors, clean.errors)
    )
    if clean_errors is None:
        return None
    top1, clean_top1 = outcomes.linearised(errors).complement(), clean.linearised(clean_errors).complement()
    return (top1, clean_top1) if is_paired else on_separate_images(top1, clean_top1)


class _RealTop1(Metric):
    """The share of val images whose prediction is any of their reassessed labels (Beyer et al. 2020)."""

    name, label = "real_top1", "ReaL top-1"
    is_in_overview = is_on_leaderboard = is_added_to_stored_runs = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if scoring.setup.generated:  # Files that stand in for val have no reassessed labels.
            return None
        if isinstance(hits := _real_hits(scoring.outcomes), str):
            scoring.withheld[self.name] = f"No {self.label}: {hits}"
            return None
        scoring.counts |= {"real_images": int(hits.images[0]), "real_correct": int(hits.hits[0])}
        return hits.weighted_sum(np.ones(1)).estimate

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        hits = _real_hits(outcomes)
        return None if isinstance(hits, str) else Linearised.of(hits, np.ones(1))

    def note(self, benchmark: Benchmark, result: BenchmarkResult) -> str:
        images = (result.counts or {}).get("real_images")
        extent = f"the {counted(images, 'image')}" if images else "the images"
        return f"{self.label} is over {extent} with a reassessed label (Beyer et al. 2020)."


@cache
def real_labels() -> Codes:
    """Return a row of ReaL's labels for each val image, in the order of their numbers. -1 pads the rows."""
    # The file is found by its path, since importing timm would import torch.
    timm = find_spec("timm")
    file = Path(str(timm and timm.origin)).parent / "data/_info/imagenet_real_labels.json"
    lists = json.loads(file.read_bytes())
    width = max(map(len, lists))
    return np.array([labels + [-1] * (width - len(labels)) for labels in lists], dtype=np.int16)


def _real_hits(outcomes: Outcomes) -> ConditionMeans | str:
    """Return the rate of right predictions on the images that ReaL labels, or why there is none."""
    if outcomes.benchmark.class_subset:
        return "its labels range over all 1,000 classes, and the model chooses among only some."
    images, table = outcomes.rows["image"].to_pylist(), real_labels()
    numbers = np.array([val_number(image) or 0 for image in images])
    if len(unnamed := np.flatnonzero((numbers < 1) | (numbers > len(table)))):
        return (
            f"its labels go by file name, and this copy has lost the name of {counted(len(unnamed), 'image')}"
            f", such as {printable(images[unnamed[0]])}. {_ORIGINAL_NAMES}"
        )
    if (uses := np.bincount(numbers)).max() > 1:
        return f"several files have the name ILSVRC2012_val_{uses.argmax():08d}. {_ORIGINAL_NAMES}"
    labels = table[numbers - 1]
    if not (is_labelled := labels[:, 0] >= 0).any():
        return "it has no label for any of these images. Run more."

    def is_among_labels(column: str) -> Flags:
        return np.asarray(((labels == outcomes.floats(column)[:, None]) & (labels >= 0)).any(axis=1))

    confirmed = wilson(float(is_among_labels("label")[is_labelled].mean()), int(is_labelled.sum()))
    if confirmed.high < _MIN_CONFIRMED_LABELS:
        return (
            f"by file name, it confirms only {confirmed.value:.0%} of this copy's labels, and 90% of val's. "
            f"The files were numbered anew, or their labels are wrong. {_ORIGINAL_NAMES}"
        )
    return outcomes.means(is_among_labels("prediction"), is_labelled)


# In the order of the tables. The first headline metric that a benchmark has ranks it.
BUILTIN_METRICS: dict[str, Metric] = {
    metric.name: metric()
    for metric in (
        *(_Mce, _Top1, WorstGroup, TrainingWeightedTop1),
        *(_BalancedAccuracy, own.LipschitzConstant, own.CleanTop1, _Top5),
        *(_RelativeMce, _MceWithoutNoise, _MeanError, Retention, _Gap),
        *(own.ImageNet200Top1, own.ImageNet200Gap, own.Aurra, own.RmsCalibration, own.RmsCalibrationAllBins),
        *(_Ece, own.Aupr, own.Auroc, own.Fpr95, _RealTop1, EffectiveRobustness, own.ShapeBias, own.OpenTop1),
    )
}
PART_METRICS = {"ce": (_Mce, "{} CE"), "error": (_MeanError, "{} error"), "top1": (_Top1, "top-1 at eps {}")}
"""What may follow the dot in keys such as fog.ce, noise.error and 4/255.top1."""


def stored_metric(name: str, record: MetricRecord) -> Metric:
    """Return a plug-in's metric as a result describes it. Its values are in the rows."""
    metric = Metric()
    vars(metric).update(record.model_dump(include={"label", "better", "percent", "headline"}), name=name)
    return metric


def metrics_of(result: BenchmarkResult) -> dict[str, Metric]:
    """Return every metric that a result could hold, in the order of the tables."""
    stored = sorted((result.plugin_metrics or {}).items())
    return {**BUILTIN_METRICS, **{name: stored_metric(name, record) for name, record in stored}}


def metric_of(key: str, *results: BenchmarkResult) -> Metric:
    """Return the metric behind a key of `figures_of`. A plug-in's is looked up in these results."""
    part, _, kind = key.rpartition(".")
    if part.isdecimal() and results and (at_severity := AtSeverity.named(part, kind, results[0])):
        return at_severity
    if part:
        metric, label = PART_METRICS[kind]
        return metric(part, label.format(part))
    known = (found[key] for found in map(metrics_of, results) if key in found)
    return BUILTIN_METRICS.get(key) or next(known, PAIR_METRICS.get(key, Metric()))


def headline_metrics(result: BenchmarkResult) -> list[str]:
    """Return the names of a result's main metrics. The first one ranks, and an incomplete one has none."""
    return [name for name, metric in metrics_of(result).items() if metric.headline and name in result.metrics]


def held_metrics(result: BenchmarkResult) -> list[str]:
    """Return the metrics that are held to a baseline without a rule. A withheld one must not drop out."""
    return headline_metrics(result) + [key for key in result.withheld or () if key == WorstGroup.name]


def top1_by_eps(result: BenchmarkResult) -> dict[str, MetricValue]:
    """Return an attack's robust accuracy under keys such as 4/255.top1."""
    conditions = result.conditions if "top1" in result.metrics else []
    return {f"{eps_text(item.eps)}.top1": top1_of(item) for item in conditions if item.eps is not None}


def figures_of(result: BenchmarkResult) -> dict[str, MetricValue]:
    """Return a result's metrics, and those of each corruption, group and eps under keys such as fog.ce."""
    parts = {
        f"{name}.{kind}": figure
        for name, breakdown in (result.groups | result.corruptions).items()
        for kind, figure in (("ce", breakdown.ce), ("error", breakdown.error))
        if figure
    }
    # A later release may have added metrics, and only it knows what they mean.
    known = {*metrics_of(result), *(name for name in result.metrics if name.partition(".")[0].isdecimal())}
    return (
        {name: item for name, item in result.metrics.items() if name in known} | parts | top1_by_eps(result)
    )


def lacking_metrics(name: str, result: BenchmarkResult) -> list[Metric]:
    """Return the benchmark's metrics for which a complete result has neither a figure nor a reason."""
    settled = {*result.metrics, *(result.withheld or ())}
    names = recorded_benchmark(name, result).metrics if result.metrics else ()
    return [BUILTIN_METRICS[key] for key in names if key in BUILTIN_METRICS and key not in settled]


def with_derived_metrics(name: str, run: Mapping[str, BenchmarkResult]) -> BenchmarkResult:
    """Return one of a run's benchmarks with the metric that follows from the run's figures alone."""
    for metric in lacking_metrics(name, run[name]):
        if isinstance(metric, EffectiveRobustness):
            return metric.added_to(name, run)
    return run[name]
