"""The listing of a probe's bank: clean training images, with the classes of the run's clean set."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt
from benchbench._core.progress import progress
from benchbench._core.text import some_of
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.containers.torch_dataset import TorchDataset, without_second_resize
from benchbench._data.index import ImageIndex, ImageRef
from benchbench._data.labels.labeller import NeedsLabels
from benchbench._data.listing import SPLITS_NEEDED, list_images, with_image_facts
from benchbench._data.locate import Location, data_root, find_under, named_location
from benchbench._data.plan import DataPlan
from benchbench._eval.loader import in_pieces
from benchbench._eval.probes.cache import Arrays, cached, entry
from benchbench._options import InMemory, Options

# Fewer files are read in moments.
_MIN_TO_SHOW_READING = 100_000
_FILES_AT_ONCE = 256


@dataclass(frozen=True)
class Bank:
    """The images on which a probe is fitted."""

    index: ImageIndex
    clean: Benchmark
    """The set whose classes and preprocessing they take."""
    checksums: NDArray[np.int64]
    """Of each entry's bytes."""

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each entry's class."""
        return self.index.labels[self.index.image].astype(np.int64)

    @property
    def notices(self) -> list[Notice]:
        """What the listing noticed, and a doubt if a class has no image."""
        classes, found = self.clean.class_map.labels, [*self.index.notices, *self.index.left_out_notices]
        if absent := [classes[label] for label in np.setdiff1d(range(len(classes)), self.labels)]:
            text = (
                f"It has no image of {len(absent):,} of the {len(classes):,} classes ({some_of(absent, 3)}), "
                f"so the probe never predicts them. Give all classes in {option('probe_data')}."
            )
            found.append(doubt("missing-files", text))
        return [replace(notice, text=f"The probe's bank: {notice.text}") for notice in found]


def give_training_images() -> str:
    """Return the way out for a bank that is absent or unfit."""
    return f"Name clean training images, or a set with a train split, with {option('probe_data', 'PATH')}."


def list_bank(data: DataPlan, options: Options, cache: Path) -> Bank:
    """List the images of --probe-data, or else the train split of the run's clean set."""
    listed = next((found.benchmark for found in data.values() if found.benchmark.is_clean), None)
    if len(names := sorted({benchmark.clean for benchmark in data})) > 1:
        raise BenchbenchError(
            f"A probe is fitted for one set's classes, and this run has those of {' and '.join(names)}. "
            f"Choose with {option('benchmarks')}."
        )
    classes = next(iter(data)).source.own_classes
    wanted = DATA_SETS[names[0]].with_source(own_classes=classes, split="train")
    index = with_image_facts(_listed(wanted, _location(wanted, options), options), options.data)
    if index.sample or len(np.unique(index.labels)) < 2:
        held = "is a packed sample, which is for scoring" if index.sample else "has images of one class only"
        raise BenchbenchError(f"{index.where} {held}. {give_training_images()}")
    if isinstance(index.containers[0], TorchDataset):
        # This refuses a Dataset that resizes its images, unless the scored ones come in the same way.
        without_second_resize(options, [index, *data.values()], is_live_module=False)
    return Bank(index, listed or index.benchmark, _checksums(index, cache, quiet=options.run.quiet))


def _location(wanted: Benchmark, options: Options) -> Location:
    if (given := options.model.probe_data) is not None:
        if isinstance(given, Path) and not (given.parent.exists() or given.as_posix().startswith("hf:")):
            raise BenchbenchError(f"{given}, the path for {option('probe_data')}, does not exist. Check it.")
        return named_location(wanted, given)
    named = {find_data_set(name).name: source for name, source in options.data.data or ()}
    source, root = named.get(wanted.name), data_root(options.data.data_root)
    found = named_location(wanted, source) if source else root and find_under(root, wanted)
    if not found or isinstance(source, InMemory):
        raise BenchbenchError(f"The probe needs images to be fitted on. {give_training_images()}")
    return found


def _listed(wanted: Benchmark, location: Location, options: Options) -> ImageIndex:
    reading = replace(options.data, split=None, group_by=None)
    try:
        if options.model.probe_data is None or not reading.labels:
            return list_images(wanted, location, reading)
        try:
            # Its files may have the same names as the scored ones, so their label file is the last resort.
            return list_images(wanted, location, replace(reading, labels=None))
        except NeedsLabels:
            return list_images(wanted, location, reading)
    except BenchbenchError as error:
        problem = str(error).replace(SPLITS_NEEDED, "").strip()
        raise BenchbenchError(f"Cannot list the probe's bank. {problem} {give_training_images()}") from None


def _checksums(index: ImageIndex, cache: Path, *, quiet: bool) -> NDArray[np.int64]:
    """Return each entry's checksum. The files are read again only if one of them was touched."""

    def of_item(item: ImageRef) -> int:
        try:
            return checksum(item.read()[0])
        except (OSError, UnreadableImage):
            return 0  # Decoding reports it.

    def read() -> Arrays:
        found: list[int] = []
        is_long = len(index) >= _MIN_TO_SHOW_READING
        with (
            progress("Reading the probe's bank", len(index), 0, quiet=quiet or not is_long) as advance,
            ThreadPoolExecutor() as pool,
        ):
            for items in in_pieces(index.all_items(), _FILES_AT_ONCE):
                found += (pool.map if is_long else map)(of_item, items)
                advance(len(items))
        return {"checksums": np.array(found, np.int64)}

    versions = list(map(index.file_version, range(len(index))))
    is_known = None not in versions
    return (cached(entry(cache, "files", np.array(versions), index.ids), read) if is_known else read())[
        "checksums"
    ]
