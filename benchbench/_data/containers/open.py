"""Opening of the containers that hold a data set, given the path that the user named."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import note
from benchbench._core.text import some_of
from benchbench._data.containers.archives import (
    container_kind,
    is_for_other_corruptions,
    missing_batches,
    missing_shards,
    open_parts,
    split_up_tables,
)
from benchbench._data.containers.arrow import with_saved_datasets
from benchbench._data.containers.base import SetPart, is_annotation, is_image, is_packed, joined
from benchbench._data.containers.cifar import CifarBatch, cifar_tables
from benchbench._data.containers.folder import Folder
from benchbench._data.containers.tar_cache import tidy_cache
from benchbench._data.containers.unpacked import select_archives
from benchbench._data.in_memory.open import open_object
from benchbench._data.locate import Location
from benchbench._data.splits import (
    CARD,
    in_card_split,
    is_named_held_out,
    names_asked_split,
    refuse_training_paths,
    split_named,
)
from benchbench._results.schema import LeftOut

# Never opened to see whether they are archives. Checkpoints are zips, and unfinished downloads look whole.
_OTHER_FILES = re.compile(r"\.(mat|npy|npz|pt|pth|ckpt|part|incomplete|crdownload)$", re.IGNORECASE)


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
    # For any set, so that archives which were unpacked and deleted do not keep their copies.
    tidy_cache()
    if not path.is_dir():
        return OpenedSet(_single_file(benchmark, path), missing_shards(benchmark, [path.name]))
    loose = Folder(path, location.files) if location.files else _tree(benchmark, location)
    split, whole = location.split, loose
    if not location.files and (path / CARD).is_file():
        kept, split = in_card_split(benchmark, path, _paths(loose), location)
        loose = _of_files(path, kept) if split else loose
    if benchmark.asked_split and any(names_asked_split(benchmark, file) for file in _packed_files(loose)):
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
    if benchmark.is_cifar and (tables := cifar_tables(loose, benchmark)):
        return OpenedSet([SetPart(table) for table in tables], missing_batches(benchmark, loose.names))
    if not (archives := _packed_files(loose)):
        return OpenedSet([SetPart(loose)], [])
    if benchmark.manifest.unpacking and any(map(is_image, loose.names)):
        # The official archive cannot be read, so it is taken to be what these files were unpacked from.
        official = {archive.file for archive in benchmark.manifest.archives}
        if all(file.rpartition("/")[2] in official for file in archives):
            return OpenedSet([SetPart(loose, archives=frozenset(archives))], [])
    candidates = with_saved_datasets(path, archives)
    packed, left_out = select_archives(benchmark, location, loose, candidates)
    if packed and (all_splits := _tables_of_whole_set(benchmark, location, candidates)):
        return OpenedSet([SetPart(loose, archives=frozenset(archives)), *all_splits], left_out)
    parts = open_parts(benchmark, path, _needed(benchmark, location, loose, packed))
    if location.split and not any(map(split_named, packed)):
        # A card may deal one series of shards out to several splits, of which the Hub gives only one.
        packed = [] if location.hub_name else _packed_files(whole)
    # Shards that the Hub's cache lacks are named already.
    missing = [] if location.is_partial else missing_shards(benchmark, packed, loose)
    return OpenedSet([SetPart(loose, archives=frozenset(archives)), *parts], left_out + missing)


def _tree(benchmark: Benchmark, location: Location) -> Folder:
    """Return a folder's files, without ImageNet's training split unless that may be all there is to score."""
    skips = benchmark.is_imagenet and benchmark.split != "train"
    tree = Folder.of_tree(location.path, skip_training=skips)
    may_be_misnamed = not benchmark.is_clean or is_named_held_out(benchmark, location.set_path)
    if skips and may_be_misnamed and not any(is_image(name) or is_packed(name) for name in tree.names):
        return Folder.of_tree(location.path)
    return tree


def _tables_of_whole_set(benchmark: Benchmark, location: Location, files: list[str]) -> list[SetPart]:
    """Return the tables of all splits, if they add up to an official set that has no splits of its own."""
    if not (files := split_up_tables(benchmark, files, location)):
        return []
    tables = [part.container for part in open_parts(benchmark, location.path, files)]
    if sum(len(table.names) for table in tables) != benchmark.manifest.images:
        return []
    note("The splits add up to the whole set, so all of them are scored.").tell(benchmark.name)
    return [SetPart(table) for table in tables]


def _needed(benchmark: Benchmark, location: Location, loose: Folder, files: list[str]) -> list[str]:
    """Return the archives without those that would be decompressed for corruptions outside the run."""
    if not (wanted := location.corruptions):
        return files
    needed = [file for file in files if not is_for_other_corruptions(benchmark, loose.path / file, wanted)]
    if needed or not files or any(map(is_image, loose.names)):
        return needed
    raise BenchbenchError(
        f"{location} has no images of {some_of(wanted)}, judging by the names of its archives "
        f"({some_of(files)}). Add them, or choose others with --corruptions."
    )


def _single_file(benchmark: Benchmark, path: Path) -> list[SetPart]:
    if benchmark.is_cifar and not is_packed(path.name) and container_kind(path) is None:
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
    def is_container(folder: str, name: str) -> bool:
        path = loose.path / folder / name
        return is_packed(name) or (path.is_file() and container_kind(path) is not None)

    files = (
        (loose.folders[key], name)
        for key, name in loose.other_files.items()
        if not (is_annotation(name) or _OTHER_FILES.search(name))
    )
    return [joined(folder, name) for folder, name in files if is_container(folder, name)]
