"""A benchmark's weakest classes and commonest confusions, found in its stored rows."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchbench._benchmarks.base import CONDITION_FIELDS
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._data.labels.class_names import class_name
from benchbench._metrics.base import Outcomes
from benchbench._metrics.result import Result
from benchbench._results.files import predictions_path
from benchbench._results.schema import BenchmarkResult, MetricValue

_MAX_CLASSES = 20
_MAX_CONFUSIONS = 10
_MAX_CACHED = 512
_COLUMNS = ("image", *CONDITION_FIELDS, "label", "prediction", "rank")


class Part(NamedTuple):
    """One class, corruption or condition of a benchmark, with its top-1."""

    name: str
    top1: MetricValue
    images: int | None = None


class Confusion(NamedTuple):
    """A count of the predictions that took one class for another."""

    label: str
    prediction: str
    times: int
    share: float
    """The percentage of the label's rows."""
    images: int
    """The source images among them, each of which may count under several conditions."""


class ClassFindings(NamedTuple):
    """What reports say about a benchmark's classes. Its size does not grow with their number."""

    weakest: list[Part]
    """The classes with the lowest top-1, in rising order. Among equals, larger classes come first."""
    values: Counter[float]
    """How many classes have each value of top-1."""
    confusions: list[Confusion]


# Reports are rewritten after every benchmark, and a full corruption set has millions of rows.
_CACHE: dict[tuple[object, ...], tuple[BenchmarkResult, ClassFindings]] = {}


def has_classes(benchmark: BenchmarkResult) -> bool:
    """Return whether a benchmark has a top-1 that can be broken down by class."""
    return "top1" in benchmark.metrics


def class_findings(result: Result, name: str) -> ClassFindings | None:
    """Return a benchmark's findings, or None if it has no top-1 or the rows behind it cannot be read."""
    benchmark = result.benchmarks[name]
    if not has_classes(benchmark):
        return None
    try:
        file = predictions_path(result.path, name)
        status = file.stat()
        key = file, result.identity, status.st_ino, status.st_mtime_ns, status.st_size
        if key not in _CACHE or _CACHE[key][0].conditions != benchmark.conditions:
            if not (found := _from_rows(result, name)):
                return None
            if len(_CACHE) >= _MAX_CACHED:
                del _CACHE[next(iter(_CACHE))]
            _CACHE[key] = benchmark, found
    except (BenchbenchError, OSError):
        return None
    return _CACHE[key][1]


def _from_rows(result: Result, name: str) -> ClassFindings | None:
    benchmark = result.benchmarks[name]
    outcomes = Outcomes.of(recorded_benchmark(name, benchmark), result._rows(name, _COLUMNS))
    # The same model on the same data can still leave other rows, as on another device.
    if outcomes.correct.sum() != sum(condition.correct for condition in benchmark.conditions):
        return None
    found, classes = outcomes.by_class, outcomes.benchmark.classes
    weakest = [
        Part(
            class_name(classes[found.labels[place]]),
            MetricValue.of(found.estimates[place], 100),
            int(found.images[place]),
        )
        for place in np.lexsort((-found.images, found.rates))[:_MAX_CLASSES]
    ]
    values = Counter(MetricValue.of(estimate, 100).value for estimate in found.estimates)
    return ClassFindings(weakest, values, list(_confusions(outcomes)))


def _confusions(outcomes: Outcomes) -> Iterator[Confusion]:
    """Yield the commonest confusions, over the conditions that top-1 averages."""
    classes, label = outcomes.benchmark.classes, outcomes.label
    kept, prediction = outcomes.required[outcomes.condition], np.asarray(outcomes.rows["prediction"])
    is_confused = kept & ~outcomes.correct & (prediction != label)
    pair = label[is_confused].astype(np.int64) * len(classes) + prediction[is_confused]
    pairs, times = np.unique(pair, return_counts=True)
    rows, source = np.bincount(label[kept]), outcomes.source[is_confused]
    for place in np.argsort(-times, kind="stable")[:_MAX_CONFUSIONS]:
        true, taken = divmod(int(pairs[place]), len(classes))
        yield Confusion(
            class_name(classes[true]),
            class_name(classes[taken]),
            int(times[place]),
            float(100 * times[place] / rows[true]),
            len(np.unique(source[pair == pairs[place]])),
        )
