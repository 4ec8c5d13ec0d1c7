"""Listing of the sets that --shift names, and checks of each against its clean set."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from math import isqrt
from pathlib import Path, PurePosixPath

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.geometry import ResizeAndCrop
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET, Shift, shift_named
from benchbench._benchmarks.source import Source
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.sizes import sides, size_of
from benchbench._core.text import some_of
from benchbench._data.containers.base import UnreadableImage, checksum, is_image
from benchbench._data.containers.torch_dataset import TorchDataset
from benchbench._data.decode.pixels import read_facts
from benchbench._data.index import ImageIndex, evenly
from benchbench._data.labels.labeller import NeedsLabels
from benchbench._data.listing import list_images
from benchbench._data.locate import Location, named_location
from benchbench._options import DataOptions, InMemory
from benchbench._results.made_set import MadeSet, read_made_set
from benchbench._results.schema import ModelInfo

_IMAGES_TO_MEASURE = 16
_MIN_IMAGES_TO_COMPARE = 1000
# Sets that were gathered from the web share a few images by accident.
_MAX_COPIED_SHARE, _MAX_COPIES = 0.05, 2


def list_shifts(sets: list[ImageIndex], options: DataOptions) -> list[ImageIndex]:
    """Return the index of each shift. `sets` holds the run's other data sets, the clean one among them."""
    clean, found = _clean_set(sets), []
    originals = _sample_checksums(clean, seed=0)
    for name, source in options.running(options.shifts):
        shift = shift_named(name, clean.benchmark)
        location = named_location(shift, source, DataOptions(split=options.split))
        try:
            # Its files may have the same names as the clean set's, so that set's label file must not serve.
            listed = list_images(shift, location, replace(options, labels=None))
        except NeedsLabels:
            if isinstance(source, InMemory):
                raise
            raise BenchbenchError(
                f"The images of the shift {name} have no labels. A shift does not use {option('labels')}: "
                "sort them into class folders, or put a metadata.csv beside them."
            ) from None
        listed = replace(listed, notices=[*listed.notices, *_copy_notices(clean, originals, listed)])
        found.append(_related_to(clean, listed) if listed.benchmark.manifest.corruptions else listed)
    return found


def list_own_corruptions(custom: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    """List a custom set that holds corruptions, as a shift that has no clean set."""
    listed = list_images(shift_named(OWN_CORRUPTION_SET, custom), location, options)
    note(
        f"{location} is laid out as CORRUPTION/SEVERITY/CLASS, so it is read as a corruption set named "
        f"{OWN_CORRUPTION_SET}."
    ).tell()
    return _related_to(None, listed)


def _clean_set(sets: list[ImageIndex]) -> ImageIndex:
    clean = [found for found in sets if found.benchmark.is_clean]
    clean = [found for found in clean if found.benchmark.source.is_custom] or clean
    if len(clean) > 1:
        names = [found.benchmark.name for found in clean]
        raise BenchbenchError(
            f"A shift could be measured against {' or '.join(names)}. Name one, as in "
            f"{option('benchmarks', names[0])}."
        )
    return clean[0]


def _copy_notices(clean: ImageIndex, originals: list[int], listed: ImageIndex) -> list[Notice]:
    """Return a notice if the shift holds files of the clean set, whose sampled checksums are `originals`."""
    # A corruption may leave a plain picture as it was.
    if listed.benchmark.source.generated:
        return []
    checksums = _sample_checksums(listed, seed=1)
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


def _sample_checksums(image_index: ImageIndex, seed: int) -> list[int]:
    """Return the checksums of a random sample, so large that those of two equal sets share about 100."""
    size = min(len(image_index), max(_MIN_IMAGES_TO_COMPARE, 10 * isqrt(len(image_index))))
    entries = sorted(np.random.default_rng(seed).choice(len(image_index), size, replace=False).tolist())
    return [checksum(content) for _, content in image_index.readable(entries)]


def count_copies(checksums: Collection[int], originals: Collection[int]) -> int:
    """Return how many of the checksums are among the originals."""
    return sum(map(set(originals).__contains__, checksums))


def is_more_than_a_few(copies: int, images: int, seen: float = 1) -> bool:
    """Return whether copies are a real share of `images`. `seen` is the share of the other set compared."""
    return copies / seen > _MAX_COPIED_SHARE * images and (copies > _MAX_COPIES or copies == images)


def _related_to(clean: ImageIndex | None, listed: ImageIndex) -> ImageIndex:
    """Return a corruption set's index, with what its names and sizes show about the clean originals."""
    shift = listed.benchmark
    assert isinstance(shift, Shift)
    originals, notices = None if clean is None else _originals(clean, listed), list(listed.notices)
    sizes, cropped_size = _sizes(listed), None
    # Cropping a second time would change the corruption, so crops are shown as they are stored.
    if len(sizes) == 1 and (clean is None or shift.source.generated or not sizes & _sizes(clean)):
        [(width, height)] = sizes
        cropped_size = size_of(height, width)
    levels = Counter(condition.corruption for condition in shift.source.found)
    if short := [name for name, count in levels.items() if count < len(shift.manifest.severities)]:
        notices.append(
            doubt(
                "missing-files",
                f"Some corruptions lack severities that others have ({some_of(short)}). Each folder of a "
                "corruption and severity counts equally, so those weigh less.",
            )
        )
    related = shift.with_source(is_paired=bool(originals), cropped_size=cropped_size, generated=False)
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
    sizes = set()
    for _, content in image_index.readable(evenly(len(image_index), _IMAGES_TO_MEASURE)):
        with suppress(UnreadableImage):
            sizes.add(read_facts(content, None)[:2])
    return sizes


def with_orientation_doubt(shift: ImageIndex, sets: Sequence[ImageIndex], options: DataOptions) -> ImageIndex:
    """Return a shift's index, in doubt if `data corrupt` left sideways what the clean set turns upright."""
    made = _made_set(shift.benchmark, options)
    is_turned = any(
        found.has_turned_images for found in sets if found.benchmark.name == shift.benchmark.clean
    )
    if not made or made.exif == "apply" or not is_turned:
        return shift
    text = (
        "Its files may have been made without turning the photographs upright, as the clean ones now are. "
        f"Write them again with `data corrupt`, or give this command {option('exif', 'ignore')}."
    )
    return replace(shift, notices=[*shift.notices, doubt("unpaired", text)])


def check_same_crop(shift: Shift, model: ModelInfo, options: DataOptions) -> None:
    """Raise if the clean set would by default be cropped otherwise than the shift's files were.

    Retention would then measure the crop as well as the corruption.
    """
    size = shift.source.cropped_size
    if not (size and shift.has_clean_set and shift.source.own_classes):
        return
    if options.preprocess or options.transform is not None:
        return
    made, clean = _made_set(shift, options), shift.source.clean
    small = clean.small_side(model, None)
    if small and (small == size or not made):
        return  # Small images are corrupted whole.
    theirs, ours = made.resized_as if made else "standard", clean.preprocess_for(None, model)
    made_for = model.model_copy(update={"input_size": size})
    if theirs != ours and _part_shown(clean, made_for, theirs) != _part_shown(clean, model, ours):
        raise BenchbenchError(
            f"The files of {shift.name} {'were' if made else 'seem to have been'} cropped as by "
            f"{option('preprocess', theirs)}, and {model.arch} would see the clean images as by "
            f"{option('preprocess', ours)}. Write them again with `data corrupt --preprocess {ours}`, or "
            f"give this command the {option('preprocess')} that they were made with."
        )


def _made_set(shift: Benchmark, options: DataOptions) -> MadeSet | None:
    source = dict(options.shifts or ()).get(shift.name)
    return read_made_set(source) if isinstance(source, Path) and source.is_dir() else None


def _part_shown(clean: Source, model: ModelInfo, preprocess: str) -> tuple[float, bool]:
    """Return the share of a side that the crop keeps, and whether the longer side loses more."""
    geometry = clean.geometry(model, preprocess)
    if not isinstance(geometry, ResizeAndCrop):
        return 1, False
    share = round(max(sides(geometry.size)) / max(sides(geometry.resize)), 2)
    return share, not (geometry.squash or isinstance(clean.usual_size, int))
