"""A `Document` as Markdown, as HTML or for a terminal. LaTeX has a module of its own."""

import base64
import io
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from benchbench._core.text import printable
from benchbench._report.document import BOLD_NOTE, Cell, Document, Grid, Section, fitted
from benchbench._results.files import PLOTS_FOLDER

# Inline markup, and what GitHub turns into maths, emoji, mentions and links. An underscore inside a
# word is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escaped(text: str) -> str:
    """Return text with everything that Markdown would take for markup escaped."""
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(text))


def bullets(items: Iterable[str]) -> str:
    """Return plain strings as a Markdown list."""
    return "\n".join(f"- {escaped(item)}" for item in items)


def _cell(cell: Cell) -> str:
    text = f"**{escaped(cell.text)}**" if cell.mark == "best" else escaped(cell.text)
    return f"{text} ({escaped(cell.detail)})" if cell.detail else text


def grid_blocks(grid: Grid, level: int) -> Iterator[str]:
    """Yield the Markdown blocks of a table: its heading at this level, its rows and its notes."""
    yield f"{'#' * level} {escaped(grid.title)}"
    if grid.rows:
        header, *body = ([_cell(cell) for cell in row] for row in (grid.header, *grid.rows))
        rule = ["---", *["--:"] * (len(header) - 1)]
        yield "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))
    yield from map(escaped, grid.notes)


def _section_blocks(section: Section) -> Iterator[str]:
    yield f"## {escaped(section.title)}"
    yield from map(escaped, section.lead)
    for grid in section.grids:
        yield from grid_blocks(grid, 3)
    for picture in section.pictures:
        yield f"![{escaped(picture.description)}]({PLOTS_FOLDER}/{picture.name}.png)"
    if section.facts:
        yield bullets(section.facts)


def _document_blocks(document: Document) -> Iterator[str]:
    yield f"# {escaped(document.title)}"
    yield from map(escaped, document.lead)
    yield from (f"> **Warning:** {escaped(warning)}" for warning in document.warnings)
    assumptions = [Section("Assumptions", facts=document.assumptions)] if document.assumptions else []
    if document.cards:
        yield "\n".join(
            f"- {escaped(card.label)}: **{card.value}** ({escaped('; '.join(card.details))})"
            for card in document.cards
        )
    yield from map(escaped, document.card_notes)
    for section in (*document.opening, *document.sections, *assumptions):
        yield from _section_blocks(section)


def as_markdown(document: Document) -> str:
    """Return the document as Markdown, which links to its plots in plots/."""
    return "\n\n".join(_document_blocks(document)) + "\n"


if TYPE_CHECKING:
    from jinja2 import Template


@cache
def _template() -> "Template":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("benchbench._report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Markup is a subclass of str, and holds the template's own output.
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template("page.html.jinja")


def as_html(document: Document) -> str:
    """Return the document as one HTML page that needs no other file."""
    return _template().render(document=document)


_STYLES = {None: "", "best": "bold", "better": "green", "worse": "red"}
_GAP = 3
_TEXT_WIDTH = 120


def plain_console() -> Console:
    """Return a console that prints names and paths as they are, never as rich's markup."""
    return Console(markup=False, emoji=False, highlight=False)


def _print_notes(console: Console, notes: list[str]) -> None:
    for note in notes:
        console.print(printable(note), style="dim", soft_wrap=True)


def _text(cell: Cell) -> Text:
    text = Text.assemble((printable(cell.text), _STYLES[cell.mark]))
    return text.append(f"\n{printable(cell.detail)}", "dim") if cell.detail else text


def print_cells(console: Console, grid: Grid) -> None:
    """Print a table without its title and notes, in parts if it is wider than the console."""
    for number, (part, widths) in enumerate(fitted(grid, console.width, _GAP)):
        columns = [
            Column(_text(cell), justify="right" if index else "left", overflow="fold", width=width)
            for index, (cell, width) in enumerate(zip(part.header, widths, strict=True))
        ]
        rich_table = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in part.rows:
            rich_table.add_row(*map(_text, row))
        console.print(*([""] if number else []), rich_table)


def _print_grid(console: Console, grid: Grid) -> None:
    console.print(f"\n{printable(grid.title)}", style="bold", soft_wrap=True)
    print_cells(console, grid)
    _print_notes(console, [note for note in grid.notes if note != BOLD_NOTE or console.color_system])


def print_document(console: Console, document: Document) -> None:
    """Print the document's tables, assumptions and warnings, fitted to the console's width."""
    for line in document.lead:
        console.print(printable(line), soft_wrap=True)
    for section in document.sections:
        for grid in section.grids:
            _print_grid(console, grid)
    for title, notes in (("Assumptions", document.assumptions), ("Warnings", document.warnings)):
        if notes:
            _print_grid(console, Grid(title, [], [], notes))


def as_text(document: Document) -> str:
    """Return what `print_document` prints, without colours and at a fixed width."""
    stream = io.StringIO()
    print_document(
        Console(
            file=stream, width=_TEXT_WIDTH, color_system=None, force_jupyter=False, markup=False, emoji=False
        ),
        document,
    )
    return stream.getvalue()
