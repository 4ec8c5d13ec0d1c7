"""Access to a split's images in any order and from any process, as shuffling needs.

Checksums of their bytes let a run notice changed images before it resumes.
"""

import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image

from benchbench._core.errors import BenchbenchError, log
from benchbench._core.text import in_bytes
from benchbench._data.containers.base import UnreadableImage, checksum, read_span, reason_of
from benchbench._data.decode.pixels import UnfitImage, decode
from benchbench._data.index import ImageIndex, ImageRef
from benchbench._options import Exif
from benchbench._results.files import atomic_file, explaining_write_errors

_WHOLE_FILE = -1
_BYTES_TO_ANNOUNCE = 10**9

_UNDECODABLE_FOLDER = ".benchbench-undecodable"
_THREADS = 8
_BATCH = 256
_IMAGES_TO_ANNOUNCE = 100_000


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
            raise _unreadable(self._place(position), error) from None
        try:
            return decode(content, self.side, self.exif, self.bit_depth)
        except UnfitImage as error:
            raise error.at(self._place(position)) from None
        except (OSError, UnreadableImage) as error:
            failure = UndecodableImage(*_unreadable(self._place(position), error).args)
            failure.checksum = checksum(content)
            raise failure from None

    def _place(self, position: int) -> str:
        return str(self.places[position].as_py().decode(errors="replace"))


def _unreadable(place: str, error: OSError | UnreadableImage) -> BenchbenchError:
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
    if most > _BYTES_TO_ANNOUNCE:
        free = in_bytes(shutil.disk_usage(copy.parent.parent).free)
        log.info("Copying about %s to %s (%s free), to shuffle it.", in_bytes(most), copy, free)
    sizes = []
    with atomic_file(copy) as stream:
        for item in image_index.items(np.arange(len(image_index))):
            try:
                sizes.append(stream.write(item.read()[0]))
            except UnreadableImage as error:
                raise _unreadable(item.locate(), error) from None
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
        image_index.benchmark.source.stored_size(),
    )


def _as_bytes(texts: Sequence[str]) -> pa.Array:
    """Store the texts as bytes, because a file's name need not be valid Unicode."""
    return pa.array([text.encode(errors="surrogateescape") for text in texts], pa.large_binary())


@dataclass(frozen=True, eq=False)
class ImageChecksums:
    """A record of what one split's images contained when a run read them."""

    listing: int
    """A digest of the images' ids and labels."""
    stamps: int
    """A digest of the files' sizes, inodes and times. While it is unchanged, no image is read again."""
    contents: NDArray[np.int64]
    """The checksum of each image's bytes, in the listing's order."""

    @classmethod
    def of(cls, image_index: ImageIndex, earlier: Self | None) -> Self:
        """Return the images' current checksums, reusing `earlier` if no file has been touched since."""
        listing = image_index.digest()
        # Taken before the bytes, so that a file that changes in between is read again the next time.
        found = [image_index.file_version(entry) for entry in range(len(image_index))]
        stamps = checksum(ascii(found).encode())
        if earlier and (earlier.listing, earlier.stamps) == (listing, stamps) and None not in found:
            return earlier
        if len(image_index) >= _IMAGES_TO_ANNOUNCE:
            log.info("Reading %s images once, to record their checksums.", f"{len(image_index):,}")
        items = image_index.items(np.arange(len(image_index)))
        contents: list[int] = []
        with ThreadPoolExecutor(_THREADS) as pool:
            while batch := list(islice(items, _BATCH)):
                contents += pool.map(_checksum_of, batch)
        return cls(listing, stamps, np.array(contents, np.int64))

    def is_same(self, other: Self) -> bool:
        """Return whether both have the same ids, labels and bytes."""
        return self.listing == other.listing and np.array_equal(self.contents, other.contents)

    def state(self) -> dict[str, Any]:
        """Return the checksums in the form that the checkpoint stores."""
        return {"listing": self.listing, "stamps": self.stamps, "contents": torch.from_numpy(self.contents)}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Self:
        """Rebuild the checksums from what `state` returned."""
        # A copy, so that nothing keeps the checkpoint's file mapped.
        return cls(state["listing"], state["stamps"], state["contents"].numpy().copy())


def _checksum_of(item: ImageRef) -> int:
    try:
        return checksum(item.read()[0])
    except (OSError, UnreadableImage) as error:
        raise _unreadable(item.locate(), error) from None


@contextmanager
def recording_undecodable(folder: Path) -> Iterator[None]:
    """Record the checksum of an undecodable image that stops the run.

    Nothing was learnt from that image, so the user may replace it and resume.
    """
    try:
        yield
    except UndecodableImage as error:
        file = folder / _UNDECODABLE_FOLDER / str(error.checksum)
        with explaining_write_errors(file):
            file.parent.mkdir(exist_ok=True)
            file.touch()
        raise


def was_undecodable(folder: Path, image_checksum: int) -> bool:
    """Return whether an image with this checksum once stopped the run in `folder`."""
    return (folder / _UNDECODABLE_FOLDER / str(image_checksum)).exists()
