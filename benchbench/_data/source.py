"""The images of one condition: their ids, labels and bytes."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ImageList:
    """Sorted by id. Conditions that list the same files share one of these."""

    ids: list[str]
    files: list[str]
    labels: NDArray[np.int32]


@dataclass(frozen=True)
class FolderSource:
    folder: Path
    images: ImageList

    def __len__(self) -> int:
        return len(self.images.ids)

    def path(self, position: int) -> str:
        return f"{self.folder}{os.sep}{self.images.files[position]}"

    def read(self, position: int) -> tuple[bytes, int]:
        """The file's bytes, and its stamp from before they were read."""
        with open(self.path(position), "rb", buffering=0) as file:  # noqa: PTH123 - millions of calls
            stamp = _stamp(os.fstat(file.fileno()))
            return file.read(), stamp

    def is_unchanged(self, position: int, known_checksum: int, known_stamp: int) -> bool:
        """Whether the file still has those bytes. As in git, an untouched file is not read again."""
        try:
            if _stamp(os.stat(self.path(position))) == known_stamp:  # noqa: PTH116
                return True
            return checksum(self.read(position)[0]) == known_checksum
        except OSError:
            return False


def checksum(content: bytes) -> int:
    """XXH3-64, as the signed integer that Parquet readers keep exact."""
    return int.from_bytes(xxhash.xxh3_64_digest(content), "big", signed=True)


def _stamp(status: os.stat_result) -> int:
    # ctime moves even when a copy restores mtime.
    return checksum(b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
