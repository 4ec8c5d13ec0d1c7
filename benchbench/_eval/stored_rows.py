"""A benchmark's stored rows: finding those of earlier runs, and saving new ones on a thread.

A row is reused only for an image with the same id, label and pixels.
"""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from benchbench._benchmarks.base import CONDITION_FIELDS, Benchmark
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode.batches import FILE_FACTS
from benchbench._data.decode.pixels import UnfitImage, needs_its_tags, read_facts
from benchbench._data.index import ImageIndex
from benchbench._eval.audit import distrusts_unchecked
from benchbench._metrics.base import condition_codes, text_codes
from benchbench._results.image_facts import CHANGES_PIXELS, ImageFacts, Trait
from benchbench._results.rows import (
    ALREADY_WRONG,
    EXTRA_COLUMNS,
    ROW_SCHEMA,
    Check,
    RowsHeader,
    RowStore,
    null_column,
)

# Rows that are looked up at once. Each takes some 100 bytes meanwhile.
_BLOCK = 250_000
_UNKNOWN = -1

RowNumbers = NDArray[np.int32]


class RowUses(NamedTuple):
    """The stored rows that belong to one rank's images."""

    reused: RowNumbers
    replaced: RowNumbers
    facts: NDArray[np.int32]
    """Of `reused`, where this rank had to read them from the files."""


class RowCache:
    """An index of the rows that earlier runs left in a store, under the protocol of its header."""

    def __init__(self, benchmark: Benchmark, header: RowsHeader, store: RowStore, table: pa.Table) -> None:
        self.header, self.store, self._table, self.count = header, store, table, len(table)
        image, names = text_codes(table["image"])
        self._images = {name: code for code, name in enumerate(names)}
        codes = condition_codes(benchmark, table).astype(np.int64)
        # Rows of cells and radii that this run lacks are no copies of each other.
        codes[codes < 0] = -1 - np.flatnonzero(codes < 0)
        keys = self._key(codes, image)
        self._labels, self._file_versions = table["label"].to_numpy(), table["stamp"].to_numpy()
        checksums = table["checksum"].to_numpy()
        self._order = np.lexsort((_doubt(table), self._labels, checksums, keys)).astype(np.int32)
        self._sorted_keys = keys[self._order]
        # A kill between writing one file and removing another leaves the same row in both, and a rerun row
        # stands beside its first version.
        is_new = np.ones(len(table), dtype=bool)
        is_new[1:] = np.diff(self._sorted_keys) != 0
        for column in (checksums, self._labels):
            is_new[1:] |= np.diff(column[self._order]) != 0
        self._order, self._sorted_keys = self._order[is_new], self._sorted_keys[is_new]
        self._exif, self._bit_depth = benchmark.source.exif_rule, benchmark.source.bit_depth
        traits = table["traits"].fill_null(_UNKNOWN).to_numpy()
        self._is_examined = traits != _UNKNOWN
        """False for the rows of a release that stored no facts, and that clipped 16-bit images."""
        self._found_facts = np.full((len(table) * (not self._is_examined.all()), 3), _UNKNOWN, np.int32)
        traits = np.where(self._is_examined, traits, 0)
        self._file_checksums = checksums ^ (traits & CHANGES_PIXELS)
        is_turned, is_to_turn = traits & int(Trait.EXIF_APPLIED) > 0, traits & int(Trait.EXIF_ROTATION) > 0
        self._is_current = self._is_examined & (is_turned == (is_to_turn & (self._exif == "apply")))
        """The rows that hold as long as their file is untouched."""
        self._is_deep = traits & int(Trait.RESCALED) > 0
        """The rows whose file's header must be read, since an earlier release followed fewer of its tags."""
        self._follows_tags = traits & int(Trait.FOLLOWS_TAGS) > 0

    def _key(self, condition: NDArray[np.integer], image: NDArray[np.integer]) -> NDArray[np.int64]:
        # An id that has no row has the code -1, and so a key of its own.
        return np.asarray(condition.astype(np.int64) * (len(self._images) + 1) + image + 1)

    def _blocks(
        self, index: ImageIndex, entries: NDArray[np.integer], conditions: NDArray[np.integer]
    ) -> Iterator[tuple[slice, NDArray[np.int64]]]:
        if self._images:
            known = np.array([self._images.get(name, -1) for name in index.ids], dtype=np.int32)
            for start in range(0, len(entries), _BLOCK):
                block = slice(start, start + _BLOCK)
                yield block, self._key(conditions[block], known[index.image[entries[block]]])

    def has_rows(
        self, index: ImageIndex, entries: NDArray[np.integer], conditions: NDArray[np.integer]
    ) -> NDArray[np.bool_]:
        """Return which entries have a row under their condition, without asking whether it still holds."""
        found = np.zeros(len(entries), bool)
        for block, keys in self._blocks(index, entries, conditions):
            found[block] = self._sorted_keys.take(self._sorted_keys.searchsorted(keys), mode="clip") == keys
        return found

    def find(
        self, index: ImageIndex, entries: NDArray[np.integer], conditions: NDArray[np.integer]
    ) -> RowNumbers:
        """Return the stored row that holds for each entry under each condition, or -1."""
        found = np.full(len(entries), _UNKNOWN, np.int32)
        for block, keys in self._blocks(index, entries, conditions):
            self._find(index, entries[block], keys, found[block])
        return found

    def _find(
        self, index: ImageIndex, entries: NDArray[np.integer], keys: NDArray[np.int64], found: RowNumbers
    ) -> None:
        starts = self._sorted_keys.searchsorted(keys)
        counts = self._sorted_keys.searchsorted(keys + 1) - starts
        # An image may have rows for several versions of its file.
        place = np.arange(len(keys)).repeat(counts)
        rows = self._order[np.arange(len(place)) + (starts - counts.cumsum() + counts)[place]]
        has_label = self._labels[rows] == index.labels[index.image[entries[place]]]
        place, rows = place[has_label], rows[has_label]

        files, file = np.unique(entries[place], return_inverse=True)
        versions = [index.file_version(entry) for entry in files.tolist()]
        has_version = np.array([version is not None for version in versions], bool)
        is_same = (
            np.array([version or 0 for version in versions], np.int64)[file] == self._file_versions[rows]
        )
        is_untouched = has_version[file] & is_same & self._is_current[rows] & ~self._is_deep[rows]
        found[place[is_untouched]] = rows[is_untouched]

        is_open = found[place] == _UNKNOWN
        by_file = np.argsort(entries[place[is_open]], kind="stable")
        place, rows = place[is_open][by_file], rows[is_open][by_file]
        files, firsts = np.unique(entries[place], return_index=True)
        parts = zip(np.split(place, firsts)[1:], np.split(rows, firsts)[1:], strict=True)
        for item, (places, candidates) in zip(index.items(files), parts, strict=True):
            with suppress(OSError, UnreadableImage, UnfitImage):  # The run then reports it.
                holds = self._hold_for(candidates, item.read()[0])
                found[places[holds]] = candidates[holds]

    def _hold_for(self, rows: RowNumbers, content: bytes) -> NDArray[np.bool_]:
        is_same = self._file_checksums[rows] == checksum(content)
        holds = is_same & self._is_current[rows]
        if (holds & self._is_deep[rows]).any():
            holds &= self._follows_tags[rows] == needs_its_tags(content, self._bit_depth)
        if (is_unexamined := is_same & ~self._is_examined[rows]).any():
            facts = read_facts(content, self._exif, self._bit_depth)
            if not facts.traits & CHANGES_PIXELS:
                self._found_facts[rows[is_unexamined]] = facts
                holds |= is_unexamined
        return np.asarray(holds)

    def column(self, name: str, rows: RowNumbers, null: float) -> NDArray[Any]:
        """Return some rows' values in a column, with `null` where there is none."""
        column = self._table[name]
        if column.null_count == len(column):
            return np.broadcast_to(np.array(null, column.type.to_pandas_dtype()), len(rows))
        return np.asarray(column.fill_null(null).to_numpy()[rows])

    def is_distrusted(self, rows: RowNumbers) -> NDArray[np.bool_]:
        """Return which of these rows the audit will replace, since speed-ups may have spoilt them."""
        counts = np.bincount(self._table["check"].drop_null().to_numpy(), minlength=len(Check) + 1).tolist()
        distrusts = distrusts_unchecked(counts[Check.AUDITED], counts[Check.UNCHECKED], counts[Check.FAILED])
        return np.asarray(distrusts & (self.column("check", rows, 0) == Check.UNCHECKED))

    def were_attacked(self, rows: RowNumbers) -> NDArray[np.bool_]:
        """Return which of an attack's rows hold other logits than the clean image's."""
        found = self._table.select(["broken_by", "lipschitz"]).take(rows).to_pydict()
        return np.array(
            [by != ALREADY_WRONG and slope is None for by, slope in zip(*found.values(), strict=True)]
        )

    def uses(self, reused: RowNumbers, replaced: RowNumbers) -> RowUses:
        """Return what this rank does with stored rows, to send to the first."""
        return RowUses(reused, replaced, self._found_facts[reused if len(self._found_facts) else []])

    def split(self, of_ranks: Sequence[RowUses]) -> tuple[pa.Table, pa.Table]:
        """Return the reused rows, and those of other files, which serve again if the files come back."""
        table, is_reused, is_other = self._table, *np.zeros((2, len(self._table)), bool)
        is_other[self._order] = True
        for uses in of_ranks:
            is_reused[uses.reused] = True
            is_other[uses.reused] = is_other[uses.replaced] = False
            if len(uses.facts):
                self._found_facts[uses.reused] = uses.facts
        for name, found in zip(ImageFacts._fields, self._found_facts.T, strict=True):
            if len(found):
                column = pc.coalesce(pa.array(found, table[name].type, mask=found == _UNKNOWN), table[name])
                table = table.set_column(table.column_names.index(name), name, column)
        return _only(table, is_reused), _only(self._table, is_other)


def _only(table: pa.Table, is_kept: NDArray[np.bool_]) -> pa.Table:
    # Arrow would copy every column, even to keep all or nothing.
    return table if is_kept.all() else table.filter(is_kept) if is_kept.any() else table.schema.empty_table()


def _doubt(rows: pa.Table) -> NDArray[np.int8]:
    """Rank the versions of a row. The one that owes least to speed-ups has the lowest number."""
    is_unchecked = pc.equal(rows["check"], int(Check.UNCHECKED)).fill_null(False).to_numpy()
    return np.asarray(2 * rows["margin"].is_valid().to_numpy().astype(np.int8) + is_unchecked)


def with_needed_columns(rows: pa.Table, benchmark: Benchmark, running: Collection[str]) -> pa.Table:
    """Drop the clean rows that an earlier release stored without a column that a running benchmark needs."""
    for other in (DATA_SETS[name] for name in benchmark.scorer.dependants if name in running):
        for column in other.scorer.clean_columns:
            is_needed = pc.is_in(rows["label"], pa.array(other.class_map.mask, pa.int32()))
            rows = rows.filter(pc.invert(pc.and_(is_needed, rows[column].is_null())))
    return rows


def final_order(benchmark: Benchmark, rows: pa.Table) -> NDArray[np.intp] | None:
    """Return the last version of each row, by condition and image id, or None if the rows are just that."""
    image, names = text_codes(rows["image"])
    alphabetical = pd.factorize(pd.Index(names), sort=True)[0]
    key = condition_codes(benchmark, rows).astype(np.int64) * len(names) + alphabetical[image]
    if (key[1:] > key[:-1]).all():
        return None
    order = np.argsort(key, kind="stable")
    return np.asarray(order[np.append(np.diff(key[order]) != 0, True)])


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
