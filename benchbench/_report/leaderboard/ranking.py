"""A folder's results grouped by model, and ranked with their statistical ties and their seed groups."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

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
from benchbench._stats.intervals import Estimate, difference

# Equal counts, summed in another order, differ in their last bits.
_DECIMALS = 8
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
class RankedRow:
    """One model's figures. Copies of a result share a row, even under different names."""

    models: list[ListedModel]
    stored: ResultFile
    benchmark: BenchmarkResult
    repeat: int | None = None
    """The number of this run, if several runs of one model gave different figures."""
    rank: int = 0
    tied_with: list[int] = field(default_factory=list)

    @property
    def adapting(self) -> str:
        """How its model was shown the images to adapt on, in words. It is empty if it did not adapt."""
        adaptation = self.stored.result.model.adaptation
        return f"adapted {adaptation.protocol}" if adaptation else ""

    @property
    def label(self) -> str:
        """All the row's names joined with "=", and the run's number if there is one."""
        names = " = ".join(listed.label for listed in self.models)
        return f"{names}, run {self.repeat}" if self.repeat else names


@dataclass(frozen=True)
class Ranking:
    """The results of one benchmark that share a protocol and images, best first."""

    name: str
    metrics: list[str]
    """The headline metrics. The first one decides the rank."""
    rows: list[RankedRow]


class RankedGroup(NamedTuple):
    """The members of a seed group that appear in one ranking."""

    group: SeedGroup
    rows: list[RankedRow]
    members: int
    """The number of the group's models on the whole page. Some may be missing from this ranking."""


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


def rankings_of(name: str, models: list[ListedModel]) -> list[Ranking]:
    """Return a benchmark's rankings, starting with the one closest to the official protocol."""
    rows = [row for row in _rows_of(name, models) if _can_be_ranked(row.benchmark)]
    # Adapting uses the test images, so it competes only with other methods that were shown them alike.
    by_adapting: dict[str, list[RankedRow]] = defaultdict(list)
    for row in rows:
        by_adapting[row.adapting].append(row)
    sets = [
        [own[place] for place in alike]
        for _, own in sorted(by_adapting.items())
        for alike in comparable_sets([row.stored.result for row in own], name)
    ]
    sets.sort(key=lambda alike: min(map(_distance_from_official, alike)))
    return [_ranked(name, _without_copies(alike)) for alike in sets]


def incomplete_rows(name: str, models: list[ListedModel]) -> list[RankedRow]:
    """Return a row for each distinct result of the benchmark that cannot be ranked."""
    rows = [row for row in _rows_of(name, models) if not _can_be_ranked(row.benchmark)]
    return list({(row.label, row.benchmark.data_checksum): row for row in rows}.values())


def _can_be_ranked(benchmark: BenchmarkResult) -> bool:
    return benchmark.coverage not in UNFINISHED and bool(headline_metrics(benchmark))


def _rows_of(name: str, models: list[ListedModel]) -> list[RankedRow]:
    return [
        RankedRow([listed], stored, stored.result.benchmarks[name])
        for listed in models
        for stored in listed.results
        if name in stored.result.benchmarks
    ]


def _distance_from_official(row: RankedRow) -> tuple[int, ...]:
    benchmark = row.benchmark
    return (
        bool(row.adapting),
        bool(benchmark.class_subset),
        bool(benchmark.generated),
        not benchmark.standard,
        bool(benchmark.selection),
        -benchmark.protocol,
        get_args(Coverage).index(benchmark.coverage),
        -(benchmark.sample.passes if benchmark.sample else benchmark.images),
    )


def _losses(row: RankedRow) -> tuple[float, ...]:
    """Return a row's headline figures, signed so that lower is better."""
    return tuple(
        round(row.benchmark.metrics[key].value, _DECIMALS)
        * (1 if metric_of(key, row.benchmark).better == "lower" else -1)
        for key in headline_metrics(row.benchmark)
    )


def _without_copies(rows: list[RankedRow]) -> list[RankedRow]:
    kept: dict[tuple[str, tuple[float, ...]], RankedRow] = {}
    for row in rows:
        (listed,) = row.models
        first = kept.setdefault((listed.identity, _losses(row)), row)
        # Only a copy that has its rows beside it gets the metrics that were added after it was stored.
        if len(row.benchmark.metrics) > len(first.benchmark.metrics):
            first.stored, first.benchmark = row.stored, row.benchmark
        if not any(listed is known for known in first.models):
            first.models.append(listed)
    return list(kept.values())


def _ranked(name: str, rows: list[RankedRow]) -> Ranking:
    metrics = headline_metrics(rows[0].benchmark)
    if odd := next((row for row in rows if headline_metrics(row.benchmark) != metrics), None):
        raise BenchbenchError(
            f"{rows[0].stored.file} and {odd.stored.file} share a protocol for {name} but not its metrics, "
            "so one was altered. Run its eval command again."
        )
    rows = sorted(rows, key=_losses)
    _number_repeats(name, rows)
    losses = [_losses(row)[0] for row in rows]
    figures = [row.benchmark.metrics[metrics[0]] for row in rows]
    estimates = [Estimate(figure.value, figure.low, figure.high) for figure in figures]
    for row, loss in zip(rows, losses, strict=True):
        row.rank = losses.index(loss) + 1
    for row, ours in zip(rows, estimates, strict=True):
        others = ((other, theirs) for other, theirs in zip(rows, estimates, strict=True) if other is not row)
        row.tied_with = sorted({other.rank for other, theirs in others if _is_tie(ours, theirs)})
    return Ranking(name, metrics, rows)


def _is_tie(first: Estimate, second: Estimate) -> bool:
    gap = difference(first, second)
    return gap.low <= 0 <= gap.high


def _number_repeats(name: str, rows: list[RankedRow]) -> None:
    by_label: dict[str, list[RankedRow]] = defaultdict(list)
    for row in rows:
        by_label[row.label].append(row)
    for label, repeats in by_label.items():
        if len(repeats) > 1:
            files = " and ".join(str(row.stored.file) for row in repeats)
            warn(f"{files} give {label} different figures on the same {name} images. Each is listed.")
            for number, row in enumerate(repeats, 1):
                row.repeat = number


def _is_member(listed: ListedModel, group: GroupPattern) -> bool:
    return group.matches(listed.results[0].result.name)


def check_groups(groups: list[GroupPattern], models: list[ListedModel]) -> None:
    """Refuse a group that has fewer than two models, or whose name another group has."""
    named: dict[str, GroupPattern] = {}
    for group in groups:
        if (first := named.setdefault(group.name, group)) is not group:
            raise BenchbenchError(f"{first.file} and {group.file} both define {group.name}. Rename one.")
        members = [listed for listed in models if _is_member(listed, group)]
        if len({listed.model.replicate for listed in members}) < 2:
            found = f"only the weights of {members[0].label}" if members else "no model"
            names = sorted({listed.results[0].result.name for listed in models})
            raise BenchbenchError(
                f"The pattern '{group.pattern}' in {group.file} matches {found}, and a group needs two. "
                "It is matched against the models' names, not their files' "
                f"({some_of(names) or 'there are none'}). "
                "Change it, or remove the line."
            )


def ranked_groups(
    ranking: Ranking, patterns: list[GroupPattern], models: list[ListedModel]
) -> list[RankedGroup]:
    """Return the groups that have at least two rows in a ranking, with the best mean first."""
    found = []
    for pattern in sorted(patterns, key=lambda pattern: pattern.name):
        rows = [row for row in ranking.rows if any(_is_member(listed, pattern) for listed in row.models)]
        group = SeedGroup(pattern.name, [row.stored.result for row in rows])
        if twins := group.same_weights():
            first, second = (rows[place].stored.file for place in twins)
            raise BenchbenchError(
                f"{first} and {second} in the group {group.name} have the same weights, which would "
                f"understate its spread. Remove one, or narrow {pattern.file}."
            )
        if group.is_averaged:
            group.check_one_method()
            weights = {listed.model.replicate for listed in models if _is_member(listed, pattern)}
            found.append(RankedGroup(group, rows, len(weights)))
    return sorted(found, key=lambda item: sum(_losses(row)[0] for row in item.rows) / len(item.rows))
