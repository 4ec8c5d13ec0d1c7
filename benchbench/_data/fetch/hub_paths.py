"""The choice of which files of a Hub data set to download, made from their paths alone."""

import fnmatch
import re
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.archives import split_up_tables
from benchbench._data.containers.arrow import INFO_FILE, STATE_FILE, is_arrow, is_map_cache
from benchbench._data.containers.base import (
    is_annotation,
    is_image,
    is_metadata,
    is_packed,
    is_sidecar,
    is_table_file,
    joined,
    sample_key,
    split_member,
    unpacked_name,
)
from benchbench._data.containers.cifar import is_cifar_file
from benchbench._data.layout import (
    IMAGE_FOLDER,
    MASK_FOLDER,
    FolderLayout,
    check_one_series,
    several_sets_error,
)
from benchbench._data.left_out import FEW_IMAGES, records
from benchbench._data.splits import in_card_split, refuse_training_paths, select_split, split_named
from benchbench._metrics.left_out import Reason
from benchbench._options import DataOptions
from benchbench._results.schema import LeftOut

_NAME = re.compile(
    r"hf:/?(?:datasets/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/[\w-]+|refs/pr/[0-9]+|[\w%-][\w.%-]*))?(?:/(?P<folder>.+))?"
)
_BESIDE_ARCHIVES = (
    "They lie beside the archives or tables that were read. Name one or the other, as hf:owner/name/folder."
)


def repository_of(name: str) -> str:
    """Return the owner/name part of a Hub set's name."""
    return parts_of(name)[0]


def parts_of(name: str) -> tuple[str, str, str | None]:
    """Return the repository, the revision, and any folder or pattern."""
    if not (found := _NAME.fullmatch(name)):
        raise BenchbenchError(
            f"{name} is not a Hub data set. Write hf:owner/name, or hf:owner/name@revision/folder."
        )
    return found["repo"], unquote(found["revision"] or "main"), found["folder"]


def data_files(
    benchmark: Benchmark, name: str, options: DataOptions, listed: Iterable[str], snapshot: Path
) -> tuple[list[str], list[LeftOut], str | None]:
    """Return the files to fetch, others that may belong with them, and the split that the card gives."""
    folder = parts_of(name)[2]
    visible = sorted(filter(split_member, listed))
    inside = [file for file in visible if _is_inside(file, folder)]
    if not inside:
        tops = sorted({"/".join(file.split("/")[:2]) for file in visible})
        raise BenchbenchError(f"{name} matches no file. Check it against the set's own: {some_of(tops)}.")
    inside, split = in_card_split(benchmark, snapshot, inside, name)
    if benchmark.manifest.corruptions and (options.corruptions or options.severities):
        # Where nothing fits, one file is enough for the run's own check to say why.
        inside = _of_chosen_conditions(benchmark, inside, options) or [
            next(filter(_holds_images, inside), inside[0])
        ]
    if benchmark.is_cifar and (arrays := [file for file in inside if is_cifar_file(file.rpartition("/")[2])]):
        return arrays, [], split
    if packed := [file for file in inside if is_packed(file) and not is_map_cache(file)]:
        return *_packed_files(benchmark, name, packed, inside), split
    return *_loose_files(benchmark, name, inside, visible), split


def _is_inside(file: str, folder: str | None) -> bool:
    """Return whether a file lies in the folder, which may be a pattern such as data/test-*."""
    return not folder or f"{file}/".startswith(f"{folder}/") or fnmatch.fnmatchcase(file, folder)


def _holds_images(file: str) -> bool:
    return is_image(file) or is_packed(file)


def _of_chosen_conditions(benchmark: Benchmark, files: list[str], options: DataOptions) -> list[str]:
    """Leave out the files whose paths name a corruption or severity that this run does not score."""
    layout, corruptions = FolderLayout(benchmark), set(map(loosely, options.corruptions or ()))

    def is_chosen(file: str) -> bool:
        parsed = layout.parse(unpacked_name(file))
        if parsed.corruption and corruptions and loosely(parsed.corruption) not in corruptions:
            return False
        condition = layout.condition(parsed)
        return not (condition and options.severities) or condition.severity in options.severities

    kept = list(filter(is_chosen, files))
    return kept if len(kept) == len(files) or any(map(_holds_images, kept)) else []


def _no_split_error(benchmark: Benchmark, name: str, files: Iterable[str]) -> BenchbenchError:
    kind = "training" if benchmark.split == "train" else "held-out"
    return BenchbenchError(
        f"No {kind} images of {benchmark.name} in {name}, which has {some_of(files, 3)}. Training needs a "
        "split named train, and one named val or test unless --val-data gives it."
    )


def _packed_files(
    benchmark: Benchmark, name: str, packed: list[str], inside: list[str]
) -> tuple[list[str], list[LeftOut]]:
    chosen = select_split(benchmark, packed, name)
    refuse_training_paths(benchmark, repository_of(name), chosen, name)
    if not chosen:
        raise _no_split_error(benchmark, name, packed)
    # An archive for each class has no series, and one of annotations cannot be told by its name.
    check_one_series(benchmark, name, filter(is_table_file, chosen))
    images = _roots([file for file in inside if is_image(file)])
    roots = set(select_split(benchmark, {*chosen, *images.values()}, name))
    beside = [file for file, root in images.items() if root in roots]
    chosen = split_up_tables(benchmark, packed, name) or chosen
    saved = {file.rpartition("/")[0] for file in chosen if is_arrow(file)}
    facts = {joined(folder, file) for folder in saved for file in (STATE_FILE, INFO_FILE)}.intersection(
        inside
    )
    facts |= set(_metadata_above([file for file in chosen if not is_table_file(file)], inside))
    return chosen + sorted(facts), records({_BESIDE_ARCHIVES: beside if len(beside) > FEW_IMAGES else []})


def _loose_files(
    benchmark: Benchmark, name: str, inside: list[str], visible: list[str]
) -> tuple[list[str], list[LeftOut]]:
    if not (loose := _roots([file for file in inside if is_image(file) or is_sidecar(file)])):
        raise BenchbenchError(
            f"{name} holds no tables, archives or images, and loading scripts are not run. Check the name, "
            f"try the Hub's own conversion as hf:{repository_of(name)}@refs/convert/parquet, or download the "
            "set from its authors."
        )
    roots = set(select_split(benchmark, set(loose.values()), name))
    chosen = [file for file, root in loose.items() if root in roots]
    if not chosen:
        raise _no_split_error(benchmark, name, loose)
    _check_loose(benchmark, name, chosen, roots)
    folders = {file.rpartition("/")[0] for file in chosen}
    samples = {sample_key("", file) for file in chosen}
    others = [
        file
        for file in inside
        if "/" in file and sample_key("", file) not in samples and not is_annotation(file.rpartition("/")[2])
        if file.rpartition("/")[0] in folders or (file not in loose and _root_of(file) in roots)
    ]
    return chosen + _metadata_above(chosen, visible), records({Reason.NO_IMAGE_FORMAT: others})


def _metadata_above(files: list[str], listed: list[str]) -> list[str]:
    """Return the label files, such as metadata.csv, that lie beside or above any of these files."""
    folders = {file.rpartition("/")[0] for file in files}
    above = {path for folder in folders for path in ("", *accumulate(folder.split("/"), joined))}
    return [
        file for file in listed if is_metadata(file.rpartition("/")[2]) and file.rpartition("/")[0] in above
    ]


def _check_loose(benchmark: Benchmark, name: str, files: list[str], roots: set[str]) -> None:
    """Refuse, from their paths alone, images that would be refused once they were downloaded."""
    refuse_training_paths(benchmark, repository_of(name), roots, name)
    if set(map(split_named, roots)) == {"val", "test"}:
        raise several_sets_error(benchmark, name, roots)
    layout = FolderLayout(benchmark)
    folders = {file.rpartition("/")[0] for file in files}
    if benchmark.manifest.corruptions and not any(layout.parse(folder).corruption for folder in folders):
        raise BenchbenchError(
            f"No folder of {name} is a corruption of {benchmark.manifest.title}: it has files like "
            f"{files[0]}. Check that this is the right set."
        )


def _roots(files: list[str]) -> dict[str, str]:
    """Return each image's path above its class folder, or its own folder where all are named as splits."""
    folders = {file: _class_folder(file) for file in files}
    is_flat = all(split_named(folder.rpartition("/")[2]) for folder in set(folders.values()) if folder)
    return {file: folder if is_flat else folder.rpartition("/")[0] for file, folder in folders.items()}


def _root_of(file: str) -> str:
    """Return the path above the file's class folder, since a class may be called train."""
    return _class_folder(file).rpartition("/")[0]


def _class_folder(file: str) -> str:
    folder = file.rpartition("/")[0]
    above, _, last = folder.rpartition("/")
    return above if last.lower() in (IMAGE_FOLDER, MASK_FOLDER) else folder
