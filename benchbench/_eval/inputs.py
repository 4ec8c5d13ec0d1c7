"""Where a job's images come from: the order in which a rank decodes files, and the rows that each gives."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.device import rows_at, to_bytes
from benchbench._core.ranks import Ranks
from benchbench._data.containers.base import Container, Read, UnreadableImage
from benchbench._data.decode.pixels import each_framed
from benchbench._data.index import ImageIndex
from benchbench._data.plan import SourceImages, geometry_for
from benchbench._options import DataOptions
from benchbench._perturb.seeds import seeds_for
from benchbench._results.schema import ModelInfo

Positions = NDArray[np.int32]

_MAX_IN_SHARD = 4096
_MIN_SHARDS_EACH = 8
# With this many batches for each rank, one more on some of them costs little.
_MIN_BATCHES_EACH = 16
# With 75 conditions, each group of such a window fills a batch of 256.
_MAX_WINDOW = 20_000
_MAX_WINDOW_BYTES = 256 << 20
# Handing a few images to a worker costs about as much as decoding them, and many delay the first batch.
_PIECES = (32, 256)
_PIECES_PER_WORKER = 16


class FileOrder(Enum):
    """The order in which a model must meet its images. Stored rows play no part in any."""

    ANY = auto()
    """Whichever is fastest."""
    STORED = auto()
    """That of storage, so that an image's batch does not depend on what else runs."""
    SHUFFLED = auto()
    """A seeded one within each condition, since storage sorts the files by class."""
    STREAMS = auto()
    """One whole condition at a time, on one rank and for one model. Its evaluator makes the schedule."""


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


class Request(NamedTuple):
    """The rows that one job lacks of a decoded batch."""

    job: int
    """The caller's number for it."""
    inputs: "Inputs"
    plan: RowPlan
    slots: NDArray[np.intp]
    places: NDArray[np.intp]
    """The place of each row's image in the batch."""


class Inputs:
    """The images that a benchmark shows one model. In the base class, each file gives one row.

    The loop calls `schedule` once for all the jobs that share files, and `serve` for each decoded batch.
    """

    on_cpu: Collection[str | None] = ()
    """The corruptions that the device gets wrong. None stands for all conditions that name no corruption."""

    def __init__(
        self, benchmark: Benchmark, index: ImageIndex, model: ModelInfo, options: DataOptions
    ) -> None:
        self.benchmark, self.index, self.rows, self.sample = benchmark, index, len(index), index.sample
        self.geometries = [
            geometry_for(benchmark, item, model, options) for item in index.benchmark.conditions
        ]
        """How the files of each condition become the model's input."""
        self.decoded_as = self.geometries
        """How the loader is to decode them."""

    @staticmethod
    def files_of(benchmark: Benchmark) -> object:
        """Return a key that is equal for the benchmarks that read the same files."""
        return benchmark

    @classmethod
    def schedule(
        cls, jobs: Sequence[Self], ranks: Ranks, batch_size: int, wanted: FileOrder
    ) -> tuple[Files, list[RowPlan]]:
        """Return this rank's share of the files, and each job's rows of them."""
        index, windows = jobs[0].index, None
        # Shards are whole batches, so that any number of ranks forms the same ones.
        batches = min(_MAX_IN_SHARD, len(index) // (ranks.count * _MIN_SHARDS_EACH)) // batch_size
        own = shard(len(index), ranks, max(1, batches) * batch_size)
        if wanted is FileOrder.SHUFFLED:
            windows = own // window_size(index.containers[index.container[0]], int(index.key[0]))
            own = _shuffled([index.condition])[own]
        condition = index.condition[own].astype(np.int32, copy=False)
        files = Files(index.containers, index.container[own], index.key[own], condition, windows)
        return files, [RowPlan(np.arange(len(own), dtype=np.int32), own, condition)] * len(jobs)

    def entries_under(self, condition: int) -> NDArray[np.integer]:
        """Return the index's entries that the whole benchmark shows under the condition at this position."""
        return np.flatnonzero(self.index.condition == condition)

    def piece_size(self, files: int, batch_size: int, workers: int) -> int:
        """Return how many of these files a worker takes at once: whole batches, unless one is too many."""
        least, most = _PIECES
        size = min(max(files // (_PIECES_PER_WORKER * max(workers, 1)), least), most)
        return min(-(-size // batch_size) * batch_size, most)

    def serve(self, requests: Sequence[Request], pixels: Tensor) -> Iterator[tuple[Request, Tensor]]:
        """Yield the requested rows, or parts of them, with their pixels. All are of this benchmark."""
        for request in requests:
            yield request, rows_at(pixels, request.places)

    def check_count(self, rows: int, skipped: int) -> None:
        """Raise if a finished job has lost a file."""
        if rows + skipped != self.rows:
            raise AssertionError(f"{rows} rows and {skipped} skipped for {self.rows} files")


class PerturbedInputs(Inputs):
    """A clean set's images under a computed benchmark's conditions. Models share each perturbation."""

    benchmark: ComputedBenchmark

    def __init__(
        self, benchmark: ComputedBenchmark, index: ImageIndex, model: ModelInfo, options: DataOptions
    ) -> None:
        self._sources = sources = SourceImages(benchmark, index)
        super().__init__(benchmark.with_perturbation(drawn_from=sources.drawn_from), index, model, options)
        self.rows, self.sample, self.entries = sources.passes, sources.sample, sources.entries
        if first := benchmark.perturbed_as:
            self.decoded_as = [first]

    @staticmethod
    def files_of(benchmark: Benchmark) -> object:
        return benchmark.clean

    @classmethod
    def schedule(
        cls, jobs: Sequence[Self], ranks: Ranks, batch_size: int, wanted: FileOrder
    ) -> tuple[Files, list[RowPlan]]:
        """Bring together the images that the jobs show under the same conditions, if any order will do.

        A sample gives neighbouring images different conditions, and a device needs many images in each call.
        """
        containers = jobs[0].index.containers
        members = [
            job.index.container[job.entries].astype(np.int64) << 32 | job.index.key[job.entries]
            for job in jobs
        ]
        union = np.unique(np.concatenate(members))
        entries, kinds = np.zeros((2, len(jobs), len(union)), np.int32)
        codes = []
        for number, job in enumerate(jobs):
            places = union.searchsorted(members[number])
            entries[number, places] = job.entries
            kinds[number, places], codes_by_kind = job._kinds()
            codes.append(codes_by_kind)

        order: NDArray[np.integer] = np.arange(len(union))
        window = None
        shuffles = wanted is FileOrder.SHUFFLED
        if shuffles or (wanted is FileOrder.ANY and (kinds != kinds[:, :1]).any()):
            window = ranks.from_first(window_size(containers[union[0] >> 32], int(union[0] & 0xFFFFFFFF)))
            order = _shuffled(list(kinds)) if shuffles else np.lexsort((*kinds[::-1], order // window))
        # Each image may stand for hundreds of rows, so unless there are plenty, they are dealt one at a time.
        has_plenty = len(union) >= ranks.count * batch_size * _MIN_BATCHES_EACH
        own = shard(len(union), ranks, batch_size if has_plenty else 1)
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

    def _kinds(self) -> tuple[list[int], list[Positions]]:
        """Number the sets of conditions that images are shown under. Return each image's, and the sets."""
        position = {condition: code for code, condition in enumerate(self.benchmark.conditions)}
        numbers: dict[tuple[int, ...], int] = {(): 0}
        shown = [
            self._sources.conditions_of(self.index.ids[image])
            for image in self.index.image[self.entries].tolist()
        ]
        # Most images share one list, which is slow to hash.
        by_id = {
            key: numbers.setdefault(
                tuple(sorted(position[item] for item in items if item in position)), len(numbers)
            )
            for key, items in {id(items): items for items in shown}.items()
        }
        return [by_id[id(items)] for items in shown], [np.array(codes, np.int32) for codes in numbers]

    def entries_under(self, condition: int) -> NDArray[np.integer]:
        return self.entries

    def piece_size(self, files: int, batch_size: int, workers: int) -> int:
        return batch_size

    def serve(self, requests: Sequence[Request], pixels: Tensor) -> Iterator[tuple[Request, Tensor]]:
        """Perturb the images in one call for each condition."""
        benchmark, ids = self.benchmark, np.empty(len(pixels), object)
        by_condition: dict[int, list[Request]] = {}
        for job, inputs, plan, slots, places in requests:
            index, (distinct, first) = inputs.index, np.unique(places, return_index=True)
            ids[distinct] = [index.ids[image] for image in index.image[plan.entry[slots[first]]].tolist()]
            order = np.argsort(plan.condition[slots], kind="stable")
            codes, starts = np.unique(plan.condition[slots[order]], return_index=True)
            for code, rows in zip(codes.tolist(), np.split(order, starts[1:]), strict=True):
                by_condition.setdefault(code, []).append(
                    Request(job, inputs, plan, slots[rows], places[rows])
                )
        for code, parts in sorted(by_condition.items()):
            condition = benchmark.conditions[code]
            places = np.unique(np.concatenate([part.places for part in parts]))
            seeds = seeds_for(benchmark.perturbation.seed or 0, ids[places].tolist(), condition.key)
            perturb = (
                partial(perturb_on_cpu, benchmark)
                if condition.corruption in self.on_cpu
                else benchmark.perturb
            )
            perturbed = perturb(rows_at(pixels, places), condition, seeds)
            for part in parts:
                own = rows_at(perturbed, places.searchsorted(part.places))
                if part.inputs.decoded_as is not part.inputs.geometries:
                    resized = each_framed(to_bytes(own).cpu().numpy(), part.inputs.geometries[0])
                    own = torch.from_numpy(resized).to(own.device)
                yield part, own

    def check_count(self, rows: int, skipped: int) -> None:
        """Check nothing, since a skipped file stands for any number of rows."""


def perturb_on_cpu(
    benchmark: ComputedBenchmark, pixels: Tensor, condition: Condition, seeds: Sequence[int]
) -> Tensor:
    """Return the pixels as the CPU perturbs them, on the device that they came from."""
    with torch.autocast("cpu", enabled=False):
        return benchmark.perturb(pixels.cpu(), condition, list(seeds)).to(pixels.device)


def shard(images: int, ranks: Ranks, size: int) -> Positions:
    """Return this rank's positions among so many images, which are dealt out in blocks of `size`."""
    positions = np.arange(images, dtype=np.int32)
    return np.compress(positions // size % ranks.count == ranks.index, positions)


def _shuffled(groups: Sequence[NDArray[np.integer]]) -> Positions:
    """Return a seeded order that keeps together what is equal in all these arrays."""
    return np.lexsort((np.random.default_rng(0).permutation(len(groups[0])), *groups)).astype(np.int32)


def window_size(container: Container, key: int) -> int:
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
