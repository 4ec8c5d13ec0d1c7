"""A benchmark's stored rows as the gallery reads them, and their partners in other rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchbench._benchmarks.base import CONDITION_FIELDS, Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import open_doubts
from benchbench._data.labels.class_names import class_name
from benchbench._metrics.outcomes import Notices, Outcomes, pair_with_clean
from benchbench._results.result import Result
from benchbench._stats.intervals import Codes

_COLUMNS = ("image", *CONDITION_FIELDS, "label", "prediction", "rank", "confidence", "checksum")


class Row(NamedTuple):
    """A model's answer to one image under one condition, with its classes by name."""

    image: str
    source: str
    condition: Condition
    label: str
    prediction: str
    confidence: float
    is_right: bool
    checksum: int


@dataclass(frozen=True)
class CleanRows:
    """The clean set's rows, and which of them shows the original of each perturbed row."""

    outcomes: Outcomes
    position: Codes
    """The position of each row's original, or -1 where the run did not score it."""


def read_outcomes(result: Result, name: str, *, with_partners: bool = False) -> Outcomes:
    """Return one benchmark's rows with the columns that a gallery shows."""
    if not result._has_rows(name):
        raise BenchbenchError(
            f"The run of {result.name} has no predictions/{name}.parquet. Keep the whole run folder, not "
            "just its result.json."
        )
    rows = result._rows(name, _COLUMNS, with_partners=with_partners)
    return Outcomes.of(recorded_benchmark(name, result.benchmarks[name]), rows)


def row_at(outcomes: Outcomes, position: int) -> Row:
    """Return one row."""
    rows, classes = outcomes.rows, outcomes.benchmark.classes
    return Row(
        rows["image"][position].as_py(),
        outcomes.source_names[outcomes.source[position]],
        outcomes.benchmark.conditions[outcomes.condition[position]],
        class_name(classes[outcomes.label[position]]),
        class_name(classes[rows["prediction"][position].as_py()]),
        rows["confidence"][position].as_py(),
        bool(outcomes.correct[position]),
        rows["checksum"][position].as_py(),
    )


def positions_in(outcomes: Outcomes, some: Outcomes) -> Codes:
    """Return where `outcomes` has each row of `some`, which has the same conditions and no other rows."""
    sources = len(outcomes.source_names)
    source = pd.Index(outcomes.source_names).get_indexer(pd.Index(some.source_names))[some.source]
    keys = pd.Index(outcomes.condition.astype(np.int64) * sources + outcomes.source)
    return np.asarray(keys.get_indexer(pd.Index(some.condition.astype(np.int64) * sources + source)))


def has_originals(benchmark: Benchmark) -> bool:
    """Return whether a benchmark's images are changed copies of the clean set's."""
    is_perturbed = isinstance(benchmark, ComputedBenchmark) or bool(benchmark.manifest.corruptions)
    return is_perturbed and benchmark.shows_clean_images


def clean_rows(result: Result, outcomes: Outcomes) -> CleanRows | None:
    """Return the run's clean rows, if they are of the originals of these rows.

    A folder keeps the latest rows of each benchmark, so the two may be of different data.
    """
    benchmark = outcomes.benchmark
    stored, theirs = result.benchmarks[benchmark.name], result.benchmarks.get(benchmark.clean)
    if not (has_originals(benchmark) and theirs and result._has_rows(benchmark.clean)):
        return None
    ran_with = stored.run_with.data_checksum if stored.run_with else theirs.data_checksum
    if theirs.classes != stored.classes or ran_with != theirs.data_checksum:
        return None
    clean, said = read_outcomes(result, benchmark.clean, with_partners=True), Notices()
    source = pd.Index(clean.source_names).get_indexer(pd.Index(outcomes.source_names))
    position = np.append(np.argsort(clean.source), -1)[source][outcomes.source]
    is_original = clean.label[position] == outcomes.label
    if isinstance(benchmark, ComputedBenchmark):
        is_original &= clean.rows["checksum"].to_numpy()[position] == outcomes.rows["checksum"].to_numpy()
    else:
        pair_with_clean(said, outcomes, clean)
    return None if open_doubts(said.notices) else CleanRows(clean, np.where(is_original, position, -1))
