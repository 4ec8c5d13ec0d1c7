"""The choice of the containers that hold a data set, given the path that the user named.

An archive beside loose images is not read. It is compared with them, so that any image that only it holds is
reported.
"""

import re
from collections import Counter
from dataclasses import replace
from itertools import compress, count
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import note
from benchbench._core.text import composed, loosely, some_of
from benchbench._data import limits
from benchbench._data.containers.archives import (
    container_kind,
    is_for_other_corruptions,
    missing_batches,
    missing_shards,
    open_parts,
    prefix_of,
    split_up_tables,
)
from benchbench._data.containers.arrow import with_saved_datasets
from benchbench._data.containers.base import (
    Member,
    SetPart,
    UnreadableImage,
    is_annotation,
    is_image,
    is_packed,
    joined,
    unpacked_name,
)
from benchbench._data.containers.cifar import CifarBatch, cifar_tables
from benchbench._data.containers.folder import Folder
from benchbench._data.containers.table import NoImageColumn
from benchbench._data.containers.tar import TarStart
from benchbench._data.containers.torch_dataset import open_object
from benchbench._data.index import evenly
from benchbench._data.layout import FolderLayout, ParsedFolder
from benchbench._data.left_out import FEW_IMAGES, left_out_records
from benchbench._data.locate import Location
from benchbench._data.splits import (
    CARD,
    in_card_split,
    is_named_held_out,
    is_other_split,
    names_asked_split,
    refuse_training_paths,
    select_split,
    set_named,
    split_named,
)
from benchbench._results.schema import LeftOut

# Never opened to see whether they are archives. Checkpoints are zips, and unfinished downloads look whole.
_OTHER_FILES = re.compile(r"\.(mat|npy|npz|pt|pth|ckpt|part|incomplete|crdownload)$", re.IGNORECASE)
START_BYTES = 32_000_000
_IMAGES_COMPARED = 64
_NOT_UNPACKED = (
    "An archive beside loose images is not read, and the loose images do not show that it is all unpacked. "
    "Unpack it, move it away, or name it alone."
)

_Places = dict[str, ParsedFolder]
"""The meaning of each of a container's folders."""


class OpenedSet(NamedTuple):
    """The containers to read, and the archives and shards that are not read."""

    parts: list[SetPart]
    left_out: list[LeftOut]
    split: str | None = None
    """The split that a Hub card puts them in."""


def open_containers(benchmark: Benchmark, location: Location) -> OpenedSet:
    """Open the file at a location, or the folder and those of its archives that belong to the set."""
    path = location.path
    if location.in_memory:
        return OpenedSet([SetPart(open_object(location.in_memory.dataset, str(path), benchmark))], [])
    if not path.exists():
        raise BenchbenchError(f"The {benchmark.name} data {path} does not exist. Check the path.")
    if not path.is_dir():
        return OpenedSet(_single_file(benchmark, path), missing_shards(benchmark, [path.name]))
    loose = Folder(path, location.files) if location.files else _tree(benchmark, location)
    split, whole = location.split, loose
    if not location.files and (path / CARD).is_file():
        kept, split = in_card_split(benchmark, path, _paths(loose), location)
        loose = _of_files(path, kept) if split else loose
    if benchmark.source.asked_split and any(
        names_asked_split(benchmark, file) for file in _packed_files(loose)
    ):
        # The split is an archive, so the loose images of other splits say nothing about it.
        loose = _of_files(
            path,
            [
                file
                for file in _paths(loose)
                if not is_image(file) or names_asked_split(benchmark, file.rpartition("/")[0])
            ],
        )
    return _open_folder(benchmark, replace(location, split=split), loose, whole)._replace(split=split)


def _paths(folder: Folder) -> list[str]:
    return list(map(joined, folder.folders, folder.names))


def _of_files(path: Path, files: list[str]) -> Folder:
    return Folder(path, (file.rpartition("/")[::2] for file in files))


def _open_folder(benchmark: Benchmark, location: Location, loose: Folder, whole: Folder) -> OpenedSet:
    """Open the `loose` files of the split to read, which are among those of the `whole` folder."""
    path = location.path
    if benchmark.source.is_cifar and (tables := cifar_tables(loose, benchmark)):
        return OpenedSet([SetPart(table) for table in tables], missing_batches(benchmark, loose.names))
    archives = _packed_files(loose)
    unpacked = SetPart(loose, archives=frozenset(archives))
    if not archives:
        return OpenedSet([unpacked], [])
    if benchmark.manifest.unpacking and any(map(is_image, loose.names)):
        # The official archive cannot be read, so it is taken to be what these files were unpacked from.
        official = {archive.file for archive in benchmark.manifest.archives}
        if all(file.rpartition("/")[2] in official for file in archives):
            return OpenedSet([unpacked], [])
    candidates = with_saved_datasets(path, archives)
    packed, left_out = _select_archives(benchmark, location, loose, candidates)
    if packed and (files := split_up_tables(benchmark, candidates, location)):
        tables = [part.container for part in open_parts(benchmark, path, files)]
        if sum(len(table.names) for table in tables) == benchmark.manifest.images:
            note("The splits add up to the whole set, so all of them are scored.").tell(benchmark.name)
            return OpenedSet([unpacked, *map(SetPart, tables)], left_out)
    parts = open_parts(benchmark, path, _needed(benchmark, location, loose, packed))
    if location.split and not any(map(split_named, packed)):
        # A card may deal one series of shards out to several splits, of which the Hub gives only one.
        packed = [] if location.hub_name else _packed_files(whole)
    # Shards that the Hub's cache lacks are named already.
    missing = [] if location.is_partial else missing_shards(benchmark, packed, loose)
    return OpenedSet([unpacked, *parts], left_out + missing)


def _tree(benchmark: Benchmark, location: Location) -> Folder:
    """Return a folder's files, without ImageNet's training split unless that may be all there is to score."""
    skips = benchmark.class_map.is_imagenet and benchmark.source.split != "train"
    tree = Folder.of_tree(location.path, skip_training=skips)
    may_be_misnamed = not benchmark.is_clean or is_named_held_out(benchmark, location.set_path)
    if skips and may_be_misnamed and not any(is_image(name) or is_packed(name) for name in tree.names):
        return Folder.of_tree(location.path)
    return tree


def _needed(benchmark: Benchmark, location: Location, loose: Folder, files: list[str]) -> list[str]:
    """Return the archives without those that would be decompressed for corruptions outside the run."""
    if not (wanted := location.corruptions):
        return files
    needed = [file for file in files if not is_for_other_corruptions(benchmark, loose.path / file, wanted)]
    if needed or not files or any(map(is_image, loose.names)):
        return needed
    raise BenchbenchError(
        f"{location} has no images of {some_of(wanted)}, judging by the names of its archives "
        f"({some_of(files)}). Add them, or choose others with {option('corruptions')}."
    )


def _single_file(benchmark: Benchmark, path: Path) -> list[SetPart]:
    if benchmark.source.is_cifar and not is_packed(path.name) and container_kind(path) is None:
        arrays = {item.labels: item.file for item in benchmark.manifest.archives if item.labels}
        path = path.with_name(arrays.get(path.name, path.name))
        beside = [name for name in ("labels.npy", *arrays) if path.with_name(name).exists()]
        files = Folder(path.parent, [("", name) for name in (path.name, *beside)])
        if tables := cifar_tables(files, benchmark):
            return [SetPart(table) for table in tables]
        if benchmark.is_clean:
            refuse_training_paths(benchmark, "", [path.name.replace("data_batch", "train")], path)
            return [SetPart(CifarBatch(files, 0, benchmark))]
    return open_parts(benchmark, path.parent, [path.name])


def _packed_files(loose: Folder) -> list[str]:
    """Return the files that are archives or tables, by their names or their first bytes."""
    files = (
        joined(loose.folders[key], name)
        for key, name in loose.other_files.items()
        if not (is_annotation(name) or _OTHER_FILES.search(name))
    )
    return [
        file
        for file in files
        if is_packed(file) or ((loose.path / file).is_file() and container_kind(loose.path / file))
    ]


def _select_archives(
    benchmark: Benchmark, location: Location, loose: Folder, archives: list[str]
) -> tuple[list[str], list[LeftOut]]:
    """Return the archives to read, and what the others hold that is not among the loose images."""
    layout = FolderLayout(benchmark)
    images = Counter(loose.folders) - Counter(loose.folders[key] for key in loose.other_files)
    places = {folder: layout.parse(folder) for folder in set(loose.folders)}
    parsed_folders = {folder: places[folder] for folder in images}
    if benchmark.source.split:
        parsed_folders = {
            key: parsed
            for key, parsed in parsed_folders.items()
            if not is_other_split(benchmark, parsed.root)
        }
    facts = benchmark.manifest.corruptions
    # People keep an archive beside what it unpacked to. A few loose pictures are only illustrations.
    if unpacked := {parsed.corruption for parsed in parsed_folders.values() if parsed.corruption}:
        others = {name for key, fact in facts.items() for name in (key, fact.group) if name}
        others -= unpacked | {facts[name].group for name in unpacked}
        read = [
            file
            for file in select_split(benchmark, archives, location)
            if loosely(unpacked_name(file.rpartition("/")[2])) in map(loosely, others)
        ]
    elif not facts and (
        sum(bool(parsed.class_name) for parsed in parsed_folders.values()) > 1
        or sum(images[folder] for folder in parsed_folders) > FEW_IMAGES
    ):
        read = []
    else:
        return select_split(benchmark, archives, location), []
    roots = select_split(benchmark, {parsed.root for parsed in parsed_folders.values()}, location)
    unread = [file for file in archives if file not in read and _may_join(benchmark, file, roots)]
    names = [name for file in unread for name in _not_unpacked(benchmark, layout, loose, places, file, roots)]
    return read, left_out_records({_NOT_UNPACKED: names})


def _may_join(benchmark: Benchmark, path: str, roots: list[str]) -> bool:
    """Return whether a name leaves open that its images belong with those under `roots`."""
    split, splits = split_named(path), set(map(split_named, roots))
    if set_named(path) not in (None, benchmark.name) or not roots:
        return False
    if benchmark.manifest.variants or (split and names_asked_split(benchmark, roots[0])):
        return path in select_split(benchmark, [path, *roots], path)
    if split is None or split in splits:
        return True
    if split == "test" and benchmark.source.shows_val_images:
        return False
    # Held-out images beside a training split are the ones that an evaluation wants.
    return not is_other_split(benchmark, path) and (None in splits or splits == {"train"})


def _not_unpacked(
    benchmark: Benchmark, layout: FolderLayout, loose: Folder, places: _Places, file: str, roots: list[str]
) -> list[str]:
    """Return the archive's images that have no loose copy, or the archive where they cannot be counted."""
    try:
        part = _look_inside(benchmark, loose.path, file)
        listed = list(part.container.images())
        parsed_folders = {
            folder: layout.parse(joined(part.prefix, folder)) for folder in {item.folder for item in listed}
        }
        kept = {
            folder for folder, parsed in parsed_folders.items() if _may_join(benchmark, parsed.root, roots)
        }
        members = [member for member in listed if member.folder in kept]
        copies = _loose_copies(loose, places, members, parsed_folders)
        if not _have_same_bytes(part, loose, copies):
            return [file]
    except NoImageColumn:
        return []
    except (BenchbenchError, OSError, UnreadableImage):
        return [file]
    absent = [member for member in members if member.key not in copies]
    is_partial = isinstance(part.container, TarStart) and part.container.has_more
    if absent and (is_partial or not absent[0].name):
        return [file]
    nested = [
        path
        for path in map(joined, part.container.folders, part.container.names)
        if is_packed(path) and _may_join(benchmark, path, roots)
    ]
    # ImageNet's training archive holds a tar for each class, which unpacks to a folder of that name.
    leaves = {folder.rpartition("/")[2] for folder in places} if nested else set()
    nested = [path for path in nested if unpacked_name(path.rpartition("/")[2]) not in leaves]
    return [joined(file, path) for path in (*(joined(item.folder, item.name) for item in absent), *nested)]


def _look_inside(benchmark: Benchmark, folder: Path, file: str) -> SetPart:
    """Open an archive. Of an official set's tar the start will do, as the set's counts show any shortfall."""
    kind, is_official = container_kind(path := folder / file), bool(benchmark.manifest.images)
    if kind == "compressed tar" or (kind == "tar" and is_official):
        start = TarStart(path, is_image, START_BYTES if is_official else limits.MAX_HELD_BYTES)
        return SetPart(start, file, prefix_of(benchmark, file))
    return open_parts(benchmark, folder, [file])[0]


def _loose_copies(
    loose: Folder, places: _Places, members: list[Member], parsed_folders: _Places
) -> dict[int, list[int]]:
    """Return, by a member's key, the keys of the loose files that have its name, class and condition."""
    names = {composed(member.name) for member in members}
    conditions = {(parsed.corruption, parsed.level) for parsed in parsed_folders.values()}
    folders = {folder for folder, parsed in places.items() if (parsed.corruption, parsed.level) in conditions}
    classes = {parsed.class_name for parsed in places.values()}
    found: dict[tuple[str | None, ...], list[int]] = {}
    for key in compress(count(), map(folders.__contains__, loose.folders)):
        if (name := composed(loose.names[key])) in names:
            parsed = places[loose.folders[key]]
            for class_name in {parsed.class_name, None}:
                found.setdefault((parsed.corruption, parsed.level, class_name, name), []).append(key)
    copies = {}
    for member in members:
        parsed = parsed_folders[member.folder]
        # A flat archive, such as val's, is often sorted into class folders once unpacked.
        class_name = parsed.class_name if parsed.class_name in classes else None
        if keys := found.get((parsed.corruption, parsed.level, class_name, composed(member.name))):
            copies[member.key] = keys
    return copies


def _have_same_bytes(part: SetPart, loose: Folder, copies: dict[int, list[int]]) -> bool:
    """Compare some images with their loose namesakes, since two sets may both have a 1.jpg."""
    keys = [key for key in sorted(copies) if not part.container.is_broken_link(key)]
    sample = [keys[position] for position in evenly(len(keys), _IMAGES_COMPARED)]
    return all(
        read()[0] in (copy()[0] for copy in loose.fetch(copies[key]))
        for key, read in zip(sample, part.container.fetch(sample), strict=True)
    )
