"""A paper's one table: the user's choice of columns, the measured and published rows, and their notes."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Decimal, localcontext
from string import ascii_lowercase
from typing import NamedTuple

from rich.text import Text

from benchbench._benchmarks.display import describe_settings
from benchbench._benchmarks.registry import DATA_SETS, benchmark_name, recorded_benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import warn
from benchbench._core.text import composed, some_of, suggestion
from benchbench._manifests import EXTRA_GROUP, Manifest
from benchbench._metrics.agreement import PAIR_METRICS, PairMetric
from benchbench._metrics.comparability import clean_set_of
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.compare.answers import answer_notes, group_notes
from benchbench._report.compare.find_runs import listed_words
from benchbench._report.compare.pairing import ComparedRuns
from benchbench._report.compare.tables import caveat_of, definitions
from benchbench._report.document import Cell, Table
from benchbench._report.formats import notes_of, table_lines, wrapped
from benchbench._report.published import ABSENT, COSTS, ERROR, CitedTable, published_figure
from benchbench._report.seed_groups import SPREAD, SeedGroup
from benchbench._report.wording import (
    ARROWS,
    cells,
    cost_text,
    coverage_of,
    figure_text,
    metric_notes,
    said_once,
    title_of,
    with_arrow,
)

_MAX_DIGITS = 6
_COST_HEADINGS = {"parameters": "Params (M)", "gmacs": "GMACs"}
_EVERY_CORRUPTION = {"ce": "ce", "*.ce": "ce", "*.error": "error"}
# These are the usual headings of ImageNet-C's table.
_SHORT_HEADINGS = {
    "gaussian_noise": "Gauss.",
    "shot_noise": "Shot",
    "impulse_noise": "Impul.",
    "defocus_blur": "Defoc.",
    "glass_blur": "Glass",
    "motion_blur": "Motion",
    "zoom_blur": "Zoom",
    "snow": "Snow",
    "frost": "Frost",
    "fog": "Fog",
    "brightness": "Bright.",
    "contrast": "Contr.",
    "elastic_transform": "Elastic",
    "pixelate": "Pixel.",
    "jpeg_compression": "JPEG",
}
_BEST_NOTE = (
    "Bold is the best measured value on the same images, whether or not its lead is more than chance."
)
_UNLIKE = "Measured on other images or by another protocol than the rest of its column, so not comparable."
_DERIVED = "Computed as 100 minus the published figure."


@dataclass(frozen=True)
class PaperOptions:
    """The options of a paper's table. None stands for an option that was not given."""

    columns: str | Iterable[str] | None = None
    digits: int | None = None
    published: list[CitedTable] | None = None
    caption: str | None = None
    label: str | None = None
    raw_latex: bool = False
    no_notes: bool = False

    def __post_init__(self) -> None:
        if self.columns is not None:  # They are read more than once.
            object.__setattr__(self, "columns", listed_words(self.columns, option("columns")))
        if self.digits is not None and not (type(self.digits) is int and 0 <= self.digits <= _MAX_DIGITS):
            raise BenchbenchError(
                f"{option('digits')} is {self.digits!r:.80}. Give a whole number from 0 to {_MAX_DIGITS}."
            )
        if self.caption is not None and not (isinstance(self.caption, str) and self.caption.strip()):
            raise BenchbenchError(f"{option('caption')} has no text. Write a sentence, or leave it out.")
        # LaTeX cannot escape a label.
        if self.label is not None and not (
            isinstance(self.label, str) and re.fullmatch(r"[\w:.+/-]+", self.label, re.ASCII)
        ):
            raise BenchbenchError(
                f"LaTeX cannot use {self.label!r:.80} as a label. Write one such as tab:robustness, in "
                "letters, digits and the characters : . _ + / -"
            )

    @property
    def column_texts(self) -> list[str]:
        """Each column as it was typed, with its heading if it has one."""
        return [text for item in self.columns or () for text in item.split(",")]

    @property
    def figures(self) -> list[tuple[str, str]]:
        """Each column's benchmark and key, as they were typed."""
        return [_split(text.partition("=")[0].strip()) for text in self.column_texts]

    @property
    def are_given(self) -> bool:
        """Whether the user gave any of them, and so asked for the one table."""
        return any(value is not None and value is not False for value in vars(self).values())


# The columns


class PaperColumn(NamedTuple):
    """A column for one figure of one benchmark, or for a cost if `benchmark` is empty."""

    benchmark: str
    key: str
    heading: str
    span: str = ""
    """The heading above, which neighbouring columns may share."""
    is_renamed: bool = False
    group: str = ""
    """The kind of its corruption, such as noise."""

    @property
    def name(self) -> str:
        """The column's name in --columns and in files of published figures."""
        return f"{self.benchmark}.{self.key}" if self.benchmark else self.key


def _chosen_columns(compared: ComparedRuns, options: PaperOptions) -> list[PaperColumn]:
    """Return the columns that the user chose, or the headline figures by default."""
    if options.columns is None:
        return [_column(compared, name, key) for name, key in compared.columns]
    known, columns = _known(compared, options), []
    for text in options.column_texts:
        word, _, heading = (part.strip() for part in text.partition("="))
        found = list(_expanded(compared, word, known)) if text.strip() else []
        if heading and found[1:]:
            raise BenchbenchError(
                f"'{word}' stands for {len(found)} columns. Name each one to give it a heading."
            )
        columns += [PaperColumn(*found[0][:2], composed(heading), is_renamed=True)] if heading else found
    names = [column.name for column in columns]
    if not names:
        raise BenchbenchError(f"{option('columns')} is empty. Name some, such as {known[0]}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BenchbenchError(f"The column {repeated[0]} is named twice. Name each once.")
    return columns


def _known(compared: ComparedRuns, options: PaperOptions) -> list[str]:
    """Return the name of every column in which some measured or published row has a figure."""
    known = [
        f"{name}.{key}"
        for name in compared.benchmarks
        for benchmark in compared.results(name)
        for key in figures_of(benchmark)
    ]
    known += [f"{name}.{key}" for name, key in compared.columns]
    paired = (
        (name, compared.agreement(row, name)) for name in compared.benchmarks for row in compared.others
    )
    known += [f"{name}.{key}" for name, found in paired if found for key in found.figures]
    known += [column for table in options.published or () for _, figures in table.rows for column in figures]
    tops = [column.removesuffix(".top1") for column in known if column.partition(".")[2] == "top1"]
    return list(dict.fromkeys([*known, *(f"{name}.{ERROR}" for name in tops)]))


def _split(word: str) -> tuple[str, str]:
    # Result.to_dict writes a slash after the benchmark. An attack's eps has one too, but after a dot.
    name, _, key = (word.replace("/", ".", 1) if "/" in word.partition(".")[0] else word).partition(".")
    return name, key


def _why_none(compared: ComparedRuns, name: str, key: str) -> str:
    """Return why no row has a figure that the benchmark could have, after a space, if that is known."""
    if key in PAIR_METRICS and not any(compared.agreement(row, name) for row in compared.others):
        unpaired = (compared.why_no_difference(row, name, key) for row in compared.others)
        reasons = [*group_notes(compared), *filter(None, unpaired)]
        return f" {reasons[0] if reasons else 'It is a figure of two runs, so name another run too.'}"
    return next(
        (f" {text}" for item in compared.results(name) if (text := (item.withheld or {}).get(key))), ""
    )


def _expanded(compared: ComparedRuns, word: str, known: list[str]) -> Iterator[PaperColumn]:
    if word in COSTS:
        yield PaperColumn("", word, _COST_HEADINGS[word])
        return
    name, key = _split(word)
    present = list(dict.fromkeys(column.partition(".")[0] for column in known if column not in COSTS))
    try:
        name = benchmark_name(name, present)
    except BenchbenchError:
        hint = suggestion(word, [*known, *COSTS]) or suggestion(f"{present[0]}.{word}", known)
        raise BenchbenchError(
            f"There is no column '{word}'.{hint} "
            f"Write {', '.join(COSTS)} or BENCHMARK.METRIC, such as {known[0]}."
        ) from None
    if name not in present:
        raise BenchbenchError(
            f"No row has {name}, so there is no column '{word}'. Choose among {', '.join(present)}."
        )
    own = [column.partition(".")[2] for column in known if column.startswith(f"{name}.")]
    keys = [key] if key else [key for benchmark, key in compared.columns if benchmark == name]
    if kind := _EVERY_CORRUPTION.get(key):
        facts = _manifest(compared, name).corruptions
        keys = [f"{part}.{kind}" for part, item in facts.items() if item.group != EXTRA_GROUP]
        keys = [key for key in keys if key in own]
    if not keys or keys[0] not in own:
        longer = [f"{name}.{item}" for item in own if item.startswith(f"{key}.")]
        hint = f" Did you mean {' or '.join(longer[:3])}?" if longer else suggestion(key, own)
        hint = _why_none(compared, name, key) or hint
        raise BenchbenchError(
            f"No row has the figure '{word}'.{hint} The figures of {name} are {some_of(own, 14)}."
        )
    yield from (_column(compared, name, key) for key in keys)


def _manifest(compared: ComparedRuns, name: str) -> Manifest:
    results = compared.results(name)
    return (recorded_benchmark(name, results[0]) if results else DATA_SETS[name]).manifest


def _column(compared: ComparedRuns, name: str, key: str) -> PaperColumn:
    manifest = _manifest(compared, name)
    title = compared.title(name) if compared.results(name) else manifest.title
    if key == ERROR:
        return PaperColumn(name, key, "top-1 error↓", title)
    part = key.rpartition(".")[0]
    if corruption := manifest.corruptions.get(part):
        span = f"{title} {with_arrow(metric_of(key)).removeprefix(f'{part} ')}"
        return PaperColumn(name, key, part.replace("_", " "), span, group=corruption.group or "")
    return PaperColumn(name, key, with_arrow(compared.metric(name, key)).removeprefix(f"{title} "), title)


# The rows


class PaperRow(NamedTuple):
    """The figures of one model or group, rounded as they are shown."""

    name: str
    figures: list[tuple[Cell, list[str]]]
    """Each column's cell, with what sets it apart from a figure on the whole set by the standard protocol."""
    runs: int | None = None
    """How many runs it averages. A published row has none."""
    source: str = "measured"
    subheading: str = ""
    """The title above it, if it is the first row of a published table."""
    is_latex: bool = False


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
    yield from run.model.caveats
    if run.benchmarks[name].coverage == "stopped early":
        yield "The gate stopped this run early, which biases its figures. Do not quote them."


def _number(text: str) -> Cell:
    return Cell(text, value=Decimal(text.replace(",", "")))


def _is_of_pair(compared: ComparedRuns, name: str, key: str) -> bool:
    return key in PAIR_METRICS and isinstance(compared.metric(name, key), PairMetric)


def _measured(
    compared: ComparedRuns, row: SeedGroup, column: PaperColumn, digits: int
) -> tuple[Cell, list[str]]:
    if not column.benchmark:
        cost, unit = row.cost(column.key), 1e6 if column.key == "parameters" else 1
        return Cell(ABSENT) if cost is None else _number(cost_text(cost / unit)), []
    name, key = column.benchmark, "top1" if column.key == ERROR else column.key
    if (found := compared.agreement(row, name)) and _is_of_pair(compared, name, key):
        cautions = [text for side in (compared.first, row) for text in _cautions(side.runs[0], name, key)]
        return _number(figure_text(found.figures[key].value, digits)), list(dict.fromkeys(cautions))
    if name not in compared.benchmarks or not (figure := row.figure(name, key)):
        return Cell(ABSENT), []
    cell = _number(figure_text(100 - figure.value if column.key == ERROR else figure.value, digits))._replace(
        spread="" if figure.sd is None else figure_text(figure.sd, digits),
        mark="best" if row in compared.best(name, key, digits) else None,
    )
    cautions = [text for run in row.runs for text in _cautions(run, name, key)]
    return cell, cautions + [_UNLIKE] * compared.stands_apart(row, name, key)


def _published(figures: dict[str, str], column: PaperColumn, digits: int) -> tuple[Cell, list[str]]:
    """Return a published figure. It is rounded if it has more decimals than the table, but never padded."""
    if (number := published_figure(figures, column.benchmark, column.key)) is None:
        return Cell(ABSENT), []
    text = f"{number:f}"
    if column.benchmark and len(text.partition(".")[2]) > digits:
        with localcontext(rounding=ROUND_HALF_UP):
            text = f"{number:.{digits}f}"
    return _number(text), [] if column.name in figures else [_DERIVED]


def _cited_rows(
    tables: list[CitedTable], columns: list[PaperColumn], digits: int, *, has_notes: bool
) -> tuple[list[PaperRow], list[str]]:
    """Return the published rows that have any of the figures, and a note for each source."""
    cited, notes = [], dict[str, list[str]]()
    for table in tables:
        note = " ".join([f"{table.title}.", *table.notes])
        source = f"Published: {table.citation} {note}"
        rows = [
            PaperRow(name, [_published(figures, column, digits) for column in columns], source=source)
            for name, figures in table.rows
        ]
        if rows := [row for row in rows if any(cell.value is not None for cell, _ in row.figures)]:
            notes.setdefault(table.citation, []).append(note)
            where = f" in source {list(notes).index(table.citation) + 1}" if has_notes else ""
            title = f"Published{where}, {table.title}"
            cited += [rows[0]._replace(subheading=title), *rows[1:]]
    if lacking := [table for table in tables if table.citation not in notes]:
        raise BenchbenchError(
            f"The published {lacking[0].title} has none of the table's columns. It has "
            f"{', '.join(lacking[0].rows[0][1])}. Choose among those with {option('columns')}, or cite "
            "another table."
        )
    return cited, [
        " ".join([f"Source {number}: {citation}", *dict.fromkeys(said)])
        for number, (citation, said) in enumerate(notes.items(), 1)
    ]


def _legend(compared: ComparedRuns, columns: list[PaperColumn], rows: list[PaperRow]) -> Iterator[str]:
    figures = [(column.benchmark, column.key) for column in columns if column.benchmark]
    if any(cell.mark for row in rows for cell, _ in row.figures):
        yield _BEST_NOTE
    yield from definitions(compared, figures)
    if compared.has_groups:
        yield SPREAD
    protocols = ((row.name, item.protocol) for row in compared.rows if (item := row.runs[0].model.adaptation))
    yield from said_once((name, f"Adapted at test time, {text}.") for name, text in protocols)
    if of_pair := [figure for figure in figures if _is_of_pair(compared, *figure)]:
        yield f"Each run's answers are held against those of {compared.first.name}, on the rows they share."
        yield from answer_notes(compared, *zip(*of_pair, strict=True))
        yield from group_notes(compared)
    for name, key in figures:
        for result in compared.results(name):
            yield from filter(None, [caveat_of(name, result)])
            yield from metric_notes(name, result, [key]) if key in result.metrics else ()
            if key in result.metrics and not (metric := compared.metric(name, key)).percent:
                yield f"The metric '{metric.label}' is not in percent."
    if not all(row.runs for row in rows):
        yield "Published rows are quoted from their source, and were not measured here."


class PaperTable:
    """The chosen columns, with a row for each run or group and then the published rows."""

    def __init__(self, compared: ComparedRuns, options: PaperOptions) -> None:
        self.columns = columns = _chosen_columns(compared, options)
        digits = 2 if options.digits is None else options.digits
        cited, sources = _cited_rows(options.published or [], columns, digits, has_notes=not options.no_notes)
        self.rows = [
            PaperRow(
                row.name,
                [_measured(compared, row, column, digits) for column in columns],
                len(row.runs),
                # A name that a run stored was not written for LaTeX.
                is_latex=options.raw_latex and compared.is_named_by_user(row),
            )
            for row in compared.rows
        ] + cited
        texts = dict.fromkeys(text for row in self.rows for _, cautions in row.figures for text in cautions)
        count = len(ascii_lowercase)
        self._footnotes = {
            ascii_lowercase[n % count] * (n // count + 1): text for n, text in enumerate(texts)
        }
        notes = list(dict.fromkeys(_legend(compared, columns, self.rows)))
        self.table = Table(
            options.caption or f"Robustness of each model, in percent. {ARROWS}",
            *self._header_and_rows(options),
            label=options.label or "tab:robustness",
            title_is_latex=options.raw_latex and bool(options.caption),
        )
        if not options.no_notes:
            self.table = replace(self.table, notes=notes, footnotes=self._footnotes, sources=sources)
        elif needed := [*texts, *[SPREAD] * compared.has_groups]:
            warn(f"The table has no notes, so say this elsewhere: {' '.join(needed)}")

    def _header_and_rows(self, options: PaperOptions) -> tuple[list[Cell], list[list[Cell]]]:
        """Return the header and the rows. A footnote on all of a column's figures goes on its heading."""
        footnotes = {} if options.no_notes else self._footnotes

        def letters(cautions: set[str]) -> str:
            return ",".join(letter for letter, text in footnotes.items() if text in cautions)

        header, shared, lines = [Cell("Model")], [], []
        for column, *figures in zip(self.columns, *(row.figures for row in self.rows), strict=True):
            each = [set(cautions) for cell, cautions in figures if cell.value is not None]
            shared.append(set.intersection(*each) if each else set())
            heading = Cell(
                column.heading, span=column.span, group=column.group, footnotes=letters(shared[-1])
            )
            short = _SHORT_HEADINGS.get(column.key.rpartition(".")[0], "") if not column.is_renamed else ""
            header.append(heading._replace(short=short, is_latex=options.raw_latex and column.is_renamed))
        for row in self.rows:
            lines += [[Cell(row.subheading)]] if row.subheading else []
            is_counted = row.runs and row.runs > 1 and not options.no_notes
            pairs = zip(row.figures, shared, strict=True)
            lines.append(
                [
                    Cell(f"{row.name} ({row.runs} runs)" if is_counted else row.name, is_latex=row.is_latex),
                    *(cell._replace(footnotes=letters(set(own) - common)) for (cell, own), common in pairs),
                ]
            )
        return header, lines

    def for_csv(self) -> Table:
        """Return the table with nothing but a number in each figure's cell. Further columns hold the rest."""
        names = [column.heading if column.is_renamed else column.name for column in self.columns]
        has_spread = any(cell.spread for row in self.rows for cell, _ in row.figures)
        widths = [2 if has_spread and column.benchmark else 1 for column in self.columns]
        headings = [
            text for name, width in zip(names, widths, strict=True) for text in (name, f"{name} sd")[:width]
        ]
        lines = []
        for row in self.rows:
            numbers = [
                number
                for (cell, _), width in zip(row.figures, widths, strict=True)
                for number in (cell.value, Decimal(cell.spread) if cell.spread else None)[:width]
            ]
            named = list(zip(names, row.figures, strict=True))
            best = ", ".join(name for name, (cell, _) in named if cell.mark)
            notes = " ".join(
                f"{', '.join(marked)}: {text}"
                for text in self._footnotes.values()
                if (marked := [name for name, (_, cautions) in named if text in cautions])
            )
            lines.append(cells(row.name, *numbers, row.runs, row.source, best, notes))
        return Table(self.table.title, cells("model", *headings, "runs", "source", "best", "notes"), lines)

    def lines(self, width: int) -> Iterator[Text]:
        """Yield the table and its notes for a terminal, where a star marks the best value."""
        table, star = self.table, "*" * (_BEST_NOTE in self.table.notes)
        starred = [
            [cell._replace(text=star * bool(cell.mark) + cell.text) for cell in row] for row in table.rows
        ]
        notes = [
            note.replace("Bold is", "* marks") if note == _BEST_NOTE else note for note in notes_of(table)
        ]
        yield from wrapped([table.title], width, "bold")
        yield from table_lines(replace(table, rows=starred), width)
        yield Text()
        yield from wrapped(notes, width, "dim")
