"""However images are loaded, the model must get Pillow's pixels."""

import errno
import io
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from benchbench import BenchbenchError, load_result
from benchbench._data.containers import folder as folders
from benchbench._data.decode import batches as decoding
from benchbench._data.decode import pixels, worker
from benchbench._eval import loader
from tests.support import troubles
from tests.support.containers import as_folder, as_tar, as_zip, under, val_files
from tests.support.decodes import counted_decodes
from tests.support.networks import ColourReader
from tests.support.samples import NETWORKS, class_folders, noise, read_colours, save, val_id

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="worker processes need Linux")


def jpeg(seed, mode="RGB", **options):
    file = io.BytesIO()
    noise(seed).convert(mode).save(file, "JPEG", quality=85, **options)
    return file.getvalue()


def seen(files, model=None, **options):
    model = model or ColourReader()
    data = as_folder("c/fog/1", {val_id(number, number): file for number, file in enumerate(files)}).parents[
        1
    ]
    result = read_colours({"imagenet-c": data}, model, **options)
    return (torch.cat(model.scored) * 255).round().byte().permute(0, 2, 3, 1).numpy(), result


def pillows(files):
    return np.stack([Image.open(io.BytesIO(file)).convert("RGB") for file in files])


KINDS = [jpeg(1, subsampling=kind) for kind in range(3)]
KINDS += [
    jpeg(2, "L"),
    jpeg(3, "CMYK"),
    jpeg(4, progressive=True),
    jpeg(5, keep_rgb=True),
    jpeg(6) + b"trailer",
]


def test_every_kind_of_jpeg_gives_pillows_pixels():
    whole = jpeg(7)
    files = [*KINDS, whole[:5000] + bytes(40) + whole[5040:]]
    assert np.array_equal(seen(files)[0], pillows(files))


def test_a_cut_off_jpeg_is_refused():
    with pytest.raises(BenchbenchError, match=f"{val_id(1, 1)}.*truncated"):
        seen([jpeg(0), jpeg(1)[:-3000]])


def test_the_fast_decoder_is_used_only_while_it_agrees_with_pillow(monkeypatch):
    calls, fast = [], decoding.simplejpeg.decode_jpeg

    def decode(content, **options):
        calls.append("buffer" in options)
        return fast(content, **options, fastdct=is_rough)

    monkeypatch.setattr(decoding.simplejpeg, "decode_jpeg", decode)
    for is_rough in (True, False):
        decoding._matches_pillow.cache_clear()
        assert np.array_equal(seen(KINDS[:1], out=str(is_rough))[0], pillows(KINDS[:1]))
        assert any(calls) != is_rough


@pytest.fixture
def children(monkeypatch):
    """Make even a few files go to processes, and return the list of those that are started."""
    started, start = [], worker.Child
    monkeypatch.setattr(loader, "_MIN_FOR_PROCESSES", 0)
    monkeypatch.setattr(worker, "Child", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
    return started


@pytest.mark.slow
@on_linux
def test_worker_processes_serve_every_container_and_end_with_the_run(children, caplog):
    files = val_files(range(40)) | {val_id(50, 99): b"no image"}
    data = {
        "imagenet": as_folder("val", files),
        "imagenet-c": as_tar("c.tar", under("fog/1", files) | under("snow/2", files)),
        "imagenet-sketch": as_zip("sketch.zip", files),
        "imagenet-3dcc": as_tar("3d.tar.gz", under("flash/1", files), "gz"),
    }
    results = [read_colours(data, workers=count, out=str(count), skip_unreadable=True) for count in (0, 1)]
    assert results[0].to_json() == results[1].to_json()
    pd.testing.assert_frame_equal(*(pd.read_parquet(result.path / "predictions") for result in results))
    assert [child.process.poll() is not None for child in children] == [True]
    assert "goes on in threads" not in caplog.text


MANY = [jpeg(seed) for seed in range(20)] + KINDS


@pytest.fixture
def _small_pieces(monkeypatch):
    """The ring then goes round several times, and a piece is no whole number of batches."""
    monkeypatch.setattr("benchbench._eval.inputs.Inputs.piece_size", lambda *_: 2)


@on_linux
@pytest.mark.usefixtures("_small_pieces")
def test_processes_give_pillows_pixels_round_and_round_the_ring(children):
    assert np.array_equal(seen(MANY, workers=2, batch_size=19)[0], pillows(MANY))
    assert len(children) == 2


@pytest.mark.usefixtures("_small_pieces")
def test_no_slot_is_written_while_a_device_may_still_be_copying_it(monkeypatch):
    is_intact = []

    def upload(tensors):
        copies = [tensor.clone() for tensor in tensors]
        return copies, lambda: is_intact.append(all(map(torch.equal, tensors, copies)))

    monkeypatch.setattr(loader, "Uploader", lambda _: upload)
    assert np.array_equal(seen(MANY, workers=2)[0], pillows(MANY))
    assert is_intact == [True] * (len(MANY) // 2)


@on_linux
@pytest.mark.parametrize("refused", [(os, "posix_fallocate"), (os, "memfd_create"), (worker, "Child")])
def test_without_shared_memory_or_processes_the_threads_decode(monkeypatch, caplog, children, refused):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(*refused, refuse)
    assert np.array_equal(seen(KINDS)[0], pillows(KINDS))
    assert "goes on in threads" in caplog.text


@on_linux
@pytest.mark.usefixtures("_small_pieces")
def test_a_killed_worker_is_replaced_and_no_row_is_lost(children, caplog):
    model = ColourReader()
    model.register_forward_hook(lambda *_: children[0].process.kill() if children else None)
    assert np.array_equal(seen(MANY, model, workers=1, batch_size=2)[0], pillows(MANY))
    assert len(children) == 2
    assert "A worker process has died" in caplog.text


@pytest.mark.slow
@on_linux
def test_a_file_that_crashes_its_decoder_is_named_and_the_others_are_kept(children, monkeypatch, capsys):
    def fetch(self, keys, fetch=folders.Folder.fetch):
        return (
            partial(troubles.fatal_in_workers, os.getpid(), read) if val_id(5, 5) in read.args[0] else read
            for read in fetch(self, keys)
        )

    monkeypatch.setattr(folders.Folder, "fetch", fetch)
    with pytest.raises(BenchbenchError, match=f"{val_id(5, 5)}: the process that decodes it dies"):
        seen(KINDS)
    result = read_colours({"imagenet-c": "c"}, skip_unreadable=True)
    assert "7 stored rows reused" in capsys.readouterr().err
    assert [item.image for item in result.benchmarks["imagenet-c"].skipped] == [val_id(5, 5)]


@on_linux
def test_a_format_that_only_the_caller_has_registered_is_still_read(children, monkeypatch):
    read, own = pixels.read_image, b"OWN" + KINDS[0]
    monkeypatch.setattr(
        pixels, "read_image", lambda content, *rest: read(content.removeprefix(b"OWN"), *rest)
    )
    assert np.array_equal(seen([KINDS[1], own])[0], pillows([KINDS[1], KINDS[0]]))
    assert children


def test_a_failure_to_save_rows_ends_the_run(monkeypatch):
    def refuse(*_):
        raise BenchbenchError("The disk is full.")

    monkeypatch.setattr("benchbench._results.rows.RowStore.add", refuse)
    with pytest.raises(BenchbenchError, match="disk is full"):
        seen(KINDS)


@pytest.mark.slow
@pytest.mark.usefixtures("without_recheck")
def test_several_models_share_each_decode_and_keep_their_own_rows(cli, monkeypatch):
    for number in range(7):
        save(f"val/{val_id(number, number)}", noise(number, (260, 300)))
    Path("models.py").write_text(
        f"import runpy, timm\nseeded = runpy.run_path({str(NETWORKS)!r})['seeded']\n"
        "def first(): return seeded(1)\n"
        "def second(): return seeded(2)\n"
        "def other_size(): return timm.create_model('test_resnet')\n"
    )
    models = [f"models.py:{name}" for name in ("first", "second", "other_size")]
    flags = [
        "--data=imagenet=val",
        "--benchmarks=imagenet,fourier",
        "--fourier-grid=2",
        "--std=1,1,1",
        "--batch-size=1",
    ]
    for model in models:
        assert cli("eval", model, *flags, "--out", f"alone/{model[10:]}")[0] == 0
    assert cli("eval", models[0], models[2], *flags, "--sample=4", "--out=together")[0] == 0

    decoded = counted_decodes(monkeypatch)
    assert cli("eval", *models, *flags, "--out=together")[0] == 0
    assert len(decoded) == 2 * 7
    alone, together = (
        {load_result(run).identity: run for run in Path(top).iterdir()} for top in ("alone", "together")
    )
    assert len(alone) == 3
    for identity, run in alone.items():
        # The smaller sample had a larger share of its rows audited.
        pd.testing.assert_frame_equal(
            *(pd.read_parquet(top / "predictions").drop(columns="check") for top in (run, together[identity]))
        )


def test_a_run_that_waits_on_its_disk_says_so(monkeypatch, caplog):
    data = {"imagenet": class_folders("val", range(3))}
    read_colours(data, out="quick")
    assert "waits for data" not in caplog.text
    read = folders.read_file
    monkeypatch.setattr(folders, "read_file", lambda path: time.sleep(0.1) or read(path))
    monkeypatch.setattr(loader, "_TELLING_SECONDS", 0)
    monkeypatch.setattr(loader, "_TELLING_SHARE", 0)
    read_colours(data)
    assert "waits for data" in caplog.text
    assert "local disk" in caplog.text


@pytest.mark.parametrize(
    ("waited", "workers", "cure"), [(90, 2, "workers=4"), (90, 4, "more cores"), (22, 4, None)]
)
def test_the_advice_fits_the_cause(monkeypatch, caplog, waited, workers, cure):
    monkeypatch.setattr(loader, "time", type("Clock", (), {"perf_counter": iter([0, *[100] * 9]).__next__}))
    monkeypatch.setattr(loader, "usable_cores", lambda: 4)
    loader.WaitMonitor("val", workers).add(waited, decoding.Decoded(None, seconds=95 * workers))
    assert cure in caplog.text if cure else not caplog.text
