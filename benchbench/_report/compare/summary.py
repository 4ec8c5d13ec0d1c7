"""The short summary that `compare` prints by default."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells
from rich.text import Text

from benchbench._core.text import printable
from benchbench._report.compare import lineup_tables, tables
from benchbench._report.compare.definitions import definitions
from benchbench._report.compare.differences import Difference
from benchbench._report.compare.findings import ALL_RUNS
from benchbench._report.compare.lineup import Lineup
from benchbench._report.document import Cell
from benchbench._report.tables import metric_notes, units_of

_GAP = 2
_STYLES = {None: "", "best": "bold", "better": "green", "worse": "red"}
_WIDEST_NAME, _WIDEST_DETAIL = 40, 20

_Row = list[Cell]


def wrapped(texts: Iterable[str], width: int, style: str = "") -> Iterator[Text]:
    """Yield the lines of these paragraphs. Names and paths in them are never broken."""
    for text in texts:
        lines = textwrap.wrap(
            printable(text), width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        yield from (Text(line, style) for line in lines)


def _cell_lines(cell: Cell, *, is_inline: bool) -> list[Text]:
    text = Text(printable(cell.text), _STYLES[cell.mark])
    if is_inline:
        return [Text.assemble(text, (f" ({printable(cell.detail)})" if cell.detail else "", "dim"))]
    details = textwrap.wrap(
        printable(cell.detail), max(_WIDEST_DETAIL, text.cell_len), break_on_hyphens=False
    )
    return [text, *(Text(line, "dim") for line in details)]


def _row_lines(row: Sequence[list[Text]], widths: Sequence[int]) -> Iterator[Text]:
    for number in range(max(map(len, row))):
        line = Text()
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            text = cell[number] if number < len(cell) else Text()
            space = " " * (width - text.cell_len)
            line += Text.assemble(" " * _GAP + space, text) if index else Text.assemble(text, space)
        line.rstrip()
        yield line


def _laid_out(row: _Row, name_width: int, *, is_inline: bool) -> list[list[Text]]:
    name = [Text(part) for part in chop_cells(printable(row[0].text), name_width)]
    return [name, *(_cell_lines(cell, is_inline=is_inline) for cell in row[1:])]


def table_lines(header: _Row, blocks: Sequence[tuple[str, Sequence[_Row]]], width: int) -> Iterator[Text]:
    """Yield the lines of a table whose blocks of rows share one header. A block may have a title.

    To fit, details move under their figures, and then long names take two lines. A table that is still too
    wide is cut into parts.
    """
    longest = max(cell_len(printable(row[0].text)) for _, rows in blocks for row in rows)
    whole = min(_WIDEST_NAME, max(width // 2, 2))
    halved = min(whole, max(math.ceil(longest / 2), _WIDEST_NAME // 2))
    layouts = [*((count, whole) for count in range(len(blocks), -1, -1)), (0, halved), (0, whole)]
    for inline_blocks, name_width in layouts:
        top = _laid_out(header, name_width, is_inline=False)
        body = [
            [_laid_out(row, name_width, is_inline=number < inline_blocks) for row in rows]
            for number, (_, rows) in enumerate(blocks)
        ]
        columns = zip(top, *(row for rows in body for row in rows), strict=True)
        widths = [max((text.cell_len for cell in column for text in cell), default=0) for column in columns]
        if sum(widths) + _GAP * (len(widths) - 1) <= width:
            break
    parts = [[0]]
    for index in range(1, len(widths)):
        if parts[-1][1:] and sum(widths[kept] + _GAP for kept in parts[-1]) + widths[index] > width:
            parts.append([0])
        parts[-1].append(index)
    for number, part in enumerate(parts):
        kept = [widths[index] for index in part]
        yield from [Text()] if number else []
        yield from _row_lines([top[index] for index in part], kept)
        yield Text("─" * (sum(kept) + _GAP * (len(kept) - 1)), "dim")
        for (title, _), rows in zip(blocks, body, strict=True):
            yield from [Text(), *wrapped([title], width, "bold")] if title else []
            for row in rows:
                yield from _row_lines([row[index] for index in part], kept)


def _change(difference: Difference | None) -> Cell:
    if not difference:
        return Cell("n/a")
    words = [tables.signed(difference.change.value) + tables.NARROWED * difference.is_narrowed]
    words += [difference.verdict] if difference.verdict else []
    return Cell(" ".join(words), tables.paired_interval(difference.change), difference.verdict)


def _columns(lineup: Lineup) -> list[tuple[str, str]]:
    """Return the overview's figures, without those that only refine top-1, such as ReaL top-1."""
    return [
        (name, key)
        for name, key in lineup.columns
        if key == "retention" or (metric := lineup.metric(name, key)).headline or not metric.is_in_overview
    ]


def _heading(lineup: Lineup, name: str, key: str) -> Cell:
    title, (text, coverage, _) = lineup.findings.title(name), tables.header(lineup.findings, name, key)
    return Cell(title, f"{text.removeprefix(f'{title} ')}, {coverage}")


def _notes(lineup: Lineup, rows: Sequence[_Row]) -> Iterator[str]:
    texts, columns = [cell.text for row in rows for cell in row[1:]], _columns(lineup)
    if lineup.has_groups:
        yield lineup_tables.SPREAD
        yield from lineup_tables.interval_notes(lineup) if lineup.entries[1:] else ()
    for flag, note in ((tables.UNPAIRED, lineup_tables.UNLIKE_NOTE), (tables.NARROWED, tables.NARROWED_NOTE)):
        yield from [note] if any(flag in text for text in texts) else []
    yield from [tables.NO_DIFFERENCE] if "n/a" in texts else []
    yield from definitions(lineup.members, columns)
    for name, key in columns:
        for _, benchmark in lineup.members.having(name):
            yield from filter(None, [tables.caveat_of(name, benchmark)])
            yield from units_of(benchmark, only_headline=True)
            yield from metric_notes(name, benchmark, [key])


def closing(lineup: Lineup, width: int, warnings: Sequence[str]) -> Iterator[Text]:
    """Yield the lines that end a summary: each assumption once, the warnings, and the way to the details."""
    shared = [text for text in lineup.members.assumptions if text.startswith(ALL_RUNS)]
    own = [text for text in lineup.members.assumptions if text not in shared]
    together = [ALL_RUNS + " ".join(text.removeprefix(ALL_RUNS) for text in shared)] if shared else []
    yield from wrapped([*together, *own], width)
    yield from wrapped((f"Warning: {text}" for text in warnings), width, "yellow")
    yield from wrapped(
        ["--details prints every table, and --out DIR writes a page with plots."], width, "dim"
    )


def summary_lines(lineup: Lineup, width: int) -> Iterator[Text]:
    """Yield one table of each row's headline figures and their differences from the first, with its notes."""
    columns, (first, *others) = _columns(lineup), lineup.entries
    own = [
        [Cell(entry.label), *(lineup_tables.figure_cell(lineup, entry, *column) for column in columns)]
        for entry in lineup.entries
    ]
    changes = [
        [Cell(entry.name), *(_change(lineup.difference(entry, *column)) for column in columns)]
        for entry in others
    ]
    header = [Cell("Run"), *(_heading(lineup, *column) for column in columns)]
    title = f"Minus {first.name}, in points (a word if the interval excludes zero)"
    yield from wrapped(
        ["Figures are in percent, with 95% intervals. Arrows show which way is good."], width, "dim"
    )
    yield from table_lines(header, [("", own), *([(title, changes)] if others else [])], width)
    yield from wrapped(dict.fromkeys(_notes(lineup, own + changes)), width, "dim")
