"""Readers for Hugging Face's Arrow tables: a file, a folder from `save_to_disk`, or a Dataset in memory.

Images are read as the stored bytes, because the library's decoder would rotate them by their EXIF data.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchbench._benchmarks.base import Benchmark
from benchbench._data.containers.base import (
    STATE_FILE,
    Read,
    UnreadableImage,
    already_read,
    check_untouched,
    checksum,
    damaged_error,
    is_image,
    is_saved_dataset,
    joined,
    path_version,
)
from benchbench._data.containers.folder import read_file
from benchbench._data.containers.table import ImageTable

FILE_MAGIC, STREAM_MAGIC = b"ARROW1", b"\xff\xff\xff\xff"

_ROWS_BETWEEN_CHECKS = 64
_ROWS_AT_ONCE = 256


def is_arrow(name: str) -> bool:
    """Return whether a name is that of an Arrow file."""
    return name.lower().endswith(".arrow")


def is_map_cache(file: str) -> bool:
    """Return whether a file holds a result of `Dataset.map`, which the library leaves beside the set."""
    return is_arrow(file) and file.rpartition("/")[2].startswith("cache-")


def with_saved_datasets(top: Path, files: Iterable[str]) -> list[str]:
    """Return the files below `top`, with each saved Dataset's Arrow files replaced by its state file."""
    tables = []
    for file in files:
        folder = file.rpartition("/")[0]
        if is_arrow(file) and is_saved_dataset(top / folder):
            tables.append(joined(folder, STATE_FILE))
        elif not is_map_cache(file):
            tables.append(file)
    return list(dict.fromkeys(tables))


class Arrow(ImageTable):
    """A memory-mapped Arrow file, or a saved Dataset given by its state file."""

    def __init__(self, path: Path, benchmark: Benchmark) -> None:
        is_saved = path.name == STATE_FILE
        super().__init__(path.parent if is_saved else path)
        try:
            table, files = self._load_dataset() if is_saved else (_map_file(path), [path])
            table.validate(full=True)
            self._versions = {file: path_version(file) for file in files}
            self._version = checksum(ascii(list(self._versions.values())).encode())
            self._list_rows(benchmark, table.schema, len(table), partial(_values, table))
        except (pa.ArrowException, OSError, LookupError, TypeError, ValueError) as error:
            raise damaged_error(self.path, error) from None
        self._cells = table.column(self._image)

    def _load_dataset(self) -> tuple[pa.Table, list[Path]]:
        import datasets

        dataset = datasets.Dataset.load_from_disk(str(self.path.absolute()), keep_in_memory=False)
        self.split = None if dataset.split is None else str(dataset.split)
        return dataset.data.table, [Path(file["filename"]) for file in dataset.cache_files]

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        """Yield a reader of each row's image, or of the file that a row without bytes names."""
        for count, key in enumerate(keys):
            if count % _ROWS_BETWEEN_CHECKS == 0:
                for file, version in self._versions.items():
                    with suppress(FileNotFoundError):  # A deleted file stays mapped.
                        check_untouched(file, path_version(file), version)
            yield self._in_mode(_cell_reader(self._cells[key].as_py(), self._member_version(key)))

    def file_version(self, key: int) -> int | None:
        """Return the row's version, or that of the file that it names."""
        cell = self._cells[key]
        if self._mode or not (pa.types.is_struct(cell.type) and cell.is_valid) or cell["bytes"].is_valid:
            return super().file_version(key)
        try:
            return path_version(Path(cell.as_py().get("path") or ""))
        except OSError:
            return None


def _cell_reader(cell: Any, version: int) -> Read:
    """Return a reader of the image in a cell, or of the file that a cell without bytes names."""
    content, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if not content and path and is_image(path) and Path(path).is_absolute():
        return partial(read_file, path)
    return already_read(content or UnreadableImage("the row holds no bytes"), version)


def _map_file(path: Path) -> pa.Table:
    source = pa.memory_map(str(path))
    is_file_format = source.read_at(len(FILE_MAGIC), 0) == FILE_MAGIC
    return (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(source).read_all()


def _values(table: pa.Table, column: str) -> list[Any]:
    return list((table if column in table.column_names else table.flatten()).column(column).to_pylist())


class HuggingFaceDataset(ImageTable):
    """The rows that any select, filter or shuffle has left in a `datasets.Dataset`."""

    def __init__(self, dataset: Any, name: str, benchmark: Benchmark) -> None:
        super().__init__(Path(name), version=0)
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
                yield self._in_mode(_cell_reader(cell, 0))

    def file_version(self, key: int) -> None:
        """Return no version, so that a stored row is reused only after the bytes are compared."""
