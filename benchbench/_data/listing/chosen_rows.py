"""The images that a set's tables choose: those that a label table lists, in the split to read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._core.notices import Notice, note
from benchbench._core.text import counted, some_of
from benchbench._data.containers.base import joined
from benchbench._data.labels.label_files import LabelFile
from benchbench._data.labels.resolve import LabelSources
from benchbench._data.listing.layout import ImageGroup
from benchbench._data.listing.stated_splits import choose_split


class ChosenRows(NamedTuple):
    """The images that remain, and what was left aside."""

    groups: list[ImageGroup]
    split: str | None
    """Their split, if a column states it."""
    notices: list[Notice]


def chosen_rows(
    benchmark: Benchmark, where: str, groups: list[ImageGroup], given: LabelSources
) -> ChosenRows:
    """Return the groups without unlisted images, and without those that a column puts in another split."""
    notices = []
    # An official set is what its authors made, whatever a list holds.
    if benchmark.is_custom and (listed := _cells(given.file, given.top, groups)):
        unlisted = [
            path
            for group, cells in zip(groups, listed, strict=True)
            for path, cell in zip(group.paths(), cells, strict=True)
            if cell is None
        ]
        groups = _only(groups, [[cell is not None for cell in cells] for cells in listed])
        if unlisted:
            text = f"The label table does not list {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)})"
            notices.append(note(f"{text}, so the set is read without them."))
    table = given.file.split_table or LabelFile()
    splits = _cells(table, given.top, groups) or [
        [column[key] for key in group.keys]
        if (column := group.part.container.splits)
        else [None] * len(group.keys)
        for group in groups
    ]
    counts = Counter(cell or "" for cells in splits for cell in cells)
    if not any(counts) or (split := choose_split(benchmark, counts, table.path or where)) is None:
        return ChosenRows(groups, None, notices)
    if others := [
        f"{name or 'no split'} ({count:,})" for name, count in sorted(counts.items()) if name != split
    ]:
        notices.append(
            note(f"Read the split {split} ({counted(counts[split], 'image')}), and not {some_of(others)}.")
        )
    return ChosenRows(_only(groups, [[cell == split for cell in cells] for cells in splits]), split, notices)


def _cells(table: LabelFile, top: str, groups: list[ImageGroup]) -> list[list[str | None]]:
    """Return what the table says of each image, by group, or nothing if it names none of them."""
    if not table.labels:
        return []
    keys = [[table.entry_of(joined(top, group.folder), name) for name in group.names] for group in groups]
    folders = defaultdict(set)
    for group, found in zip(groups, keys, strict=True):
        for key in filter(None, found):
            folders[key].add(group.folder)
    for key, places in folders.items():
        # A line for cat/1.png does not list dog/1.png.
        if len(places) > 1:
            folders[key] = {place for place in places if table.may_lie_in(key, place)} or places
    cells = [
        [table.labels[key] if key and group.folder in folders[key] else None for key in found]
        for group, found in zip(groups, keys, strict=True)
    ]
    return cells if folders else []


def _only(groups: list[ImageGroup], masks: Sequence[Sequence[bool]]) -> list[ImageGroup]:
    return [group.only(mask) for group, mask in zip(groups, masks, strict=True) if any(mask)]
