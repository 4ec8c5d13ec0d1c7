"""Tar archives: their headers, an index of their members, and containers that read them."""

import bz2
import gzip
import io
import lzma
import posixpath
import sys
import tarfile
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, cast

from benchbench._core.errors import BenchbenchError
from benchbench._data import limits
from benchbench._data.containers.base import (
    Container,
    Read,
    Span,
    UnreadableImage,
    already_read,
    check_member_count,
    check_untouched,
    damaged_error,
    path_version,
    read_span,
    split_member,
    status_version,
    too_large_error,
)

DECOMPRESSORS: dict[bytes, Callable[..., IO[bytes]]] = {
    b"\x1f\x8b": cast(Any, gzip.open),
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
_MAX_HEADER_BYTES = 1_000_000
_LONG_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_LINK = -1
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError, ValueError, OverflowError)


def _byte_sum(block: bytes | bytearray) -> int:
    # Adler-32's low half is the sum modulo 65,521, which 256 bytes cannot reach. It is faster than sum.
    return (zlib.adler32(block[:256], 0) & 0xFFFF) + (zlib.adler32(block[256:], 0) & 0xFFFF)


class _StrictHeader(tarfile.TarInfo):
    """A tar header that raises on damage, which tarfile would take for the archive's end."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        """Parse a header. Of a regular file only the name and size are read, to list millions quickly."""
        size, stated = buf[124:136].rstrip(b" \0"), buf[148:156]
        is_ordinary = len(buf) == tarfile.BLOCKSIZE and buf[156:157] == tarfile.REGTYPE and not buf[345]
        # The checksum counts its own field as spaces.
        if not (
            is_ordinary and size.isdigit() and stated == b"%06o\0 " % (_byte_sum(buf) - sum(stated) + 8 * 32)
        ):
            return super().frombuf(buf, encoding, errors)
        header = cls(buf[:100].partition(b"\0")[0].decode(encoding, errors))
        header.size = int(size, 8)
        return header

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """Read the next header, and raise ReadError if it is cut off or damaged."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in _LONG_HEADERS and self.size > _MAX_HEADER_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        # An error that names a file is the system's, and not a decompressor's.
        if isinstance(error, OSError) and error.filename:
            raise
        raise damaged_error(path, error) from None


def _headers(path: Path, stream: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, str, str]]:
    """Yield the header, folder and name of each member but the folders. It never seeks backwards."""
    archive = tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader, encoding="utf-8")
    count = 0
    while header := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        count += 1
        check_member_count(path, count)
        if header.size < 0 or header.issparse():
            raise tarfile.ReadError(f"{header.name} is not stored whole")
        is_member = header.isfile() or header.islnk() or header.issym() or header.isdev()
        if is_member and (parts := split_member(header.name)):
            yield header, *parts
    # Reading to the end also makes a decompressor check its sum.
    while rest := stream.read(1 << 20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("more follows its end mark")


def _unfollowed_link() -> UnreadableImage:
    return UnreadableImage("it is a link; pack the set again with tar --dereference --hard-dereference")


def _link_target(header: tarfile.TarInfo, folder: str) -> tuple[str, str] | None:
    return split_member(posixpath.normpath(posixpath.join(folder if header.issym() else "", header.linkname)))


def plain_stream(file: IO[bytes]) -> IO[bytes]:
    """Return the bytes of the tar in an open file, which may be compressed."""
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    # A plain tar starts with a name, which may look like any mark.
    for magic, opener in DECOMPRESSORS.items() if start[257:262] != b"ustar" else ():
        if start.startswith(magic):
            return opener(file)
    return file


class TarIndex(NamedTuple):
    """The members of a tar as columns, with where their bytes lie. A link has its target's place."""

    folders: list[str]
    names: list[str]
    offsets: "array[int]"
    sizes: "array[int]"
    special: list[tuple[str, str]]


def read_index(path: Path, stream: IO[bytes]) -> TarIndex:
    """Walk the headers in `stream`, which holds the plain bytes of the archive at `path`."""
    folders, names, offsets, sizes, special = index = TarIndex([], [], array("q"), array("q"), [])
    links: dict[tuple[str, str] | None, list[int]] = {}
    with _explaining_damage(path):
        for header, folder, name in _headers(path, stream):
            if not (is_file := header.isfile()):
                if header.isdev():
                    special.append((folder, name))
                    continue
                links.setdefault(_link_target(header, folder), []).append(len(names))
            folders.append(sys.intern(folder))
            names.append(sys.intern(name))
            offsets.append(header.offset_data)
            sizes.append(header.size if is_file else _LINK)
    for target, member in enumerate(zip(folders, names, strict=True) if links else ()):
        for key in links.get(member, ()):
            offsets[key], sizes[key] = offsets[target], sizes[target]
    return index


class _TarFile(NamedTuple):
    """The file that holds an archive's plain bytes, with the version that it must keep."""

    archive: str
    path: str
    version: int


class Tar(Container):
    """A tar whose members are read by their offsets, in the archive itself or in a decompressed copy."""

    def __init__(self, path: Path, version: int, index: TarIndex, copy: Path | None = None) -> None:
        """Take as `version` the one that the archive had before it was indexed."""
        super().__init__(path, version)
        self.folders, self.names, self._offsets, self._sizes, self.special = index
        self._file = _TarFile(str(path), str(copy or path), path_version(copy) if copy else version)

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        """Yield a reader of each member. A link gives its target's bytes."""
        for key in keys:
            size, version = self._sizes[key], self._member_version(key)
            if size == _LINK:
                yield already_read(_unfollowed_link(), version)
            else:
                yield partial(_read_member, self._file, self._offsets[key], size, version)

    def span(self, key: int) -> Span | None:
        """Return where the member's bytes lie, or None for a broken link."""
        size = self._sizes[key]
        return None if size == _LINK else Span(self._file.path, self._offsets[key], size)

    def is_broken_link(self, key: int) -> bool:
        """Return whether the member is a link whose target the archive lacks."""
        return self._sizes[key] == _LINK

    @contextmanager
    def open(self, key: int) -> Iterator[IO[bytes]]:
        """Open the member without reading all of it."""
        _read_member(self._file, 0, 0, 0)  # Raises if the file is no longer the one that was indexed.
        header = tarfile.TarInfo()
        header.offset_data, header.size = self._offsets[key], max(self._sizes[key], 0)
        with (
            tarfile.TarFile(self._file.path) as archive,
            archive.extractfile(header) or io.BytesIO() as stream,
        ):
            yield stream


def _read_member(file: _TarFile, offset: int, size: int, version: int) -> tuple[bytes, int]:
    try:
        content, status = read_span(file.path, offset, size)
        check_untouched(file.path, status_version(status), file.version)
    except (OSError, BenchbenchError):
        if file.path == file.archive:
            raise
        # As an OSError, this would let --skip-unreadable leave out sound images.
        raise BenchbenchError(
            f"The decompressed copy of {file.archive} was removed or changed during the run. Run the same "
            "command again."
        ) from None
    return content, version


class TarStart(Container):
    """The first `most_bytes` of a tar, plain or compressed, held in memory.

    Only the members whose name is `wanted` have their content read.
    """

    def __init__(self, path: Path, wanted: Callable[[str], bool], most_bytes: int) -> None:
        super().__init__(path)
        self._contents: list[bytes | UnreadableImage] = []
        self._links: set[int] = set()
        self.has_more = False
        """Whether it stopped before the archive's end."""
        with _explaining_damage(path), path.open("rb") as file, plain_stream(file) as stream:
            for header, folder, name in _headers(path, stream):
                if header.isdev():
                    continue
                if not header.isfile():
                    self._links.add(len(self.names))
                self._add(folder, name)
                self._contents.append(_content(header, stream) if wanted(name) else b"")
                most_bytes -= header.size + tarfile.BLOCKSIZE
                if most_bytes < 0:
                    self.has_more = True
                    return

    def is_broken_link(self, key: int) -> bool:
        """Return whether the member is a link, which a single pass cannot follow."""
        return key in self._links

    def fetch(self, keys: Iterable[int]) -> Iterator[Read]:
        return (already_read(self._contents[key], self._member_version(key)) for key in keys)


def _content(header: tarfile.TarInfo, stream: IO[bytes]) -> bytes | UnreadableImage:
    if not header.isfile():
        return _unfollowed_link()
    if header.size > limits.MAX_IMAGE_BYTES:
        return too_large_error()
    if len(content := stream.read(header.size)) < header.size:
        raise EOFError(f"it ends inside {header.name}")
    return content
