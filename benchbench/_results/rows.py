"""Rows, their Parquet files, and their saving as a benchmark runs.

A row is the prediction for one image in one condition. predictions/ holds exactly the rows behind
result.json. The cache holds the others: those of an unfinished benchmark, and those set aside because the
data or the geometry changed.
"""

import json
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from functools import cache
from pathlib import Path
from typing import Final, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._results.files import (
    CACHE_FOLDER,
    NewerFormatError,
    atomic_file,
    check_format,
    explaining_write_errors,
    predictions_path,
)
from benchbench._results.image_facts import ImageFacts
from benchbench._results.schema import BenchmarkSetup, Grouping, Record

ROWS_FORMAT: Final = 1
_HEADER_KEY = b"benchbench"
_ROW_GROUP = 250_000

_ON_DISK = pa.schema(
    [
        ("benchmark", pa.string()),
        ("image", pa.string()),
        ("corruption", pa.string()),
        ("severity", pa.int8()),
        ("u", pa.int16()),
        ("v", pa.int16()),
        ("radius", pa.float64()),
        ("eps", pa.float64()),
        ("parameter", pa.string()),
        ("value", pa.float64()),
        ("label", pa.int32()),
        ("prediction", pa.int32()),
        ("rank", pa.int32()),
        ("confidence", pa.float32()),
        ("loss", pa.float32()),
        ("prediction_r", pa.int32()),
        ("broken_by", pa.string()),
        ("flaw", pa.string()),
        ("lipschitz", pa.float32()),
        ("confidence_o", pa.float32()),
        ("prediction_open", pa.int32()),
        ("checksum", pa.int64()),
        ("stamp", pa.int64()),  # The file's version: a number that stays the same while the file does.
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("traits", pa.int8()),
        ("partner", pa.bool_()),  # True for a clean row that was scored only to pair with a corrupted one.
        ("check", pa.int8()),
        ("margin", pa.float32()),
        ("margin_error", pa.float32()),
        ("stream", pa.int64()),  # Under --adapt, a hash of all that the model met between two resets.
    ]
)
EXTRA_COLUMNS = ("prediction_r", "confidence_o", "prediction_open")
"""Columns that each serve one benchmark's metrics, and are null in all other rows."""
_BOOKKEEPING_COLUMNS = (*ImageFacts._fields, "partner", "check", "margin", "margin_error", "stream")
PUBLIC_COLUMNS = [name for name in _ON_DISK.names if name not in _BOOKKEEPING_COLUMNS]
# These are null in most files, and absent from one that was written before they were added.
_OPTIONAL_COLUMNS = (
    *("u", "v", "radius", "eps", "parameter", "value", "broken_by", "flaw", "lipschitz"),
    *EXTRA_COLUMNS,
    *_BOOKKEEPING_COLUMNS,
)
_TEXT_COLUMNS = [field.name for field in _ON_DISK if field.type == pa.string()]
# Millions of rows repeat the same ids, so text is dictionary-coded in memory.
ROW_SCHEMA = pa.schema(
    [
        field.with_type(pa.dictionary(pa.int32(), pa.string())) if field.name in _TEXT_COLUMNS else field
        for field in _ON_DISK
    ]
)

GROUP_COLUMN = "group"
"""Under --group-by, the last column. It is null for an image that ImageNet-X does not annotate."""
_GROUP_FIELD = pa.field(GROUP_COLUMN, pa.dictionary(pa.int32(), pa.string()))

ALREADY_WRONG = "clean"
"""What `broken_by` holds for an image that was wrong before any attack."""


class Flaw(StrEnum):
    """The values of the `flaw` column, which say why an attack on an image may have been too weak."""

    ZERO_GRADIENT = "zero gradient"
    NON_FINITE_GRADIENT = "non-finite gradient"
    RANDOM_OUTPUTS = "random outputs"
    SURVIVES_ANY_EPS = "survives any eps"


def metric_column(name: str) -> str:
    """Return the name of the column that holds the values of a plug-in's metric."""
    return f"metric.{name}"


class Check(IntEnum):
    """The values of the `check` column, which is null in a row that no speed-up had a part in."""

    UNCHECKED = 1
    AUDITED = 2
    RERUN = 3
    """An output that was a near tie, or not finite, so the row is the untouched model's."""
    FAILED = 4
    """The audit found other outputs, so the row is the untouched model's."""


class RowsHeader(Record):
    """The model and setup behind a file of rows, as stored in that file's metadata."""

    format: Literal[1]
    model: str
    """Digest of the model's identity."""
    setup: BenchmarkSetup
    batch_size: int | None = None
    """Set if the model's answers depend on the batch. The images were then shuffled."""
    by_gate: bool | None = None
    """True if `gate` wrote the rows, in which case another may replace them."""

    def same_protocol(self, other: "RowsHeader") -> bool:
        """Return whether rows written under one of the two headers may be reused under the other."""

        def key(header: RowsHeader) -> tuple[object, ...]:
            setup = header.setup
            perturbation = setup.perturbation and setup.perturbation.for_reuse()
            plugin = setup.plugin and setup.plugin.model_dump_json(
                include={"class_names", "class_groups", "pooling", "code", "file_digest"}
            )
            running = setup.decoder, setup.no_speedups, header.batch_size
            return header.model, setup.protocol, setup.geometry, setup.classes, running, perturbation, plugin

        return key(self) == key(other)


@dataclass(frozen=True)
class RowFile:
    """The header and the rows of one Parquet file."""

    header: RowsHeader
    table: pa.Table

    def with_columns(self, columns: Sequence[str]) -> "RowFile":
        """Return these columns, and after them those of plug-in metrics and groups, as `read_rows` does."""
        return RowFile(
            self.header, self.table.select([*columns, *self.table.column_names[len(ROW_SCHEMA) :]])
        )


def join_rows(tables: list[pa.Table]) -> pa.Table:
    """Return the tables as one, without the columns of plug-in metrics and groups, which are made afresh."""
    return pa.concat_tables(
        [table.select(ROW_SCHEMA.names) for table in tables] or [ROW_SCHEMA.empty_table()]
    )


def with_group_column(rows: pa.Table, ids: Sequence[str], groups: Sequence[str | None]) -> pa.Table:
    """Append each row's group, given that of each image."""
    image = rows["image"].unify_dictionaries().combine_chunks()
    group_of = dict(zip(ids, groups, strict=True))
    of_image = pa.array(map(group_of.get, image.dictionary.to_pylist()), pa.string()).dictionary_encode()
    return rows.append_column(_GROUP_FIELD, of_image.take(image.indices))


def without_pairing_rows(rows: pa.Table) -> pa.Table:
    """Drop the clean rows that lie outside a sample, and were scored only to pair with corrupted ones."""
    return rows if rows["partner"].null_count == len(rows) else rows.filter(rows["partner"].is_null())


def release_freed_rows() -> None:
    """Return Arrow's freed memory to the system. For a full set that is hundreds of megabytes."""
    pa.default_memory_pool().release_unused()


def data_checksum(rows: pa.Table) -> str:
    """Return a hash of the rows' image checksums and labels, in row order."""
    digest = xxhash.xxh3_128()
    for column in ("checksum", "label"):
        digest.update(rows[column].to_numpy().astype("<i8").tobytes())
    return digest.hexdigest()


def write_rows(path: Path, header: RowsHeader, table: pa.Table, draft_name: str = ".draft") -> None:
    """Write rows and their header to one file, whole or not at all."""
    metadata = {_HEADER_KEY: header.model_dump_json(exclude_none=True)}
    schema = pa.schema([*_ON_DISK, *list(table.schema)[len(_ON_DISK) :]], metadata)
    with (
        atomic_file(path, draft_name) as stream,
        pq.ParquetWriter(stream, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for start in range(0, len(table), _ROW_GROUP):
            writer.write_table(table.slice(start, _ROW_GROUP).cast(schema))


def is_row_file(path: Path) -> bool:
    """Return whether a path is a Parquet file that benchbench wrote."""
    try:
        with path.open("rb") as stream:
            return _HEADER_KEY in (pq.read_metadata(stream).metadata or {})
    except (OSError, pa.ArrowException):
        return False


def _empty_columns(metadata: pq.FileMetaData) -> set[str]:
    """Return the optional columns that are absent or all null. Reading them would waste memory."""

    def nulls_in(column: int) -> int:
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        return sum(getattr(group.column(column).statistics, "null_count", 0) or 0 for group in groups)

    names = metadata.schema.names
    return {
        name
        for name in _OPTIONAL_COLUMNS
        if name not in names or nulls_in(names.index(name)) == metadata.num_rows
    }


@cache
def _null_block(kind: pa.DataType) -> pa.Array:
    return pa.nulls(_ROW_GROUP, kind)


def null_column(count: int, kind: pa.DataType) -> pa.ChunkedArray:
    """Return a column of nulls made from views of one shared block, so that it takes no memory."""
    starts = range(0, count or 1, _ROW_GROUP)
    return pa.chunked_array([_null_block(kind)[: count - start] for start in starts], kind)


def read_rows(path: Path, columns: Sequence[str] | None = None) -> RowFile:
    """Read these columns of a file, or all of them, and after them those of plug-in metrics and groups."""
    schema = pa.schema([ROW_SCHEMA.field(name) for name in columns or ROW_SCHEMA.names])
    try:
        release_freed_rows()
        with path.open("rb") as stream:
            metadata = pq.read_metadata(stream)
            coded = [name for name in _TEXT_COLUMNS if name in metadata.schema.names]
            file = pq.ParquetFile(
                stream, metadata=metadata, read_dictionary=coded, page_checksum_verification=True
            )
            header = json.loads((file.metadata.metadata or {})[_HEADER_KEY])
            check_format(path, header["format"], ROWS_FORMAT)
            for name in header["setup"].get("plugin_metrics", ()):
                schema = schema.append(pa.field(metric_column(name), pa.float64()))
            if "grouping" in header["setup"]:
                schema = schema.append(_GROUP_FIELD)
            empty = _empty_columns(metadata).intersection(schema.names)
            table = file.read([name for name in schema.names if name not in empty], use_threads=False)
        release_freed_rows()
        for name in empty:
            table = table.append_column(name, null_column(len(table), ROW_SCHEMA.field(name).type))
        return RowFile(RowsHeader.model_validate(header), table.select(schema.names).cast(schema))
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise BenchbenchError(
            f"Cannot read the rows in {path} ({describe(error)}). Running that benchmark computes them again."
        ) from None


def read_rows_if_sound(path: Path) -> RowFile | None:
    """Return a file's rows, or None if it is absent or damaged. Damage is logged as a warning."""
    if not path.exists():
        return None
    try:
        return read_rows(path)
    except NewerFormatError:
        raise
    except BenchbenchError as error:
        warn(str(error))
        return None


class RowStore:
    """The store of one benchmark's rows under one protocol.

    Call `load` for the rows of earlier runs, `add` to save new ones and `commit` at the end. Every saved row
    is in some file at every step, so a killed process loses none.
    """

    def __init__(self, folder: Path, benchmark: str, header: RowsHeader) -> None:
        self._header = header
        self._predictions = predictions_path(folder, benchmark)
        self._cache = folder / CACHE_FOLDER / benchmark
        self._absorbed: list[Path] = []
        self._displaced: RowFile | None = None
        self._grouping_before: Grouping | None = None
        self.added_files: list[str] = []
        self.metrics_before: list[str] = []
        """The plug-in metrics of the result that this run replaces."""

    def cached_files(self) -> list[str]:
        """Return the names of this benchmark's files in the cache."""
        return sorted(path.name for path in self._cache.glob("*.parquet"))

    def load(self, cached: Iterable[str]) -> pa.Table:
        """Return the rows of this model and protocol from predictions/ and from the named cache files."""
        files = []
        if finished := read_rows_if_sound(self._predictions):
            self.metrics_before = list(finished.header.setup.plugin_metrics or ())
            self._grouping_before = finished.header.setup.grouping
            if finished.header.same_protocol(self._header):
                files.append(finished)
            else:
                self._displaced = finished
        for path in (self._cache / name for name in cached):
            file = read_rows_if_sound(path)
            if file and not file.header.same_protocol(self._header):
                continue
            self._absorbed.append(path)
            if file:
                files.append(file)
        return join_rows([file.table for file in files])

    def add(self, table: pa.Table) -> None:
        """Save new rows in the cache."""
        self._absorbed.append(self._write_to_cache(self._header, table))
        self.added_files.append(self._absorbed[-1].name)

    def adopt(self, names: Iterable[str]) -> None:
        """Take over the cache files that another rank added, as if this store had added them."""
        for name in names:
            self.added_files.append(name)
            self._absorbed.append(self._cache / name)

    def discard_added(self) -> None:
        """Delete the rows that this run has added."""
        for name in self.added_files:
            (self._cache / name).unlink(missing_ok=True)

    def read_added(self) -> pa.Table:
        """Read back the rows that this run added. Keeping them in memory would take twice their size."""
        return join_rows([read_rows(self._cache / name).table for name in self.added_files])

    def commit(self, header: RowsHeader, rows: pa.Table, set_aside: pa.Table) -> None:
        """Write the final rows to predictions/, cache `set_aside`, and delete the merged cache files."""
        if self._displaced:
            self._write_to_cache(self._displaced.header, self._displaced.table)
        if len(set_aside):
            self._write_to_cache(self._header, set_aside)
        write_rows(self._predictions, header, rows)
        if self._grouping_before and not header.setup.grouping:
            flag = option("group_by", ",".join(self._grouping_before.columns))
            warn(
                f"The result no longer has groups. Add {flag} to get them back; the rows are reused.",
                self._predictions.stem,
            )
        with explaining_write_errors(self._cache):
            for path in (*self._absorbed, *self._cache.glob(".draft*")):
                path.unlink(missing_ok=True)
            for folder in (self._cache, self._cache.parent):
                if folder.exists() and not any(folder.iterdir()):
                    folder.rmdir()

    def _write_to_cache(self, header: RowsHeader, table: pa.Table) -> Path:
        path = self._cache / f"{uuid.uuid4().hex}.parquet"
        # Several ranks write here at once.
        write_rows(path, header, table, f".draft-{path.stem}")
        return path
