"""The reader of TOML files that hold figures copied from other people's publications."""

import re
from pathlib import Path
from typing import Annotated, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.text import suggestion
from benchbench._core.user_files import read_toml, validated
from benchbench._metrics.base import Metric
from benchbench._metrics.metrics import BUILTIN_METRICS, metric_of
from benchbench._results.files import check_format

PUBLISHED_FORMAT: Final = 1
ABSENT = "-"

COSTS = {"parameters": "Parameters (M)", "gmacs": "GMACs"}
_SHARES = ("top1", "top5", "error", "mean_error")


class _Meanings(dict[str, Metric]):
    """A map from what follows a column's benchmark to its metric, including breakdowns such as fog.ce."""

    def __missing__(self, key: str) -> Metric:
        return metric_of(key)


MEANINGS = _Meanings({**BUILTIN_METRICS, "error": metric_of("top-1.error")})


def _breakdown_columns(benchmark: str) -> list[str]:
    if benchmark not in DATA_SETS:
        return []
    manifest = DATA_SETS[benchmark].manifest
    parts = [*manifest.corruptions, *manifest.groups]
    return [f"{benchmark}.{part}.{kind}" for part in parts for kind in ("ce", "error")]


def _known_column(column: str) -> str:
    known = [*COSTS, *(f"{benchmark}.{metric}" for benchmark in DATA_SETS for metric in MEANINGS)]
    known += _breakdown_columns(column.partition(".")[0])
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


class _Written(BaseModel):
    """The base of the records in a file of published figures. Unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class PublishedRow(_Written):
    """One model's figures, in the order of its table's columns."""

    model: _Text
    figures: list[Annotated[str, BeforeValidator(_as_printed)]]
    trained_on: list[str] = []


class PublishedTable(_Written):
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


class Source(_Written):
    """One publication, with its citation and the tables copied from it."""

    format: Literal[1]
    title: _Text
    citation: _Text
    url: Annotated[str, AfterValidator(_web_address)] | None = None
    notes: list[_Text] = []
    tables: list[PublishedTable] = Field(min_length=1)


def read_source(path: Path) -> Source:
    """Read and validate one TOML file of published figures."""
    content = read_toml(path, "file of published figures")
    check_format(path, content.get("format"), PUBLISHED_FORMAT)
    return validated(Source, content, str(path))
