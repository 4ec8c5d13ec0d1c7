"""Saving of new rows during a run, on a thread of its own."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchbench._benchmarks.base import CONDITION_FIELDS, Benchmark
from benchbench._data.decode.batches import FILE_FACTS
from benchbench._results.rows import EXTRA_COLUMNS, ROW_SCHEMA, RowStore, null_column

_MIN_SECONDS_APART = 1.0
_MAX_SECONDS_APART = 30.0
_MAX_UNSAVED_ROWS = 250_000

ROW_KEY = np.dtype(
    [
        *((name, "i4") for name in ("slot", "image", "condition", "label")),
        *FILE_FACTS.descr,
        ("is_audited", "?"),
    ]
)
"""What a row holds before the model has answered. Its image and condition are positions in lists."""

RowKeys = NDArray[np.void]
Columns = Mapping[str, NDArray[Any]]


class RowWriter:
    """A writer that saves new rows often enough that a kill loses little."""

    def __init__(self, benchmark: Benchmark, ids: Sequence[str], store: RowStore, thread: Executor) -> None:
        self._benchmark, self._ids, self._store, self._thread = benchmark, ids, store, thread
        self._unsaved: list[tuple[RowKeys, Columns]] = []
        self._unsaved_rows = 0
        self._saving: Future[None] | None = None
        self._started = self._saved_at = time.monotonic()

    def record(self, keys: RowKeys, columns: Columns) -> None:
        """Add rows, with the columns that the model's answers gave."""
        if len(keys):
            self._unsaved.append((keys, columns))
            self._unsaved_rows += len(keys)

    def save_if_due(self) -> None:
        """Start to save: often at first, to cover a short run, and seldom later, to make few files."""
        now = time.monotonic()
        pause = min(_MAX_SECONDS_APART, max(_MIN_SECONDS_APART, (now - self._started) / 10))
        if now - self._saved_at >= pause or self._unsaved_rows >= _MAX_UNSAVED_ROWS:
            self._start_saving()

    def save(self) -> None:
        """Write all unsaved rows to the run folder's cache, and wait for that."""
        self._start_saving()
        self._wait()

    def _wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _start_saving(self) -> None:
        self._wait()
        parts, self._unsaved, self._unsaved_rows = self._unsaved, [], 0
        if parts:
            self._saving = self._thread.submit(lambda: self._store.add(self._table(parts)))
        self._saved_at = time.monotonic()

    def _table(self, parts: list[tuple[RowKeys, Columns]]) -> pa.Table:
        keys = np.concatenate([keys for keys, _ in parts])
        used, image = np.unique(keys["image"], return_inverse=True)
        columns = {
            "benchmark": _looked_up("benchmark", [self._benchmark.name], np.zeros(len(keys), np.int32)),
            "image": _looked_up("image", [self._ids[code] for code in used.tolist()], image),
            **{name: np.ascontiguousarray(keys[name]) for name in ("label", *(FILE_FACTS.names or ()))},
        }
        for name in CONDITION_FIELDS:
            values = [getattr(condition, name) for condition in self._benchmark.conditions]
            if any(value is not None for value in values):
                columns[name] = _looked_up(name, values, keys["condition"])
        for name in {name for _, found in parts for name in found}:
            columns[name] = _joined(name, parts)
        return pa.table(
            [columns.get(field.name, null_column(len(keys), field.type)) for field in ROW_SCHEMA],
            ROW_SCHEMA.names,
        ).cast(ROW_SCHEMA)


def _looked_up(name: str, values: list[Any], codes: NDArray[np.integer]) -> pa.Array:
    return pa.array(values, ROW_SCHEMA.field(name).type).take(np.ascontiguousarray(codes))


def _joined(name: str, parts: list[tuple[RowKeys, Columns]]) -> pa.Array:
    """Return one column of the answers. It is null in the parts that lack it."""
    example = next(columns[name] for _, columns in parts if name in columns)
    values = np.concatenate(
        [columns.get(name, np.zeros(len(keys), example.dtype)) for keys, columns in parts]
    )
    is_null = np.repeat([name not in columns for _, columns in parts], [len(keys) for keys, _ in parts])
    if name in EXTRA_COLUMNS:
        is_null |= values < 0
    elif name in ("check", "margin", "margin_error"):
        is_null |= values == 0 if name == "check" else np.isnan(values)
    return pa.array(
        values.tolist() if values.dtype == object else values, ROW_SCHEMA.field(name).type, is_null
    )
