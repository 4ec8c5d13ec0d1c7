"""The rows of a comparison, each of which is one run or the mean of a group."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from benchbench._core.errors import BenchbenchError, log
from benchbench._core.precision import arithmetic_of
from benchbench._core.text import some_of
from benchbench._metrics.base import Metric
from benchbench._metrics.metrics import figures_of
from benchbench._metrics.migration import migrated
from benchbench._metrics.paired import NotComparable
from benchbench._metrics.result import Result
from benchbench._report.compare.basis import basis_of
from benchbench._report.compare.differences import Difference
from benchbench._report.compare.findings import Findings, examine, obstacle
from benchbench._report.compare.groups import check_members, group_differences
from benchbench._report.compare.runs import chosen_benchmarks, chosen_names, with_distinct_names
from benchbench._report.compare.sources import Sources
from benchbench._report.headlines import overview_keys
from benchbench._results.schema import BenchmarkResult, MetricValue


class Figure(NamedTuple):
    """One run's value with its interval, or a group's mean with its standard deviation."""

    value: float
    own: MetricValue | None = None
    sd: float | None = None


@dataclass(frozen=True, eq=False)
class Entry:
    """One row of a comparison: a run, or a group of runs that were all measured alike."""

    name: str
    runs: list[Result]

    @property
    def is_group(self) -> bool:
        """Whether it averages several runs."""
        return len(self.runs) > 1

    @property
    def label(self) -> str:
        """The entry's name, with its size if it is a group."""
        return f"{self.name} ({len(self.runs)} runs)" if self.is_group else self.name

    def cost(self, kind: str) -> float | None:
        """Return the models' `parameters` or `gmacs`, or None if it is unknown or differs between them."""
        values: set[float | None] = {getattr(run.model, kind) for run in self.runs}
        return values.pop() if len(values) == 1 else None

    def setup(self, name: str) -> BenchmarkResult | None:
        """Return the first member's result on a benchmark. All share its coverage, but not its figures."""
        return self.runs[0].benchmarks.get(name)

    @cached_property
    def _figures(self) -> list[dict[str, dict[str, MetricValue]]]:
        return [{name: figures_of(item) for name, item in run.benchmarks.items()} for run in self.runs]

    def figure(self, name: str, key: str) -> Figure | None:
        """Return one figure, or None unless every member has it."""
        found = [figures.get(name, {}).get(key) for figures in self._figures]
        values = [item.value for item in found if item]
        if len(values) < len(self.runs):
            return None
        return Figure(fmean(values), sd=stdev(values)) if self.is_group else Figure(values[0], found[0])


@dataclass(frozen=True)
class Lineup:
    """A comparison's rows, and each one's differences from the first."""

    entries: list[Entry]
    findings: Findings
    """The findings of each entry's first run, under the entry's name. They hold no group's figures."""
    is_one_folder: bool
    has_given_names: bool
    own_warnings: list[str]
    of_groups: dict[tuple[str, str], dict[str, Difference] | str] = field(repr=False)
    """The differences that involve a group, or why there are none, by entry and benchmark."""
    _comparable: dict[tuple[str, str], list[Entry]] = field(default_factory=dict, repr=False)

    @property
    def has_groups(self) -> bool:
        """Whether any row averages several runs."""
        return any(entry.is_group for entry in self.entries)

    @property
    def columns(self) -> list[tuple[str, str]]:
        """The benchmark and key of each headline figure."""
        return [
            (name, key)
            for name in self.findings.benchmarks
            for key in overview_keys(name, [benchmark for _, benchmark in self.members.having(name)])
        ]

    @cached_property
    def members(self) -> Findings:
        """Findings that hold every run, including each group's members, and pair none of them."""
        return Findings([run for entry in self.entries for run in entry.runs], self.findings.benchmarks, {})

    @property
    def warnings(self) -> list[str]:
        """Warnings about what could not be compared in full, along with each run's own warnings."""
        refusals = [found for found in self.of_groups.values() if isinstance(found, str)]
        said = (
            *self.own_warnings,
            *self.findings.pairing_warnings(),
            *refusals,
            *self.members.own_warnings(),
        )
        return list(dict.fromkeys(said))

    def metric(self, name: str, key: str) -> Metric:
        """Return the metric behind one of a benchmark's figures."""
        return self.members.metric(name, key)

    def difference(self, entry: Entry, name: str, key: str) -> Difference | None:
        """Return an entry's difference from the first in one figure, or None if it cannot be computed."""
        if not (entry.is_group or self.entries[0].is_group):
            return self.findings.difference(self._leader(entry), name, key)
        found = self.of_groups.get((entry.name, name))
        return found.get(key) if isinstance(found, dict) else None

    def why_no_difference(self, entry: Entry, name: str, key: str) -> str | None:
        """Return why a figure cannot be compared with the first entry's, or None if nothing prevents it."""
        if entry is self.entries[0] or self.difference(entry, name, key):
            return None
        if isinstance(found := self.of_groups.get((entry.name, name)), str):
            return found
        reason = self.findings.why_no_difference(self._leader(entry), name, key)
        return reason or "Some runs of the group lack this figure."

    def comparable(self, name: str, key: str) -> list[Entry]:
        """Return the largest set of entries whose values of a figure share a protocol and images.

        Of two equally large sets, the one on more images is taken, and then the earlier.
        """
        if (name, key) in self._comparable:
            return self._comparable[name, key]
        having = [entry for entry in self.entries if entry.figure(name, key)]
        bases = [basis_of(entry.runs[0], name, key) for entry in having]
        sets = [[entry for entry, own in zip(having, bases, strict=True) if own == basis] for basis in bases]
        largest = max(sets, key=lambda same: (len(same), same[0].runs[0].benchmarks[name].images), default=[])
        return self._comparable.setdefault((name, key), largest)

    def best(self, name: str, key: str, digits: int = 2) -> list[Entry]:
        """Return the comparable entries with the best value as it is shown, or none if all are equal."""
        values = {
            entry: round(figure.value, digits)
            for entry in self.comparable(name, key)
            if (figure := entry.figure(name, key))
        }
        if len(set(values.values())) < 2:
            return []
        best = (max if self.metric(name, key).better == "higher" else min)(values.values())
        return [entry for entry, value in values.items() if value == best]

    def _leader(self, entry: Entry) -> Result:
        return self.findings.runs[self.entries.index(entry)]


def _renamed(run: Result, name: str) -> Result:
    return run.model_copy(update={"name": name})


def _entries(sources: Sources, names: str | Iterable[str] | None) -> list[Entry]:
    members = [run for runs in sources.groups.values() for run in runs]
    runs = iter(with_distinct_names([migrated(run) for run in (*sources.single, *members)]))
    entries = [Entry(run.name, [run]) for run in (next(runs) for _ in sources.single)]
    entries += [Entry(name, [next(runs) for _ in found]) for name, found in sources.groups.items()]
    chosen = chosen_names([entry.name for entry in entries], len(sources.single), names)
    if names is not None and sources.has_folder:
        # The user did not type this order, and a name on the wrong row would go unnoticed.
        pairs = (f"{entry.name} is {name}" for entry, name in zip(entries, chosen, strict=True))
        log.info("The rows are named in order: %s.", "; ".join(pairs))
    return [
        Entry(name, entry.runs if entry.is_group else [_renamed(entry.runs[0], name)])
        for name, entry in zip(chosen, entries, strict=True)
    ]


def _check_overlap(entries: Sequence[Entry]) -> None:
    """Refuse a group that shares a model with the first row, since their means would not be independent."""
    first = entries[0]
    weights = {run.model.sha256 for run in first.runs}
    for entry in entries[1:]:
        shared = next((run for run in entry.runs if run.model.sha256 in weights), None)
        if shared and (entry.is_group or first.is_group):
            raise BenchbenchError(
                f"The weights of {shared.name} are in both {first.name} and {entry.name}, so those cannot be "
                "compared. Narrow the pattern, so that each model is in one row."
            )


def _group_warnings(entries: Sequence[Entry], benchmarks: Sequence[str]) -> Iterator[str]:
    for entry in entries:
        if not entry.is_group:
            continue
        if (
            len({(run.model.arch, run.model.parameters, arithmetic_of(run.precision)) for run in entry.runs})
            > 1
        ):
            yield f"The runs of {entry.name} differ in architecture or precision, and not only in their seed."
        for name in filter(entry.setup, benchmarks):
            keys = dict.fromkeys(key for run in entry.runs for key in figures_of(run.benchmarks[name]))
            if partial := [key for key in keys if not entry.figure(name, key)]:
                yield f"No mean of {some_of(partial)} on {name}: only some runs of {entry.name} have it."


def _of_groups(
    first: Entry, entry: Entry, name: str, leaders: dict[str, Difference]
) -> dict[str, Difference] | str:
    if reason := next(filter(None, (obstacle(run, name) for run in (*first.runs, *entry.runs))), None):
        return reason
    try:
        return group_differences(first.runs, entry.runs, name, leaders)
    except NotComparable as error:
        return str(error)


def line_up(
    sources: Sources, benchmarks: str | Iterable[str] | None, names: str | Iterable[str] | None
) -> Lineup:
    """Arrange the single runs and then the groups as rows, and pair each later row with the first."""
    entries = _entries(sources, names)
    chosen = chosen_benchmarks([run for entry in entries for run in entry.runs], benchmarks)
    for entry in entries:
        check_members(entry.name, entry.runs, chosen)
    _check_overlap(entries)
    findings = examine([_renamed(entry.runs[0], entry.name) for entry in entries], chosen)
    of_groups = {
        (entry.name, name): _of_groups(entries[0], entry, name, pairing.differences)
        for entry, leader in zip(entries[1:], findings.others, strict=True)
        for name in chosen
        if (entry.is_group or entries[0].is_group) and (pairing := findings.pairing(leader, name))
    }
    warnings = [*sources.warnings, *_group_warnings(entries, chosen)]
    warnings += [
        f"The group {name} has only one run, so it shows no spread between seeds."
        for name, members in sources.groups.items()
        if not members[1:]
    ]
    return Lineup(entries, findings, sources.is_one_folder, names is not None, warnings, of_groups)
