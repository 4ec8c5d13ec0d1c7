"""The figures that represent a benchmark in an overview, and their labels."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchbench._benchmarks.display import attack_of, describe_attack
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted
from benchbench._metrics.base import Metric
from benchbench._metrics.checks import is_top1_misleading
from benchbench._metrics.metrics import BUILTIN_METRICS, headline_metrics, metric_of, top1_by_eps
from benchbench._report.tables import list_of
from benchbench._results.schema import BenchmarkResult

ARROWS = "Arrows point the better way."


def overview_keys(name: str, benchmarks: Sequence[BenchmarkResult]) -> list[str]:
    """Return the keys of the figures that an overview shows for these runs of one benchmark.

    The list is never empty, so a benchmark that is incomplete in every run still gets a column.
    """
    keys = [key for benchmark in benchmarks for key in top1_by_eps(benchmark)] or [
        key
        for benchmark in benchmarks
        for key in (
            *recorded_benchmark(name, benchmark).overview_metrics,
            *headline_metrics(benchmark),
            *(key for key, metric in BUILTIN_METRICS.items() if metric.is_in_overview),
        )
        if key in benchmark.metrics and _is_in_overview(name, benchmark, key)
    ]
    scored = [benchmark.metrics for benchmark in benchmarks if benchmark.metrics]
    if any(map(is_top1_misleading, scored)) and all("balanced_accuracy" in metrics for metrics in scored):
        keys.append("balanced_accuracy")
    return list(dict.fromkeys(keys)) or [
        "mce" if benchmarks[0].normaliser else recorded_benchmark(name, benchmarks[0]).metrics[0]
    ]


def _is_in_overview(name: str, benchmark: BenchmarkResult, key: str) -> bool:
    chosen = (
        ()
        if benchmark.selection or benchmark.class_subset
        else recorded_benchmark(name, benchmark).overview_metrics
    )
    return not chosen or key in chosen or key in (benchmark.plugin_metrics or ())


def short_title(name: str, benchmark: BenchmarkResult) -> str:
    """Return what headings call a benchmark."""
    return recorded_benchmark(name, benchmark).short_title


def titled(name: str, benchmark: BenchmarkResult, label: str) -> str:
    """Return a figure's label after its benchmark's title, unless it starts with that already."""
    title = short_title(name, benchmark)
    return f"{title} {label.removeprefix(f'{title} ')}"


def with_arrow(metric: Metric) -> str:
    """Return a metric's label with an arrow that points the better way."""
    return f"{metric.label}{'↑' if metric.better == 'higher' else '↓'}"


def _peculiarities(benchmark: BenchmarkResult) -> Iterator[str]:
    """Yield a phrase for each way in which a run departs from the published protocol."""
    if benchmark.subset:
        yield list_of(benchmark.subset)
    if benchmark.class_subset:
        yield f"only {len(benchmark.class_subset):,} classes"
    if benchmark.selection:
        yield f"only {benchmark.selection}"
    if benchmark.generated:
        yield "generated"
    if benchmark.is_non_standard:
        yield "non-standard"
    if attack := attack_of(benchmark):
        # Robust accuracy has its eps in its label.
        is_constant = not all(metric_of(key, benchmark).percent for key in headline_metrics(benchmark)[:1])
        yield describe_attack(attack, with_eps=is_constant) + (", not in percent" if is_constant else "")


def coverage_of(*benchmarks: BenchmarkResult) -> str:
    """Return the coverage of these runs, and anything else that sets them apart from published ones."""
    coverage = " / ".join(dict.fromkeys(benchmark.coverage for benchmark in benchmarks))
    uses = Counter(text for benchmark in benchmarks for text in _peculiarities(benchmark))
    return ", ".join(
        [coverage, *(text if uses[text] == len(benchmarks) else f"partly {text}" for text in uses)]
    )


def extent_of(benchmark: BenchmarkResult) -> str:
    """Return a run's coverage, its variant if the set has several, and its number of images."""
    variant = f", {benchmark.variant}" if benchmark.variant else ""
    # A sample of a subset has the coverage "subset", which alone would hide that it is a sample.
    is_hidden = (
        benchmark.sample and benchmark.coverage == "subset" and benchmark.sample.passes != benchmark.images
    )
    passes = f"{benchmark.sample.passes:,} passes on " if benchmark.sample and is_hidden else ""
    return f"{coverage_of(benchmark)}{variant}, {passes}{counted(benchmark.images, 'image')}"
