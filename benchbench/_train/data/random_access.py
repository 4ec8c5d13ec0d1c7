"""Access to a listed set's images in any order and from any process, as shuffling needs."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from benchbench._benchmarks.base import Condition
from benchbench._core.errors import BenchbenchError, log
from benchbench._core.text import in_bytes
from benchbench._data.containers.base import UnreadableImage, checksum, read_span, reason_of
from benchbench._data.decode.pixels import UnfitImage, decode
from benchbench._data.index import ImageIndex
from benchbench._options import Exif
from benchbench._results.files import atomic_file

_WHOLE_FILE = -1
_MIN_TO_ANNOUNCE = 10**9


class UndecodableImage(BenchbenchError):
    """The error for an image whose bytes could be read but not decoded."""

    checksum: int
    """The checksum of those bytes."""


@dataclass(frozen=True)
class RandomAccessImages:
    """A set of images, each found by its file, offset and size.

    It holds arrays rather than lists, because reference counting would make every forked worker copy a list.
    """

    paths: pa.Array
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    labels: NDArray[np.int64]
    places: pa.Array
    """What to call each image in a message."""
    side: int | None
    """The side that every image must have, if the set has a fixed size."""
    exif: Exif | None = None
    bit_depth: int | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def image(self, position: int) -> Image.Image:
        """Read and decode the image at `position`."""
        size = int(self.sizes[position])
        path = self.paths[position].as_py().decode(errors="surrogateescape")
        try:
            content, _ = read_span(path, int(self.offsets[position]), None if size == _WHOLE_FILE else size)
        except (OSError, UnreadableImage) as error:
            if isinstance(error, FileNotFoundError) and size != _WHOLE_FILE:
                raise BenchbenchError(
                    f"The archive or the copy that held {self._place(position)} was removed during the run. "
                    "Run the same command again."
                ) from None
            raise unreadable(self._place(position), error) from None
        try:
            return decode(content, self.side, self.exif, self.bit_depth)
        except UnfitImage as error:
            raise error.at(self._place(position)) from None
        except (OSError, UnreadableImage) as error:
            failure = UndecodableImage(*unreadable(self._place(position), error).args)
            failure.checksum = checksum(content)
            raise failure from None

    def _place(self, position: int) -> str:
        return str(self.places[position].as_py().decode(errors="replace"))


def unreadable(place: str, error: OSError | UnreadableImage) -> BenchbenchError:
    """Return the error for an image that training cannot use."""
    return BenchbenchError(f"Cannot read {place}: {reason_of(error)}. Replace the image.")


def _in_place(image_index: ImageIndex) -> list[tuple[str, int, int]] | None:
    """Return each image's file, offset and size, or None if a container cannot be read that way."""
    spans = []
    for container, key in zip(image_index.container.tolist(), image_index.key.tolist(), strict=True):
        if (span := image_index.containers[container].span(key)) is None:
            return None
        spans.append((span.path, span.offset, _WHOLE_FILE if span.size is None else span.size))
    return spans


def copy_if_needed(image_index: ImageIndex, copy: Path) -> list[int] | None:
    """Copy the images' bytes into the flat file `copy`, if their container is slow to read out of order.

    Return each copied image's size, or None if the images can be read in place. Parquet and zip need a copy.
    """
    if _in_place(image_index) is not None:
        return None
    most = sum(
        path.stat().st_size for path in {item.path for item in image_index.containers} if path.is_file()
    )
    if most > _MIN_TO_ANNOUNCE:
        free = in_bytes(shutil.disk_usage(copy.parent.parent).free)
        log.info("Copying about %s to %s (%s free), to shuffle it.", in_bytes(most), copy, free)
    sizes = []
    with atomic_file(copy) as stream:
        for item in image_index.items(np.arange(len(image_index))):
            try:
                sizes.append(stream.write(item.read()[0]))
            except UnreadableImage as error:
                raise unreadable(item.locate(), error) from None
    return sizes


def open_random_access(
    image_index: ImageIndex, copy: Path, copied_sizes: Sequence[int] | None
) -> RandomAccessImages:
    """Open the images in place, or from `copy` if `copy_if_needed` returned their sizes."""
    if copied_sizes is None:
        paths, offsets, sizes = zip(*_in_place(image_index) or (), strict=True)
    else:
        paths, sizes = (str(copy),) * len(copied_sizes), tuple(copied_sizes)
        offsets = (0, *np.cumsum(sizes)[:-1].tolist())
    return RandomAccessImages(
        _as_bytes(paths),
        np.array(offsets, np.int64),
        np.array(sizes, np.int64),
        image_index.labels[image_index.image].astype(np.int64),
        _as_bytes([image_index.locate(entry) for entry in range(len(image_index))]),
        image_index.benchmark.stored_size(Condition()),
    )


def _as_bytes(texts: Sequence[str]) -> pa.Array:
    """Store the texts as bytes, because a file's name need not be valid Unicode."""
    return pa.array([text.encode(errors="surrogateescape") for text in texts], pa.large_binary())
