"""The classes and conditions in which a run lost most top-1 against the first run."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from benchbench._data.labels.class_names import imagenet_descriptions
from benchbench._metrics.result import Result
from benchbench._report.compare.findings import Findings
from benchbench._report.compare.tables import NARROWED, NARROWED_NOTE, paired_interval, signed
from benchbench._report.document import Cell, Grid
from benchbench._report.headlines import coverage_of
from benchbench._stats.paired import Change

Kind = Literal["class", "condition"]
PLURALS: dict[Kind, str] = {"class": "classes", "condition": "conditions"}

_MOST = 5
_CAUTION = (
    "These are the worst of many, so the losses are overstated, and the intervals do not correct for that. "
    "Even an equally good model loses on some."
)


class Losses(NamedTuple):
    """One benchmark's worst classes or conditions, with counts of how many lost and gained."""

    benchmark: str
    worst: dict[str, Change]
    lost: int
    gained: int
    among: int
    is_narrowed: bool


def _readable(name: str) -> str:
    """Return a class's description with its wnid, which is needed because "crane" names two classes."""
    description = imagenet_descriptions().get(name)
    return f"{description.partition(',')[0]} ({name})" if description else name


def losses(findings: Findings, run: Result, kind: Kind) -> Iterator[Losses]:
    """Yield the worst classes or conditions of each benchmark on which `run` pairs with the first run."""
    for name in findings.benchmarks:
        if not (pairing := findings.pairing(run, name)):
            continue
        if kind == "condition":
            changes = {str(condition): change for condition, change in pairing.by_condition.items()}
        elif run.benchmarks[name].perturbation and not run.benchmarks[name].corruptions:
            # A class's mean over frequencies or radii says little.
            continue
        else:
            changes = {_readable(label): change for label, change in pairing.by_class.items()}
        if len(changes) > 1:
            lost = [item for item in changes.items() if item[1].value < 0]
            # Rounded, so that equal losses are ordered by their image count and not by float noise.
            lost.sort(key=lambda item: (round(item[1].value, 9), -item[1].sources))
            gained = sum(change.value > 0 for change in changes.values())
            yield Losses(name, dict(lost[:_MOST]), len(lost), gained, len(changes), pairing.is_narrowed)


def losses_table(findings: Findings, run: Result, kind: Kind) -> Grid | None:
    """Return the table of a run's worst classes or conditions, or None if there is nothing to rank."""
    if not (found := list(losses(findings, run, kind))):
        return None
    first, rows, notes = findings.first, [], []
    for item in found:
        coverage = coverage_of(first.benchmarks[item.benchmark], run.benchmarks[item.benchmark])
        title = findings.title(item.benchmark)
        counts = f"{item.lost:,} lost and {item.gained:,} gained"
        notes.append(f"{title} ({coverage}): of {item.among:,} {PLURALS[kind]}, {counts}.")
        rows += [
            [
                Cell(label, f"{title}, {coverage}"),
                Cell(f"{change.sources:,}"),
                Cell(f"{change.second:.2f}", f"from {change.first:.2f}"),
                Cell(signed(change.value) + (NARROWED if item.is_narrowed else ""), paired_interval(change)),
            ]
            for label, change in item.worst.items()
        ]
    notes += [NARROWED_NOTE] if any(item.is_narrowed and item.worst for item in found) else []
    header = [
        Cell(kind.capitalize()),
        Cell("Images"),
        Cell("Top-1↑"),
        Cell("Difference↑", "paired 95% interval"),
    ]
    title = f"The {PLURALS[kind]} in which {run.name} lost most against {first.name}"
    return Grid(title, header, rows, notes + ([_CAUTION] if rows else []))
