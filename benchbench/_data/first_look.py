"""A look at a few files of an own set, which shows before a run how they must be decoded and framed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt
from benchbench._core.sizes import size_of
from benchbench._data.containers.base import UnreadableImage
from benchbench._data.containers.torch_dataset import holds_tensors
from benchbench._data.decode.pixels import UnfitImage, read_facts, unread_layers
from benchbench._data.index import ImageIndex, evenly
from benchbench._metrics.checks import range_doubts
from benchbench._options import DataOptions
from benchbench._results.image_facts import ImageFacts, Trait

_FILES = 16
DOUBTS_OF_DECODING = ("pixel-range", "pages")
"""The kinds of doubt that the look raises. They hold for one command, and not for the files as such."""


def examined(image_index: ImageIndex, options: DataOptions) -> ImageIndex:
    """Return an own set's index with its rules of decoding, its usual size and the doubts about its files."""
    benchmark = image_index.benchmark
    if benchmark.is_builtin and not benchmark.is_custom:
        return image_index
    exif = (options.exif or "apply") if benchmark.is_custom else None
    found: dict[str, ImageFacts] = {}
    layered: dict[str, str] = {}
    for image, content in _some_files(image_index):
        # The run reports such a file, after saving the rows before it.
        with suppress(UnreadableImage, UnfitImage):
            found[image] = read_facts(content, exif, options.bit_depth)
            layered |= {image: layers} if (layers := unread_layers(content)) else {}
    sizes = Counter(size_of(facts.height, facts.width) for facts in found.values())
    benchmark = replace(
        benchmark,
        exif=exif,
        bit_depth=options.bit_depth,
        usual_size=next((size for size, count in sizes.items() if 2 * count > len(found)), None),
        holds_tensors=holds_tensors(image_index),
    )
    traits = np.array([facts.traits for facts in found.values()], np.int64)
    doubts = [*range_doubts(traits, list(found).__getitem__), *_layer_doubts(layered)]
    is_turned = bool((traits & Trait.EXIF_APPLIED).any())
    return replace(
        image_index, benchmark=benchmark, notices=[*image_index.notices, *doubts], has_turned_images=is_turned
    )


def _some_files(image_index: ImageIndex) -> Iterator[tuple[str, bytes]]:
    with suppress(BenchbenchError):
        for item in image_index.items(np.array(evenly(len(image_index), _FILES), np.int64)):
            with suppress(OSError, UnreadableImage):
                yield item.image, item.read()[0]


def _layer_doubts(layered: dict[str, str]) -> list[Notice]:
    return [
        doubt(
            "pages",
            f"Its TIFF files hold more than a model is shown: {image} has {layers}. Nothing says whether the "
            "others are channels, slices or frames. Save each image as one RGB or grey page.",
        )
        for image, layers in list(layered.items())[:1]
    ]
