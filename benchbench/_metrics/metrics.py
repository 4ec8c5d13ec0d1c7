"""The one definition of each metric: its label, its direction, its estimate and its paired form."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.display import top1_of
from benchbench._core.errors import BenchbenchError
from benchbench._core.extras import LazyModule
from benchbench._core.text import eps_text, loosely, read_eps
from benchbench._metrics.outcomes import Notices, Outcomes, Scoring, pair_with_clean
from benchbench._results.rows import metric_column
from benchbench._results.schema import BenchmarkResult, MetricRecord, MetricValue
from benchbench._stats import calibration, corruption
from benchbench._stats.intervals import (
    UPPER_QUANTILE,
    Estimate,
    Flags,
    Floats,
    bounded,
    difference,
    effective_count,
    wilson,
)
from benchbench._stats.paired import Linearised, on_separate_images

if TYPE_CHECKING:
    import pandas as pd
else:
    pd = LazyModule("pandas")


class Metric:
    """A metric is one figure of a benchmark, with a 95% interval.

    To add one, subclass this class, set `name`, `label` and `better`, define `per_image`, and pass the
    subclass to `register_metric`. The figure is the mean of its values, with equal weight for each condition.
    """

    name = ""
    """Its key in result.json and in rules: lower-case letters, digits and underscores."""
    label = ""
    """What reports call it."""
    better: Literal["higher", "lower"] = "higher"
    """Which direction is an improvement."""
    percent = True
    """Whether its values are shares from 0 to 1, which reports show in percent."""
    headline = False
    """Whether overviews show it, and `check` holds it to a baseline without being asked."""

    # The attributes from here on serve the built-in metrics, and are not part of the public interface.
    needs_clean_rows = False
    is_paired_with_clean = False
    suits_any_benchmark = False
    is_on_leaderboard = False
    is_in_overview = False
    """Whether overviews show it beside the headline metrics. `check` still needs a rule for it."""
    is_in_points = False
    """Whether it is a difference, so that a limit below 1 is no mistaken fraction."""
    is_added_to_stored_runs = False
    """Whether a result that was stored without it gets it from its rows when it is read."""

    def applies_to(self, benchmark: Benchmark) -> bool:
        """Return whether a benchmark gets this metric. By default every one does."""
        return True

    def per_image(self, rows: "pd.DataFrame") -> ArrayLike:
        """Return one number for each row, from that row alone. `rows` is as in `Result.predictions`."""
        raise NotImplementedError

    def estimate(self, scoring: Scoring) -> Estimate | None:
        """Return the figure with its interval, or None if these rows do not give one."""
        mean = self._mean(scoring.outcomes)
        if self.percent:
            variance, rows = float(mean.influence @ mean.influence), len(scoring.outcomes.source)
            is_yes_or_no = np.isin(scoring.outcomes.floats(metric_column(self.name)), (0, 1)).all()
            return bounded(mean.value, variance, mean.sources, 2 * rows if is_yes_or_no else math.inf)
        return self._with_students_interval(mean, scoring)

    def _with_students_interval(self, mean: Linearised, scoring: Scoring) -> Estimate:
        if mean.sources < 2:
            scoring.warn(f"One image gives no interval for {self.label}. Run more.")
        reach = float(stdtrit(max(mean.sources - 1, 1), UPPER_QUANTILE) * np.linalg.norm(mean.influence))
        return Estimate(mean.value, mean.value - reach, mean.value + reach)

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        """Return the figure in the form that a paired difference takes. None if it is no mean over images."""
        is_stored = metric_column(self.name) in outcomes.rows.column_names
        return self._mean(outcomes) if is_stored and len(outcomes.source_names) > 1 else None

    def note(self, benchmark: Benchmark, result: BenchmarkResult) -> str:
        """Return what must be said wherever its figure is shown, if anything."""
        return ""

    def error_weights(self, outcomes: Outcomes) -> Floats | None:
        """Return each condition's weight, if the figure is a weighted sum of their errors or 1 minus that."""
        return None

    def _mean(self, outcomes: Outcomes) -> Linearised:
        kept = outcomes.required[outcomes.condition]
        values, source = outcomes.floats(metric_column(self.name))[kept], outcomes.source[kept]
        _, condition, sizes = np.unique(outcomes.condition[kept], return_inverse=True, return_counts=True)
        means = np.bincount(condition, values) / sizes
        # One image shows no spread about its own condition's mean, so it is held against all rows.
        pull = values - np.where(sizes == 1, values.mean(), means)[condition]
        pull /= len(sizes) * np.sqrt(np.maximum(sizes * (sizes - 1), 1))[condition]
        influence = np.bincount(outcomes.original[source], pull, len(outcomes.original)).astype(np.float64)
        value, copies = float(means.mean()), outcomes.errors.copies(outcomes.required)
        if self.percent:
            return Linearised.of_shares(value, influence, copies, len(values))
        return Linearised(value, influence, len(copies), 0.0, math.inf)


class DerivedMetric(Metric):
    """A derived metric follows from the figures of a benchmark and of its clean set.

    It needs no rows, so every stored result gets it, even a result.json on its own.
    """

    needs_clean_rows = is_paired_with_clean = True

    def estimate(self, scoring: Scoring) -> None:
        """Return nothing, because `derive` is called once all the run's benchmarks are scored."""

    def derive(
        self, benchmark: Benchmark, result: BenchmarkResult, clean_set: Benchmark, clean: BenchmarkResult
    ) -> Estimate | str:
        """Return the figure with its interval, or the words that follow "No LABEL:" to say why not."""
        raise NotImplementedError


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
    """Top-1 is the share of rows whose highest logit is the label."""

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
    """Balanced accuracy is the mean of the accuracies of the classes that have images."""

    name, label = "balanced_accuracy", "balanced accuracy"
    suits_any_benchmark = True

    def estimate(self, scoring: Scoring) -> Estimate:
        return scoring.outcomes.by_class.balanced

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised:
        return outcomes.by_class.linearised


class _Top5(Metric):
    """Top-5 is the share of rows whose label is among the five highest logits."""

    name, label = "top5", "top-5"
    suits_any_benchmark = True

    def estimate(self, scoring: Scoring) -> Estimate:
        outcomes = scoring.outcomes
        return corruption.mean_rate(outcomes.means(outcomes.rank <= 5), outcomes.required).estimate

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised:
        return Linearised.of(outcomes.means(outcomes.rank <= 5), outcomes.required / outcomes.required.sum())


def _reference_errors(benchmark: Benchmark) -> Floats:
    facts = benchmark.manifest.corruptions
    return np.array([facts[str(item.corruption)].normaliser_error for item in benchmark.conditions])


class _Mce(_MeanError):
    """mCE divides each corruption's error by the reference model's, and then averages."""

    name, label, headline = "mce", "mCE", True
    suits_any_benchmark = False

    def weights(self, outcomes: Outcomes, chosen: Flags) -> Floats | None:
        if not outcomes.benchmark.manifest.normaliser:
            return None
        return corruption.corruption_weights(chosen, _reference_errors(outcomes.benchmark))


class _MceWithoutNoise(_Mce):
    """mCE without the noise corruptions shows what is left of a lead that training on noise gave."""

    name, label, headline = "mce_without_noise", "mCE without noise", False
    is_on_leaderboard = True

    def conditions(self, outcomes: Outcomes) -> Flags:
        is_noise = outcomes.under(outcomes.benchmark.manifest.groups.get("noise", ()))
        return outcomes.required & ~is_noise & is_noise.any()


class _RelativeMce(Metric):
    """Relative mCE divides the rise over the clean error by the reference model's rise."""

    name, label, better = "relative_mce", "relative mCE", "lower"
    needs_clean_rows = is_paired_with_clean = True

    @staticmethod
    def _reference(outcomes: Outcomes, said: Notices) -> tuple[Floats, float] | None:
        normaliser = outcomes.benchmark.manifest.normaliser
        if not normaliser or normaliser.clean_error is None:
            return None
        if (
            (errors := _reference_errors(outcomes.benchmark))[outcomes.required] > normaliser.clean_error
        ).all():
            return errors, normaliser.clean_error
        said.warn("No relative mCE: some corruption does not raise the reference's error.")
        return None

    def estimate(self, scoring: Scoring) -> Estimate | None:
        outcomes, sides = scoring.outcomes, scoring.errors_and_clean_error
        if not sides or not (reference := self._reference(outcomes, scoring)):
            return None
        return corruption.relative_corruption_error(
            sides[0], outcomes.required, reference[0], sides[1], reference[1]
        )

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        if not clean or not (reference := self._reference(outcomes, Notices())):
            return None
        errors, clean_errors = pair_with_clean(Notices(), outcomes, clean)
        weights = corruption.relative_weights(outcomes.required, *reference)
        if clean_errors is None:
            return None
        return Linearised.of(errors, weights).less(Linearised.of(clean_errors, weights.sum(keepdims=True)))


class _Retention(Metric):
    """Retention is top-1 under the perturbations, as a share of top-1 on the same clean images."""

    name = label = "retention"
    needs_clean_rows = is_paired_with_clean = suits_any_benchmark = is_in_overview = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if not (sides := scoring.errors_and_clean_error):
            return None
        kept = corruption.retention(corruption.mean_rate(sides[0], scoring.outcomes.required), sides[1])
        if kept is None:
            scoring.warn("Retention is undefined, because none of the clean images is classified right.")
        return kept

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        sides = clean and _top1_and_clean_top1(outcomes, clean)
        return sides[0].over(sides[1]) if sides and sides[1].value > 0 else None


class _Gap(Metric):
    """The gap is top-1 on the clean set less top-1 on this one, in points."""

    name, label, better = "gap", "gap", "lower"
    needs_clean_rows = is_paired_with_clean = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if not (sides := scoring.errors_and_clean_error):
            return None
        error = corruption.mean_rate(sides[0], scoring.outcomes.required)
        return difference(error.estimate, sides[1].estimate, error.correlation(sides[1]))

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        sides = clean and _top1_and_clean_top1(outcomes, clean)
        return sides[1].less(sides[0]) if sides else None


def _top1_and_clean_top1(outcomes: Outcomes, clean: Outcomes) -> tuple[Linearised, Linearised] | None:
    is_paired = outcomes.benchmark.shows_clean_images
    errors, clean_errors = (
        pair_with_clean(Notices(), outcomes, clean) if is_paired else (outcomes.errors, clean.errors)
    )
    if clean_errors is None:
        return None
    top1 = Linearised.of(errors, outcomes.required / outcomes.required.sum()).complement()
    clean_top1 = Linearised.of(clean_errors, np.ones(1)).complement()
    return (top1, clean_top1) if is_paired else on_separate_images(top1, clean_top1)


class _ImageNet200Top1(Metric):
    """The accuracy on the val images of ImageNet-R's classes, under ImageNet-R's mask."""

    name, label = "imagenet_200_top1", "ImageNet-200 top-1"
    needs_clean_rows = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if not (stored := scoring.clean_rows("ImageNet-200 gap")):
            return None
        clean = stored.outcomes.only(np.flatnonzero(stored.outcomes.rows["partner"].is_null()))
        prediction = clean.rows["prediction_r"].fill_null(-1).to_numpy()
        if not (images := int((in_mask := prediction >= 0).sum())):
            scoring.warn("No ImageNet-200 gap: the clean set has no image of ImageNet-R's classes.")
            return None
        scoring.record_use_of(stored, images, paired=False)
        return wilson(float((prediction == clean.label)[in_mask].mean()), images)


class _ImageNet200Gap(_ImageNet200Top1):
    """The gap is that accuracy less the accuracy on ImageNet-R."""

    name, label, better = "imagenet_200_gap", "ImageNet-200 gap", "lower"

    def estimate(self, scoring: Scoring) -> Estimate | None:
        clean, own = super().estimate(scoring), _Top1().estimate(scoring)
        return difference(clean, own) if clean and own else None


class _Ece(Metric):
    """The expected calibration error is the mean gap between confidence and accuracy."""

    name, label, better = "ece", "ECE", "lower"
    suits_any_benchmark = True

    def estimate(self, scoring: Scoring) -> Estimate:
        outcomes = scoring.outcomes
        kept = outcomes.required[outcomes.condition]
        source = outcomes.original[outcomes.source[kept]]
        return calibration.expected_calibration_error(
            outcomes.floats("confidence")[kept], outcomes.correct[kept], source
        )


class _RmsCalibration(Metric):
    """The calibration error that leaves out the last bin, as ImageNet-A's code and its papers do."""

    name, label, better = "rms_calibration_error", "RMS calibration error", "lower"
    skips_last_bin = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        confidence, correct = scoring.outcomes.floats("confidence"), scoring.outcomes.correct
        found = calibration.rms_calibration_error(confidence, correct, skip_last_bin=self.skips_last_bin)
        if found is None and self.skips_last_bin:
            needed = 2 * calibration.RMS_BIN_SIZE
            scoring.warn(f"No RMS calibration error: it needs at least {needed} images.")
        return found


class _RmsCalibrationAllBins(_RmsCalibration):
    """The same error with the last bin included."""

    name, label = "rms_calibration_error_all_bins", "RMS calibration error, all bins"
    skips_last_bin = False


class _Aurra(Metric):
    """AURRA is the area under the curve of accuracy against response rate."""

    name, label = "aurra", "AURRA"

    def estimate(self, scoring: Scoring) -> Estimate:
        return calibration.aurra(scoring.outcomes.floats("confidence"), scoring.outcomes.correct)


class _CleanTop1(Metric):
    """The accuracy on an attack's images before they were attacked."""

    name, label = "clean_top1", "clean top-1"
    is_on_leaderboard = True

    def estimate(self, scoring: Scoring) -> Estimate:
        outcomes, images = scoring.outcomes, len(scoring.outcomes.source_names)
        wrong = len(np.unique(outcomes.source[~outcomes.correct_before_attack]))
        return wilson(1 - wrong / images, effective_count(np.bincount(outcomes.original)))


class _Lipschitz(Metric):
    """The mean over images of the steepest change of the logits that was found."""

    name, label, better = "lipschitz", "Lipschitz constant", "lower"
    percent, headline = False, True

    def estimate(self, scoring: Scoring) -> Estimate:
        found = self._with_students_interval(self._mean(scoring.outcomes), scoring)
        return replace(found, low=max(0.0, found.low))

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        return self._mean(outcomes) if len(outcomes.source) > 1 else None

    def _mean(self, outcomes: Outcomes) -> Linearised:
        return Linearised.of_values(outcomes.floats(self.name), outcomes.original[outcomes.source])


# In the order of the tables. The first headline metric that a benchmark has ranks it.
BUILTIN_METRICS: dict[str, Metric] = {
    metric.name: metric()
    for metric in (
        *(_Mce, _Top1, _BalancedAccuracy, _Lipschitz, _CleanTop1, _Top5),
        *(_RelativeMce, _MceWithoutNoise, _MeanError, _Retention, _Gap),
        *(_ImageNet200Top1, _ImageNet200Gap, _Aurra, _RmsCalibration, _RmsCalibrationAllBins, _Ece),
    )
}
PLUGIN_METRICS: dict[str, Metric] = {}
PART_METRICS = {"ce": (_Mce, "{} CE"), "error": (_MeanError, "{} error"), "top1": (_Top1, "top-1 at eps {}")}
"""What may follow the dot in keys such as fog.ce, noise.error and 4/255.top1."""

_Class = TypeVar("_Class", bound=type[Metric])


def builtin_metric(metric: _Class) -> _Class:
    """Add a metric that belongs to one built-in benchmark and is defined in its module. It is a decorator."""
    BUILTIN_METRICS[metric.name] = metric()
    return metric


def register_metric(metric: _Class) -> _Class:
    """Add a subclass of `Metric` to every benchmark that it applies to. Use it as a decorator.

    Raises:
        BenchbenchError: If the class is incomplete, or another metric has its name.
    """
    if not (isinstance(metric, type) and issubclass(metric, Metric)):
        raise BenchbenchError(f"register_metric takes a subclass of Metric, not {metric!r:.80}.")
    is_named = isinstance(metric.name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,59}", metric.name)
    for is_sound, way_out in (
        (is_named, "Give it a name such as 'confident_errors', in a-z, digits and underscores."),
        (isinstance(metric.label, str), "Its label must be text."),
        (metric.better in ("higher", "lower"), "Set its `better` to 'higher' or 'lower'."),
        (
            inspect.isfunction(metric.per_image) and metric.per_image is not Metric.per_image,
            "Give it a method per_image(self, rows).",
        ),
    ):
        if not is_sound:
            raise BenchbenchError(f"Cannot register the metric {metric.__name__}. {way_out}")
    owners = {name: type(found) for name, found in (*BUILTIN_METRICS.items(), *PLUGIN_METRICS.items())}
    check_name_is_free("metric", metric.name, metric, {"ce": _Mce, "error": _MeanError, **owners})
    PLUGIN_METRICS[metric.name] = metric()
    return metric


def check_name_is_free(kind: str, name: str, newcomer: type, owners: Mapping[str, type]) -> None:
    """Raise if another class has this name. A class that is defined again, as in a notebook, keeps it."""
    for known, owner in owners.items():
        is_same = (known, owner.__module__, owner.__name__) == (name, newcomer.__module__, newcomer.__name__)
        if loosely(known) == loosely(name) and not is_same:
            is_builtin = owner.__module__.startswith("benchbench.")
            other = f"benchbench's own {known}" if is_builtin else f"the class {owner.__name__} of a plug-in"
            raise BenchbenchError(
                f"The {kind} name '{name}' of {newcomer.__name__} clashes with {other}. Choose another name."
            )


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
    if part:
        metric, label = PART_METRICS[kind]
        return metric(part, label.format(part))
    known = (found[key] for found in map(metrics_of, results) if key in found)
    return BUILTIN_METRICS.get(key) or next(known, Metric())


def headline_metrics(result: BenchmarkResult) -> list[str]:
    """Return the names of a result's main metrics. The first one ranks, and an incomplete one has none."""
    return [name for name, metric in metrics_of(result).items() if metric.headline and name in result.metrics]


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
    known = metrics_of(result)
    return (
        {name: item for name, item in result.metrics.items() if name in known} | parts | top1_by_eps(result)
    )
