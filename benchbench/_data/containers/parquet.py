"""A reader for Parquet files of encoded images, as the Hugging Face Hub stores them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchbench._benchmarks.base import Benchmark
from benchbench._data.containers.base import (
    Read,
    UnreadableImage,
    already_read,
    check_untouched,
    damaged_error,
    path_version,
)
from benchbench._data.containers.table import ImageTable

PACK_KEY = b"benchbench.pack"

_ROWS_AT_ONCE = 64


class Parquet(ImageTable):
    """A Parquet file with one image in each row."""

    def __init__(self, path: Path, benchmark: Benchmark) -> None:
        super().__init__(path)
        with self._opened() as file:
            self.pack_header = (file.schema_arrow.metadata or {}).get(PACK_KEY)
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            self._group_starts = np.cumsum([0, *sizes])
            self._list_rows(benchmark, file.schema_arrow, file.metadata.num_rows, partial(_values, file))

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self.path.open("rb") as stream:
            try:
                # Without a buffer size a whole row group is read at once, and one may hold the whole set.
                yield pq.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
            except (pa.ArrowException, OSError, ValueError) as error:
                raise damaged_error(self.path, error) from None

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        """Yield a reader of each row's image. Only a few rows are in memory at a time."""
        with self._opened() as file:
            batches: Iterator[pa.RecordBatch] = iter(())
            start = end = group_end = 0
            for key in keys:
                if not start <= key < group_end:
                    group = int(np.searchsorted(self._group_starts, key, side="right")) - 1
                    batches = file.iter_batches(_ROWS_AT_ONCE, [group], [self._image], use_threads=False)
                    start = end = int(self._group_starts[group])
                    group_end = int(self._group_starts[group + 1])
                while key >= end:
                    if (batch := next(batches, None)) is None:
                        raise ValueError("it has fewer rows than it declares")
                    cells, start, end = batch.column(0), end, end + len(batch)
                    check_untouched(self.path, path_version(self.path), self._version)
                cell = cells[key - start].as_py()
                content = cell["bytes"] if isinstance(cell, dict) else cell
                read = already_read(
                    content or UnreadableImage("the row holds no bytes"), self._member_version(key)
                )
                yield self._in_mode(read)


def _values(file: pq.ParquetFile, column: str) -> list[Any]:
    table = file.read([column], use_threads=False).flatten()
    if len(table) != file.metadata.num_rows:
        raise ValueError("it has another number of rows than it declares")
    return list(table.column(0).to_pylist())
