"""A folder tree as a container."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO

from benchbench._data.containers.base import (
    Container,
    FolderEntries,
    Read,
    Span,
    check_regular,
    is_table_file,
    path_version,
    read_entries,
    read_span,
    status_version,
)


class Folder(Container):
    """Files that lie below one folder."""

    def __init__(self, path: Path, files: Iterable[tuple[str, str]]) -> None:
        """Hold these files, each given as its folder below `path` and its name."""
        super().__init__(path)
        self._top = f"{path}{os.sep}"
        for folder, name in files:
            self._add(folder, name)

    @classmethod
    def of_tree(cls, top: Path, *, skip_training: bool = False) -> "Folder":
        """Return every file below `top`."""
        tree = cls(top, ())
        for folder, entries in _walk(top, skip_training=skip_training):
            tree._add(folder, *filterfalse(entries.special.__contains__, entries.files))
            if entries.special:
                tree.special += [(folder, name) for name in sorted(entries.special)]
        return tree

    def locate(self, key: int) -> str:
        folder = self.folders[key]
        return f"{self._top}{folder}/{self.names[key]}" if folder else self._top + self.names[key]

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        return (partial(read_file, self.locate(key)) for key in keys)

    def span(self, key: int) -> Span:
        return Span(self.locate(key))

    def is_broken_link(self, key: int) -> bool:
        return not Path(self.locate(key)).exists()

    def open(self, key: int) -> AbstractContextManager[IO[bytes]]:
        check_regular(Path(self.locate(key)))
        return Path(self.locate(key)).open("rb")

    def file_version(self, key: int) -> int | None:
        try:
            return path_version(self.locate(key))
        except OSError:
            return None


def read_file(path: str) -> tuple[bytes, int]:
    """Return a file's bytes and version."""
    content, status = read_span(path)
    return content, status_version(status)


def _holds_tables(folder: Path) -> bool:
    """Judge by the folder's first entries, since it may have a million."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(is_table_file(entry.name) for entry in islice(entries, 10))
    return False


def _walk(top: Path, *, skip_training: bool) -> Iterator[tuple[str, FolderEntries]]:
    """Yield each folder with its entries. Links are followed, except those that form a loop."""
    # Paths are joined as text: a Path costs more than listing a small folder does.
    start = os.path.join(top, "")  # noqa: PTH118
    pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while pending:
        folder, ancestors = pending.pop()
        entries = read_entries(start + folder if folder else top)
        # Only a folder that holds folders can be its own ancestor.
        if entries.folders:
            status = (top / folder).stat()
            identity = (status.st_dev, status.st_ino)
            # Some network drives give every folder inode 0.
            if status.st_ino and identity in ancestors:
                continue
            above, ancestors = folder and f"{folder}/", (*ancestors, identity)
            for name in reversed(entries.folders):
                # Listing ImageNet's training split takes minutes, unless it is held in tables.
                is_skipped = skip_training and name.lower() in ("train", "ilsvrc2012_img_train")
                if not is_skipped or _holds_tables(top / folder / name):
                    pending.append((above + name, ancestors))
        yield folder, entries
