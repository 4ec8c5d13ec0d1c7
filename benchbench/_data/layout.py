"""From the folder that the user names to one source per condition."""

from collections.abc import Iterator
from pathlib import Path

from benchbench._benchmarks.table import BENCHMARKS, Benchmark, Condition
from benchbench._data.class_folders import ClassFolders, is_wnid
from benchbench._data.entries import ARCHIVE_SUFFIXES, loosely, read_entries
from benchbench._data.source import FolderSource
from benchbench._errors import BenchbenchError, log
from benchbench._text import some_of

_MOST_WRAPPERS = 3


def list_sources(benchmark: Benchmark, path: Path) -> dict[Condition, FolderSource]:
    """The conditions that have images, in the benchmark's order."""
    if not path.is_dir():
        problem = (
            "is a file, not a folder. Unpack it first" if path.exists() else "does not exist. Check the path"
        )
        raise BenchbenchError(f"The {benchmark.name} data {path} {problem}.")
    _warn_of_another_set(benchmark, path)
    top = _inside_wrappers(benchmark, path)
    folders = _condition_folders(benchmark, top) if benchmark.manifest.corruptions else {Condition(): top}
    class_folders = ClassFolders(benchmark)
    sources = {
        condition: source
        for condition in benchmark.conditions
        if condition in folders and (source := class_folders.source(folders[condition]))
    }
    if not sources:
        raise BenchbenchError(_no_images(benchmark, top))
    return sources


def _usual_names(benchmark: Benchmark) -> set[str]:
    return {loosely(name) for name in benchmark.manifest.folders}


def _warn_of_another_set(benchmark: Benchmark, path: Path) -> None:
    """R's and A's classes are all ImageNet's too, so their folders would pass every other check."""
    for other in BENCHMARKS.values():
        if other != benchmark and loosely(path.name) == loosely(other.name) and not other.shows_val_images:
            log.warning(
                "%s is being scored as %s, though its name says %s.", path, benchmark.name, other.name
            )


def _inside_wrappers(benchmark: Benchmark, folder: Path) -> Path:
    """Step through imagenet/val, imagenet-r/imagenet-r, ImageNet-Sketch/sketch and the like."""
    usual = _usual_names(benchmark)
    for _ in range(_MOST_WRAPPERS):
        names = read_entries(folder).folders
        inner = [name for name in names if loosely(name) in usual]
        if len(inner) != 1 or any(map(is_wnid, names)):
            break
        folder /= inner[0]
    return folder


def _condition_folders(benchmark: Benchmark, top: Path) -> dict[Condition, Path]:
    levels = {str(level): level for level in benchmark.manifest.severities}
    folders: dict[Condition, Path] = {}
    unknown: list[Path] = []
    for corruption, folder in _corruption_folders(benchmark, top):
        if corruption is None:
            unknown.append(folder)
            continue
        for name in read_entries(folder).folders:
            if name not in levels:
                unknown.append(folder / name)
            elif (
                first := folders.setdefault(Condition(corruption, levels[name]), folder / name)
            ) != folder / name:
                raise BenchbenchError(f"{first} and {folder / name} are the same condition. Move one away.")
    if folders and unknown:
        names = some_of(folder.relative_to(top) for folder in unknown)
        log.warning("Ignoring folders in %s that are no condition of %s: %s.", top, benchmark.name, names)
    return folders


def _corruption_folders(benchmark: Benchmark, top: Path) -> Iterator[tuple[str | None, Path]]:
    """Also one level down, where each archive was unpacked into a folder of its own."""
    facts = benchmark.manifest.corruptions
    known = {loosely(name): name for name in facts}
    groups = {corruption.group for corruption in facts.values()}
    for name in read_entries(top).folders:
        inner = read_entries(top / name).folders if loosely(name) in groups or loosely(name) in known else []
        if any(loosely(child) in known for child in inner):
            yield from ((known.get(loosely(child)), top / name / child) for child in inner)
        else:
            yield known.get(loosely(name)), top / name


def _no_images(benchmark: Benchmark, folder: Path) -> str:
    entries = read_entries(folder)
    manifest = benchmark.manifest
    example = f"{manifest.classes[0]}/IMAGE"
    if manifest.corruptions:
        example = f"{benchmark.conditions[0]}/{example}"
    held = entries.folders + entries.files
    packed = any(name.lower().endswith(ARCHIVE_SUFFIXES) for name in entries.files)
    return (
        f"No {benchmark.name} images in {folder}, which {f'holds {some_of(held)}' if held else 'is empty'}. "
        f"{'Unpack the archives, so that it' if packed else 'Point at the folder that'} holds files like "
        f"{example}."
    )
