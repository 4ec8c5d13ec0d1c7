"""A reader for zip archives."""

import re
import stat
import zipfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.user_files import decoded
from benchbench._data import limits
from benchbench._data.containers.base import (
    Container,
    Read,
    UnreadableImage,
    damaged_error,
    is_image,
    split_member,
    too_large_error,
)

_ENCRYPTED = 0x1
_UTF8_NAME = 0x800
_DIRECTORY_ENTRY = re.compile(rb"PK\x01\x02.{42}", re.DOTALL)


class Zip(Container):
    """A zip archive, whose members can be read in any order."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._members: list[zipfile.ZipInfo] = []
        try:
            self._archive = zipfile.ZipFile(path)
            for member in self._archive.filelist:
                self._list(member)
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError, OverflowError) as error:
            raise damaged_error(path, error) from None

    def _list(self, member: zipfile.ZipInfo) -> None:
        if member.flag_bits & _ENCRYPTED:
            raise BenchbenchError(f"{self.path} needs a password. Unpack it, and name the folder.")
        # After a damaged length field, zipfile reads the next entries as part of this one and loses them.
        if _DIRECTORY_ENTRY.search(member.extra + member.comment):
            raise zipfile.BadZipFile("an entry of its directory has a wrong length")
        parts = None if member.filename.endswith(("/", "\\")) else split_member(_name_of(member))
        if parts:
            self._add(*parts)
            self._members.append(member)
        if not parts or not is_image(parts[1]):
            # The directory has no checksum, so an image's name may be damaged. Opening compares it.
            self._archive.open(member).close()

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        return (partial(self._read, key) for key in keys)

    def is_broken_link(self, key: int) -> bool:
        """Return whether the member is a link, which is never followed in a zip."""
        return stat.S_ISLNK(self._members[key].external_attr >> 16)

    def _read(self, key: int) -> tuple[bytes, int]:
        member = self._members[key]
        if self.is_broken_link(key):
            raise UnreadableImage("it is a link; pack the set again without zip's --symlinks")
        if member.file_size > limits.MAX_IMAGE_BYTES:
            raise too_large_error()
        try:
            with self._archive.open(member) as stream:
                # With a size, so that no more is inflated than the directory declares.
                return stream.read(member.file_size + 1), self._member_version(key)
        except Exception as error:  # Each compression method raises its own types.
            raise UnreadableImage(describe(error)) from None


def _name_of(member: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS and many Linux tools write UTF-8 without the flag that says so."""
    name = member.filename
    if name.isascii() or member.flag_bits & _UTF8_NAME or name != member.orig_filename:
        return name
    return decoded(name.encode("cp437"), ("utf_8", "cp437")) or name
