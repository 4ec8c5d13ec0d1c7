"""The location of each benchmark's data, worked out from --data, --data-root and --benchmarks."""

import fnmatch
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import DATA_SETS, find_data_set
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.base import is_packed, read_entries, unpacked_name
from benchbench._data.hub import fetch_hub_files, repository_of
from benchbench._data.listing.layout import select_split
from benchbench._options import DataOptions, InMemory, user_path
from benchbench._results.schema import LeftOut

ROOT_VARIABLE = "BENCHBENCH_DATA"

_SHARD_RANGE = re.compile(r"(.*)\{([0-9]{1,6})\.\.([0-9]{1,6})\}(.*)")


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
            raise BenchbenchError(f"--data gives {name} twice. Keep one.")
    if options.benchmarks == ():
        raise BenchbenchError("--benchmarks is empty. Name some, or leave it out to run every set found.")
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
                f"{root} has no folder named {benchmark.manifest.folders[0]}" if root else "no --data-root"
            )
            raise BenchbenchError(
                f"No data for {benchmark.name} ({where}). Give it with --data {benchmark.name}=PATH."
            )
    if not found:
        raise BenchbenchError(_nothing_found(root))
    return found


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
        replace(benchmark, asked_split=options.split), path.as_posix(), options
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
            f"Choose one with --data {benchmark.name}=PATH."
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
        return f"No data given. Use --data imagenet=PATH, --data-root DIR or the {ROOT_VARIABLE} variable."
    names = ", ".join(benchmark.manifest.folders[0] for benchmark in DATA_SETS.values())
    return f"No data set found in {root}. Name its folders {names}, or give each with --data NAME=PATH."
