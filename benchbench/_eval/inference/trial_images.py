"""The few images of a run on which a model's configurations, its device and its speed-ups are tried."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.geometry import Geometry
from benchbench._core.errors import BenchbenchError
from benchbench._data.containers.base import UnreadableImage
from benchbench._data.decode.pixels import Pixels, decode, to_pixels
from benchbench._data.index import ImageIndex, ImageRef, evenly

# These corruptions are avoided, because a wrong normalisation can undo them and so score better.
_CHANGES_TONE = ("brightness", "contrast", "fog", "fog_3d", "frost", "snow", "saturate", "flash", "low_light")


class LabelledImage(NamedTuple):
    """An encoded image file with its condition and label."""

    condition: Condition
    content: bytes
    label: int


def labelled_sample(image_index: ImageIndex, count: int) -> list[LabelledImage]:
    """Return up to `count` readable images, clean or nearly so, of different photographs and shuffled."""
    sample = []
    for item in sorted(_spread(image_index, count), key=lambda item: item.image):
        with suppress(OSError, UnreadableImage):
            content = item.read()[0]
            decode(content, image_index.benchmark.stored_size(item.condition))
            sample.append(LabelledImage(item.condition, content, item.label))
    return [sample[index] for index in np.random.default_rng(0).permutation(len(sample))]


def _is_mild(condition: Condition) -> bool:
    return condition.corruption not in _CHANGES_TONE and (condition.severity or 1) == 1


def _spread(image_index: ImageIndex, count: int) -> list[ImageRef]:
    is_mild = np.array([_is_mild(condition) for condition in image_index.benchmark.conditions])
    mild = np.flatnonzero(is_mild[image_index.condition])
    # Images are ranked by id, so that every copy of the data gives the same sample.
    rank = np.argsort(np.argsort(np.array(image_index.ids, dtype=object)))[image_index.image[mild]]
    order = np.lexsort((image_index.condition[mild], rank))
    _, starts, copies = np.unique(rank[order], return_index=True, return_counts=True)
    chosen = [starts[image] + turn % copies[image] for turn, image in enumerate(evenly(len(starts), count))]
    return list(image_index.items(np.sort(mild[order[chosen]])))


def sample_pixels(
    image_index: ImageIndex, framing: Callable[[Condition], Geometry], count: int
) -> list[Pixels]:
    """Return up to `count` readable images, spread over a data set, as the model will see them."""
    found = []
    # Damage is ignored here. The evaluation reports it, after saving the rows before it.
    with suppress(BenchbenchError):
        for item in image_index.items(np.array(evenly(len(image_index), count), dtype=np.int64)):
            with suppress(OSError, UnreadableImage):
                found.append(to_pixels(item.read()[0], framing(item.condition)))
    return found
