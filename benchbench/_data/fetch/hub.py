"""Fetching of data sets from the Hugging Face Hub as files, so that their bytes stay as uploaded."""

import glob
import json
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import Notice, doubt, note, warn
from benchbench._core.text import counted, in_bytes
from benchbench._data.containers.archives import states_total
from benchbench._data.containers.base import (
    is_image,
    is_sidecar,
    joined,
)
from benchbench._data.containers.folder import Folder
from benchbench._data.fetch.hub_paths import data_files, parts_of, repository_of
from benchbench._data.left_out import records
from benchbench._data.splits import CARD, follows_card, split_named
from benchbench._metrics.left_out import Reason
from benchbench._options import DataOptions
from benchbench._results.files import write_text
from benchbench._results.schema import LeftOut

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


def fetch_hub_files(benchmark: Benchmark, name: str, options: DataOptions) -> HubFiles:
    """Download the files of the split to score, or find them in the cache. No script runs."""
    found = _fetch(benchmark, name, options)
    is_cut_short = any(re.search(r"(^|/)partial[-/].*[0-9]\.parquet$", file) for file in found.files)
    return found._replace(notices=[*found.notices, _CUT_SHORT]) if is_cut_short else found


def _fetch(benchmark: Benchmark, name: str, options: DataOptions) -> HubFiles:
    import huggingface_hub as hub
    from huggingface_hub.hf_api import RepoFile

    repo, revision, _ = parts_of(name)
    api, home = hub.HfApi(), _cache_of(repo)
    try:
        is_commit = re.fullmatch(r"[0-9a-f]{40}", revision)
        commit = revision if is_commit else str(api.dataset_info(repo, revision=revision, timeout=30).sha)
    except Exception as error:  # The types of the client's errors differ between its versions.
        return _from_cache(benchmark, name, options, _cached_snapshot(name, repo, revision, error))
    snapshot = home / "snapshots" / commit
    # A commit never changes, so its files need not be listed or requested twice.
    if (listed := _recorded_listing(snapshot)) and not _lacks_card(benchmark, snapshot, listed):
        files, left_out, split = data_files(benchmark, name, options, listed, snapshot)
        if all((snapshot / file).exists() for file in files):
            _record_revision(snapshot, revision)
            return HubFiles(snapshot, files, left_out, [], split=split)
    try:
        # dataset_info lists files too, but the Hub cuts that list short on large repositories.
        tree = api.list_repo_tree(repo, recursive=True, revision=commit, repo_type="dataset")
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    except Exception as error:
        return _from_cache(benchmark, name, options, _cached_snapshot(name, repo, commit, error))
    if _lacks_card(benchmark, snapshot, sizes):
        _get(name, snapshot, [CARD])
    files, left_out, split = data_files(benchmark, name, options, sizes, snapshot)
    _record(_listing_file(snapshot), json.dumps(list(sizes)))
    _download(name, snapshot, {file: sizes[file] for file in files if not (snapshot / file).exists()})
    _record_revision(snapshot, revision)
    return HubFiles(snapshot, files, left_out, [], split=split)


def _lacks_card(benchmark: Benchmark, snapshot: Path, listed: Collection[str]) -> bool:
    return follows_card(benchmark) and CARD in listed and not (snapshot / CARD).exists()


def _download(name: str, snapshot: Path, sizes: dict[str, int]) -> None:
    """Say how large the files are, and download them into the snapshot if they fit."""
    if not sizes:
        return
    needed, cache = sum(sizes.values()), next(folder for folder in snapshot.parents if folder.exists())
    if needed > (free := shutil.disk_usage(cache).free):
        raise BenchbenchError(
            f"{name} needs {in_bytes(needed)}, and {cache} has {in_bytes(free)} free. Free some space, set "
            "HF_HOME to another disk, or name a part of it as hf:owner/name/folder."
        )
    note(f"Downloading {counted(len(sizes), 'file')} ({in_bytes(needed)}) of {name}.").tell()
    _get(name, snapshot, sizes)


def _get(name: str, snapshot: Path, files: Collection[str]) -> None:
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


def _record_revision(snapshot: Path, revision: str) -> None:
    """Note the revision's commit where the Hub's client does, so that the snapshot is found offline."""
    if revision != snapshot.name:
        _record(snapshot.parents[1] / "refs" / revision, snapshot.name)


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


def _cache_of(repo: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")


def _listing_file(snapshot: Path) -> Path:
    """Return where the names of all the snapshot's files are kept, to tell offline whether any is missing."""
    return snapshot.parents[1] / "benchbench" / f"{snapshot.name}.json"


def _from_cache(benchmark: Benchmark, name: str, options: DataOptions, snapshot: Path) -> HubFiles:
    tree = Folder.of_tree(snapshot)
    cached = set(map(joined, tree.folders, tree.names))
    if (listed := _recorded_listing(snapshot)) is None:
        files, left_out, split = data_files(benchmark, name, options, cached, snapshot)
        # An official set's image count, or shard names that state their total, would show a missing file.
        is_counted = benchmark.manifest.images or all(map(states_total, files))
        return HubFiles(snapshot, files, left_out, [] if is_counted else [_MAY_BE_PARTIAL], split=split)
    files, left_out, split = data_files(benchmark, name, options, listed, snapshot)
    if cached.isdisjoint(files):
        raise BenchbenchError(f"No file of {name} is on this machine. {Reason.NOT_CACHED}")
    absent = records({Reason.NOT_CACHED: set(files) - cached})
    may_mix = _lacks_card(benchmark, snapshot, listed) and not any(map(split_named, files))
    present = [file for file in files if file in cached]
    return HubFiles(
        snapshot, present, left_out + absent, [_CARD_NOT_CACHED] if may_mix else [], bool(absent), split
    )


def _cached_snapshot(name: str, repo: str, revision: str, cause: Exception) -> Path:
    # The cache's layout is documented. snapshot_download may refuse a snapshot that holds only one split.
    home = _cache_of(repo)
    reference = home / "refs" / revision
    snapshot = home / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
    if not snapshot.is_dir():
        raise _unreachable(name, cause)
    warn(f"Cannot reach {name}, so its cached files are used.")
    return snapshot


def _unreachable(name: str, error: Exception) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot get {name} ({describe(error)}). Check the name and the connection. "
        "For a gated or private set, accept its terms on the Hub and run: hf auth login"
    )
