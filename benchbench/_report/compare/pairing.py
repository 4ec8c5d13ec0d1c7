"""A comparison's rows, with each one's paired differences from the first or the reason why it has none.

Only the differences are kept, so the stored rows of one benchmark are freed before the next are read.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.registry import benchmark_name
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import counted, some_of
from benchbench._metrics.agreement import Agreement
from benchbench._metrics.base import Metric
from benchbench._metrics.comparability import comparable_sets, differences
from benchbench._metrics.metrics import BUILTIN_METRICS, metric_of
from benchbench._metrics.paired import (
    NotComparable,
    check_finished,
    have_other_noise,
    is_defined_differently,
    pair_runs,
)
from benchbench._metrics.result import Result
from benchbench._metrics.severities import AtSeverity, with_severities
from benchbench._report.compare.find_runs import FoundRuns, chosen_benchmarks, named_rows, renamed
from benchbench._report.document import Mark
from benchbench._report.seed_groups import SeedGroup
from benchbench._report.wording import (
    ROUNDING,
    assumptions_of,
    figure_text,
    overview_keys,
    said_once,
    short_title,
    subjects_by_text,
)
from benchbench._results.folder import read_unfinished
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Linearised
from benchbench._stats.paired import Change, group_change

ALL_RUNS = "All runs: "
NARROWED = "‡"


@dataclass(frozen=True)
class Difference:
    """One figure of a later row minus that of the first, with its paired interval."""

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
class Pairing:
    """All the differences between two rows on one benchmark. Those by class and condition ignore groups."""

    differences: dict[str, Difference]
    images: int
    is_narrowed: bool
    by_class: dict[str, Change]
    by_condition: dict[Condition, Change]
    agreement: Agreement | None
    """None if either row is a group, since any one pair of members would stand for the rest."""


class ComparedRuns:
    """The single runs and then the groups as rows, from which every output of a comparison is built.

    Its methods take a benchmark's `name`, and the `key` of one of its figures.
    """

    def __init__(
        self,
        found: FoundRuns,
        benchmarks: str | Iterable[str] | None,
        names: str | Iterable[str] | None,
        asked: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`asked` holds the benchmark and key of each column that the user named, as they were typed."""
        self.found, self.has_given_names = found, names is not None
        self.rows = [
            SeedGroup(row.name, [_with_asked(run, asked) for run in row.runs])
            for row in named_rows(found, names)
        ]
        self.first, self.others = self.rows[0], self.rows[1:]
        self.has_groups = any(row.is_averaged for row in self.rows)
        self.runs = [run for row in self.rows for run in row.runs]
        """Every run, including each group's members. No two have the same name."""
        self.benchmarks = chosen_benchmarks(self.runs, benchmarks)
        for row in self.rows:
            _check_group(row, self.benchmarks)
        for row in self.others:
            _check_independent(self.first, row)
        self._pairings = {
            (row, name): _pair(self.first, row, name) for row in self.others for name in self.benchmarks
        }
        self._comparable: dict[tuple[str, str], list[SeedGroup]] = {}

    def is_named_by_user(self, row: SeedGroup) -> bool:
        """Return whether a row has a name that was typed for this comparison, as a group's always is."""
        return self.has_given_names or self.rows.index(row) >= len(self.found.single)

    def having(self, name: str) -> list[tuple[SeedGroup, BenchmarkResult]]:
        """Return each row that has a benchmark, with its first run's result on it."""
        return [(row, setup) for row in self.rows if (setup := row.setup(name))]

    def results(self, name: str) -> list[BenchmarkResult]:
        """Return every run's result on a benchmark."""
        return [run.benchmarks[name] for run in self.runs if name in run.benchmarks]

    def title(self, name: str) -> str:
        """Return what headings call a benchmark."""
        return short_title(name, self.results(name)[0])

    def metric(self, name: str, key: str) -> Metric:
        """Return the metric behind a figure."""
        return metric_of(key, *self.results(name))

    @cached_property
    def columns(self) -> list[tuple[str, str]]:
        """The benchmark and key of each headline figure."""
        return [(name, key) for name in self.benchmarks for key in overview_keys(name, self.results(name))]

    @cached_property
    def overview(self) -> list[tuple[str, str]]:
        """The headline figures, and then those at one severity that the user named."""
        keys = (
            (name, key) for name in self.benchmarks for item in self.results(name) for key in item.metrics
        )
        named = (column for column in dict.fromkeys(keys) if isinstance(self.metric(*column), AtSeverity))
        return [*self.columns, *named]

    def comparable(self, name: str, key: str) -> list[SeedGroup]:
        """Return the largest set of rows whose values of a figure are comparable.

        Of two equally large sets, the one on more images is taken, and then the earlier.
        """
        if (name, key) not in self._comparable:
            rows = [row for row in self.rows if row.figure(name, key)]
            runs = [row.runs[0] for row in rows]
            sets = comparable_sets(runs, name, key)
            largest = max(
                sets, key=lambda same: (len(same), runs[same[0]].benchmarks[name].images), default=[]
            )
            self._comparable[name, key] = [rows[place] for place in largest]
        return self._comparable[name, key]

    def stands_apart(self, row: SeedGroup, name: str, key: str) -> bool:
        """Return whether a row has a figure that is not comparable with the rest of its column."""
        return bool(row.figure(name, key)) and row not in self.comparable(name, key)

    def best(self, name: str, key: str, digits: int = 2) -> list[SeedGroup]:
        """Return the comparable rows with the best value as it is shown, or none if all are equal."""
        values = {
            row: float(figure_text(figure.value, digits))
            for row in self.comparable(name, key)
            if (figure := row.figure(name, key))
        }
        if len(set(values.values())) < 2:
            return []
        best = (max if self.metric(name, key).better == "higher" else min)(values.values())
        return [row for row, value in values.items() if value == best]

    def pairing(self, row: SeedGroup, name: str) -> Pairing | None:
        """Return a row's differences from the first on a benchmark, or None if they cannot be paired."""
        found = self._pairings.get((row, name))
        return found if isinstance(found, Pairing) else None

    def difference(self, row: SeedGroup, name: str, key: str) -> Difference | None:
        """Return a row's difference from the first in one figure, or None if it cannot be computed."""
        pairing = self.pairing(row, name)
        return pairing.differences.get(key) if pairing else None

    def agreement(self, row: SeedGroup, name: str) -> Agreement | None:
        """Return how a row's answers differ from the first's, or None unless they are two runs that pair."""
        pairing = self.pairing(row, name)
        return pairing.agreement if pairing else None

    def why_no_difference(self, row: SeedGroup, name: str, key: str) -> str | None:
        """Return why a figure cannot be compared with the first row's, or None if nothing prevents it."""
        first, found = self.first, self._pairings.get((row, name))
        if not isinstance(found, Pairing):
            return found
        if key in found.differences:
            return None
        if key not in first.keys(name):
            return f"{first.name} lacks some {name} figures of {row.name}, so those cannot be compared."
        for side in (first, row):
            if key in side.keys(name) and not side.figure(name, key):
                return _no_mean(side, name)
        if (metric := self.metric(name, key)).is_paired_with_clean:
            label = metric.label[0].upper() + metric.label[1:]
            figures = "Retention and relative mCE" if key in ("retention", "relative_mce") else label
            return (
                f"{figures} on {name} cannot be compared between {first.name} and "
                f"{row.name}, because their clean images differ. Run both with one copy of the clean set."
            )
        if is_defined_differently(key, first.runs[0].benchmarks[name], row.runs[0].benchmarks[name]):
            return (
                f"{key} cannot be compared between {first.name} and {row.name}, because its plug-in "
                "was changed. Run both again with the same plug-in, which reuses their rows."
            )
        if "." in key:
            return (
                f"{first.name} and {row.name} have extra corruptions of {name} on different images, "
                "so those cannot be compared."
            )
        return "This metric has no paired interval."

    @property
    def assumptions(self) -> list[str]:
        """The runs' assumptions, each after the names of the runs that it concerns."""
        return self._by_text(
            (run.name, text) for run in self.runs for text in assumptions_of(run, self.benchmarks)
        )

    @cached_property
    def warnings(self) -> list[str]:
        """Warnings about what could not be compared in full, along with each run's own warnings."""
        own = self._by_text(self._own_warnings())
        return list(
            dict.fromkeys([*self.found.warnings, *self._group_warnings(), *self._pairing_warnings(), *own])
        )

    def _by_text(self, notes: Iterable[tuple[str, str]]) -> list[str]:
        return [
            (ALL_RUNS if len(names) == len(self.runs) > 1 else f"{', '.join(names)}: ") + text
            for text, names in subjects_by_text(notes).items()
        ]

    def _own_warnings(self) -> Iterator[tuple[str, str]]:
        yield from ((run.name, text) for run in self.runs for text in run.model.caveats)
        for run in self.runs:
            if run._folder and (reason := read_unfinished(run.path).explain(run.path.name, self.benchmarks)):
                yield run.name, reason
        for run in self.runs:
            own = (name for name in self.benchmarks if name in run.benchmarks)
            notes = ((name, text) for name in own for text in run.benchmarks[name].warnings)
            yield from ((run.name, text) for text in said_once(notes))

    def _group_warnings(self) -> Iterator[str]:
        for row in self.rows:
            if row.mixes_models:
                yield (
                    f"The runs of {row.name} differ in architecture or precision, and not only in their seed."
                )
            yield from filter(None, (_no_mean(row, name) for name in self.benchmarks))
        for group, runs in self.found.groups.items():
            if not runs[1:]:
                yield f"The group {group} has only one run, so it shows no spread between seeds."

    def _pairing_warnings(self) -> Iterator[str]:
        for row in self.rows:
            if absent := [name for name in self.benchmarks if not row.setup(name)]:
                yield (
                    f"{_lacks(row.name, absent)} Run what is missing, or choose with {option('benchmarks')}."
                )
        for name in self.benchmarks:
            for row in self.others:
                if row.setup(name) and self.first.setup(name):
                    yield from self._warnings_of_pair(row, name)
            # Pairing is refused before it looks at the protocols or images, which may differ as well.
            finished = [_leader(row) for row, setup in self.having(name) if not setup.missing]
            for run in finished[1:]:
                is_unpaired = _obstacle(self.first.runs[0], name) or _obstacle(run, name)
                if is_unpaired and (causes := differences(finished[0], run, name)):
                    yield (
                        f"The {name} runs of {finished[0].name} and {run.name} differ in "
                        f"{' and '.join(causes.values())}, so their figures cannot be compared."
                    )

    def _warnings_of_pair(self, row: SeedGroup, name: str) -> Iterator[str]:
        if isinstance(pairing := self._pairings[row, name], str):
            yield pairing
            return
        if pairing.is_narrowed:
            yield (
                f"{self.first.name} and {row.name} cover different amounts of {name}. Their "
                f"differences are over the rows that both have, from {counted(pairing.images, 'image')}."
            )
        # One figure can fail to pair: the clean sets, the extra corruptions or a plug-in's code may differ.
        for key in row.keys(name):
            could_pair = self.metric(name, key).is_paired_with_clean or key not in BUILTIN_METRICS
            if could_pair and any(other.figure(name, key) for other in self.rows if other is not row):
                yield from filter(None, [self.why_no_difference(row, name, key)])


def _with_asked(run: Result, asked: Sequence[tuple[str, str]]) -> Result:
    """Return a run with the named figures that no result stores."""
    metrics: dict[str, list[Metric]] = {}
    for typed, key in asked:
        # The paper's table explains a name that is wrong.
        with suppress(BenchbenchError, KeyError):
            name = benchmark_name(typed, run.benchmarks)
            metric = metric_of(key, run.benchmarks[name])
            metrics.setdefault(name, []).append(metric)
    for name, named in metrics.items():
        run = with_severities(run, name, named)
    return run


def _no_mean(row: SeedGroup, name: str) -> str | None:
    if partial := [key for key in row.keys(name) if not row.figure(name, key)]:
        return f"No mean of {some_of(partial)} on {name}: only some runs of {row.name} have it."
    return None


def _check_group(group: SeedGroup, benchmarks: Sequence[str]) -> None:
    """Raise unless a group's runs are different models, all measured in the same way on the same images."""
    group.check_one_method()
    if twins := group.same_weights():
        raise BenchbenchError(
            f"{' and '.join(group.runs[place].name for place in twins)} in the group {group.name} have the "
            "same weights, which would understate its spread. Keep only one of them."
        )
    first, *others = group.runs
    for name in benchmarks if others else ():
        if not any(name in run.benchmarks for run in group.runs):
            continue
        try:
            for run in group.runs:
                check_finished(run, name)
        except NotComparable as error:
            raise BenchbenchError(f"Cannot average the group {group.name}. {error}") from None
        shared = [key for key in group.keys(name) if group.figure(name, key)]
        for run in others:
            if causes := next(filter(None, (differences(first, run, name, key) for key in shared)), None):
                raise BenchbenchError(
                    f"Cannot average the group {group.name}: the {name} runs of {first.name} and {run.name} "
                    f"differ in {' and '.join(causes.values())}. Run its members with the same settings and "
                    f"data, narrow its pattern, or choose with {option('benchmarks')}."
                )


def _check_independent(first: SeedGroup, row: SeedGroup) -> None:
    """Refuse a group that shares a model with the first row, since their means would not be independent."""
    weights = {run.model.replicate for run in first.runs}
    shared = next((run for run in row.runs if run.model.replicate in weights), None)
    if shared and (row.is_averaged or first.is_averaged):
        raise BenchbenchError(
            f"The weights of {shared.name} are in both {first.name} and {row.name}, so those cannot be "
            "compared. Narrow the pattern, so that each model is in one row."
        )


def _leader(row: SeedGroup) -> Result:
    """Return a row's first run under the row's name, which stands for the row in messages."""
    return renamed(row.runs[0], row.name)


def _lacks(run: str, names: list[str]) -> str:
    return f"{run} lacks {', '.join(names)}, so it cannot be compared there."


def _obstacle(run: Result, name: str) -> str | None:
    """Return why this run cannot be paired with any other, or None.

    The text names no path, because reports get shared.
    """
    if name not in run.benchmarks:
        return _lacks(run.name, [name])
    if missing := run.benchmarks[name].missing:
        return (
            f"The {name} run of {run.name} is incomplete, so it cannot be compared. Add the "
            f"{counted(len(missing), 'missing condition')} to the data and run again."
        )
    if not run._has_rows(name):
        return (
            f"{run.name} has no rows (predictions/), and differences need them. "
            "Keep the whole run folder, not just its result.json."
        )
    return None


def _pair(first: SeedGroup, row: SeedGroup, name: str) -> Pairing | str:
    """Return a row's differences from the first on a benchmark, or the reason why there are none."""
    ours, theirs = _leader(first), _leader(row)
    for run in (ours, theirs, *first.runs[1:], *row.runs[1:]):
        if reason := _obstacle(run, name):
            return reason
    try:
        pair = pair_runs(ours, theirs, name, with_clean=True, across_seeds=True)
        keys = [key for key in first.keys(name) if first.figure(name, key) and row.figure(name, key)]
        changes = {key: change for key in keys if (change := pair.change(key))}
        if first.is_averaged or row.is_averaged:
            # The first runs have shown which figures can be compared.
            changes = _group_changes(first, row, name, list(changes))
    except NotComparable as error:
        return str(error)
    found = {}
    for key, change in changes.items():
        # The clean rows and the extra corruptions can be narrowed when the others are not.
        is_own = all(
            (figure := side.figure(name, key)) and math.isclose(shared, figure.value, abs_tol=ROUNDING)
            for shared, side in ((change.first, first), (change.second, row))
        )
        found[key] = Difference(metric_of(key, ours.benchmarks[name]), change, pair.is_narrowed or not is_own)
    by_class = pair.top1_by_class if "top1" in pair.first.benchmark.metrics else {}
    has_no_answers = first.is_averaged or row.is_averaged or have_other_noise(ours, theirs, name)
    agreement = None if has_no_answers else pair.agreement
    return Pairing(found, pair.images, pair.is_narrowed, by_class, pair.top1_by_condition, agreement)


def _group_changes(first: SeedGroup, second: SeedGroup, name: str, keys: list[str]) -> dict[str, Change]:
    """Return the second group's means minus the first's. Raises NotComparable if a member does not pair."""
    ours, theirs = (
        _terms(second.runs[0], first.runs, name, keys),
        _terms(first.runs[0], second.runs, name, keys),
    )
    changes: dict[str, Change] = {}
    for key in (key for key in ours if key in theirs):
        change = group_change(ours[key], theirs[key])
        changes[key] = (
            change.in_percent() if metric_of(key, first.runs[0].benchmarks[name]).percent else change
        )
    return changes


def _terms(
    partner: Result, members: Sequence[Result], name: str, keys: Sequence[str]
) -> dict[str, list[Linearised]]:
    """Return each member's figures as terms over the rows that it shares with `partner`."""
    terms: dict[str, list[Linearised]] = {key: [] for key in keys}
    for run in members:
        pair = pair_runs(partner, run, name, with_clean=True, across_seeds=True)
        for key in keys:
            metric = metric_of(key, run.benchmarks[name])
            if found := metric.paired(pair.second, pair.clean.second if pair.clean else None):
                terms[key].append(found)
    return {key: found for key, found in terms.items() if len(found) == len(members)}
