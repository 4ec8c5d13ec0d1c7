"""The rows, marks and notes of a paper's one table, independent of its format."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cached_property
from string import ascii_lowercase
from typing import NamedTuple

from benchbench._benchmarks.display import describe_settings
from benchbench._core.errors import BenchbenchError
from benchbench._metrics.result import Result
from benchbench._report.compare.basis import clean_set_of
from benchbench._report.compare.definitions import definitions
from benchbench._report.compare.lineup import Entry, Lineup
from benchbench._report.compare.lineup_tables import SPREAD
from benchbench._report.compare.paper_columns import ERROR, Column, chosen_columns
from benchbench._report.compare.paper_options import CitedTable, PaperOptions
from benchbench._report.compare.tables import caveat_of
from benchbench._report.headlines import ARROWS, coverage_of
from benchbench._report.tables import metric_notes, title_of

_UNLIKE = "Measured on other images or by another protocol than the rest of its column, so not comparable."
_DERIVED = "Computed as 100 minus the published figure."


class Value(NamedTuple):
    """One cell of the table. Its numbers are already rounded, and are empty if there are none."""

    number: str = ""
    sd: str = ""
    is_best: bool = False
    cautions: tuple[str, ...] = ()
    """What sets this figure apart from one on the whole set by the standard protocol."""


class Row(NamedTuple):
    """The values of one model or one group."""

    name: str
    values: list[Value]
    runs: int | None = None
    """How many runs it averages. A published row has none."""


class Block(NamedTuple):
    """The measured rows, or the rows of one published table under its title."""

    rows: list[Row]
    title: str = ""
    source: str = ""


@dataclass(frozen=True)
class PaperTable:
    """A paper's table, whose first block holds the measured rows."""

    columns: list[Column]
    blocks: list[Block]
    caption: str
    label: str
    legend: list[str]
    citations: list[str]
    warnings: list[str]
    assumptions: list[str]

    @cached_property
    def letters(self) -> dict[str, str]:
        """The letter that marks each caution."""
        rows = [row for block in self.blocks for row in block.rows]
        cautions = dict.fromkeys(text for row in rows for value in row.values for text in value.cautions)
        count = len(ascii_lowercase)
        return {text: ascii_lowercase[n % count] * (n // count + 1) for n, text in enumerate(cautions)}

    def column_marks(self, index: int) -> str:
        """Return the letters that every figure of a column has, and that its heading therefore carries."""
        return ",".join(letter for text, letter in self.letters.items() if text in self._shared(index))

    def marks(self, value: Value, index: int) -> str:
        """Return the letters of one value that its column's heading does not carry."""
        own = set(value.cautions) - self._shared(index)
        return ",".join(letter for text, letter in self.letters.items() if text in own)

    def _shared(self, index: int) -> set[str]:
        values = [row.values[index] for block in self.blocks for row in block.rows]
        cautions = [set(value.cautions) for value in values if value.number]
        return set.intersection(*cautions) if cautions else set()


def how_it_ran(run: Result, name: str) -> str | None:
    """Return a run's coverage and settings on a benchmark, unless it is simply the whole standard set."""
    benchmark = run.benchmarks[name]
    if coverage_of(benchmark) == "full" and not (benchmark.variant or benchmark.perturbation):
        return None
    classes = f"only {len(benchmark.class_subset):,} classes" if benchmark.class_subset else ""
    return ", ".join(filter(None, [title_of(name, benchmark), classes, describe_settings(benchmark)])) + "."


def _cautions(run: Result, name: str, key: str) -> Iterator[str]:
    for behind in filter(None, [name, clean_set_of(run, name, key)]):
        yield from filter(None, [how_it_ran(run, behind)])
        yield from run.benchmarks[behind].doubts or ()
    yield from run.model.warnings or ()
    if run.benchmarks[name].coverage == "stopped early":
        yield "The gate stopped this run early, which biases its figures. Do not quote them."


def _measured(lineup: Lineup, entry: Entry, column: Column, digits: int) -> Value:
    if not column.benchmark:
        cost = entry.cost(column.key)
        scaled = cost / 1e6 if cost and column.key == "parameters" else cost
        return (
            Value()
            if scaled is None
            else Value(f"{scaled:.1f}" if scaled >= 1 else f"{Decimal(f'{scaled:.2g}'):f}")
        )
    name, key = column.benchmark, "top1" if column.key == ERROR else column.key
    if name not in lineup.findings.benchmarks or not (figure := entry.figure(name, key)):
        return Value()
    cautions = [text for run in entry.runs for text in _cautions(run, name, key)]
    cautions += [] if entry in lineup.comparable(name, key) else [_UNLIKE]
    return Value(
        f"{100 - figure.value if column.key == ERROR else figure.value:z.{digits}f}",
        "" if figure.sd is None else f"{figure.sd:.{digits}f}",
        entry in lineup.best(name, key, digits),
        tuple(dict.fromkeys(cautions)),
    )


def _published(figures: dict[str, str], column: Column, digits: int) -> Value:
    """Return a published figure. It is rounded if it has more decimals than the table, but never padded."""
    opposite = {"top1": ERROR, ERROR: "top1"}.get(column.key)
    cautions: tuple[str, ...] = ()
    if column.name in figures:
        number = Decimal(figures[column.name])
    elif printed := figures.get(f"{column.benchmark}.{opposite}"):
        number, cautions = 100 - Decimal(printed), (_DERIVED,)
    else:
        return Value()
    if column.benchmark and len(f"{number:f}".partition(".")[2]) > digits:
        with localcontext(rounding=ROUND_HALF_UP):
            return Value(f"{number:.{digits}f}", cautions=cautions)
    return Value(f"{number:f}", cautions=cautions)


def _cited(tables: list[CitedTable], columns: list[Column], digits: int) -> tuple[list[Block], list[str]]:
    """Return a block for each published table that has any of the figures, and a note for each source."""
    blocks, notes = [], dict[str, list[str]]()
    for table in tables:
        rows = [
            Row(name, [_published(figures, column, digits) for column in columns])
            for name, figures in table.rows
        ]
        if rows := [row for row in rows if any(value.number for value in row.values)]:
            notes.setdefault(table.citation, []).append(" ".join([f"{table.title}.", *table.notes]))
            title = f"Published in source {list(notes).index(table.citation) + 1}, {table.title}"
            blocks.append(Block(rows, title, f"{table.citation} {notes[table.citation][-1]}"))
    if lacking := [table for table in tables if table.citation not in notes]:
        raise BenchbenchError(
            f"The published {lacking[0].title} has none of the table's columns. It has "
            f"{', '.join(lacking[0].rows[0][1])}. Choose among those with --columns, or cite another table."
        )
    return blocks, [
        " ".join([f"Source {number}: {citation}", *dict.fromkeys(said)])
        for number, (citation, said) in enumerate(notes.items(), 1)
    ]


def _legend(lineup: Lineup, columns: list[Column], blocks: list[Block]) -> Iterator[str]:
    figures = [(column.benchmark, column.key) for column in columns if column.benchmark]
    yield from definitions(lineup.members, figures)
    yield from [SPREAD] if lineup.has_groups else []
    for name, key in figures:
        for _, benchmark in lineup.members.having(name):
            yield from filter(None, [caveat_of(name, benchmark)])
            yield from metric_notes(name, benchmark, [key]) if key in benchmark.metrics else ()
            if key in benchmark.metrics and not (metric := lineup.metric(name, key)).percent:
                yield f"The metric '{metric.label}' is not in percent."
    yield from (
        ["Published rows are quoted from their source, and were not measured here."] if blocks[1:] else []
    )


def paper_table(lineup: Lineup, options: PaperOptions) -> PaperTable:
    """Return the table with the chosen columns, a row for each run or group, and the published rows."""
    columns, digits = chosen_columns(lineup, options), options.decimals
    rows = [
        Row(entry.name, [_measured(lineup, entry, column, digits) for column in columns], len(entry.runs))
        for entry in lineup.entries
    ]
    cited, citations = _cited(options.published or [], columns, digits)
    blocks = [Block(rows), *cited]
    return PaperTable(
        columns,
        blocks,
        options.caption or f"Robustness of each model, in percent. {ARROWS}",
        options.label or "tab:robustness",
        list(dict.fromkeys(_legend(lineup, columns, blocks))),
        citations,
        lineup.warnings,
        lineup.members.assumptions,
    )
