"""The options and benchmarks under which an adapted figure could not be valid."""

from benchbench._benchmarks.builtin.attacks import AttackBenchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._data.plan import DataPlan
from benchbench._options import Options

_SHORT_STREAMS = "A sample leaves each condition a short stream, and adapting on that is another experiment."


def refuse_options(options: Options) -> None:
    """Raise for an option that cannot go with --adapt."""
    run, data, adapt = options.run, options.data, option("adapt")
    if data.quick or data.sample:
        raise BenchbenchError(
            f"{_SHORT_STREAMS} Leave {option('quick', True) if data.quick else option('sample')} out. To "
            f"save time under {adapt}, run fewer conditions, as with {option('severities', 5)}."
        )
    if run.precision not in ("auto", "fp32", "tf32"):
        raise BenchbenchError(
            f"Half precision rounds small gradients away, and no row of a stream can be rerun alone. Leave "
            f"{option('precision', run.precision)} out, or {adapt}."
        )
    if run.compile:
        raise BenchbenchError(
            f"No audit can hold a model that adapts to an untouched one, so it runs without speed-ups. Leave "
            f"{option('compile', True)} out, or {adapt}."
        )


def refuse_data(data: DataPlan) -> None:
    """Raise for a benchmark that a model cannot adapt on."""
    for benchmark, index in data.items():
        way_out = f"Name the others with {option('benchmarks')}, or leave {option('adapt')} out."
        if isinstance(benchmark, AttackBenchmark):
            raise BenchbenchError(
                f"{benchmark.name} queries the model many times for each image, and one that adapts would "
                f"learn from every query. {way_out}"
            )
        if benchmark.scorer.needs_clean_set:
            raise BenchbenchError(
                f"{benchmark.name} tells its images from the clean set's, and a stream of its own would give "
                f"that away. {way_out}"
            )
        if index.sample:
            raise BenchbenchError(
                f"{index.where} is a pack of a sample. {_SHORT_STREAMS} Give the whole set, or leave "
                f"{option('adapt')} out."
            )
