"""A folder's results grouped by model, and ranked with their ties. A group of seeds is one row."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import get_args

from scipy.special import stdtrit

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warn
from benchbench._core.text import composed, some_of
from benchbench._metrics.comparability import comparable_sets
from benchbench._metrics.metrics import headline_metrics, metric_of
from benchbench._options import arithmetic_of
from benchbench._report.leaderboard.folder import GroupPattern, ResultFile
from benchbench._report.leaderboard.training import DeclaredTraining
from benchbench._report.seed_groups import SeedGroup
from benchbench._report.wording import DIGEST_DIGITS
from benchbench._results.schema import BenchmarkResult, Coverage, ModelInfo
from benchbench._stats.intervals import UPPER_QUANTILE, Estimate, difference

# Equal counts, summed in another order, differ in their last bits.
_DECIMALS = 8
# Two libraries' forms of one network differ by rounding, and two trainings by a thousand times as much.
_ROUNDING = 2e-5
FEWEST_TO_RANK = 1000
"""With fewer images than this, and under half of the set, chance and the choice of images set the order."""
UNFINISHED = ("incomplete", "stopped early")


@dataclass(frozen=True)
class ListedModel:
    """One model identity under one name. Its benchmarks may come from several results."""

    label: str
    identity: str
    model: ModelInfo
    precision: str
    training: DeclaredTraining
    results: list[ResultFile]


@dataclass
class Entry:
    """One model's result on a benchmark. Copies of it share an entry, even under different names."""

    models: list[ListedModel]
    stored: ResultFile
    benchmark: BenchmarkResult
    repeat: int | None = None
    """The number of this run, if several runs of one model gave different figures."""

    @property
    def adapting(self) -> str:
        """How its model was shown the images to adapt on, in words. It is empty if it did not adapt."""
        adaptation = self.stored.result.model.adaptation
        return f"adapted {adaptation.protocol}" if adaptation else ""

    @property
    def label(self) -> str:
        """All the entry's names joined with "=", and the run's number if there is one."""
        names = " = ".join(listed.label for listed in self.models)
        return f"{names}, run {self.repeat}" if self.repeat else names


@dataclass
class RankedRow:
    """One row of a ranking, which is one entry or the entries of a seed group."""

    label: str
    entries: list[Entry]
    rank: int = 0
    tied_with: list[int] = field(default_factory=list)

    @property
    def group(self) -> SeedGroup:
        """The row's runs, which give its figures."""
        return SeedGroup(self.label, [entry.stored.result for entry in self.entries])

    @property
    def training(self) -> DeclaredTraining:
        """All that the row's models were declared to be trained on. One seed cannot speak for another."""
        each = [DeclaredTraining.pooled(item.training for item in entry.models) for entry in self.entries]
        unstated = (
            [DeclaredTraining((), ("some seeds",))] if len({item.is_stated for item in each}) > 1 else []
        )
        return DeclaredTraining.pooled([*each, *unstated])

    @property
    def losses(self) -> tuple[float, ...]:
        """The means of the headline figures, signed so that lower is better."""
        each = zip(*map(_losses, self.entries), strict=True)
        return tuple(round(fmean(losses), _DECIMALS) for losses in each)


@dataclass(frozen=True)
class Ranking:
    """The results of one benchmark that share a protocol and images: best first, or for a sliver by name."""

    name: str
    metrics: list[str]
    """The headline metrics. The first one decides the rank."""
    rows: list[RankedRow]
    is_sliver: bool

    @property
    def entries(self) -> list[Entry]:
        """The entries of all rows."""
        return [entry for row in self.rows for entry in row.entries]


def listed_models(results: list[ResultFile]) -> list[ListedModel]:
    """Group results by name and identity, and return the models sorted by label."""
    by_name: dict[str, dict[str, list[ResultFile]]] = defaultdict(lambda: defaultdict(list))
    # Pool `trained_on` over all of a model's results, so that one that omits it cannot hide an overlap.
    stated: dict[str, list[str]] = defaultdict(list)
    for stored in sorted(results, key=_fullest_first):
        result = stored.result
        # Markdown shows each run of spaces as one.
        by_name[" ".join(composed(result.name).split()) or "unnamed"][result.identity].append(stored)
        stated[result.identity] += result.model.trained_on or []

    models = []
    for name, namesakes in by_name.items():
        adaptations = [own[0].result.model.adaptation for own in namesakes.values()]
        differ_in_seed = len({item.seed for item in adaptations if item}) == len(namesakes)
        for (identity, own), adaptation in zip(namesakes.items(), adaptations, strict=True):
            first = own[0].result
            mark = f"seed {adaptation.seed}" if adaptation and differ_in_seed else identity[:DIGEST_DIGITS]
            marks = [mark] if len(namesakes) > 1 else []
            marks += [first.precision] if arithmetic_of(first.precision) != "fp32" else []
            label = f"{name} ({', '.join(marks)})" if marks else name
            training = DeclaredTraining.of(stated[identity])
            models.append(ListedModel(label, identity, first.model, first.precision, training, own))
    return sorted(models, key=lambda listed: (listed.label.casefold(), listed.label, listed.identity))


def _fullest_first(stored: ResultFile) -> tuple[bool, str]:
    """Return a sort key that puts results with GMACs first and does not depend on file names."""
    return stored.result.model.gmacs is None, stored.result.to_json()


def rankings_of(name: str, models: list[ListedModel], patterns: list[GroupPattern]) -> list[Ranking]:
    """Return a benchmark's rankings, starting with the one closest to the official protocol."""
    # Adapting uses the test images, so it competes only with other methods that were shown them alike.
    by_adapting: dict[str, list[Entry]] = defaultdict(list)
    for entry in _entries_of(name, models):
        if _can_be_ranked(entry.benchmark):
            by_adapting[entry.adapting].append(entry)
    sets = [
        [own[place] for place in alike]
        for _, own in sorted(by_adapting.items())
        for alike in comparable_sets([entry.stored.result for entry in own], name)
    ]
    sets.sort(key=lambda alike: min(map(_distance_from_official, alike)))
    return [_ranked(name, _without_copies(alike), patterns, models) for alike in sets]


def incomplete_entries(name: str, models: list[ListedModel]) -> list[Entry]:
    """Return an entry for each distinct result of the benchmark that has no figure to list."""
    entries = [entry for entry in _entries_of(name, models) if not _can_be_ranked(entry.benchmark)]
    return list({(entry.label, entry.benchmark.data_checksum): entry for entry in entries}.values())


def _can_be_ranked(benchmark: BenchmarkResult) -> bool:
    return benchmark.coverage not in UNFINISHED and bool(headline_metrics(benchmark))


def _entries_of(name: str, models: list[ListedModel]) -> list[Entry]:
    return [
        Entry([listed], stored, stored.result.benchmarks[name])
        for listed in models
        for stored in listed.results
        if name in stored.result.benchmarks
    ]


def _distance_from_official(entry: Entry) -> tuple[int, ...]:
    benchmark = entry.benchmark
    return (
        bool(entry.adapting),
        bool(benchmark.class_subset),
        bool(benchmark.generated or benchmark.has_other_pixels),
        not benchmark.standard,
        bool(benchmark.selection),
        -benchmark.protocol,
        get_args(Coverage).index(benchmark.coverage),
        -(benchmark.sample.passes if benchmark.sample else benchmark.images),
    )


def _losses(entry: Entry) -> tuple[float, ...]:
    """Return an entry's headline figures, signed so that lower is better."""
    return tuple(
        round(entry.benchmark.metrics[key].value, _DECIMALS)
        * (1 if metric_of(key, entry.benchmark).better == "lower" else -1)
        for key in headline_metrics(entry.benchmark)
    )


def _is_copy(first: Entry, second: Entry) -> bool:
    """Return whether two entries are one set of weights with one result.

    Another library's keys give the same weights another hash. They still give the same calibration error.
    """
    ours, theirs = first.models[0], second.models[0]
    if _losses(first) != _losses(second):
        return False
    if ours.identity == theirs.identity:
        return True
    figures, others = first.benchmark.metrics, second.benchmark.metrics
    shared = figures.keys() & others.keys()
    costs = {(listed.model.parameters, listed.model.gmacs) for listed in (ours, theirs)}
    # A perfect or a probed model's calibration error may follow from its accuracy, and so shows nothing.
    is_telling = "ece" in shared and figures["ece"].value > 100 * _ROUNDING and not ours.model.probe
    return (
        (is_telling or ours.model.replicate == theirs.model.replicate)
        and (len(costs), first.benchmark.conditions) == (1, second.benchmark.conditions)
        and all(math.isclose(figures[key].value, others[key].value, abs_tol=_ROUNDING) for key in shared)
    )


def _without_copies(entries: list[Entry]) -> list[Entry]:
    kept: list[Entry] = []
    for entry in entries:
        if not (first := next((other for other in kept if _is_copy(other, entry)), None)):
            kept.append(entry)
            continue
        # Only a copy that has its rows beside it gets the metrics that were added after it was stored.
        if len(entry.benchmark.metrics) > len(first.benchmark.metrics):
            first.stored, first.benchmark = entry.stored, entry.benchmark
        if not any(entry.models[0] is known for known in first.models):
            first.models += entry.models
    return kept


def _ranked(
    name: str, entries: list[Entry], patterns: list[GroupPattern], models: list[ListedModel]
) -> Ranking:
    metrics = headline_metrics(entries[0].benchmark)
    if odd := next((entry for entry in entries if headline_metrics(entry.benchmark) != metrics), None):
        raise BenchbenchError(
            f"{entries[0].stored.file} and {odd.stored.file} share a protocol for {name} but not its "
            "metrics, so one was altered. Run its eval command again."
        )
    _number_repeats(name, sorted(entries, key=_losses))
    rows = [row for pattern in patterns if (row := _group_row(pattern, entries, models))]
    grouped = [entry for row in rows for entry in row.entries]
    rows += [
        RankedRow(entry.label, [entry]) for entry in entries if not any(entry is item for item in grouped)
    ]
    rows.sort(key=lambda row: (row.label.casefold(), row.label))
    if _is_sliver(name, entries[0].benchmark):
        return Ranking(name, metrics, rows, is_sliver=True)
    rows.sort(key=lambda row: row.losses)
    losses, estimates = [row.losses[0] for row in rows], [_estimate(row, metrics[0]) for row in rows]
    for row, loss in zip(rows, losses, strict=True):
        row.rank = losses.index(loss) + 1
    for row, ours in zip(rows, estimates, strict=True):
        others = ((other, theirs) for other, theirs in zip(rows, estimates, strict=True) if other is not row)
        row.tied_with = sorted({other.rank for other, theirs in others if _is_tie(ours, theirs)})
    return Ranking(name, metrics, rows, is_sliver=False)


def _is_sliver(name: str, benchmark: BenchmarkResult) -> bool:
    drawn_from = (item.drawn_from for item in (benchmark.perturbation, benchmark.sample) if item)
    whole = recorded_benchmark(name, benchmark).manifest.images or next(filter(None, drawn_from), 0)
    return benchmark.images < min(FEWEST_TO_RANK, whole / 2)


def _estimate(row: RankedRow, key: str) -> Estimate:
    """Return a row's figure with its interval, which for a group covers the images and the seeds."""
    figures = [entry.benchmark.metrics[key] for entry in row.entries]
    value, seeds = fmean(figure.value for figure in figures), len(figures)
    over_seeds = 0.0
    if seeds > 1:
        spread = stdev(figure.value for figure in figures)
        over_seeds = float(stdtrit(seeds - 1, UPPER_QUANTILE)) * spread / math.sqrt(seeds)
    below = math.hypot(value - fmean(figure.low for figure in figures), over_seeds)
    above = math.hypot(fmean(figure.high for figure in figures) - value, over_seeds)
    return Estimate(value, value - below, value + above)


def _is_tie(first: Estimate, second: Estimate) -> bool:
    gap = difference(first, second)
    return gap.low <= 0 <= gap.high


def _number_repeats(name: str, entries: list[Entry]) -> None:
    by_label: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_label[entry.label].append(entry)
    for label, repeats in by_label.items():
        if len(repeats) > 1:
            files = " and ".join(str(entry.stored.file) for entry in repeats)
            warn(f"{files} give {label} different figures on the same {name} images. Each is listed.")
            for number, entry in enumerate(repeats, 1):
                entry.repeat = number


def is_member(listed: ListedModel, group: GroupPattern) -> bool:
    """Return whether a model belongs to a seed group."""
    return group.matches(listed.results[0].result.name)


def check_groups(groups: list[GroupPattern], models: list[ListedModel]) -> None:
    """Refuse a group that has fewer than two models, or whose name another group has."""
    named: dict[str, GroupPattern] = {}
    for group in groups:
        if (first := named.setdefault(group.name, group)) is not group:
            raise BenchbenchError(f"{first.file} and {group.file} both define {group.name}. Rename one.")
        members = [listed for listed in models if is_member(listed, group)]
        if len({listed.model.replicate for listed in members}) < 2:
            found = f"only the weights of {members[0].label}" if members else "no model"
            names = sorted({listed.results[0].result.name for listed in models})
            raise BenchbenchError(
                f"The pattern '{group.pattern}' in {group.file} matches {found}, and a group needs two. "
                "It is matched against the models' names, not their files' "
                f"({some_of(names) or 'there are none'}). "
                "Change it, or remove the line."
            )


def _group_row(pattern: GroupPattern, entries: list[Entry], models: list[ListedModel]) -> RankedRow | None:
    """Return the row of a seed group, if at least two of these entries belong to it."""
    own = [entry for entry in entries if any(is_member(listed, pattern) for listed in entry.models)]
    group = SeedGroup(pattern.name, [entry.stored.result for entry in own])
    if twins := group.same_weights():
        first, second = (own[place].stored.file for place in twins)
        raise BenchbenchError(
            f"{first} and {second} in the group {group.name} have the same weights, which would "
            f"understate its spread. Remove one, or narrow {pattern.file}."
        )
    if not group.is_averaged:
        return None
    group.check_one_method()
    members = len({listed.model.replicate for listed in models if is_member(listed, pattern)})
    runs = f"{len(own)} of {members}" if len(own) < members else len(own)
    return RankedRow(f"{pattern.name} ({runs} runs)", own)
