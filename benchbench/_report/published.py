"""Figures copied from publications: their TOML files, the rows that a paper cites, and well-known models.

benchbench's own files are in leaderboard/published, and are installed with the package.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Annotated, Final, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted, some_of, suggestion
from benchbench._core.user_files import read_toml, validated
from benchbench._metrics.metrics import BUILTIN_METRICS, metric_of
from benchbench._metrics.result import Result
from benchbench._options import user_path
from benchbench._report.document import Cell, Table
from benchbench._report.wording import extent_of, figure_cell, figure_text, titled, with_arrow
from benchbench._results.files import check_format

PUBLISHED_FORMAT: Final = 1
ABSENT = "-"
ERROR = "error"
"""The key for 100 minus top-1, here and in --columns."""
COSTS = ("parameters", "gmacs")
_SHARES = ("top1", "top5", ERROR, "mean_error")

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the files inside the package; a checkout holds them beside it.
_OWN_FOLDERS = (_PACKAGE / "published_figures", _PACKAGE.parent / "leaderboard/published")


# The files


def _known_column(column: str) -> str:
    known = [*COSTS, *(f"{name}.{key}" for name in DATA_SETS for key in (*BUILTIN_METRICS, ERROR))]
    if (name := column.partition(".")[0]) in DATA_SETS:
        parts = [*DATA_SETS[name].manifest.corruptions, *DATA_SETS[name].manifest.groups]
        known += [f"{name}.{part}.{kind}" for part in parts for kind in ("ce", "error")]
    if column not in known:
        raise ValueError(
            f"there is no column '{column}'.{suggestion(column, known)} "
            f"Write {', '.join(COSTS)} or BENCHMARK.METRIC"
        )
    return column


def _as_printed(figure: object) -> str:
    """Validate a figure and return it as text, so that 17.90 and 63 keep the digits of their source."""
    if not re.fullmatch(rf"-?[0-9]{{1,30}}(\.[0-9]{{1,30}})?|{ABSENT}", text := str(figure).strip()):
        raise ValueError(f'{text:.80} is not a number. Write one such as "54.60", or "{ABSENT}" for none')
    return text


def _web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[!#-;=?-~]+", url):
        raise ValueError("write a web address that starts with https://, without spaces")
    return url


_Text = Annotated[str, Field(min_length=1)]


class _PublishedRecord(BaseModel):
    """The base of the records in a file of published figures. Unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class PublishedRow(_PublishedRecord):
    """One model's figures, in the order of its table's columns."""

    model: _Text
    figures: list[Annotated[str, BeforeValidator(_as_printed)]]
    trained_on: list[str] = []


class PublishedTable(_PublishedRecord):
    """One table of a publication. Its rows keep their order and are not ranked."""

    title: _Text
    coverage: _Text
    columns: list[Annotated[str, AfterValidator(_known_column)]] = Field(min_length=1)
    rows: list[PublishedRow] = Field(min_length=1)
    notes: list[_Text] = []

    @model_validator(mode="after")
    def _rows_fit_columns(self) -> Self:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError("a column is named twice. Name each once")
        for row in self.rows:
            if len(row.figures) != len(self.columns):
                raise ValueError(
                    f"{row.model} needs one figure for each of {', '.join(self.columns)}, and has "
                    f'{len(row.figures)}. Write "{ABSENT}" where there is none'
                )
            for column, figure in zip(self.columns, row.figures, strict=True):
                is_share = column.rpartition(".")[2] in _SHARES
                if is_share and figure != ABSENT and not 0 <= float(figure) <= 100:
                    raise ValueError(f"{row.model} has {figure} for {column}. Write a percentage, 0 to 100")
        return self


class Publication(_PublishedRecord):
    """One publication, with its citation and the tables copied from it."""

    format: Literal[1]
    title: _Text
    citation: _Text
    url: Annotated[str, AfterValidator(_web_address)] | None = None
    notes: list[_Text] = []
    tables: list[PublishedTable] = Field(min_length=1)


def read_publication(path: Path) -> Publication:
    """Read and validate one TOML file of published figures."""
    content = read_toml(path, "file of published figures")
    check_format(path, content.get("format"), PUBLISHED_FORMAT)
    return validated(Publication, content, str(path))


def published_figure(figures: dict[str, str], name: str, key: str) -> Decimal | None:
    """Return one of a row's figures with its printed digits. Top-1 and error follow from each other."""
    opposite = {"top1": ERROR, ERROR: "top1"}.get(key)
    if printed := figures.get(f"{name}.{key}" if name else key):
        return Decimal(printed)
    return 100 - Decimal(printed) if (printed := figures.get(f"{name}.{opposite}")) else None


# The rows that `compare --published` cites

_Path = str | os.PathLike[str]


class CitedTable(NamedTuple):
    """Rows from one table of a publication, with their figures as they were printed."""

    title: str
    citation: str
    """The citation, followed by the publication's notes."""
    notes: list[str]
    rows: list[tuple[str, dict[str, str]]]
    """Each model's name, and its figures under columns such as imagenet-c.mce."""


def cited_tables(published: _Path | Iterable[_Path]) -> list[CitedTable]:
    """Read the tables and rows that each FILE, or FILE#TABLE#MODEL, names."""
    files = published if isinstance(published, Iterable) and not isinstance(published, str) else [published]
    return [table for file in files for table in _cited(file)]


def _split(given: object) -> tuple[Path, list[str]]:
    """Return the file of FILE#TABLE#MODEL, and the words after it. The file's own path may contain #."""
    if not isinstance(given, str | os.PathLike) or given == "":
        raise BenchbenchError(f"{given!r:.80} is not a file of published figures. Give the path of one.")
    parts = str(given).split("#")
    end = next((end for end in range(len(parts), 0, -1) if user_path("#".join(parts[:end])).is_file()), 1)
    return user_path("#".join(parts[:end])), [word.strip() for word in parts[end:]]


def _is_titled(table: PublishedTable, word: str) -> bool:
    """Return whether a title starts with these whole words, so that Table XV does not name Table XVI."""
    return bool(word and re.match(rf"{re.escape(word)}(?!\w|\.\w)", table.title, re.IGNORECASE))


def _cited(given: object) -> Iterator[CitedTable]:
    path, words = _split(given)
    publication = read_publication(path)
    titles = [word for word in words if any(_is_titled(table, word) for table in publication.tables)]
    tables = [
        table for table in publication.tables if not titles or any(_is_titled(table, word) for word in titles)
    ]
    known = list(dict.fromkeys(row.model for table in tables for row in table.rows))
    if unknown := [word for word in words if word not in titles and word not in known]:
        known_titles = some_of((table.title for table in publication.tables), 8)
        raise BenchbenchError(
            f"{path} has no table or model '{unknown[0]}' to choose. After # give the start of a title "
            f"({known_titles}), or a model ({some_of(known, 20)})."
        )
    models = [word for word in words if word not in titles]
    citation = " ".join([publication.citation, *filter(None, [publication.url]), *publication.notes])
    for table in tables:
        rows = [
            (
                row.model,
                {key: text for key, text in zip(table.columns, row.figures, strict=True) if text != ABSENT},
            )
            for row in table.rows
            if not models or row.model in models
        ]
        if rows:
            yield CitedTable(table.title, citation, [f"Coverage: {table.coverage}.", *table.notes], rows)


# The well-known models on a run's page


class _WellKnown(NamedTuple):
    """The models that a run's page shows from one of benchbench's own files."""

    file: str
    short: str
    citation: str
    models: Sequence[str]
    backbone: str = ""
    """The network that all the rows share, if they are named only by their method."""


_WELL_KNOWN = (
    _WellKnown(
        "imagenet-c-resnet-50.toml",
        "Hendrycks's list",
        "the ImageNet-C leaderboard of Hendrycks and Dietterich, github.com/hendrycks/robustness",
        ("Baseline", "AugMix", "DeepAugment + AugMix"),
        "ResNet-50",
    ),
    _WellKnown(
        "tian-vit-robustness.toml",
        "Tian et al.",
        "Tian et al., arXiv 2204.12143, Tables I and XV",
        ("DeiT-T", "Swin-T", "DeiT-S", "DeiT-B", "RVT-B", "DeiT-B + conditional ANT"),
    ),
)
WELL_KNOWN_COLUMNS = (
    ("imagenet", "top1"),
    ("imagenet-c", "mce"),
    ("imagenet-r", "top1"),
    ("imagenet-a", "top1"),
    ("imagenet-sketch", "top1"),
)
_CAUTION = (
    "A model is too close to call if its figure lies within this run's 95% interval. "
    "These are a few well-known models, and no ranking. Their figures are copied, were not measured here and "
    "have no intervals. They differ in size and training, and some were trained on noise or augmentations "
    "that resemble the tests."
)


@cache
def _well_known() -> list[tuple[_WellKnown, str, dict[str, str]]]:
    """Return each well-known model's source, name and figures. Of two tables, the earlier counts."""
    folder, found = next(filter(Path.is_dir, _OWN_FOLDERS)), []
    for source in _WELL_KNOWN:
        rows = [row for table in cited_tables(folder / source.file) for row in table.rows]
        for model in source.models:
            figures = {key: text for name, row in rows[::-1] if name == model for key, text in row.items()}
            name = f"{source.backbone}, {model}".removesuffix(", Baseline") if source.backbone else model
            found.append((source, name, figures))
    return found


def against_well_known(result: Result, columns: Sequence[tuple[str, str]]) -> tuple[list[str], Table]:
    """Return a sentence on where each of these figures lies among well-known models', and their table."""
    header, own, verdicts = [Cell("Model")], [Cell(result.name, "this run")], []
    for name, key in columns:
        benchmark = result.benchmarks[name]
        header.append(Cell(titled(name, benchmark, with_arrow(metric_of(key)))))
        cell = figure_cell(benchmark.metrics[key])
        extent = "" if benchmark.coverage == "full" else f"; {extent_of(benchmark)}"
        own.append(cell._replace(detail=cell.detail + extent))
        verdicts.append(_verdict(result, name, key))
    rows, citations = [own], []
    for source, model, figures in _well_known():
        if any(values := [published_figure(figures, *column) for column in columns]):
            rows.append(
                [Cell(model, source.short), *(Cell(str(item or ABSENT), value=item) for item in values)]
            )
            citations.append(source.citation)
    sources = f"Sources: {'; '.join(dict.fromkeys(citations))}."
    return verdicts, Table("This run and published figures", header, rows, [_CAUTION], sources=[sources])


def _verdict(result: Result, name: str, key: str) -> str:
    benchmark, metric = result.benchmarks[name], metric_of(key)
    own = benchmark.metrics[key]
    others = [
        float(value) for *_, figures in _well_known() if (value := published_figure(figures, name, key))
    ]
    below, above = sum(value < own.low for value in others), sum(value > own.high for value in others)
    beaten, ahead = (below, above) if metric.better == "higher" else (above, below)
    close = len(others) - beaten - ahead
    counts = (("better than", beaten), ("too close to call against", close), ("worse than", ahead))
    *first, last = (f"{words} {count}" for words, count in counts if count)
    places = f"{', '.join(first)} and {last}" if first else last
    return (
        f"{titled(name, benchmark, metric.label)} is {figure_text(own.value)}. Among "
        f"{counted(len(others), 'published model')}, that is {places}."
    )
