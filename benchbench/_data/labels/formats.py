"""The formats of label files: text tables, JSON, Parquet, Tiny ImageNet's boxes and ImageNet's devkit.

To add one, write a function that returns its `LabelRows`, and call it from `parse_label_file`. The file then
serves as --labels. To be found without that flag, its name must be among the containers' `METADATA_NAMES`.
"""

import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.user_files import Row, content_lines, decode_text, read_bytes, table_rows
from benchbench._data import limits
from benchbench._data.containers.archives import container_kind
from benchbench._data.containers.base import BOX_ANNOTATIONS, Container
from benchbench._data.containers.folder import Folder
from benchbench._data.containers.tar import TarStart
from benchbench._data.containers.zip import Zip
from benchbench._data.labels.class_names import whole_number
from benchbench._data.labels.columns import names_an_image
from benchbench._data.labels.label_file import (
    PLAIN_FORM,
    LabelFile,
    LabelRows,
    LabelTable,
    val_key,
)
from benchbench._data.locate import DEVKIT, read_member

_JSON = re.compile(r'\s*(\{\s*"|\[\s*\{)')
_COMMENT = re.compile(r"^(#|//|```)[^\r\n]*", re.MULTILINE)
_QUOTED_CELL = re.compile(r'(?<![^,;\t|\n])"(?:[^"]|"")*+"(?![^,;\t|\r\n])')
_BOX = re.compile(r"([\t ,;]+[0-9]+){4}[\t ,;]*(?![^\r\n])")
_DEVKIT_FILES = _GROUND_TRUTH, _META = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"


def read_labels(path: Path, known: Collection[str], benchmark: Benchmark) -> LabelFile:
    """Read what --labels names. `known` holds the `label_key` of the set's images."""
    if devkit := _open_devkit(path):
        return _devkit_labels(devkit)
    return LabelTable(benchmark, parse_label_file(path, read_bytes(path, "label file")), known).labels()


def read_splits(path: Path, known: Collection[str], benchmark: Benchmark) -> LabelFile | None:
    """Read a table that gives only each image's split."""
    return LabelTable(benchmark, parse_label_file(path, read_bytes(path, "table of splits")), known).splits


def parse_label_file(path: Path, content: bytes) -> LabelRows:
    """Return the rows of a label file in any format. `path` may only name a member of an archive."""
    if content.startswith(b"PAR1"):
        return _parquet_rows(path, content)
    text = decode_text(content, str(path), "label file")
    if _JSON.match(uncommented := _COMMENT.sub("", text)):
        return _json_rows(path, uncommented)
    if path.name.lower() == BOX_ANNOTATIONS:
        return _text_rows(path, _BOX.sub("", text))
    return _text_rows(path, text)


def _text_rows(path: Path, text: str) -> LabelRows:
    # A quoted cell, such as a caption, may hold line breaks.
    text = _QUOTED_CELL.sub(lambda cell: " ".join(cell[0].splitlines()), text)
    return LabelRows(path, [row._replace(cells=_cells(row.cells)) for row in table_rows(text, path)])


def _cells(cells: list[str]) -> list[str]:
    """Return a row's cells. A row of one cell is split at the space after its file name or first word."""
    cells = cells[1:] if len(cells) == 2 and not cells[0] else cells
    if len(cells) > 1:
        return cells
    words = cells[0].split()[:-1]
    end = next((index for index, word in enumerate(words, 1) if names_an_image(word.strip('"'))), 1)
    found = re.fullmatch(rf"((?:\S+\s+){{{end}}})(.+)", cells[0])
    return [part.strip().strip('"') for part in found.groups()] if found else cells


def _parquet_rows(path: Path, content: bytes) -> LabelRows:
    try:
        return _record_rows(path, pq.ParquetFile(io.BytesIO(content)).read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise BenchbenchError(
            f"Cannot read the label file {path} ({describe(error)}). Export it again."
        ) from None


def _json_rows(path: Path, text: str) -> LabelRows:
    """Read JSON Lines, a JSON list of records, or a map from file names to labels."""
    values, decoder, end = [], json.JSONDecoder(), 0
    try:
        while start := re.compile(r"[^\s,]").search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except ValueError as error:
        raise BenchbenchError(
            f"{path} is not valid JSON or JSON Lines ({error}). Correct it there."
        ) from None
    if len(values) > 1:
        return _record_rows(path, values)
    if isinstance(whole := values[0], list):
        return _record_rows(path, whole)
    if isinstance(whole.get("labels"), dict):  # As FiftyOne writes it.
        classes = whole["classes"] if isinstance(whole.get("classes"), list) else []
        return _map_rows(path, whole["labels"], tuple(map(str, classes)))
    return _map_rows(path, whole, ()) if any(map(names_an_image, whole)) else _record_rows(path, values)


def _map_rows(path: Path, labels: dict[str, Any], classes: tuple[str, ...]) -> LabelRows:
    """Return the rows of a map from file names to labels, which may be positions in `classes`."""
    named, records = dict(enumerate(classes)), []
    for name, item in labels.items():
        if (label := item.get("label", item) if isinstance(item, dict) else item) is not None:
            label = named.get(label, label) if isinstance(label, int) else label
            records.append({"file_name": name, "label": label})
    return _record_rows(path, records)._replace(classes=classes)


def _record_rows(path: Path, records: list[Any]) -> LabelRows:
    """Return records as the rows of a table, below a row of their keys."""
    if not all(isinstance(record, dict) for record in records):
        raise BenchbenchError(
            f"{path} holds other things than objects with a file_name and a label. {PLAIN_FORM}"
        )
    keys = list(dict.fromkeys(key for record in records for key in record))
    rows = [Row(0, ", ".join(keys), keys)] if keys else []
    for number, record in enumerate(records, 1):
        for labels in (record.get("label"), record.get("labels")):
            if isinstance(labels, dict) or (isinstance(labels, list) and len(labels) > 1):
                raise BenchbenchError(
                    f"Record {number} of {path} has several labels ({str(labels)[:60]}). Give each image one."
                )
        cells = [_as_cell(record.get(key)) for key in keys]
        rows.append(Row(number, ", ".join(cells), cells))
    return LabelRows(path, rows)


def _as_cell(value: object) -> str:
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
    return "" if value is None else str(value).strip()


def _open_devkit(path: Path) -> Container | None:
    """Open the devkit, if the path is a folder, an archive, or one of the devkit's two files."""
    if path.name in _DEVKIT_FILES and all(path.with_name(name).exists() for name in _DEVKIT_FILES):
        path = path.parent
    if path.is_dir():
        places = [(folder, name) for folder in ("", "data", f"{DEVKIT}/data") for name in _DEVKIT_FILES]
        return Folder(path, [place for place in places if path.joinpath(*place).exists()])
    kind = container_kind(path) if path.is_file() else None
    if kind in ("tar", "compressed tar"):
        return TarStart(path, _DEVKIT_FILES.__contains__, limits.MAX_HELD_BYTES)
    return Zip(path) if kind == "zip" else None


def _devkit_labels(files: Container) -> LabelFile:
    """Read the devkit's labels. Its ids follow a class order of its own, which meta.mat gives."""
    from scipy.io import loadmat

    if absent := [name for name in _DEVKIT_FILES if name not in files.names]:
        raise BenchbenchError(
            f"{files.path} holds no {absent[0]}. Give {option('labels')} ImageNet's devkit or a label list."
        )
    truth, meta = (read_member(files, files.names.index(name)) for name in _DEVKIT_FILES)
    text = decode_text(truth, f"{_GROUND_TRUTH} in {files.path}", "label file")
    try:
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids: dict[int | None, str] = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets}
    except Exception as error:  # scipy raises many types for a damaged file.
        raise BenchbenchError(
            f"Cannot read {_META} in {files.path} ({describe(error)}). Download it again."
        ) from None
    labels: dict[str, str] = {}
    for number, line in content_lines(text).items():
        if not (wnid := wnids.get(whole_number(line))):
            raise BenchbenchError(
                f"Line {number} of {_GROUND_TRUTH} in {files.path} is not a devkit id: '{line[:60]}'. "
                "Download the devkit again."
            )
        labels[val_key(len(labels) + 1)] = wnid
    return LabelFile(labels, path=str(files.path))
