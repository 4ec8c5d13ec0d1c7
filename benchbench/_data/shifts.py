"""Listing of the sets that --shift names, and how each relates to the clean set."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET, Shift, shift_named
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.sizes import size_of
from benchbench._core.text import some_of
from benchbench._data.containers.base import UnreadableImage, is_image
from benchbench._data.containers.torch_dataset import TorchDataset
from benchbench._data.decode.pixels import read_facts
from benchbench._data.index import ImageIndex, evenly
from benchbench._data.listing.build_index import list_images
from benchbench._data.listing.layout import HoldsCorruptions
from benchbench._data.listing.locate import Location, named_location
from benchbench._data.overlap import count_copies, is_more_than_a_few, sample_checksums
from benchbench._options import DataOptions, InMemory

_IMAGES_TO_MEASURE = 16


def list_shifts(sets: list[ImageIndex], options: DataOptions) -> list[ImageIndex]:
    """Return the index of each shift. `sets` holds the run's other data sets, the clean one among them."""
    if not (shifts := options.running(options.shifts)):
        return []
    clean, found = _clean_set(sets), []
    originals = sample_checksums(clean, seed=0)
    for name, source in shifts:
        shift = shift_named(name, clean.benchmark)
        try:
            # Its files may have the same names as the clean set's, so that set's label file must not serve.
            listed = list_images(
                shift,
                named_location(shift, source, DataOptions(split=options.split)),
                replace(options, labels=None),
            )
        except BenchbenchError as error:
            if isinstance(source, InMemory) or "--labels" not in str(error):
                raise
            raise BenchbenchError(
                f"The images of the shift {name} have no labels. A shift does not use --labels: "
                "sort them into class folders, or put a metadata.csv beside them."
            ) from None
        listed = replace(listed, notices=[*listed.notices, *_copy_notices(clean, originals, listed)])
        found.append(_related_to(clean, listed) if listed.benchmark.manifest.corruptions else listed)
    return found


def list_set_or_corruptions(benchmark: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    """Return a set's index. A custom set that holds corruptions becomes a shift that has no clean set."""
    try:
        return list_images(benchmark, location, options)
    except HoldsCorruptions:
        listed = list_images(shift_named(OWN_CORRUPTION_SET, benchmark), location, options)
    note(
        f"{location} is laid out as CORRUPTION/SEVERITY/CLASS, so it is read as a corruption set named "
        f"{OWN_CORRUPTION_SET}."
    ).tell()
    return _related_to(None, listed)


def _clean_set(sets: list[ImageIndex]) -> ImageIndex:
    clean = [found for found in sets if found.benchmark.is_clean]
    clean = [found for found in clean if found.benchmark.is_custom] or clean
    if len(clean) > 1:
        names = [found.benchmark.name for found in clean]
        raise BenchbenchError(
            f"A shift could be measured against {' or '.join(names)}. Name one, as in "
            f"--benchmarks {names[0]}."
        )
    return clean[0]


def _copy_notices(clean: ImageIndex, originals: list[int], listed: ImageIndex) -> list[Notice]:
    """Return a notice if the shift holds files of the clean set, whose sampled checksums are `originals`."""
    # A corruption may leave a plain picture as it was.
    if listed.benchmark.generated:
        return []
    checksums = sample_checksums(listed, seed=1)
    if not (copies := count_copies(checksums, originals)):
        return []
    seen = len(originals) / len(clean)
    text = (
        f"About {min(1, copies / seen / len(checksums)):.0%} of its images are byte-identical to images of "
        f"the {clean.benchmark.name} set"
    )
    if not is_more_than_a_few(copies, len(checksums), seen) or _is_its_own_folder(clean, listed):
        return [note(f"{text}.")]
    return [doubt("copies", f"{text}, so its retention is too good. Check its path, or remove the copies.")]


def _is_its_own_folder(clean: ImageIndex, listed: ImageIndex) -> bool:
    """Return whether the shift is the folder behind a clean Dataset, which checks how that reads it."""
    dataset = clean.containers[0]
    return isinstance(dataset, TorchDataset) and dataset.root == Path(listed.where).resolve()


def _related_to(clean: ImageIndex | None, listed: ImageIndex) -> ImageIndex:
    """Return a corruption set's index, with what its names and sizes show about the clean originals."""
    shift = listed.benchmark
    assert isinstance(shift, Shift)
    originals, notices = None if clean is None else _originals(clean, listed), list(listed.notices)
    sizes, cropped_size = _sizes(listed), None
    # Cropping a second time would change the corruption, so crops are shown as they are stored.
    if len(sizes) == 1 and (clean is None or shift.generated or not sizes & _sizes(clean)):
        [(width, height)] = sizes
        cropped_size = size_of(height, width)
    levels = Counter(condition.corruption for condition in shift.found)
    if short := [name for name, count in levels.items() if count < len(shift.manifest.severities)]:
        notices.append(
            doubt(
                "missing-files",
                f"Some corruptions lack severities that others have ({some_of(short)}). Each folder of a "
                "corruption and severity counts equally, so those weigh less.",
            )
        )
    related = replace(shift, is_paired=bool(originals), cropped_size=cropped_size, generated=False)
    return replace(listed, benchmark=related, ids=originals or listed.ids, notices=notices)


def _originals(clean: ImageIndex, listed: ImageIndex) -> list[str] | None:
    """Return the id of each image's original, or None unless all have one. Extensions may differ."""
    exact, stems = set(clean.ids), Counter(map(_stem, clean.ids))
    by_stem = {stem: image for image in clean.ids if stems[stem := _stem(image)] == 1}
    # `data corrupt` adds an extension, which tells the copies of a.png and a.jpg apart.
    found = [
        next(filter(exact.__contains__, (image, image.rpartition(".")[0])), by_stem.get(_stem(image), ""))
        for image in listed.ids
    ]
    return found if all(found) and len(set(found)) == len(found) else None


def _stem(image: str) -> str:
    while is_image(image):
        image = image.removesuffix(PurePosixPath(image).suffix or image)
    return image


def _sizes(image_index: ImageIndex) -> set[tuple[int, int]]:
    """Return the width and height of a few images that are spread over a set."""
    some, sizes = image_index.only(np.array(evenly(len(image_index), _IMAGES_TO_MEASURE), np.int64)), set()
    for item in some.all_items():
        with suppress(OSError, UnreadableImage):
            sizes.add(read_facts(item.read()[0], None)[:2])
    return sizes
