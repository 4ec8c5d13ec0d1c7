"""The checks that the gate's data is the baseline's, which `check` would make on the rows of both."""

from itertools import compress

import numpy as np

from benchbench._check.gate.order import Order
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted
from benchbench._data.index import ImageIndex
from benchbench._metrics.base import Outcomes
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.intervals import Codes


def check_same_images(
    order: Order, entries: Codes, every_row: Outcomes, stored: BenchmarkResult, image_index: ImageIndex
) -> None:
    """Raise if images were removed, added or relabelled. `entries` are those behind the order's rows."""
    rows = order.outcomes
    _check_present(rows, entries, image_index.where)
    _check_nothing_added(every_row, stored, image_index)
    is_same_order = image_index.benchmark.classes == rows.benchmark.classes
    if is_same_order and (differs := image_index.labels[image_index.image[entries]] != rows.label).any():
        raise other_data(image_index, rows, "label", int(entries[differs.argmax()]))


def other_data(image_index: ImageIndex, rows: Outcomes, what: str, entry: int) -> BenchbenchError:
    """Return the error for a file whose bytes or label are not the baseline's."""
    return BenchbenchError(
        f"{image_index.where} differs from the baseline's {rows.benchmark.name} in the {what} of "
        f"{image_index.locate(entry)}. Give the copy of the data that the baseline ran on, or make the "
        "baseline again."
    )


def _check_present(rows: Outcomes, entries: Codes, where: str) -> None:
    if len(lacking := np.flatnonzero(entries < 0)):
        raise BenchbenchError(
            f"{where} lacks {counted(len(lacking), 'image')} of the baseline's {rows.benchmark.name}, such "
            f"as {rows.rows['image'][int(lacking[0])]}. Give the data that the baseline ran on, and its "
            "--split, which is all if it was scored whole."
        )
    if len(np.unique(rows.condition)) < rows.required.sum():
        raise BenchbenchError(
            f"{where} and the baseline's {rows.benchmark.name} share too few rows to reach every condition. "
            "Make both with the same --seed."
        )


def _check_nothing_added(rows: Outcomes, stored: BenchmarkResult, image_index: ImageIndex) -> None:
    own = image_index.benchmark
    is_scored = np.isin(own.classes, stored.class_subset or own.classes)[image_index.labels]
    listed = set(map(own.source_of, compress(image_index.ids, is_scored)))
    new = listed - {*rows.source_names, *(own.source_of(item.image) for item in stored.skipped)}
    pool = (stored.perturbation and stored.perturbation.drawn_from) or rows.pool
    # A sample does not name the images that it left out, so only their number tells.
    if (added := len(new) - max(pool - len(rows.source_names), 0)) > 0:
        example = f", such as {min(new)}" if added == len(new) else ""
        raise BenchbenchError(
            f"{image_index.where} has {counted(added, 'image')} that the baseline's {rows.benchmark.name} "
            f"lacks{example}. Make the baseline again, or give the data that it ran on."
        )
