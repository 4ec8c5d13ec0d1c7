"""What a report says, apart from its format. All of it is plain text, which each format escapes."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from benchbench._report.tables import Table

Mark = Literal["best", "better", "worse"]
BOLD_NOTE = "Bold is the best value on the same images, whether or not its lead is more than chance."


class Cell(NamedTuple):
    text: str
    detail: str = ""
    """In smaller print: an interval, or coverage."""
    mark: Mark | None = None


@dataclass(frozen=True)
class Grid:
    """A table whose first column names its rows."""

    title: str
    header: list[Cell]
    rows: list[list[Cell]]
    notes: list[str]

    @classmethod
    def of(cls, table: Table) -> "Grid":
        header, *rows = ([Cell(text) for text in row] for row in (table.columns, *table.rows))
        return cls(table.title, header, rows, table.notes)


class Picture(NamedTuple):
    name: str
    """Of its files in plots/."""
    description: str
    files: dict[str, bytes]
    """By kind, such as png."""


class Card(NamedTuple):
    """A headline figure."""

    label: str
    value: str
    details: list[str]


@dataclass(frozen=True)
class Section:
    title: str
    grids: list[Grid] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Document:
    title: str
    lead: list[str]
    sections: list[Section]
    """Without cards, the first one holds the headline figures."""
    warnings: list[str]
    assumptions: list[str]
    cards: list[Card] = field(default_factory=list)
