"""`ImageIndex`, the list of a benchmark's images that is made before a run."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.sampling import Draw, Plan
from benchbench._core.errors import option
from benchbench._core.notices import Notice, assumption
from benchbench._core.text import some_of
from benchbench._data.containers.base import Container, Read, UnreadableImage, checksum
from benchbench._results.schema import Grouping, LeftOut, Sample, are_missing, left_out_notices
from benchbench._stats.intervals import Codes


class ImageRef(NamedTuple):
    """A reference to one image: its id, its label and a function that reads its bytes."""

    condition: Condition
    image: str
    label: int
    read: Read
    locate: Callable[[], str]


class WantedRows(NamedTuple):
    """The rows of a computed benchmark that the gate asks for."""

    conditions: Mapping[str, Sequence[Condition]]
    """The conditions for each source image."""
    drawn_from: int | None
    """How many images the clean set had, if the benchmark uses only some."""


class LabelUse(NamedTuple):
    """A record of which entries of the label file at `path` match the images of one listing."""

    path: str
    used: set[str]
    absent: set[str]
    """The names that no image has."""


@dataclass(frozen=True, eq=False)
class ImageIndex:
    """A benchmark's image files, listed in storage order.

    An entry is one file, which shows one image under one condition. Entries are stored as columns, because
    ImageNet-C has 4.75 million: entry `i` is the member `key[i]` of `containers[container[i]]`.
    """

    benchmark: Benchmark
    where: str
    containers: list[Container]
    container: Codes
    key: Codes
    condition: Codes
    """Each entry's position in `benchmark.conditions`."""
    image: Codes
    """Each entry's position in `ids` and `labels`."""
    ids: list[str]
    labels: Codes
    groups: list[str | None] | None = None
    """Each image's group under --group-by, in the order of `ids`."""
    grouping: Grouping | None = None
    sample: Sample | None = None
    """The sample's size and seed, if the images are a sample."""
    plan: Plan | None = None
    """The plan that drew the sample, unless it comes from a pack."""
    pairing_only: frozenset[str] = frozenset()
    """Source images outside the sample, which are scored only to pair with a corruption set's."""
    place_in_plan: Codes | None = None
    """For a pack, each entry's position in the plan that drew it."""
    draw: Draw | None = None
    """The order of the images, for a sampled benchmark that is computed from this clean set."""
    before_sampling: "ImageIndex | None" = None
    """The index that --quick or --sample drew from. A head for fewer classes needs a sample of its own."""
    wanted: WantedRows | None = None
    """The rows that the gate chose, which take the place of `draw`."""
    images_for_trials: "ImageIndex | None" = None
    """The images on which to test a model's preprocessing, if this index holds too few."""
    listed: int | None = None
    """How many images a clean set had before a sample was drawn from it."""
    notices: list[Notice] = field(default_factory=list)
    """What the listing noticed, apart from the files that it left out and the order of the classes."""
    left_out: list[LeftOut] = field(default_factory=list)
    label_use: LabelUse | None = None
    """The entries of the label file that were used. Training compares them between its two splits."""
    has_turned_images: bool = False
    """Whether a look at a few files found any that are turned upright by their EXIF data."""
    assumes_class_order: bool = False
    """True for a custom set whose class order comes from the data, because --classes was not given."""

    @property
    def class_order_notices(self) -> list[Notice]:
        """The assumed order of the classes, which matters only to a model without names."""
        order = (
            "A checkpoint without class names is assumed to have its outputs in the order "
            f"{some_of(self.benchmark.source.own_classes)}. Pass {option('classes')} to confirm."
        )
        return [assumption(order)] if self.assumes_class_order else []

    @property
    def uses_label_file(self) -> bool:
        """Whether a label file names any of the images."""
        return self.label_use is not None

    @property
    def left_out_notices(self) -> list[Notice]:
        """A notice for each group of files that was left out."""
        return left_out_notices(self.left_out, self.listed or len(self.ids))

    @property
    def all_notices(self) -> list[Notice]:
        """All that is known before a run. Whether an official set's other files matter, its rows show."""
        is_official = self.benchmark.manifest.images
        known = [files for files in self.left_out if not is_official or are_missing(files)]
        left_out = left_out_notices(known, self.listed or len(self.ids))
        return [*self.class_order_notices, *self.notices, *left_out]

    def __len__(self) -> int:
        return len(self.key)

    def only(self, entries: NDArray[np.integer]) -> "ImageIndex":
        """Return an index of only these entries."""
        kept, image = np.unique(self.image[entries], return_inverse=True)
        return replace(
            self,
            container=self.container[entries],
            key=self.key[entries],
            condition=self.condition[entries],
            image=image,
            ids=[self.ids[position] for position in kept.tolist()],
            labels=self.labels[kept],
            groups=self.groups and [self.groups[position] for position in kept.tolist()],
            place_in_plan=None if self.place_in_plan is None else self.place_in_plan[entries],
        )

    def with_images(self, is_kept: Callable[[str], bool]) -> "ImageIndex":
        """Return an index of the images whose id `is_kept`."""
        return self.only(self.entries_of(is_kept))

    def entries_of(self, is_kept: Callable[[str], bool]) -> NDArray[np.intp]:
        """Return the entries, in ascending order, of the images whose id `is_kept`."""
        return np.flatnonzero(np.array([is_kept(image) for image in self.ids], dtype=bool)[self.image])

    def items(self, entries: NDArray[np.integer]) -> Iterator[ImageRef]:
        """Yield the images of these entries. Ascending entries take one pass over each container."""
        conditions, labels = self.benchmark.conditions, self.labels.tolist()
        edges = [0, *(np.flatnonzero(np.diff(self.container[entries])) + 1).tolist(), len(entries)]
        for start, end in pairwise(edges if len(entries) else []):
            run = entries[start:end]
            container, keys = self.containers[self.container[run[0]]], self.key[run]
            reads = container.fetch(map(int, keys))
            for key, code, image, read in zip(keys, self.condition[run], self.image[run], reads, strict=True):
                yield ImageRef(
                    conditions[code], self.ids[image], labels[image], read, partial(container.locate, key)
                )

    def all_items(self) -> Generator[ImageRef, None, None]:
        """Yield every image, in storage order."""
        yield from self.items(np.arange(len(self)))

    def readable(self, entries: Sequence[int]) -> Iterator[tuple[str, bytes]]:
        """Yield the id and bytes of those entries that can be read. The run itself reports the others."""
        for item in self.items(np.array(entries, np.int64)):
            with suppress(OSError, UnreadableImage):
                yield item.image, item.read()[0]

    def digest(self) -> int:
        """Return a checksum that is equal for two indexes that would be cut into the same shards."""
        columns = b"".join(
            column.astype("<i4").tobytes() for column in (self.condition, self.image, self.labels)
        )
        # Training checkpoints store it, so the empty list must stay.
        others: object = self.ids, [], self.sample, self.benchmark.source.subset
        return checksum(columns + ascii((others, self.draw and (self.draw.seed, self.draw.budget))).encode())

    def file_version(self, entry: int) -> int | None:
        """Return a number that stays the same while an entry's file does, or None if it is gone."""
        return self.containers[int(self.container[entry])].file_version(int(self.key[entry]))

    def locate(self, entry: int) -> str:
        """Return where an entry's file is, for messages."""
        return self.containers[int(self.container[entry])].locate(int(self.key[entry]))


def evenly(available: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced positions in `range(available)`, including both ends."""
    return [int(position) for position in np.linspace(0, available - 1, min(count, available)).round()]


def find_twins(
    benchmark: Benchmark, condition: Codes, image: Codes, ids: list[str]
) -> tuple[int, int] | None:
    """Return two entries that show the same source image under the same condition, if there are any."""
    source = pd.factorize(pd.Index([benchmark.source.photograph_of(name) for name in ids]))[0]
    key = condition.astype(np.int64) * len(ids) + source[image]
    ordered = np.sort(key)
    if not len(repeated := ordered[1:][np.diff(ordered) == 0]):
        return None
    first, second = np.flatnonzero(key == repeated[0])[:2].tolist()
    return first, second
