"""The few conditions and classes on which a model does worst."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.display import attack_of, top1_of
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.result import Result
from benchbench._report.classes import Part, class_findings
from benchbench._results.schema import BenchmarkResult, MetricValue


class Weakest(NamedTuple):
    """The parts of one benchmark that have the lowest top-1, in rising order."""

    benchmark: str
    kind: str
    """What one part is: a corruption, a condition or a class."""
    parts: list[Part]
    among: int
    ties: int
    """How many parts that are not listed are as low as the last one."""

    @property
    def kinds(self) -> str:
        """The plural of `kind`."""
        return self.kind + ("es" if self.kind.endswith("s") else "s")


def weakest_parts(result: Result, limit: int, with_classes: int = 1) -> list[Weakest]:
    """Return up to `limit` of the weakest conditions of each benchmark, and then of the weakest classes.

    Classes are given for the first `with_classes` benchmarks that have them. A part that does as well as the
    best one is never called weak.
    """
    found = []
    for name, benchmark in result.benchmarks.items():
        kind, parts = _conditions(benchmark)
        parts.sort(key=lambda part: part.top1.value)
        found.append(_lowest(name, kind, parts, Counter(part.top1.value for part in parts), limit))
    found += islice(_classes(result, limit), with_classes)
    return [item for item in found if item.parts]


def _classes(result: Result, limit: int) -> Iterator[Weakest]:
    for name in result.benchmarks:
        if found := class_findings(result, name):
            yield _lowest(name, "class", found.weakest, found.values, limit)


def _lowest(name: str, kind: str, rising: list[Part], values: Counter[float], limit: int) -> Weakest:
    parts = [part for part in rising[:limit] if part.top1.value < max(values)]
    as_low = sum(count for value, count in values.items() if parts and value <= parts[-1].top1.value)
    return Weakest(name, kind, parts, values.total(), as_low - len(parts))


def _conditions(benchmark: BenchmarkResult) -> tuple[str, list[Part]]:
    # An incomplete set may lack its hardest conditions, and each eps of an attack is a headline already.
    if "top1" not in benchmark.metrics or attack_of(benchmark):
        return "condition", []
    scored = {name: item.error for name, item in benchmark.corruptions.items() if item.group != EXTRA_GROUP}
    if len(scored) > 1:
        return "corruption", [Part(name, _complement(error)) for name, error in scored.items()]
    return "condition", [Part(Condition.of(item).key, top1_of(item)) for item in benchmark.conditions]


def _complement(error: MetricValue) -> MetricValue:
    return MetricValue(value=100 - error.value, low=100 - error.high, high=100 - error.low)
