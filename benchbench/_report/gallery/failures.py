"""Counts of a run's failures, and the choice of those that its gallery shows. No image is read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchbench._benchmarks.base import CONDITION_FIELDS, Benchmark, Condition
from benchbench._benchmarks.builtin.attacks import AttackBenchmark
from benchbench._benchmarks.registry import benchmark_name, recorded_benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.sizes import area
from benchbench._core.text import loosely, some_of, suggestion
from benchbench._data.labels.class_names import class_name
from benchbench._metrics.agreement import Agreement, changed_rows
from benchbench._metrics.base import Outcomes
from benchbench._metrics.paired import pair_runs
from benchbench._metrics.result import Result
from benchbench._options import GalleryOptions
from benchbench._report.gallery.replay import pixel_source
from benchbench._stats.intervals import Codes, Flags

MAX_FAILURES = 300
"""The most failures that a page shows of one benchmark."""

_COLUMNS = ("image", *CONDITION_FIELDS, "label", "prediction", "rank", "confidence", "checksum")


class Answer(NamedTuple):
    """A model's answer to one image under one condition, with its classes by name."""

    image: str
    source: str
    condition: Condition
    label: str
    prediction: str
    confidence: float
    is_right: bool


@dataclass(frozen=True)
class CleanRows:
    """The clean set's rows, and which of them shows the original of each perturbed row."""

    outcomes: Outcomes
    position: Codes
    """The position of each row's original, or -1 where the run did not score it."""


@dataclass(frozen=True)
class Example:
    """The rows of the one image that a computed benchmark shows under every condition."""

    rows: Outcomes
    clean: CleanRows | None
    conditions: list[Condition]


@dataclass(frozen=True)
class Failures:
    """One benchmark's counts, and the few rows that may get a picture.

    `chosen`, `clean.position` and `baseline` have one entry for each such row, in the order of choice.
    """

    predictions: int
    count: int
    """The wrong predictions. With a baseline: those that it got right, or with --changed all that differ."""
    agreement: Agreement | None
    """How these predictions differ from the baseline's."""
    chosen: Outcomes
    clean: CleanRows | None
    baseline: Outcomes | None
    example: Example | None

    @property
    def benchmark(self) -> Benchmark:
        """The benchmark as it ran."""
        return self.chosen.benchmark


def choose_failures(
    result: Result, baseline: Result | None, options: GalleryOptions
) -> dict[str, Failures | str]:
    """Return each benchmark's failures, or else the sentences that say why it has none to show."""
    if options.changed and not baseline:
        raise BenchbenchError(
            f"{option('changed', True)} shows the answers that differ from another run's. Give "
            f"{option('baseline', 'RUN')}."
        )
    asked = [benchmark_name(name, result.benchmarks) for name in options.benchmarks or result.benchmarks]
    if absent := [name for name in asked if name not in result.benchmarks]:
        raise BenchbenchError(f"This run has no {absent[0]}. It has {', '.join(result.benchmarks)}.")
    benchmarks = [recorded_benchmark(name, item) for name, item in result.benchmarks.items() if name in asked]
    _check_choice(benchmarks, options)
    benchmarks = [item for item in benchmarks if _conditions(item, options).any()]
    if not benchmarks:
        raise BenchbenchError("No benchmark has those corruptions at those severities. Choose others.")
    # The chosen images are decoded together. This keeps their pixels to a few times the page's size.
    fitting = 2 * options.max_mb * 10**6 // (3 * area(result.model.input_size) * len(benchmarks))
    found: dict[str, Failures | str] = {}
    for benchmark in benchmarks:
        try:
            found[benchmark.name] = _why_no_pictures(benchmark) or _failures(
                result, baseline, benchmark.name, options, min(MAX_FAILURES, max(1, fitting))
            )
        except BenchbenchError as error:
            found[benchmark.name] = str(error)
    return found


def _check_choice(benchmarks: list[Benchmark], options: GalleryOptions) -> None:
    conditions = [condition for benchmark in benchmarks for condition in benchmark.conditions]
    classes = [name for benchmark in benchmarks for name in benchmark.class_map.shown]
    for what, given, offered in (
        ("corruption", options.corruptions, [item.corruption for item in conditions if item.corruption]),
        ("severity", options.severities, [str(item.severity) for item in conditions if item.severity]),
        ("class", options.only_class, [*map(class_name, classes), *classes]),
    ):
        known = list(dict.fromkeys(offered))
        for name in map(str, given or ()):
            if loosely(name) not in map(loosely, known):
                hint = suggestion(name, known) or (f" They have {some_of(known, 20)}." if known else "")
                raise BenchbenchError(f"These benchmarks have no {what} '{name}'.{hint}")


def _conditions(benchmark: Benchmark, options: GalleryOptions) -> Flags:
    names = set(map(loosely, options.corruptions or ()))
    return np.array(
        [
            (not names or loosely(item.corruption or "") in names)
            and (not options.severities or item.severity in options.severities)
            for item in benchmark.conditions
        ]
    )


def _classes(benchmark: Benchmark, options: GalleryOptions) -> Flags:
    spellings = [{name, class_name(name)} for name in benchmark.class_map.labels]
    is_kept = np.full(len(spellings), not options.only_class)
    for given in options.only_class or ():
        # ImageNet has both a Cardigan and a cardigan, so an exact name goes first.
        exact = np.array([given in names for names in spellings])
        is_kept |= exact if exact.any() else [loosely(given) in map(loosely, names) for names in spellings]
    return is_kept


def _why_no_pictures(benchmark: Benchmark) -> str | None:
    """Return why a gallery never shows a benchmark's failures, in whole sentences, or None if it may."""
    listed = f"In Python, load_result(RUN).predictions({benchmark.name!r}) lists each image's answer."
    if isinstance(benchmark, AttackBenchmark):
        reason = "An attack's pixels depend on the model and are not stored, so they cannot be made again."
        return f"{reason} {listed}"
    if terms := benchmark.manifest.no_pictures:
        return f"{terms} {listed}"
    if "top1" not in benchmark.metrics:
        return f"It has no top-1, so none of its answers counts as a failure. {listed}"
    return None


def _failures(
    result: Result, baseline: Result | None, name: str, options: GalleryOptions, most: int
) -> Failures:
    outcomes, before = _read_outcomes(result, name), None
    if baseline:
        pair = pair_runs(baseline, result, name)
        before = _read_outcomes(baseline, name)
        before = before.only(_positions_in(before, pair.first))
        outcomes = outcomes.only(_positions_in(outcomes, pair.second))
    benchmark = outcomes.benchmark
    has_condition = _conditions(benchmark, options)
    is_kept = has_condition[outcomes.condition] & _classes(benchmark, options)[outcomes.label]
    if not is_kept.any():
        scored = np.unique(outcomes.label[has_condition[outcomes.condition]])
        names = some_of((class_name(benchmark.class_map.labels[label]) for label in scored), 10)
        way_out = f"It has {names}." if names else "Choose other conditions."
        raise BenchbenchError(f"The run scored no image of the chosen classes and conditions. {way_out}")
    kinds = [~outcomes.correct & (before.correct if before else True)]
    if before and options.changed:
        is_wrong_again = ~outcomes.correct & changed_rows(before, outcomes)
        kinds += [~before.correct & outcomes.correct, ~before.correct & is_wrong_again]
    clean = _clean_rows(result, outcomes)
    right_when_clean = np.zeros(len(is_kept), dtype=bool)
    if clean:
        right_when_clean = np.append(clean.outcomes.correct, False)[clean.position]
    ordered = [_in_turns(outcomes, np.flatnonzero(is_kept & kind), right_when_clean) for kind in kinds]
    # The kinds of change take turns too, so that none crowds out another.
    turn = np.concatenate([np.arange(len(rows[:most])) for rows in ordered])
    chosen = np.concatenate([rows[:most] for rows in ordered])[np.argsort(turn, kind="stable")][:most]

    def originals(rows: Codes) -> CleanRows | None:
        return clean and CleanRows(clean.outcomes, clean.position[rows])

    example = None
    if pixel_source(benchmark).is_computed:
        rows = _typical_image(outcomes, np.flatnonzero(is_kept), right_when_clean)
        conditions = [benchmark.conditions[code] for code in np.flatnonzero(has_condition)]
        example = Example(outcomes.only(rows), originals(rows), conditions)
    return Failures(
        predictions=int(is_kept.sum()),
        count=sum(map(len, ordered)),
        agreement=Agreement.of(before, outcomes, is_kept) if before else None,
        chosen=outcomes.only(chosen),
        clean=originals(chosen),
        baseline=before and before.only(chosen),
        example=example,
    )


def _in_turns(outcomes: Outcomes, wrong: Codes, right_when_clean: Flags) -> Codes:
    """Order failures so that any first part is spread over the conditions, and within each over classes."""

    def turns(groups: Codes) -> Codes:
        return np.asarray(pd.Series(groups).groupby(groups, sort=False).cumcount())

    # RandomState gives the same numbers in every release of NumPy.
    rows = np.random.RandomState(0).permutation(wrong)
    comes_later = ~right_when_clean[rows]
    groups = (
        outcomes.condition[rows].astype(np.int64) * len(outcomes.benchmark.class_map.labels)
        + outcomes.label[rows]
    )
    rows = rows[np.lexsort((turns(2 * groups + comes_later), comes_later))]
    place = np.random.RandomState(0).permutation(len(outcomes.benchmark.conditions))[outcomes.condition[rows]]
    return np.asarray(rows[np.lexsort((place, turns(place)))])


def _typical_image(outcomes: Outcomes, rows: Codes, right_when_clean: Flags) -> Codes:
    """Return the rows of an image that is right when clean, and about as often right as the average one."""
    source = outcomes.source[rows]
    scored = np.bincount(source)
    accuracy = np.bincount(source, outcomes.correct[rows]) / np.maximum(scored, 1)
    is_right = np.bincount(source, right_when_clean[rows]) > 0
    best = np.lexsort((np.abs(accuracy - outcomes.correct[rows].mean()), -scored, ~is_right))[0]
    return np.asarray(rows[source == best])


def _read_outcomes(result: Result, name: str, *, with_pairing_rows: bool = False) -> Outcomes:
    """Return one benchmark's rows with the columns that a gallery shows."""
    if not result._has_rows(name):
        raise BenchbenchError(
            f"The run of {result.name} has no predictions/{name}.parquet. Keep the whole run folder, not "
            "just its result.json."
        )
    rows = result._rows(name, _COLUMNS, with_pairing_rows=with_pairing_rows)
    return Outcomes.of(recorded_benchmark(name, result.benchmarks[name]), rows)


def answer_at(outcomes: Outcomes, position: int) -> Answer:
    """Return one row as the page shows it."""
    rows, classes = outcomes.rows, outcomes.benchmark.class_map.labels
    return Answer(
        rows["image"][position].as_py(),
        outcomes.source_names[outcomes.source[position]],
        outcomes.benchmark.conditions[outcomes.condition[position]],
        class_name(classes[outcomes.label[position]]),
        class_name(classes[rows["prediction"][position].as_py()]),
        rows["confidence"][position].as_py(),
        bool(outcomes.correct[position]),
    )


def _positions_in(outcomes: Outcomes, some: Outcomes) -> Codes:
    """Return where `outcomes` has each row of `some`, which has the same conditions and no other rows."""
    sources = len(outcomes.source_names)
    source = pd.Index(outcomes.source_names).get_indexer(pd.Index(some.source_names))[some.source]
    keys = pd.Index(outcomes.condition.astype(np.int64) * sources + outcomes.source)
    return np.asarray(keys.get_indexer(pd.Index(some.condition.astype(np.int64) * sources + source)))


def _clean_rows(result: Result, outcomes: Outcomes) -> CleanRows | None:
    """Return the run's clean rows, if they are of the originals of these rows.

    A folder keeps the latest rows of each benchmark, so the two may be of different data.
    """
    benchmark, pixels = outcomes.benchmark, pixel_source(outcomes.benchmark)
    stored, theirs = result.benchmarks[benchmark.name], result.benchmarks.get(benchmark.clean)
    if not (pixels.has_originals and theirs and result._has_rows(benchmark.clean)):
        return None
    ran_with = stored.run_with.data_checksum if stored.run_with else theirs.data_checksum
    if theirs.classes != stored.classes or ran_with != theirs.data_checksum:
        return None
    clean = _read_outcomes(result, benchmark.clean, with_pairing_rows=True)
    source = pd.Index(clean.source_names).get_indexer(pd.Index(outcomes.source_names))
    position = np.append(np.argsort(clean.source), -1)[source][outcomes.source]
    if (is_copy := pixels.are_copies(outcomes, clean, position)) is None:
        return None
    return CleanRows(clean, np.where(is_copy & (clean.label[position] == outcomes.label), position, -1))
