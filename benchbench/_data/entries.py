"""Telling names in a folder or an archive apart, as people really keep them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from benchbench._errors import BenchbenchError

_IMAGE_SUFFIXES = (".jpeg", ".jpg", ".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".gif", ".jfif")
_PACKED_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|zip|parquet|rar|7z)$", re.IGNORECASE)
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "lost+found"}


@dataclass(frozen=True)
class Entries:
    folders: list[str]
    files: list[str]


def is_clutter(name: str) -> bool:
    """What operating systems and editors leave behind."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_packed(name: str) -> bool:
    """Whether the name promises an archive or a table. Only the content says which."""
    return bool(_PACKED_SUFFIX.search(name))


def unpacked_name(name: str) -> str:
    return _PACKED_SUFFIX.sub("", name)


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def split_member(path: str) -> tuple[str, str] | None:
    """An archive member's folder and name. None for clutter."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return ("/".join(parts[:-1]), parts[-1]) if parts and not any(map(is_clutter, parts)) else None


def read_entries(folder: Path) -> Entries:
    """Sorted names, without clutter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not is_clutter(entry.name):
                    (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise BenchbenchError(
            f"Cannot list {error.filename or folder}: {error.strerror}. Check the path and its permissions."
        ) from None
    return Entries(sorted(folders), sorted(files))
