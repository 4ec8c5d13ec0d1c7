"""Which images are whose. Ranks take shards in turn, so a resumed run's remainder is spread evenly too."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_Item = TypeVar("_Item")

_MOST_IN_SHARD = 4096
_FEWEST_SHARDS_EACH = 8


@dataclass(frozen=True)
class Turn:
    """Every `count`-th shard of `size` images, from shard `place` on. Nothing is padded or dropped."""

    place: int
    count: int
    size: int

    def of_range(self, images: int) -> NDArray[np.int32]:
        positions = np.arange(images, dtype=np.int32)
        return np.compress(positions // self.size % self.count == self.place, positions)

    def of_items(self, items: Iterable[_Item]) -> Iterator[_Item]:
        return (
            item for position, item in enumerate(items) if position // self.size % self.count == self.place
        )


def shard_size(images: int, ranks: int, batch_size: int) -> int:
    """Whole batches, so that any number of ranks forms the same ones."""
    return max(1, min(_MOST_IN_SHARD, images // (ranks * _FEWEST_SHARDS_EACH)) // batch_size) * batch_size


def archive_turn(archive: int, archives: int, rank: int, ranks: int, batch_size: int) -> Turn | None:
    """A compressed archive can only be read whole, so as few ranks as possible share one."""
    groups = min(archives, ranks)
    readers = range(archive % groups, ranks, groups)
    return Turn(readers.index(rank), len(readers), batch_size) if rank in readers else None
