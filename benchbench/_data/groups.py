"""The groups of --group-by: each image's, from its table's columns, and their sizes in the whole set."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from benchbench._benchmarks.own_tests import Shift
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import doubt, warn
from benchbench._core.text import all_of, composed, counted, loosely, natural_key, some_of
from benchbench._data.containers.base import Container
from benchbench._data.imagenet_x import IMAGENET_X, is_imagenet_x, with_factors
from benchbench._data.index import ImageIndex
from benchbench._data.labels.class_names import whole_number
from benchbench._data.labels.columns import CELL_SEPARATOR
from benchbench._data.labels.label_file import LabelFile
from benchbench._data.layout import ImageGroup
from benchbench._data.locate import data_root
from benchbench._data.splits import split_named
from benchbench._options import DataOptions
from benchbench._results.schema import Group, Grouping

_BLANK = "(blank)"
# Beyond these a column holds ids or measurements, and chance alone would choose the lowest group.
_MAX_VALUES, _FEW_VALUES, _MIN_MEAN_SIZE = 1000, 10, 5


class _Line(NamedTuple):
    """What a table says about one image, as it is written there."""

    label: str | None
    cells: tuple[str, ...]
    split: str


_Lines = Iterator[tuple[tuple[Container | None, int | str], _Line]]
"""Each image's container and key, with its line. An image that is only listed has no container."""


def with_table_groups(found: ImageIndex, folders: list[ImageGroup], file: LabelFile) -> ImageIndex:
    """Return an index with its images' groups, if its table has the columns. `folders` are of all splits."""
    columns = found.benchmark.source.group_by
    if not (lines := dict(_lines_of_rows(folders)) or dict(_lines_of_file(folders, file))):
        return found
    unlisted, first = _Line(None, ("",) * len(columns), ""), np.unique(found.image, return_index=True)[1]
    places = zip(found.container[first].tolist(), found.key[first].tolist(), strict=True)
    scored = [lines.get((found.containers[container], key), unlisted) for container, key in places]
    if all(line is unlisted for line in scored):
        return found
    training = [line for line in lines.values() if _is_training(line.split)]
    values = _tidied(line.cells for line in (*scored, *training))
    names = {cells: ", ".join(map("{}={}".format, columns, tidy)) for cells, tidy in values.items()}

    # The scored images show which class each label stands for.
    labels = found.benchmark.class_map.labels
    classes = {line.label: labels[label] for line, label in zip(scored, found.labels.tolist(), strict=True)}
    counts = Counter((classes.get(line.label, line.label), names[line.cells]) for line in training)
    is_counted = all(line.label for line in training)
    found = _grouped(found, [names[line.cells] for line in scored], counts if is_counted else Counter())
    if blank := [
        image for image, line in zip(found.ids, scored, strict=True) if _BLANK in values[line.cells]
    ]:
        text = (
            f"The table gives no {' or '.join(columns)} for {counted(len(blank), 'image')} "
            f"({some_of(blank, 3)}), and worst_group may depend on them. Fill them in, or they count as "
            "groups of their own."
        )
        found = replace(found, notices=[*found.notices, doubt("labels", text)])
    return found


@cache
def _is_training(split: str) -> bool:
    return split_named(split) == "train"


def _lines_of_rows(folders: list[ImageGroup]) -> _Lines:
    """Yield the lines of the tables that hold the images themselves."""
    for folder in folders:
        table = folder.part.container
        for key, label in zip(folder.keys, folder.labels, strict=True) if table.groups else ():
            split = table.splits[key] if table.splits else ""
            yield (table, key), _Line(label or folder.folder.rpartition("/")[2], table.groups[key], split)


def _lines_of_file(folders: list[ImageGroup], file: LabelFile) -> _Lines:
    """Yield the lines of a label table. The training images need not be there to be counted."""
    if not (table := file.group_table):
        return
    splits, unseen = file.split_table.labels if file.split_table else table.splits, dict(table.labels)

    def line(entry: str, label: str | None) -> _Line:
        cells = tuple(table.labels[entry].split(CELL_SEPARATOR))
        return _Line(file.labels.get(entry, label), cells, splits.get(entry, ""))

    for folder in folders:
        for key, entry, label in zip(folder.keys, table.entries_of(folder), folder.labels, strict=True):
            if entry:
                unseen.pop(entry, None)
                yield (folder.part.container, key), line(entry, label or folder.folder.rpartition("/")[2])
    yield from (((None, entry), line(entry, table.folder_of(entry).rpartition("/")[2])) for entry in unseen)


def _tidied(rows: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str, ...]]:
    """Return each distinct row in one spelling, since tables mix Land with land and 1.0 with 1."""
    spellings: dict[tuple[int, str], str] = {}

    def tidy(column: int, cell: str) -> str:
        text = composed(cell.strip()) if (number := whole_number(cell)) is None else str(number)
        plain = unicodedata.normalize("NFKC", text).lower().rstrip(".")
        return _BLANK if plain in ("", "nan") else spellings.setdefault((column, plain), text)

    commonest = Counter(rows).most_common()
    return {cells: tuple(tidy(*cell) for cell in enumerate(cells)) for cells, _ in commonest}


def _grouped(
    found: ImageIndex, names: Sequence[str], training: Counter[tuple[str | None, str]]
) -> ImageIndex:
    """Return an index with these groups, given the training images of each class and group."""
    source, labels = found.benchmark.source, found.benchmark.class_map.labels
    groups: list[tuple[str | None, str]] = list(
        zip(map(labels.__getitem__, found.labels.tolist()), names, strict=True)
    )
    sizes, values = Counter(groups), len(set(names))
    if values > _MAX_VALUES or (values > _FEW_VALUES and len(names) < _MIN_MEAN_SIZE * len(sizes)):
        raise BenchbenchError(
            f"{option('group_by', ','.join(source.group_by))} finds {values:,} values in {found.where}, "
            f"which cut its {len(names):,} images into {len(sizes):,} groups. The lowest of those would be "
            "chance. Name a column with few values, or add one that puts these into a few bins."
        )
    places: dict[str | None, int] = {label: place for place, label in enumerate(labels)}
    ordered = sorted(
        sizes | training, key=lambda item: (places.get(item[0], len(places)), natural_key(item[1]))
    )
    # Two runs pair their groups by position, so that counts and their spelling does not.
    digest, numbers = xxhash.xxh3_64(), {group: place for place, group in enumerate(ordered)}
    for photograph, group in sorted(zip(map(source.photograph_of, found.ids), groups, strict=True)):
        digest.update(ascii((photograph, numbers[group], training[group])).encode())
    grouping = Grouping(
        columns=list(source.group_by),
        groups=[
            Group(
                label=label,
                name=name,
                images=sizes[label, name],
                training_images=training[label, name] if training else None,
            )
            for label, name in ordered
        ],
        checksum=f"{','.join(sorted(map(loosely, source.group_by)))} {digest.hexdigest()[:10]}",
    )
    return replace(found, groups=list(names), grouping=grouping)


def grouped_sets(sets: list[ImageIndex], options: DataOptions) -> list[ImageIndex]:
    """Return the sets with the groups that come from outside their own tables. Raise if none has any."""
    columns = options.group_by or ()
    if any(map(is_imagenet_x, columns)):
        return _with_imagenet_x(sets, options)
    sets = [_with_groups_of_originals(found, sets) for found in sets]
    if not any(found.grouping for found in sets):
        raise BenchbenchError(
            f"No table of {some_of(dict.fromkeys(found.where for found in sets))} has the "
            f"{'columns' if columns[1:] else 'column'} {all_of(columns)} for its images. Correct "
            f"{option('group_by')}, or give the table with {option('labels')}. A pack has only the groups "
            "that it was made with."
        )
    for found in sets:
        if found.benchmark.source.is_custom and not found.grouping:
            warn(
                f"It has no groups, because no table gives its images' {all_of(columns)}.",
                found.benchmark.name,
            )
    return sets


def _with_imagenet_x(sets: list[ImageIndex], options: DataOptions) -> list[ImageIndex]:
    are_val = [found.benchmark.is_clean and found.benchmark.source.shows_val_images for found in sets]
    if len(options.group_by or ()) > 1 or not any(are_val):
        raise BenchbenchError(
            f"{option('group_by', IMAGENET_X.name)} takes no other column, and is for ImageNet's val set. "
            f"Give it alone, with {option('data', {IMAGENET_X.clean: 'PATH'})}."
        )
    root = data_root(options.data_root)
    return [
        with_factors(found, root) if is_val else found for found, is_val in zip(sets, are_val, strict=True)
    ]


def _with_groups_of_originals(found: ImageIndex, sets: list[ImageIndex]) -> ImageIndex:
    """Return a shift that holds corrupted copies of the clean images with those images' groups."""
    shift = found.benchmark
    if found.grouping or not (isinstance(shift, Shift) and shift.source.shows_clean_images):
        return found
    clean = next((other for other in sets if other.benchmark.name == shift.clean), found)
    group_of = dict(zip(clean.ids, clean.groups or (), strict=False))
    if not (clean.grouping and group_of.keys() >= set(found.ids)):
        return found
    return replace(found, groups=[group_of[image] for image in found.ids], grouping=clean.grouping)
