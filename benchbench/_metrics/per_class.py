"""Each class's top-1, computed from a run's stored rows."""

from typing import NamedTuple

import pandas as pd

from benchbench._benchmarks.base import CONDITION_FIELDS
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted
from benchbench._metrics.outcomes import Outcomes
from benchbench._results.result import Result
from benchbench._results.schema import MetricValue


class ClassFigure(NamedTuple):
    """One class's number of source images, and its top-1 in percent."""

    images: int
    top1: MetricValue


def class_figures(result: Result, name: str) -> dict[str, ClassFigure]:
    """Return the figure of each class that has images, in the order of the labels."""
    outcomes = _outcomes(result, name)
    found, names = outcomes.by_class, outcomes.benchmark.classes
    return {
        names[label]: ClassFigure(images, MetricValue.of(estimate, 100))
        for label, images, estimate in zip(found.labels, found.images.tolist(), found.estimates, strict=True)
    }


def class_frame(result: Result, name: str) -> pd.DataFrame:
    """Return the frame of `Result.per_class`."""
    rows = [
        (class_name, images, top1.value, top1.low, top1.high)
        for class_name, (images, top1) in class_figures(result, name).items()
    ]
    return pd.DataFrame(rows, columns=["class", "images", "top1", "low", "high"])


def _outcomes(result: Result, name: str) -> Outcomes:
    if not (benchmark := result.benchmarks.get(name)):
        raise BenchbenchError(f"This run has no {name}. It has {', '.join(result.benchmarks)}.")
    if benchmark.missing:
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
    rows = result._rows(name, ("image", *CONDITION_FIELDS, "label", "rank", "checksum"))
    return Outcomes.of(recorded_benchmark(name, benchmark), rows)
