"""The content of a table or a whole report, as plain text that each format escapes and lays out."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple

Mark = Literal["best", "better", "worse"]
BOLD_NOTE = "Bold is the best value on the same images, whether or not its lead is more than chance."


class Cell(NamedTuple):
    """One cell or column heading of a table."""

    text: str
    detail: str = ""
    """Smaller print after or under the text, such as an interval or the coverage."""
    mark: Mark | None = None
    value: float | Decimal | None = None
    """The number that the text shows, for formats that keep numbers as numbers."""
    spread: str = ""
    """The standard deviation that follows a mean."""
    footnotes: str = ""
    """The letters of the table's footnotes that apply, such as "a,c"."""
    span: str = ""
    """Of a heading: the heading above it, which neighbouring columns may share."""
    group: str = ""
    """Of a heading: the kind of its corruption, which LaTeX sets between the span and the heading."""
    short: str = ""
    """Of a heading: what LaTeX writes in its place in a crowded table."""
    is_latex: bool = False
    """Whether the user asked that LaTeX run the text. Other formats print it."""
    is_prose: bool = False
    """Of a heading: whether its column holds words, which Markdown sets to the left."""


@dataclass(frozen=True)
class Table:
    """A titled table, with the notes that go under it."""

    title: str
    header: list[Cell]
    rows: list[list[Cell]]
    """The rows, each named by its first cell. A row of one cell is a subheading for those that follow."""
    notes: list[str] = field(default_factory=list)
    footnotes: dict[str, str] = field(default_factory=dict)
    """The text of each footnote, by its letter."""
    sources: list[str] = field(default_factory=list)
    label: str = ""
    """The name by which a LaTeX document refers to it."""
    title_is_latex: bool = False


class Picture(NamedTuple):
    """A plot that has already been drawn."""

    name: str
    """The name of its files in plots/, without the suffix."""
    caption: str
    """Its title and notes, which only the PNG has drawn on it."""
    files: dict[str, bytes]
    """The files' content by suffix, such as png."""


class Headline(NamedTuple):
    """A main figure, shown at the top of a report."""

    label: str
    value: str
    details: list[str]


@dataclass(frozen=True)
class Section:
    """A titled part of a report, with tables, plots and a list of facts."""

    title: str
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    lead: list[str] = field(default_factory=list)
    """The paragraphs under its title."""
    link: str | None = None
    """The web address of its source, which has been validated."""


@dataclass(frozen=True)
class Document:
    """A whole report, on one run or on a comparison."""

    title: str
    lead: list[str]
    """The paragraphs under the title."""
    sections: list[Section]
    """The report's sections. If there are no headlines, the first holds the main figures."""
    warnings: list[str]
    assumptions: list[str]
    headlines: list[Headline] = field(default_factory=list)
    headline_notes: list[str] = field(default_factory=list)
    """What a reader must know to read the headlines."""
    opening: list[Section] = field(default_factory=list)
    """The sections that follow the headlines, ahead of the list of contents."""
    is_leaderboard: bool = False
    """Whether it opens with its contents, and in HTML has columns that sort."""
