"""Fetching of data sets from the Hugging Face Hub as files, so that their bytes stay as uploaded.

Which files to download, and what to refuse, is decided from their paths alone.
"""

import fnmatch
import glob
import json
import re
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import Notice, doubt, note, warn
from benchbench._core.text import counted, in_bytes, loosely, some_of
from benchbench._data.containers.archives import split_up_tables, states_total
from benchbench._data.containers.arrow import is_arrow, is_map_cache
from benchbench._data.containers.base import (
    INFO_FILE,
    STATE_FILE,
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
from benchbench._data.containers.folder import Folder
from benchbench._data.layout import (
    IMAGE_FOLDER,
    MASK_FOLDER,
    FolderLayout,
    check_one_series,
    several_sets_error,
)
from benchbench._data.left_out import FEW_IMAGES, left_out_records
from benchbench._data.splits import (
    CARD,
    follows_card,
    in_card_split,
    refuse_training_paths,
    select_split,
    split_named,
)
from benchbench._options import DataOptions
from benchbench._results.files import write_text
from benchbench._results.schema import LeftOut, Reason

_NAME = re.compile(
    r"hf:/?(?:datasets/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/[\w-]+|refs/pr/[0-9]+|[\w%-][\w.%-]*))?(?:/(?P<folder>.+))?"
)
_BESIDE_ARCHIVES = (
    "They lie beside the archives or tables that were read. Name one or the other, as hf:owner/name/folder."
)
_CUT_SHORT = doubt(
    "missing-files",
    "The Hub converted only the start of this set to Parquet, as its folder named partial shows. Leave out "
    "the revision to read the set's own files.",
)
_CARD_NOT_CACHED = doubt(
    "training-images",
    "The set's card, which may put some of these files in a training split, is not in the Hub's cache. Run "
    "the same command once the Hub answers.",
)
_MAY_BE_PARTIAL = doubt(
    "missing-files",
    "The Hub's list of this set's files is not available, so some may be missing. Run the same command "
    "once the Hub answers, or name the set's folder.",
)


class HubFiles(NamedTuple):
    """The files of one split, in the Hub's cache."""

    snapshot: Path
    files: list[str]
    left_out: list[LeftOut]
    notices: list[Notice]
    is_partial: bool = False
    """True when the Hub cannot be reached and `left_out` names the files that its cache lacks."""
    split: str | None = None
    """The split that the set's card puts the files in."""


def repository_of(name: str) -> str:
    """Return the owner/name part of a Hub set's name."""
    return _parts_of(name)[0]


def _parts_of(name: str) -> tuple[str, str, str | None]:
    """Return the repository, the revision, and any folder or pattern."""
    if not (found := _NAME.fullmatch(name)):
        raise BenchbenchError(
            f"{name} is not a Hub data set. Write hf:owner/name, or hf:owner/name@revision/folder."
        )
    return found["repo"], unquote(found["revision"] or "main"), found["folder"]


def fetch_hub_files(benchmark: Benchmark, name: str, options: DataOptions) -> HubFiles:
    """Download the files of the split to score, or find them in the cache. No script runs."""
    found = _fetch(benchmark, name, options)
    is_cut_short = any(re.search(r"(^|/)partial[-/].*[0-9]\.parquet$", file) for file in found.files)
    return found._replace(notices=[*found.notices, _CUT_SHORT]) if is_cut_short else found


def _fetch(benchmark: Benchmark, name: str, options: DataOptions) -> HubFiles:
    import huggingface_hub as hub
    from huggingface_hub.hf_api import RepoFile

    repo, revision, _ = _parts_of(name)
    api = hub.HfApi()
    try:
        is_commit = re.fullmatch(r"[0-9a-f]{40}", revision)
        commit = revision if is_commit else str(api.dataset_info(repo, revision=revision, timeout=30).sha)
    except Exception as error:  # The types of the client's errors differ between its versions.
        return _from_cache(benchmark, name, options, revision, error)
    snapshot = _cache_of(name) / "snapshots" / commit
    # A commit never changes, so its files need not be listed or requested twice.
    listed = _recorded_listing(snapshot)
    is_known = listed and not _lacks_card(benchmark, snapshot, listed)
    found = _data_files(benchmark, name, options, listed or (), snapshot) if is_known else None
    if not found or not all((snapshot / file).exists() for file in found.files):
        try:
            # dataset_info lists files too, but the Hub cuts that list short on large repositories.
            tree = api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        except Exception as error:
            return _from_cache(benchmark, name, options, commit, error)
        if _lacks_card(benchmark, snapshot, sizes):
            _download(name, snapshot, [CARD])
        found = _data_files(benchmark, name, options, sizes, snapshot)
        _record(_listing_file(snapshot), json.dumps(list(sizes)))
        if absent := [file for file in found.files if not (snapshot / file).exists()]:
            _announce(name, snapshot, [sizes[file] for file in absent])
            _download(name, snapshot, absent)
    if not is_commit:
        # The Hub's client notes a revision's commit here, and so the snapshot is found offline.
        _record(_cache_of(name) / "refs" / revision, commit)
    return found


def _lacks_card(benchmark: Benchmark, snapshot: Path, listed: Collection[str]) -> bool:
    return follows_card(benchmark) and CARD in listed and not (snapshot / CARD).exists()


def _announce(name: str, snapshot: Path, sizes: list[int]) -> None:
    """Say how much will be downloaded, or raise if it does not fit."""
    needed, cache = sum(sizes), next(folder for folder in snapshot.parents if folder.exists())
    if needed > (free := shutil.disk_usage(cache).free):
        raise BenchbenchError(
            f"{name} needs {in_bytes(needed)}, and {cache} has {in_bytes(free)} free. Free some space, set "
            "HF_HOME to another disk, or name a part of it as hf:owner/name/folder."
        )
    note(f"Downloading {counted(len(sizes), 'file')} ({in_bytes(needed)}) of {name}.").tell()


def _download(name: str, snapshot: Path, files: Collection[str]) -> None:
    import huggingface_hub as hub

    try:
        patterns = sorted(set(map(_pattern_for, files)))
        hub.snapshot_download(
            repository_of(name), repo_type="dataset", revision=snapshot.name, allow_patterns=patterns
        )
    except Exception as error:
        raise _unreachable(name, error) from None
    if not all((snapshot / file).exists() for file in files):
        raise BenchbenchError(f"The connection broke during the download of {name}. Run it again.")


def _record(path: Path, text: str) -> None:
    with suppress(OSError, BenchbenchError):  # A shared cache may be read-only.
        if not path.exists() or path.read_text() != text:
            write_text(path, text)


def _recorded_listing(snapshot: Path) -> list[str] | None:
    try:
        return list(json.loads(_listing_file(snapshot).read_bytes()))
    except (OSError, ValueError):
        return None


def _pattern_for(file: str) -> str:
    """Return a pattern that selects the file. A folder's images share one, since matching many is slow."""
    folder, _, name = file.rpartition("/")
    is_loose = folder and (is_image(name) or is_sidecar(name))
    return f"{glob.escape(folder)}/*.{name.rpartition('.')[2]}" if is_loose else glob.escape(file)


def _cache_of(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"datasets--{repository_of(name).replace('/', '--')}")


def _listing_file(snapshot: Path) -> Path:
    """Return where the names of all the snapshot's files are kept, to tell offline whether any is missing."""
    return snapshot.parents[1] / "benchbench" / f"{snapshot.name}.json"


def _from_cache(
    benchmark: Benchmark, name: str, options: DataOptions, revision: str, cause: Exception
) -> HubFiles:
    # The cache's layout is documented. snapshot_download may refuse a snapshot that holds only one split.
    reference = _cache_of(name) / "refs" / revision
    snapshot = (
        _cache_of(name) / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    )
    if not snapshot.is_dir():
        raise _unreachable(name, cause)
    warn(f"Cannot reach {name}, so its cached files are used.")
    tree, listed = Folder.of_tree(snapshot), _recorded_listing(snapshot)
    cached = set(map(joined, tree.folders, tree.names))
    found = _data_files(benchmark, name, options, listed or cached, snapshot)
    if not listed:
        # An official set's image count, or shard names that state their total, would show a missing file.
        is_counted = benchmark.manifest.images or all(map(states_total, found.files))
        return found if is_counted else found._replace(notices=[_MAY_BE_PARTIAL])
    if cached.isdisjoint(found.files):
        raise BenchbenchError(f"No file of {name} is on this machine. {Reason.NOT_CACHED}")
    absent = left_out_records({Reason.NOT_CACHED: set(found.files) - cached})
    may_mix = _lacks_card(benchmark, snapshot, listed) and not any(map(split_named, found.files))
    return found._replace(
        files=[file for file in found.files if file in cached],
        left_out=found.left_out + absent,
        notices=[_CARD_NOT_CACHED] if may_mix else [],
        is_partial=bool(absent),
    )


def _unreachable(name: str, error: Exception) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot get {name} ({describe(error)}). Check the name and the connection. "
        "For a gated or private set, accept its terms on the Hub and run: hf auth login"
    )


def _data_files(
    benchmark: Benchmark, name: str, options: DataOptions, listed: Iterable[str], snapshot: Path
) -> HubFiles:
    """Choose the files to fetch among those listed, and name others that may belong with them."""
    folder = _parts_of(name)[2]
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
    arrays = [file for file in inside if benchmark.source.is_cifar and is_cifar_file(file.rpartition("/")[2])]
    if arrays:
        return HubFiles(snapshot, arrays, [], [], split=split)
    if packed := [file for file in inside if is_packed(file) and not is_map_cache(file)]:
        return HubFiles(snapshot, *_packed_files(benchmark, name, packed, inside), [], split=split)
    return HubFiles(snapshot, *_loose_files(benchmark, name, inside, visible), [], split=split)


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
    kind = "training" if benchmark.source.split == "train" else "held-out"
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
    unread = beside if len(beside) > FEW_IMAGES else []
    return chosen + sorted(facts), left_out_records({_BESIDE_ARCHIVES: unread})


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
    return chosen + _metadata_above(chosen, visible), left_out_records({Reason.NO_IMAGE_FORMAT: others})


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
