"""Narrowing of sets to some conditions, to a list of ImageNet val images, or to a model's classes."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.sampling import class_of
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import warn
from benchbench._core.text import loosely, some_of, suggestion
from benchbench._core.user_files import content_lines, read_text
from benchbench._data.index import ImageIndex
from benchbench._options import DataOptions
from benchbench._results.schema import Selection, Subset

# Of the sorted val numbers in RobustBench's helper_files/imagenet_test_image_ids.txt, joined by spaces.
_PUBLISHED = {"robustbench": "8bd4ebd803b6119fe1766bcd34925703fe025b5d527d5dda9905e02bcddebd8b"}
_WNID = re.compile(r"\bn[0-9]{8}\b", re.IGNORECASE)
_EXAMPLE = "n01440764/ILSVRC2012_val_00000293.JPEG"
_MAX_HEADER_LINES = 3


def only_chosen_conditions(
    data: dict[Benchmark, ImageIndex], options: DataOptions, unlisted: Sequence[Benchmark] = ()
) -> dict[Benchmark, ImageIndex]:
    """Return the benchmarks narrowed by --corruptions and --severities. Those without severities stay whole.

    `unlisted` are the run's sets that have none of the chosen corruptions.
    """
    graded = [benchmark for benchmark in (*unlisted, *data) if _severities(benchmark)]
    if options.benchmarks and options.corruptions and not any(map(_corruptions, graded)):
        warn(f"{option('corruptions')} is not used: none of the chosen benchmarks has corruptions.")
        if options.severities is None:
            return data
        options = replace(options, corruptions=None)
    if options.benchmarks and not graded:
        warn(f"{option('severities')} is not used: none of the chosen benchmarks has severities.")
        return data
    _check_choice(graded, options)
    narrowed = {}
    for benchmark in (*unlisted, *data):
        if benchmark not in graded:
            narrowed[benchmark] = data[benchmark]
        elif benchmark in unlisted or not (selection := _selection(benchmark, options)):
            warn(f"Left out {benchmark.name}, which has none of the chosen conditions.")
        elif options.corruptions is None and list(selection.severities) == _severities(benchmark):
            narrowed[benchmark] = data[benchmark]
        else:
            chosen, whole = replace(benchmark, selection=selection), data[benchmark]
            narrowed[chosen] = (
                whole if isinstance(chosen, ComputedBenchmark) else _of_conditions(whole, chosen)
            )
    return narrowed


def _corruptions(benchmark: Benchmark) -> list[str]:
    return list(dict.fromkeys(item.corruption for item in benchmark.conditions if item.corruption))


def _severities(benchmark: Benchmark) -> list[int]:
    return sorted({item.severity for item in benchmark.conditions if item.severity is not None})


def _check_choice(graded: list[Benchmark], options: DataOptions) -> None:
    corruptions = list(dict.fromkeys(name for benchmark in graded for name in _corruptions(benchmark)))
    severities = sorted({level for benchmark in graded for level in _severities(benchmark)})
    if not (corruptions if options.corruptions else severities):
        raise BenchbenchError(
            f"{option('corruptions' if options.corruptions else 'severities')} chooses among a benchmark's "
            "corruptions, and none in this run has any. To generate them from the clean set, name "
            f"corruptions in {option('benchmarks')}."
        )
    for name in options.corruptions or ():
        if loosely(name) not in map(loosely, corruptions):
            raise BenchbenchError(
                f"There is no corruption '{name}'.{suggestion(name, corruptions)} This run's are "
                f"{', '.join(corruptions)}."
            )
    for level in options.severities or ():
        if level not in severities:
            raise BenchbenchError(
                f"There is no severity {level}. This run's are {', '.join(map(str, severities))}."
            )


def _selection(benchmark: Benchmark, options: DataOptions) -> Selection | None:
    """Return the part of the user's choice that this benchmark has, in the benchmark's own order."""
    wanted = set(map(loosely, options.corruptions or benchmark.manifest.scored_corruptions))
    kept = [
        item
        for item in benchmark.conditions
        if (item.corruption is None or loosely(item.corruption) in wanted)
        and (options.severities is None or item.severity in options.severities)
    ]
    if not kept:
        return None
    return Selection(
        corruptions=tuple(dict.fromkeys(item.corruption for item in kept if item.corruption)),
        severities=tuple(sorted({item.severity or 0 for item in kept})),
    )


def _of_conditions(image_index: ImageIndex, chosen: Benchmark) -> ImageIndex:
    if image_index.sample:
        raise BenchbenchError(
            f"{image_index.where} is a packed sample of all conditions, so it cannot be narrowed to some. "
            + _use_whole_set()
        )
    codes = {condition: code for code, condition in enumerate(chosen.conditions)}
    new_code = np.array([codes.get(item, -1) for item in image_index.benchmark.conditions], dtype=np.int32)
    kept = image_index.only(np.flatnonzero(new_code[image_index.condition] >= 0))
    if not len(kept):
        raise BenchbenchError(
            f"{image_index.where} has no images of {chosen.selection}. Add them, or choose others."
        )
    return replace(kept, benchmark=chosen, condition=new_code[kept.condition])


def only_val_images_in(sets: list[ImageIndex], name: str, path: Path) -> list[ImageIndex]:
    """Narrow the sets made from ImageNet val to the images in the file of --subset. Others stay whole."""
    classes = _read_list(path)
    digest = hashlib.sha256(" ".join(map(str, sorted(classes))).encode()).hexdigest()
    subset = Subset(name=name, listed=len(classes), official=digest == _PUBLISHED[name])
    whole = [found for found in sets if not found.benchmark.source.shows_val_images]
    names = " or ".join(found.benchmark.name for found in whole)
    if whole and len(whole) == len(sets):
        raise BenchbenchError(
            f"{option('subset')} lists ImageNet val images, which are not in {names}. Leave it out."
        )
    if whole:
        warn(f"{option('subset')} lists ImageNet val images, so it does not narrow {names}.")
    return [found if found in whole else _of_list(found, subset, classes, path) for found in sets]


def _read_list(path: Path) -> dict[int, str | None]:
    """Return the numbers of the listed val images, each with its wnid where the list gives one."""
    classes: dict[int, str | None] = {}
    for count, (line_number, line) in enumerate(content_lines(read_text(path, "list of images")).items()):
        number, wnid = val_number(line), _WNID.search(line)
        is_header = number is None and not classes and not wnid and count < _MAX_HEADER_LINES
        if is_header:
            continue
        if number is None or line.lower().count("ilsvrc2012_val_") > 1:
            raise BenchbenchError(
                f"Line {line_number} of {path} does not name one val image: {line[:80]}. "
                f"Write one a line, as in {_EXAMPLE}."
            )
        classes[number] = wnid[0].lower() if wnid else None
    if not classes:
        raise BenchbenchError(f"{path} names no val image. Write one a line, as in {_EXAMPLE}.")
    return classes


def _of_list(
    image_index: ImageIndex, subset: Subset, classes: dict[int, str | None], path: Path
) -> ImageIndex:
    if image_index.sample and image_index.benchmark.source.subset != subset:
        raise BenchbenchError(
            f"{image_index.where} is a packed sample, drawn without this list. Give {option('subset')} the "
            "whole set."
        )

    def is_listed(image: str) -> bool:
        if (number := val_number(image)) not in classes:
            return False
        if (wnid := classes[number or 0]) not in (None, class_of(image)):
            raise BenchbenchError(
                f"{image_index.where} has {image}, which {path} puts in {wnid}. Check the labels of both."
            )
        return True

    benchmark = image_index.benchmark.with_source(subset=subset)
    # The extra corruptions, which come last, have no errors on the subset to divide by.
    known = set(benchmark.conditions)
    narrowed = image_index.with_images(is_listed)
    narrowed = replace(narrowed.only(np.flatnonzero(narrowed.condition < len(known))), benchmark=benchmark)
    if not len(narrowed):
        raise BenchbenchError(
            f"None of the images in {path} is in {image_index.where}. Use a copy that keeps val's file names."
        )
    return narrowed


def only_classes(image_index: ImageIndex, classes: tuple[str, ...]) -> ImageIndex:
    """Narrow a set to the classes of a head for part of ImageNet, such as ImageNet-100."""
    if image_index.sample:
        raise BenchbenchError(
            f"{image_index.where} is a packed sample of all classes, and the model has only {len(classes):,} "
            f"of them. {_use_whole_set()}"
        )
    kept = set(classes)
    narrowed = image_index.with_images(lambda image: class_of(image) in kept)
    if not len(narrowed):
        raise BenchbenchError(
            f"{image_index.where} has no image of the model's classes ({some_of(classes, 3)}). Check the "
            f"data and {option('head_classes')}."
        )
    return replace(narrowed, benchmark=replace(image_index.benchmark, class_subset=classes))


def _use_whole_set() -> str:
    return f"Give the whole set, and add {option('quick', True)} or {option('sample')} for a short run."
