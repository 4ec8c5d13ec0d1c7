"""A report's content, independent of its format. It is plain text, which each format escapes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from rich.cells import cell_len

from benchbench._core.text import printable
from benchbench._report.tables import Table

Mark = Literal["best", "better", "worse"]
BOLD_NOTE = "Bold is the best value on the same images, whether or not its lead is more than chance."


class Cell(NamedTuple):
    """One cell of a table."""

    text: str
    detail: str = ""
    """Smaller print under the text, such as an interval or the coverage."""
    mark: Mark | None = None


@dataclass(frozen=True)
class Grid:
    """A table of cells, whose first column names its rows."""

    title: str
    header: list[Cell]
    rows: list[list[Cell]]
    notes: list[str]

    @classmethod
    def of(cls, table: Table) -> "Grid":
        """Return a table of plain strings as a grid."""
        header, *rows = ([Cell(text) for text in row] for row in (table.columns, *table.rows))
        return cls(table.title, header, rows, table.notes)


class Picture(NamedTuple):
    """A plot that has already been drawn."""

    name: str
    """The name of its files in plots/, without the suffix."""
    description: str
    files: dict[str, bytes]
    """The files' content by suffix, such as png."""


class Card(NamedTuple):
    """A headline figure, shown at the top of a report."""

    label: str
    value: str
    details: list[str]


@dataclass(frozen=True)
class Section:
    """A titled part of a report, with tables, plots and a list of facts."""

    title: str
    grids: list[Grid] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    lead: list[str] = field(default_factory=list)
    """The paragraphs under its title."""


@dataclass(frozen=True)
class Document:
    """A whole report, on one run or on a comparison."""

    title: str
    lead: list[str]
    """The paragraphs under the title."""
    sections: list[Section]
    """The report's sections. If there are no cards, the first holds the headline figures."""
    warnings: list[str]
    assumptions: list[str]
    cards: list[Card] = field(default_factory=list)
    card_notes: list[str] = field(default_factory=list)
    """What a reader must know to read the cards."""
    opening: list[Section] = field(default_factory=list)
    """The sections that follow the cards, ahead of the list of contents."""


# Longer names wrap.
_WIDEST = 30
_SQUEEZED_HEADER = 10


def _width(header: Cell, cells: list[Cell], longest_word: int) -> int:
    """Return a column's width in characters. Headers may wrap between words, and figures never do."""
    texts = [word[:longest_word] for word in f"{header.text} {header.detail}".split()]
    texts += [text for cell in cells for text in (cell.text, cell.detail)]
    return min(max(cell_len(printable(text)) for text in texts), _WIDEST) or 1


def fitted(grid: Grid, room: int, gap: int) -> Iterator[tuple[Grid, list[int]]]:
    """Split a table into parts that are at most `room` characters wide, and yield each with its widths.

    Every part repeats the first column.
    """
    if not grid.rows:
        return
    widths, squeezed = (
        [
            _width(header, [row[index] for row in grid.rows], longest)
            for index, header in enumerate(grid.header)
        ]
        for longest in (_WIDEST, _SQUEEZED_HEADER)
    )
    if sum(squeezed) <= room - gap * len(widths) < sum(widths):
        # A broken name reads better than a table cut in two.
        widths = squeezed
    parts = [[0]]
    for index in range(1, len(widths)):
        if len(parts[-1]) > 1 and sum(widths[kept] + gap for kept in (*parts[-1], index)) > room:
            parts.append([0])
        parts[-1].append(index)
    for part in parts:
        header, *rows = ([row[index] for index in part] for row in (grid.header, *grid.rows))
        yield replace(grid, header=header, rows=rows), [widths[index] for index in part]
