"""Comparison of a label file with a set, to decide whether it is used and report where they differ."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from benchbench._benchmarks.base import Benchmark, val_number
from benchbench._benchmarks.registry import computed_name
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.text import composed, loosely, printable
from benchbench._core.user_files.text import is_wnid, leading_wnid, whole_number
from benchbench._data.containers.base import is_image, joined, read_entries, unpacked_name
from benchbench._data.containers.folder import Folder
from benchbench._data.labels.devkit import read_labels
from benchbench._data.labels.label_files import LabelFile, LabelUse, label_key
from benchbench._data.labels.numbering import numberings
from benchbench._data.labels.resolve import Labeller, LabelSources
from benchbench._data.listing.layout import (
    IMAGE_FOLDER,
    FolderLayout,
    ImageGroup,
    in_chosen_split,
    split_named,
)
from benchbench._data.listing.left_out import records
from benchbench._data.listing.locate import Location, data_root
from benchbench._options import DataOptions
from benchbench._results.schema import LeftOut

_ABSENT = "Add the images, or remove their lines from the label file."


def given_labels(
    benchmark: Benchmark, location: Location, groups: list[ImageGroup], options: DataOptions
) -> LabelSources:
    """Return label sources that hold the file of --labels, unless it is clearly for another set."""
    sources = LabelSources(benchmark.is_imagenet, top=unpacked_name(location.path.absolute().as_posix()))
    assert options.labels
    try:
        file = read_labels(options.labels, _keys_in(groups), benchmark)
    except BenchbenchError:
        if benchmark.is_custom:
            raise
        return sources  # An official set that needs the file reads it again, and fails then.
    # A custom set may sort val images into classes of its own.
    has_own_classes = benchmark.is_custom and len({group.folder for group in groups}) > 1
    is_for_val = has_own_classes and file.lists_all_of_val and not _is_only_set(options)
    return sources if is_for_val else replace(sources, file=file)


def _keys_in(groups: list[ImageGroup]) -> set[str]:
    return set(map(label_key, {name for group in groups for name in group.names}))


def names_any(groups: list[ImageGroup], given: LabelSources) -> bool:
    """Return whether the label file names any of these images."""
    return bool(given.file.labels) and any(any(_entries(group, given)) for group in groups)


def _in_first_condition(groups: list[ImageGroup]) -> list[ImageGroup]:
    """Return one condition's groups, since a corruption set shows the same images under each."""
    conditions = [(group.parsed.corruption, group.parsed.level) for group in groups]
    return [group for group, condition in zip(groups, conditions, strict=True) if condition == conditions[0]]


def _entries(group: ImageGroup, sources: LabelSources) -> Iterator[str | None]:
    folder = joined(sources.top, group.folder)
    return (sources.file.entry_of(folder, name) for name in group.names)


def labels_in(groups: list[ImageGroup], given: LabelSources) -> set[str]:
    """Return every text that may be the label of one of these images."""
    labels = {*given.file.classes} | {
        name for part in {group.part for group in groups} for name in part.container.class_names
    }
    for group in groups:
        keys = set(filter(None, _entries(group, given))) if given.file.labels else set()
        own = {given.file.labels[key] for key in keys} | set(filter(None, group.labels))
        labels |= own or {
            path.rpartition("/")[2] for path in (group.folder, group.folder.removesuffix(f"/{IMAGE_FOLDER}"))
        }
    return labels


def choose_layout(
    benchmark: Benchmark, where: str, groups: list[ImageGroup], given: LabelSources
) -> tuple[FolderLayout, list[Notice]]:
    """Return a layout with class folders, unless the label file labels the images in them otherwise."""
    by_folders, file = FolderLayout(benchmark), given.file
    if benchmark.manifest.corruptions:
        return by_folders, []
    by_file = FolderLayout(benchmark, set(file.labels.values()))
    if benchmark.is_custom and len({group.folder for group in groups}) == 1:
        return by_file, []
    # Only a folder without a wnid, label column or sidecar can be mere storage.
    open_groups = [
        group
        for group in in_chosen_split(benchmark, where, by_folders, groups)
        if group.labels[0] is None and not (benchmark.is_imagenet and is_wnid(group.parsed.class_name or ""))
    ]
    entries = [(group.parsed.class_name, key) for group in open_groups for key in _entries(group, given)]
    pairs = {(folder or "", file.labels[key]) for folder, key in entries if key}
    folders = sorted({folder for folder, _ in entries if folder})
    if not pairs and not benchmark.classes and all(map(split_named, folders)):
        return by_file, []
    if not pairs or agree(
        benchmark if benchmark.classes else replace(benchmark, own_classes=tuple(folders)), pairs
    ):
        return by_folders, []
    classes = set(map(loosely, (*benchmark.classes, *file.labels.values())))
    if len(pairs) == len(folders) and not all(map(split_named, folders)):
        # With one label to a folder, a folder train beside bus is a class, not a split.
        by_file = FolderLayout(benchmark, {*file.labels.values(), *folders})
    if classes.isdisjoint(map(loosely, folders)):
        return by_file, []
    # The folders are named as classes, and the file may be for other images with the same names.
    keys = [key for _, key in entries]
    if None in keys or len(set(keys)) < len(keys):
        return by_folders, []
    is_unsure = benchmark.split is not None and not any(map(str.isdecimal, folders))
    differs = note("The class folders differ from the label file, so the file's labels are used.")
    return by_file, [differs] if is_unsure else []


def agree(benchmark: Benchmark, pairs: set[tuple[str, str]]) -> bool:
    """Return whether each pair of labels names one class, under any one numbering."""

    def same(pair: tuple[str, str], table: dict[int, str]) -> bool:
        numbers = [whole_number(text) for text in pair]
        if None not in numbers:
            return numbers[0] == numbers[1]
        first, second = (
            loosely(composed(leading_wnid(text) or text if number is None else table.get(number, text)))
            for text, number in zip(pair, numbers, strict=True)
        )
        return first == second

    return any(all(same(pair, table) for pair in pairs) for table in numberings(benchmark).values())


def unused_file_doubts(
    labeller: Labeller, groups: list[ImageGroup], given: LabelSources, options: DataOptions
) -> list[Notice]:
    """Return a doubt if a label file that labelled no image was meant for this set, and differs from it."""
    benchmark, file = labeller.benchmark, given.file
    pairs: set[tuple[str, str]] = set()
    for group in _in_first_condition(groups):
        for name, label, key in zip(group.names, group.labels, _entries(group, given), strict=True):
            if key and (raw := labeller.sources.label_of(group.parsed, name, label)):
                pairs.add((benchmark.classes[labeller.identify(raw, name)[1]], file.labels[key]))
    # A training's label file may be for just one of its splits.
    if not pairs and _is_only_set(options) and not (file.lists_all_of_val or benchmark.split):
        fault = "labels none of these images"
    elif not agree(benchmark, pairs):
        fault = "gives images other labels than the set itself does"
    else:
        return []
    return [
        doubt(
            "labels",
            f"The file of --labels is not used: it {fault}. The set's own labels count. Correct the file, or "
            "leave --labels out.",
        )
    ]


def _is_only_set(options: DataOptions) -> bool:
    """Return whether the options name no other set that --labels could be for."""
    asked = [name for name in options.benchmarks or () if not computed_name(name)]
    return len(options.data or ()) <= 1 and (len(asked) == 1 if asked else not data_root(options.data_root))


def label_file_use(
    benchmark: Benchmark,
    location: Location,
    scored: list[ImageGroup],
    everything: list[ImageGroup],
    sources: LabelSources,
) -> LabelUse | None:
    """Return which of the label file's entries match images, or None if it names no scored image."""
    file = sources.file
    folders: dict[str, ImageGroup] = {}
    for group in _in_first_condition(scored):
        for key in filter(None, _entries(group, sources)):
            _check_one_image(file, key, folders.setdefault(key, group), group)
    if not (used := set(folders)):
        return None
    _check_not_for_training(location, folders, everything, sources)
    # Val's full list is often used with a part of val. A corruption set's counts show any gap.
    if file.lists_all_of_val or (benchmark.manifest.images and benchmark.manifest.corruptions):
        return LabelUse(file.path, used, set())
    absent = file.labels.keys() - used
    for folder, name in _other_images(location, everything, sources) if absent else ():
        absent.discard(file.entry_of(folder, name) or "")
    return LabelUse(file.path, used, _real_entries(benchmark, file, used, absent))


def _check_one_image(file: LabelFile, key: str, first: ImageGroup, other: ImageGroup) -> None:
    """Refuse a line that would label images in two storage folders."""
    is_flat = not (first.parsed.class_name or first.parsed.corruption) and first.labels[0] is None
    if is_flat and first.folder != other.folder and val_number(key) is None:
        raise BenchbenchError(
            f"{file.path} is ambiguous: {first.folder or '.'} and {other.folder or '.'} both hold "
            f"{file.names[key]}. Write each image with its folder, or name just one of these folders."
        )


def _check_not_for_training(
    location: Location, used: dict[str, ImageGroup], everything: list[ImageGroup], sources: LabelSources
) -> None:
    """Refuse a training image's line as the label of a held-out image that has the same name."""
    file, top = sources.file, location.path.absolute().name
    default = Path(file.path).stem
    doubtful = {
        key
        for key, group in used.items()
        if split_named(file.splits.get(key, default)) == "train"
        and not group.parsed.class_name
        and group.labels[0] is None
        if split_named(joined(top, group.parsed.root)) in ("val", "test")
    }
    for folder, name in (
        _other_images(location, everything, sources) if doubtful and not file.has_whole_paths else ()
    ):
        if (key := file.entry_of(folder, name)) in doubtful and split_named(folder) == "train":
            raise BenchbenchError(
                f"{file.path} labels the training image {name}, and not {used[key].folder or top}/{name}, "
                "which has the same name. Give the held-out split's own labels."
            )


def _other_images(
    location: Location, groups: list[ImageGroup], sources: LabelSources
) -> Iterator[tuple[str, str]]:
    """Yield the folder and name of each image that a label file may also serve, in any split."""
    for group in groups:
        yield from ((joined(sources.top, group.folder), name) for name in group.names)
    top = location.path.absolute()
    if split := split_named(top.name):
        for name in read_entries(top.parent).folders:
            if split_named(name) not in (None, split):
                sibling = Folder.of_tree(top.with_name(name))
                yield from zip(
                    (joined(name, folder) for folder in sibling.folders), sibling.names, strict=True
                )


def _real_entries(benchmark: Benchmark, file: LabelFile, used: set[str], absent: set[str]) -> set[str]:
    """Return the names of the absent entries, without headings, titles and the rows of other splits."""
    splits = {None, *map(file.splits.get, used)}
    uses = Counter(file.labels.values())
    classes = set(benchmark.classes)
    leading = set(takewhile(lambda key: key not in used, file.labels))
    names = set()
    for key in absent:
        name, label = file.names.get(key, key).rpartition("/")[2], file.labels[key]
        # Where names have no extension, "id,breed" above the rows and "Total,30" below look like entries.
        may_be_heading = key in leading or name.lower() == "total"
        is_entry = is_image(name) or uses[label] > 1 or label in classes or not may_be_heading
        if is_entry and file.splits.get(key) in splits:
            names.add(joined(key.rpartition("/")[0], name))
    return names


def absent_files(names: set[str], label_file: str) -> list[LeftOut]:
    """Return a record of the files that a label file names and the set lacks, if there are any."""
    named_in = printable(Path(label_file).name)
    return [files.model_copy(update={"named_in": named_in}) for files in records({_ABSENT: names})]
