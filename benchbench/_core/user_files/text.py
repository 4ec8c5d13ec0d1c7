"""Readers for small text files and tables, as editors and spreadsheets save them."""

import csv
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import in_bytes

MAX_TEXT_BYTES = 256_000_000

_FAILED_DOWNLOADS = {
    rb"(?i)<(!doctype|html|head|\?xml|!--|script|meta)": (
        "a web page, not the {}. Download the file itself, which may need a login or a direct link"
    ),
    rb"version https://git-lfs": "a Git LFS pointer, not the {}. Run git lfs pull, or download the file",
    rb"/annex/objects/|\.git/annex/": "a git-annex pointer, not the {}. Run git annex get",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"), "") | dict.fromkeys(map(ord, "\xa0\u202f"), " ")
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,9})(?:[.,]0{1,2}|\.0{4,})?")
_EXPONENT_FORM = re.compile(r"[0-9](\.[0-9]+)?[eE]\+0[0-8]")
_WNID = re.compile(r"n[0-9]{8}", re.IGNORECASE)
_SEPARATORS = "\t;|,"
_NOT_CONTENT = re.compile(r'[\t;|, "]*$|#(\s|#|$)|// |```|sep=.$')


class Row(NamedTuple):
    """One line of a table, with its line number in the file and its cells."""

    number: int
    text: str
    cells: list[str]


def is_wnid(name: str) -> bool:
    """Return whether the name is a WordNet id such as n01440764, by which ImageNet names its classes."""
    return bool(_WNID.fullmatch(name))


def leading_wnid(text: str) -> str | None:
    """Return the wnid at the start of a text such as "n01440764 tench", if there is one."""
    return text[:9].lower() if is_wnid(text[:9]) and re.match(r"$|[\s,;:|]", text[9:10]) else None


def whole_number(text: str) -> int | None:
    """Return the integer that a text spells, or None. It may be written 65, 65.0 or 6.5e+01."""
    if _EXPONENT_FORM.fullmatch(text):
        return int(float(text)) if float(text).is_integer() else None
    found = _WHOLE_NUMBER.fullmatch(text)
    return int(found[1]) if found else None


def refuse_failed_download(start: bytes, path: Path, what: str) -> None:
    """Raise if a file's first bytes are those of a web page or a Git pointer. `what` names the real file."""
    for mark, problem in _FAILED_DOWNLOADS.items():
        if re.match(mark, start.removeprefix(b"\xef\xbb\xbf").lstrip()):
            raise BenchbenchError(f"{path} is {problem.format(what)}.")


def _open_without_waiting(path: str, flags: int) -> int:
    """Open a file. A pipe, as in --classes <(ls), is read if it has a writer, and is otherwise empty."""
    if not hasattr(os, "O_NONBLOCK"):
        return os.open(path, flags)
    file = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(file, True)
    return file


def read_text(path: Path, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a file of at most `limit` bytes. `what` is the kind of file, for messages."""
    try:
        with open(path, "rb", opener=_open_without_waiting) as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise BenchbenchError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if not content and path.is_fifo():
        raise BenchbenchError(f"{path} is a pipe with nothing to read. Save the {what} as a regular file.")
    if len(content) > limit:
        raise BenchbenchError(f"{path} is over {in_bytes(limit)}, too large for a {what}. Check the path.")
    refuse_failed_download(content[:512], path, what)
    return decode_text(content, str(path), what)


def decoded(content: bytes, encodings: Sequence[str]) -> str | None:
    """Return the bytes as text in one of these encodings, or None if none fits.

    A byte order mark decides, and otherwise valid UTF-8 is UTF-8. The library's scoring of how much a text
    looks like prose is switched off, because it rejects or misreads short lists of names.
    """
    from charset_normalizer import from_bytes

    match = from_bytes(content, 1, 1, math.inf, list(encodings), preemptive_behaviour=False).best()
    return None if match is None else str(match)


def decode_text(content: bytes, origin: str, what: str) -> str:
    """Return a text file's content, with accents composed and invisible characters removed."""
    # Old Windows tools end a file with Ctrl-Z.
    text = decoded(content, ("utf_8", "utf_16", "utf_32", "cp1252"))
    if text is None or _CONTROL.search(text := text.rstrip("\x1a")):
        raise BenchbenchError(f"{origin} is not a text file. Save the {what} as plain text or CSV, in UTF-8.")
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE))


def content_lines(text: str) -> dict[int, str]:
    """Return the lines by their numbers, without empty rows, comments and Excel's sep= line."""
    lines = enumerate((line.strip(" ") for line in text.splitlines()), 1)
    return {number: line for number, line in lines if not _NOT_CONTENT.match(line)}


def table_rows(text: str) -> list[Row]:
    """Return the rows of a table, without empty cells at their ends.

    The separator is the tab, semicolon, bar or comma that most of the last 200 lines hold outside quotes.
    If fewer than half hold it, each line is one cell.
    """
    lines = content_lines(text)
    sample = [re.sub(r'"[^"]*"', "", line) for line in list(lines.values())[-200:]]
    uses = {mark: sum(mark in line for line in sample) for mark in _SEPARATORS}
    separator = max(uses, key=uses.__getitem__) if 2 * max(uses.values()) >= len(sample) else None
    return [Row(number, line, split_cells(line, separator)) for number, line in lines.items()]


def split_cells(line: str, separator: str | None) -> list[str]:
    """Return the cells of one CSV line. Without a separator, the line is one cell that may be quoted."""
    try:
        cells = next(csv.reader([line], delimiter=separator or "\x1f", skipinitialspace=True))
    except csv.Error:  # A cell is over the csv module's size limit.
        return [line]
    while len(cells) > 1 and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]
