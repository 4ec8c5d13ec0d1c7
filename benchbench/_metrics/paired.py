"""The image-by-image comparison of two runs of one benchmark."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchbench._benchmarks.base import Condition
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import counted
from benchbench._metrics.agreement import Agreement
from benchbench._metrics.base import Outcomes
from benchbench._metrics.comparability import describe_images, protocol_differences
from benchbench._metrics.metrics import metric_of
from benchbench._metrics.result import Result
from benchbench._results.image_facts import CHANGES_PIXELS
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Codes
from benchbench._stats.paired import Change, change, changes_by_group, collapsed_classes


class NotComparable(BenchbenchError):
    """The error for two runs that cannot be paired. Its message says how they differ."""


class Pair:
    """The rows that two runs share, in one order. A change is the second less the first."""

    def __init__(
        self, first: Outcomes, second: Outcomes, results: Sequence[BenchmarkResult], *, is_one_model: bool
    ) -> None:
        self.first, self.second, self.results = first, second, results
        self._is_exact = is_one_model and bool((first.correct == second.correct).all())
        self.clean: Pair | None = None
        """With it, retention and relative mCE have changes too."""
        self.is_narrowed = False
        """One run has rows beyond the other's sample, so its figures here are not those of its result."""
        self.covers_first = True
        """Whether it holds all the rows of the first run."""

    @property
    def images(self) -> int:
        """How many source images the runs share."""
        return self.first.errors.sources(self.first.required)

    def change(self, key: str) -> Change | None:
        """Return the change in a figure of `figures_of`. Those that are no mean over images have none."""
        if is_defined_differently(key, *self.results):
            return None
        metric = metric_of(key, *self.results)
        first = metric.paired(self.first, self.clean.first if self.clean else None)
        second = metric.paired(self.second, self.clean.second if self.clean else None)
        if not (first and second):
            return None
        found = change(first, second, is_exact=self._is_exact)
        return found.in_percent() if metric.percent else found

    @cached_property
    def agreement(self) -> Agreement:
        """How the answers differ, under the conditions that the metrics average."""
        return Agreement.of(self.first, self.second, self.first.is_scored, is_one_model=self._is_exact)

    @cached_property
    def top1_by_condition(self) -> dict[Condition, Change]:
        """The change in top-1 under each condition."""
        first, conditions = self.first, self.first.benchmark.conditions
        hits = first.correct.astype(np.float64), self.second.correct.astype(np.float64)
        copies = np.bincount(first.original)[first.original][first.source]
        found = changes_by_group(first.condition, *hits, copies, is_exact=self._is_exact)
        return {conditions[code]: item.in_percent() for code, item in found.items()}

    @cached_property
    def top1_by_class(self) -> dict[str, Change]:
        """The change in each class's top-1, over the conditions that the metrics average."""
        first, second = self.first.by_class, self.second.by_class
        names = self.first.benchmark.class_map.labels
        return {
            names[label]: change(
                first.linearised_class(place), second.linearised_class(place), is_exact=self._is_exact
            ).in_percent()
            for place, label in enumerate(first.labels)
        }

    def collapsed_classes(self, risk: float) -> list[str]:
        """Return the classes that lost over half of their top-1, with this risk of naming any by chance."""
        first, kept = self.first, self.first.is_scored
        before, after = first.correct[kept], self.second.correct[kept]
        labels = collapsed_classes(before, after, first.label[kept], first.source[kept], risk)
        return [first.benchmark.class_map.labels[label] for label in labels]


def is_defined_differently(key: str, *results: BenchmarkResult) -> bool:
    """Return whether a plug-in's metric had other code or another unit in one of these results."""
    records = [(result.plugin_metrics or {}).get(key) for result in results]
    return len({record and (record.code, record.percent, record.better) for record in records}) > 1


def pair_runs(
    first: Result,
    second: Result,
    name: str,
    *,
    with_clean: bool = False,
    for_pairing: bool = False,
    knows_stops: bool = False,
    across_seeds: bool = False,
) -> Pair:
    """Pair the rows of one benchmark in two runs, or raise NotComparable.

    `with_clean` also pairs the clean set, where both runs have it alike. `for_pairing` is for that clean
    set, and takes in the rows that lie outside its own sample. `knows_stops` is as in `check_finished`.
    `across_seeds` lets adapted runs have other noise, which leaves means comparable but not single answers.
    """
    runs = f"{first.name} and {second.name}"
    for result in (first, second):
        check_finished(result, name, knows_stops=knows_stops)
    differences = protocol_differences(first, second, name)
    if not (differences or across_seeds) and have_other_noise(first, second, name):
        differences = ["the seed of their perturbations"]
    if differences:
        raise NotComparable(
            f"The {name} runs of {runs} differ in {' and '.join(differences)}. "
            "Run both with the same settings, plug-ins and release. After an intended change, that means "
            "making the baseline again."
        )
    results = first.benchmarks[name], second.benchmarks[name]
    ours, theirs = (
        stored_outcomes(result, name, with_pairing_rows=for_pairing) for result in (first, second)
    )
    try:
        shared = _on_shared_rows(ours, theirs, *results)
    except NotComparable as error:
        are_samples = all(result.sample for result in results)
        cut = f" If `benchbench baseline` cut one from a sampled run, use that run's {option('sample')}."
        raise NotComparable(
            f"The {name} runs of {runs} are on different images: {error}. Run both on one copy of the data, "
            f"with one {option('seed')}, {option('split')} and {option('exif')}.{cut if are_samples else ''}"
        ) from None
    pair = Pair(*shared, results, is_one_model=first.identity == second.identity)
    pair.is_narrowed = _scored_rows(ours) != _scored_rows(theirs)
    pair.covers_first = _scored_rows(ours) <= _scored_rows(theirs)
    if with_clean and all(result.clean for result in results):
        clean, is_paired = ours.benchmark.clean, ours.benchmark.source.shows_clean_images
        with suppress(NotComparable):
            pair.clean = pair_runs(first, second, clean, for_pairing=is_paired, knows_stops=knows_stops)
    return pair


def have_other_noise(first: Result, second: Result, name: str) -> bool:
    """Return whether two runs perturbed a benchmark's images with different seeds."""
    ours, theirs = (result.benchmarks[name].perturbation for result in (first, second))
    return bool(ours and theirs and ours.seed != theirs.seed)


def check_finished(result: Result, name: str, *, knows_stops: bool = False) -> None:
    """Raise NotComparable unless the run has this benchmark with all its conditions.

    A run that the gate stopped early does not count, except for the gate itself, which `knows_stops`.
    """
    run = f"{result.name} in {result.path}" if result._folder else result.name
    if name not in result.benchmarks:
        raise NotComparable(
            f"The run of {run} has no {name}; it has {', '.join(result.benchmarks)}. Run that benchmark "
            f"too, or leave it out with {option('benchmarks')}."
        )
    if result.benchmarks[name].coverage == "stopped early" and not knows_stops:
        raise NotComparable(
            f"The gate stopped the {name} run of {run} early, which biases its figures. Finish it with "
            "the `benchbench eval` command that made the baseline, given this model and this folder as "
            f"{option('out')}. That reuses its rows."
        )
    if missing := result.benchmarks[name].missing:
        example = Condition.of(missing[0])
        raise NotComparable(
            f"The {name} run of {run} is incomplete: it lacks "
            f"{counted(len(missing), 'condition')}, such as {example}. Add them to the data and run again."
        )


def stored_outcomes(result: Result, name: str, *, with_pairing_rows: bool = False) -> Outcomes:
    """Return the rows of one of a result's benchmarks, or raise NotComparable if it has none."""
    if not result._has_rows(name):
        raise NotComparable(
            f"Pairing needs the rows of {result.name}, and {result.path} has no predictions/{name}.parquet. "
            "Keep the whole run folder, not just its result.json."
        )
    return Outcomes.of_result(result, name, with_pairing_rows=with_pairing_rows)


def _scored_rows(outcomes: Outcomes) -> int:
    return int(outcomes.is_scored.sum())


def _pool(benchmark: BenchmarkResult, outcomes: Outcomes) -> int:
    """Return how many source images the run had to choose from."""
    return benchmark.sample.drawn_from if benchmark.sample else outcomes.errors.sources(outcomes.required)


def _on_shared_rows(
    first: Outcomes, second: Outcomes, ours: BenchmarkResult, theirs: BenchmarkResult
) -> tuple[Outcomes, Outcomes]:
    """Only a sample may lack rows that the other run has. The extra corruptions need not match."""
    names = pd.Index(first.source_names).union(pd.Index(second.source_names))

    def keys(outcomes: Outcomes) -> NDArray[np.int64]:
        source = names.get_indexer(pd.Index(outcomes.source_names))[outcomes.source]
        return np.asarray(outcomes.condition.astype(np.int64) * len(names) + source)

    shared = _shared_places(keys(first), keys(second))
    is_scored = first.required[first.condition[shared[0]]]
    extent = f"{describe_images(ours)} against {describe_images(theirs)}"
    lacking = [int(is_scored.sum()) < _scored_rows(outcomes) for outcomes in (second, first)]
    for lacks, benchmark, other, rows in zip(
        lacking, (ours, theirs), (second, first), shared[::-1], strict=True
    ):
        if lacks and (all(lacking) or not benchmark.sample or benchmark.skipped):
            alone = other.is_scored
            alone[rows] = False
            raise NotComparable(f"{extent}, and only one has {_row_name(other, int(alone.argmax()))}")
    if any(lacking) and _pool(ours, first) != _pool(theirs, second):
        raise NotComparable(extent)

    is_alike = np.ones(len(is_scored), dtype=bool)
    for column, what in (("label", "label"), ("checksum", "bytes")):
        is_alike &= first.rows[column].to_numpy()[shared[0]] == second.rows[column].to_numpy()[shared[1]]
        if len(unlike := np.flatnonzero(is_scored & ~is_alike)):
            hint = _decoding_hint(first, second, shared, unlike[0])
            raise NotComparable(
                f"they differ in the {what} of {counted(len(unlike), 'file')}, such as "
                f"{_row_name(first, int(shared[0][unlike[0]]))}{hint}"
            )
    return first.only(shared[0][is_alike]), second.only(shared[1][is_alike])


def _shared_places(first: Codes, second: Codes) -> Sequence[Codes]:
    """Return where each of two arrays has the keys that both have."""
    if np.array_equal(first, second):  # As is usual. This spares sorting the rows, and then copying them.
        return [np.arange(len(first))] * 2
    return np.intersect1d(first, second, assume_unique=True, return_indices=True)[1:]


def _decoding_hint(first: Outcomes, second: Outcomes, shared: Sequence[Codes], place: int) -> str:
    """Return a remark for a file that has the same bytes in both runs, and was decoded to other pixels."""
    ours, theirs = (
        outcomes.rows["checksum"][int(rows[place])].as_py()
        for outcomes, rows in zip((first, second), shared, strict=True)
    )
    if ours == theirs or (ours ^ theirs) & ~CHANGES_PIXELS:
        return ""
    return (
        " (the file is the same, but only one run applied its EXIF orientation or scaled its 16-bit values)"
    )


def _row_name(outcomes: Outcomes, row: int) -> str:
    condition = outcomes.benchmark.conditions[outcomes.condition[row]]
    return f"{outcomes.rows['image'][row]}{'' if condition == Condition() else f' under {condition}'}"
