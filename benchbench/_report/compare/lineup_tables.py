"""Tables of figures and of differences, whose rows may be groups."""

from collections.abc import Iterator, Sequence

from benchbench._report.compare import tables
from benchbench._report.compare.definitions import definitions
from benchbench._report.compare.lineup import Entry, Lineup
from benchbench._report.document import Cell, Grid
from benchbench._report.headlines import coverage_of
from benchbench._report.tables import interval_of

SPREAD = "± is the standard deviation between a group's runs."
UNLIKE_NOTE = f"{tables.UNPAIRED} Measured on other images or by another protocol, so it is not comparable."

_Columns = Sequence[tuple[str, str]]


def absence(entry: Entry, name: str) -> str:
    """Return the word for why an entry has no figure on a benchmark."""
    setup = entry.setup(name)
    return "not run" if not setup else "incomplete" if setup.missing else "none"


def figure_cell(lineup: Lineup, entry: Entry, name: str, key: str) -> Cell:
    """Return a run's figure with its interval, or a group's mean and spread.

    The cell gives the coverage too where the rows differ in it, since the header then cannot.
    """
    if not (figure := entry.figure(name, key)):
        return Cell(absence(entry, name))
    flag = "" if entry in lineup.comparable(name, key) else tables.UNPAIRED
    spread = "" if figure.sd is None else f" ± {figure.sd:.2f}"
    details = [interval_of(figure.own)] if figure.own else []
    if len({coverage_of(benchmark) for _, benchmark in lineup.findings.having(name)}) > 1:
        details.append(coverage_of(entry.runs[0].benchmarks[name]))
    mark = entry in lineup.best(name, key)
    return Cell(f"{figure.value:.2f}{spread}{flag}", ", ".join(details), "best" if mark else None)


def interval_notes(lineup: Lineup) -> Iterator[str]:
    """Yield the notes that say what the interval of a difference between groups counts."""
    yield "A difference's interval counts the spread between a group's runs and that between images."
    if not all(entry.is_group for entry in lineup.entries):
        yield "A single run counts as a fixed model, so what another seed of it would give is left out."


def _header(lineup: Lineup, columns: _Columns) -> list[Cell]:
    return [Cell("Run"), *(tables.header(lineup.findings, *column) for column in columns)]


def _keys(rows: list[list[Cell]]) -> list[str]:
    return [UNLIKE_NOTE if note.startswith(tables.UNPAIRED) else note for note in tables.keys(rows)]


def means(lineup: Lineup) -> Grid:
    """Return the table of each row's headline figures."""
    columns = lineup.columns
    rows = [
        [Cell(entry.label), *(figure_cell(lineup, entry, *column) for column in columns)]
        for entry in lineup.entries
    ]
    notes = [SPREAD, *_keys(rows), *definitions(lineup.members, columns)]
    for name in lineup.findings.benchmarks:
        notes += [*tables.what_ran(lineup.findings, name), *tables.notes_on_metrics(lineup.members, name)]
    return Grid("Each group's mean", _header(lineup, columns), rows, notes)


def differences(lineup: Lineup) -> Grid:
    """Return the table of each later row's headline figures minus the first row's."""
    columns = lineup.columns
    rows = [
        [
            Cell(entry.label),
            *(tables.difference_cell(lineup.difference(entry, *column)) for column in columns),
        ]
        for entry in lineup.entries[1:]
    ]
    notes = [*interval_notes(lineup), *_keys(rows)]
    notes += [tables.NO_DIFFERENCE] if any(cell.text == "n/a" for row in rows for cell in row[1:]) else []
    title = f"Each row minus {lineup.entries[0].name}, in points, with 95% intervals"
    return Grid(title, _header(lineup, columns), rows, notes)


def by_corruption(lineup: Lineup, name: str) -> Grid | None:
    """Return each row's CE or error by corruption, or None if the benchmark has no corruptions."""
    if not (kind := tables.corruption_kind(lineup.findings, name)):
        return None
    keys, metric = tables.corruption_rows(lineup.findings, name, kind), tables.CORRUPTION_HEADINGS[kind]
    header, rows = [Cell("Corruption")], [[Cell(label)] for label in keys]
    for entry in lineup.entries:
        if not (setup := entry.setup(name)):
            continue
        header.append(Cell(f"{entry.label} {metric}", coverage_of(setup)))
        for row, key in zip(rows, keys.values(), strict=True):
            row.append(figure_cell(lineup, entry, name, key)._replace(detail=""))
        found = [lineup.difference(entry, name, key) for key in keys.values()]
        if any(found):
            header.append(Cell(f"{entry.name} minus {lineup.entries[0].name}, {metric}", "95% interval"))
            for row, difference in zip(rows, found, strict=True):
                row.append(tables.difference_cell(difference))
    notes = [SPREAD, *_keys(rows), *definitions(lineup.members, [(name, key) for key in keys.values()])]
    return Grid(f"{lineup.findings.title(name)} by corruption", header, rows, notes)


def members(lineup: Lineup) -> Grid:
    """Return the table of the figures behind each group's mean."""
    columns, rows = lineup.columns, []
    for entry in lineup.entries:
        for run in entry.runs if entry.is_group else ():
            figures = [Entry(run.name, [run]).figure(*column) for column in columns]
            cells = [
                Cell(f"{figure.value:.2f}", interval_of(figure.own))
                if figure and figure.own
                else Cell(absence(entry, name))
                for figure, (name, _) in zip(figures, columns, strict=True)
            ]
            rows.append([Cell(run.name, entry.name), *cells])
    return Grid("Each member's own figures", _header(lineup, columns), rows, [])
