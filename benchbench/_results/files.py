"""Atomic writes, folder locks, the reading of JSON within limits, and the names of a run folder's files."""

import errno
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from benchbench._core.errors import BenchbenchError, link_loop, option
from benchbench._core.text import in_bytes

RESULT_FILE = "result.json"
RUN_FILE = "run.json"
UNFINISHED_FILE = "unfinished.json"
REPORT_FILE = "report.md"
PAGE_FILE = "report.html"
PREDICTIONS_FOLDER = "predictions"
PLOTS_FOLDER = "plots"
PICTURE_KINDS = ("png", "svg", "pdf")
PLOT_KINDS = ("csv", *PICTURE_KINDS)
CACHE_FOLDER = ".benchbench-cache"

MAX_JSON_BYTES = 100_000_000
_MAX_JSON_DIGITS = 30


def predictions_path(folder: Path, benchmark: str) -> Path:
    """Return the path of a benchmark's rows in a run folder."""
    return folder / PREDICTIONS_FOLDER / f"{benchmark}.parquet"


def plot_path(folder: Path, benchmark: str, kind: str) -> Path:
    """Return the path of a benchmark's plot. `kind` is the file's ending, such as "png"."""
    return folder / PLOTS_FOLDER / f"{benchmark}.{kind}"


def resolved(path: Path) -> Path:
    """Return the path with its links followed. Unlike Path.resolve, it refuses a loop on every Python."""
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise link_loop(path) from None
    return Path(os.path.realpath(path))


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError from writing to `path` into a BenchbenchError that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BenchbenchError(
                f"The disk is full: cannot write {path}. What was saved is intact. "
                "Free some space and run the same command to resume."
            ) from error
        raise BenchbenchError(
            f"Cannot write {path}: {error.strerror or error}. Give {option('out')}, or the flag that names "
            "it, a writable place."
        ) from error


@contextmanager
def atomic_file(path: Path, draft_name: str = ".draft") -> Iterator[BinaryIO]:
    """Yield a stream to a draft file, which replaces `path` only if the block ends without an error."""
    # One fixed name is enough under the folder's lock, and a killed write's leftover gets overwritten.
    # The leading dot hides it from Parquet readers.
    draft = path.with_name(draft_name)
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise


@contextmanager
def locked_folder(path: Path, way_out: str) -> Iterator[None]:
    """Create a folder and hold its lock. If another process holds it, raise an error ending in `way_out`.

    The operating system releases the lock when its holder dies, so a lock is never stale.
    """
    lock = filelock.FileLock(path / ".lock", timeout=0)
    with explaining_write_errors(path):
        resolved(path)  # mkdir would say of a loop only that it exists.
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BenchbenchError(f"Another process is writing to {path}. {way_out}") from None
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically to a file in a locked folder."""
    with atomic_file(path) as stream:
        stream.write(text.encode())


def has_content(path: Path) -> bool:
    """Return whether writing to a path would lose anything."""
    return path.is_file() and path.stat().st_size > 0


def read_start(path: Path) -> str:
    """Return enough of a file's text to tell who wrote it."""
    with explaining_write_errors(path), path.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(MAX_JSON_BYTES)


def not_ours(path: Path, keyword: str = "out") -> BenchbenchError:
    """Return the error for a file of the user's that stands where benchbench would write."""
    return BenchbenchError(
        f"{path} exists, and is not as benchbench wrote it. Delete it, or give {option(keyword)} another "
        "place."
    )


def check_replaceable(path: Path, is_ours: Callable[[str], object], keyword: str = "out") -> None:
    """Raise if `path` is a file with content, unless `is_ours` knows its text as benchbench's own."""
    if has_content(path) and not is_ours(read_start(path)):
        raise not_ours(path, keyword)


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream to a path that the user named, writing atomically if it is a regular file.

    No lock guards the folder, so the draft gets a unique name. The path may be a link or /dev/stdout.
    """
    if path.exists() and not path.is_file():
        with explaining_write_errors(path), path.open("wb") as stream:
            yield stream
    else:
        with atomic_file(resolved(path), f".draft-{uuid.uuid4().hex}") as stream:
            yield stream


def write_output(path: Path, text: str) -> None:
    """Write UTF-8 text to a path that the user named."""
    with output_file(path) as stream:
        stream.write(text.encode())


class NewerFormatError(BenchbenchError):
    """The error for a sound file from a later release, which must never be treated as damaged."""


def check_format(path: Path, found: object, supported: int) -> None:
    """Raise NewerFormatError if a file's format version is later than this release supports."""
    if isinstance(found, int) and found > supported:
        raise NewerFormatError(
            f"{path} has format {found}, and this release reads up to {supported}. Upgrade benchbench."
        )


def read_json(path: Path) -> Any:
    """Return a JSON file's content. Raises ValueError if it is malformed or past a limit."""
    with path.open("rb") as stream:
        # A pipe or a device has no size to ask for.
        is_too_large = os.fstat(stream.fileno()).st_size > MAX_JSON_BYTES
        if is_too_large or len(stored := stream.read(MAX_JSON_BYTES + 1)) > MAX_JSON_BYTES:
            raise ValueError(f"it is over the limit of {in_bytes(MAX_JSON_BYTES)}")
    try:
        return json.loads(stored, parse_int=_bounded_int)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _bounded_int(text: str) -> int:
    if len(text.lstrip("-")) > _MAX_JSON_DIGITS:
        raise ValueError(f"a number has more than {_MAX_JSON_DIGITS} digits")
    return int(text)
