"""A guard against resizing images that their Dataset has already made ready for the model."""

from collections.abc import Iterable
from dataclasses import replace

from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, assumption
from benchbench._core.sizes import Size
from benchbench._data.in_memory.torch_dataset import TorchDataset
from benchbench._data.index import ImageIndex
from benchbench._options import Options


def _datasets(image_index: ImageIndex) -> list[TorchDataset]:
    return [container for container in image_index.containers if isinstance(container, TorchDataset)]


def _tensor_sizes(image_index: ImageIndex) -> set[Size | None]:
    """Return the sizes of an own set's float tensors. None stands for any other image."""
    found = _datasets(image_index) if image_index.benchmark.is_custom else []
    return {size for dataset in found for size in dataset.tensor_sizes} or {None}


def holds_tensors(image_index: ImageIndex) -> bool:
    """Return whether an own set is a Dataset of float tensors."""
    return None not in _tensor_sizes(image_index)


def without_second_resize(options: Options, sets: Iterable[ImageIndex], *, is_live_module: bool) -> Options:
    """Return the options with --preprocess none, if the Datasets' images are ready for the model.

    They are if a Dataset's transform resizes them. They also are if they are tensors of one size, and go to
    a module whose size nobody has stated.
    """
    sets = list(sets)
    sizes = {size for found in sets for size in _tensor_sizes(found)}
    is_open = is_live_module and not (options.model.input_size or options.data.transform is not None)
    is_unstated = options.data.preprocess in (None, "standard")
    if is_open and is_unstated and len(sizes) == 1 and None not in sizes:
        return replace(options, data=replace(options.data, preprocess="none"))
    resized = [found for found in sets if any(dataset.resizes for dataset in _datasets(found))]
    if not resized or not is_unstated:
        return options
    if options.data.transform is not None:
        raise BenchbenchError(
            f"{resized[0].where} resizes its images itself, and --transform would do so again. Keep one."
        )
    for other in (found for found in sets if found not in resized):
        if not any(map(other.benchmark.stored_size, other.benchmark.conditions)):
            raise BenchbenchError(
                f"{resized[0].where} resizes its images itself, and {other.where} would be resized in "
                "another way. Give the data set no transform, and pass yours as transform=, which applies "
                "to all sets alike."
            )
    return replace(options, data=replace(options.data, preprocess="none"))


def rounding_assumptions(image_index: ImageIndex) -> list[Notice]:
    """Return a sentence if a Dataset's floats were not exactly those of 8-bit images."""
    assumed = assumption(
        f"Assumed that the values of {image_index.where} may be rounded to 256 levels, which can change a "
        "close prediction. To avoid that, give PIL images, and pass the steps that follow as transform=."
    )
    return [assumed] if any(dataset.is_rounded for dataset in _datasets(image_index)) else []
