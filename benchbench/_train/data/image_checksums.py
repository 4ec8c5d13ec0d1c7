"""Checksums of the images' bytes, by which a run notices changed images before it resumes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from benchbench._core.errors import log
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.index import ImageIndex, ImageRef
from benchbench._results.files import explaining_write_errors
from benchbench._train.data.random_access import UndecodableImage, unreadable

_UNDECODABLE_FOLDER = ".benchbench-undecodable"
_THREADS = 8
_BATCH = 256
_MIN_TO_ANNOUNCE = 100_000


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
        found = [image_index.stamp(entry) for entry in range(len(image_index))]
        stamps = checksum(ascii(found).encode())
        if earlier and (earlier.listing, earlier.stamps) == (listing, stamps) and None not in found:
            return earlier
        if len(image_index) >= _MIN_TO_ANNOUNCE:
            log.info("Reading %s images once, to record their checksums.", f"{len(image_index):,}")
        items = image_index.items(np.arange(len(image_index)))
        contents: list[int] = []
        with ThreadPoolExecutor(_THREADS) as pool:
            while batch := list(islice(items, _BATCH)):
                try:
                    checksums = pool.map(_checksum_of, batch)
                except RuntimeError:  # No thread can start, as under a container's limit on processes.
                    checksums = map(_checksum_of, batch)
                contents += checksums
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
        raise unreadable(item.locate(), error) from None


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
