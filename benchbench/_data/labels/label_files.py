"""A reader for label files, which give the class of each image in a flat folder.

A label file is a table with a column of file names and a column of labels, or a single column with one line
for each ImageNet val image. The table may be text, JSON, JSON Lines or Parquet.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchbench._benchmarks.base import Benchmark, val_number
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.text import composed
from benchbench._core.user_files.text import (
    Row,
    decode_text,
    leading_wnid,
    read_text,
    refuse_failed_download,
    table_rows,
    whole_number,
)
from benchbench._data.containers.base import BOX_ANNOTATIONS, is_image, joined
from benchbench._data.labels.columns import Columns, find_columns, has_label_column, names_an_image
from benchbench._data.listing.layout import split_named

_VAL_IMAGES = 50_000
_JSON = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_COMMENT = re.compile(r"^(#|//|```)[^\r\n]*", re.MULTILINE)
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\n])"(?:[^"]|"")*+"(?![^,;\t|\r\n])')
_PLAIN_FORM = "Write one line per image: its file name, a comma and its class."


@dataclass(frozen=True)
class LabelFile:
    """The content of a label file.

    An entry's key is its `label_key`, preceded by as many folders as are needed to make it unique.
    """

    labels: dict[str, str] = field(default_factory=dict)
    """Each entry's label as written."""
    names: dict[str, str] = field(default_factory=dict)
    """Each entry's file name as written, where the file gives names."""
    splits: dict[str, str] = field(default_factory=dict)
    """The split of each entry whose folder or row names one."""
    path: str = ""
    classes: tuple[str, ...] = ()
    """The classes in the order of a one-hot table's columns."""
    is_explicit: bool = False
    """Whether its labels are one-hot or headed `label`, as in an export for classification."""
    has_whole_paths: bool = False
    """Whether each key is an image's whole path below the set, so that it fits no other image."""

    label_column: str | None = None
    """The heading of the labels, if it has one."""
    split_table: "LabelFile | None" = None
    """Its column of splits, as a file that labels each image with its split."""

    def may_lie_in(self, key: str, folder: str) -> bool:
        """Return whether an entry's folder, if written, may mean this one. Either may have more above it."""
        written = self.folder_of(key)
        return (
            not (written and folder) or f"/{written}".endswith(f"/{folder}") or folder.endswith(f"/{written}")
        )

    def folder_of(self, key: str) -> str:
        """Return the folder that is written before an entry's file name."""
        return joined(*(part for part in self.names.get(key, "").split("/")[:-1] if part != "."))

    @cached_property
    def _namesakes(self) -> Counter[str]:
        return Counter(key.rpartition("/")[2] for key in self.labels)

    def needs_folder(self, key: str) -> bool:
        """Return whether only its folder tells this entry's image from another."""
        return self._namesakes[key.rpartition("/")[2]] > 1

    @cached_property
    def _depth(self) -> int:
        return max((key.count("/") for key in self.labels), default=0)

    @cached_property
    def lists_all_of_val(self) -> bool:
        """Whether the file labels all 50,000 ImageNet val images."""
        return sum(val_number(key) is not None for key in self.labels) >= _VAL_IMAGES

    def entry_of(self, folder: str, name: str) -> str | None:
        """Return the key of the entry that labels this image."""
        if self.has_whole_paths:
            return key if (key := exact_key(folder, name)) in self.labels else None
        key, folders = label_key(name), composed(folder).split("/") if self._depth else []
        keys = [joined(*folders[-depth:], key) for depth in range(self._depth, 0, -1)]
        return next((key for key in (*keys, key) if key in self.labels), None)


class LabelUse(NamedTuple):
    """A record of which entries of the label file at `path` match the images of one listing."""

    path: str
    used: set[str]
    absent: set[str]
    """The names that no image has."""


class _Entry(NamedTuple):
    """One line of a label file that labels an image."""

    line: int
    name: str
    label: str
    split: str | None


def label_key(name: str) -> str:
    """Return a key for an image that is the same with or without its folder and extension."""
    if (number := val_number(name)) is not None:
        return val_key(number)
    name = composed(name.replace("\\", "/").rpartition("/")[2].strip())
    return name.rpartition(".")[0] if is_image(name) else name


def exact_key(folder: str, name: str) -> str:
    """Return an image's key in a label file that has whole paths."""
    return joined(composed(folder), label_key(name))


def val_key(number: int) -> str:
    """Return the key of the ImageNet val image with this number."""
    return f"ILSVRC2012_val_{number:08d}"


def read_label_file(path: Path, known: Collection[str], benchmark: Benchmark) -> LabelFile:
    """Read a list or table of labels. Lines that name no image, such as titles, do no harm.

    `known` holds the `label_key` of the set's images, which shows the column that names them.
    """
    if path.suffix.lower() == ".parquet" and path.is_file():
        return _from_rows(benchmark, path, _parquet_rows(path, path), known)
    rows, classes = _text_rows(path, read_text(path, "label file"))
    file = _from_rows(benchmark, path, rows, known)
    return replace(file, classes=classes or file.classes)


def metadata_rows(content: bytes, where: str) -> list[Row]:
    """Return the rows of a table that was found beside images."""
    path = Path(where)
    refuse_failed_download(content[:512], path, "label file")
    if content.startswith(b"PAR1"):
        return _parquet_rows(path, io.BytesIO(content))
    rows, _ = _text_rows(path, decode_text(content, where, "label file"))
    if path.name.lower().endswith(BOX_ANNOTATIONS):
        return [row._replace(cells=row.text.replace(",", " ").split()[:2]) for row in rows]
    return rows


def labels_of(benchmark: Benchmark, where: str, rows: list[Row], known: Collection[str]) -> LabelFile:
    """Return a found table's labels, or none if it holds only captions or the like."""
    may_label = benchmark.label_column or has_label_column(rows)
    return _from_rows(benchmark, Path(where), rows, known) if may_label else LabelFile()


def splits_of(benchmark: Benchmark, where: str, rows: list[Row], known: Collection[str]) -> LabelFile:
    """Return a found table's splits, whatever its other columns hold."""
    return (rows and _split_table(_columns(benchmark, Path(where), rows, known))) or LabelFile()


def _text_rows(path: Path, text: str) -> tuple[list[Row], tuple[str, ...]]:
    """Return a text's rows, and the order of the classes if it states one beside them."""
    if _JSON.match(uncommented := _COMMENT.sub("", text)):
        records, classes = _json_records(path, uncommented)
        return _record_rows(path, records), classes
    # A quoted cell, such as a caption, may hold line breaks.
    text = _QUOTED_CELL.sub(lambda cell: " ".join(cell[0].splitlines()), text)
    return [Row(row.number, row.text, _cells(row.cells)) for row in table_rows(text)], ()


def _parquet_rows(path: Path, source: Path | io.BytesIO) -> list[Row]:
    try:
        return _record_rows(path, pq.ParquetFile(source).read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise BenchbenchError(
            f"Cannot read the label file {path} ({describe(error)}). Export it again."
        ) from None


def _json_records(path: Path, text: str) -> tuple[list[Any], tuple[str, ...]]:
    """Return the objects of JSON Lines or of a JSON list, and any list of classes beside them.

    A map from names to labels is read as such a list. It may stand under "labels", as FiftyOne writes it.
    """
    records, decoder, end = [], json.JSONDecoder(), 0
    try:
        while start := re.compile(r"[^\s,]").search(text, end):
            record, end = decoder.raw_decode(text, start.start())
            records.append(record)
    except (ValueError, RecursionError) as error:
        raise BenchbenchError(
            f"{path} is not valid JSON or JSON Lines ({error}). Correct it there."
        ) from None
    if len(records) != 1 or isinstance(whole := records[0], list):
        return records[0] if len(records) == 1 else records, ()
    classes: tuple[str, ...] = ()
    if isinstance(whole.get("labels"), dict):
        classes = tuple(map(str, whole["classes"])) if isinstance(whole.get("classes"), list) else ()
        whole = whole["labels"]
    elif not any(map(names_an_image, whole)):
        return records, ()
    labels = {
        name: item.get("label", item) if isinstance(item, dict) else item for name, item in whole.items()
    }
    named = dict(enumerate(classes))
    return [
        {"file_name": name, "label": named.get(label, label) if isinstance(label, int) else label}
        for name, label in labels.items()
        if label is not None
    ], classes


def _record_rows(path: Path, records: list[Any]) -> list[Row]:
    """Return records as the rows of a table, below a row of their keys."""
    if not all(isinstance(record, dict) for record in records):
        raise BenchbenchError(
            f"{path} holds other things than objects with a file_name and a label. {_PLAIN_FORM}"
        )
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [Row(0, ", ".join(keys), keys)] if keys else []
    for number, record in enumerate(records, 1):
        for key in ("label", "labels"):
            if isinstance(labels := record.get(key), list | dict) and (
                len(labels) > 1 or isinstance(labels, dict)
            ):
                raise BenchbenchError(
                    f"Record {number} of {path} has several labels ({str(labels)[:60]}). Give each image one."
                )
        cells = [_as_cell(record.get(key)) for key in keys]
        rows.append(Row(number, ", ".join(cells), cells))
    return rows


def _as_cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else str(value).strip()


def _columns(benchmark: Benchmark, path: Path, rows: list[Row], known: Collection[str]) -> Columns:
    return find_columns(benchmark, str(path), rows, lambda cell: bool(known) and label_key(cell) in known)


def _from_rows(benchmark: Benchmark, path: Path, rows: list[Row], known: Collection[str]) -> LabelFile:
    if 2 * sum(len(row.cells) == 1 for row in rows) > len(rows):
        return LabelFile(_in_val_order(path, [row.cells[0] for row in rows]), path=str(path))
    if not rows or not (columns := _columns(benchmark, path, rows, known)).rows:
        raise BenchbenchError(f"{path} holds no labels. {_PLAIN_FORM}")
    splits = _split_table(columns)
    if columns.gives_only_splits:
        return LabelFile(path=str(path), split_table=splits)
    return replace(_table(columns, map(columns.label_in, columns.rows), "label"), split_table=splits)


def _split_table(columns: Columns) -> LabelFile | None:
    return _table(columns, columns.splits, "split") if columns.splits else None


def _table(columns: Columns, values: Iterable[str], what: str) -> LabelFile:
    """Return a file that gives each row's image its value. `what` says what the values are."""
    path = columns.path
    namesakes: dict[str, list[_Entry]] = {}
    for row, label, stated in zip(columns.rows, values, columns.splits or repeat(""), strict=False):
        name = row.cells[columns.name].replace("\\", "/")
        split = stated or split_named(name.rpartition("/")[0].removesuffix(label))
        namesakes.setdefault(label_key(name), []).append(_Entry(row.number, name, label, split))
    entries = {
        key: row for bare, rows in namesakes.items() for key, row in _by_key(path, bare, rows, what).items()
    }
    return LabelFile(
        {key: row.label for key, row in entries.items()},
        {key: row.name for key, row in entries.items()},
        {key: row.split for key, row in entries.items() if row.split},
        path,
        columns.classes,
        columns.is_explicit,
        label_column=columns.label_column,
    )


def _by_key(path: str, bare_key: str, rows: list[_Entry], what: str) -> dict[str, _Entry]:
    """Return the rows that share a file name, keyed by as few of their folders as tell them apart."""
    if len(rows) == 1:
        return {bare_key: rows[0]}
    folders = [
        tuple(part for part in composed(row.name).split("/")[:-1] if part not in ("", ".")) for row in rows
    ]
    different, depth = len(set(folders)), 0
    if different > 1 and val_number(bare_key) is None:
        depth = 1
        while len({folder[-depth:] for folder in folders}) < different:
            depth += 1
    entries: dict[str, _Entry] = {}
    for row, folder in zip(rows, folders, strict=True):
        first = entries.setdefault(joined(*(folder[-depth:] if depth else ()), bare_key), row)
        if first.label != row.label:
            raise BenchbenchError(
                f"{path} is ambiguous: line {row.line} gives {row.name} the {what} {row.label}, and an "
                f"earlier line gives it {first.label}. Keep one, or write each image with its folder."
            )
    return entries


def _cells(cells: list[str]) -> list[str]:
    """Return a row's cells. A row of one cell is split at the space after its file name or first word."""
    cells = cells[1:] if len(cells) == 2 and not cells[0] else cells
    if len(cells) > 1:
        return cells
    words = cells[0].split()[:-1]
    end = next((index for index, word in enumerate(words, 1) if names_an_image(word.strip('"'))), 1)
    found = re.fullmatch(rf"((?:\S+\s+){{{end}}})(.+)", cells[0])
    return [part.strip().strip('"') for part in found.groups()] if found else cells


def _in_val_order(path: Path, cells: list[str]) -> dict[str, str]:
    """Return the labels of a one-column file, in which line n is for val image n."""
    fits = [whole_number(cell) is not None or leading_wnid(cell) is not None for cell in cells]
    labels = cells[fits.index(True) :] if any(fits) else []
    if len(labels) != _VAL_IMAGES or not all(fits[-_VAL_IMAGES:]):
        raise BenchbenchError(
            f"{path} is ambiguous: it has one column, but not a label for each of the {_VAL_IMAGES:,} val "
            f"images (it has {sum(fits):,}), so nothing ties a line to an image. {_PLAIN_FORM}"
        )
    return {val_key(number): label for number, label in enumerate(labels, 1)}
