"""The sentences that must stand beside a run's headline figures."""

from collections.abc import Iterator, Sequence

from benchbench._benchmarks.display import NOT_RELEASED
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._metrics.result import Result
from benchbench._report.headlines import overview_keys, short_title
from benchbench._report.tables import clean_set_hint, metric_notes, units_of
from benchbench._results.schema import BenchmarkResult


def retention_in_words(benchmark: BenchmarkResult) -> str:
    """Return retention's definition. A paired one may divide by another figure than the clean set's own."""
    if benchmark.clean and benchmark.clean.paired:
        return "Retention divides top-1 by the same images' clean top-1."
    return "Retention divides top-1 by the clean set's top-1."


def reading_notes(results: Sequence[Result]) -> list[str]:
    """Return the definitions and caveats of the figures that overviews show, and why any is withheld.

    Each is said once, after the benchmarks and the runs that it concerns.
    """
    definitions: list[str] = []
    notes = []
    normalisers = {item.normaliser for run in results for item in run.benchmarks.values() if item.normaliser}
    for name in dict.fromkeys(name for result in results for name in result.benchmarks):
        runs = [(result.name, result.benchmarks[name]) for result in results if name in result.benchmarks]
        keys = overview_keys(name, [benchmark for _, benchmark in runs])
        concerned: dict[str, list[str]] = {}
        for run, benchmark in runs:
            shown = [key for key in keys if key in benchmark.metrics]
            definitions += _definitions(name, benchmark, shown, normalisers)
            for text in dict.fromkeys(_caveats(name, benchmark)):
                concerned.setdefault(text, []).append(run)
        title = short_title(name, runs[0][1])
        for text, names in concerned.items():
            notes.append((title if len(names) == len(runs) else f"{title} of {', '.join(names)}", text))
    # The shortest come first, so that they share a line in a terminal.
    return [*sorted(dict.fromkeys(definitions), key=len), *said_once(notes)]


def said_once(notes: Sequence[tuple[str, str]]) -> list[str]:
    """Return each distinct text of these (subject, text) pairs once, after all its subjects."""
    subjects: dict[str, dict[str, None]] = {}
    for subject, text in notes:
        subjects.setdefault(text, {})[subject] = None
    return [f"{', '.join(named)}: {text}" for text, named in subjects.items()]


def _definitions(
    name: str, benchmark: BenchmarkResult, keys: list[str], normalisers: set[str]
) -> Iterator[str]:
    if "retention" in keys:
        yield retention_in_words(benchmark)
    if "mce" in keys:
        where = f" on {short_title(name, benchmark)}" if len(normalisers) > 1 else ""
        yield f"mCE{where} is mean corruption error relative to {benchmark.normaliser}."
    yield from metric_notes(name, benchmark, keys)
    yield from units_of(benchmark, only_headline=True)


def _caveats(name: str, benchmark: BenchmarkResult) -> Iterator[str]:
    if caveat := recorded_benchmark(name, benchmark).caveat:
        yield caveat
    if benchmark.generated:
        yield NOT_RELEASED
    yield from clean_set_hint(name, benchmark)
    yield from (benchmark.withheld or {}).values()
