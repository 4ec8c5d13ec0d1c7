"""Deciding which stored rows still describe the files on disk."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from benchbench._benchmarks.outcomes import condition_codes, text_codes
from benchbench._benchmarks.table import Benchmark, Condition
from benchbench._data.source import FolderSource


@dataclass(frozen=True)
class Reuse:
    rows: pa.Table
    set_aside: pa.Table
    """Rows of files that are gone or changed. They serve again if the files come back."""
    remaining: dict[Condition, NDArray[np.intp]]
    """Positions in each source that need a row."""


def match_rows(benchmark: Benchmark, stored: pa.Table, sources: dict[Condition, FolderSource]) -> Reuse:
    if not len(stored):
        return Reuse(
            stored, stored, {condition: np.arange(len(source)) for condition, source in sources.items()}
        )
    image, names = text_codes(stored["image"])
    condition_of_row = condition_codes(benchmark, stored)
    checksums, stamps = stored["checksum"].to_numpy(), stored["stamp"].to_numpy()
    stored_ids = pd.Index(names)

    reused = np.zeros(len(stored), dtype=bool)
    spare = np.zeros(len(stored), dtype=bool)
    remaining = {}
    for code, condition in enumerate(benchmark.conditions):
        rows = np.flatnonzero(condition_of_row == code)
        # A kill between writing one file and removing another leaves the same row in both.
        rows = rows[
            ~pd.DataFrame({"image": image[rows], "checksum": checksums[rows]}).duplicated().to_numpy()
        ]
        spare[rows] = True
        if (source := sources.get(condition)) is None:
            continue
        positions = pd.Index(source.images.ids).get_indexer(stored_ids)[image[rows]]
        done = np.zeros(len(source), dtype=bool)
        for row, position, checksum, stamp in zip(
            rows.tolist(), positions.tolist(), checksums[rows].tolist(), stamps[rows].tolist(), strict=True
        ):
            if position >= 0 and not done[position] and source.is_unchanged(position, checksum, stamp):
                done[position] = reused[row] = True
        remaining[condition] = np.flatnonzero(~done)
    return Reuse(stored if reused.all() else stored.filter(reused), stored.filter(spare & ~reused), remaining)


def in_listing_order(benchmark: Benchmark, rows: pa.Table) -> pa.Table:
    """By condition, then image id, however the run was broken up."""
    rows = rows.unify_dictionaries()
    image, names = text_codes(rows["image"])
    alphabetical = pd.factorize(pd.Index(names), sort=True)[0]
    key = condition_codes(benchmark, rows).astype(np.int64) * len(names) + alphabetical[image]
    return rows if (np.diff(key) > 0).all() else rows.take(np.argsort(key, kind="stable"))
