"""The tables of a run's report that say where the model fails."""

from benchbench._metrics.result import Result
from benchbench._report.classes import ClassFindings, Part, class_findings, has_classes
from benchbench._report.document import Cell, Grid, Section
from benchbench._report.headlines import extent_of, short_title
from benchbench._report.tables import interval_of, title_of
from benchbench._report.weakest import Weakest, weakest_parts

_IN_OPENING = 5
# The first benchmark is usually the clean set, and the second the main test of robustness.
_BENCHMARKS_WITH_CLASSES = 2
_SELECTION = "The lowest of many figures tend to be lower than the truth, most of all on few images."
_NO_ROWS = "There are no figures by class, because the rows behind this result are not in predictions/."


def weakest_section(result: Result) -> list[Section]:
    """Return the section on the weakest conditions and classes, if any are weaker than the rest."""
    grids = [
        _weakest_grid(result, item) for item in weakest_parts(result, _IN_OPENING, _BENCHMARKS_WITH_CLASSES)
    ]
    return [Section("Where it is weakest", grids, lead=[_SELECTION])] if grids else []


def _weakest_grid(result: Result, weakest: Weakest) -> Grid:
    benchmark = result.benchmarks[weakest.benchmark]
    count = f"{len(weakest.parts)} of {weakest.among:,} {weakest.kinds}"
    title = f"{short_title(weakest.benchmark, benchmark)}: {count}"
    notes = [f"Coverage: {extent_of(benchmark)}."]
    if weakest.kind == "corruption":
        notes[0] += " Each figure is the mean over severities."
    if weakest.ties:
        notes[0] += f" The last figure is shared by {weakest.ties:,} more."
    return _parts_grid(title, weakest.kind, weakest.parts, notes)


def _parts_grid(title: str, kind: str, parts: list[Part], notes: list[str]) -> Grid:
    header = [kind.capitalize(), *(["Images"] if parts[0].images else []), "Top-1", "95% interval"]
    rows = [
        [name, *([f"{images:,}"] if images else []), f"{top1.value:.2f}", interval_of(top1)]
        for name, top1, images in parts
    ]
    return _grid(title, header, rows, notes)


def _grid(title: str, header: list[str], rows: list[list[str]], notes: list[str]) -> Grid:
    return Grid(title, list(map(Cell, header)), [list(map(Cell, row)) for row in rows], notes)


def class_grids(result: Result, name: str) -> list[Grid]:
    """Return a benchmark's table by class and its table of confusions, or a note on why there are none."""
    benchmark = result.benchmarks[name]
    title = title_of(name, benchmark, " by class")
    if not (found := class_findings(result, name)):
        return [Grid(title, [], [], [_NO_ROWS])] if has_classes(benchmark) else []
    notes = []
    if (classes := found.values.total()) > len(found.weakest):
        notes.append(
            f"These are the weakest {len(found.weakest)} of {classes:,} classes. In Python, "
            f'load_result(RUN).per_class("{name}") gives them all.'
        )
    grids = [_parts_grid(title, "class", found.weakest, notes)]
    if found.confusions:
        title = title_of(name, benchmark, ", commonest confusions")
        grids.append(_confusions_grid(title, found, is_repeated=len(benchmark.conditions) > 1))
    return grids


def _confusions_grid(title: str, found: ClassFindings, *, is_repeated: bool) -> Grid:
    header = ["Class → prediction", "Times", "Share", *(["Images"] if is_repeated else [])]
    rows = [
        [f"{item.label} → {item.prediction}", f"{item.times:,}", f"{item.share:.2f}", f"{item.images:,}"]
        for item in found.confusions
    ]
    note = "The share is in percent of all predictions for that class's images."
    note += " An image counts once under each condition." if is_repeated else ""
    return _grid(title, header, [row[: len(header)] for row in rows], [note])
