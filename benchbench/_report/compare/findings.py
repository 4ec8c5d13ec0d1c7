"""The pairing of each run with the first, or the reason why the two cannot be compared."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from benchbench._core.text import counted
from benchbench._metrics.base import Metric
from benchbench._metrics.comparability import images_of, protocol_differences
from benchbench._metrics.metrics import BUILTIN_METRICS, figures_of, metric_of
from benchbench._metrics.paired import NotComparable, is_defined_differently
from benchbench._metrics.result import Result
from benchbench._report.compare.differences import Difference, Paired, paired
from benchbench._report.headlines import short_title
from benchbench._report.tables import assumptions_of
from benchbench._results.folder import read_unfinished
from benchbench._results.schema import BenchmarkResult

ALL_RUNS = "All runs: "


@dataclass(frozen=True)
class Findings:
    """The runs and their paired differences, from which every output format is built."""

    runs: list[Result]
    """The compared runs, no two of which have the same name."""
    benchmarks: list[str]
    outcomes: dict[tuple[str, str], Paired | str] = field(repr=False)
    """For each later run's name and each benchmark, the pairing or the reason why it is impossible."""

    @property
    def first(self) -> Result:
        """The run that all the others are compared with."""
        return self.runs[0]

    @property
    def others(self) -> list[Result]:
        """The runs after the first."""
        return self.runs[1:]

    def having(self, name: str) -> list[tuple[Result, BenchmarkResult]]:
        """Return each run that has the benchmark `name`, together with its result on it."""
        return [(run, run.benchmarks[name]) for run in self.runs if name in run.benchmarks]

    def title(self, name: str) -> str:
        """Return what headings call a benchmark."""
        return short_title(name, self.having(name)[0][1])

    def metric(self, name: str, key: str) -> Metric:
        """Return the metric behind one of a benchmark's figures."""
        return metric_of(key, *(benchmark for _, benchmark in self.having(name)))

    def pairing(self, run: Result, name: str) -> Paired | None:
        """Return a run's differences from the first on a benchmark, or None if they cannot be paired."""
        outcome = self.outcomes.get((run.name, name))
        return outcome if isinstance(outcome, Paired) else None

    def difference(self, run: Result, name: str, key: str) -> Difference | None:
        """Return a run's difference from the first in one figure, or None if it cannot be computed."""
        pairing = self.pairing(run, name)
        return pairing.differences.get(key) if pairing else None

    def is_unpaired(self, run: Result, name: str, key: str) -> bool:
        """Return whether this figure is shown beside other runs' without being paired with the first's."""
        is_beside_others = sum(key in figures_of(benchmark) for _, benchmark in self.having(name)) > 1
        return is_beside_others and run is not self.first and not self.difference(run, name, key)

    def best(self, name: str, key: str, *, highest: bool) -> set[str]:
        """Return the names of the runs with the best value of a figure.

        The set is empty if all values are equal, or if they were not all computed on the same rows.
        """
        values = {
            run.name: figures[key].value
            for run, benchmark in self.having(name)
            if key in (figures := figures_of(benchmark))
        }
        differences = [self.difference(run, name, key) for run in self.others if run.name in values]
        if len(set(values.values())) < 2 or any(item is None or item.is_narrowed for item in differences):
            return set()
        best = max(values.values()) if highest else min(values.values())
        return {run for run, value in values.items() if value == best}

    def why_no_difference(self, run: Result, name: str, key: str) -> str | None:
        """Return why a figure cannot be compared with the first run's, or None if nothing prevents it."""
        outcome = self.outcomes.get((run.name, name))
        if not isinstance(outcome, Paired):
            return outcome
        if key in outcome.differences:
            return None
        if key not in figures_of(self.first.benchmarks[name]):
            return f"{self.first.name} lacks some {name} figures of {run.name}, so those cannot be compared."
        if (metric := self.metric(name, key)).is_paired_with_clean:
            label = metric.label[0].upper() + metric.label[1:]
            figures = "Retention and relative mCE" if key in ("retention", "relative_mce") else label
            return (
                f"{figures} on {name} cannot be compared between {self.first.name} and "
                f"{run.name}, because their clean images differ. Run both with one copy of the clean set."
            )
        if is_defined_differently(key, self.first.benchmarks[name], run.benchmarks[name]):
            return (
                f"{key} cannot be compared between {self.first.name} and {run.name}, because its plug-in "
                "was changed. Run both again with the same plug-in, which reuses their rows."
            )
        if "." in key:
            return (
                f"{self.first.name} and {run.name} have extra corruptions of {name} on different images, "
                "so those cannot be compared."
            )
        return "This metric has no paired interval."

    def renamed(self, names: Sequence[str]) -> "Findings":
        """Return the same findings with the runs under these distinct names."""
        new = {run.name: name for run, name in zip(self.runs, names, strict=True)}
        runs = [run.model_copy(update={"name": new[run.name]}) for run in self.runs]
        outcomes = {(new[run], name): found for (run, name), found in self.outcomes.items()}
        return Findings(runs, self.benchmarks, outcomes)

    @property
    def assumptions(self) -> list[str]:
        """The runs' assumptions, each after the names of the runs that it concerns."""
        return self._by_text(
            (run, text) for run in self.runs for text in assumptions_of(run, self.benchmarks)
        )

    def pairing_warnings(self) -> Iterator[str]:
        """Yield a warning for everything that could not be compared in full."""
        for run in self.runs:
            if absent := [name for name in self.benchmarks if name not in run.benchmarks]:
                yield f"{_lacks(run, absent)} Run what is missing, or choose with --benchmarks."
        for name in self.benchmarks:
            for run in self.others:
                if name not in run.benchmarks or name not in self.first.benchmarks:
                    continue
                outcome = self.outcomes[run.name, name]
                if isinstance(outcome, str):
                    yield outcome
                    continue
                if outcome.is_narrowed:
                    images = counted(outcome.images, "image")
                    yield (
                        f"{self.first.name} and {run.name} cover different amounts of {name}. Their "
                        f"differences are over the rows that both have, from {images}."
                    )
                yield from self._unpaired_parts(run, name)
            yield from self._unlike_among_unpaired(name)

    def _unpaired_parts(self, run: Result, name: str) -> Iterator[str]:
        """Yield a warning for each figure that cannot be compared although its benchmark pairs.

        That happens when the clean sets, the extra corruptions or the code of a plug-in's metric differ.
        """
        for key in figures_of(run.benchmarks[name]):
            could_pair = self.metric(name, key).is_paired_with_clean or key not in BUILTIN_METRICS
            if could_pair and self.is_unpaired(run, name, key):
                yield from filter(None, [self.why_no_difference(run, name, key)])

    def _unlike_among_unpaired(self, name: str) -> Iterator[str]:
        """Warn of runs that could not be paired and whose result.json shows other protocols or images."""
        finished = [run for run, benchmark in self.having(name) if not benchmark.missing]
        for run in finished[1:]:
            if obstacle(self.first, name) or obstacle(run, name):
                causes = protocol_differences(finished[0], run, name)
                if images_of(finished[0].benchmarks[name]) != images_of(run.benchmarks[name]):
                    causes.append("their images")
                if causes:
                    yield (
                        f"The {name} runs of {finished[0].name} and {run.name} differ in "
                        f"{' and '.join(causes)}, so their figures cannot be compared."
                    )

    def own_warnings(self) -> list[str]:
        """Return the runs' own warnings, each once, after the names of the runs that it concerns."""
        said = [(run, text) for run in self.runs for text in run.model.warnings or ()]
        said += [
            (run, reason)
            for run in self.runs
            if run._folder and (reason := read_unfinished(run.path).explain(run.path.name, self.benchmarks))
        ]
        said += [
            (run, f"{name}: {text}")
            for name in self.benchmarks
            for run, benchmark in self.having(name)
            for text in benchmark.warnings
        ]
        return self._by_text(said)

    def _by_text(self, said: Iterable[tuple[Result, str]]) -> list[str]:
        """Return each distinct text once, after the names of the runs that it concerns."""
        about: dict[str, dict[str, None]] = {}
        for run, text in said:
            about.setdefault(text, {})[run.name] = None
        return [
            (ALL_RUNS if self.others and len(names) == len(self.runs) else f"{', '.join(names)}: ") + text
            for text, names in about.items()
        ]


def _lacks(run: Result, names: list[str]) -> str:
    return f"{run.name} lacks {', '.join(names)}, so it cannot be compared there."


def obstacle(run: Result, name: str) -> str | None:
    """Return why this run cannot be paired with any other, or None.

    The text names no path, because reports get shared.
    """
    if name not in run.benchmarks:
        return _lacks(run, [name])
    if missing := run.benchmarks[name].missing:
        return (
            f"The {name} run of {run.name} is incomplete, so it cannot be compared. Add the "
            f"{counted(len(missing), 'missing condition')} to the data and run again."
        )
    if not run._has_rows(name):
        return (
            f"{run.name} has no rows (predictions/), and differences need them. "
            "Keep the whole run folder, not just its result.json."
        )
    return None


def _outcome(first: Result, run: Result, name: str) -> Paired | str:
    try:
        return obstacle(first, name) or obstacle(run, name) or paired(first, run, name)
    except NotComparable as error:
        return str(error)


def examine(runs: list[Result], names: list[str]) -> Findings:
    """Pair every later run with the first on the named benchmarks. The runs must have distinct names."""
    outcomes = {(run.name, name): _outcome(runs[0], run, name) for run in runs[1:] for name in names}
    return Findings(runs, names, outcomes)
