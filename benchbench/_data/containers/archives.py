"""Opening of an archive or table by its content, and detection of missing shards.

File names cannot be trusted for the format: ImageNet-C's .tar files are gzip, and ImageNetV2's .tar.gz files
are not.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import loosely
from benchbench._core.user_files import refuse_failed_download
from benchbench._data.containers.arrow import FILE_MAGIC, STREAM_MAGIC, Arrow, is_arrow
from benchbench._data.containers.base import (
    STATE_FILE,
    Container,
    SetPart,
    check_regular,
    is_annotation,
    is_saved_dataset,
    is_table_file,
    joined,
    unpacked_name,
)
from benchbench._data.containers.cifar import cifar_tables
from benchbench._data.containers.folder import Folder
from benchbench._data.containers.parquet import Parquet
from benchbench._data.containers.tar import DECOMPRESSORS
from benchbench._data.containers.tar_cache import decompressed, indexed, tidy_cache
from benchbench._data.containers.zip import Zip
from benchbench._data.labels.class_names import is_wnid, whole_number
from benchbench._data.layout import severity_named
from benchbench._data.left_out import left_out_records
from benchbench._data.splits import select_set, split_named
from benchbench._results.schema import LeftOut, Reason

Kind = Literal["tar", "compressed tar", "zip", "parquet", "arrow"]

_UNSUPPORTED = (b"(\xb5/\xfd", b"Rar!", b"7z\xbc\xaf")


def _start(path: Path) -> bytes:
    check_regular(path)
    with path.open("rb") as stream:
        return stream.read(512)


def container_kind(path: Path) -> Kind | None:
    """Return the format that a file's first bytes show, or None if it is not an archive or table."""
    start = _start(path)
    if start[257:262] == b"ustar":
        return "tar"
    if start.startswith(tuple(DECOMPRESSORS)):
        return "compressed tar"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    # An Arrow stream's mark is too common to go by alone.
    if start.startswith(FILE_MAGIC) or (start.startswith(STREAM_MAGIC) and is_arrow(path.name)):
        return "arrow"
    if path.name == STATE_FILE and is_saved_dataset(path.parent):
        return "arrow"
    return "parquet" if start.startswith(b"PAR1") else None


def _known_kind(path: Path) -> Kind:
    if kind := container_kind(path):
        return kind
    refuse_failed_download(start := _start(path), path, "data")
    if start.startswith(_UNSUPPORTED):
        raise BenchbenchError(f"{path} is packed with zstd, RAR or 7-Zip. Unpack it first.")
    other = "not a tar, zip, Parquet or Arrow file. Name one of those, or the set's folder"
    raise BenchbenchError(f"{path} is {other if start else 'empty. Download it again'}.")


def open_parts(benchmark: Benchmark, folder: Path, files: Sequence[str]) -> list[SetPart]:
    """Return the containers at these paths below `folder`, or the CIFAR tables in them."""
    kinds = {folder / file: _known_kind(folder / file) for file in files}
    tidy_cache()
    copies = decompressed([path for path, kind in kinds.items() if kind == "compressed tar"])
    parts = []
    for file in files:
        container: Container
        match kinds[path := folder / file]:
            case "tar":
                container = indexed(path)
            case "compressed tar":
                container = copies[path]
            case "zip":
                container = Zip(path)
            case "parquet":
                container = Parquet(path, benchmark)
            case "arrow":
                container = Arrow(path, benchmark)
        prefix = prefix_of(benchmark, file)
        parts += [SetPart(inner, file, prefix) for inner in cifar_tables(container, benchmark) or [container]]
    return parts


def is_for_other_corruptions(benchmark: Benchmark, path: Path, wanted: Collection[str]) -> bool:
    """Return whether a compressed tar is named for a corruption or a group, and for none that is wanted."""
    stem = loosely(unpacked_name(path.name))
    named = {
        name
        for name, facts in benchmark.manifest.corruptions.items()
        if stem in (loosely(name), loosely(facts.group or name))
    }
    return bool(named) and named.isdisjoint(wanted) and container_kind(path) == "compressed tar"


def prefix_of(benchmark: Benchmark, file: str) -> str:
    """Return the folders that count as lying above an archive's members."""
    folder, _, name = file.rpartition("/")
    return joined(folder, unpacked_name(name)) if stands_for_folder(benchmark, file) else folder


def stands_for_folder(benchmark: Benchmark, file: str) -> bool:
    """Return whether an archive is named as a class or condition, as n01440764.tar and fog/3.tar are."""
    folder, _, name = file.rpartition("/")
    stem, corruptions = unpacked_name(name), set(map(loosely, benchmark.manifest.corruptions))
    is_severity = severity_named(stem).isdecimal() and loosely(folder.rpartition("/")[2]) in corruptions
    return is_wnid(stem) or loosely(stem) in corruptions or is_severity


def split_up_tables(benchmark: Benchmark, files: list[str], where: object) -> list[str]:
    """Return the tables, if an official set that has no splits of its own seems to be divided among them."""
    manifest = benchmark.manifest
    if benchmark.is_clean or not manifest.images or manifest.corruptions:
        return []
    tables = [file for file in files if is_table_file(file) or file.endswith(STATE_FILE)]
    splits = set(map(split_named, tables := select_set(benchmark, tables, where)))
    return tables if len(splits) > 1 and None not in splits else []


_WITH_TOTAL = re.compile(
    r"(.*?)(?<![0-9])([0-9]{1,6})([-_]?of[-_]?([0-9]{1,6}))(?![0-9])[^/]*", re.IGNORECASE
)
_NUMBERED = re.compile(r"(.*?)(?<![0-9])([0-9]{1,8})([^0-9/]*)")
_CIFAR_BATCH = re.compile(r"data_batch_([1-5])(?:\.bin)?")
_MAX_SHARDS = 100_000
_SHARD_COUNT = "nshards.txt"
_MAX_INDEX_BYTES = 1_000_000


def states_total(file: str) -> bool:
    """Return whether a shard's name says how many there are, as test-00000-of-00002.parquet does."""
    return bool(_WITH_TOTAL.fullmatch(file))


def missing_shards(benchmark: Benchmark, files: Iterable[str], beside: Folder | None = None) -> list[LeftOut]:
    """Return the shards that a stated total, a gap in the numbers or an index `beside` them shows missing."""
    series: dict[tuple[str, str, int | None], list[str]] = {}
    for file in files:
        stem = unpacked_name(file)
        if found := _WITH_TOTAL.fullmatch(file):
            series.setdefault((found[1], found[3] + file[len(stem) :], int(found[4])), []).append(found[2])
        elif (found := _NUMBERED.fullmatch(stem)) and not stands_for_folder(benchmark, file):
            series.setdefault((found[1], found[3] + file[len(stem) :], None), []).append(found[2])
    missing = [
        f"{before}{number:0{min(map(len, digits))}d}{after}"
        for (before, after, total), digits in series.items()
        for number in _missing_numbers(digits, total, _indexed(beside, before, after) if beside else set())
    ]
    return left_out_records({Reason.MISSING_SHARD: missing})


def _indexed(beside: Folder, before: str, after: str) -> set[int]:
    """Return the numbers of a series' shards that the texts in its folder list, as sizes.json does."""
    folder, _, start = before.rpartition("/")
    shard = re.compile(rf"(?<![\w./-])(?:\./)?{re.escape(start)}([0-9]{{1,5}}){re.escape(after)}(?![\w.])")
    numbers: set[int] = set()
    for key, name in beside.other_files.items():
        if beside.folders[key] == folder and is_annotation(name) and not name.lower().startswith("readme"):
            with suppress(OSError), beside.open(key) as stream:
                text = stream.read(_MAX_INDEX_BYTES).decode("utf-8", "replace")
                count = whole_number(text.strip()) if name == _SHARD_COUNT else None
                numbers.update(range(min(count or 0, _MAX_SHARDS)), map(int, shard.findall(text)))
    return numbers


def _missing_numbers(digits: list[str], total: int | None, indexed: set[int]) -> list[int]:
    numbers = set(map(int, digits))
    if total is not None:
        expected = range(1, total + 1) if total in numbers else range(total)
    # Years, dates and sizes are no series: they neither start at 0 or 1 nor have leading zeros.
    elif (
        len(numbers) > 1
        and max(numbers) < _MAX_SHARDS
        and any(text[0] == "0" or text == "1" for text in digits)
    ):
        expected = range(min(1, *numbers), max(numbers))
    else:
        expected = range(0)
    return sorted({*expected, *indexed} - numbers)


def missing_batches(benchmark: Benchmark, names: Iterable[str]) -> list[LeftOut]:
    """Return those of CIFAR-10's five training batches that are missing."""
    present = {found[1] for name in names if (found := _CIFAR_BATCH.fullmatch(name.lower()))}
    if benchmark.source.split != "train" or not present:
        return []
    return left_out_records(
        {Reason.MISSING_SHARD: [f"data_batch_{number}" for number in "12345" if number not in present]}
    )
