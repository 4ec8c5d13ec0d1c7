"""The label files that exports put beside their images, such as metadata.csv.

Each file labels only the images in and below its own folder, so every split may have one, with the same
file names.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt, note
from benchbench._core.text import composed, loosely
from benchbench._core.user_files import refuse_failed_download
from benchbench._data.containers.base import joined
from benchbench._data.labels.columns import has_label_column
from benchbench._data.labels.formats import parse_label_file
from benchbench._data.labels.label_file import (
    LabelFile,
    LabelTable,
    exact_key,
    label_key,
    label_keys,
)
from benchbench._data.labels.matching import agree, folder_label_pairs, groups_to_label
from benchbench._data.layout import IMAGE_FOLDER, FolderLayout, ImageGroup, in_chosen_split
from benchbench._data.locate import MetadataFile, read_member
from benchbench._data.splits import TARGET, is_own_clean_set, split_named


def read_metadata(
    benchmark: Benchmark, where: str, files: list[MetadataFile], groups: list[ImageGroup], *, is_named: bool
) -> tuple[LabelFile, list[Notice]]:
    """Return the labels of these files if the images need them, and a doubt if they differ from folders.

    A file that --labels names is treated as any other given file, except that it keeps to its own folder.
    Columns of splits and groups count even where the labels do not.
    """
    stored = in_chosen_split(benchmark, where, FolderLayout(benchmark, ()), groups)
    above = {path for group in stored for path in ("", *accumulate(group.folder.split("/"), joined))}
    if is_named and files[0].folder not in above:
        raise BenchbenchError(
            f"{files[0].path} labels another split than the one to read. Leave out {option('labels')}, so "
            "that each split's own file is used, or name that split's folder."
        )
    files = [file for file in files if file.folder in above]

    @cache
    def table_of(file: MetadataFile) -> LabelTable:
        content = read_member(file.container, file.key)
        refuse_failed_download(content[:512], Path(file.path), "label file")
        rows = parse_label_file(Path(file.path), content)
        return LabelTable(benchmark, rows, label_keys(_below(file, groups)))

    def is_readable(file: MetadataFile) -> bool:
        try:
            return bool(table_of(file))
        except BenchbenchError:  # If its labels are needed, reading those says what is wrong.
            return False

    def read_labels(file: MetadataFile) -> LabelFile | None:
        may_label = has_label_column(table_of(file).table.rows) or benchmark.source.label_column
        return table_of(file).labels() if may_label else None

    # A file's labels, splits and groups have the same entries.
    paths: dict[MetadataFile, dict[str, str]] = {}
    merged, readable = partial(_merged, groups, paths), list(filter(is_readable, files))
    splits = merged(readable, lambda file: table_of(file).splits)
    grouped = merged(readable, lambda file: table_of(file).groups)
    read = partial(merged, files, read_labels)
    if is_named or (benchmark.source.label_column and is_own_clean_set(benchmark)):
        labels, notices = read(), list[Notice]()
    else:
        labels, notices = _unless_in_class_folders(benchmark, where, files, groups, read)
    split_table, group_table = (table if table.labels else None for table in (splits, grouped))
    return replace(labels, split_table=split_table, group_table=group_table), notices


def _unless_in_class_folders(
    benchmark: Benchmark,
    where: str,
    files: list[MetadataFile],
    groups: list[ImageGroup],
    read: Callable[[], LabelFile],
) -> tuple[LabelFile, list[Notice]]:
    """Return the files' labels, or none where the folders are classes and not mere storage."""
    if not ((scored := groups_to_label(benchmark, where, groups)) and files):
        return LabelFile(), []
    folders = sorted({group.parsed.class_name for group in scored if group.parsed.class_name})
    has_class_folders = len(folders) > (0 if benchmark.class_map.labels else 1) and not all(
        map(split_named, folders)
    )
    # Beside class folders, or outside the set, a table of this name may be about anything.
    is_needed = not (has_class_folders or files[0].above)
    try:
        file = read()
    except BenchbenchError:
        if is_needed:
            raise
        return LabelFile(), []
    if is_needed and benchmark.source.is_custom and not file.labels:
        raise BenchbenchError(
            f"{files[0].path} has no column of labels. Add one headed 'label', or give "
            f"{option('label_column')}."
        )
    if not has_class_folders:
        return file, []
    if agree(benchmark, pairs := folder_label_pairs(file, scored), folders):
        return LabelFile(), []
    if set(map(loosely, folders)).isdisjoint(loosely(label) for _, label in pairs):
        is_mixed = len(pairs) > len({folder for folder, _ in pairs})
        # Waterbirds sorts its two classes into folders by species.
        if file.is_explicit and (is_mixed or loosely(file.label_column or "") == TARGET):
            text = f"The classes are {Path(file.path).name}'s column {file.label_column}, not the folders."
            return file, [] if is_mixed else [note(text)]
        if benchmark.class_map.labels and not is_mixed:
            return LabelFile(), []
    text = (
        f"The class folders give other labels than {Path(file.path).name} does, and the folders count. "
        f"To use the file, name it with {option('labels')}. Otherwise move it away."
    )
    return LabelFile(), [doubt("labels", text)]


def _below(file: MetadataFile, groups: list[ImageGroup]) -> list[ImageGroup]:
    return [group for group in groups if f"{group.folder}/".startswith(f"{file.folder}/".lstrip("/"))]


def _merged(
    groups: list[ImageGroup],
    paths_by_file: dict[MetadataFile, dict[str, str]],
    files: list[MetadataFile],
    read: Callable[[MetadataFile], LabelFile | None],
) -> LabelFile:
    """Return one label file whose keys are whole paths. The nearest file above an image labels it."""
    labels: dict[str, str] = {}
    names: dict[str, str] = {}
    splits: dict[str, str] = {}
    sources: dict[str, MetadataFile] = {}
    tables = []
    for file in sorted(files, key=lambda file: len(file.folder)):
        if not ((table := read(file)) and table.labels):
            continue
        below = _below(file, groups)
        paths = paths_by_file[file] = paths_by_file.get(file) or _paths_of_entries(file, table, below)
        if file.above and label_keys(below).isdisjoint(label_key(table.names[entry]) for entry in paths):
            continue
        tables.append(table)
        for entry, key in paths.items():
            if key in sources and sources[key].folder == file.folder and labels[key] != table.labels[entry]:
                raise BenchbenchError(
                    f"{sources[key].path} and {file.path} give {table.names[entry]} different labels. "
                    "Keep one."
                )
            labels[key], names[key], sources[key] = table.labels[entry], table.names[entry], file
            if entry in table.splits:
                splits[key] = table.splits[entry]
    if not tables:
        return LabelFile()
    first = tables[0]
    classes = first.classes if all(table.classes == first.classes for table in tables) else ()
    is_explicit = all(table.is_explicit for table in tables)
    return LabelFile(
        labels, names, splits, first.path, classes, is_explicit, first.label_column, has_whole_paths=True
    )


def _paths_of_entries(file: MetadataFile, table: LabelFile, groups: list[ImageGroup]) -> dict[str, str]:
    """Return the key of each entry's image below the set, or of where it would be if it is missing."""
    matches: dict[str, set[str]] = {}
    for group in groups:
        folder = composed(joined(file.above, group.folder.removeprefix(file.folder).lstrip("/")))
        for name in group.names:
            if (entry := table.entry_of(folder, name)) and table.may_lie_in(entry, folder):
                matches.setdefault(entry, set()).add(group.folder)
    paths = {}
    for entry, name in table.names.items():
        written = table.folder_of(entry)
        # A file beside the set's folder may be about its neighbours, unless it names this one.
        if file.above and file.above not in (written or IMAGE_FOLDER).split("/"):
            continue
        expected = joined(file.folder, written.removeprefix(file.above).lstrip("/"))
        found = matches.get(entry, {expected})
        if len(found) > 1 and expected not in found:
            raise BenchbenchError(
                f"{file.path} is ambiguous: {' and '.join(sorted(found)[:2])} both hold {name}. Write each "
                "image with its folder."
            )
        paths[entry] = exact_key(expected if expected in found else min(found), name)
    return paths
