"""Narrowing of a set to the classes of a head for part of ImageNet, such as ImageNet-100."""

from dataclasses import replace

from benchbench._benchmarks.sampling import class_of
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import some_of
from benchbench._data.index import ImageIndex


def of_classes(image_index: ImageIndex, classes: tuple[str, ...]) -> ImageIndex:
    """Return the index of only these classes' images, with a benchmark that records the choice."""
    if image_index.sample:
        raise BenchbenchError(
            f"{image_index.where} is a packed sample of all classes, and the model has only {len(classes):,} "
            "of them. Give the whole set, and add --quick or --sample for a short run."
        )
    kept = set(classes)
    narrowed = image_index.with_images(lambda image: class_of(image) in kept)
    if not len(narrowed):
        raise BenchbenchError(
            f"{image_index.where} has no image of the model's classes ({some_of(classes, 3)}). Check the "
            "data and --head-classes."
        )
    return replace(narrowed, benchmark=replace(image_index.benchmark, class_subset=classes))
