"""Streams: the images that a model meets between two resets, their order, and which stored ones still hold.

The order comes from the seed, the condition and the images' ids alone, so storage has no part in it.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from benchbench._benchmarks.base import Condition
from benchbench._core.ranks import Ranks
from benchbench._data.containers.base import checksum
from benchbench._data.index import ImageIndex
from benchbench._eval.inputs import Files, Inputs, Positions, RowPlan, window_size
from benchbench._eval.stored_rows import RowCache, RowNumbers
from benchbench._perturb.seeds import seeds_for
from benchbench._results.schema import Adaptation


def shuffled(index: ImageIndex, entries: NDArray[np.integer], seed: int, condition: Condition) -> Positions:
    """Return all these entries in one seeded order."""
    photograph_of = index.benchmark.source.photograph_of
    names = [photograph_of(index.ids[image]) for image in index.image[entries].tolist()]
    # The prefix keeps the order apart from the seeds of each image's perturbation.
    places = np.array(seeds_for(seed, names, f"stream of {condition.key}"), np.int64)
    return entries[places.argsort(kind="stable")].astype(np.int32)


def schedule(inputs: Inputs, adaptation: Adaptation, ranks: Ranks) -> tuple[Files, RowPlan]:
    """Return this rank's streams, one after another. A file is decoded for each row that it gives."""
    index, conditions = inputs.index, inputs.benchmark.conditions
    codes = [code for code in range(len(conditions)) if len(inputs.entries_under(code))]
    if adaptation.reset == "condition":
        codes = codes[ranks.index :: ranks.count]
    elif not ranks.is_first:
        codes = []
    orders = [
        shuffled(index, inputs.entries_under(code), adaptation.seed, conditions[code]) for code in codes
    ]
    entry = np.concatenate([np.empty(0, np.int32), *orders])
    condition = np.array(codes, np.int32).repeat(list(map(len, orders)))
    place = np.arange(len(entry), dtype=np.int32)
    # A table cannot seek, so it is read forwards once for each part of the stream that fits in memory.
    window = place // window_size(index.containers[index.container[0]], int(index.key[0]))
    files = Files(index.containers, index.container[entry], index.key[entry], index.condition[entry], window)
    return files, RowPlan(place, entry, condition)


def runs_of(codes: NDArray[np.integer]) -> list[slice]:
    """Return the stretches in which these numbers stay the same."""
    edges = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(codes)]
    return [slice(start, end) for start, end in pairwise(edges) if start < end]


def digest_of(conditions: Sequence[Condition], codes: NDArray[np.integer], files: NDArray[np.integer]) -> int:
    """Return the number that each row of a stream stores, given the rows' conditions and checksums."""
    shown = [(conditions[codes[run.start]].key, run.stop) for run in runs_of(codes)]
    return checksum(ascii(shown).encode() + files.astype("<i8").tobytes())


def of_whole_streams(
    plan: RowPlan,
    conditions: Sequence[Condition],
    adaptation: Adaptation,
    stored: RowCache,
    found: RowNumbers,
) -> NDArray[np.bool_]:
    """Return which slots belong to a stream whose rows are all stored, and came from just that stream."""
    holds = found >= 0
    files, digests = np.zeros((2, len(found)), np.int64)
    files[holds], digests[holds] = (stored.column(name, found[holds], 0) for name in ("checksum", "stream"))
    for run in runs_of(plan.condition) if adaptation.reset == "condition" else [slice(None)]:
        holds[run] = (digests[run] == digest_of(conditions, plan.condition[run], files[run])).all()
    return holds
