"""File names inside a run folder, and writes that are whole or absent."""

import errno
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from benchbench._errors import BenchbenchError, describe

RESULT_FILE = "result.json"
RUN_FILE = "run.json"
REPORT_FILE = "report.md"
PAGE_FILE = "report.html"
PREDICTIONS_FOLDER = "predictions"
PLOTS_FOLDER = "plots"
PICTURE_KINDS = ("png", "svg")
PLOT_KINDS = ("csv", *PICTURE_KINDS)
CACHE_FOLDER = ".benchbench-cache"


def predictions_path(folder: Path, benchmark: str) -> Path:
    return folder / PREDICTIONS_FOLDER / f"{benchmark}.parquet"


def plot_path(folder: Path, benchmark: str, kind: str) -> Path:
    return folder / PLOTS_FOLDER / f"{benchmark}.{kind}"


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BenchbenchError(
                f"The disk is full: cannot write {path}. What was saved is intact. "
                "Free some space and run the same command to resume."
            ) from error
        raise BenchbenchError(
            f"Cannot write {path}: {error.strerror or error}. Give --out, or the flag that names it, a "
            "writable place."
        ) from error


@contextmanager
def atomic_file(path: Path, draft_name: str = ".draft") -> Iterator[BinaryIO]:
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
    """Makes the folder. The operating system drops the lock when its holder dies, so it is never stale."""
    lock = filelock.FileLock(path / ".lock", timeout=0)
    with explaining_write_errors(path):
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
    with atomic_file(path) as stream:
        stream.write(text.encode())


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """For a path that the user names: no lock guards its folder, and it may be a link or /dev/stdout."""
    if path.exists() and not path.is_file():
        with explaining_write_errors(path), path.open("wb") as stream:
            yield stream
    else:
        with atomic_file(path.resolve(), f".draft-{uuid.uuid4().hex}") as stream:
            yield stream


def write_output(path: Path, text: str) -> None:
    with output_file(path) as stream:
        stream.write(text.encode())


class NewerFormatError(BenchbenchError):
    """The file is sound but from a later release, so it must never be treated as damaged."""


def check_format(path: Path, found: object, supported: int) -> None:
    if isinstance(found, int) and found > supported:
        raise NewerFormatError(
            f"{path} has format {found}, and this release reads up to {supported}. Upgrade benchbench."
        )


def read_versioned_json(path: Path, supported: int, way_out: str) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BenchbenchError(f"Cannot read {path} as JSON ({describe(error)}). {way_out}") from None
    if isinstance(content, dict):
        check_format(path, content.get("format"), supported)
    return content
