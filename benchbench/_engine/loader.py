"""Reading and decoding batches ahead of the model, in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from benchbench._data.pixels import Pixels, UnreadableImage, to_pixels
from benchbench._data.source import checksum
from benchbench._engine.plan import Task, reason_of


@dataclass
class Batch:
    task: Task
    pixels: Pixels
    positions: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    stamps: list[int] = field(default_factory=list)
    unreadable: dict[int, str] = field(default_factory=dict)
    """Position to reason. These are in none of the fields above."""


def _load(task: Task) -> Batch:
    size = task.geometry.size
    batch = Batch(task, np.empty((len(task.positions), size, size, 3), dtype=np.uint8))
    for position in task.positions.tolist():
        try:
            content, stamp = task.source.read(position)
            batch.pixels[len(batch.positions)] = to_pixels(content, task.geometry)
        except (OSError, UnreadableImage) as error:
            batch.unreadable[position] = reason_of(error)
            continue
        batch.positions.append(position)
        batch.checksums.append(checksum(content))
        batch.stamps.append(stamp)
    batch.pixels = batch.pixels[: len(batch.positions)]
    return batch


def _cut(tasks: Iterable[Task], batch_size: int) -> Iterator[Task]:
    for task in tasks:
        for start in range(0, len(task.positions), batch_size):
            yield replace(task, positions=task.positions[start : start + batch_size])


def batches(tasks: Iterable[Task], batch_size: int, workers: int) -> Generator[Batch, None, None]:
    """Threads, since Pillow frees the GIL: they need no shared memory and cannot outlive a killed run."""
    if workers == 0:
        yield from map(_load, _cut(tasks, batch_size))
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="benchbench-loader")
    ahead: deque[Future[Batch]] = deque()
    try:
        for piece in _cut(tasks, batch_size):
            ahead.append(pool.submit(_load, piece))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
