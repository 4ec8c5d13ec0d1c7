"""Files that are not what they should be end in a clear error, and none of them runs code."""

import os
import pickle
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchbench import BenchbenchError, load_model
from tests.support.networks import seeded
from tests.support.samples import NETWORKS
from tests.support.saved_shapes import as_2016_tar, as_safetensors, saved

SMALL = f"{NETWORKS}:small"
SAVERS = {
    "zip": lambda state: saved({"model": state, "args": Namespace(mean=[0.5] * 3, top=np.float64(1))}),
    "legacy": lambda state: saved({"model": state, "epoch": 1}, _use_new_zipfile_serialization=False),
    "safetensors": as_safetensors,
}


class Touches:
    def __reduce__(self):
        return os.mkdir, ("touched",)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_from_a_checkpoint_runs(protocol, is_zip):
    content = {"model": seeded(4).state_dict(), "extra": Touches()}
    saved(content, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    for trust in (False, True):
        assert torch.equal(load_model("model.pt", arch=SMALL, trust=trust).network[0].bias, seeded(4)[0].bias)
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html>", "web page.*Download the file itself"),
        (b"\xef\xbb\xbf<html><body>Quota exceeded", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b'{"error": "Entry not found"}', "JSON file without weights"),
        (b"\x1f\x8b\x08\x00", "compressed. Unpack it"),
        (b"Entry not found", "not a checkpoint"),
        (b"", "cut off"),
        (pickle.dumps({"epoch": 3}), "holds only epoch"),
        (pickle.dumps(Touches()), "no network's weights"),
    ],
)
def test_files_that_are_no_checkpoint(cli, content, message):
    Path("model.pt").write_bytes(content)
    with pytest.raises(BenchbenchError, match=rf"model\.pt .*{message}"):
        load_model("model.pt")
    assert cli("inspect", "model.pt")[:2] == (2, "")


@pytest.mark.parametrize("kind", SAVERS)
def test_a_file_cut_anywhere_is_called_damaged(kind):
    file = Path(SAVERS[kind](seeded().state_dict()))
    whole = file.read_bytes()
    for length in np.random.default_rng(0).integers(1, [[400], [len(whole)]], (2, 15)).ravel():
        file.write_bytes(whole[:length])
        with pytest.raises(BenchbenchError, match="cut off"):
            load_model(file, arch=SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*SAVERS, "tar"])
def test_damage_anywhere_gives_a_clear_error_or_a_model(kind):
    """Only the zip has checksums, so only there must a model that loads have the saved weights."""
    network = seeded()
    file = Path(SAVERS.get(kind, as_2016_tar)(network.state_dict()))
    whole, random, refused = file.read_bytes(), np.random.default_rng(1), 0
    for _ in range(120):
        content = bytearray(whole)
        # The structure lies at both ends.
        start = random.integers(*[(0, 2500), (-1500, -8), (0, len(whole))][random.integers(3)])
        content[start : start + random.integers(1, 5)] = random.bytes(random.integers(5))
        file.write_bytes(content)
        try:
            model = load_model(file, arch=SMALL)
        except BenchbenchError as error:
            refused += file.name in str(error)
        else:
            saved_again = model.network.state_dict()
            assert kind != "zip" or all(
                torch.equal(saved_again[k], v) for k, v in network.state_dict().items()
            )
    assert refused > 60


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
        b"\x80\x04" + pickle.BINBYTES8 + (2**42).to_bytes(8, "little"),
    ],
    ids=["deep", "terabytes"],
)
def test_an_absurd_pickle_is_called_damaged(content):
    Path("model.pt").write_bytes(content)
    with pytest.raises(BenchbenchError, match="damaged"):
        load_model("model.pt")


def test_a_pickle_of_too_many_instructions_is_refused(monkeypatch):
    monkeypatch.setattr("benchbench._core.pickles.MAX_INSTRUCTIONS", 5)
    with pytest.raises(BenchbenchError, match="limit of 5 instructions"):
        load_model(saved(seeded().state_dict()), arch=SMALL)


def test_a_zip_that_inflates_a_hundredfold_is_refused(monkeypatch):
    monkeypatch.setattr("benchbench._models.checkpoint.files._FREE_BYTES", 1000)
    with zipfile.ZipFile("model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(1_000_000))
    with pytest.raises(BenchbenchError, match="over 100 times its size"):
        load_model("model.pt")


def test_a_structure_that_repeats_itself_opens_at_once():
    doubled = {"size": 1}
    for _ in range(60):
        doubled = {"left": doubled, "right": doubled}
    doubled["self"] = doubled
    assert (
        load_model(saved({"model": seeded().state_dict(), "config": doubled}), arch=SMALL).info.entry
        == "model"
    )
