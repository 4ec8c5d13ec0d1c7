"""Downloading of a set's official archives. A file gets its name only once it is whole and checked."""

import email.utils
import hashlib
import http.client
import shutil
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, describe, log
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
_PAUSES_IN_SECONDS = (0, 1, 4)
_MAX_WAITS = 10
_MAX_WAIT_SECONDS = 600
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
        return f"Give your own class folders with --data {benchmark.name}=PATH"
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
            _fetch_with_retries(archive, part, progress)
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
            "Free some space, or choose another --data-root."
        )


def _retry_after(error: Exception) -> float | None:
    """Return the seconds that a busy server asks us to wait, which it gives as a number or a date."""
    if not isinstance(error, urllib.error.HTTPError) or error.code not in _BUSY:
        return None
    value = error.headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    date = email.utils.parsedate_tz(value)
    return max(0, email.utils.mktime_tz(date) - time.time()) if date else None


def _fetch_with_retries(archive: Archive, part: Path, progress: Progress) -> None:
    _check_room(archive, part, archive.bytes)
    failures, waits, furthest = 0, 0, _size(part)
    while True:
        try:
            return _fetch_rest(archive, part, progress)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            has_advanced = _size(part) > furthest
            furthest = max(furthest, _size(part))
            if (seconds := _retry_after(error)) is not None:
                waits += 1
                if seconds > _MAX_WAIT_SECONDS or waits > _MAX_WAITS:
                    raise BenchbenchError(
                        f"The server of {archive.url} is busy, and asks to wait {seconds:,.0f} s. Run the "
                        "same command later to resume, or name another source with --mirror."
                    ) from None
                log.info("The server is busy. Waiting %.0f s, as it asks.", seconds)
                time.sleep(seconds)
                continue
            failures, waits = (0, 0) if has_advanced else (failures + 1, waits)
            is_final = isinstance(error, urllib.error.HTTPError) and error.code not in _BUSY
            if is_final or failures == len(_PAUSES_IN_SECONDS):
                raise BenchbenchError(
                    f"Cannot download {archive.url} ({describe(error)}). Run the same command to resume, "
                    "or name another source with --mirror."
                ) from None
            time.sleep(_PAUSES_IN_SECONDS[failures])


def _fetch_rest(archive: Archive, part: Path, progress: Progress) -> None:
    done = _size(part)
    headers = {"User-Agent": f"benchbench/{__version__}", **({"Range": f"bytes={done}-"} if done else {})}
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(archive.url, headers=headers), timeout=_TIMEOUT_SECONDS
        )
    except urllib.error.HTTPError as error:
        error.close()
        if done and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    with response:
        # A sign-in or error page must not replace hours of download.
        if response.headers.get_content_type() == "text/html":
            raise BenchbenchError(f"{archive.url} gives a web page. Open it in a browser, or use --mirror.")
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            done = 0
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
            raise http.client.HTTPException("the server sent another part than was asked for")
        total = archive.bytes if response.length is None else done + response.length
        _check_room(archive, part, total)
        with part.open("ab" if done else "wb") as stream:
            while chunk := response.read1(_CHUNK):
                done += stream.write(chunk)
                progress(done, total)
                if archive.bytes and done > archive.bytes:
                    return
    if total and done < total:
        raise ConnectionError(f"the connection ended after {done:,} of {total:,} bytes")
