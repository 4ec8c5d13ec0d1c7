"""A `datasets.Dataset` as a table of images.

The stored bytes are read, as with `Image(decode=False)`, because the library's decoder rotates by EXIF.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from benchbench._benchmarks.base import Benchmark
from benchbench._data.containers.arrow import cell_reader
from benchbench._data.containers.base import Read
from benchbench._data.containers.table import Table

_ROWS_AT_ONCE = 256


class HuggingFaceDataset(Table):
    """A container of the rows that any select, filter or shuffle has left in a `datasets.Dataset`."""

    def __init__(self, dataset: Any, name: str, benchmark: Benchmark) -> None:
        super().__init__(Path(name), stamp=0)
        self._dataset = dataset.with_format("arrow")
        self._list_rows(benchmark, dataset.features.arrow_schema, len(dataset), self._values)

    def _values(self, column: str) -> list[Any]:
        is_field = column not in self._dataset.column_names
        batches = self._dataset.select_columns(column.rpartition(".")[0] if is_field else column)
        return [
            value
            for batch in batches.iter(_ROWS_AT_ONCE)
            for value in (batch.flatten() if is_field else batch)[column].to_pylist()
        ]

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        """Yield a reader of each row's image, or of the file that a row without bytes names."""
        images, keys = self._dataset.select_columns(self._image), iter(keys)
        while some := list(islice(keys, _ROWS_AT_ONCE)):
            for cell in images[some][self._image].to_pylist():
                if isinstance(cell, dict) and cell.get("path") and not cell["bytes"]:
                    cell["path"] = str(Path(cell["path"]).absolute())
                yield self._in_mode(cell_reader(cell, 0))

    def stamp(self, key: int) -> None:
        """Return no stamp, so that a stored row is reused only after the bytes are compared."""
