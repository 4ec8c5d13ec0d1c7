"""Which figures stand for a benchmark in an overview, and what they are called there."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchbench._benchmarks.meanings import headline_metrics, meaning_of
from benchbench._benchmarks.table import BENCHMARKS
from benchbench._report.tables import list_of
from benchbench._results.schema import BenchmarkResult

ARROWS = "Arrows point the better way."

# As papers report them. Any other benchmark shows its headline metrics, and its retention if it has one.
_SHOWN = {"imagenet-c": ("mce", "retention"), "imagenet-3dcc": ("top1", "mce")}


def overview_keys(name: str, benchmarks: Sequence[BenchmarkResult]) -> list[str]:
    """Never none, so that a benchmark that is incomplete in every run still shows."""
    keys = [
        key
        for benchmark in benchmarks
        for key in _SHOWN.get(name) or (*headline_metrics(benchmark), "retention")
        if key in benchmark.metrics
    ]
    return list(dict.fromkeys(keys)) or ["mce" if benchmarks[0].normaliser else "top1"]


def short_title(name: str) -> str:
    return BENCHMARKS[name].manifest.title if name in BENCHMARKS else name.capitalize()


def with_arrow(key: str) -> str:
    meaning = meaning_of(key)
    return f"{meaning.label}{'↑' if meaning.better == 'higher' else '↓'}"


def _peculiarities(benchmark: BenchmarkResult) -> Iterator[str]:
    if benchmark.subset:
        yield list_of(benchmark.subset)
    if benchmark.generated:
        yield "generated"
    if not benchmark.standard:
        yield "non-standard"


def coverage_of(*benchmarks: BenchmarkResult) -> str:
    """With whatever else sets their figures apart from published ones."""
    coverage = " / ".join(dict.fromkeys(benchmark.coverage for benchmark in benchmarks))
    uses = Counter(text for benchmark in benchmarks for text in _peculiarities(benchmark))
    return ", ".join(
        [coverage, *(text if uses[text] == len(benchmarks) else f"partly {text}" for text in uses)]
    )
