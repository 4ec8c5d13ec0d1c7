"""The user's cache of tars: a decompressed copy of each compressed one, and the index of each large one.

One process at a time writes to it, under its lock. A run that finds all that it needs never waits.
"""

import errno
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from benchbench._core.errors import BenchbenchError, log
from benchbench._core.text import in_bytes, some_of
from benchbench._data.containers.base import path_stamp
from benchbench._data.containers.cache_entry import CacheEntry, entries_in, remove_stale_entries
from benchbench._data.containers.decompress import UNPACK, CannotWrite, Decompression, run_all
from benchbench._data.containers.tar import PlainTar, read_index
from benchbench._options import user_path

CACHE_VARIABLE = "BENCHBENCH_CACHE"
LARGE_BYTES = 512_000_000
"""Up to this size, archives are read in seconds and fit a temporary folder."""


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


def _folders() -> list[Path]:
    """Return the cache's folder and, unless the user chose that, the one to use if the home is read-only."""
    if os.environ.get(CACHE_VARIABLE):
        return [cache_folder()]
    user = "" if sys.platform == "win32" else f"-{os.getuid()}"
    with suppress(OSError):  # There may be no writable temporary folder either.
        return [cache_folder(), Path(tempfile.gettempdir(), f"benchbench-tar-cache{user}")]
    return [cache_folder()]


def describe_cache() -> str:
    """Return where the cache is and how large, for the user."""
    usual, *spare = _folders()
    folders = [usual, *filter(entries_in, spare)]
    places = "; ".join(f"{folder}, {in_bytes(_size_of(folder))}" for folder in folders)
    return f"Cache of decompressed archives: {places}. It is safe to delete, and {CACHE_VARIABLE} moves it."


def _size_of(folder: Path) -> int:
    size = 0
    for entry in entries_in(folder):
        with suppress(OSError):  # Another run may remove it meanwhile.
            size += sum(file.stat().st_size for file in entry.iterdir())
    return size


def tidy_cache() -> None:
    """Remove stale entries and a killed run's drafts, unless another process is writing."""
    for folder in _folders():
        with suppress(OSError, NotImplementedError):
            if entries_in(folder):
                with _locked(_made_private(folder), timeout=0):
                    pass  # Taking the lock removes them.


def indexed(archive: Path) -> PlainTar:
    """Open a plain tar. The index of a large one is kept, if the cache can take it right now."""
    stamp, entry = path_stamp(archive), None
    if archive.stat().st_size > LARGE_BYTES:
        with suppress(OSError):
            entry = CacheEntry(_made_private(cache_folder()), archive)
    if entry and (found := entry.open(has_copy=False)):
        return found
    with archive.open("rb") as stream:
        index = read_index(archive, stream)
    if entry:
        with suppress(OSError, NotImplementedError), _locked(entry.folder.parent, timeout=0):
            entry.write(lambda _: index)
    return PlainTar(archive, stamp, index)


def decompressed(archives: Sequence[Path]) -> dict[Path, PlainTar]:
    """Open compressed tars through their copies in the cache, after making those that it lacks."""
    if not archives:
        return {}
    folder = _usable_folder(archives)
    entries = [CacheEntry(folder, archive) for archive in archives]
    opened: dict[Path, PlainTar] = {}

    def lacking() -> list[CacheEntry]:
        for entry in entries:
            if entry.archive not in opened and (found := entry.open(has_copy=True)):
                opened[entry.archive] = found
        return [entry for entry in entries if entry.archive not in opened]

    if not (needed := [entry.archive for entry in lacking()]):
        return opened
    _announce(folder, needed)
    try:
        with _locked(folder, timeout=-1):
            # Two links to one archive share an entry.
            todo = {entry.folder: entry for entry in lacking()}.values()
            jobs = {Decompression(entry.archive): entry for entry in todo}
            run_all(list(jobs), lambda job: jobs[job].write(job.write_to), folder)
    except (OSError, CannotWrite, NotImplementedError) as error:
        raise _cache_error(folder, needed, error) from None
    if lacking():
        raise _cache_error(folder, needed, CannotWrite("the copies were removed as they were made"))
    return opened


def _announce(folder: Path, archives: list[Path]) -> None:
    size = sum(archive.stat().st_size for archive in archives)
    # Python's callers see only warnings, and must hear of a step that takes minutes and gigabytes.
    log.log(
        logging.WARNING if size > LARGE_BYTES else logging.INFO,
        "Decompressing %s once, into %s. That takes at least %s. The folder is safe to delete, and %s "
        "moves it.",
        some_of(archives),
        folder,
        in_bytes(size),
        CACHE_VARIABLE,
    )


def _usable_folder(archives: Sequence[Path]) -> Path:
    """Return the cache's folder. Where the home is read-only, a temporary one serves for small archives."""
    usual, *spare = _folders()
    try:
        return _made_private(usual)
    except OSError as error:
        if spare and sum(archive.stat().st_size for archive in archives) <= LARGE_BYTES:
            with suppress(OSError):
                return _made_private(spare[0])
        raise _cache_error(usual, archives, error) from None


def _made_private(folder: Path) -> Path:
    for path in (folder.parent, folder):
        path.mkdir(0o700, parents=True, exist_ok=True)
    if sys.platform != "win32":
        # Whoever can write to the cache decides which images are scored.
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(errno.EPERM, "it belongs to another user")
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    return folder


@contextmanager
def _locked(folder: Path, timeout: float) -> Iterator[None]:
    """Hold the cache's lock, and first remove what is stale. A timeout of -1 waits for another writer."""
    lock = filelock.FileLock(folder / "writer.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        if timeout:
            log.info("Waiting for another process, which is writing to %s.", folder)
        lock.acquire(timeout=timeout)
    try:
        remove_stale_entries(folder)
        yield
    finally:
        lock.release()


def _cache_error(folder: Path, archives: Sequence[Path], error: Exception) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot decompress {some_of(archives)} into {folder}: {getattr(error, 'strerror', None) or error}. "
        f"Set {CACHE_VARIABLE} to a writable folder with enough room, or {UNPACK}."
    )
