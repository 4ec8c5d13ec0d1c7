"""The choice of which archives to read beside loose images.

An archive that is not read is compared with the loose images, so that any image that only it holds is
reported.
"""

from collections import Counter
from itertools import compress, count
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed, loosely
from benchbench._data import limits
from benchbench._data.containers.archives import container_kind, open_parts, prefix_of
from benchbench._data.containers.base import (
    Member,
    SetPart,
    UnreadableImage,
    is_image,
    is_packed,
    joined,
    unpacked_name,
)
from benchbench._data.containers.folder import Folder
from benchbench._data.containers.table import NoImageColumn
from benchbench._data.containers.tar import TarStart
from benchbench._data.index import evenly
from benchbench._data.layout import FolderLayout, ParsedFolder
from benchbench._data.left_out import FEW_IMAGES, records
from benchbench._data.locate import Location
from benchbench._data.splits import is_other_split, names_asked_split, select_split, set_named, split_named
from benchbench._results.schema import LeftOut

_Places = dict[str, ParsedFolder]
"""The meaning of each of a container's folders."""

START_BYTES = 32_000_000
_IMAGES_COMPARED = 64
_NOT_UNPACKED = (
    "An archive beside loose images is not read, and the loose images do not show that it is all unpacked. "
    "Unpack it, move it away, or name it alone."
)


def select_archives(
    benchmark: Benchmark, location: Location, loose: Folder, archives: list[str]
) -> tuple[list[str], list[LeftOut]]:
    """Return the archives to read, and what the others hold that is not among the loose images."""
    layout = FolderLayout(benchmark)
    images = Counter(loose.folders) - Counter(loose.folders[key] for key in loose.other_files)
    places = {folder: layout.parse(folder) for folder in set(loose.folders)}
    parsed_folders = {folder: places[folder] for folder in images}
    if benchmark.split:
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
    return read, records({_NOT_UNPACKED: names})


def _may_join(benchmark: Benchmark, path: str, roots: list[str]) -> bool:
    """Return whether a name leaves open that its images belong with those under `roots`."""
    split, splits = split_named(path), set(map(split_named, roots))
    if set_named(path) not in (None, benchmark.name) or not roots:
        return False
    if benchmark.manifest.variants or (split and names_asked_split(benchmark, roots[0])):
        return path in select_split(benchmark, [path, *roots], path)
    if split is None or split in splits:
        return True
    if split == "test" and benchmark.shows_val_images:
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
