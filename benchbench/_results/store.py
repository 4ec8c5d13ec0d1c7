"""The saving of a benchmark's rows as it runs, so that an interrupted run can resume.

predictions/ holds exactly the rows behind result.json. The cache holds the others: those of an unfinished
benchmark, and those set aside because the data or the geometry changed.
"""

import uuid
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from benchbench._results.files import CACHE_FOLDER, explaining_write_errors, predictions_path
from benchbench._results.rows import (
    RowFile,
    RowsHeader,
    join_rows,
    read_rows,
    read_rows_if_sound,
    write_rows,
)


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
