"""Reading a folder as people really keep it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from benchbench._errors import BenchbenchError

IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".gif", ".jfif")
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".zip")
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "lost+found"}


@dataclass(frozen=True)
class Entries:
    folders: list[str]
    files: list[str]

    @property
    def images(self) -> list[str]:
        return [name for name in self.files if name.lower().endswith(IMAGE_SUFFIXES)]


def read_entries(folder: Path) -> Entries:
    """Sorted names, without what operating systems and editors leave behind."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in _SYSTEM_FOLDERS:
                    (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise BenchbenchError(
            f"Cannot list {folder}: {error.strerror}. Check the path and its permissions."
        ) from None
    return Entries(sorted(folders), sorted(files))


def loosely(name: str) -> str:
    """ImageNet-C, imagenet_c and imagenetc are one name."""
    return re.sub(r"[-_ ]", "", name).lower()
