"""The columns of a paper's table, parsed from the words of --columns."""

from collections.abc import Iterator
from typing import NamedTuple

from benchbench._benchmarks.registry import DATA_SETS, benchmark_name
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed, some_of, suggestion
from benchbench._manifests import EXTRA_GROUP, Manifest
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._report.compare.lineup import Lineup
from benchbench._report.compare.paper_options import PaperOptions
from benchbench._report.compare.runs import listed_words
from benchbench._report.headlines import with_arrow
from benchbench._report.tables import manifest_of

COSTS = {"parameters": "Params (M)", "gmacs": "GMACs"}
ERROR = "error"
"""The key for 100 minus top-1, here and in files of published figures."""
_EVERY_CORRUPTION = {"ce": "ce", "*.ce": "ce", "*.error": "error"}


class Column(NamedTuple):
    """A column for one figure of one benchmark, or for a cost if `benchmark` is empty."""

    benchmark: str
    key: str
    heading: str
    span: str = ""
    """The heading above, which neighbouring columns may share."""
    is_renamed: bool = False

    @property
    def name(self) -> str:
        """The column's name in --columns and in files of published figures."""
        return f"{self.benchmark}.{self.key}" if self.benchmark else self.key


def _manifest(lineup: Lineup, name: str) -> Manifest:
    having = lineup.members.having(name)
    return manifest_of(name, having[0][1]) if having else DATA_SETS[name].manifest


def _column(lineup: Lineup, name: str, key: str) -> Column:
    manifest = _manifest(lineup, name)
    title = lineup.members.title(name) if lineup.members.having(name) else manifest.title
    if key == ERROR:
        return Column(name, key, "top-1 error↓", title)
    part = key.rpartition(".")[0]
    if corruption := manifest.corruptions.get(part):
        words = (title, corruption.group, with_arrow(metric_of(key)).removeprefix(f"{part} "))
        return Column(name, key, part.replace("_", " "), " ".join(filter(None, words)))
    return Column(name, key, with_arrow(lineup.metric(name, key)).removeprefix(f"{title} "), title)


def _known(lineup: Lineup, options: PaperOptions) -> list[str]:
    """Return the name of every column in which some measured or published row has a figure."""
    known = [
        f"{name}.{key}"
        for name in lineup.findings.benchmarks
        for _, benchmark in lineup.members.having(name)
        for key in figures_of(benchmark)
    ]
    known += [f"{name}.{key}" for name, key in lineup.columns]
    known += [column for table in options.published or () for _, figures in table.rows for column in figures]
    tops = [column.removesuffix(".top1") for column in known if column.partition(".")[2] == "top1"]
    return list(dict.fromkeys([*known, *(f"{name}.{ERROR}" for name in tops)]))


def _expanded(lineup: Lineup, word: str, known: list[str]) -> Iterator[Column]:
    if word in COSTS:
        yield Column("", word, COSTS[word])
        return
    # Result.to_dict writes a slash after the benchmark. An attack's eps has one too, but after a dot.
    name, _, key = (word.replace("/", ".", 1) if "/" in word.partition(".")[0] else word).partition(".")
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
    keys = [key] if key else [key for benchmark, key in lineup.columns if benchmark == name]
    if kind := _EVERY_CORRUPTION.get(key):
        facts = _manifest(lineup, name).corruptions
        keys = [f"{part}.{kind}" for part, item in facts.items() if item.group != EXTRA_GROUP]
        keys = [key for key in keys if key in own]
    if not keys or keys[0] not in own:
        longer = [f"{name}.{item}" for item in own if item.startswith(f"{key}.")]
        hint = f" Did you mean {' or '.join(longer[:3])}?" if longer else suggestion(key, own)
        raise BenchbenchError(
            f"No row has the figure '{word}'.{hint} The figures of {name} are {some_of(own, 14)}."
        )
    yield from (_column(lineup, name, key) for key in keys)


def chosen_columns(lineup: Lineup, options: PaperOptions) -> list[Column]:
    """Return the columns that the user chose, or the headline figures by default."""
    if options.columns is None:
        return [_column(lineup, name, key) for name, key in lineup.columns]
    known, columns = _known(lineup, options), []
    for text in (text for item in listed_words(options.columns, "--columns") for text in item.split(",")):
        word, _, heading = (part.strip() for part in text.partition("="))
        found = list(_expanded(lineup, word, known)) if text.strip() else []
        if heading and found[1:]:
            raise BenchbenchError(
                f"'{word}' stands for {len(found)} columns. Name each one to give it a heading."
            )
        columns += [Column(*found[0][:2], composed(heading), is_renamed=True)] if heading else found
    names = [column.name for column in columns]
    if not names:
        raise BenchbenchError(f"--columns is empty. Name some, such as {known[0]}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BenchbenchError(f"The column {repeated[0]} is named twice. Name each once.")
    return [
        column if _shares_its_span(columns, place) else _alone(lineup, column)
        for place, column in enumerate(columns)
    ]


def _shares_its_span(columns: list[Column], place: int) -> bool:
    return sum(other.span == columns[place].span for other in columns[max(place - 1, 0) : place + 2]) > 1


def _alone(lineup: Lineup, column: Column) -> Column:
    """Return a corruption's column without its group's name, which alone would read as the group's figure."""
    if column.is_renamed or not column.benchmark:
        return column
    if column.key.rpartition(".")[0] not in _manifest(lineup, column.benchmark).corruptions:
        return column
    title = _column(lineup, column.benchmark, ERROR).span
    return Column(column.benchmark, column.key, with_arrow(metric_of(column.key)).replace("_", " "), title)
