"""Which benchmarks to run, and where each one's data is."""

import os
from pathlib import Path

from benchbench._benchmarks.table import BENCHMARKS, CLEAN, Benchmark, find_benchmark
from benchbench._data.entries import loosely, read_entries
from benchbench._errors import BenchbenchError, log
from benchbench._options import DataOptions, user_path
from benchbench._text import some_of

ROOT_VARIABLE = "BENCHBENCH_DATA"


def locate_data(options: DataOptions) -> dict[Benchmark, Path]:
    """In the order of the benchmark table."""
    named: dict[Benchmark, Path] = {}
    for name, path in options.data or ():
        if named.setdefault(find_benchmark(name), path) != path:
            raise BenchbenchError(f"--data gives {name} twice. Keep one.")
    if options.benchmarks == ():
        raise BenchbenchError("--benchmarks is empty. Name some, or leave it out to run every set found.")
    asked = {find_benchmark(name) for name in options.benchmarks or ()}
    root = options.data_root or _root_from_environment()

    found = {}
    for benchmark in BENCHMARKS.values():
        if asked and benchmark not in asked:
            continue
        if place := named.get(benchmark) or (root and _find_under(root, benchmark)):
            found[benchmark] = place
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


def _root_from_environment() -> Path | None:
    value = os.environ.get(ROOT_VARIABLE)
    return user_path(value) if value else None


def _find_under(root: Path, benchmark: Benchmark) -> Path | None:
    entries = read_entries(root)
    usual = {loosely(name) for name in benchmark.manifest.folders}
    # A link beside its target is one copy, not two.
    copies = {(root / name).resolve(): root / name for name in entries.folders if loosely(name) in usual}
    if len(copies) > 1:
        raise BenchbenchError(
            f"Several folders could be {benchmark.name}: {some_of(copies.values())}. "
            f"Choose one with --data {benchmark.name}=PATH."
        )
    if copies:
        return next(iter(copies.values()))
    if dangling := [name for name in entries.files if loosely(name) in usual and not (root / name).exists()]:
        raise BenchbenchError(f"{root / dangling[0]} is a link to nothing. Mend or remove it.")
    if packed := [archive.file for archive in benchmark.manifest.archives if archive.file in entries.files]:
        folder = root / benchmark.manifest.folders[0]
        log.warning("%s is still packed (%s). Unpack it into %s.", benchmark.name, some_of(packed), folder)
    return None


def _nothing_found(root: Path | None) -> str:
    if root is None:
        return f"No data given. Use --data {CLEAN}=PATH, --data-root DIR or the {ROOT_VARIABLE} variable."
    names = ", ".join(benchmark.manifest.folders[0] for benchmark in BENCHMARKS.values())
    return f"No data set found in {root}. Name its folders {names}, or give each with --data NAME=PATH."
