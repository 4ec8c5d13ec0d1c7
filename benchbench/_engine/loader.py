"""Reading and decoding batches ahead of the model, in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from benchbench._benchmarks.geometry import Geometry
from benchbench._benchmarks.table import Condition
from benchbench._data.catalogue import Item
from benchbench._data.container import checksum
from benchbench._data.pixels import Pixels, UnreadableImage, reason_of, to_pixels
from benchbench._errors import BenchbenchError

Geometries = Mapping[Condition, Geometry]


@dataclass
class Batch:
    """It may mix conditions, as archives do."""

    pixels: Pixels
    items: list[Item] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)
    unreadable: list[tuple[Item, str]] = field(default_factory=list)
    """With the reason. These are in none of the fields above."""


def _load(items: list[Item], geometries: Geometries) -> Batch:
    size = geometries[items[0].condition].size
    batch = Batch(np.empty((len(items), size, size, 3), dtype=np.uint8))
    for item in items:
        try:
            content, stamp = item.read()
            batch.pixels[len(batch.items)] = to_pixels(content, geometries[item.condition])
        except (OSError, UnreadableImage) as error:
            batch.unreadable.append((item, reason_of(error)))
            continue
        batch.items.append(item)
        batch.checksums.append(checksum(content))
        batch.stamps.append(stamp)
    batch.pixels = batch.pixels[: len(batch.items)]
    return batch


def _cut(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    piece: list[Item] = []
    for item in items:
        piece.append(item)
        if len(piece) == batch_size:
            yield piece
            piece = []
    if piece:
        yield piece


def batches(
    items: Iterable[Item], geometries: Geometries, batch_size: int, workers: int
) -> Generator[Batch, None, None]:
    """Threads, since Pillow frees the GIL: they need no shared memory and cannot outlive a killed run."""
    if workers == 0:
        yield from (_load(piece, geometries) for piece in _cut(items, batch_size))
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="benchbench-loader")
    ahead: deque[Future[Batch]] = deque()
    try:
        try:
            for piece in _cut(items, batch_size):
                ahead.append(pool.submit(_load, piece, geometries))
                if len(ahead) > 2 * workers:
                    yield ahead.popleft().result()
        except BenchbenchError:
            # The images before the damage in an archive are sound.
            yield from (future.result() for future in ahead)
            raise
        yield from (future.result() for future in ahead)
    finally:
        pool.shutdown(cancel_futures=True)
