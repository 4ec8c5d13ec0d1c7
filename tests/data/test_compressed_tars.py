"""Compressed tars are decompressed once, into a cache, and then read as plain ones."""

import errno
import gzip
import os
import shutil
import stat
import subprocess
import sys
import tarfile
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchbench import BenchbenchError, load_result
from benchbench._data import limits
from benchbench._data.containers import tar, tar_cache
from benchbench._data.plan import list_data
from benchbench._eval.prepare.trials import labelled_sample
from benchbench._options import DataOptions
from tests.support.containers import (
    as_folder,
    as_tar,
    encoded,
    expected,
    flat,
    index_of,
    listed,
    shuffled,
    under,
    val_files,
)
from tests.support.networks import ColourReader
from tests.support.samples import WNIDS, noise, read_colours, refused, val_id

IMAGES = 120
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and locks")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCHBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tar-cache"


def entries(cache):
    return sorted(path for path in cache.iterdir() if path.is_dir())


@pytest.fixture(scope="module")
def files():
    return shuffled(val_files(range(IMAGES)))


@pytest.fixture
def data(files):
    as_tar("c/noise.tar", under("shot_noise/1", files), "gz")
    as_tar("c/weather.tar", under("fog/2", files), "gz")
    return {"imagenet-c": "c"}


@pytest.fixture
def walked(monkeypatch):
    """Return a function that gives the archives whose headers were read since its last call."""
    names, headers = [], tar._headers
    monkeypatch.setattr(
        tar, "_headers", lambda path, stream: names.append(path.name) or headers(path, stream)
    )
    return lambda: sorted(names.pop() for _ in list(names))


def images_scored(data, **options):
    model = ColourReader()
    read_colours(data, model, input_size=8, **options)
    return model.images_seen


@pytest.mark.usefixtures("without_recheck")
def test_each_archive_is_decompressed_once_and_rows_outlive_the_cache(data, cache, walked):
    assert (images_scored(data), walked()) == (2 * IMAGES, ["noise.tar", "weather.tar"])
    assert {(entry / "copy.tar").read_bytes() for entry in entries(cache)} == {
        gzip.decompress(archive.read_bytes()) for archive in Path("c").iterdir()
    }
    first = load_result("run").to_json()
    assert (images_scored(data, out="other"), walked()) == (2 * IMAGES, [])

    shutil.rmtree(cache)
    assert (images_scored(data), walked()) == (0, ["noise.tar", "weather.tar"])
    assert load_result("run").to_json() == first


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_members_that_straddle_the_pieces_are_whole(files, compression, monkeypatch):
    monkeypatch.setattr(tar_cache, "_PIECE_BYTES", 333)
    assert listed("imagenet", as_tar("val.tar", files, compression)) == expected(files)


@posix_only
def test_links_and_undecodable_names_survive_the_index(walked):
    as_folder("set", {"cat/a.png": b"cat", os.fsdecode(b"dog/\xff.png"): b"dog"})
    Path("set/cat/b.png").symlink_to("a.png")
    with tarfile.open("set.tgz", "w:gz") as archive:
        archive.add("set")
    wanted = {"cat/a.png": (0, b"cat"), "cat/b.png": (0, b"cat"), "dog/\\udcff.png": (1, b"dog")}
    assert listed("custom", "set.tgz") == listed("custom", "set.tgz") == wanted
    assert walked() == ["set.tgz"]


def test_the_user_is_told_the_place_and_size(cli, data, cache):
    size = sum(archive.stat().st_size for archive in Path("c").iterdir())
    assert f"{cache}, 0 bytes." in cli("data", "list")[1]
    assert not cache.parent.exists()
    first, second = (cli("data", "verify", "imagenet-c=c")[2] for _ in range(2))
    assert f"into {cache}. That takes at least {size:,} bytes" in first
    assert "Decompressing" not in second
    held = sum(file.stat().st_size for file in cache.glob("*/*"))
    assert f"{cache}, {held:,} bytes. It is safe to delete" in cli("data", "list")[1]


@posix_only
def test_the_cache_is_private_and_other_files_in_it_are_kept(data, cache):
    as_folder(cache, {"v1-mine/a.txt": b"kept"}).chmod(0o777)
    index_of("c", "imagenet-c")
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert (cache / "v1-mine/a.txt").read_bytes() == b"kept"


@pytest.mark.parametrize(
    ("platform", "variables", "place"),
    [
        ("linux", {}, "home/.cache"),
        ("linux", {"XDG_CACHE_HOME": "xdg"}, "xdg"),
        ("darwin", {}, "home/Library/Caches"),
        ("win32", {"LOCALAPPDATA": "local"}, "local"),
    ],
)
def test_the_default_place(monkeypatch, tmp_path, platform, variables, place):
    monkeypatch.delenv("BENCHBENCH_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for name, folder in {"HOME": "home", "USERPROFILE": "home", **variables}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setattr(tar_cache, "sys", SimpleNamespace(platform=platform))
    assert tar_cache.cache_folder() == tmp_path / place / "benchbench/tar-cache"


@pytest.mark.parametrize("has_clock", [True, False])
def test_a_changed_archive_gives_its_new_bytes_and_its_old_copy_goes(cache, monkeypatch, has_clock):
    if not has_clock:
        monkeypatch.setattr(tar_cache, "path_version", lambda _: 0)
    for content in (b"old", b"new"):
        as_tar("val.tar", {val_id(1, 11): content}, "gz")
        assert listed("imagenet", "val.tar") == {val_id(1, 11): (1, content)}
        assert len(entries(cache)) == 1


def test_an_archive_that_changes_while_it_is_decompressed_is_not_kept(files, cache, monkeypatch):
    archive, headers = as_tar("val.tar", files, "gz"), tar._headers
    monkeypatch.setattr(tar, "_headers", lambda *given: os.utime(archive, (1, 1)) or headers(*given))
    with pytest.raises(BenchbenchError, match=r"val\.tar changed during the run"):
        listed("imagenet", archive)
    assert entries(cache) == []


def test_the_copy_of_a_deleted_archive_goes_when_another_is_read(files, cache):
    listed("imagenet", archive := as_tar("val.tar", files, "gz"))
    assert len(entries(cache)) == 1
    archive.unlink()
    listed("imagenet", as_tar("plain.tar", files))
    assert entries(cache) == []


def test_an_entry_of_another_format_is_replaced(files, cache, monkeypatch):
    listed("imagenet", as_tar("val.tar", files, "gz"))
    monkeypatch.setattr(tar_cache, "FORMAT", 99)
    assert listed("imagenet", "val.tar") == expected(files)
    assert [entry.name[:4] for entry in entries(cache)] == ["v99-"]


@pytest.mark.parametrize("name", ["copy.tar", "index.npz"])
@pytest.mark.parametrize("damage", ["removed", "empty", "cut", "overwritten"])
def test_a_damaged_entry_is_made_again(files, cache, name, damage):
    listed("imagenet", as_tar("val.tar", files, "gz"))
    file = entries(cache)[0] / name
    content, half = file.read_bytes(), file.stat().st_size // 2
    file.unlink()
    if damage != "removed":
        rest = b"?" * 2000 + content[half + 2000 :] if damage == "overwritten" else b""
        file.write_bytes(b"" if damage == "empty" else content[:half] + rest)
        os.utime(file, (1, 1))
    assert listed("imagenet", "val.tar") == expected(files)


def test_a_copy_that_is_deleted_during_a_run_is_an_error_and_no_unreadable_image(files, cache):
    item = next(index_of(as_tar("val.tar", files, "gz"), "imagenet").all_items())
    shutil.rmtree(cache)
    assert item.locate() == f"{item.image} in val.tar"
    with pytest.raises(BenchbenchError, match=r"copy of val\.tar was removed"):
        item.read()


OPEN_AND_WAIT = """
import sys
from pathlib import Path
from benchbench._data.containers import tar_cache
def wait(*_):
    print(flush=True)
    sys.stdin.read()
if sys.argv[1] == "writing":
    tar_cache._save = wait
tar_cache.decompressed([Path("a.tar")])
wait()
"""


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("state", ["reading", "writing"])
def test_what_another_process_uses_is_kept_until_it_is_killed(files, cache, state):
    listed("imagenet", as_tar("b.tar", files, "gz"))
    own, archive = entries(cache), as_tar("a.tar", files, "gz")
    command = [sys.executable, "-c", OPEN_AND_WAIT, state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"\n"
        archive.unlink()
        listed("imagenet", "b.tar")
        assert len(entries(cache)) == 2
        other.kill()
    listed("imagenet", "b.tar")
    assert entries(cache) == own


def test_runs_that_start_together_decompress_once(files, walked, monkeypatch):
    archive, together = as_tar("val.tar", files, "gz"), threading.Barrier(3, timeout=60)
    monkeypatch.setattr(tar_cache, "_announce", lambda *_: together.wait())
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(listed, ["imagenet"] * 3, [archive] * 3)) == [expected(files)] * 3
    assert walked() == ["val.tar"]


def test_archives_are_decompressed_at_the_same_time(data, monkeypatch):
    together, headers = threading.Barrier(2, timeout=60), tar._headers
    monkeypatch.setattr(tar_cache, "usable_cores", lambda: 2)
    monkeypatch.setattr(tar, "_headers", lambda *given: (together.wait(), headers(*given))[1])
    assert len(index_of("c", "imagenet-c")) == 2 * IMAGES


def test_an_interrupt_stops_the_threads_and_leaves_nothing(data, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    headers = tar._headers
    monkeypatch.setattr(tar_cache, "wait", interrupt)
    monkeypatch.setattr(tar, "_headers", lambda path, job: job.stop.wait(60) and headers(path, job))
    with pytest.raises(KeyboardInterrupt):
        index_of("c", "imagenet-c")
    assert entries(cache) == []


@pytest.mark.parametrize("damage", ["cut", "checksum", "no tar"])
def test_a_damaged_archive_is_an_error_before_any_image_is_scored(files, cache, damage):
    whole = as_tar("val.tar", files, "gz").read_bytes()
    damaged = {
        "cut": whole[: len(whole) * 3 // 4],
        "checksum": whole[:-8] + bytes(4) + whole[-4:],
        "no tar": gzip.compress(b"text" * 1000),
    }
    Path("val.tar").write_bytes(damaged[damage])
    with pytest.raises(BenchbenchError, match=r"^val\.tar is cut off or damaged"):
        images_scored({"imagenet": "val.tar"}, skip_unreadable=True)
    assert (entries(cache), Path("run").exists()) == ([], False)


def test_a_bomb_is_stopped_at_its_start(cache, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION_BYTES", 100_000)
    as_tar("val.tar", {val_id(1, 11): bytes(50_000_000)}, "gz")
    with pytest.raises(BenchbenchError, match=r"^val\.tar decompresses to over 100 times.* at [1-5]\.. MB"):
        listed("imagenet", "val.tar")
    assert entries(cache) == []


def test_too_little_disk_is_refused_before_the_work(data, walked, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500))
    refused(data, r"noise\.tar.*has 500 bytes free\. Set BENCHBENCH_CACHE")
    assert walked() == []


def test_a_disk_that_fills_up_is_not_blamed_on_the_archive(data, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def headers(path, job, read=tar._headers):
        job._out = SimpleNamespace(write=full)
        return read(path, job)

    monkeypatch.setattr(tar, "_headers", headers)
    refused(data, r"^Cannot decompress .*No space left on device\. Set BENCHBENCH_CACHE")
    assert entries(cache) == []


def test_without_a_writable_home_only_small_archives_go_to_a_temporary_folder(files, monkeypatch, tmp_path):
    archive = as_tar("val.tar", files, "gz")
    Path("file").touch()
    monkeypatch.setenv("BENCHBENCH_CACHE", "file/cache")
    refused({"imagenet": archive}, r"Cannot decompress val\.tar into .*file.*Set BENCHBENCH_CACHE")

    monkeypatch.delenv("BENCHBENCH_CACHE")
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, "file")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert listed("imagenet", archive) == expected(files)
    assert list(tmp_path.glob("benchbench-tar-cache*/*/copy.tar"))
    monkeypatch.setattr(tar_cache, "LARGE_BYTES", 100)
    refused({"imagenet": archive}, "Set BENCHBENCH_CACHE")


@posix_only
def test_a_cache_of_another_user_is_refused(data, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid(): own + 1)  # noqa: B008
    refused(data, "belongs to another user")


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({}, ["extra.tar", "noise.tar", "weather.tar"]),
        ({"corruptions": "Fog"}, ["weather.tar"]),
        ({"corruptions": "fog,speckle_noise"}, ["extra.tar", "weather.tar"]),
        ({"severities": "1,2"}, ["noise.tar", "weather.tar"]),
        ({"severities": "1,2,3,4,5"}, ["extra.tar", "noise.tar", "weather.tar"]),
        ({"quick": True}, ["noise.tar", "weather.tar"]),
    ],
)
def test_only_the_archives_of_the_run_are_decompressed(data, files, walked, options, needed):
    as_tar("c/extra.tar", under("speckle_noise/1", files), "gz")
    assert len(index_of("c", "imagenet-c", **options)) == IMAGES * len(needed)
    assert walked() == needed


def test_a_corruption_that_no_archive_is_named_for_is_refused_at_once(data, walked):
    refused(data, "has no images of pixelate", corruptions="pixelate")
    refused(data, "no corruption 'fgo'", corruptions="fgo")
    assert walked() == []


def test_an_archive_beside_its_images_is_not_decompressed(data, files, cache):
    as_folder("c", under("fog/2", files))
    assert len(index_of("c", "imagenet-c")) == 2 * IMAGES
    assert [(entry / "source").read_text() for entry in entries(cache)] == [
        str(Path("c/noise.tar").resolve())
    ]


def test_a_large_plain_tar_has_its_index_kept_and_needs_no_cache(files, cache, walked, monkeypatch):
    monkeypatch.setattr(tar_cache, "LARGE_BYTES", 100)
    for content in (files, dict(reversed(files.items()))):
        archive = as_tar("val.tar", content)
        assert listed("imagenet", archive) == listed("imagenet", archive) == expected(files)
        assert walked() == ["val.tar"]
        assert sorted(file.name for file in cache.glob("*/*")) == ["index.npz", "source"]
    monkeypatch.setenv("BENCHBENCH_CACHE", "val.tar/cache")
    assert listed("imagenet", archive) == expected(files)


@pytest.mark.usefixtures("without_recheck")
def test_rows_pass_between_folders_and_archives_unless_the_bytes_differ(files):
    images_scored({"imagenet": as_folder("val", files)})
    changed = files | {val_id(3, 14): files[val_id(4, 15)]}
    assert images_scored({"imagenet": as_tar("val.tar", changed, "gz")}) == 1
    assert load_result("run").benchmarks["imagenet"].conditions[0].correct == IMAGES - 1
    assert images_scored({"imagenet": "val"}) == 0


@pytest.mark.usefixtures("without_recheck")
def test_an_image_is_scored_again_when_its_label_changes(files):
    data = {"imagenet": as_tar("val.tar", flat(files), "gz")}
    labels = "".join(f"{path[10:]} {path[:9]}\n" for path in files)
    for text, scored, correct in (
        (labels, IMAGES, IMAGES),
        (labels.replace(WNIDS[5], WNIDS[6]), 1, IMAGES - 1),
    ):
        Path("labels.txt").write_text(text)
        assert images_scored(data, labels="labels.txt") == scored
        assert load_result("run").benchmarks["imagenet"].conditions[0].correct == correct


def test_an_unreadable_image_is_named_with_its_archive(files):
    data = {"imagenet": as_tar("val.tar", files | {val_id(9, 999): b"broken"}, "gz")}
    for _ in range(2):
        images_scored(data, skip_unreadable=True)
        assert [item.image for item in load_result("run").benchmarks["imagenet"].skipped] == [val_id(9, 999)]
    with pytest.raises(BenchbenchError, match=f"{val_id(9, 999)} in val.tar"):
        images_scored(data)


def test_an_image_in_two_archives_is_refused_on_every_run(data):
    shutil.copy("c/noise.tar", "c/noise (1).tar")
    for _ in range(2):
        with pytest.raises(BenchbenchError, match="count twice"):
            images_scored(data)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (f"other/{val_id(1, 999)}", "several places"),
        ("n99999999/a.png", "not among the 1000"),
        ("ILSVRC2012_val_00000999.JPEG", "has no label"),
        ("7/a.png", "ambiguous"),
    ],
)
def test_a_fault_late_in_an_archive_is_still_found(files, late, message):
    with pytest.raises(BenchbenchError, match=message):
        listed("imagenet", as_tar("val.tar", files | {late: b""}, "gz"))


def test_memory_does_not_grow_with_the_archive():
    content = encoded(noise(0), "BMP")
    with gzip.open("val.tar", "wb", compresslevel=0) as stream:
        stream.write(as_tar("plain", {val_id(0, number): content for number in range(300)}).read_bytes())
    tracemalloc.start()
    (image_index,) = list_data(DataOptions(data={"imagenet": "val.tar"})).values()
    size = sum(len(item.read()[0]) for item in image_index.all_items())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 5


def test_the_labelled_sample_is_mild_spread_and_the_same_for_every_copy(files):
    both = under("zoom_blur/3", files) | under("fog/1", files) | under("pixelate/1", files)
    samples = []
    for copy in (as_folder("c", both), as_tar("plain.tar", both), as_tar("packed.tar", both, "gz")):
        data = list_data(DataOptions(data={"imagenet-c": copy}))
        samples.append(labelled_sample(*data.values(), 8))
    assert samples[0] == samples[1] == samples[2]
    assert sorted((str(condition), label) for condition, _, label in samples[0]) == [
        ("pixelate/1", label) for label in range(0, IMAGES, 17)
    ]
