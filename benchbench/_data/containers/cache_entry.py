"""One archive's entry in the cache: a folder with its path, its index and, if it is compressed, a copy.

The folder's name holds the format and a hash of what identifies the file, so a changed archive has another
entry. It is written under a draft's name and then renamed, so it is whole or absent.
"""

import json
import os
import re
import shutil
import sys
import zipfile
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Final

import numpy as np
import xxhash
from numpy.typing import NDArray

from benchbench._data.containers.base import check_untouched, path_stamp
from benchbench._data.containers.tar import PlainTar, TarIndex

FORMAT: Final = 1
"""Raise it when an entry's files change, or when the same archive would give another index."""

_NAME = re.compile(r"v[0-9]+-[0-9a-f]{32}(\.draft)?")
_SOURCE, _INDEX, _COPY = "source", "index.npz", "copy.tar"
_TAIL_BYTES = 4096


class CacheEntry:
    """The place in a cache for an archive as it is now."""

    def __init__(self, cache_folder: Path, archive: Path) -> None:
        self.archive, self._stamp = archive, path_stamp(archive)
        self._source = os.fsencode(archive.resolve())
        # A compressed file ends with its content's checksum, which shows a change that coarse clocks hide.
        with archive.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            digest = xxhash.xxh3_128_hexdigest(b"%s\0%d\0%s" % (self._source, self._stamp, file.read()))
        self.folder = cache_folder / f"v{FORMAT}-{digest}"

    def open(self, *, has_copy: bool) -> PlainTar | None:
        """Return the archive as a container, or None if the entry is absent or damaged."""
        _lock_entry(self.folder, exclusive=False)
        with (
            suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile),
            (self.folder / _INDEX).open("rb") as file,
            np.load(file) as stored,
        ):
            facts, copy = json.loads(stored["facts"].tobytes()), self.folder / _COPY
            if has_copy and facts["copy"] != _size_and_time(copy):
                return None
            texts = np.array(list(map(sys.intern, facts["texts"])), dtype=object)
            index = TarIndex(
                texts[stored["folders"]].tolist(),
                texts[stored["names"]].tolist(),
                array("q", stored["offsets"].tobytes()),
                array("q", stored["sizes"].tobytes()),
                [(folder, name) for folder, name in facts["special"]],
            )
            return PlainTar(self.archive, self._stamp, index, copy if has_copy else None)
        return None

    def write(self, make_index: Callable[[Path], TarIndex]) -> None:
        """Write the entry, under the cache's lock. `make_index` may write a copy to the path that it gets."""
        draft = self.folder.with_suffix(".draft")
        try:
            draft.mkdir()
            index = make_index(copy := draft / _COPY)
            check_untouched(self.archive, path_stamp(self.archive), self._stamp)
            (draft / _SOURCE).write_bytes(self._source)
            _save(draft / _INDEX, index, _size_and_time(copy) if copy.exists() else None)
            shutil.rmtree(self.folder, ignore_errors=True)
            draft.rename(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _size_and_time(copy: Path) -> list[int]:
    status = copy.stat()
    return [status.st_size, status.st_mtime_ns]


def _save(file: Path, index: TarIndex, copy: list[int] | None) -> None:
    codes = {text: code for code, text in enumerate({*index.folders, *index.names})}

    def coded(texts: list[str]) -> NDArray[np.int32]:
        return np.fromiter(map(codes.__getitem__, texts), np.int32, len(texts))

    facts = json.dumps({"copy": copy, "texts": list(codes), "special": index.special})
    np.savez(
        file,
        facts=np.frombuffer(facts.encode(), np.uint8),
        folders=coded(index.folders),
        names=coded(index.names),
        offsets=index.offsets,
        sizes=index.sizes,
    )


def entries_in(cache_folder: Path) -> list[Path]:
    """Return the folders of the entries and drafts. Nothing else in the cache's folder is ever removed."""
    with suppress(OSError):
        return [folder for folder in cache_folder.iterdir() if _NAME.fullmatch(folder.name)]
    return []


def remove_stale_entries(cache_folder: Path) -> None:
    """Remove drafts, and entries that no archive has any more and no run is using. Hold the cache's lock."""
    for folder in entries_in(cache_folder):
        if folder.suffix or (not _is_current(folder) and _lock_entry(folder, exclusive=True)):
            shutil.rmtree(folder, ignore_errors=True)


def _is_current(folder: Path) -> bool:
    try:
        archive = Path(os.fsdecode((folder / _SOURCE).read_bytes()))
        return archive.is_file() and CacheEntry(folder.parent, archive).folder == folder
    except (OSError, ValueError):
        return False


@cache
def _readers_file(cache_folder: Path) -> int:
    # It stays open, since closing any descriptor of a file drops all of the process's locks on it.
    return os.open(cache_folder / "readers.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _lock_entry(folder: Path, *, exclusive: bool) -> bool:
    """Mark an entry as read until this process ends, or with `exclusive` return whether no other reads it.

    Each entry has one byte of a single file, so that a set of many shards needs no more descriptors.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    byte = int(folder.stem[-7:], 16)
    try:
        file = _readers_file(folder.parent)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH, 1, byte)
        if exclusive:
            fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass  # Some file systems have no such locks. A run that loses its copy stops, and says so.
    return True
