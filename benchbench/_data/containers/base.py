"""`Container`, the interface to a folder, archive or table, and the rules for file names.

A container numbers its files, called members, and reads their bytes on request. A version is a number
that stays the same while a file does, so that an unchanged file need not be read again. A sidecar is
WebDataset's label file: 001.cls beside 001.jpg.
"""

import io
import os
import re
import stat
import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import filterfalse
from pathlib import Path
from types import FunctionType
from typing import IO, NamedTuple

import xxhash

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import Notice
from benchbench._core.text import in_bytes
from benchbench._data import limits

_IMAGE_SUFFIXES = (
    *(".jpeg", ".jpg", ".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".gif", ".jfif"),
    *(".jpe", ".mpo", ".apng", ".dib", ".pbm", ".pnm", ".pfm", ".tga", ".qoi", ".pcx", ".sgi", ".ras"),
    *(".avif", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
    # Pillow reads these only with a plug-in. Without one they are unreadable, which is better than ignored.
    *(".heic", ".heif", ".hif", ".jxl"),
)
_ANNOTATION = re.compile(
    r"\.(txt|text|md|rst|html?|pdf|docx?|rtf|odt|tex|bib|cff|log|nfo|url|lnk"
    r"|csv|tsv|xlsx?|ods|xml|json|jsonl|ndjson|geojson|ya?ml|toml|ini|cfg|conf|db|sqlite3?"
    r"|cls|class|lst|list|names|labels?|caption|pts|xmp|aae|idx|index|cache|lock|dvc|torrent"
    r"|md5|sha[0-9]*|(md5|sha[0-9]*)sums?|sfv|crc|sig|asc|py|pyc|ipynb|sh|bat|ps1|m|r)(\.(gz|bz2|xz))?$"
    r"|^(readme|licen[cs]e|copying|copyright|notice|authors|citation|changelog|version|manifest|makefile"
    r"|dockerfile|(md5|sha[0-9]*|check)sums?|labels|classes|_success|icon\r)([_-][a-z-]+)?$"
    r"|:zone\.identifier$|devkit",
    re.IGNORECASE,
)
_PACKED_SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|zip|parquet|arrow|rar|7z)$", re.IGNORECASE)
BOX_ANNOTATIONS = "val_annotations.txt"
"""Tiny ImageNet's label file, which has no heading and gives a bounding box after each label."""
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv", BOX_ANNOTATIONS)
STATE_FILE, INFO_FILE = "state.json", "dataset_info.json"
"""What Hugging Face's `save_to_disk` writes. The first lists the Arrow files, so it stands for them."""
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "lost+found"}


class FolderEntries(NamedTuple):
    """The names in one folder."""

    folders: list[str]
    files: list[str]
    special: set[str]
    """The files that are pipes, sockets or devices. Opening one may block."""


def is_clutter(name: str) -> bool:
    """Return whether a name is hidden, or is a folder that operating systems leave behind."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    """Return whether a name has the extension of an image format."""
    return name.lower().endswith(_IMAGE_SUFFIXES)


def is_annotation(name: str) -> bool:
    """Return whether the name is that of a text, table, script or checksum, which is never an image."""
    return bool(_ANNOTATION.search(name)) or is_metadata(name)


def is_packed(name: str) -> bool:
    """Return whether a name has the extension of an archive or a table."""
    return bool(_PACKED_SUFFIX.search(name)) and not is_metadata(name.rpartition("/")[2])


def is_table_file(name: str) -> bool:
    """Return whether a name has the extension of a table that may hold images."""
    return name.lower().endswith((".parquet", ".arrow")) and is_packed(name)


def is_metadata(name: str) -> bool:
    """Return whether a name is that of the label file in an export, such as imagefolder's."""
    return name.lower() in METADATA_NAMES


def is_sidecar(name: str) -> bool:
    """Return whether a name is that of a WebDataset label file."""
    return name.lower().endswith((".cls", ".class"))


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote a Dataset into this folder."""
    return (folder / STATE_FILE).is_file() and (folder / INFO_FILE).is_file()


def sample_key(folder: str, name: str) -> str:
    """Return the path without its last extension, which an image shares with its sidecar."""
    return joined(folder, name.rpartition(".")[0])


def unpacked_name(name: str) -> str:
    """Return a name without the extension of an archive or a table."""
    return _PACKED_SUFFIX.sub("", name)


def joined(*parts: str) -> str:
    """Return the parts that are not empty, joined by slashes."""
    return "/".join(filter(None, parts))


def split_member(path: str) -> tuple[str, str] | None:
    """Return the folder and name of an archive member, or None for a hidden or system file."""
    folder, _, name = path.replace("\\", "/").rpartition("/")
    if name in ("", ".", ".."):
        folder, _, name = (_member_folder(folder) or "").rpartition("/")
    above = _member_folder(folder)
    return None if above is None or not name or is_clutter(name) else (above, name)


@lru_cache(1024)
def _member_folder(path: str) -> str | None:
    parts = [part for part in path.split("/") if part not in ("", ".", "..")]
    return None if any(map(is_clutter, parts)) else "/".join(parts)


def read_entries(folder: Path | str) -> FolderEntries:
    """Return a folder's entries in sorted order, without hidden and system files."""
    folders: list[str] = []
    files: list[str] = []
    special: set[str] = set()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                # This is is_clutter, without a call for each of millions of files.
                if (name := entry.name)[0] == "." or name in _SYSTEM_FOLDERS:
                    continue
                # The listing itself gives an entry's type, so neither question costs a system call.
                if entry.is_file():
                    files.append(name)
                elif entry.is_dir():
                    folders.append(name)
                else:
                    files.append(name)
                    if Path(entry).exists():
                        special.add(name)
    except OSError as error:
        raise BenchbenchError(
            f"Cannot list {error.filename or folder}: {error.strerror}. Check the path and its permissions."
        ) from None
    return FolderEntries(sorted(folders), sorted(files), special)


Read = Callable[[], tuple[bytes, int]]
"""A reader of a member's bytes and version, for any thread. It raises OSError or UnreadableImage."""

# Opening a pipe would otherwise wait for a writer.
_READ_WITHOUT_WAITING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_STAT_DIFFERS_FROM_FSTAT = sys.platform == "win32"


class UnreadableImage(Exception):
    """The error for an image that cannot be read or decoded. Its message gives no path."""


def reason_of(error: OSError | UnreadableImage) -> str:
    """Return an error's reason without the path, which differs between copies of the data."""
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


class Span(NamedTuple):
    """The range of a file in which a member's bytes lie uncompressed."""

    path: str
    offset: int = 0
    size: int | None = None


class Member(NamedTuple):
    """One image, as its container lists it."""

    key: int
    folder: str
    name: str
    """The file name, which is empty for a table's row that has none."""
    label: str | None
    """What a label column or a sidecar file says."""


class ImageColumns(NamedTuple):
    """The images of a container, with a column for each field of `Member`."""

    keys: Sequence[int]
    folders: list[str]
    names: list[str]
    labels: Sequence[str | None]


def checksum(content: bytes) -> int:
    """Return the XXH3-64 hash of the bytes as a signed integer, which Parquet readers keep exact."""
    return int.from_bytes(xxhash.xxh3_64_digest(content), "big", signed=True)


def status_version(status: os.stat_result) -> int:
    """Return a number that changes whenever the file is written or replaced."""
    # ctime moves even when a copy restores mtime.
    return checksum(b"%d %d %d %d" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def path_version(path: Path | str) -> int:
    """Return the version that the file at this path has when it is open."""
    status = os.stat(path)  # noqa: PTH116 - millions of calls
    # From Python 3.12, ctime on Windows is the time of creation for a path, and of change for an open file.
    if _STAT_DIFFERS_FROM_FSTAT and stat.S_ISREG(status.st_mode):
        file = os.open(path, _READ_WITHOUT_WAITING)
        try:
            status = os.fstat(file)
        finally:
            os.close(file)
    return status_version(status)


def _stored_content(content: bytes | UnreadableImage, version: int) -> tuple[bytes, int]:
    if isinstance(content, UnreadableImage):
        raise content
    return content, version


def already_read(content: bytes | UnreadableImage, version: int) -> Read:
    """Return a `Read` that gives these bytes, or raises this error."""
    return partial(_stored_content, content, version)


def portable(read: Read) -> Read:
    """Return a `Read` that can be sent to another process. One that needs an open archive is read now."""
    if isinstance(read, partial) and isinstance(read.func, FunctionType):
        return read
    try:
        return already_read(*read())
    except (OSError, UnreadableImage) as error:
        return already_read(UnreadableImage(reason_of(error)), 0)


def read_span(path: str, offset: int = 0, size: int | None = None) -> tuple[bytes, os.stat_result]:
    """Return a range of a file, by default all of it, and the file's status.

    It makes as few system calls as possible, because each one hands the GIL to another thread.
    """
    file = os.open(path, _READ_WITHOUT_WAITING)
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImage("it is not a regular file")
        size = status.st_size if size is None else size
        if size > limits.MAX_IMAGE_BYTES:
            raise too_large_error()
        if offset:
            os.lseek(file, offset, os.SEEK_SET)
        content = os.read(file, size)
        while len(content) < size and (more := os.read(file, size - len(content))):
            content += more
        return content, status
    finally:
        os.close(file)


def check_regular(path: Path) -> None:
    """Refuse a pipe, socket or device, since reading one may never end."""
    if path.exists() and not path.is_file():
        raise BenchbenchError(f"{path} is a pipe, socket or device. Save its content as a regular file.")


def check_untouched(path: Path | str, found: int, version: int) -> None:
    """Raise if a file no longer has the version that it had when it was listed."""
    if found != version:
        raise BenchbenchError(f"{path} changed during the run. Run the same command again.")


def damaged_error(path: Path, error: BaseException) -> BenchbenchError:
    """Return the error for an archive or table that is cut off or damaged."""
    return BenchbenchError(
        f"{path} is cut off or damaged ({describe(error)}). Download or copy it again; "
        "the same command then keeps any finished work."
    )


def too_large_error() -> UnreadableImage:
    """Return the error for an image file that is over the size limit."""
    return UnreadableImage(f"it is over the limit of {in_bytes(limits.MAX_IMAGE_BYTES)} for one file")


def check_member_count(path: Path, count: int) -> None:
    """Raise if a container has more members than the limit."""
    if count > limits.MAX_MEMBERS:
        raise BenchbenchError(
            f"{path} holds more than the limit of {limits.MAX_MEMBERS:,} entries. Name just the data set."
        )


class Container(ABC):
    """A folder, archive or table that holds images.

    A member's key is its position in storage, and indexes `folders` and `names`. A subclass lists its members
    with `_add` and implements `fetch`.
    """

    is_table = False
    """True for a table, whose paths only tell where its images were before they were packed."""
    notices: Sequence[Notice] = ()
    """What was doubted or assumed about its images or labels."""
    class_names: Sequence[str] = ()
    """The order of the classes, where a table records it."""
    split: str | None = None
    """The name of the split, where a table records it."""
    splits: Sequence[str] = ()
    """Each row's split, where a table has a column for that."""
    groups: Sequence[tuple[str, ...]] = ()
    """Each row's cells in the columns of --group-by, where a table has them all."""
    label_column: str | None = None
    """The column that a table's labels come from."""
    array_files: Sequence[Path] = ()
    """The loose files that its images and labels are read from, if those are NumPy arrays."""
    has_unknown_names = False
    """True for a table whose recorded class names, such as LABEL_0, do not identify the classes."""

    def __init__(self, path: Path, version: int | None = None) -> None:
        """Take a `version` for a container that is no file. Its `path` then only names it in messages."""
        self.path = path
        self.folders: list[str] = []
        self.names: list[str] = []
        self.special: list[tuple[str, str]] = []
        """The folder and name of each pipe, socket or device. They have no key, and are never opened."""
        self._version = path_version(path) if version is None else version

    def _add(self, folder: str, *names: str) -> None:
        check_member_count(self.path, len(self.names) + len(names))
        # ImageNet-C repeats each name 95 times.
        self.folders += [sys.intern(folder)] * len(names)
        self.names += map(sys.intern, names)

    @cached_property
    def other_files(self) -> dict[int, str]:
        """The names, by key, of the members that are not named as images. Ask only once all are listed."""
        others = set(filterfalse(is_image, set(self.names)))
        return {key: name for key, name in enumerate(self.names if others else ()) if name in others}

    @abstractmethod
    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        """Yield a function that reads the member, for each key. Ascending keys are read in one pass."""

    def span(self, key: int) -> Span | None:
        """Return where a member lies in a file, or None if it cannot be read by seeking there."""
        return None

    def is_broken_link(self, key: int) -> bool:
        """Return whether the member is a link that cannot be followed, and so may stand for a folder."""
        return False

    def open(self, key: int) -> AbstractContextManager[IO[bytes]]:
        """Open a member that is not an image and may be large."""
        return io.BytesIO(next(self.fetch([key]))()[0])

    def file_version(self, key: int) -> int | None:
        """Return a number that stays the same while the member's bytes do, or None if it is gone."""
        return self._member_version(key)

    def _member_version(self, key: int) -> int:
        return checksum(b"%d %d" % (self._version, key))

    def locate(self, key: int) -> str:
        """Return where a member is, for messages."""
        return f"{joined(self.folders[key], self.names[key])} in {self.path}"

    def images(self) -> Iterator[Member]:
        """Return the members that are images."""
        return map(Member, *self.image_columns())

    def image_columns(self) -> ImageColumns:
        """Return the members that are images, each with its sidecar's label."""
        keys: Sequence[int] = range(len(self.names))
        folders, names = self.folders, self.names
        if self.other_files:
            keys = array("i", filterfalse(self.other_files.__contains__, keys))
            folders, names = list(map(folders.__getitem__, keys)), list(map(names.__getitem__, keys))
        if sidecars := self._sidecar_labels():
            return ImageColumns(
                keys, folders, names, list(map(sidecars.get, map(sample_key, folders, names)))
            )
        return ImageColumns(keys, folders, names, [None] * len(keys))

    def _sidecar_labels(self) -> dict[str, str]:
        keys = [key for key, name in self.other_files.items() if is_sidecar(name)]
        labels: dict[str, str] = {}
        for key, read in zip(keys, self.fetch(keys), strict=True):
            try:
                label = read()[0][:200].decode("utf-8-sig", "replace").strip()
            except (OSError, UnreadableImage) as error:
                raise BenchbenchError(
                    f"Cannot read {self.locate(key)}: {reason_of(error)}. Fix or remove it."
                ) from None
            sample = sample_key(self.folders[key], self.names[key])
            if labels.setdefault(sample, label) != label:
                raise BenchbenchError(f"{self.path} gives {sample} two different labels. Keep one.")
        return labels


@dataclass(frozen=True, eq=False)
class SetPart:
    """One container of a data set, with its position in the set's folder tree."""

    container: Container
    file: str = ""
    """An archive's or table's path below the location."""
    prefix: str = ""
    """The folders that count as lying above its members."""
    archives: frozenset[str] = frozenset()
    """The members of a folder that are containers themselves."""
