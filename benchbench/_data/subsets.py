"""--subset: a published list of val images, which serves every set that shows them."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchbench._benchmarks.sampling import class_of
from benchbench._benchmarks.table import val_number
from benchbench._data.catalogue import Catalogue
from benchbench._errors import BenchbenchError, log
from benchbench._results.schema import Subset
from benchbench._text_files import content_lines, read_text

# Of the sorted val numbers in RobustBench's helper_files/imagenet_test_image_ids.txt, joined by spaces.
_PUBLISHED = {"robustbench": "8bd4ebd803b6119fe1766bcd34925703fe025b5d527d5dda9905e02bcddebd8b"}
_WNID = re.compile(r"\bn[0-9]{8}\b", re.IGNORECASE)
_EXAMPLE = "n01440764/ILSVRC2012_val_00000293.JPEG"
_MOST_HEADER_LINES = 3


def on_subset(catalogues: list[Catalogue], name: str, path: Path) -> list[Catalogue]:
    """Sets of other photographs stay whole."""
    classes = _read_list(path)
    digest = hashlib.sha256(" ".join(map(str, sorted(classes))).encode()).hexdigest()
    subset = Subset(name=name, listed=len(classes), official=digest == _PUBLISHED[name])
    if whole := [item.benchmark.name for item in catalogues if not item.benchmark.shows_val_images]:
        if len(whole) == len(catalogues):
            raise BenchbenchError(
                f"--subset lists ImageNet val images, which are not in {' or '.join(whole)}. Leave it out."
            )
        log.warning("--subset lists ImageNet val images, so it does not narrow %s.", " or ".join(whole))
    return [
        _narrowed(item, subset, classes, path) if item.benchmark.shows_val_images else item
        for item in catalogues
    ]


def _read_list(path: Path) -> dict[int, str | None]:
    """Val numbers, each with its wnid where the list gives one."""
    classes: dict[int, str | None] = {}
    for count, line in enumerate(content_lines(read_text(path, "list of images"))):
        number, wnid = val_number(line.text), _WNID.search(line.text)
        is_header = number is None and not classes and not wnid and count < _MOST_HEADER_LINES
        if is_header:
            continue
        if number is None or line.text.lower().count("ilsvrc2012_val_") > 1:
            raise BenchbenchError(
                f"Line {line.number} of {path} does not name one val image: {line.text[:80]}. "
                f"Write one a line, as in {_EXAMPLE}."
            )
        classes[number] = wnid[0].lower() if wnid else None
    if not classes:
        raise BenchbenchError(f"{path} names no val image. Write one a line, as in {_EXAMPLE}.")
    return classes


def _narrowed(catalogue: Catalogue, subset: Subset, classes: dict[int, str | None], path: Path) -> Catalogue:
    if catalogue.sample and catalogue.benchmark.subset != subset:
        raise BenchbenchError(
            f"{catalogue.where} is a packed sample, drawn without this list. Give --subset the whole set."
        )

    def is_listed(image: str) -> bool:
        if (number := val_number(image)) not in classes:
            return False
        if (wnid := classes[number or 0]) not in (None, class_of(image)):
            raise BenchbenchError(
                f"{catalogue.where} has {image}, which {path} puts in {wnid}. Check the labels of both."
            )
        return True

    benchmark = replace(catalogue.benchmark, subset=subset)
    # The extra corruptions, which come last, have no errors on the subset to divide by.
    known = set(benchmark.conditions)
    narrowed = catalogue.with_images(is_listed, sorted(classes.items()))
    narrowed = replace(
        narrowed.only(np.flatnonzero(narrowed.condition < len(known))),
        benchmark=benchmark,
        streams=[
            stream.keeping(lambda condition, _: condition in known, subset.name)
            for stream in narrowed.streams
        ],
    )
    if not len(narrowed) and not narrowed.streams:
        raise BenchbenchError(
            f"None of the images in {path} is in {catalogue.where}. Use a copy that keeps val's file names."
        )
    return narrowed
