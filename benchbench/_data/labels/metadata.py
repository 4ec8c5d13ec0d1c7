"""Discovery of the label files that exports put beside their images, such as metadata.csv.

Each file labels only the images in and below its own folder, so every split may have one, with the same
file names.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, doubt
from benchbench._core.text import composed, loosely
from benchbench._core.user_files.text import Row, is_wnid
from benchbench._data.containers.base import (
    METADATA_NAMES,
    Container,
    SetPart,
    UnreadableImage,
    is_metadata,
    joined,
    reason_of,
)
from benchbench._data.containers.folder import Folder
from benchbench._data.labels.checks import agree
from benchbench._data.labels.devkit import find_val_labels
from benchbench._data.labels.label_files import (
    LabelFile,
    exact_key,
    label_key,
    labels_of,
    metadata_rows,
    splits_of,
)
from benchbench._data.labels.resolve import LabelSources
from benchbench._data.listing.layout import (
    IMAGE_FOLDER,
    FolderLayout,
    ImageGroup,
    in_chosen_split,
    split_named,
)
from benchbench._data.listing.locate import Location


class Metadata(NamedTuple):
    """A label file that lies among a set's images."""

    folder: str
    """The folder below the set whose images it labels."""
    path: str
    read: Callable[[], bytes]
    above: str = ""
    """The name of the set's own folder, if the file lies beside that folder."""


def find_metadata(benchmark: Benchmark, location: Location, parts: list[SetPart]) -> list[Metadata]:
    """Return the label files in a set, or else those beside its folder."""
    if benchmark.manifest.corruptions:
        return []
    if benchmark.shows_val_images and find_val_labels(location.path):
        return []
    found = [
        Metadata(joined(part.prefix, files.folders[key]), files.locate(key), partial(_read, files, key))
        for part in parts
        if not (files := part.container).is_table
        for key, name in files.other_files.items()
        if is_metadata(name)
    ]
    if found or location.files or not (top := location.path.absolute()).is_dir():
        return found
    beside = Folder(top.parent, [("", name) for name in METADATA_NAMES if top.with_name(name).is_file()])
    return [
        Metadata("", beside.locate(key), partial(_read, beside, key), top.name)
        for key in range(len(beside.names))
    ]


def _read(container: Container, key: int) -> bytes:
    try:
        return next(container.fetch([key]))()[0]
    except (OSError, UnreadableImage) as error:
        raise BenchbenchError(
            f"Cannot read {container.locate(key)}: {reason_of(error)}. Fix or remove it."
        ) from None


def named_among(files: list[Metadata], labels: Path) -> list[Metadata]:
    """Return the file in the set that --labels names, if it names one."""
    return [file for file in files if not file.above and Path(file.path).resolve() == labels.resolve()]


def metadata_labels(
    benchmark: Benchmark, where: str, files: list[Metadata], groups: list[ImageGroup], *, is_named: bool
) -> tuple[LabelSources, list[Notice]]:
    """Return the labels of these files if the images need them, and a doubt if they differ from folders.

    A file that --labels names is treated as any other given file, except that it keeps to its own folder.
    A column of splits counts even where the labels do not.
    """
    stored = in_chosen_split(benchmark, where, FolderLayout(benchmark, ()), groups)
    above = {path for group in stored for path in ("", *accumulate(group.folder.split("/"), joined))}
    if is_named and files[0].folder not in above:
        raise BenchbenchError(
            f"{files[0].path} labels another split than the one to read. Leave out --labels, so that each "
            "split's own file is used, or name that split's folder."
        )
    files = [file for file in files if file.folder in above]
    splits = _merged(files, groups, partial(_splits, benchmark))
    labels, notices = _labels(benchmark, where, files, groups, is_named=is_named)
    file = replace(labels, split_table=splits if splits.labels else None)
    return LabelSources(benchmark.is_imagenet, file), notices


def _splits(benchmark: Benchmark, file: Metadata, known: set[str]) -> LabelFile:
    rows: list[Row] = []
    with suppress(BenchbenchError):  # If its labels are needed, reading those says what is wrong.
        rows = metadata_rows(file.read(), file.path)
    return splits_of(benchmark, file.path, rows, known)


def _labels(
    benchmark: Benchmark, where: str, files: list[Metadata], groups: list[ImageGroup], *, is_named: bool
) -> tuple[LabelFile, list[Notice]]:
    def read(file: Metadata, known: set[str]) -> LabelFile:
        return labels_of(benchmark, file.path, metadata_rows(file.read(), file.path), known)

    none = LabelFile()
    if is_named or (benchmark.label_column and benchmark.is_custom and benchmark.is_clean):
        return _merged(files, groups, read), []
    scored = [
        group
        for group in in_chosen_split(benchmark, where, FolderLayout(benchmark), groups)
        if group.labels[0] is None and not (benchmark.is_imagenet and is_wnid(group.parsed.class_name or ""))
    ]
    folders = sorted({group.parsed.class_name for group in scored if group.parsed.class_name})
    has_class_folders = len(folders) > (0 if benchmark.classes else 1) and not all(map(split_named, folders))
    try:
        file = _merged(files, groups, read) if scored else LabelFile()
    except BenchbenchError:
        # Beside class folders, a table of this name may be about anything.
        if has_class_folders or files[0].above:
            return none, []
        raise
    if scored and files and benchmark.is_custom and not (has_class_folders or file.labels or files[0].above):
        raise BenchbenchError(
            f"{files[0].path} has no column of labels. Add one headed 'label', or give --label-column."
        )
    if not has_class_folders:
        return file, []
    pairs = {
        (group.parsed.class_name or "", file.labels[key])
        for group in scored
        for name in group.names
        if (key := file.entry_of(group.folder, name))
    }
    if agree(benchmark if benchmark.classes else replace(benchmark, own_classes=tuple(folders)), pairs):
        return none, []
    is_mixed = len(pairs) > len({folder for folder, _ in pairs})
    are_named_alike = not set(map(loosely, folders)).isdisjoint(loosely(label) for _, label in pairs)
    if is_mixed and file.is_explicit and not are_named_alike:
        return file, []
    if benchmark.classes and not is_mixed and not are_named_alike:
        return none, []
    return none, [
        doubt(
            "labels",
            f"The class folders give other labels than {Path(file.path).name} does, and the folders count. "
            "To use the file, name it with --labels. Otherwise move it away.",
        )
    ]


def _merged(
    files: list[Metadata], groups: list[ImageGroup], read: Callable[[Metadata, set[str]], LabelFile]
) -> LabelFile:
    """Return one label file whose keys are whole paths. The nearest file above an image labels it."""
    labels: dict[str, str] = {}
    names: dict[str, str] = {}
    splits: dict[str, str] = {}
    sources: dict[str, Metadata] = {}
    tables = []
    for file in sorted(files, key=lambda file: len(file.folder)):
        below = [group for group in groups if f"{group.folder}/".startswith(f"{file.folder}/".lstrip("/"))]
        known = {label_key(name) for group in below for name in group.names}
        if not (table := read(file, known)).labels:
            continue
        paths = _paths_of_entries(file, table, below)
        if file.above and known.isdisjoint(label_key(table.names[entry]) for entry in paths):
            continue
        tables.append(table)
        for entry, key in paths.items():
            if key in sources and sources[key].folder == file.folder and labels[key] != table.labels[entry]:
                raise BenchbenchError(
                    f"{sources[key].path} and {file.path} give {table.names[entry]} different labels. "
                    "Keep one."
                )
            labels[key], names[key], sources[key] = table.labels[entry], table.names[entry], file
            splits.update({key: table.splits[entry]} if entry in table.splits else {})
    if not tables:
        return LabelFile()
    orders = {table.classes for table in tables}
    classes, is_explicit = (
        orders.pop() if len(orders) == 1 else (),
        all(table.is_explicit for table in tables),
    )
    return LabelFile(
        labels,
        names,
        splits,
        tables[0].path,
        classes,
        is_explicit,
        has_whole_paths=True,
        label_column=tables[0].label_column,
    )


def _paths_of_entries(file: Metadata, table: LabelFile, groups: list[ImageGroup]) -> dict[str, str]:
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
