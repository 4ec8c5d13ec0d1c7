"""`Result`, and its reading and writing as result.json."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Literal, Self

from pydantic import Field, PrivateAttr, ValidationError

from benchbench._core.errors import BenchbenchError
from benchbench._core.extras import LazyModule
from benchbench._core.precision import Arithmetic
from benchbench._core.text import counted, printable
from benchbench._results.files import RESULT_FILE, predictions_path, read_versioned_json, write_text
from benchbench._results.model_info import ModelInfo
from benchbench._results.record import Record
from benchbench._results.rows import PUBLIC_COLUMNS, RowFile, read_rows, without_partners
from benchbench._results.schema import BenchmarkResult, BenchmarkSetup, Environment

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
else:
    pd = LazyModule("pandas")

RESULT_FORMAT: Final = 1
_IN_REPR = ("top1", "balanced_accuracy", "mce", "retention", "lipschitz")


class Result(Record):
    """One model's figures on all the benchmarks in its run folder."""

    format: Literal[1]
    name: str
    identity: str
    """Digest of the weights, architecture, preprocessing and precision."""
    model: ModelInfo
    precision: Literal[Arithmetic, "fp16-checked"]
    """The run's precision: fp16-checked if any row was computed so.

    Such a run has the identity of one in fp32.
    """
    benchmarks: dict[str, BenchmarkResult]
    environments: list[Environment] = Field(min_length=1)
    """More than one when the run was resumed or extended elsewhere."""

    _folder: Path | None = PrivateAttr(default_factory=Path)
    _held: Mapping[str, RowFile] = PrivateAttr(default_factory=dict)
    """The rows of a result that has no folder."""

    @property
    def path(self) -> Path:
        """The path of the run folder. A result of `out=False` has none, and raises an error."""
        if self._folder is None:
            raise BenchbenchError("This result has no run folder, because of out=False. Give `out` a path.")
        return self._folder

    def to_json(self) -> str:
        """Return the text of result.json."""
        return self.model_dump_json(indent=1, exclude_none=True, ensure_ascii=True) + "\n"

    def to_dict(self) -> dict[str, float]:
        """Return each metric's value under a key such as "custom/top1", for an experiment logger."""
        return {
            f"{name}/{key}": figure.value
            for name, benchmark in self.benchmarks.items()
            for key, figure in benchmark.metrics.items()
        }

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each metric of each benchmark, with its 95% interval from `low` to `high`."""
        rows = [
            (name, key, figure.value, figure.low, figure.high, benchmark.images, benchmark.coverage)
            for name, benchmark in self.benchmarks.items()
            for key, figure in benchmark.metrics.items()
        ]
        return pd.DataFrame(
            rows, columns=["benchmark", "metric", "value", "low", "high", "images", "coverage"]
        )

    def per_class(self, benchmark: str) -> "pd.DataFrame":
        """Return a row for each class that has images: `class`, `images`, `top1`, `low` and `high`.

        `images` counts source images, and `top1` covers the conditions that the benchmark's own top-1 does.
        """
        # This is the one import from a higher layer: only a benchmark knows its classes and source images.
        from benchbench._metrics.per_class import class_frame

        return class_frame(self, benchmark)

    def __repr__(self) -> str:
        lines = [f"  {name}: {_summary(benchmark)}" for name, benchmark in self.benchmarks.items()]
        return "\n".join([f"Result of {printable(self.name)}", *lines])

    __str__ = __repr__

    def predictions(self, benchmark: str) -> "pd.DataFrame":
        """Return a benchmark's rows, one for each image and condition."""
        frame: pd.DataFrame = self._rows(benchmark, PUBLIC_COLUMNS).to_pandas()
        return frame

    def _has_rows(self, benchmark: str) -> bool:
        return benchmark in self._held or predictions_path(self.path, benchmark).exists()

    def _rows(self, benchmark: str, columns: Sequence[str], *, with_partners: bool = False) -> "pa.Table":
        table = self._row_file(benchmark, [*columns, "partner"]).table
        return (table if with_partners else without_partners(table)).drop_columns("partner")

    def _row_file(self, benchmark: str, columns: Sequence[str]) -> RowFile:
        if benchmark not in self.benchmarks:
            raise BenchbenchError(f"This run has no {benchmark}. It has {', '.join(self.benchmarks)}.")
        if held := self._held.get(benchmark):
            file = held.with_columns(columns)
        else:
            file = read_rows(predictions_path(self.path, benchmark), columns)
        scored = self.benchmarks[benchmark].model_dump(
            include=BenchmarkSetup.model_fields.keys() - {"notices"}
        )
        if file.header.model != self.identity or not scored.items() <= file.header.setup.model_dump().items():
            raise BenchbenchError(
                f"A later run replaced the {benchmark} rows in {self._folder}. "
                "Let that run finish, and read its result with load_result."
            )
        return file

    def _kept_in(self, folder: Path) -> Self:
        self._folder = folder.absolute()
        return self

    def _holding(self, rows: Mapping[str, RowFile]) -> Self:
        self._folder, self._held = None, dict(rows)
        return self


def _summary(benchmark: BenchmarkResult) -> str:
    """Return a benchmark's extent and main figures as one line."""
    main = [(key, figure) for key, figure in benchmark.metrics.items() if key in _IN_REPR]
    figures = ", ".join(f"{key} {figure.value:.2f}" for key, figure in main) or "no figures"
    warnings = f", {counted(len(benchmark.warnings), 'warning')}" if benchmark.warnings else ""
    return f"{figures} ({benchmark.coverage}, {counted(benchmark.images, 'image')}{warnings})"


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of result.json."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Result.model_json_schema()}


def write_result(result: Result, folder: Path) -> Result:
    """Write result.json to a folder, and return the result with its `path` set to that folder."""
    write_text(folder / RESULT_FILE, result.to_json())
    return result._kept_in(folder)


def read_result(path: Path) -> Result:
    """Read a result from a run folder or from a JSON file."""
    file = path / RESULT_FILE if path.is_dir() else path
    if not file.exists():
        raise BenchbenchError(f"{file} does not exist. Name a run folder in which a benchmark has finished.")
    way_out = "Run its eval command again to rewrite it from the stored rows."
    try:
        return Result.model_validate(read_versioned_json(file, RESULT_FORMAT, way_out))._kept_in(file.parent)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BenchbenchError(f"{file} is not a valid result ({where}: {first['msg']}). {way_out}") from None
