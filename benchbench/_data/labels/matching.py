"""Comparison of a label file with a set, to decide whether it is used and report where they differ."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import computed_name
from benchbench._benchmarks.source import val_number
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.text import composed, counted, loosely, some_of
from benchbench._data.containers.base import is_image, joined, read_entries
from benchbench._data.containers.folder import Folder
from benchbench._data.index import LabelUse
from benchbench._data.labels.class_names import leading_wnid, whole_number
from benchbench._data.labels.formats import read_labels, read_splits
from benchbench._data.labels.label_file import LabelFile, label_keys
from benchbench._data.labels.labeller import Labeller, is_wnid_folder, raw_labels
from benchbench._data.labels.numbering import numberings
from benchbench._data.layout import FolderLayout, ImageGroup, in_chosen_split, only_where
from benchbench._data.locate import Location, data_root
from benchbench._data.splits import split_named
from benchbench._options import DataOptions

# CelebA keeps its splits in a table of their own, beside that of its labels.
_CELEBA_SPLITS = "list_eval_partition.csv"


def given_label_file(
    benchmark: Benchmark, location: Location, groups: list[ImageGroup], options: DataOptions
) -> LabelFile:
    """Return the file of --labels, unless it is clearly for another set."""
    assert options.labels
    is_own = benchmark.source.is_custom
    try:
        file = read_labels(options.labels, known := label_keys(groups), benchmark)
        if not file.split_table and (partition := options.labels.parent / _CELEBA_SPLITS).is_file():
            table = read_splits(partition, known, benchmark)
            file = replace(file, split_table=table, splits=table.labels if table else file.splits)
        file = file.for_set_at(location.path)
    except BenchbenchError:
        if is_own:
            raise
        return LabelFile()  # An official set that needs the file reads it again, and fails then.
    # A custom set may sort val images into classes of its own.
    has_own_classes = is_own and len({group.folder for group in groups}) > 1
    return LabelFile() if has_own_classes and file.lists_all_of_val and not _is_only_set(options) else file


def _is_only_set(options: DataOptions) -> bool:
    """Return whether the options name no other set that --labels could be for."""
    asked = [name for name in options.benchmarks or () if not computed_name(name)]
    return len(options.data or ()) <= 1 and (len(asked) == 1 if asked else not data_root(options.data_root))


def groups_to_label(benchmark: Benchmark, where: str, groups: list[ImageGroup]) -> list[ImageGroup]:
    """Return the groups to score whose folders may be mere storage: no wnid, label column or sidecar."""
    return [
        group
        for group in in_chosen_split(benchmark, where, FolderLayout(benchmark), groups)
        if group.labels[0] is None and not is_wnid_folder(benchmark, group.parsed)
    ]


def folder_label_pairs(file: LabelFile, groups: list[ImageGroup]) -> set[tuple[str, str]]:
    """Return each class folder with each label that the file gives to images in it."""
    return {
        (group.parsed.class_name or "", file.labels[key])
        for group in groups
        for key in filter(None, file.entries_of(group))
    }


def agree(benchmark: Benchmark, pairs: set[tuple[str, str]], folders: Collection[str] = ()) -> bool:
    """Return whether each pair of labels names one class, under any one numbering.

    The class folders stand for the classes of a set that has none yet.
    """

    def same(pair: tuple[str, str], table: dict[int, str]) -> bool:
        numbers = [whole_number(text) for text in pair]
        if None not in numbers:
            return numbers[0] == numbers[1]
        first, second = (
            loosely(composed(leading_wnid(text) or text if number is None else table.get(number, text)))
            for text, number in zip(pair, numbers, strict=True)
        )
        return first == second

    named = benchmark if benchmark.class_map.labels else benchmark.with_source(own_classes=tuple(folders))
    tables = numberings(named)
    return any(all(same(pair, table) for pair in pairs) for table in tables.values())


def choose_layout(
    benchmark: Benchmark, where: str, groups: list[ImageGroup], file: LabelFile
) -> tuple[FolderLayout, list[Notice]]:
    """Return a layout with class folders, unless the label file labels the images in them otherwise."""
    by_folders, labels = FolderLayout(benchmark), set(file.labels.values())
    if benchmark.manifest.corruptions:
        return by_folders, []
    by_file = FolderLayout(benchmark, labels)
    if benchmark.source.is_custom and len({group.folder for group in groups}) == 1:
        return by_file, []
    groups = groups_to_label(benchmark, where, groups)
    pairs = folder_label_pairs(file, groups)
    folders = sorted({group.parsed.class_name for group in groups if group.parsed.class_name})
    are_splits = all(map(split_named, folders))
    if not pairs and not benchmark.class_map.labels and are_splits:
        return by_file, []
    if agree(benchmark, pairs, folders):
        return by_folders, []
    if len(pairs) == len(folders) and not are_splits:
        # With one label to a folder, a folder train beside bus is a class, not a split.
        by_file = FolderLayout(benchmark, {*labels, *folders})
    if set(map(loosely, (*benchmark.class_map.labels, *labels))).isdisjoint(map(loosely, folders)):
        return by_file, []
    # The folders are named as classes, and the file may be for other images with the same names.
    keys = [key for group in groups for key in file.entries_of(group)]
    if None in keys or len(set(keys)) < len(keys):
        return by_folders, []
    is_unsure = benchmark.source.split is not None and not any(map(str.isdecimal, folders))
    differs = note("The class folders differ from the label file, so the file's labels are used.")
    return by_file, [differs] if is_unsure else []


def only_listed(
    benchmark: Benchmark, groups: list[ImageGroup], file: LabelFile
) -> tuple[list[ImageGroup], list[Notice]]:
    """Return an own set's groups without the images that its label file does not list, and a note of them."""
    # An official set is what its authors made, whatever a list holds.
    if not (benchmark.source.is_custom and (listed := file.labels_of(groups))):
        return groups, []
    unlisted = [
        path
        for group, labels in zip(groups, listed, strict=True)
        for path, label in zip(group.paths(), labels, strict=True)
        if label is None
    ]
    if not unlisted:
        return groups, []
    text = f"The label table does not list {counted(len(unlisted), 'image')} ({some_of(unlisted, 3)})"
    kept = only_where(groups, [[label is not None for label in labels] for labels in listed])
    return kept, [note(f"{text}, so the set is read without them.")]


def unused_file_doubts(
    labeller: Labeller, groups: list[ImageGroup], file: LabelFile, options: DataOptions
) -> list[Notice]:
    """Return a doubt if a label file that labelled no image was meant for this set, and differs from it."""
    benchmark, groups = labeller.benchmark, _in_first_condition(groups)
    keys = (key for group in groups for key in file.entries_of(group))
    pairs = {
        (benchmark.class_map.labels[labeller.identify(raw, name)[1]], file.labels[key])
        for key, (name, raw) in zip(keys, raw_labels(benchmark, labeller.file, groups), strict=True)
        if key and raw
    }
    # A training's label file may be for just one of its splits.
    if not pairs and _is_only_set(options) and not (file.lists_all_of_val or benchmark.source.split):
        fault = "labels none of these images"
    elif not agree(benchmark, pairs):
        fault = "gives images other labels than the set itself does"
    else:
        return []
    text = (
        f"The file of {option('labels')} is not used: it {fault}. The set's own labels count. Correct the "
        f"file, or leave {option('labels')} out."
    )
    return [doubt("labels", text)]


def _in_first_condition(groups: list[ImageGroup]) -> list[ImageGroup]:
    """Return one condition's groups, since a corruption set shows the same images under each."""
    conditions = [(group.parsed.corruption, group.parsed.level) for group in groups]
    return [group for group, condition in zip(groups, conditions, strict=True) if condition == conditions[0]]


def label_file_use(
    benchmark: Benchmark,
    location: Location,
    scored: list[ImageGroup],
    everything: list[ImageGroup],
    file: LabelFile,
) -> LabelUse | None:
    """Return which of the label file's entries match images, or None if it names no scored image."""
    folders: dict[str, ImageGroup] = {}
    for group in _in_first_condition(scored):
        for key in filter(None, file.entries_of(group)):
            _check_one_image(file, key, folders.setdefault(key, group), group)
    if not (used := set(folders)):
        return None
    _check_not_for_training(location, folders, everything, file)
    # Val's full list is often used with a part of val. A corruption set's counts show any gap.
    if file.lists_all_of_val or (benchmark.manifest.images and benchmark.manifest.corruptions):
        return LabelUse(file.path, used, set())
    absent = file.labels.keys() - used
    for folder, name in _other_images(location, everything) if absent else ():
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
    location: Location, used: dict[str, ImageGroup], everything: list[ImageGroup], file: LabelFile
) -> None:
    """Refuse a training image's line as the label of a held-out image that has the same name."""
    top, default = location.path.absolute().name, Path(file.path).stem
    doubtful = {
        key
        for key, group in used.items()
        if split_named(file.splits.get(key, default)) == "train"
        and not group.parsed.class_name
        and group.labels[0] is None
        and split_named(joined(top, group.parsed.root)) in ("val", "test")
    }
    if not doubtful or file.has_whole_paths:
        return
    for folder, name in _other_images(location, everything):
        if (key := file.entry_of(folder, name)) in doubtful and split_named(
            f"{file.top}/{folder}"
        ) == "train":
            raise BenchbenchError(
                f"{file.path} labels the training image {name}, and not {used[key].folder or top}/{name}, "
                "which has the same name. Give the held-out split's own labels."
            )


def _other_images(location: Location, groups: list[ImageGroup]) -> Iterator[tuple[str, str]]:
    """Yield the folder and name of each image that a label file may also serve, in any split."""
    yield from ((group.folder, name) for group in groups for name in group.names)
    top = location.path.absolute()
    if split := split_named(top.name):
        for other in read_entries(top.parent).folders:
            if split_named(other) not in (None, split):
                files = Folder.of_tree(top.with_name(other))
                yield from zip((joined(other, folder) for folder in files.folders), files.names, strict=True)


def _real_entries(benchmark: Benchmark, file: LabelFile, used: set[str], absent: set[str]) -> set[str]:
    """Return the names of the absent entries, without headings, titles and the rows of other splits."""
    splits = {None, *map(file.splits.get, used)}
    uses = Counter(file.labels.values())
    classes = set(benchmark.class_map.labels)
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
