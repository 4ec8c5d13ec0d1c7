"""The cache of features and fitted heads. Its locks let ranks, and other commands, share the work."""

import hashlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from benchbench._core.errors import describe
from benchbench._core.notices import warn
from benchbench._data.containers.tar_cache import CACHE_VARIABLE, cache_folder, made_private

FORMAT = 1
"""Raise it when the same key would give other features or another head."""

Arrays = Mapping[str, NDArray[Any]]


@contextmanager
def opened_cache(*, is_kept: bool) -> Iterator[tuple[Path, bool]]:
    """Yield the cache's folder, and whether it outlasts the block."""
    folder = cache_folder().with_name("probe-cache")
    try:
        if is_kept:
            made_private(folder)
    except OSError as error:
        warn(
            f"Features are not kept in {folder} ({describe(error)}). Set {CACHE_VARIABLE} to another folder."
        )
        is_kept = False
    if is_kept:
        yield folder, True
    else:
        with TemporaryDirectory(prefix="benchbench-probe-") as name:
            yield Path(name), False


def digest_of(*parts: object) -> str:
    """Return a SHA-256 of arrays of integers and of plain values."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.astype("<i8").tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
    return digest.hexdigest()


def entry(folder: Path, kind: str, *key: object) -> Path:
    """Return the file for a key."""
    return folder / f"{kind}-{digest_of(FORMAT, *key)[:32]}.npz"


def cached(file: Path, compute: Callable[[], Arrays]) -> Arrays:
    """Return a file's arrays. If it is absent or damaged, one process computes them while others wait."""
    with FileLock(file.with_suffix(".lock")):
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), file.open("rb") as stream:
            return dict(np.load(stream))
        return _saved(file, compute())


def fill_unless_busy(file: Path, compute: Callable[[], Arrays]) -> None:
    """Compute an absent file, unless another process is at it."""
    with suppress(Timeout), FileLock(file.with_suffix(".lock"), timeout=0):
        if not file.exists():
            _saved(file, compute())


def _saved(file: Path, arrays: Arrays) -> Arrays:
    # It needs no draft: readers hold the lock, and a file that was cut short fails its own checksum.
    np.savez(file, **arrays)  # type: ignore[arg-type]
    return arrays
