"""`ImageTable`, which finds the images, labels and conditions among a table's columns."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.base import Container, ImageColumns, Read, check_member_count, joined
from benchbench._data.containers.dataset_items import in_mode
from benchbench._data.labels.class_names import are_unknown, describe_in_order, leading_wnid, whole_number
from benchbench._data.labels.columns import are_classes, group_columns
from benchbench._data.splits import find_split_column

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
_LABEL_COLUMNS = ("wnid", "synset", "finelabel", "label", "labels", "cls", "class", "classid", "target")
_NAME_COLUMNS = ("path", "filename", "imagepath", "imageid", "key")
_CORRUPTION_COLUMNS = ("corruption", "corruptionname", "corruptiontype")
_SEVERITY_COLUMNS = ("severity", "severitylevel", "corruptionlevel", "corruptionseverity")

ReadColumn = Callable[[str], list[Any]]
"""A function that returns the values of a column, or of a field such as image.path."""


class NoImageColumn(BenchbenchError):
    """The error for a table that holds no image bytes, and so may annotate images that lie elsewhere."""


class ImageTable(Container):
    """A container with one encoded image in each row. A subclass calls `_list_rows`."""

    is_table = True
    _mode: str | None = None
    pack_header: bytes | None = None
    """What `data pack` recorded, if it wrote the table."""

    def _list_rows(self, benchmark: Benchmark, schema: pa.Schema, rows: int, read: ReadColumn) -> None:
        check_member_count(self.path, rows)
        self._image = _image_column(self.path, schema)
        recorded = _recorded_classes(schema)
        self._mode = _features(schema).get(self._image, {}).get("mode")

        def cells(column: str) -> list[str | None]:
            return _texts(read(column), recorded.get(column, []))

        split = None
        if found := find_split_column(
            benchmark, schema.names, lambda position: [text or "" for text in cells(schema.names[position])]
        ):
            split, self.splits = schema.names[found[0]], found[1]
        corruption, severity = _column(schema, _CORRUPTION_COLUMNS), _column(schema, _SEVERITY_COLUMNS)
        # A shift's conditions are whichever its data names.
        is_shift = benchmark.source.is_custom and not benchmark.is_clean
        has_conditions = bool(
            benchmark.manifest.corruptions or self.pack_header or (is_shift and corruption and severity)
        )
        grouped = [schema.names[column] for column in group_columns(benchmark, schema.names)]
        self.groups = list(zip(*([text or "" for text in cells(name)] for name in grouped), strict=True))
        taken = (split, *grouped, *((corruption, severity) if has_conditions else ()))
        label = self.label_column = _label_column(benchmark, self.path, schema, taken, read)
        self._labels: list[str | None] = []
        if label:
            self._label_with(read(label), recorded.get(label, []), benchmark)

        paths = self._paths(schema, rows, read)
        folders = [path.rpartition("/")[0] for path in paths]
        if corruption and severity and not has_conditions:
            raise BenchbenchError(
                f"{self.path} holds corrupted images, not {benchmark.name}. Check the name."
            )
        if severity and has_conditions:
            kinds = cells(corruption) if corruption else [_corruption_named(benchmark, self.path)] * rows
            if corruption or any(kinds):
                folders = list(map(_condition_folder, folders, kinds, cells(severity)))
        names = [path.rpartition("/")[2] for path in paths]
        # CIFAR-C has no names, and pairs with the clean set by position.
        is_nameless = benchmark.source.is_cifar
        if benchmark.source.is_custom and label and not has_conditions:
            # The datasets library drops an image's folders, so two images of a class may share a name.
            is_nameless = len(set(zip(self._labels, names, self.splits or [""] * rows, strict=True))) < rows
        for folder, name in zip(folders, names, strict=True):
            self._add(folder, "" if is_nameless else name)
        if benchmark.source.is_cifar and not benchmark.manifest.corruptions and label:
            self.folders = [""] * rows

    def _label_with(self, values: Sequence[Any], class_names: Sequence[str], benchmark: Benchmark) -> None:
        self.class_names = class_names
        meanings = _meanings(class_names, benchmark)
        self.has_unknown_names = bool(class_names) and not meanings
        self._labels = _texts(values, meanings)

    def _paths(self, schema: pa.Schema, rows: int, read: ReadColumn) -> list[str]:
        """Return the path that each row's image once had, or empty texts if the table does not tell."""
        image_type = schema.field(self._image).type
        has_path = pa.types.is_struct(image_type) and image_type.get_field_index("path") >= 0
        for column in filter(None, (has_path and f"{self._image}.path", _column(schema, _NAME_COLUMNS))):
            found = read(column)
            # Some exporters give every row the same made-up name.
            if all(found) and (rows == 1 or len(set(map(str, found))) > 1):
                return [str(path).partition("::")[0].replace("\\", "/") for path in found]
        return [""] * rows

    def _in_mode(self, read: Read) -> Read:
        """Return a reader of the image as `datasets.Image(mode=...)` gives it."""
        return partial(_converted, read, self._mode) if self._mode else read

    def file_version(self, key: int) -> int | None:
        """Return the row's version. A converted image has none, so its bytes are compared."""
        return None if self._mode else self._member_version(key)

    def image_columns(self) -> ImageColumns:
        """Return every row, with the value of its label column."""
        rows = len(self.names)
        return ImageColumns(range(rows), self.folders, self.names, self._labels or [None] * rows)

    def locate(self, key: int) -> str:
        return f"row {key}{f' ({self.names[key]})' if self.names[key] else ''} in {self.path}"


def _converted(read: Read, mode: str) -> tuple[bytes, int]:
    return in_mode(read()[0], mode), 0


def _label_column(
    benchmark: Benchmark, path: Path, schema: pa.Schema, taken: Sequence[str | None], read: ReadColumn
) -> str | None:
    """Return the column that --label-column names, or else the one that is named or filled like labels."""
    if asked := benchmark.source.label_column and _column(schema, [loosely(benchmark.source.label_column)]):
        return asked
    recorded = {column: names for column, names in _recorded_classes(schema).items() if column not in taken}
    named = _column(schema, _LABEL_COLUMNS)
    if named and (named not in recorded or are_classes(benchmark, recorded[named])):
        return named
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    values = recorded if named else {column: list(map(str, set(read(column)))) for column in texts} | recorded
    if len(fitting := [column for column in values if are_classes(benchmark, values[column])]) == 1:
        return fitting[0]
    if not named and len(several := fitting or list(recorded)) > 1:
        raise BenchbenchError(
            f"Several columns of {path} could hold the labels ({some_of(several)}). Name one with "
            f"{option('label_column')}."
        )
    return named or next(iter(recorded), None)


def _texts(values: Sequence[Any], names: Sequence[str]) -> list[str | None]:
    """Return a column's values as text, with a ClassLabel's numbers replaced by their names."""
    return [
        names[value] if type(value) is int and 0 <= value < len(names) else _text(value) for value in values
    ]


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip()


def _condition_folder(folder: str, corruption: str | None, severity: str | None) -> str:
    """Return the folder in which ImageNet-C's layout would have a row."""
    return joined(f"{corruption}/{severity}", leading_wnid(folder.rpartition("/")[2]) or "")


def _corruption_named(benchmark: Benchmark, path: Path) -> str | None:
    """Return the corruption that the table's own name gives, or one of the two folders above it."""
    known = {loosely(name): name for name in benchmark.manifest.corruptions}
    names = (path.stem, *reversed(path.absolute().parts[-3:-1]))
    return next(filter(None, (known.get(loosely(name)) for name in names)), None)


def _column(schema: pa.Schema, wanted: Sequence[str]) -> str | None:
    names = {loosely(name): str(name) for name in schema.names}
    return next((names[name] for name in wanted if name in names), None)


def _image_column(path: Path, schema: pa.Schema) -> str:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0 and holds_bytes(kind.field("bytes").type)
        return bool(
            pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)
        )

    found = pa.schema([field for field in schema if holds_bytes(field.type)])
    if column := (found.names[0] if len(found) == 1 else _column(found, _IMAGE_COLUMNS)):
        return str(column)
    raise (BenchbenchError if len(found) else NoImageColumn)(
        f"{path} has no single column of image bytes among {some_of(schema.names)}. "
        "Store the encoded files in a column named image."
    )


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """Return what the datasets library has recorded about each column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: item for name, item in features.items() if name in schema.names and isinstance(item, dict)
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def _recorded_classes(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column."""
    return {
        column: [str(name) for name in feature["names"]]
        for column, feature in _features(schema).items()
        if isinstance(feature.get("names"), list)
    }


def _meanings(names: Sequence[str], benchmark: Benchmark) -> Sequence[str]:
    """Return the class that each label number stands for, or nothing where the names do not tell.

    The names take priority, because the numbers may only count the classes that are present.
    """
    if all(leading_wnid(name) or whole_number(name) is not None for name in names):
        return names
    labels = benchmark.class_map.labels
    if benchmark.class_map.is_imagenet:
        # Descriptions are not unique, so they can confirm an order but not give one.
        is_alphabetical = list(names) in (sorted(names), sorted(names, key=str.lower))
        for classes in (labels, sorted(benchmark.class_map.shown)):
            if len(names) == len(classes) and describe_in_order(names, classes):
                return classes
            if len(names) == len(classes) and not is_alphabetical and are_unknown(names):
                return ()
    elif benchmark.source.is_cifar and len(names) == len(labels):
        # A misspelt name or two in the official order is still that order.
        differing = sum(loosely(ours) != loosely(theirs) for ours, theirs in zip(labels, names, strict=True))
        if differing <= 2 and set(map(loosely, names)) != set(map(loosely, labels)):
            return labels
    return names
