"""The order in which one rank decodes files, and the rows that each job takes from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchbench._benchmarks.base import Benchmark
from benchbench._core.runtime.distributed import Ranks, Shard, shard_size
from benchbench._data.containers.base import Container, Read, UnreadableImage
from benchbench._data.index import ImageIndex
from benchbench._data.sampling import SourceImages

Positions = NDArray[np.int32]

# With this many batches for each rank, one more on some of them costs little.
_MIN_BATCHES_EACH = 16
# With 75 conditions, each group of such a window fills a batch of 256.
_MAX_WINDOW = 20_000
_MAX_WINDOW_BYTES = 256 << 20


class RowPlan(NamedTuple):
    """The rows of one job on one rank. A row's slot is its position in these arrays."""

    file: Positions
    """Its file's position among the `Files`, in ascending order."""
    entry: Positions
    """That file's entry in the job's own index."""
    condition: Positions


@dataclass(frozen=True)
class Files:
    """Files in the order of their decoding. File `i` is the member `key[i]` of `containers[container[i]]`."""

    containers: list[Container]
    container: NDArray[np.integer]
    key: NDArray[np.integer]
    condition: NDArray[np.integer]
    """What each file shows. It is 0 for the clean images of a computed benchmark."""
    window: NDArray[np.integer] | None = None
    """Set if the files leave the order of storage. They do so only among those with the same number here."""

    def locate(self, position: int) -> str:
        """Return where a file is, for messages."""
        return self.containers[int(self.container[position])].locate(int(self.key[position]))

    def reads(self, positions: NDArray[np.integer]) -> Iterator[Read]:
        """Yield a reader of each file. Each container is read forwards, since a table cannot go back."""
        if self.window is None or not len(positions):
            yield from self._fetched(positions)
            return
        windows = np.split(positions, np.flatnonzero(np.diff(self.window[positions])) + 1)
        orders = [np.lexsort((self.key[window], self.container[window])) for window in windows]
        fetched = self._fetched(
            np.concatenate([part[order] for part, order in zip(windows, orders, strict=True)])
        )
        for order in orders:
            held = list(islice(fetched, len(order)))
            yield from map(held.__getitem__, order.argsort().tolist())

    def _fetched(self, positions: NDArray[np.integer]) -> Iterator[Read]:
        containers, keys = self.container[positions], self.key[positions]
        starts_anew = (containers[1:] != containers[:-1]) | (keys[1:] < keys[:-1])
        for start, end in pairwise([0, *(np.flatnonzero(starts_anew) + 1).tolist(), len(keys)]):
            yield from self.containers[containers[start]].fetch(map(int, keys[start:end]))


def schedule_files(
    image_index: ImageIndex, ranks: Ranks, batch_size: int, *, shuffles: bool = False
) -> tuple[Files, RowPlan]:
    """Return this rank's share of a data set, where each file gives one row.

    With `shuffles` each condition's files come in a seeded order, since storage sorts them by class.
    """
    size = shard_size(len(image_index), ranks.count, batch_size)
    own, windows = Shard(ranks.index, ranks.count, size).of_range(len(image_index)), None
    if shuffles:
        windows = own // _window(image_index.containers[image_index.container[0]], int(image_index.key[0]))
        own = _shuffled([image_index.condition])[own]
    condition = image_index.condition[own].astype(np.int32, copy=False)
    files = Files(
        image_index.containers, image_index.container[own], image_index.key[own], condition, windows
    )
    return files, RowPlan(np.arange(len(own), dtype=np.int32), own, condition)


def _shuffled(groups: Sequence[NDArray[np.integer]]) -> Positions:
    """Return a seeded order that keeps together what is equal in all these arrays."""
    return np.lexsort((np.random.default_rng(0).permutation(len(groups[0])), *groups)).astype(np.int32)


def schedule_computed(
    jobs: Sequence[tuple[Benchmark, ImageIndex, SourceImages]],
    ranks: Ranks,
    batch_size: int,
    *,
    shuffles: bool = False,
) -> tuple[Files, list[RowPlan]]:
    """Return this rank's share of a clean set's files, and each job's rows of them.

    A sample gives neighbouring images different conditions, and a device needs many images in each call. So
    images that the jobs show under the same conditions come together. Stored rows play no part in the order.
    """
    containers = jobs[0][1].containers
    members = [
        index.container[sources.entries].astype(np.int64) << 32 | index.key[sources.entries]
        for _, index, sources in jobs
    ]
    union = np.unique(np.concatenate(members))
    entries, kinds = np.zeros((2, len(jobs), len(union)), np.int32)
    codes = []
    for number, (benchmark, index, sources) in enumerate(jobs):
        places = union.searchsorted(members[number])
        entries[number, places] = sources.entries
        kinds[number, places], codes_by_kind = _kinds(benchmark, index, sources)
        codes.append(codes_by_kind)

    order: NDArray[np.integer] = np.arange(len(union))
    window = None
    # An attack's last digits depend on its batch, so its images keep their order.
    if shuffles or ((kinds != kinds[:, :1]).any() and not jobs[0][0].needs_gradients):
        window = ranks.from_first(_window(containers[union[0] >> 32], int(union[0] & 0xFFFFFFFF)))
        order = _shuffled(list(kinds)) if shuffles else np.lexsort((*kinds[::-1], order // window))
    # Each image may stand for hundreds of rows, so unless there are plenty, they are dealt one at a time.
    has_plenty = len(union) >= ranks.count * batch_size * _MIN_BATCHES_EACH
    own = Shard(ranks.index, ranks.count, batch_size if has_plenty else 1).of_range(len(union))
    order = order[own]

    plans = []
    for entry, kind, codes_by_kind in zip(entries[:, order], kinds[:, order], codes, strict=True):
        counts = np.array(list(map(len, codes_by_kind)))[kind]
        condition = np.concatenate([codes_by_kind[each] for each in (0, *kind.tolist())])
        plans.append(
            RowPlan(np.arange(len(order), dtype=np.int32).repeat(counts), entry.repeat(counts), condition)
        )
    keys, windows = union[order] & 0xFFFFFFFF, None if window is None else own // window
    return Files(containers, union[order] >> 32, keys, np.zeros_like(order), windows), plans


def _kinds(
    benchmark: Benchmark, index: ImageIndex, sources: SourceImages
) -> tuple[list[int], list[Positions]]:
    """Number the sets of conditions that images are shown under. Return each image's number, and the sets."""
    position = {condition: code for code, condition in enumerate(benchmark.conditions)}
    numbers: dict[tuple[int, ...], int] = {(): 0}
    shown = [sources.conditions_of(index.ids[image]) for image in index.image[sources.entries].tolist()]
    # Most images share one list, which is slow to hash.
    by_id = {
        key: numbers.setdefault(
            tuple(sorted(position[item] for item in items if item in position)), len(numbers)
        )
        for key, items in {id(items): items for items in shown}.items()
    }
    return [by_id[id(items)] for items in shown], [np.array(codes, np.int32) for codes in numbers]


def _window(container: Container, key: int) -> int:
    """Return how many files may be put in another order. A table's wait in memory meanwhile."""
    if container.span(key):
        return _MAX_WINDOW
    sizes = [1]
    for read in container.fetch(range(key, min(key + 16, len(container.names)))):
        try:
            sizes.append(len(read()[0]))
        except (OSError, UnreadableImage):
            continue
    return max(1, min(_MAX_WINDOW, _MAX_WINDOW_BYTES * len(sizes) // sum(sizes)))
