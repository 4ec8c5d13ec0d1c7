"""Downloading of a set's official archives. A file gets its name only once it is whole and checked."""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from http import HTTPStatus
from pathlib import Path

import filelock
import requests
import urllib3

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe, log, option
from benchbench._core.text import in_bytes
from benchbench._data.containers.archives import container_kind
from benchbench._data.locate import find_under
from benchbench._data.splits import variant_named
from benchbench._manifests import Archive
from benchbench._version import __version__

Progress = Callable[[int, int | None], None]
"""A callback that takes the number of bytes downloaded and the total, if that is known."""

_CHUNK = 1 << 20
_TIMEOUT_SECONDS = 60
_MAX_WAIT_SECONDS = 600
_MAX_STALLS = 3
_BUSY = (408, 429, 500, 502, 503, 504)


def archives_to_fetch(benchmark: Benchmark, variant: str | None, mirror: str | None) -> list[Archive]:
    """Return the archives of a set or of one variant, with the mirror's addresses if one is given."""
    manifest = benchmark.manifest
    if not manifest.archives or (manifest.registration and not mirror):
        raise BenchbenchError(f"{benchmark.name} cannot be downloaded from here. {how_to_get(benchmark)}.")
    if variant and variant not in manifest.variants:
        choices = (
            f"Choose from {', '.join(manifest.variants)}" if manifest.variants else "Leave out --variant"
        )
        raise BenchbenchError(f"{benchmark.name} has no variant '{variant}'. {choices}.")
    if mirror and not mirror.startswith(("http://", "https://")):
        raise BenchbenchError(f"--mirror {mirror} is not a web address. Start it with https:// or http://.")
    archives = (
        [item for item in manifest.archives if item.variant == variant]
        if variant
        else manifest.usual_archives
    )
    if not mirror:
        return archives
    return [item.model_copy(update={"url": f"{mirror.rstrip('/')}/{item.file}"}) for item in archives]


def download_folder(root: Path, benchmark: Benchmark, variant: str | None) -> Path:
    """Return the folder to download into. An existing copy's is reused, since two would be ambiguous."""
    if not root.exists() or not (found := find_under(root, benchmark)):
        return root / benchmark.name
    is_other_variant = not found.files and variant_named(benchmark, found.path.name) not in (None, variant)
    return root if is_other_variant else found.path


def how_to_get(benchmark: Benchmark) -> str:
    """Return advice on how to obtain a set, as a sentence without its full stop."""
    manifest = benchmark.manifest
    if not manifest.archives:
        return f"Give your own class folders with {option('data', {benchmark.name: 'PATH'})}"
    if manifest.registration:
        files = " and ".join(archive.file for archive in manifest.archives)
        return f"Register at {manifest.registration}, and save {files} in the data root"
    return f"Run: benchbench data download {benchmark.name}"


def download_size(benchmark: Benchmark, archives: Iterable[Archive]) -> str:
    """Return how much there is to download, as a phrase such as "about 290 GB to download"."""
    if known := sum(archive.bytes or 0 for archive in archives):
        return f"{in_bytes(known)} to download"
    size = benchmark.manifest.approximate_bytes
    return f"about {size / 10**9:,.0f} GB to download" if size else "download size not known"


def difference_from_official(path: Path, archive: Archive) -> str | None:
    """Return how a file differs from the manifest's size or checksum, or None if it does not."""
    size = path.stat().st_size
    if archive.bytes not in (None, size):
        return f"it has {size:,} bytes, not {archive.bytes:,}"
    name, expected = ("sha256", archive.sha256) if archive.sha256 else ("md5", archive.md5)
    if not expected:
        return None if container_kind(path) else "it is not an archive"
    with path.open("rb") as stream:
        found = hashlib.file_digest(stream, lambda: hashlib.new(name, usedforsecurity=False)).hexdigest()
    return None if found == expected else f"its {name} is {found}, not {expected}"


def download(archive: Archive, folder: Path, progress: Progress) -> Path:
    """Download an archive into a folder, resuming any earlier attempt, and return its path."""
    path, part = folder / archive.file, folder / f"{archive.file}.part"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / f".{archive.file}.lock", timeout=0):
            if path.exists():
                if difference := difference_from_official(path, archive):
                    raise BenchbenchError(
                        f"{path} is not the official file: {difference}. Move it away and run again."
                    )
                return path
            _fetch(archive, part, progress)
            if difference := difference_from_official(part, archive):
                part.unlink()
                raise BenchbenchError(
                    f"{archive.url} did not give the official file: {difference}. The download was deleted. "
                    "Run the command again, or name another source with --mirror."
                )
            return part.replace(path)
    except filelock.Timeout:
        raise BenchbenchError(f"Another process is downloading {path}. Wait for it to finish.") from None


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _check_room(archive: Archive, part: Path, total: int | None) -> None:
    needed = (total or 0) - _size(part)
    if needed > (free := shutil.disk_usage(part.parent).free):
        raise BenchbenchError(
            f"{archive.file} needs {in_bytes(needed)} more, and {part.parent} has {in_bytes(free)} free. "
            f"Free some space, or choose another {option('data_root')}."
        )


class _Retry(urllib3.Retry):
    """Retries that tell the user when a server asks for a wait, and refuse a very long one."""

    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float | None:
        if seconds := super().get_retry_after(response):
            if seconds > _MAX_WAIT_SECONDS:
                raise requests.RequestException("the server is busy, and asks to wait over ten minutes")
            log.info("The server is busy. Waiting %.0f s, as it asks.", seconds)
        return seconds


def _fetch(archive: Archive, part: Path, progress: Progress) -> None:
    """Complete the part. The library retries a request, and a body that breaks off is resumed here."""
    _check_room(archive, part, archive.bytes)
    retry = _Retry(
        total=10, connect=2, read=2, other=2, status_forcelist=_BUSY, backoff_factor=1, backoff_max=4
    )
    with requests.Session() as session:
        session.headers.update({"User-Agent": f"benchbench/{__version__}", "Accept-Encoding": "identity"})
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        stalls = 0
        while True:
            before = _size(part)
            try:
                return _fetch_rest(session, archive, part, progress)
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                stalls = 0 if _size(part) > before else stalls + 1
                # An error of `requests` comes after the library's own retries, and any other from the body.
                if stalls > (0 if isinstance(error, requests.RequestException) else _MAX_STALLS):
                    raise BenchbenchError(
                        f"Cannot download {archive.url} ({describe(error)}). Run the same command to resume, "
                        "or name another source with --mirror."
                    ) from None


def _fetch_rest(session: requests.Session, archive: Archive, part: Path, progress: Progress) -> None:
    done = _size(part)
    headers = {"Range": f"bytes={done}-"} if done else {}
    with session.get(archive.url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if done and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        # A sign-in or error page must not replace hours of download.
        if response.headers.get("Content-Type", "").lower().startswith("text/html"):
            raise BenchbenchError(f"{archive.url} gives a web page. Open it in a browser, or use --mirror.")
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            done = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
            raise requests.RequestException("the server sent another part than was asked for")
        # The raw body, since some servers call a .tar.gz an encoded .tar.
        body = response.raw
        total = archive.bytes if body.length_remaining is None else done + body.length_remaining
        _check_room(archive, part, total)
        with part.open("ab" if done else "wb") as stream:
            while chunk := body.read1(_CHUNK, decode_content=False):
                done += stream.write(chunk)
                progress(done, total)
                if archive.bytes and done > archive.bytes:
                    return
    if total and done < total:
        raise requests.RequestException(f"the connection ended after {done:,} of {total:,} bytes")
