"""Decoding of many files into the rows of given arrays. Worker processes import it, so it imports little."""

import io
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchbench._benchmarks.geometry import Geometry, PreCropped
from benchbench._data.containers.base import Read, UnreadableImage, reason_of
from benchbench._data.decode.pixels import Pixels, UnfitImage, decode, decode_for, framed, row_checksum
from benchbench._results.image_facts import ImageFacts

try:
    import simplejpeg
except (ImportError, ValueError):  # It has no wheel for this Python, or one built for another NumPy.
    simplejpeg = None

_PLAIN_JPEGS = {("YCbCr", "420"), ("YCbCr", "422"), ("YCbCr", "444"), ("Gray", "Gray")}

FILE_FACTS = np.dtype(
    [("checksum", "i8"), ("stamp", "i8"), ("width", "i4"), ("height", "i4"), ("traits", "i1")]
)
"""What decoding learns about a file. Each field is a column of its rows."""

File = tuple[Read, Sequence[Geometry]]
"""An image's reader, and its geometry for each array."""


class Region(NamedTuple):
    """Where an array of images lies in a block of memory."""

    start: int
    shape: tuple[int, ...]
    dtype: type[np.generic]

    @property
    def end(self) -> int:
        """The position after its last byte."""
        return self.start + math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def image(self, position: int) -> "Region":
        """Return the region of just one image."""
        before = self._replace(shape=(position, *self.shape[1:]))
        return Region(before.end, (1, *self.shape[1:]), self.dtype)

    def of(self, memory: Any) -> Pixels:
        """Return the array, as a view of the memory."""
        return np.ndarray(self.shape, self.dtype, memory, self.start)


@dataclass
class Decoded:
    """What decoding some files found. Each is known by its position among them."""

    facts: NDArray[np.void]
    unreadable: dict[int, str] = field(default_factory=dict)
    """Why each unreadable file failed. Its pixels and facts mean nothing."""
    unfit: tuple[int, UnfitImage] | None = None
    """The file at which decoding stopped, and the reason."""
    read_seconds: float = 0.0
    seconds: float = 0.0

    def replace(self, position: int, alone: "Decoded") -> None:
        """Take over the outcome of decoding one of the files alone."""
        self.facts[position] = alone.facts[0]
        self.unreadable.pop(position, None)
        if alone.unreadable:
            self.unreadable[position] = alone.unreadable[0]
        self.unfit = self.unfit or (alone.unfit and (position, alone.unfit[1]))


def decode_into(arrays: Sequence[Pixels], files: Sequence[File]) -> Decoded:
    """Decode each file once, and write it into its row of each array under that array's geometry."""
    done, started = Decoded(np.zeros(len(files), FILE_FACTS)), time.perf_counter()
    for position, (read, geometries) in enumerate(files):
        try:
            before = time.perf_counter()
            content, version = read()
            done.read_seconds += time.perf_counter() - before
            facts = _frame(content, geometries, [array[position] for array in arrays])
        except (OSError, UnreadableImage) as error:
            done.unreadable[position] = reason_of(error)
        except UnfitImage as error:
            done.unfit = position, error
            break
        else:
            done.facts[position] = row_checksum(content, facts), version, *facts
    done.seconds = time.perf_counter() - started
    return done


def _frame(content: bytes, geometries: Sequence[Geometry], frames: list[Pixels]) -> ImageFacts:
    image = facts = None
    for geometry, frame in zip(geometries, frames, strict=True):
        is_as_stored = isinstance(geometry, PreCropped) and geometry.size == geometry.stored
        if is_as_stored and not geometry.exif and _decode_in_place(content, frame):
            continue
        if image is None:
            image, facts = decode_for(content, geometry)
        frame[...] = framed(image, geometry)
    return facts or ImageFacts(*frames[0].shape[1::-1])


def _decode_in_place(content: bytes, frame: Pixels) -> bool:
    """Decode with simplejpeg, twice as fast as Pillow. Return False for any but a plain, sound JPEG."""
    if simplejpeg is None:
        return False
    try:
        height, width, *kind = simplejpeg.decode_jpeg_header(content)
        if (height, width) != frame.shape[:2] or tuple(kind) not in _PLAIN_JPEGS or not _matches_pillow():
            return False
        simplejpeg.decode_jpeg(content, buffer=frame, strict=True)
    except (ValueError, KeyError, IndexError):
        return False
    return True


@cache
def _matches_pillow() -> bool:
    """Return whether simplejpeg gives Pillow's pixels. A Pillow built on another libjpeg may not."""
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    for image, subsampling in ((noise, 0), (noise, 1), (noise, 2), (noise.convert("L"), 0)):
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85, subsampling=subsampling)
        if not np.array_equal(simplejpeg.decode_jpeg(file.getvalue()), np.asarray(decode(file.getvalue()))):
            return False
    return True
