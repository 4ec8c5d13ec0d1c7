"""Detection of the columns of a label table that hold the file names, the labels and the splits.

Among three columns or more, the label is the one that --label-column names, or the one under a heading such
as `label`, or `y` beside a split, or the one that holds a 1 in a one-hot table, or the only one that holds
the set's classes, or the only one that is left without URLs, sizes, groups and the like.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import composed, loosely, some_of
from benchbench._core.user_files import Row
from benchbench._data.containers.base import is_image
from benchbench._data.labels.class_names import leading_wnid, whole_number
from benchbench._data.splits import TARGET, find_split_column, has_target_column

CELL_SEPARATOR = "\x1f"

_LABEL_HEADINGS = (
    *("wnid", "synset", "label", "class", "target", "category"),
    *("classname", "labelname", "classid", "labels"),
)
_NAME_HEADINGS = (
    *("filename", "file", "filepath", "filepaths", "imagepath", "path"),
    *("imagename", "imageid", "image", "img", "id"),
)
_SPLIT_HEADINGS = ("split", "partition", "set", "subset", "dataset")
_NEVER_A_LABEL = re.compile(
    r"|unnamed:0|index|idx|row|(image)?(width|height|size)|text|caption|prompt|notes?|comments?|licen[cs]e"
    r"|date|timestamp|.*(url|link|filename|path)"
)
_URL = re.compile(r"[a-z][a-z0-9]*://\S+", re.IGNORECASE)
_MAX_TITLE_LINES = 10
_ROBOFLOW_FILE = "_classes.csv"


def names_an_image(cell: str) -> bool:
    """Return whether a cell is an image's file name. Only val's names can be told without an extension."""
    return is_image(cell) or val_number(cell) is not None


def are_classes(benchmark: Benchmark, values: Collection[str]) -> bool:
    """Return whether a column's values are all names of the set's classes. Numbers may fit by chance."""
    classes = set(map(loosely, benchmark.class_map.labels))
    names = {loosely(composed(value)) for value in set(values) if value}
    return names <= classes and any(whole_number(name) is None for name in names)


def group_columns(benchmark: Benchmark, headings: Sequence[str]) -> tuple[int, ...]:
    """Return the positions of the columns of --group-by, or none unless a table has them all."""
    known, asked = list(map(loosely, headings)), list(map(loosely, benchmark.source.group_by))
    return tuple(map(known.index, asked)) if set(asked) <= set(known) else ()


def _cell(row: Row, column: int) -> str:
    return row.cells[column] if column < len(row.cells) else ""


def _bit(cell: str) -> int | None:
    """Return 0 or 1 for a cell of a one-hot table, and None for any other."""
    number = {"": 0, "false": 0, "true": 1}.get(cell.lower(), whole_number(cell))
    return number if number in (0, 1) else None


@dataclass(frozen=True)
class ColumnRoles:
    """The roles of a table's columns, and the rows that may label an image."""

    path: Path
    rows: list[Row]
    name: int
    headings: tuple[str, ...] = ()
    """The headings as written, if they tell anything."""
    split: int | None = None
    splits: tuple[str, ...] = ()
    """Each row's split, if a column states it."""
    labels: tuple[int, ...] = ()
    """The columns that could hold the label, or none if the table has no headings that tell."""
    classes: tuple[str, ...] = ()
    """In a one-hot table, the class of each column in `labels`."""
    is_explicit: bool = False
    """Whether the labels are one-hot or headed `label`, as in an export for classification."""
    groups: tuple[int, ...] = ()
    """The columns of --group-by."""

    @property
    def has_no_labels(self) -> bool:
        """Whether it only gives the images' splits or groups."""
        return bool(self.splits or self.groups) and not self.labels

    def group_in(self, row: Row) -> str:
        """Return the row's cells in the columns of --group-by, joined by `CELL_SEPARATOR`."""
        return CELL_SEPARATOR.join(_cell(row, column) for column in self.groups)

    @property
    def label_column(self) -> str | None:
        """The heading of the labels, if they are in one column."""
        return self.headings[self.labels[0]] if len(self.labels) == 1 else None

    def label_in(self, row: Row) -> str:
        """Return the row's label, or raise if it has several."""
        cells = [_cell(row, column) for column in self.labels]
        if self.classes:
            marked = [name for name, cell in zip(self.classes, cells, strict=True) if _bit(cell)]
            if len(marked) != 1:
                raise BenchbenchError(
                    f"{self.path} has a column of 0 and 1 for each class, and line {row.number} gives "
                    f"{row.cells[self.name]} {f'several ({some_of(marked)})' if marked else 'none'}. Each "
                    "image needs exactly one class. If one column holds the label, give "
                    f"{option('label_column')}."
                )
            return marked[0]
        if not cells:
            before, after = row.cells[: self.name], row.cells[self.name + 1 :]
            cells = [cell for cell in after if not _URL.fullmatch(cell)] or before or after
        # Kaggle's cell lists boxes after the wnid. Among several cells, too, only a wnid is unambiguous.
        wnids = {wnid for cell in cells for word in cell.split() if (wnid := leading_wnid(word))}
        if len(wnids) == 1:
            return wnids.pop()
        if len(cells) > 1 or wnids:
            columns = some_of([self.headings[column] for column in self.labels], 8)
            way_out = (
                f"Name its column with {option('label_column')} ({columns})"
                if self.labels[1:]
                else "Keep one"
            )
            raise BenchbenchError(
                f"{self.path} is ambiguous: line {row.number} ('{row.text[:80]}') has several cells that "
                f"could be the label. {way_out}, or head its column with 'label'."
            )
        number = whole_number(cells[0])
        return cells[0] if number is None else str(number)


def find_columns(
    benchmark: Benchmark, path: Path, rows: list[Row], is_in_set: Callable[[str], bool]
) -> ColumnRoles:
    """Return the roles of a table's columns. `is_in_set` tells whether a cell names an image of the set."""
    asked = loosely(benchmark.source.label_column or "")
    heading = _heading_row(rows, asked or loosely("".join(benchmark.source.group_by[:1])))
    written = list(heading.cells) if heading else []
    name = _name_column(rows, list(map(loosely, written)), is_in_set)
    has_extensions = any(names_an_image(_cell(row, name)) for row in rows)
    # Without extensions, a row of two cells cannot be told from a heading.
    is_named = asked in map(loosely, written) or group_columns(benchmark, written)
    is_headed = heading is not None and (has_extensions or len(written) > 2 or is_named)
    rows = [
        row
        for row in (rows[rows.index(heading) + 1 :] if heading and is_headed else rows)
        if len(row.cells) > max(name, 1) and (names_an_image(row.cells[name]) or not has_extensions)
    ]
    # R writes no heading above the row numbers.
    if name and loosely("".join(written[name - 1 : name])) in _NAME_HEADINGS:
        written = ["", *written] if all(len(row.cells) > len(written) for row in rows) else written
    headings = list(map(loosely, written))
    columns = _with_splits(benchmark, ColumnRoles(path, rows, name, tuple(written)), heading)
    columns = replace(columns, groups=group_columns(benchmark, written))
    if asked and (label := _headed(headings, (asked,), name)) is not None:
        return replace(columns, labels=(label,), is_explicit=True)
    label = _headed(headings, _LABEL_HEADINGS, name)
    if (len(headings) <= 2 and not columns.groups) or name >= len(headings):
        return replace(columns, is_explicit=label is not None and headings[label] == "label")

    others = [
        column for column in range(len(headings)) if column not in (name, columns.split, *columns.groups)
    ]
    useful = [column for column in others if _may_hold_labels(headings[column], rows, column)]
    open_columns = useful if label is None else []
    fitting = [at for at in open_columns if are_classes(benchmark, [_cell(row, at) for row in rows])]
    if label is None and not fitting and columns.splits and has_target_column(headings):
        return replace(columns, labels=(headings.index(TARGET),), is_explicit=True)
    bits = [column for column in others if _holds_bits(headings[column], rows, column)]
    is_roboflows = path.name.lower().startswith(_ROBOFLOW_FILE) and label in (None, *bits)
    if len(bits) > 1 and (is_roboflows or set(useful) <= set(bits)):
        classes = tuple(written[column] for column in bits)
        if is_roboflows or label is None or (len(bits) > 2 and _is_one_hot(rows, bits)):
            return replace(columns, labels=tuple(bits), classes=classes, is_explicit=True)
    if label is not None:
        return replace(columns, labels=(label,), is_explicit=headings[label] == "label")
    return replace(columns, labels=tuple(fitting or [column for column in useful if column > name] or useful))


def _with_splits(benchmark: Benchmark, columns: ColumnRoles, heading: Row | None) -> ColumnRoles:
    """Return the columns with the one that states each row's split, if there is one."""
    # Where the heading is still among the rows, it names no split.
    rows = [row for row in columns.rows if row is not heading]
    found = find_split_column(
        benchmark, columns.headings, lambda column: [_cell(row, column) for row in rows]
    )
    if not found:
        return columns
    bits = [at for at, text in enumerate(columns.headings) if _holds_bits(loosely(text), rows, at)]
    if found[0] in bits and _is_one_hot(rows, bits):
        return columns  # A one-hot table may have a class called split.
    return replace(columns, rows=rows, split=found[0], splits=tuple(found[1]))


def has_label_column(rows: list[Row]) -> bool:
    """Return whether a table may hold labels at all, and not just captions or sizes."""
    heading = _heading_row(rows)
    headings = list(map(loosely, heading.cells)) if heading else ["label"]
    return any(_may_hold_labels(text, rows[-1:], column) for column, text in enumerate(headings))


def _heading_row(rows: list[Row], asked: str = "") -> Row | None:
    # From the first image on, a cell that says "label" is a class.
    above = list(takewhile(lambda row: not any(map(names_an_image, row.cells)), rows[:_MAX_TITLE_LINES]))
    for wanted in ((asked,) if asked else (), _LABEL_HEADINGS, (*_NAME_HEADINGS, "split")):
        fitting = [row for row in above if len(row.cells) > 1 and set(map(loosely, row.cells)) & set(wanted)]
        if fitting:
            return next((row for row in fitting if len(row.cells) > 2), fitting[0])
    is_above_images = 0 < len(above) < min(len(rows), _MAX_TITLE_LINES)
    return above[-1] if is_above_images and len(above[-1].cells) >= len(rows[len(above)].cells) else None


def _headed(headings: list[str], wanted: tuple[str, ...], name: int) -> int | None:
    columns = (headings.index(heading) for heading in wanted if heading in headings)
    return next((column for column in columns if column != name), None)


def _name_column(rows: list[Row], headings: list[str], is_in_set: Callable[[str], bool]) -> int:
    """Return the likeliest column that names any of the set's images. URLs may end in .jpg too."""
    files: Counter[int] = Counter()
    urls: Counter[int] = Counter()
    is_name = cache(names_an_image)  # A table of attributes has millions of cells, and few values.
    for row in rows:
        for column, cell in enumerate(row.cells):
            if is_name(cell):
                (urls if _URL.fullmatch(cell) else files)[column] += 1
    headed = [headings.index(heading) for heading in _NAME_HEADINGS if heading in headings]
    with_extensions = [column for column in headed if column in files] + [i for i, _ in files.most_common()]
    # A column of numbers may fit by chance, so it never takes the place of file names.
    is_clear = 2 * max(files.values(), default=0) >= len(rows) - 1 and bool(files)
    candidates = with_extensions if is_clear else [*with_extensions, *urls, *headed, 0]
    fitting = (column for column in candidates if any(is_in_set(_cell(row, column)) for row in rows))
    return next(fitting, candidates[0])


def _may_hold_labels(heading: str, rows: list[Row], column: int) -> bool:
    if heading in (*_NAME_HEADINGS, *_SPLIT_HEADINGS) or _NEVER_A_LABEL.fullmatch(heading):
        return False
    return not any(_URL.fullmatch(_cell(row, column)) for row in rows)


def _is_one_hot(rows: list[Row], columns: list[int]) -> bool:
    return all(sum(_bit(_cell(row, column)) or 0 for column in columns) == 1 for row in rows)


def _holds_bits(heading: str, rows: list[Row], column: int) -> bool:
    if heading in ("", "unnamed:0") or any(_bit(_cell(row, column)) is None for row in rows):
        return False
    return not _NEVER_A_LABEL.fullmatch(heading) or any(_cell(row, column) for row in rows)
