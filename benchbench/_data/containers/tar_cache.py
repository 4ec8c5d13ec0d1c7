"""The user's cache of tars: a decompressed copy of each compressed one, and the index of each large one.

An archive's entry is a folder. Its name holds a hash of what identifies the file, so a changed archive has
another entry. It is written under a draft's name and then renamed, so it is whole or absent. One process at a
time writes, under the cache's lock. A run that finds all that it needs never waits.
"""

import json
import logging
import os
import re
import shutil
import sys
import tempfile
import threading
import zipfile
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Final, cast

import filelock
import numpy as np
import xxhash

from benchbench._core.errors import BenchbenchError, log
from benchbench._core.progress import download_progress
from benchbench._core.ranks import usable_cores
from benchbench._core.text import in_bytes, some_of
from benchbench._data import limits
from benchbench._data.containers.base import check_untouched, path_version
from benchbench._data.containers.tar import Tar, TarIndex, plain_stream, read_index
from benchbench._options import user_path

CACHE_VARIABLE = "BENCHBENCH_CACHE"
LARGE_BYTES = 512_000_000
"""Up to this size, archives are read in seconds and fit a temporary folder."""
FORMAT: Final = 1
"""Raise it when an entry's files change, or when the same archive would give another index."""

_ENTRY_NAME = re.compile(r"v[0-9]+-[0-9a-f]{32}(\.draft)?")
_SOURCE, _INDEX, _COPY = "source", "index.npz", "copy.tar"
_TAIL_BYTES = 4096
_PIECE_BYTES = 1 << 20
_SECONDS_BETWEEN_LOOKS = 0.25
_UNPACK = "unpack with `tar -xf` and name the folder"


def cache_folder() -> Path:
    """Return the cache's folder, which may not exist yet."""
    if given := os.environ.get(CACHE_VARIABLE):
        top = user_path(given)
    else:
        usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
        stated = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        # Path.expanduser would raise for a user who has no home.
        top = Path(stated or os.path.expanduser(usual), "benchbench")  # noqa: PTH111
    # A folder of its own, since the user may name one that holds other things.
    return top.absolute() / "tar-cache"


def describe_cache() -> str:
    """Return where the cache is and how large, for the user."""
    size = 0
    for entry in _entries_in(folder := cache_folder()):
        with suppress(OSError):  # Another run may remove it meanwhile.
            size += sum(file.stat().st_size for file in entry.iterdir())
    return (
        f"Cache of decompressed archives: {folder}, {in_bytes(size)}. It is safe to delete, and "
        f"{CACHE_VARIABLE} moves it."
    )


def tidy_cache() -> None:
    """Remove stale entries and a killed run's drafts, unless another process is writing."""
    if _entries_in(folder := cache_folder()):
        with suppress(OSError, NotImplementedError), _writing(made_private(folder), waits=False):
            pass  # Taking the lock removes them.


def indexed(archive: Path) -> Tar:
    """Open a plain tar. The index of a large one is kept, if the cache can take it right now."""
    version, entry = path_version(archive), None
    if archive.stat().st_size > LARGE_BYTES:
        with suppress(OSError):
            entry = _CacheEntry(made_private(cache_folder()), archive)
    if entry and (found := entry.open(has_copy=False)):
        return found
    with archive.open("rb") as stream:
        index = read_index(archive, stream)
    if entry:
        with suppress(OSError, NotImplementedError), _writing(entry.folder.parent, waits=False):
            entry.write(lambda _: index)
    return Tar(archive, version, index)


def decompressed(archives: Sequence[Path]) -> dict[Path, Tar]:
    """Open compressed tars through their copies in the cache, after making those that it lacks."""
    if not archives:
        return {}
    folder = _usable_folder(archives)
    entries = [_CacheEntry(folder, archive) for archive in archives]
    opened: dict[Path, Tar] = {}

    def lacking() -> list[_CacheEntry]:
        for entry in entries:
            if entry.archive not in opened and (found := entry.open(has_copy=True)):
                opened[entry.archive] = found
        return [entry for entry in entries if entry.archive not in opened]

    if needed := [entry.archive for entry in lacking()]:
        _announce(folder, needed)
        try:
            with _writing(folder, waits=True):
                # Two links to one archive share an entry.
                _decompress_all({entry.folder: entry for entry in lacking()}.values(), folder)
            if lacking():
                raise OSError("the copies were removed as they were made")
        except (OSError, NotImplementedError) as error:
            raise _cache_error(folder, needed, error) from None
    return opened


def _announce(folder: Path, archives: list[Path]) -> None:
    size = sum(archive.stat().st_size for archive in archives)
    # Python's callers see only warnings, and must hear of a step that takes minutes and gigabytes.
    log.log(
        logging.WARNING if size > LARGE_BYTES else logging.INFO,
        f"Decompressing {some_of(archives)} once, into {folder}. That takes at least {in_bytes(size)}. The "
        f"folder is safe to delete, and {CACHE_VARIABLE} moves it.",
    )


def _cache_error(folder: Path, archives: Sequence[Path], error: Exception) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot decompress {some_of(archives)} into {folder}: {getattr(error, 'strerror', None) or error}. "
        f"Set {CACHE_VARIABLE} to a writable folder with enough room, or {_UNPACK}."
    )


def _usable_folder(archives: Sequence[Path]) -> Path:
    """Return the cache's folder. Where the home is read-only, a temporary one serves for small archives."""
    try:
        return made_private(cache_folder())
    except OSError as error:
        if (
            not os.environ.get(CACHE_VARIABLE)
            and sum(file.stat().st_size for file in archives) <= LARGE_BYTES
        ):
            user = "" if sys.platform == "win32" else f"-{os.getuid()}"
            with suppress(OSError):
                return made_private(Path(tempfile.gettempdir(), f"benchbench-tar-cache{user}"))
        raise _cache_error(cache_folder(), archives, error) from None


def made_private(folder: Path) -> Path:
    """Create a folder of the cache, and raise OSError unless only this user can write to it."""
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        # Whoever can write to the cache decides which images are scored.
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    if not os.access(folder, os.W_OK):
        raise PermissionError("it is read-only")
    return folder


class _CacheEntry:
    """The place in the cache for an archive as it is now."""

    def __init__(self, cache_folder: Path, archive: Path) -> None:
        self.archive, self._version = archive, path_version(archive)
        self._source = os.fsencode(archive.resolve())
        # A compressed file ends with its content's checksum, which shows a change that coarse clocks hide.
        with archive.open("rb") as file:
            self.size = file.seek(0, os.SEEK_END)
            file.seek(max(0, self.size - _TAIL_BYTES))
            digest = xxhash.xxh3_128_hexdigest(b"%s\0%d\0%s" % (self._source, self._version, file.read()))
        self.folder = cache_folder / f"v{FORMAT}-{digest}"

    def open(self, *, has_copy: bool) -> Tar | None:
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
            return Tar(self.archive, self._version, index, copy if has_copy else None)
        return None

    def write(self, make_index: Callable[[Path], TarIndex]) -> None:
        """Write the entry, under the cache's lock. `make_index` may write a copy to the path that it gets."""
        draft = self.folder.with_suffix(".draft")
        try:
            draft.mkdir()
            index = make_index(copy := draft / _COPY)
            check_untouched(self.archive, path_version(self.archive), self._version)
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
    facts = json.dumps({"copy": copy, "texts": list(codes), "special": index.special})
    np.savez(
        file,
        facts=np.frombuffer(facts.encode(), np.uint8),
        folders=np.fromiter(map(codes.__getitem__, index.folders), np.int32),
        names=np.fromiter(map(codes.__getitem__, index.names), np.int32),
        offsets=index.offsets,
        sizes=index.sizes,
    )


def _entries_in(folder: Path) -> list[Path]:
    """Return the folders of the entries and drafts. Nothing else in the cache's folder is ever removed."""
    with suppress(OSError):
        return [entry for entry in folder.iterdir() if _ENTRY_NAME.fullmatch(entry.name)]
    return []


@contextmanager
def _writing(folder: Path, *, waits: bool) -> Iterator[None]:
    """Hold the cache's lock, after removing drafts and the entries that no archive has and no run reads."""
    lock = filelock.FileLock(folder / "writer.lock")
    try:
        held = lock.acquire(timeout=0)
    except filelock.Timeout:
        if not waits:
            raise
        log.info("Waiting for another process, which is writing to %s.", folder)
        held = lock.acquire()
    with held:
        for entry in _entries_in(folder):
            if entry.suffix or (not _is_current(entry) and _lock_entry(entry, exclusive=True)):
                shutil.rmtree(entry, ignore_errors=True)
        yield


def _is_current(entry: Path) -> bool:
    try:
        archive = Path(os.fsdecode((entry / _SOURCE).read_bytes()))
        return archive.is_file() and _CacheEntry(entry.parent, archive).folder == entry
    except (OSError, ValueError):
        return False


@cache
def _readers_file(folder: Path) -> int:
    # It stays open, since closing any descriptor of a file drops all of the process's locks on it.
    return os.open(folder / "readers.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _lock_entry(entry: Path, *, exclusive: bool) -> bool:
    """Mark an entry as read until this process ends, or with `exclusive` return whether no other reads it.

    Each entry has one byte of a single file, so that a set of many shards needs no more descriptors.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    byte = int(entry.stem[-7:], 16)
    try:
        file = _readers_file(entry.parent)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH, 1, byte)
        if exclusive:
            fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        pass  # Some file systems have no such locks. A run that loses its copy stops, and says so.
    return True


def _decompress_all(entries: Collection[_CacheEntry], folder: Path) -> None:
    """Write each entry in a thread, and show the progress. An error or an interrupt stops them all."""
    total, stop = sum(entry.size for entry in entries), threading.Event()
    # The largest decides how long it all takes, so it starts first.
    jobs = {
        entry: _Decompression(entry.archive, stop) for entry in sorted(entries, key=lambda item: -item.size)
    }
    _check_room(folder, total)
    with ThreadPoolExecutor(usable_cores()) as pool, download_progress("Decompressing") as show:
        try:
            running = {pool.submit(entry.write, job.write_to) for entry, job in jobs.items()}
            while running:
                _check_room(folder, total - (consumed := sum(job.consumed for job in jobs.values())))
                show(consumed, total)
                done, running = wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
        finally:
            stop.set()


def _check_room(folder: Path, unread: int) -> None:
    """Raise if the disk is certain to fill up: a copy is no smaller than its archive."""
    if unread > (free := shutil.disk_usage(folder).free):
        raise OSError(f"it needs at least {in_bytes(unread)} more, and has {in_bytes(free)} free")


class _Decompression:
    """The stream of a compressed tar, which copies all that `read_index` passes. So one pass does both."""

    def __init__(self, archive: Path, stop: threading.Event) -> None:
        self._archive, self.stop = archive, stop
        self.consumed = 0
        """How many of the archive's bytes have been read."""
        self._piece, self._start, self._position = b"", 0, 0

    def write_to(self, copy: Path) -> TarIndex:
        """Write the plain tar to the disk, and return its index."""
        with self._archive.open("rb") as file, plain_stream(file) as plain, copy.open("wb") as out:
            self._file, self._plain, self._out = file, plain, out
            index = read_index(self._archive, cast(IO[bytes], self))
            out.flush()
            os.fsync(out.fileno())
        return index

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        """Move forwards. The bytes between are copied by the next read."""
        self._position = position

    def read(self, size: int) -> bytes:
        content = b""
        while True:
            at = self._position - self._start
            content += (more := self._piece[at : at + size - len(content)])
            self._position += len(more)
            if len(content) == size or not self._next_piece():
                return content

    def _next_piece(self) -> bytes:
        if self.stop.is_set():
            raise CancelledError
        self._start += len(self._piece)
        self._piece, self.consumed = self._plain.read(_PIECE_BYTES), self._file.tell()
        size = self._start + len(self._piece)
        if size > limits.FREE_EXPANSION_BYTES + limits.MAX_EXPANSION * self.consumed:
            raise BenchbenchError(
                f"{self._archive} decompresses to over {limits.MAX_EXPANSION} times its size, so it was "
                f"stopped at {in_bytes(size)}. If you trust it, {_UNPACK}."
            )
        try:
            self._out.write(self._piece)
        except OSError as error:
            error.filename = _COPY  # Without one, it would pass for damage to the archive.
            raise
        return self._piece
