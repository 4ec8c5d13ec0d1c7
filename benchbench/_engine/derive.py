"""Tying the benchmarks that are computed from a clean set to that set, its images and the model."""

from collections.abc import Iterable, Iterator
from dataclasses import fields

from benchbench._benchmarks.derived import Derived
from benchbench._benchmarks.reference import read_reference
from benchbench._benchmarks.table import CORRUPTIONS, DERIVED_NAMES, Benchmark
from benchbench._data.catalogue import Catalogue, Item, evenly
from benchbench._errors import BenchbenchError, log
from benchbench._options import AnalysisOptions, Options
from benchbench._results.model_info import ModelInfo


def warn_of_unused_settings(options: AnalysisOptions, benchmarks: Iterable[Benchmark]) -> None:
    running = {benchmark.name for benchmark in benchmarks}
    for field in fields(options):
        flag = field.name.replace("_", "-")
        owner = next((name for name in DERIVED_NAMES if flag.startswith(name)), CORRUPTIONS)
        if getattr(options, field.name) is not None and owner not in running:
            log.warning("--%s is not used: add %s to --benchmarks.", flag, owner)


def check_one_source(asked: Iterable[Benchmark], fitting: Iterable[Benchmark], model: str) -> None:
    """Every clean set that was found is a candidate until the model's head has been seen."""
    fitting = list(fitting)
    for name in {benchmark.name for benchmark in asked if isinstance(benchmark, Derived)}:
        sources = [benchmark.clean for benchmark in fitting if benchmark.name == name]
        if len(sources) != 1:
            problem = (
                f"could be computed from {' or '.join(sources)}"
                if sources
                else f"has no clean set for {model}"
            )
            raise BenchbenchError(
                f"{name} {problem}. Name one beside it, as in --benchmarks "
                f"{(sources or ['imagenet'])[0]},{name}."
            )


def for_model(benchmark: Benchmark, model: ModelInfo, options: Options) -> Benchmark:
    if not isinstance(benchmark, Derived):
        return benchmark
    benchmark = benchmark.for_model(model.input_size, options)
    if benchmark.name == CORRUPTIONS and (path := options.analysis.reference):
        setup = benchmark.setup(model, options.data.preprocess)
        return benchmark.with_settings(reference=read_reference(path, setup))
    return benchmark


class Sources:
    """The clean images that a benchmark uses: all of them, or some spread evenly over their sorted ids."""

    def __init__(self, catalogue: Catalogue, most: int | None) -> None:
        self._catalogue = catalogue
        self._chosen: set[str] | None = None
        self.available: int | None = None if catalogue.streams else len(catalogue)
        if most is not None:
            ids = sorted((item.image for item in self.items()) if catalogue.streams else catalogue.ids)
            self._chosen = {ids[position] for position in evenly(len(ids), most)}
            self.available = len(ids)

    @property
    def count(self) -> int | None:
        return self.available if self._chosen is None else len(self._chosen)

    def items(self) -> Iterator[Item]:
        return self._catalogue.all_items(self._chosen)
