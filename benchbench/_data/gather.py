"""From the path that the user names to the containers that hold the set."""

import re
from dataclasses import dataclass
from pathlib import Path

from benchbench._benchmarks.table import Benchmark
from benchbench._data import limits
from benchbench._data.choice import choose, is_other_split
from benchbench._data.cifar import Batch, cifar_tables, is_cifar_file
from benchbench._data.container import Container
from benchbench._data.discover import Location
from benchbench._data.entries import is_image, is_packed, joined, unpacked_name
from benchbench._data.folders import Folder, walk
from benchbench._data.formats import container_kind, no_container
from benchbench._data.layout import Layout
from benchbench._data.parquet import Parquet
from benchbench._data.sidecars import is_sidecar
from benchbench._data.tars import HeldTar, PlainTar
from benchbench._data.zips import Zip
from benchbench._errors import BenchbenchError, log
from benchbench._text import loosely, some_of
from benchbench._text_files import is_wnid

_START_IMAGES = 16
_START_BYTES = 32_000_000
# Never opened to see whether they are archives. Checkpoints are zips, and unfinished downloads look whole.
_OTHER_FILES = re.compile(
    r"\.(txt|md|csv|json|xml|mat|npy|npz|pt|pth|ckpt|part|incomplete|crdownload|lock)$|devkit", re.IGNORECASE
)
_SHARD = re.compile(r"(.*)-[0-9]+-of-([0-9]+)")


@dataclass(frozen=True)
class Part:
    container: Container
    file: str = ""
    """An archive's or table's path below the location."""
    prefix: str = ""
    """The folders that count as lying above its members."""

    @property
    def is_stream(self) -> bool:
        """Whether the container is only the start of a compressed tar."""
        return isinstance(self.container, HeldTar) and not self.container.is_whole


def is_wanted(name: str) -> bool:
    return is_image(name) or is_sidecar(name) or is_cifar_file(name)


def gather(benchmark: Benchmark, location: Location) -> list[Part]:
    path = location.path
    if not path.exists():
        raise BenchbenchError(f"The {benchmark.name} data {path} does not exist. Check the path.")
    if not path.is_dir():
        return _single_file(benchmark, path)
    files = location.files or walk(path, skip_training=benchmark.is_imagenet and benchmark.split != "train")
    loose = Folder(path, files)
    if tables := cifar_tables(loose, benchmark):
        return [Part(table) for table in tables]
    packed = choose(benchmark, _packed_files(loose), location)
    packed = _not_yet_unpacked(benchmark, loose, packed)
    _warn_of_missing_shards(location, packed)
    return [Part(loose), *(part for file in packed for part in _open(benchmark, path / file, file))]


def hold_whole(benchmark: Benchmark, parts: list[Part]) -> list[Part]:
    """For layouts that only a full listing explains: small compressed tars move to memory."""
    room = limits.MOST_HELD_BYTES
    if sum(part.container.path.stat().st_size for part in parts if part.is_stream) > room:
        return parts
    held = []
    for part in parts:
        if not part.is_stream:
            held.append(part)
            continue
        whole = HeldTar(part.container.path, is_wanted, room)
        if not whole.is_whole:
            return parts
        room -= whole.size
        held += [Part(inner, part.file, part.prefix) for inner in cifar_tables(whole, benchmark) or [whole]]
    return held


def _single_file(benchmark: Benchmark, path: Path) -> list[Part]:
    if benchmark.is_cifar and not is_packed(path.name) and container_kind(path) is None:
        beside = ["labels.npy"] if path.with_name("labels.npy").exists() else []
        files = Folder(path.parent, [("", name) for name in (path.name, *beside)])
        if tables := cifar_tables(files, benchmark):
            return [Part(table) for table in tables]
        if benchmark.is_clean:
            choose(benchmark, [path.name.replace("data_batch", "train")], path)
            return [Part(Batch(files, 0, benchmark))]
    return _open(benchmark, path, path.name)


def _open(benchmark: Benchmark, path: Path, file: str) -> list[Part]:
    container: Container
    match container_kind(path):
        case "tar":
            container = PlainTar(path)
        case "compressed tar":
            container = HeldTar(path, is_wanted, _START_BYTES, _START_IMAGES)
        case "zip":
            container = Zip(path)
        case "parquet":
            container = Parquet(path, benchmark)
        case None:
            raise no_container(path)
    prefix, _, name = file.rpartition("/")
    stem = unpacked_name(name)
    # fog.tar may hold 3/..., n01440764.tar its images, and fog/3.tar its classes.
    corruptions = set(map(loosely, benchmark.manifest.corruptions))
    is_severity = stem.isdecimal() and loosely(prefix.rpartition("/")[2]) in corruptions
    if is_wnid(stem) or loosely(stem) in corruptions or is_severity:
        prefix = joined(prefix, stem)
    part = Part(container, file, prefix)
    tables = [] if part.is_stream else cifar_tables(container, benchmark)
    return [Part(table, file, prefix) for table in tables] or [part]


def _packed_files(loose: Folder) -> list[str]:
    def is_container(folder: str, name: str) -> bool:
        if is_image(name) or is_sidecar(name) or _OTHER_FILES.search(name):
            return False
        path = loose.path / folder / name
        return is_packed(name) or (path.is_file() and container_kind(path) is not None)

    return [joined(*file) for file in zip(loose.folders, loose.names, strict=True) if is_container(*file)]


def _not_yet_unpacked(benchmark: Benchmark, loose: Folder, packed: list[str]) -> list[str]:
    """People keep an archive beside what it unpacked to. A picture beside a README is no such thing."""
    if not packed:
        return []
    layout = Layout(benchmark)
    files = [
        (folder, name) for folder, name in zip(loose.folders, loose.names, strict=True) if is_image(name)
    ]
    by_folder = {folder: layout.place(folder) for folder in {folder for folder, _ in files}}
    if benchmark.split:
        files = [file for file in files if not is_other_split(benchmark, by_folder[file[0]].root)]
    places = [by_folder[folder] for folder in {folder for folder, _ in files}]
    facts = benchmark.manifest.corruptions
    if unpacked := {place.corruption for place in places if place.corruption}:
        others = {name for key, fact in facts.items() for name in (key, fact.group) if name}
        others -= unpacked | {facts[name].group for name in unpacked}
        return [
            file for file in packed if loosely(unpacked_name(file.rpartition("/")[2])) in map(loosely, others)
        ]
    is_unpacked = not facts and (
        sum(bool(place.class_name) for place in places) > 1 or len(files) > _START_IMAGES
    )
    return [] if is_unpacked else packed


def _warn_of_missing_shards(location: Location, files: list[str]) -> None:
    shards = [found.groups() for file in files if (found := _SHARD.match(file))]
    if short := [
        f"{shards.count(item)} of {int(item[1])}" for item in set(shards) if shards.count(item) < int(item[1])
    ]:
        log.warning("%s holds only %s shards. Was it downloaded whole?", location, some_of(short))
