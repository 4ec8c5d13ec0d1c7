"""Batch decoding ahead of the model, into one ring of memory from which the device copies."""

import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from benchbench._benchmarks.geometry import Geometry, Transformed
from benchbench._core.cuda import pinned
from benchbench._core.device import Uploader
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._core.ranks import usable_cores
from benchbench._core.sizes import sides
from benchbench._data.decode.batches import FILE_FACTS, Decoded, File, Region, decode_into
from benchbench._data.decode.worker import DecoderProcess, mapped

_About = TypeVar("_About")
_Item = TypeVar("_Item")

_SPARE_SLOTS = 4
_MAX_RING_BYTES = 2 << 30
# Fewer images are decoded before a process has started.
_MIN_FOR_PROCESSES = 1000
_SMALL_IMAGE_BYTES = 16_000
# Shorter waits are start-up, or too brief to act on.
_TELLING_SECONDS = 20.0
_TELLING_SHARE = 0.25
_CRASHES = "the process that decodes it dies each time"


class Batch(NamedTuple, Generic[_About]):
    """Decoded files. On a CPU the pixels are a view of the ring, valid until the next batch is taken."""

    about: _About
    pixels: list[Tensor]
    """On the device, for each of the files' geometries."""
    decoded: Decoded
    waited: float
    """How many seconds the caller had to wait for it."""


class _Ring:
    """Memory that workers decode into. As an unnamed file it is shared without needing room in /dev/shm."""

    def __init__(self) -> None:
        self.memory: mmap.mmap | None = None
        self.file: int | None = None
        """None if no other process can map it."""
        self._pin, self._pinned_for = ExitStack(), torch.device("cpu")

    def reserve(self, size: int, device: torch.device, *, is_shared: bool) -> None:
        """Make it at least this large, and pin it for the device."""
        if self.memory is None or len(self.memory) < size or (is_shared and self.file is None):
            self._pin.close()
            self._pinned_for = torch.device("cpu")
            self.memory = self._shared(size) if is_shared or self.file is not None else mmap.mmap(-1, size)
        if device != self._pinned_for and device.type == "cuda":
            self._pin.enter_context(pinned(torch.from_numpy(np.frombuffer(self.memory, np.uint8)), device))
            self._pinned_for = device

    def _shared(self, size: int) -> mmap.mmap:
        try:
            self.file = os.memfd_create("benchbench-pixels") if self.file is None else self.file
            # Claimed now, a lack of memory is an error. Found on first touch, it would be a bus error.
            os.posix_fallocate(self.file, 0, size)
            return mapped(self.file)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        """Unpin and free it."""
        self._pin.close()
        if self.file is not None:
            os.close(self.file)
        self.memory = self.file = None


class Loader:
    """Workers that read and decode batches ahead of the model, and last until it is closed.

    Each worker is a process, with a thread here that waits for it. The thread decodes by itself where a
    process would not pay or cannot work.
    """

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._ring = _Ring()
        self._may_start_processes = workers > 0 and hasattr(os, "memfd_create")
        self._processes: dict[int, DecoderProcess] = {}
        self._pool = ThreadPoolExecutor(max(workers, 1), "benchbench-loader")

    def close(self) -> None:
        """Stop the workers and free the ring."""
        self._pool.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.close()
        self._ring.close()

    def batches(
        self,
        pieces: Iterable[tuple[_About, Sequence[File]]],
        geometries: Sequence[Geometry],
        size: int,
        total: int,
        device: torch.device,
    ) -> Generator[Batch[_About], None, None]:
        """Decode `total` files, which come in pieces of up to `size`, and yield each piece in order.

        No file may need more room than `geometries` do together.
        """
        slot_bytes = _regions(0, size, geometries)[-1].end
        slot_bytes += -slot_bytes % mmap.PAGESIZE
        slots = min(self.workers + _SPARE_SLOTS, -(-total // size) + 1, max(_MAX_RING_BYTES // slot_bytes, 2))
        # The user's transform may be a lambda, which cannot be sent to another process.
        is_portable = not any(isinstance(geometry, Transformed) for geometry in geometries)
        # An image of CIFAR's size decodes ten times as fast.
        fewest = _MIN_FOR_PROCESSES * (10 if slot_bytes < size * _SMALL_IMAGE_BYTES else 1)
        in_processes = is_portable and (total >= fewest or bool(self._processes))
        self._reserve(slots * slot_bytes, device, is_shared=in_processes)

        upload, pending, damage = Uploader(device), iter(pieces), None
        free: deque[tuple[int, Callable[[], object]]] = deque(
            (slot * slot_bytes, lambda: None) for slot in range(slots)
        )
        ahead: deque[tuple[_About, list[Region], Callable[[], Decoded]]] = deque()
        started: deque[Future[Decoded]] = deque(maxlen=slots)
        try:
            while True:
                asked = time.perf_counter()
                try:
                    # The last slot to come free may still be on its way to the device.
                    for about, files in islice(pending, len(free) - 1):
                        start, wait_until_copied = free.popleft()
                        wait_until_copied()
                        regions = _regions(start, len(files), files[0][1])
                        ahead.append((about, regions, self._start(regions, files, in_processes, started)))
                except BenchbenchError as error:
                    damage = error  # The files before the damage in a container are sound.
                if not ahead:
                    break
                about, regions, result = ahead.popleft()
                decoded = result()
                waited = time.perf_counter() - asked
                pixels, copied = upload(
                    [torch.from_numpy(region.of(self._ring.memory)) for region in regions]
                )
                free.append((regions[0].start, copied))
                yield Batch(about, pixels, decoded, waited)
        finally:
            # Nothing may write to the ring or read from it once it is used again.
            wait([future for future in started if not future.cancel()])
            for _, wait_until_copied in free:
                wait_until_copied()
        if damage:
            raise damage

    def _reserve(self, size: int, device: torch.device, *, is_shared: bool) -> None:
        try:
            self._ring.reserve(size, device, is_shared=is_shared and self._may_start_processes)
        except OSError as error:
            self._do_without_processes(error)
            self._ring.reserve(size, device, is_shared=False)

    def _do_without_processes(self, error: BaseException) -> None:
        if self._may_start_processes:
            self._may_start_processes = False
            warn(f"Worker processes cannot run here ({describe(error)}). Decoding goes on in threads.")

    def _start(
        self, regions: list[Region], files: Sequence[File], in_process: bool, started: deque[Future[Decoded]]
    ) -> Callable[[], Decoded]:
        if not self.workers:
            return lambda: self._decode_here(regions, files)
        started.append(self._pool.submit(self._decode if in_process else self._decode_here, regions, files))
        return started[-1].result

    def _decode_here(self, regions: Sequence[Region], files: Sequence[File]) -> Decoded:
        return decode_into([region.of(self._ring.memory) for region in regions], files)

    def _decode(self, regions: list[Region], files: Sequence[File]) -> Decoded:
        def alone(position: int) -> tuple[list[Region], Sequence[File]]:
            return [region.image(position) for region in regions], files[position : position + 1]

        if (decoded := self._decode_in_process(regions, files)) is None:
            warn("A worker process has died. A new one takes over its images.")
            decoded = Decoded(np.zeros(len(files), FILE_FACTS))
            for position in range(len(files)):
                found = self._decode_in_process(*alone(position)) or self._decode_in_process(*alone(position))
                decoded.replace(position, found or Decoded(np.zeros(1, FILE_FACTS), {0: _CRASHES}))
        # The caller may have given Pillow a plug-in that a new process lacks.
        for position in [position for position, reason in decoded.unreadable.items() if reason != _CRASHES]:
            decoded.replace(position, self._decode_here(*alone(position)))
        return decoded

    def _decode_in_process(self, regions: Sequence[Region], files: Sequence[File]) -> Decoded | None:
        """Return None if the process died."""
        thread = threading.get_ident()
        if self._may_start_processes and thread not in self._processes and self._ring.file is not None:
            try:
                self._processes[thread] = DecoderProcess(self._ring.file)
            except (OSError, EOFError) as error:
                self._do_without_processes(error)
        if not self._may_start_processes:
            return self._decode_here(regions, files)
        with suppress(OSError, EOFError):
            return self._processes[thread].decode_into(regions, files)
        self._processes.pop(thread).close()
        return None


def _regions(start: int, images: int, geometries: Sequence[Geometry]) -> list[Region]:
    """Lay out an array for each geometry, one after another."""
    regions = []
    for geometry in geometries:
        if isinstance(geometry, Transformed):
            regions.append(Region(start, (images, 3, *sides(geometry.size)), np.float32))
        else:
            regions.append(Region(start, (images, *sides(geometry.size), 3), np.uint8))
        start = regions[-1].end + -regions[-1].end % 64
    return regions


def in_pieces(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Yield lists of up to `size` items. If their container is damaged, yield those so far before raising."""
    remaining = iter(items)
    while True:
        piece: list[_Item] = []
        try:
            piece.extend(islice(remaining, size))
        except BenchbenchError:
            yield from [piece] if piece else []
            raise
        if not piece:
            return
        yield piece


class WaitMonitor:
    """A measure of how long the model has waited for data, which warns once if that is long."""

    def __init__(self, benchmark: str, workers: int) -> None:
        self._benchmark, self._workers, self._has_warned = benchmark, workers, False
        self._started = time.perf_counter()
        self._waited = self._reading = self._loading = 0.0

    def add(self, seconds: float, decoded: Decoded) -> None:
        """Record the wait for one batch, and the time that its worker spent reading and decoding."""
        self._waited += seconds
        self._reading += decoded.read_seconds
        self._loading += decoded.seconds
        share = self._waited / (time.perf_counter() - self._started)
        if not self._has_warned and self._waited > _TELLING_SECONDS and share > _TELLING_SHARE:
            warn(f"The model waits for data {share:.0%} of the time. {self._remedy()}", self._benchmark)
            self._has_warned = True

    def _remedy(self) -> str:
        workers, cores = self._workers, usable_cores()
        if self._reading > self._loading / 2:
            return (
                "Reading is slow. Copy the files to a local disk, or try "
                f"{option('workers', max(2 * workers, 4))}."
            )
        if workers < cores:
            return f"Decoding is slow, and cores are free. Try {option('workers', cores)}."
        return "Decoding takes every core. Use more cores, or give one command several models."
