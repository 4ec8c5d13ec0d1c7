"""Loading models, and refusing those that would give a wrong figure."""

import hashlib
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from benchbench import BenchbenchError, load_model
from tests.support.networks import seeded, small
from tests.support.samples import NETWORKS

SMALL = f"{NETWORKS}:small"


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(1)
    return timm.create_model("resnet10t").eval()


SAVERS = {
    "model.pt": torch.save,
    "model.pth": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "model.safetensors": save_file,
    "misnamed.pt": save_file,
    "misnamed.safetensors": torch.save,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_state_dict_gives_the_saved_networks_logits(resnet, name):
    SAVERS[name](resnet.state_dict(), name)
    model = load_model(name, arch="resnet10t", mean="0.5,0.5,0.5", std=[0.25] * 3)
    pixels = torch.rand(2, 3, 64, 64)
    assert torch.equal(model(pixels), resnet((pixels - 0.5) / 0.25))
    assert model.info.sha256 == load_model(resnet).info.sha256
    assert model.info.file_sha256 == hashlib.sha256(Path(name).read_bytes()).hexdigest()


def without(state, key):
    return {name: tensor for name, tensor in state.items() if key not in name}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: without(state, "6.bias"), r"1 key missing \(6.bias\)"),
        (lambda state: state | {"more": torch.zeros(1)}, r"1 key unexpected \(more\)"),
        (lambda state: state | {"0.weight": torch.zeros(8, 3, 4, 4)}, r"0.weight is \[8, 3, 4, 4\]"),
        (lambda _: small(classes=10).state_dict(), r"6.weight is \[10, 32\].*same number of classes"),
        (lambda state: state | {"6.weight": state["6.weight"].char()}, "torch.int8.*quantised"),
        (lambda state: list(state.values()), "holds no state dict"),
    ],
)
def test_loading_is_strict(change, message):
    torch.save(change(small().state_dict()), "model.pt")
    with pytest.raises(BenchbenchError, match=message):
        load_model("model.pt", arch=SMALL)


def test_a_lenient_load_state_dict_of_the_networks_own_does_not_count():
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def load_state_dict(self, state, strict): return super().load_state_dict(state, False)\n"
        "build = lambda: Net(2, 3)"
    )
    torch.save({"other": torch.ones(3, 2)}, "model.pt")
    with pytest.raises(BenchbenchError, match="2 keys missing"):
        load_model("model.pt", arch="net.py:build")


@pytest.mark.parametrize("std", ["wide", [0.5, 0.5], [1, 0, 1], [float("nan")] * 3])
def test_a_recorded_std_that_is_no_std(std):
    network = small()
    network.pretrained_cfg = {"std": std}
    with pytest.raises(BenchbenchError, match=r"recorded std.*Give mean= and std="):
        load_model(network)
    assert load_model(network, std="1,1,1").info.std == (1, 1, 1)


def test_weights_older_than_batchnorms_counter_load():
    network = seeded(5)
    torch.save(without(network.state_dict(), "num_batches_tracked"), "model.pt")
    assert torch.equal(load_model("model.pt", arch=SMALL).network[0].weight, network[0].weight)


@pytest.mark.parametrize(
    ("model", "arch", "message"),
    [
        ("model.pt", "resnet18", "does not fit resnet18.*Check arch="),
        ("model.pt", "resnet18(64)", "Cannot read the arguments"),
        ("model.pt", "resnet18(wings=2)", "Cannot build.*wings"),
        ("owner/name", None, "write hf-hub:owner/name"),  # The folder exists.
        ("model.pt", "resnet5O", "Did you mean resnet50"),
        ("model.pt", "resnet18.a1_in1", "Did you mean a1_in1k"),
        ("resnet18.pt", "resnet18", "does not exist"),
        ("resnett18", None, "Did you mean resnet18"),
        ("resnet18", "resnet18", "arch= is for state dict files"),
        (str(NETWORKS.parent), None, "is a folder with no checkpoint"),
        (str(NETWORKS), None, "Name the function"),
        (f"{NETWORKS}:smal", None, "Did you mean small"),
        ("gone.py:build", None, "Cannot read"),
        ({"weight": 1}, None, "not a dict"),
    ],
)
def test_a_wrong_name_gets_the_way_out(model, arch, message):
    Path("owner").mkdir()
    torch.save(small().state_dict(), "model.pt")
    with pytest.raises(BenchbenchError, match=message):
        load_model(model, arch=arch)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build():\n    return 1 / 0", "line 2.*ZeroDivisionError"),
        ("def build(): pass", "returned NoneType"),
    ],
)
def test_a_failing_function_is_explained(source, message):
    Path("net.py").write_text(source)
    with pytest.raises(BenchbenchError, match=message):
        load_model("net.py:build")


def test_a_file_as_windows_saves_it_is_the_same_model():
    source = "import torch\n\ndef build():\n    return torch.nn.Linear(3, 1)\n"
    Path("unix.py").write_bytes(source.encode())
    Path("WINDOWS.PY").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_model("WINDOWS.PY:build").info == load_model("unix.py:build").info


def test_each_file_imports_its_own_neighbours():
    for width in (3, 40):
        Path(f"v{width}").mkdir()
        Path(f"v{width}/parts.py").write_text(f"WIDTH = {width}")
        Path(f"v{width}/net.py").write_text(
            "import parts, torch\nbuild = lambda: torch.nn.Linear(parts.WIDTH, 1)"
        )
        assert load_model(f"v{width}/net.py:build").info.parameters == width + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "interpolation", "mean", "assumptions"),
    [
        ("resnet18.a1_in1k", "bicubic", 0.485, 0),
        ("resnet18.tv_in1k", "bilinear", 0.485, 0),
        ("resnet18", "bilinear", 0.485, 3),
        ("deit_tiny_patch16_224", "bicubic", 0.485, 2),
        ("vit_tiny_patch16_224", "bicubic", 0.5, 2),
    ],
)
def test_only_a_tag_vouches_for_preprocessing(arch, interpolation, mean, assumptions, caplog):
    torch.save(timm.create_model(arch).state_dict(), "model.pt")
    info = load_model("model.pt", arch=arch).info
    assert (info.interpolation, info.mean[0], len(info.assumptions)) == (interpolation, mean, assumptions)
    assert caplog.text.count("Assumed") == assumptions


def test_input_size_reaches_an_architecture_that_fixes_it():
    torch.save(timm.create_model("deit_tiny_patch16_224", img_size=96).state_dict(), "model.pt")
    model = load_model("model.pt", arch="deit_tiny_patch16_224", input_size=96)
    assert model(torch.rand(1, 3, 96, 96)).shape == (1, 1000)


def test_strict_refuses_until_everything_is_stated():
    stated = {"mean": "0,0,0", "std": "1,1,1", "interpolation": "bicubic", "input_size": 224}
    assert load_model(SMALL, strict=True, **stated).info.assumptions == []
    assert load_model(load_model(SMALL), strict=True, **stated).info.assumptions == []
    for left_out in stated:
        with pytest.raises(BenchbenchError, match=f"strict=True.*{left_out}="):
            load_model(SMALL, strict=True, **without(stated, left_out))
