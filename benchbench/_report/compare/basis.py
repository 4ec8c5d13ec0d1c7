"""What a figure was measured on, as told by result.json alone.

Figures with the same basis may be averaged, ranked or joined by a line.
"""

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.comparability import images_of, protocol_of
from benchbench._metrics.metrics import metric_of
from benchbench._metrics.result import Result


def _setup(run: Result, name: str) -> dict[str, object]:
    benchmark = run.benchmarks[name]
    sample = benchmark.sample and (benchmark.sample.seed, benchmark.sample.passes)
    # The rows at which the gate stopped depend on the model, so such a run is like no other.
    stop = run.identity if benchmark.coverage == "stopped early" else None
    return {**protocol_of(run, name), "images": images_of(benchmark), "sample": sample, "stop": stop}


def clean_set_of(run: Result, name: str, key: str) -> str | None:
    """Return the name of the run's clean benchmark, if this figure depends on it."""
    benchmark = run.benchmarks[name]
    clean = recorded_benchmark(name, benchmark).clean
    return clean if metric_of(key, benchmark).needs_clean_rows and clean in run.benchmarks else None


def basis_of(run: Result, name: str, key: str) -> dict[str, object]:
    """Return everything besides the model that moves one figure, under the words that messages use."""
    benchmark, basis = run.benchmarks[name], _setup(run, name)
    part = key.rpartition(".")[0]
    if part == EXTRA_GROUP or getattr(benchmark.corruptions.get(part), "group", None) == EXTRA_GROUP:
        basis["images of the extra corruptions"] = benchmark.data_checksum
    if clean := clean_set_of(run, name, key):
        basis["clean images or their protocol"] = _setup(run, clean)
    if record := (benchmark.plugin_metrics or {}).get(key):
        basis[f"code of {key}"] = (record.code, record.percent, record.better)
    return basis
