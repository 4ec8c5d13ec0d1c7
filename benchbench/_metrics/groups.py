"""The figures of --group-by: each group's, the worst of them, and their mean by training counts."""

from typing import NamedTuple

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import option
from benchbench._core.text import all_of, counted, printable, some_of
from benchbench._metrics.base import Metric, Outcomes, Scoring, text_codes
from benchbench._results.rows import GROUP_COLUMN
from benchbench._results.schema import BenchmarkResult, Group, Grouping, GroupResult, MetricValue
from benchbench._stats.groups import error_ratios, linearised_lowest, lowest
from benchbench._stats.intervals import ClassAccuracies, Codes, Estimate, Floats, Linearised


class _Scored(NamedTuple):
    """A set's groups, divided by whether they have rows."""

    accuracies: ClassAccuracies
    groups: list[Group]
    """Those that have rows, in the order of `accuracies`."""
    lacking: list[Group]

    @classmethod
    def of(cls, outcomes: Outcomes, grouping: Grouping) -> "_Scored":
        """Sort the rows into the groups of the classes that the model has."""
        labels, subset = outcomes.benchmark.class_map.labels, set(outcomes.benchmark.class_subset)
        groups = [group for group in grouping.groups if not subset or group.label in subset]
        places = {(group.label, group.name): place for place, group in enumerate(groups)}
        codes, names = text_codes(outcomes.rows[GROUP_COLUMN])
        row_of_source = np.zeros(len(outcomes.source_names), np.int64)
        row_of_source[outcomes.source] = np.arange(len(codes))
        pairs = zip(outcomes.label[row_of_source].tolist(), codes[row_of_source].tolist(), strict=True)
        place = np.array([places[labels[label], names[code]] for label, code in pairs])
        accuracies = _accuracies(outcomes, place[outcomes.source])
        present = set(accuracies.labels.tolist())
        return cls(
            accuracies,
            [groups[place] for place in sorted(present)],
            [group for place, group in enumerate(groups) if place not in present],
        )

    @property
    def weights(self) -> Floats:
        """The training images of each group that has rows."""
        return np.array([group.training_images or 0 for group in self.groups], np.float64)


def _accuracies(outcomes: Outcomes, group: Codes) -> ClassAccuracies:
    """Return each group's accuracy over the conditions that top-1 averages. A row of group -1 is in none."""
    kept, sources = outcomes.is_scored & (group >= 0), len(outcomes.source_names)
    return ClassAccuracies(
        outcomes.correct[kept], group[kept], outcomes.source[kept], sources, outcomes.original
    )


def _title(group: Group) -> str:
    return printable(f"class {group.label} with {group.name}")


class WorstGroup(Metric):
    """The lowest top-1 among the groups that the set has (Sagawa et al. 2020)."""

    name, label, headline = "worst_group", "worst group", True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        assert scoring.setup.grouping
        scored = _Scored.of(scoring.outcomes, scoring.setup.grouping)
        if lacking := [_title(group) for group in scored.lacking if group.images]:
            scoring.withheld[self.name] = (
                f"No {self.label}: no image was scored of {some_of(lacking, 3)}, which may be the worst. "
                f"Score more images, as with a larger {option('sample')} or none."
            )
            return None
        return lowest(scored.accuracies.estimates)

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        if not (outcomes.grouping and outcomes.grouping.groups):
            return None
        scored = _Scored.of(outcomes, outcomes.grouping)
        return None if any(group.images for group in scored.lacking) else linearised_lowest(scored.accuracies)

    def note(self, benchmark: Benchmark, result: BenchmarkResult) -> str:
        columns = all_of(result.grouping.columns if result.grouping else ["its groups"])
        return f"Worst group is the lowest top-1 of any class at one value of {columns}."


class TrainingWeightedTop1(Metric):
    """The mean of the groups' top-1, weighted by their training images, as Waterbirds' average is."""

    name, label, is_in_overview = "weighted_top1", "training-weighted top-1", True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        assert scoring.setup.grouping
        scored = _Scored.of(scoring.outcomes, scoring.setup.grouping)
        if lacking := [_title(group) for group in scored.lacking if group.training_images]:
            scoring.withheld[self.name] = (
                f"No {self.label}: no image was scored of {some_of(lacking, 3)}, which training has."
            )
            return None
        return scored.accuracies.weighted(scored.weights) if scored.weights.any() else None

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        if not (outcomes.grouping and outcomes.grouping.groups):
            return None
        scored = _Scored.of(outcomes, outcomes.grouping)
        is_known = scored.weights.any() and not any(group.training_images for group in scored.lacking)
        return scored.accuracies.linearised_mean(scored.weights) if is_known else None


def describe_worst(groups: list[GroupResult]) -> str:
    """Return a sentence that names the worst group."""
    worst = min(groups, key=lambda group: group.top1.value)
    among, size = counted(len(groups), "group"), counted(worst.images, "image")
    return f"The worst of {among} is {_title(worst)} ({size})."


def group_metrics(scoring: Scoring) -> tuple[str, ...]:
    """Return the names of the metrics that a grouped benchmark gains. ImageNet-X's factors give none."""
    grouping = scoring.setup.grouping
    is_suited = grouping and grouping.groups and "top1" in scoring.outcomes.benchmark.metrics
    return (WorstGroup.name, TrainingWeightedTop1.name) if is_suited else ()


def group_results(outcomes: Outcomes, grouping: Grouping) -> list[GroupResult] | None:
    """Return the figures of each group or factor that has rows."""
    if not grouping.groups:
        return _factor_results(outcomes)
    found, groups, _ = _Scored.of(outcomes, grouping)
    return [
        GroupResult(**group.model_dump(exclude={"images"}), images=images, top1=MetricValue.of(top1, 100))
        for group, images, top1 in zip(groups, found.images.tolist(), found.estimates, strict=True)
    ]


def _factor_results(outcomes: Outcomes) -> list[GroupResult] | None:
    """Return each factor's figures, from the commonest factor to the rarest (Idrissi et al. 2022)."""
    factor, names = text_codes(outcomes.rows[GROUP_COLUMN])
    if not (outcomes.is_scored & (factor >= 0)).any():
        return None
    found = _accuracies(outcomes, factor)
    ratios = error_ratios(found, _accuracies(outcomes, np.minimum(factor, 0)))
    results = [
        GroupResult(
            name=names[code],
            images=images,
            top1=MetricValue.of(top1, 100),
            error_ratio=MetricValue.of(ratio) if ratio else None,
        )
        for code, images, top1, ratio in zip(
            found.labels, found.images.tolist(), found.estimates, ratios, strict=True
        )
    ]
    return sorted(results, key=lambda item: (-item.images, item.name))
