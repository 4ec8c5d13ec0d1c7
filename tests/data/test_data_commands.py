"""data list, download and verify, and hf: names, against a server on the loopback interface."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3
from PIL import Image

from benchbench import BenchbenchError
from benchbench._data import download
from benchbench._manifests import read_manifest
from tests.support.containers import (
    as_folder,
    as_parquet,
    as_tar,
    change_manifest,
    encoded,
    listed,
    under,
    val_files,
)
from tests.support.samples import noise, showing, val_id

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        self.server.requests.append((self.path, self.headers["Range"]))
        with suppress(ConnectionError):  # The client may stop at the headers.
            self.wfile.write(body[: self.server.cuts.pop(0)] if self.server.cuts else body)

    def answer(self):
        if self.server.retry_after:
            self.send_response(429)
            self.send_header("Retry-After", self.server.retry_after.pop(0))
            self.end_headers()
            return b""
        content = self.server.files.get(self.path.partition("?")[0])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.has_ranges else 0
        if content is None or start >= len(content):
            self.send_error(404 if content is None else 416)
            return b""
        self.send_response(206 if start else 200)
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", len(content) - start)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        for name, value in self.server.headers.items():
            self.send_header(name, value)
        self.end_headers()
        return content[start:]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cuts, server.has_ranges = {}, [], [], True
        server.retry_after, server.headers = [], {}
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def release(monkeypatch):
    """An ImageNet-A of two classes and three images."""
    files = val_files([6, 6, 11])
    content = as_tar("release", under("imagenet-a", files)).read_bytes()
    official = read_manifest("imagenet-a")
    sums = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    archive = official.archives[0].model_copy(update=sums)
    change_manifest(monkeypatch, "imagenet-a", archives=(archive,), images=3, classes=official.classes[:2])
    return content


@pytest.fixture
def fetch(cli, server, release):
    server.files["/imagenet-a.tar"] = release
    return lambda: cli("data", "download", "imagenet-a", "--data-root", "data", "--mirror", server.address)


SAVED = Path("data/imagenet-a/imagenet-a.tar")


def test_a_download_resumes_within_a_run_and_across_runs(cli, server, release, fetch):
    server.cuts = [1000, 0, 500, 0, 0, 0, 0]
    code, _, message = fetch()
    assert (code, SAVED.exists(), "to resume" in message) == (2, False, True)
    assert (fetch()[0], fetch()[0]) == (0, 0)
    assert SAVED.read_bytes() == release
    assert [part for _, part in server.requests] == [None, *["bytes=1000-"] * 2, *["bytes=1500-"] * 5]
    code, report, _ = cli("data", "verify", "imagenet-a", "--data-root", "data")
    assert (code, "3 images, all sound" in report, "official checksum" in report) == (0, True, True)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("kept", [700, None])
def test_any_earlier_part_ends_as_the_whole_file(server, release, fetch, has_ranges, kept):
    server.has_ranges = has_ranges
    as_folder(SAVED.parent, {"imagenet-a.tar.part": release[:kept]})
    assert (fetch()[0], SAVED.read_bytes()) == (0, release)


def test_a_busy_server_is_given_the_time_that_it_asks_for(server, release, fetch, monkeypatch):
    pauses = []
    monkeypatch.setattr(urllib3.util.retry, "time", SimpleNamespace(sleep=pauses.append, time=lambda: 0))
    server.retry_after = ["86400"]
    assert ("asks to wait over ten minutes" in fetch()[2], pauses) == (True, [])
    server.retry_after = ["60", "60", "Thu, 01 Jan 1970 00:00:45 GMT"]
    assert (fetch()[0], SAVED.read_bytes(), pauses) == (0, release, [60, 60, 45])


def test_a_web_page_leaves_the_part_alone_and_an_encoded_body_is_saved_as_sent(server, release, fetch):
    as_folder(SAVED.parent, {"imagenet-a.tar.part": release[:700]})
    server.headers = {"Content-Type": "text/html; charset=utf-8"}
    assert "gives a web page" in fetch()[2]
    server.headers = {"Content-Encoding": "gzip"}
    assert (fetch()[0], SAVED.read_bytes(), server.requests[-1][1]) == (0, release, "bytes=700-")


def test_a_file_of_unpublished_size_must_fit_the_disk(cli, server, monkeypatch):
    server.files["/imagenet_c_bar.tar.gz"] = bytes(5000)
    monkeypatch.setattr(download.shutil, "disk_usage", lambda _: SimpleNamespace(free=4000))
    code, _, message = cli(
        "data", "download", "imagenet-c-bar", "--data-root", "d", "--mirror", server.address
    )
    assert (code, "needs 5,000 bytes more" in message, list(Path("d").rglob("*.part"))) == (2, True, [])


def test_sets_are_found_under_the_names_that_other_tools_give_them(cli):
    as_folder(
        "data", {f"{name}/x": b"" for name in ("cbar_download", "imagenet-rendition", "imagenet-adversarial")}
    )
    assert dict(re.findall(r"(\S+): found at data.(\S+)", cli("data", "list", "--data-root", "data")[1])) == {
        "imagenet-c-bar": "cbar_download",
        "imagenet-r": "imagenet-rendition",
        "imagenet-a": "imagenet-adversarial",
    }


def test_a_variant_of_two_files_is_downloaded_beside_the_usual_one(cli, server, monkeypatch):
    official, archives = read_manifest("cifar10-1"), []
    for archive in official.archives:
        content = server.files[f"/{archive.file}"] = archive.file.encode()
        sums = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        archives.append(archive.model_copy(update=sums))
    change_manifest(monkeypatch, "cifar10-1", archives=tuple(archives))
    command = ("data", "download", "cifar10-1", "--data-root", "data", "--mirror", server.address)
    assert (cli(*command)[0], cli(*command, "--variant", "v4")[0]) == (0, 0)
    names = [f"cifar10.1_{version}_{part}.npy" for version in ("v6", "v4") for part in ("data", "labels")]
    assert [path for path, _ in server.requests] == [f"/{name}" for name in names]
    assert {path.name for path in Path("data/cifar10-1").glob("*.npy")} == set(names)


def test_a_wrong_checksum_leaves_no_file(server, release, fetch):
    server.files["/imagenet-a.tar"] = release[:-1] + b"x"
    code, _, message = fetch()
    assert (code, "its sha256 is" in message, list(SAVED.parent.glob("imagenet-a*"))) == (2, True, [])


def test_a_missing_file_or_someone_elses_is_an_error(server, fetch):
    server.files.clear()
    assert "404" in fetch()[2]
    SAVED.write_text("mine")
    assert ("not the official file" in fetch()[2], SAVED.read_text()) == (True, "mine")


def test_list_shows_what_is_found_and_how_to_get_the_rest(cli):
    as_folder("data", {"ImageNet-R/x": b"", "noise.tar": b""})
    code, report, _ = cli("data", "list", "--data-root", "data")
    assert code == 0
    assert re.findall(r"(\S+): found at", report) == ["imagenet-c", "imagenet-r"]
    for fact in ("data download imagenet-a", "687.6 MB", "about 290 GB", "CC BY-NC 4.0", "Register at"):
        assert fact in report


def test_verify_names_every_problem(cli, release):
    cut = encoded(noise(0), "JPEG")[:3000]
    files = {val_id(6, 1): cut, val_id(6, 2): b"<html>"}
    code, report, _ = cli("data", "verify", f"imagenet-a={as_tar('imagenet-a.tar', files, 'gz')}")
    assert code == 1
    for fact in ("5 problems", *files, "truncated", "has 3 images", "n01531178", "not the official archive"):
        assert fact in report

    as_folder("c/fog/1", {val_id(6, 1): encoded(showing(6)), val_id(6, 2): encoded(showing(6, (299, 299)))})
    code, report, _ = cli("data", "verify", "imagenet-c=c")
    assert (code, "299 x 299" in report, "74 conditions" in report) == (1, True, True)


@pytest.mark.slow
def test_a_hub_set_is_read_from_raw_bytes_and_then_offline(server):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0, (300, 200)).save("turned.jpg", exif=exif)
    table = as_parquet("t", {val_id(6, 11): Path("turned.jpg").read_bytes()}).read_bytes()
    names = ["README.md", "data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet"]
    listing = {"id": "me/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
    server.files["/api/datasets/me/set/revision/refs%2Fconvert%2Fparquet"] = json.dumps(listing).encode()
    server.files[f"/api/datasets/me/set/revision/{COMMIT}"] = json.dumps(listing).encode()
    tree = [{"type": "file", "path": name, "size": len(table), "oid": COMMIT} for name in names]
    server.files[f"/api/datasets/me/set/tree/{COMMIT}"] = json.dumps(tree).encode()
    server.files[f"/datasets/me/set/resolve/{COMMIT}/{names[2]}"] = table
    server.files[f"/datasets/me/set/resolve/{COMMIT}/README.md"] = b"# A set"
    # The Hub's client reads its settings on import, so it needs a process of its own.
    script = """if True:
        import hashlib, numpy, huggingface_hub.constants as settings
        from benchbench._data.plan import DataOptions, list_data
        for settings.HF_HUB_OFFLINE in (False, False, True):
            (catalogue,) = list_data(DataOptions(data="imagenet=hf:me/set@refs/convert/parquet")).values()
            (item,) = catalogue.items(numpy.arange(len(catalogue)))
            print(item.image, item.label, hashlib.sha256(item.read()[0]).hexdigest())
        list_data(DataOptions(data="imagenet=hf:me/other"))
    """
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.address, "HF_HOME": str(Path("hub").absolute())}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    line = f"{val_id(6, 11)} 6 {hashlib.sha256(Path('turned.jpg').read_bytes()).hexdigest()}\n"
    assert done.stdout == 3 * line, done.stderr
    asked = [path for path, _ in server.requests if "/me/set" in path]
    assert [path.rpartition("/")[2] for path in asked[-2:]] == [names[2][5:], "refs%2Fconvert%2Fparquet"]
    assert "cached files are used" in done.stderr
    assert "BenchbenchError: Cannot get hf:me/other" in done.stderr


def test_a_malformed_hub_name_is_refused():
    with pytest.raises(BenchbenchError, match="hf:owner/name"):
        listed("imagenet", "hf:imagenet")
