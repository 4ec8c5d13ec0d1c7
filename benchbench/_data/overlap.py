"""Images that two sets have in common, byte for byte, though one should be new to the model."""

from collections.abc import Collection
from contextlib import suppress
from math import isqrt

import numpy as np

from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.index import ImageIndex

# Sets that were gathered from the web share a few images by accident.
_MAX_SHARE, _MAX_COUNT = 0.05, 2
_MIN_SAMPLE = 1000


def is_more_than_a_few(copies: int, images: int, seen: float = 1) -> bool:
    """Return whether copies are a real share of `images`. `seen` is the share of the other set compared."""
    return copies / seen > _MAX_SHARE * images and (copies > _MAX_COUNT or copies == images)


def count_copies(checksums: Collection[int], originals: Collection[int]) -> int:
    """Return how many of the checksums are among the originals."""
    return sum(map(set(originals).__contains__, checksums))


def sample_checksums(image_index: ImageIndex, seed: int) -> list[int]:
    """Return the checksums of a random sample, so large that those of two equal sets share about 100."""
    size = min(len(image_index), max(_MIN_SAMPLE, 10 * isqrt(len(image_index))))
    entries = np.sort(np.random.default_rng(seed).choice(len(image_index), size, replace=False))
    found = []
    for item in image_index.items(entries):
        with suppress(OSError, UnreadableImage):
            found.append(checksum(item.read()[0]))
    return found
