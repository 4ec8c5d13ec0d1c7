"""Decompression of tars, several at once, in one pass that also indexes each."""

import os
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, cast

from benchbench._core.errors import BenchbenchError
from benchbench._core.progress import download_progress
from benchbench._core.ranks import usable_cores
from benchbench._core.text import in_bytes
from benchbench._data import limits
from benchbench._data.containers.tar import TarIndex, plain_stream, read_index

_PIECE_BYTES = 1 << 20
_SECONDS_BETWEEN_LOOKS = 0.25

UNPACK = "unpack with `tar -xf` and name the folder"


class CannotWrite(Exception):
    """A failure to store a copy. It is no OSError, which would pass for damage to the archive."""


class _Stopped(Exception):
    """The end of a decompression that is no longer wanted."""


class Decompression:
    """One archive being decompressed. To `read_index` it is a stream, which copies all that passes."""

    def __init__(self, archive: Path) -> None:
        self.archive, self.size = archive, archive.stat().st_size
        self.consumed = 0
        """How many of the archive's bytes have been read."""
        self.stop = threading.Event()
        self._piece, self._start, self._position = b"", 0, 0

    def write_to(self, copy: Path) -> TarIndex:
        """Write the plain tar to the disk, and return its index."""
        with self.archive.open("rb") as file, plain_stream(file) as plain, copy.open("wb") as out:
            self._file, self._plain, self._out = file, plain, out
            index = read_index(self.archive, cast(IO[bytes], self))
            out.flush()
            os.fsync(out.fileno())
        return index

    def tell(self) -> int:
        """Return the position in the plain tar."""
        return self._position

    def seek(self, position: int) -> None:
        """Move forwards. The bytes between are copied by the next read."""
        self._position = position

    def read(self, size: int) -> bytes:
        """Return the next bytes, and fewer than `size` only at the end."""
        content = b""
        while True:
            at = self._position - self._start
            content += (more := self._piece[at : at + size - len(content)])
            self._position += len(more)
            if len(content) == size or not self._next_piece():
                return content

    def _next_piece(self) -> bytes:
        if self.stop.is_set():
            raise _Stopped
        self._start += len(self._piece)
        self._piece, self.consumed = self._plain.read(_PIECE_BYTES), self._file.tell()
        size = self._start + len(self._piece)
        if size > limits.FREE_EXPANSION_BYTES + limits.MAX_EXPANSION * self.consumed:
            raise BenchbenchError(
                f"{self.archive} decompresses to over {limits.MAX_EXPANSION} times its size, so it was "
                f"stopped at {in_bytes(size)}. If you trust it, {UNPACK}."
            )
        try:
            self._out.write(self._piece)
        except OSError as error:
            raise CannotWrite(error.strerror) from error
        return self._piece


def run_all(jobs: Sequence[Decompression], run: Callable[[Decompression], None], folder: Path) -> None:
    """Call `run` on each job in a thread, and show the progress. An error or an interrupt stops them all."""
    total = sum(job.size for job in jobs)
    _check_room(folder, total)
    with ThreadPoolExecutor(usable_cores()) as pool, download_progress("Decompressing") as show:
        try:
            # The largest decides how long it all takes, so it starts first.
            running = {pool.submit(run, job) for job in sorted(jobs, key=lambda job: -job.size)}
            while running:
                _check_room(folder, total - (consumed := sum(job.consumed for job in jobs)))
                show(consumed, total)
                done, running = wait(running, _SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
        finally:
            for job in jobs:
                job.stop.set()


def _check_room(folder: Path, unread: int) -> None:
    """Raise if the disk is certain to fill up: a copy is no smaller than its archive."""
    if unread > (free := shutil.disk_usage(folder).free):
        raise CannotWrite(f"it needs at least {in_bytes(unread)} more, and has {in_bytes(free)} free")
