"""Data sets on the Hugging Face Hub, fetched as files so that their bytes stay as uploaded."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchbench._benchmarks.table import Benchmark
from benchbench._data.choice import choose
from benchbench._data.cifar import is_cifar_file
from benchbench._data.entries import is_image, is_packed, joined, split_member
from benchbench._data.folders import walk
from benchbench._data.sidecars import is_sidecar
from benchbench._errors import BenchbenchError, describe, log

_NAME = re.compile(
    r"hf:/?(?:datasets/)?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[\w.-]+))?(?:/(?P<folder>.+))?"
)
_DOWNLOADS_AT_ONCE = 8


def is_hub_name(path: Path) -> bool:
    return path.as_posix().startswith("hf:")


def fetch_hub_files(benchmark: Benchmark, name: str) -> tuple[Path, list[str]]:
    """The snapshot's folder in the Hub's cache, and the files of the split to score. No script runs."""
    import huggingface_hub as hub

    if not (found := _NAME.fullmatch(name)):
        raise BenchbenchError(
            f"{name} is no Hub data set. Write hf:owner/name, or hf:owner/name@revision/folder."
        )
    repo, revision, folder = found.groups()
    try:
        info = hub.HfApi().dataset_info(repo, revision=revision, timeout=30)
    except Exception as error:  # The Hub's client has changed its HTTP library, and so its errors, twice.
        snapshot = _cached_snapshot(name, repo, revision, error)
        return snapshot, _data_files(
            benchmark, name, folder, (joined(*file) for file in walk(snapshot, skip_training=False))
        )
    files = _data_files(benchmark, name, folder, (file.rfilename for file in info.siblings or ()))

    def download(file: str) -> Path:
        return Path(hub.hf_hub_download(repo, file, repo_type="dataset", revision=revision))

    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        paths = zip(files, pool.map(download, files), strict=True)
        snapshots = {path.parents[file.count("/")] for file, path in paths}
    except Exception as error:
        raise _unreachable(name, error) from None
    finally:
        pool.shutdown(cancel_futures=True)
    if len(snapshots) > 1:
        raise BenchbenchError(f"{name} changed during the download. Run the same command again.")
    return snapshots.pop(), files


def _cached_snapshot(name: str, repo: str, revision: str | None, cause: Exception) -> Path:
    from huggingface_hub import constants

    # The cache's layout is documented. snapshot_download may refuse a snapshot that holds only one split.
    home = Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")
    reference = home / "refs" / (revision or "main")
    snapshot = (
        home / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "main")
    )
    if not snapshot.is_dir():
        raise _unreachable(name, cause)
    log.warning("Cannot reach %s, so its cached files are used.", name)
    return snapshot


def _data_files(benchmark: Benchmark, name: str, folder: str | None, listed: Iterable[str]) -> list[str]:
    inside = sorted(
        file
        for file in listed
        if split_member(file) and f"{file}/".startswith(f"{folder}/" if folder else "")
    )
    if benchmark.is_cifar and (arrays := [file for file in inside if is_cifar_file(file.rpartition("/")[2])]):
        return arrays
    if packed := [file for file in inside if is_packed(file)]:
        return choose(benchmark, packed, name)
    loose = [file for file in inside if is_image(file) or is_sidecar(file)]
    if not loose:
        raise BenchbenchError(
            f"{name} holds no Parquet files, archives or images, and loading scripts are not run. "
            "Check the name, or download the set from its authors."
        )
    # Above the class folders only: a class may be called train.
    roots = set(choose(benchmark, {"/".join(file.split("/")[:-2]) for file in loose}, name))
    return [file for file in loose if "/".join(file.split("/")[:-2]) in roots]


def _unreachable(name: str, error: Exception) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot get {name} ({describe(error)}). Check the name and the connection. "
        "For a gated or private set, accept its terms on the Hub and run: hf auth login"
    )
