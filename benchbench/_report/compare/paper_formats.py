"""A paper's table as Markdown, as CSV or for a terminal."""

from collections.abc import Iterator
from decimal import Decimal

from rich.text import Text

from benchbench._report.compare.paper_table import PaperTable, Row
from benchbench._report.compare.summary import table_lines, wrapped
from benchbench._report.csv_text import csv_text
from benchbench._report.document import Cell, Grid
from benchbench._report.formats import escaped

BEST_NOTE = "Bold is the best measured value on the same images, whether or not its lead is more than chance."


def label_of(row: Row) -> str:
    """Return a row's name, with a group's size."""
    return f"{row.name} ({row.runs} runs)" if row.runs and row.runs > 1 else row.name


def has_best(table: PaperTable) -> bool:
    """Return whether any value is marked as the best."""
    return any(value.is_best for row in table.blocks[0].rows for value in row.values)


def _marked(text: str, marks: str) -> str:
    return f"{text} [{marks}]" if marks else text


def _cells(table: PaperTable, row: Row, best_sign: str = "") -> list[Cell]:
    cells = [Cell(label_of(row))]
    for index, value in enumerate(row.values):
        text = best_sign * value.is_best + (" ± ".join(filter(None, [value.number, value.sd])) or "-")
        cells.append(Cell(_marked(text, table.marks(value, index)), mark="best" if value.is_best else None))
    return cells


def _notes(table: PaperTable, best_note: str = BEST_NOTE) -> list[str]:
    marks = [f"[{letter}] {text}" for text, letter in table.letters.items()]
    return [*([best_note] if has_best(table) else []), *table.legend, *marks, *table.citations]


def as_grid(table: PaperTable) -> Grid:
    """Return the table as a report's grid, in which each published block has a row for its title."""
    header = [Cell("Model")] + [
        Cell(_marked(f"{column.span} {column.heading}".strip(), table.column_marks(index)))
        for index, column in enumerate(table.columns)
    ]
    rows = []
    for block in table.blocks:
        rows += [[Cell(block.title), *[Cell("")] * len(table.columns)]] if block.title else []
        rows += [_cells(table, row) for row in block.rows]
    return Grid(table.caption, header, rows, _notes(table))


def as_markdown(table: PaperTable) -> str:
    """Return the table as Markdown, followed by its caption, notes, assumptions and warnings."""

    def text(cell: Cell) -> str:
        return f"**{escaped(cell.text)}**" if cell.mark else escaped(cell.text)

    grid = as_grid(table)
    rows = [list(map(text, grid.header)), ["---", *["--:"] * len(table.columns)]]
    for block in table.blocks:
        rows += [[f"*{escaped(block.title)}*", *[""] * len(table.columns)]] if block.title else []
        rows += [list(map(text, _cells(table, row))) for row in block.rows]
    blocks = [
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        f"Table: {escaped(table.caption)}",
        *map(escaped, grid.notes),
        *(f"Assumption: {escaped(text)}" for text in table.assumptions),
        *(f"> **Warning:** {escaped(text)}" for text in table.warnings),
    ]
    return "\n\n".join(blocks) + "\n"


def as_csv(table: PaperTable) -> str:
    """Return the table as CSV, with one row for each model. Its last columns stand for the marks."""
    has_spread = any(value.sd for row in table.blocks[0].rows for value in row.values)
    names = [column.heading if column.is_renamed else column.name for column in table.columns]
    with_sd = [has_spread and bool(column.benchmark) for column in table.columns]
    headings = [
        text for name, has in zip(names, with_sd, strict=True) for text in [name, f"{name} sd"][: 1 + has]
    ]
    rows: list[list[object]] = [["model", *headings, "runs", "source", "best", "notes"]]
    for block in table.blocks:
        for row in block.rows:
            named = list(zip(names, row.values, strict=True))
            numbers = [
                Decimal(text) if text else None
                for value, has in zip(row.values, with_sd, strict=True)
                for text in [value.number, value.sd][: 1 + has]
            ]
            notes = [
                f"{', '.join(marked)}: {text}"
                for text in table.letters
                if (marked := [name for name, value in named if text in value.cautions])
            ]
            source = f"Published: {block.source}" if block.source else "measured"
            best = ", ".join(name for name, value in named if value.is_best)
            rows.append([row.name, *numbers, row.runs, source, best, " ".join(notes)])
    return csv_text(rows)


def as_lines(table: PaperTable, width: int) -> Iterator[Text]:
    """Yield the table and its notes as lines for a terminal, where a star marks the best value."""
    header = [Cell("Model")] + [
        Cell(column.span, heading) if column.span else Cell(heading)
        for index, column in enumerate(table.columns)
        for heading in [_marked(column.heading, table.column_marks(index))]
    ]
    blocks = [(block.title, [_cells(table, row, "*") for row in block.rows]) for block in table.blocks]
    yield from wrapped([table.caption], width, "bold")
    yield from table_lines(header, blocks, width)
    yield Text()
    yield from wrapped(_notes(table, BEST_NOTE.replace("Bold is", "* marks")), width, "dim")
