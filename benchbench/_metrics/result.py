"""The public `Result`, its reading from a run folder, and its figures by class and group."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.extras import LazyModule
from benchbench._core.text import counted, printable
from benchbench._metrics.base import Outcomes
from benchbench._metrics.migration import migrated
from benchbench._results.folder import ResultRecord
from benchbench._results.rows import PUBLIC_COLUMNS
from benchbench._results.schema import BenchmarkResult, MetricValue

if TYPE_CHECKING:
    import pandas as pd
else:
    pd = LazyModule("pandas")  # --help should not wait for pandas.

_IN_REPR = ("top1", "worst_group", "balanced_accuracy", "mce", "retention", "lipschitz")


class Result(ResultRecord):
    """One model's figures on all the benchmarks in its run folder."""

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
        rows = [
            (name, images, top1.value, top1.low, top1.high)
            for name, (images, top1) in class_figures(self, benchmark).items()
        ]
        return pd.DataFrame(rows, columns=["class", "images", "top1", "low", "high"])

    def per_group(self, benchmark: str) -> "pd.DataFrame":
        """Return a row for each group of `group_by`: `class`, `group`, `images`, `top1`, `low` and `high`.

        A table with a training split adds `training_images`. ImageNet-X's factors have no `class`, and add
        `error_ratio`, `ratio_low` and `ratio_high`.
        """
        if not (groups := _benchmark_of(self, benchmark).by_group):
            raise BenchbenchError(
                f"{benchmark} has no figures by group. They need a top-1, and a run with "
                f"{option('group_by', 'COLUMN')}, which reuses the rows."
            )

        def numbers(figure: MetricValue | None) -> tuple[float | None, ...]:
            return (figure.value, figure.low, figure.high) if figure else (None,) * 3

        rows = [
            (
                item.label,
                item.name,
                item.images,
                *numbers(item.top1),
                item.training_images,
                *numbers(item.error_ratio),
            )
            for item in groups
        ]
        columns = ["class", "group", "images", "top1", "low", "high", "training_images"]
        frame = pd.DataFrame(rows, columns=[*columns, "error_ratio", "ratio_low", "ratio_high"])
        return frame.dropna(axis="columns", how="all")

    def __repr__(self) -> str:
        lines = [f"  {name}: {_summary(benchmark)}" for name, benchmark in self.benchmarks.items()]
        return "\n".join([f"Result of {printable(self.name)}", *lines])

    __str__ = __repr__

    def predictions(self, benchmark: str) -> "pd.DataFrame":
        """Return a benchmark's rows, one for each image and condition."""
        frame: pd.DataFrame = self._rows(benchmark, PUBLIC_COLUMNS).to_pandas()
        return frame


def _benchmark_of(result: Result, name: str) -> BenchmarkResult:
    if not (benchmark := result.benchmarks.get(name)):
        raise BenchbenchError(f"This run has no {name}. It has {', '.join(result.benchmarks)}.")
    return benchmark


def _summary(benchmark: BenchmarkResult) -> str:
    """Return a benchmark's extent and main figures as one line."""
    main = [(key, figure) for key, figure in benchmark.metrics.items() if key in _IN_REPR]
    figures = ", ".join(f"{key} {figure.value:.2f}" for key, figure in main) or "no figures"
    warnings = f", {counted(len(benchmark.warnings), 'warning')}" if benchmark.warnings else ""
    return f"{figures} ({benchmark.coverage}, {counted(benchmark.images, 'image')}{warnings})"


def read_result(path: Path) -> Result:
    """Read a result of this or an earlier release from a run folder or from a JSON file."""
    return migrated(Result.load(path))


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of result.json."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **Result.model_json_schema()}


class ClassFigure(NamedTuple):
    """One class's number of source images, and its top-1 in percent."""

    images: int
    top1: MetricValue


def class_figures(result: Result, name: str) -> dict[str, ClassFigure]:
    """Return the figure of each class that has images, in the order of the labels."""
    if (benchmark := _benchmark_of(result, name)).missing:
        raise BenchbenchError(
            f"{name} has no figures by class, because its data lacks "
            f"{counted(len(benchmark.missing), 'condition')}. Add them and run again."
        )
    if "top1" not in benchmark.metrics:
        raise BenchbenchError(f"{name} has no top-1, so it has none by class. Name another benchmark.")
    if not result._has_rows(name):
        raise BenchbenchError(
            f"Figures by class need the rows of {result.name}, and {result.path} has no "
            f"predictions/{name}.parquet. Keep the whole run folder, not just its result.json."
        )
    outcomes = Outcomes.of_result(result, name)
    found, names = outcomes.by_class, outcomes.benchmark.class_map.labels
    return {
        names[label]: ClassFigure(images, MetricValue.of(estimate, 100))
        for label, images, estimate in zip(found.labels, found.images.tolist(), found.estimates, strict=True)
    }
