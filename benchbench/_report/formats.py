"""The writers of tables and documents, one for each format. LaTeX's is long, and is in `latex`.

To add a format, write its function here and list it in `Format` and `WRITERS`.
"""

import base64
import csv
import hashlib
import io
import math
import re
import textwrap
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, NamedTuple

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.text import Text

from benchbench._core.text import printable
from benchbench._report.document import BOLD_NOTE, Cell, Document, Section, Table
from benchbench._report.latex import as_latex, latex_table_alone
from benchbench._results.files import PAGE_FILE, PLOTS_FOLDER, REPORT_FILE

if TYPE_CHECKING:
    from jinja2 import Template


def _text_of(cell: Cell) -> str:
    """Return all of a cell but its detail, for formats that have no small or raised print."""
    spread = f" ± {cell.spread}" if cell.spread else ""
    footnotes = f" [{cell.footnotes}]" if cell.footnotes else ""
    return (f"{cell.span} " if cell.span else "") + cell.text + spread + footnotes


def notes_of(table: Table) -> list[str]:
    """Return the paragraphs that go under a table: its notes, footnotes and sources."""
    footnotes = (f"[{letter}] {text}" for letter, text in table.footnotes.items())
    return [*table.notes, *footnotes, *table.sources]


# Markdown

# Inline markup, and what GitHub turns into maths, emoji, mentions and links. An underscore inside a
# word is not markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
# A paragraph may open with a model's name, and one such as "+ ANT" or "1. try" would open a list of its own.
_LIST_MARKER = re.compile(r"^(\d*)([-+.)])(?=\s)")


def escaped(text: str) -> str:
    """Return text with everything that Markdown would take for markup escaped."""
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(text))


def _paragraph(text: str) -> str:
    return _LIST_MARKER.sub(r"\1\\\2", escaped(text).strip())


def bullets(items: Iterable[str]) -> str:
    """Return plain strings as a Markdown list."""
    return "\n".join(f"- {_paragraph(item)}" for item in items)


def markdown_table(table: Table) -> str:
    """Return a table's header and rows as Markdown."""

    def written(row: list[Cell]) -> list[str]:
        if len(row) == 1:
            return [f"*{escaped(row[0].text)}*", *[""] * len(table.header[1:])]
        texts = []
        for cell in row:
            text = f"**{escaped(_text_of(cell))}**" if cell.mark == "best" else escaped(_text_of(cell))
            texts.append(f"{text} ({escaped(cell.detail)})" if cell.detail else text)
        return texts

    # A table of words may open with a number, such as the rank.
    has_prose = any(cell.is_prose for cell in table.header)
    is_left = [cell.is_prose if has_prose else not place for place, cell in enumerate(table.header)]
    rule = ["---" if left else "--:" for left in is_left]
    lines = [written(table.header), rule, *map(written, table.rows)]
    return "\n".join(f"| {' | '.join(texts)} |" for texts in lines)


def table_blocks(table: Table, level: int) -> Iterator[str]:
    """Yield the Markdown blocks of a table: its heading at this level, its rows and its notes."""
    yield f"{'#' * level} {escaped(table.title)}"
    if table.rows:
        yield markdown_table(table)
    yield from map(_paragraph, notes_of(table))


def _warning_blocks(warnings: Sequence[str]) -> list[str]:
    return [f"> **Warning:** {escaped(text)}" for text in warnings]


def _anchor(heading: str) -> str:
    """Return the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def as_markdown(document: Document) -> str:
    """Return the document as Markdown, which links to its plots in plots/."""
    blocks = [f"# {escaped(document.title)}", *map(escaped, document.lead)]
    blocks += _warning_blocks(document.warnings)
    headlines = (
        f"- {escaped(label)}: **{value}** ({escaped('; '.join(details))})"
        for label, value, details in document.headlines
    )
    blocks += ["\n".join(headlines), *map(escaped, document.headline_notes)]
    assumptions = [Section("Assumptions", facts=document.assumptions)] if document.assumptions else []
    if document.is_leaderboard:
        blocks.append(
            "\n".join(f"- [{escaped(item.title)}](#{_anchor(item.title)})" for item in document.sections)
        )
    for section in (*document.opening, *document.sections, *assumptions):
        blocks += [f"## {escaped(section.title)}", *map(_paragraph, section.lead)]
        blocks.append(f"<{section.link}>" if section.link else "")
        blocks += [block for table in section.tables for block in table_blocks(table, 3)]
        blocks += [f"![{escaped(text)}]({PLOTS_FOLDER}/{name}.png)" for name, text, _ in section.pictures]
        blocks.append(bullets(section.facts))
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table_alone(table: Table, warnings: Sequence[str], assumptions: Sequence[str]) -> str:
    """Return one table as Markdown, followed by its caption, notes, assumptions and warnings."""
    paragraphs = [f"Table: {table.title}", *notes_of(table), *(f"Assumption: {text}" for text in assumptions)]
    return (
        "\n\n".join([markdown_table(table), *map(_paragraph, paragraphs), *_warning_blocks(warnings)]) + "\n"
    )


# HTML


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
    return environment.get_template("page.html.jinja", globals={"text_of": _text_of, "notes_of": notes_of})


def as_html(document: Document) -> str:
    """Return the document as one HTML page that needs no other file."""
    # The script is the same on every page, so no name can become code.
    script = (
        files(__package__).joinpath("sort.js").read_text(encoding="utf-8") if document.is_leaderboard else ""
    )
    return _template().render(document=document, script=script, script_hash=script_hash(script))


def script_hash(script: str) -> str:
    """Return the source expression by which a page's security policy allows this one script."""
    return f"sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}"


# CSV

# A spreadsheet would run these as formulas, or turn them into numbers, dates or truth values.
_NOT_TEXT = re.compile(
    r"\s*([=+\-@\uff1d\uff0b\uff0d\uff20].*|[\d.][\d.,:/%e+\- ]*|true|false)", re.IGNORECASE | re.DOTALL
)


def as_csv(table: Table) -> str:
    """Return a table's header and rows as CSV, in which a spreadsheet reads all but the values as text."""

    def field(cell: Cell) -> object:
        if cell.value is not None:
            return cell.value
        return ("'" if _NOT_TEXT.fullmatch(cell.text) else "") + printable(cell.text)

    text = io.StringIO()
    # Quoted, since a spreadsheet may split at semicolons too.
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(field, row) for row in (table.header, *table.rows))
    return text.getvalue()


# The terminal

_STYLES = {None: "", "best": "bold", "better": "green", "worse": "red"}
_TEXT_WIDTH = 120
_GAP = 2
# Names and headings that are longer wrap. The narrow heading is as wide as an interval.
_WIDEST_NAME, _WIDE_HEADING, _NARROW_HEADING = 40, 20, 14


def plain_console() -> Console:
    """Return a console that prints names and paths as they are, never as rich's markup."""
    return Console(markup=False, emoji=False, highlight=False)


def print_lines(console: Console, lines: Iterable[Text]) -> None:
    """Print lines that are already laid out."""
    for line in lines:
        console.print(line, soft_wrap=True)


def plain_text(lines: Iterable[Text]) -> str:
    """Return lines without their colours."""
    return "".join(f"{line.plain}\n" for line in lines)


def wrapped(texts: Iterable[str], width: int, style: str = "") -> Iterator[Text]:
    """Yield the lines of these paragraphs. Names and paths in them are never broken."""
    for text in texts:
        lines = textwrap.wrap(
            printable(text), width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        yield from (Text(line, style) for line in lines)


def _cell_lines(cell: Cell, longest: int, wrap_at: int, *, is_inline: bool = False) -> list[Text]:
    """Return a cell's text, cut after `longest` columns, with its detail beside it or wrapped below it."""
    lines = [Text(part, _STYLES[cell.mark]) for part in chop_cells(printable(_text_of(cell)), longest)]
    if is_inline and lines and cell.detail:
        return [*lines[:-1], Text.assemble(lines[-1], (f" ({printable(cell.detail)})", "dim"))]
    width = max([wrap_at, *(line.cell_len for line in lines)])
    details = textwrap.wrap(printable(cell.detail), width, break_on_hyphens=False)
    return [*lines, *(Text(line, "dim") for line in details)]


def _heading_lines(cell: Cell, wrap_at: int, column_width: int) -> list[Text]:
    text, detail = (
        (cell.span, _text_of(cell._replace(span=""))) if cell.span else (_text_of(cell), cell.detail)
    )
    room = max(wrap_at, column_width)
    *first, last = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or [""]
    cells = [*map(Cell, first), Cell(last, detail)]
    return [line for part in cells for line in _cell_lines(part, _WIDEST_NAME, wrap_at)]


def _row_lines(row: Sequence[list[Text]], widths: Sequence[int]) -> Iterator[Text]:
    for number in range(max(map(len, row))):
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            text = cell[number] if number < len(cell) else Text()
            space = " " * (width - text.cell_len)
            line += Text.assemble(" " * _GAP + space, text) if index else Text.assemble(text, space)
        line.rstrip()
        yield line


def _widths(rows: Sequence[Sequence[list[Text]]]) -> list[int]:
    columns = zip(*rows, strict=True)
    return [max((text.cell_len for cell in column for text in cell), default=0) for column in columns]


def _fitted(table: Table, width: int) -> tuple[list[list[list[Text]]], list[int]]:
    """Return the lines of each cell, header first and without subheadings, and the columns' widths.

    To fit, details move under their figures, block by block from the last. Then headings get narrower, and
    then long names take two lines.
    """
    blocks = accumulate(len(row) == 1 for row in table.rows)
    rows = [(block, row) for block, row in zip(blocks, table.rows, strict=True) if row[1:]]
    longest = max(cell_len(printable(row[0].text)) for _, row in rows)
    whole = min(_WIDEST_NAME, max(width // 2, 2))
    halved = min(whole, max(math.ceil(longest / 2), _WIDEST_NAME // 2))
    layouts = [(inline, whole, _WIDE_HEADING) for inline in range(rows[-1][0] + 1, -1, -1)]
    layouts += [(0, whole, _NARROW_HEADING), (0, halved, _WIDE_HEADING), (0, halved, _NARROW_HEADING)]
    for inline_blocks, name_width, wrap_at in (*layouts, (0, whole, _WIDE_HEADING)):
        limits = [name_width, *[width] * len(table.header[1:])]
        body = [
            [
                _cell_lines(cell, limit, _WIDE_HEADING, is_inline=block < inline_blocks)
                for cell, limit in zip(row, limits, strict=True)
            ]
            for block, row in rows
        ]
        header = [
            _heading_lines(cell, wrap_at, own) for cell, own in zip(table.header, _widths(body), strict=True)
        ]
        widths = _widths([header, *body])
        if sum(widths) + _GAP * (len(widths) - 1) <= width:
            break
    return [header, *body], widths


def table_lines(table: Table, width: int) -> Iterator[Text]:
    """Yield a table's header and rows for a terminal. One that is too wide is cut into parts."""
    (header, *body), widths = _fitted(table, width)
    parts = [[0]]
    for index in range(1, len(widths)):
        if parts[-1][1:] and sum(widths[kept] + _GAP for kept in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)
    for number, part in enumerate(parts):
        kept, rows = [widths[index] for index in part], iter(body)
        yield from [Text()] if number else []
        yield from _row_lines([header[index] for index in part], kept)
        yield Text("─" * (sum(kept) + _GAP * (len(kept) - 1)), "dim")
        for row in table.rows:
            if len(row) == 1:
                yield from (Text(), *wrapped([row[0].text], width, "bold"))
            else:
                cells = next(rows)
                yield from _row_lines([cells[index] for index in part], kept)


def document_lines(document: Document, width: int, *, has_bold: bool) -> Iterator[Text]:
    """Yield the document's tables, assumptions and warnings for a terminal."""
    yield from (Text(printable(line)) for line in document.lead)
    lists = {"Assumptions": document.assumptions, "Warnings": document.warnings}
    tables = [table for section in document.sections for table in section.tables]
    for table in (*tables, *(Table(title, [], [], notes) for title, notes in lists.items() if notes)):
        yield from (Text(), Text(printable(table.title), "bold"))
        yield from table_lines(table, width) if table.rows else ()
        yield from (Text(printable(note), "dim") for note in notes_of(table) if has_bold or note != BOLD_NOTE)


def print_document(console: Console, document: Document) -> None:
    """Print the document, fitted to the console's width."""
    print_lines(console, document_lines(document, console.width, has_bold=bool(console.color_system)))


def as_text(document: Document) -> str:
    """Return what `print_document` prints, without colours and at a fixed width."""
    return plain_text(document_lines(document, _TEXT_WIDTH, has_bold=False))


# The formats that `compare` offers


class Writer(NamedTuple):
    """How a document is written in one format."""

    document: Callable[[Document], str]
    file: str = ""
    """Its file in a comparison's folder, whose ending also chooses the format for --out FILE."""
    comment: str = ""
    """A comment line, with {} for its text."""
    table_alone: Callable[[Table, Sequence[str], Sequence[str]], str] | None = None
    """The writer of a paper's one table, which is also given the warnings and the assumptions."""


# csv, json and model-card hold a comparison's data, and not a document. They are in `compare/records`.
Format = Literal["table", "markdown", "csv", "latex", "html", "json", "model-card"]
WRITERS: dict[Format, Writer] = {
    "table": Writer(as_text),
    "html": Writer(as_html, PAGE_FILE, "<!-- {} -->"),
    "markdown": Writer(as_markdown, REPORT_FILE, "<!-- {} -->", markdown_table_alone),
    "latex": Writer(as_latex, "comparison.tex", "% {}", latex_table_alone),
}

_CHECKSUM_WORDS = "Written by benchbench, which replaces this file only while it matches checksum"
_CHECKSUM_LINE = re.compile(rf"^\S+ {_CHECKSUM_WORDS} (\w+).*", re.MULTILINE)
# CSV and JSON have no comments, so their openings tell.
_OPENINGS = re.compile(
    r'"run","parameters","gmacs","benchmark",|"model",.*"runs","source","best","notes"'
    r'|\{\s*"format": \d+,\s*"runs": \['
)


def _checksum(text: str) -> str:
    # Git and editors change line ends.
    return f"{zlib.crc32(''.join(text.split()).encode()):08x}"


def with_checksum(text: str, format: Format) -> str:
    """Return the text with a comment that holds its checksum, if its format has comments."""
    if not (comment := WRITERS[format].comment if format in WRITERS else ""):
        return text
    line = comment.format(f"{_CHECKSUM_WORDS} {_checksum(text)}.")
    body, _, last = text.rstrip().rpartition("\n")
    is_closing = last.startswith(("</", "\\end"))
    return f"{body}\n{line}\n{last}\n" if is_closing else f"{text}\n{line}\n"


def is_our_output(text: str) -> bool:
    """Return whether a file's text is a comparison that may be replaced."""
    if line := _CHECKSUM_LINE.search(text):
        return line[1] == _checksum(text.replace(line[0], ""))
    return bool(_OPENINGS.match(text))
