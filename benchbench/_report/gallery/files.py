"""The image files behind a gallery's rows. Only those that the run scored are decoded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import Geometry
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._benchmarks.shift import Shift
from benchbench._core.errors import BenchbenchError
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode.pixels import Pixels, decode_for, framed
from benchbench._data.decode.unfit import UnfitImage
from benchbench._data.index import ImageIndex, ImageRef
from benchbench._data.listing import list_images
from benchbench._data.locate import data_root, find_under, locate_data
from benchbench._data.plan import DataPlan, list_set_or_corruptions
from benchbench._data.row_files import entries_of, only_named_files
from benchbench._data.shifts import list_shifts
from benchbench._metrics.outcomes import Outcomes
from benchbench._options import DataOptions
from benchbench._report.gallery.failures import Failures
from benchbench._report.gallery.rows import row_at

Sets = Mapping[str, ImageIndex]
"""The listed data sets, by name. A computed benchmark reads that of its clean set."""


def sets_of(data: DataPlan) -> Sets:
    """Return the sets of an evaluation, as they were before it drew a sample."""
    whole = [found if found.before_sampling is None else found.before_sampling for found in data.values()]
    return {found.benchmark.name: found for found in whole}


def list_sets(failures: list[Failures], options: DataOptions) -> Sets:
    """List the sets that these failures need, among those that the options locate."""
    sets: dict[str, ImageIndex] = {}
    named, root = {find_data_set(name) for name, _ in options.data or ()}, data_root(options.data_root)

    def add(name: str, found: Failures) -> None:
        known = DATA_SETS.get(name)
        if name in sets or not known or not (known in named or (root and find_under(root, known))):
            return
        own = replace(
            options, benchmarks=(name,), classes=options.classes or found.benchmark.own_classes or None
        )
        location = locate_data(own)[known]
        if name == found.benchmark.name:
            location = only_named_files(location, known, found.chosen)
        has_no_clean_set = isinstance(found.benchmark, Shift) and not found.benchmark.has_clean_set
        listed = (list_set_or_corruptions if has_no_clean_set else list_images)(known, location, own)
        sets[listed.benchmark.name] = listed

    for found in (item for item in failures if item.count or item.example):
        benchmark = found.benchmark
        if found.clean or isinstance(benchmark, ComputedBenchmark | Shift):
            add(benchmark.clean, found)
        add(benchmark.name, found)
        shift = tuple(item for item in options.shifts or () if item[0] == benchmark.name)
        if shift and isinstance(benchmark, Shift) and benchmark.clean in sets:
            own = replace(options, shifts=shift, benchmarks=None)
            [sets[benchmark.name]] = list_shifts([sets[benchmark.clean]], own)
    return sets


def flags_for(benchmark: Benchmark) -> str:
    """Return the flags that say where a benchmark's files are."""
    if isinstance(benchmark, Shift) and benchmark.has_clean_set:
        return f"--data {benchmark.clean}=PATH and --shift {benchmark.name}=PATH"
    if isinstance(benchmark, ComputedBenchmark | Shift):
        return f"--data {benchmark.clean}=PATH"
    return f"--data {benchmark.name}=PATH" + ("" if benchmark.is_builtin else " and its --plugin")


def index_for(benchmark: Benchmark, sets: Sets) -> ImageIndex:
    """Return the set that holds a benchmark's files, or raise if there is none."""
    name = benchmark.clean if isinstance(benchmark, ComputedBenchmark) else benchmark.name
    if name not in sets:
        raise BenchbenchError(f"The files of {name} were not given. Add {flags_for(benchmark)}.")
    return sets[name]


@dataclass(frozen=True)
class Frames:
    """The resized and cropped pixels of some rows' files, before any perturbation."""

    pixels: list[Pixels | None]
    """For each row, its pixels. They are None unless the file is the one that the run scored."""
    lacking: list[str]
    """The ids of the files that are absent, unreadable or changed."""


def read_frames(rows: Outcomes, image_index: ImageIndex, geometry: Callable[[Condition], Geometry]) -> Frames:
    """Decode the file behind each row, and hold its checksum to the row's."""
    is_computed = isinstance(rows.benchmark, ComputedBenchmark)
    wanted = [row_at(rows, position) for position in range(len(rows.source))]
    keys = [(Condition() if is_computed else row.condition, row.source) for row in wanted]
    decoded: dict[tuple[Condition, str], tuple[int, Pixels]] = {}
    for key, item in _files(rows, image_index):
        try:
            content, rule = item.read()[0], geometry(item.condition)
            image, facts = decode_for(content, rule)
            decoded[key] = facts.row_checksum(checksum(content)), framed(image, rule)
        except (OSError, UnreadableImage, UnfitImage):
            continue
    pixels = [
        found[1] if (found := decoded.get(key)) and found[0] == row.checksum else None
        for key, row in zip(keys, wanted, strict=True)
    ]
    lacking = {key: row.image for key, row, own in zip(keys, wanted, pixels, strict=True) if own is None}
    return Frames(pixels, list(lacking.values()))


def _files(rows: Outcomes, image_index: ImageIndex) -> Iterator[tuple[tuple[Condition, str], ImageRef]]:
    """Yield the files of these rows, each with its condition and source image."""
    if not len(rows.source):
        return
    entries = np.unique(entries_of(rows, rows.benchmark, image_index))
    for item in image_index.items(entries[entries >= 0]):
        yield (item.condition, image_index.benchmark.source_of(item.image)), item
