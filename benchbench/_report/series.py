"""The numbers behind each plot, as rows for its CSV file."""

from collections.abc import Mapping

from benchbench._benchmarks.meanings import top1_of
from benchbench._benchmarks.scores import in_percent
from benchbench._benchmarks.spectrum import first_of_pair
from benchbench._metrics.intervals import wilson
from benchbench._results.schema import BenchmarkResult, ConditionResult, Metric

Row = dict[str, str | int | float]


def error_of(condition: ConditionResult) -> Metric:
    return in_percent(wilson(1 - condition.correct / condition.images, condition.images))


def _figures(condition: ConditionResult, name: str, metric: Metric) -> Row:
    return {"images": condition.images, name: metric.value, "low": metric.low, "high": metric.high}


def severity_rows(benchmark: BenchmarkResult) -> list[Row]:
    return [
        {"corruption": item.corruption, "severity": item.severity, **_figures(item, "error", error_of(item))}
        for item in benchmark.conditions
        if item.corruption and item.severity
    ]


def low_pass_rows(benchmark: BenchmarkResult) -> list[Row]:
    return [
        {"radius": item.radius, **_figures(item, "top1", top1_of(item))}
        for item in benchmark.conditions
        if item.radius is not None
    ]


def eps_rows(benchmark: BenchmarkResult) -> list[Row]:
    """One eps makes no curve."""
    conditions = benchmark.conditions if benchmark.conditions[1:] else []
    return [
        {"eps": item.eps, **_figures(item, "top1", top1_of(item))}
        for item in conditions
        if item.eps is not None
    ]


def heatmap_rows(benchmark: BenchmarkResult) -> list[Row]:
    ran = {(item.u, item.v): _figures(item, "error", error_of(item)) for item in benchmark.conditions}
    return on_grid(benchmark, ran)


def on_grid(benchmark: BenchmarkResult, ran: Mapping[tuple[int | None, int | None], Row]) -> list[Row]:
    """Every cell of the grid, row by row. A mirror cell repeats the figures of the one that ran."""
    settings = benchmark.perturbation
    if not (settings and settings.frequencies and settings.size):
        return []
    return [
        {"u": u, "v": v, **ran[first_of_pair(u, v, settings.size)]}
        for u in settings.frequencies
        for v in settings.frequencies
    ]
