"""The checks of `benchbench data verify`, which examine a copy of a data set without a model."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.source import Source
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warning_texts
from benchbench._core.text import counted, some_of
from benchbench._data.containers.base import UnreadableImage, checksum, reason_of
from benchbench._data.decode.pixels import UnfitImage, check_size, read_image, refusing_truncated_images
from benchbench._data.download import difference_from_official
from benchbench._data.index import ImageIndex, ImageRef, find_twins
from benchbench._metrics.checks import missing_conditions

_IMAGES_AT_ONCE = 256


@dataclass
class VerifyReport:
    """The findings from checking one set."""

    images: int = 0
    problems: list[str] = field(default_factory=list)
    official_archives: list[str] = field(default_factory=list)
    """The archives whose checksum is the published one."""


def verify(image_index: ImageIndex, advance: Callable[[int], None]) -> VerifyReport:
    """Decode every image and check the counts and archives. `advance` reports progress."""
    benchmark, report = image_index.benchmark, VerifyReport()
    _check_archives(image_index, report)
    seen: dict[Condition, list[int]] = {}
    codes: dict[str, int] = {}
    by_checksum: dict[int, list[str]] = {}
    items = _all_items(image_index, report)
    with refusing_truncated_images(), ThreadPoolExecutor() as pool:
        while piece := list(islice(items, _IMAGES_AT_ONCE)):
            for item, found in zip(piece, pool.map(partial(_examine, benchmark.source), piece), strict=True):
                seen.setdefault(item.condition, []).append(codes.setdefault(item.image, len(codes)))
                if isinstance(found, str):
                    report.problems.append(found)
                    continue
                if not benchmark.manifest.images:
                    by_checksum.setdefault(found, []).append(item.image)
            report.images += len(piece)
            advance(len(piece))
    report.problems += [
        *warning_texts(image_index.notices),
        *(files.warning for files in image_index.left_out),
    ]
    report.problems += [
        f"These files are byte-identical, so they count {len(copies)} times: {some_of(copies)}."
        for copies in by_checksum.values()
        if len(copies) > 1
    ]
    report.problems += _count_problems(benchmark, seen, list(codes))
    return report


def _check_archives(image_index: ImageIndex, report: VerifyReport) -> None:
    official = {archive.file: archive for archive in image_index.benchmark.manifest.archives}
    files = {path for item in image_index.containers for path in (item.path, *item.array_files)}
    for path in sorted(files):
        if not (archive := official.get(path.name)) or not path.is_file():
            continue
        if difference := difference_from_official(path, archive):
            report.problems.append(f"{path} is not the official archive of that name: {difference}.")
        elif archive.md5 or archive.sha256:
            report.official_archives.append(path.name)


def _all_items(image_index: ImageIndex, report: VerifyReport) -> Iterator[ImageRef]:
    try:
        yield from image_index.all_items()
    except BenchbenchError as error:
        report.problems.append(str(error))


def _examine(source: Source, item: ImageRef) -> int | str:
    """Return the checksum of an image that decodes, or else a sentence on why it does not."""
    try:
        image, _ = read_image(content := item.read()[0], source.exif_rule, source.bit_depth)
        check_size(image, source.stored_size(item.condition.corruption))
    except UnfitImage as error:
        return str(error.at(item.locate()))
    except (OSError, UnreadableImage) as error:
        return f"Cannot read {item.locate()}: {reason_of(error)}."
    return checksum(content)


def _count_problems(benchmark: Benchmark, seen: dict[Condition, list[int]], ids: list[str]) -> Iterator[str]:
    manifest = benchmark.manifest
    if missing := missing_conditions(benchmark, set(seen)):
        yield f"No images for {counted(len(missing), 'condition')}: {some_of(missing)}."
    if not seen:
        return
    image = np.concatenate(list(seen.values()))
    condition = np.repeat(np.arange(len(seen), dtype=np.int32), [len(images) for images in seen.values()])
    if twins := find_twins(benchmark, condition, image, ids):
        yield f"There are two copies of {ids[image[twins[0]]]}."
    if short := [
        f"{len(images):,}{f' in {key}' if manifest.corruptions else ''}"
        for key, images in seen.items()
        if manifest.images not in (None, len(images))
    ]:
        each = " in each condition" if manifest.corruptions else ""
        yield f"{manifest.title} has {manifest.images:,} images{each}. This copy has {some_of(short)}."
    classes = [name.rpartition("/")[0] for name in ids]
    if empty := sorted(set(benchmark.class_map.shown) - set(classes)):
        yield f"Classes without an image: {some_of(empty)}."
    elif manifest.images_per_class and not short:
        for key, images in seen.items():
            sizes = Counter(classes[code] for code in images)
            if uneven := [
                name for name in benchmark.class_map.shown if sizes[name] != manifest.images_per_class
            ]:
                yield f"Classes without {manifest.images_per_class} images ({key}): {some_of(uneven)}."
