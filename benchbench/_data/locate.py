"""Where each benchmark's data is, by --data, --data-root and --benchmarks, and the label files beside it."""

import fnmatch
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, warn
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.base import (
    METADATA_NAMES,
    Container,
    SetPart,
    UnreadableImage,
    is_metadata,
    is_packed,
    joined,
    read_entries,
    reason_of,
    unpacked_name,
)
from benchbench._data.containers.folder import Folder
from benchbench._data.hub import fetch_hub_files, repository_of
from benchbench._data.splits import select_split
from benchbench._options import DataOptions, InMemory, user_path
from benchbench._results.schema import LeftOut

ROOT_VARIABLE = "BENCHBENCH_DATA"
DEVKIT = "ILSVRC2012_devkit_t12"

_SHARD_RANGE = re.compile(r"(.*)\{([0-9]{1,6})\.\.([0-9]{1,6})\}(.*)")
_VAL_LABELS = (f"{DEVKIT}.tar.gz", DEVKIT, "LOC_val_solution.csv")
_KAGGLE_VAL = ("ILSVRC", "Data", "CLS-LOC", "val")


@dataclass(frozen=True)
class Location:
    """The folder or file that holds a data set on this machine."""

    path: Path
    files: tuple[tuple[str, str], ...] = ()
    """Folders and names below the path, where only some of its files are the set."""
    hub_name: str | None = None
    notices: tuple[Notice, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    """The files of a Hub set that were not fetched."""
    is_partial: bool = False
    """True when `left_out` names files that the Hub's cache lacks."""
    split: str | None = None
    """The split that a Hub set's card puts these files in."""
    shown_as: str | None = None
    """What messages call it, if not by its files."""
    in_memory: InMemory | None = None
    """The set itself, if it is a Python object. `path` then only names it in messages."""
    corruptions: tuple[str, ...] = ()
    """The corruptions that the run needs, where known. Compressed tars named for others stay closed."""

    @property
    def set_path(self) -> str:
        """The absolute path, or the repository on the Hub, whose names may tell what the set is."""
        if self.in_memory:
            return ""
        return repository_of(self.hub_name) if self.hub_name else self.path.absolute().as_posix()

    def __str__(self) -> str:
        return (
            self.hub_name
            or self.shown_as
            or some_of([self.path.joinpath(*file) for file in self.files] or [self.path])
        )


def locate_data(options: DataOptions) -> dict[Benchmark, Location]:
    """Return the location of each set to run, in the order in which benchmarks are listed."""
    named: dict[Benchmark, Path | InMemory] = {}
    for name, path in options.data or ():
        if named.setdefault(find_data_set(name), path) != path:
            raise BenchbenchError(f"{option('data')} gives {name} twice. Keep one.")
    if options.benchmarks == ():
        raise BenchbenchError(
            f"{option('benchmarks')} is empty. Name some, or leave it out to run every set found."
        )
    asked = {find_data_set(name) for name in options.benchmarks or ()}
    root = data_root(options.data_root)

    found = {}
    for benchmark in DATA_SETS.values():
        if asked and benchmark not in asked:
            continue
        if benchmark in named:
            found[benchmark] = named_location(benchmark, named[benchmark], options)
        elif location := root and find_under(root, benchmark):
            found[benchmark] = location
        elif asked:
            where = (
                f"{root} has no folder named {benchmark.manifest.folders[0]}"
                if root
                else f"no {option('data_root')}"
            )
            raise BenchbenchError(
                f"No data for {benchmark.name} ({where}). Give it with "
                f"{option('data', {benchmark.name: 'PATH'})}."
            )
    if not found:
        raise BenchbenchError(_nothing_found(root))
    return found


def find_clean_sets(options: DataOptions, asked: list[Benchmark], needed_by: str) -> list[Benchmark]:
    """Return the clean sets among those `asked` for, or else in --data, or else under the data root."""
    root = data_root(options.data_root)
    for sets in (asked, [find_data_set(name) for name, _ in options.data or ()]):
        if clean := [benchmark for benchmark in sets if benchmark.is_clean]:
            return clean
    if clean := [item for item in DATA_SETS.values() if root and item.is_clean and find_under(root, item)]:
        return clean
    raise BenchbenchError(
        f"{needed_by} needs a clean set, and none was found. Give one with "
        f"{option('data', {'custom': 'PATH'})}, or as imagenet, cifar10, cifar100 or tiny-imagenet."
    )


def with_needed_clean_sets(
    locations: dict[Benchmark, Location], options: DataOptions
) -> dict[Benchmark, Location]:
    """Add the clean set of a set that needs one. Without it, a set that was merely found is left out."""
    named = {find_data_set(name) for name, _ in options.data or ()}
    for benchmark in [item for item in locations if item.scorer.needs_clean_set]:
        clean, root = DATA_SETS[benchmark.clean], data_root(options.data_root)
        if clean in locations:
            continue
        problem = f"{benchmark.name} is measured against the {clean.name} set, which was not found."
        if clean in named or (root and find_under(root, clean)):
            locations = locate_data(replace(options, benchmarks=(clean.name,))) | locations
        elif benchmark in named or options.benchmarks or len(locations) == 1:
            raise BenchbenchError(f"{problem} Give it with {option('data', {clean.name: 'PATH'})}.")
        else:
            warn(f"{problem} It is left out.")
            locations = {other: location for other, location in locations.items() if other != benchmark}
    return locations


def data_root(given: Path | None) -> Path | None:
    """Return the folder given by --data-root, or else by the environment variable."""
    value = os.environ.get(ROOT_VARIABLE)
    return given or (user_path(value) if value else None)


def named_location(
    benchmark: Benchmark, path: Path | InMemory, options: DataOptions | None = None
) -> Location:
    """Return the location that --data names: a path, a pattern of shards, or a Hub set, which is fetched."""
    if isinstance(path, InMemory):
        return Location(Path(f"{type(path.dataset).__name__} '{benchmark.name}'"), in_memory=path)
    if not path.as_posix().startswith("hf:"):
        return Location(path) if path.exists() else _shards(path) or Location(path)
    options = options or DataOptions()
    snapshot, files, left_out, notices, is_partial, split = fetch_hub_files(
        benchmark.with_source(asked_split=options.split), path.as_posix(), options
    )
    pairs = tuple(file.rpartition("/")[::2] for file in files)
    return Location(snapshot, pairs, path.as_posix(), tuple(notices), tuple(left_out), is_partial, split)


def _shards(pattern: Path) -> Location | None:
    """Return the files that val-{00..63}.tar or val-*.tar names. A shell expands neither inside NAME=PATH."""
    folder = pattern.parent
    if found := _SHARD_RANGE.fullmatch(pattern.name):
        before, first, last, after = found.groups()
        names = [f"{before}{number:0{len(first)}d}{after}" for number in range(int(first), int(last) + 1)]
        if absent := [name for name in names if not (folder / name).is_file()]:
            raise BenchbenchError(f"{folder} lacks {some_of(absent, 3)} of {pattern.name}. Get every shard.")
    else:
        files = read_entries(folder).files if "*" in pattern.name and folder.is_dir() else []
        names = sorted(name for name in fnmatch.filter(files, pattern.name) if is_packed(name))
    return Location(folder, tuple(("", name) for name in names)) if names else None


def find_under(root: Path, benchmark: Benchmark) -> Location | None:
    """Return the folder under `root` that has one of the set's usual names, or else the set's archives."""
    entries = read_entries(root)
    usual = {loosely(name) for name in benchmark.manifest.folders}
    # A link beside its target is one copy, not two.
    copies = list(
        {(root / name).resolve(): name for name in entries.folders if loosely(name) in usual}.values()
    )
    if benchmark.manifest.variants:
        copies = select_split(benchmark, copies, root)
    if len(copies) > 1:
        raise BenchbenchError(
            f"Several folders could be {benchmark.name}: {some_of(root / name for name in copies)}. "
            f"Choose one with {option('data', {benchmark.name: 'PATH'})}."
        )
    if copies:
        return Location(root / copies[0])
    if dangling := [name for name in entries.files if loosely(name) in usual and not (root / name).exists()]:
        raise BenchbenchError(f"{root / dangling[0]} is a broken link. Fix or remove it.")
    usual |= {
        loosely(unpacked_name(item.file)) for item in benchmark.manifest.archives if "devkit" not in item.file
    }
    packed = [name for name in entries.files if is_packed(name) and loosely(unpacked_name(name)) in usual]
    packed += [
        item.file
        for item in benchmark.manifest.archives
        if item.file.endswith(".npy") and item.file in entries.files
    ]
    return Location(root, tuple(("", name) for name in packed)) if packed else None


def _nothing_found(root: Path | None) -> str:
    if root is None:
        return (
            f"No data given. Use {option('data', {'imagenet': 'PATH'})}, {option('data_root', 'DIR')} or "
            f"the {ROOT_VARIABLE} variable."
        )
    names = ", ".join(benchmark.manifest.folders[0] for benchmark in DATA_SETS.values())
    return (
        f"No data set found in {root}. Name its folders {names}, or give each with "
        f"{option('data', {'NAME': 'PATH'})}."
    )


class MetadataFile(NamedTuple):
    """A label file that lies among a set's images, and so needs no flag."""

    container: Container
    key: int
    folder: str
    """The folder below the set whose images it labels."""
    above: str = ""
    """The name of the set's own folder, if the file lies beside that folder."""

    @property
    def path(self) -> str:
        """Where it is, for messages."""
        return self.container.locate(self.key)


def find_metadata(benchmark: Benchmark, location: Location, parts: list[SetPart]) -> list[MetadataFile]:
    """Return the label files in a set, or else those beside its folder."""
    if benchmark.manifest.corruptions or find_val_labels(benchmark, location):
        return []
    found = [
        MetadataFile(files, key, joined(part.prefix, files.folders[key]))
        for part in parts
        if not (files := part.container).is_table
        for key, name in files.other_files.items()
        if is_metadata(name)
    ]
    if found or location.files or not (top := location.path.absolute()).is_dir():
        return found
    beside = Folder(top.parent, [("", name) for name in METADATA_NAMES if top.with_name(name).is_file()])
    return [MetadataFile(beside, key, "", top.name) for key in range(len(beside.names))]


def find_val_labels(benchmark: Benchmark, location: Location) -> Path | None:
    """Return the devkit or Kaggle's CSV, if it is in or beside val's images, or atop Kaggle's tree."""
    data = location.path.absolute()
    folders = [data, data.parent]
    if data.parts[-len(_KAGGLE_VAL) :] == _KAGGLE_VAL:
        folders.append(data.parents[len(_KAGGLE_VAL) - 1])
    places = (folder / name for folder in folders for name in _VAL_LABELS)
    return next(filter(Path.exists, places), None) if benchmark.source.shows_val_images else None


def read_member(container: Container, key: int) -> bytes:
    """Return the content of a label file in a folder or archive."""
    try:
        return next(container.fetch([key]))()[0]
    except (OSError, UnreadableImage) as error:
        raise BenchbenchError(
            f"Cannot read {container.locate(key)}: {reason_of(error)}. Fix or remove it."
        ) from None
