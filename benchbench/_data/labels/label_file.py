"""`LabelFile`, the labels of a file of any format, keyed so that each image finds its own.

A label file is a table with a column of file names and a column of labels, or a single column with one line
for each ImageNet val image.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed
from benchbench._core.user_files import Row
from benchbench._data.containers.base import is_image, joined, unpacked_name
from benchbench._data.labels.class_names import leading_wnid, whole_number
from benchbench._data.labels.columns import ColumnRoles, find_columns
from benchbench._data.layout import ImageGroup
from benchbench._data.splits import split_named

PLAIN_FORM = "Write one line per image: its file name, a comma and its class."
_VAL_IMAGES = 50_000


class LabelRows(NamedTuple):
    """A label file as a table whose columns have no roles yet. Titles and headings are among its rows."""

    path: Path
    rows: list[Row]
    classes: tuple[str, ...] = ()
    """The order of the classes, if the file states one beside its rows."""


@dataclass(frozen=True)
class LabelFile:
    """The content of a label file, which is empty where there is none.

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
    """The order of the classes, where the file states one, as a one-hot table does."""
    is_explicit: bool = False
    """Whether its labels are one-hot or headed `label`, as in an export for classification."""
    label_column: str | None = None
    """The heading of the labels, if it has one."""
    split_table: "LabelFile | None" = None
    """Its column of splits, as a file that labels each image with its split."""
    group_table: "LabelFile | None" = None
    """Its columns of --group-by, as a file that labels each image with those cells."""
    top: str = ""
    """The path of the set, whose last folders a key may give."""
    has_whole_paths: bool = False
    """Whether each key is an image's whole path below the set, so that it fits no other image."""

    def for_set_at(self, path: Path) -> "LabelFile":
        """Return the file for looking up the images below this path."""
        splits, groups = (table and table.for_set_at(path) for table in (self.split_table, self.group_table))
        return replace(
            self, top=unpacked_name(path.absolute().as_posix()), split_table=splits, group_table=groups
        )

    def entry_of(self, folder: str, name: str) -> str | None:
        """Return the key of the entry that labels this image."""
        if self.has_whole_paths:
            return key if (key := exact_key(folder, name)) in self.labels else None
        key, folders = label_key(name), composed(joined(self.top, folder)).split("/") if self._depth else []
        keys = [joined(*folders[-depth:], key) for depth in range(self._depth, 0, -1)]
        return next((key for key in (*keys, key) if key in self.labels), None)

    def entries_of(self, group: ImageGroup) -> Iterator[str | None]:
        """Yield the key of each image's entry."""
        return (self.entry_of(group.folder, name) for name in group.names)

    def labels_of(self, groups: list[ImageGroup]) -> list[list[str | None]]:
        """Return each image's label, by group, or nothing if the file names none of them."""
        keys = [list(self.entries_of(group)) for group in groups]
        folders = defaultdict(set)
        for group, found in zip(groups, keys, strict=True):
            for key in filter(None, found):
                folders[key].add(group.folder)
        for key, places in folders.items():
            # A line for cat/1.png does not list dog/1.png.
            if len(places) > 1:
                folders[key] = {place for place in places if self.may_lie_in(key, place)} or places
        labels = [
            [self.labels[key] if key and group.folder in folders[key] else None for key in found]
            for group, found in zip(groups, keys, strict=True)
        ]
        return labels if folders else []

    def may_lie_in(self, key: str, folder: str) -> bool:
        """Return whether an entry's folder, if written, may mean this one. Either may have more above it."""
        written = self.folder_of(key)
        return (
            not (written and folder) or f"/{written}".endswith(f"/{folder}") or folder.endswith(f"/{written}")
        )

    def folder_of(self, key: str) -> str:
        """Return the folder that is written before an entry's file name."""
        return joined(*_folders_in(self.names.get(key, "")))

    def needs_folder(self, key: str) -> bool:
        """Return whether only its folder tells this entry's image from another."""
        return self._namesakes[key.rpartition("/")[2]] > 1

    @cached_property
    def lists_all_of_val(self) -> bool:
        """Whether the file labels all 50,000 ImageNet val images."""
        return sum(val_number(key) is not None for key in self.labels) >= _VAL_IMAGES

    @cached_property
    def _namesakes(self) -> Counter[str]:
        return Counter(key.rpartition("/")[2] for key in self.labels)

    @cached_property
    def _depth(self) -> int:
        return max((key.count("/") for key in self.labels), default=0)


@lru_cache(1 << 16)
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


def label_keys(groups: list[ImageGroup]) -> set[str]:
    """Return the `label_key` of each of these images."""
    return set(map(label_key, {name for group in groups for name in group.names}))


@dataclass(frozen=True)
class LabelTable:
    """A table with all that it says about the images. Each part is worked out once, when it is needed."""

    benchmark: Benchmark
    table: LabelRows
    known: Collection[str]
    """The `label_key` of the set's images, which shows the column that names them."""

    def labels(self) -> LabelFile:
        """Return its labels, splits and groups. Lines that name no image, such as titles, do no harm."""
        path, rows, classes = self.table
        if 2 * sum(len(row.cells) == 1 for row in rows) > len(rows):
            return LabelFile(_in_val_order(path, [row.cells[0] for row in rows]), path=str(path))
        if not rows or not (columns := self._columns).rows:
            raise BenchbenchError(f"{path} holds no labels. {PLAIN_FORM}")
        splits, groups = self.splits, self.groups
        if columns.has_no_labels:
            return LabelFile(path=str(path), split_table=splits, group_table=groups)
        file = _keyed(columns, map(columns.label_in, columns.rows), "label")
        return replace(file, split_table=splits, group_table=groups, classes=classes or file.classes)

    @cached_property
    def splits(self) -> LabelFile | None:
        """Its splits, whatever its other columns hold."""
        if self.table.rows and (columns := self._columns).splits:
            return _keyed(columns, columns.splits, "split")
        return None

    @cached_property
    def groups(self) -> LabelFile | None:
        """Its columns of --group-by, whatever the others hold."""
        if self.table.rows and (columns := self._columns).groups:
            return _keyed(columns, map(columns.group_in, columns.rows), "group")
        return None

    @cached_property
    def _columns(self) -> ColumnRoles:
        path, rows, _ = self.table
        return find_columns(self.benchmark, path, rows, lambda cell: label_key(cell) in self.known)


class _Entry(NamedTuple):
    """One line of a label file that labels an image."""

    line: int
    name: str
    label: str
    split: str | None


def _keyed(columns: ColumnRoles, values: Iterable[str], what: str) -> LabelFile:
    """Return a file that gives each row's image its value. `what` says what the values are."""
    namesakes: dict[str, list[_Entry]] = defaultdict(list)
    for row, label, stated in zip(columns.rows, values, columns.splits or repeat(""), strict=False):
        name = row.cells[columns.name].replace("\\", "/")
        split = stated or split_named(name.rpartition("/")[0].removesuffix(label))
        namesakes[label_key(name)].append(_Entry(row.number, name, label, split))
    entries: dict[str, _Entry] = {}
    for bare_key, rows in namesakes.items():
        for key, entry in zip(_distinct_keys(bare_key, rows), rows, strict=True):
            if (first := entries.setdefault(key, entry)).label != entry.label:
                raise BenchbenchError(
                    f"{columns.path} is ambiguous: line {entry.line} gives {entry.name} the {what} "
                    f"{entry.label}, and an earlier line gives it {first.label}. Keep one, or write each "
                    "image with its folder."
                )
    return LabelFile(
        {key: entry.label for key, entry in entries.items()},
        {key: entry.name for key, entry in entries.items()},
        {key: entry.split for key, entry in entries.items() if entry.split},
        str(columns.path),
        columns.classes,
        columns.is_explicit,
        columns.label_column,
    )


def _distinct_keys(bare_key: str, rows: list[_Entry]) -> list[str]:
    """Return the keys of rows that share a file name, with as few of their folders as tell them apart."""
    if len(rows) == 1 or val_number(bare_key) is not None:
        return [bare_key] * len(rows)
    folders = [_folders_in(composed(row.name)) for row in rows]
    keys, depth = [bare_key] * len(rows), 0
    while len(set(keys)) < len(set(folders)):
        depth += 1
        keys = [joined(*folder[-depth:], bare_key) for folder in folders]
    return keys


def _folders_in(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.split("/")[:-1] if part not in ("", "."))


def _in_val_order(path: Path, cells: list[str]) -> dict[str, str]:
    """Return the labels of a one-column file, in which line n is for val image n."""
    fits = [whole_number(cell) is not None or leading_wnid(cell) is not None for cell in cells]
    labels = cells[fits.index(True) :] if any(fits) else []
    if len(labels) != _VAL_IMAGES or not all(fits[-_VAL_IMAGES:]):
        raise BenchbenchError(
            f"{path} is ambiguous: it has one column, but not a label for each of the {_VAL_IMAGES:,} val "
            f"images (it has {sum(fits):,}), so nothing ties a line to an image. {PLAIN_FORM}"
        )
    return {val_key(number): label for number, label in enumerate(labels, 1)}
