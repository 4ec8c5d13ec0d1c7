"""Reading and decoding batches ahead of the model, in order."""

import os
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from benchbench._benchmarks.geometry import Geometry
from benchbench._benchmarks.table import Condition
from benchbench._data.catalogue import Item
from benchbench._data.decoder_process import DecoderProcess
from benchbench._data.decoding import Decoded, decode_into
from benchbench._engine.waiting import Waiting
from benchbench._errors import BenchbenchError, describe, log
from benchbench._options import Decoder, LoaderKind

Framing = Mapping[Condition, Geometry]

_SPARE_BATCHES = 3
_CPU = torch.device("cpu")


@dataclass
class Batch:
    """It may mix conditions, as archives do."""

    pixels: list[Tensor]
    """uint8 N x H x W x 3, for each framing."""
    items: list[Item]
    decoded: Decoded
    unreadable: list[tuple[Item, str]]
    """With the reason. These are in none of the fields above."""


class Loader:
    """Its workers last until it is closed, across conditions and benchmarks.

    Each is a thread. Threads keep up with a CPU's model, but a GPU needs more images than one
    interpreter can handle, so there each thread hands its batches to a process of its own.
    """

    def __init__(
        self,
        workers: int,
        device: torch.device = _CPU,
        kind: LoaderKind = "threads",
        decoder: Decoder = "pillow",
    ) -> None:
        self.workers = workers
        self.waiting = Waiting()
        self._device, self._leaves_jpegs = device, decoder == "nvjpeg"
        self._uses_processes = kind == "processes" or (kind == "auto" and device.type == "cuda")
        self._may_switch = kind == "auto" and workers > 2
        self._processes: dict[int, DecoderProcess] = {}
        self._pool = ThreadPoolExecutor(max(workers, 1), "benchbench-loader")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.close()

    def batches(
        self, items: Iterable[Item], framings: Sequence[Framing], size: int
    ) -> Generator[Batch, None, None]:
        geometries = {condition: [framing[condition] for framing in framings] for condition in framings[0]}
        ahead: deque[Future[Batch]] = deque()
        try:
            asked = time.perf_counter()
            for batch in self._in_order(_cut(items, size), geometries, ahead):
                self.waiting.add(time.perf_counter() - asked, batch.decoded)
                if self._may_switch and self.waiting.is_starved:
                    self._uses_processes, self._may_switch = True, False
                yield batch
                asked = time.perf_counter()
        finally:
            for future in ahead:
                future.cancel()

    def _in_order(
        self,
        pieces: Iterator[list[Item]],
        geometries: dict[Condition, list[Geometry]],
        ahead: deque[Future[Batch]],
    ) -> Iterator[Batch]:
        if self.workers == 0:
            yield from (self._load(piece, geometries) for piece in pieces)
            return
        damage = None
        while True:
            try:
                for piece in islice(pieces, self.workers + _SPARE_BATCHES - len(ahead)):
                    ahead.append(self._pool.submit(self._load, piece, geometries))
            except BenchbenchError as error:
                damage = error  # The images before the damage in an archive are sound.
            if not ahead:
                break
            yield ahead.popleft().result()
        if damage:
            raise damage

    def _load(self, items: list[Item], geometries: dict[Condition, list[Geometry]]) -> Batch:
        files = [(item.read, geometries[item.condition]) for item in items]
        pixels = [self._empty(len(items), geometry.size) for geometry in files[0][1]]
        arrays = [tensor.numpy() for tensor in pixels]
        decoded = None
        if self._uses_processes and self.workers and hasattr(os, "memfd_create"):
            try:
                if (thread := threading.get_ident()) not in self._processes:
                    self._processes[thread] = DecoderProcess()
                decoded = self._processes[thread].decode_into(arrays, files, self._leaves_jpegs)
            except (OSError, EOFError) as error:
                self._uses_processes = self._may_switch = False
                log.warning(
                    "A worker process lacks shared memory or has stopped (%s). Decoding goes on in threads.",
                    describe(error),
                )
        decoded = decoded or decode_into(arrays, files, self._leaves_jpegs)
        readable = [item for position, item in enumerate(items) if position not in decoded.unreadable]
        unreadable = [(items[position], reason) for position, reason in decoded.unreadable.items()]
        return Batch([tensor[: len(readable)] for tensor in pixels], readable, decoded, unreadable)

    def _empty(self, images: int, side: int) -> Tensor:
        shape = (images, side, side, 3)
        if self._device.type != "cuda":
            return torch.empty(shape, dtype=torch.uint8, device=_CPU)
        # A new thread starts on GPU 0, and pinning there would open a second context.
        with torch.cuda.device(self._device):
            return torch.empty(shape, dtype=torch.uint8, device=_CPU, pin_memory=True)


def _cut(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    piece: list[Item] = []
    try:
        for item in items:
            piece.append(item)
            if len(piece) == size:
                yield piece
                piece = []
    except BenchbenchError:
        yield from [piece] if piece else []
        raise
    if piece:
        yield piece
