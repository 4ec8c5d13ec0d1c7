"""Zip archives."""

import stat
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchbench._data import limits
from benchbench._data.container import Container, Read, too_large
from benchbench._data.entries import split_member
from benchbench._data.pixels import UnreadableImage
from benchbench._data.tars import damaged
from benchbench._errors import BenchbenchError, describe

_ENCRYPTED = 0x1
_UTF8_NAME = 0x800


class Zip(Container):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise damaged(path, error) from None
        self._members: list[zipfile.ZipInfo] = []
        for member in self._archive.infolist():
            if member.flag_bits & _ENCRYPTED:
                raise BenchbenchError(f"{path} needs a password. Unpack it, and name the folder.")
            if not member.filename.endswith(("/", "\\")) and (parts := split_member(_name_of(member))):
                self._add(*parts)
                self._members.append(member)

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        return (partial(self._read, key) for key in keys)

    def _read(self, key: int) -> tuple[bytes, int]:
        member = self._members[key]
        if stat.S_ISLNK(member.external_attr >> 16):
            raise UnreadableImage("it is a link; pack the set again without zip's --symlinks")
        if member.file_size > limits.MOST_IMAGE_BYTES:
            raise too_large()
        try:
            with self._archive.open(member) as stream:
                # With a size, so that no more is inflated than the directory declares.
                return stream.read(member.file_size + 1), self._member_stamp(key)
        except Exception as error:  # Each compression method raises its own types.
            raise UnreadableImage(describe(error)) from None


def _name_of(member: zipfile.ZipInfo) -> str:
    if not member.flag_bits & _UTF8_NAME:
        # macOS and many Linux tools write UTF-8 without saying so.
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename
