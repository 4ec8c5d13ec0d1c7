"""Every shape of checkpoint gives the saved network's own logits, with no flags."""

import json
import os
from argparse import Namespace
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from omegaconf import OmegaConf
from torchvision.transforms.functional import normalize
from yacs.config import CfgNode

from benchbench import BenchbenchError, load_model
from tests.support.networks import SelfNormalising, seeded, varied
from tests.support.samples import NETWORKS, class_folders
from tests.support.saved_shapes import (
    MEAN,
    SHAPES,
    STD,
    as_shards,
    as_timm_folder,
    normaliser,
    prefixed,
    saved,
    spoilt,
)

SMALL = f"{NETWORKS}:small"
PIXELS = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def resnet():
    """With its real weights wherever the real images are, since that machine can download."""
    if os.environ.get("BENCHBENCH_TEST_DATA"):
        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return varied(timm.create_model("resnet18"))


@pytest.fixture
def state(resnet):
    return resnet.state_dict()


@pytest.mark.parametrize("shape", SHAPES)
def test_each_producers_file_gives_the_same_logits(resnet, state, shape):
    model = load_model(SHAPES[shape](state))
    assert torch.equal(model(PIXELS), resnet(normalize(PIXELS, MEAN, STD)))
    info = model.info
    assert (info.weights, info.input_size, info.interpolation) == ("raw", 224, "bilinear")
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    "shape",
    [
        "timm training",
        "DeiT",
        "torchvision references",
        "Lightning averaging",
        "EMA under a prefix",
        "mmengine",
    ],
)
def test_the_average_runs_on_request(state, shape, caplog):
    model = load_model(SHAPES[shape](state), weights="ema")
    assert torch.equal(model.network.fc.weight, spoilt(state)["fc.weight"])
    assert (model.info.weights, model.info.other_weights) == ("ema", "raw")
    assert "weights='raw'" in caplog.text


def test_a_run_says_which_weights_ran_and_that_others_exist(cli):
    state = seeded().state_dict()
    saved({"model": state, "model_ema": spoilt(state)})
    data = f"--data=imagenet={class_folders('val', [1])}"
    code, output, errors = cli("eval", "model.pt", "--arch", SMALL, data, "--json", "--quiet")
    model = json.loads(output)["model"]
    assert (code, model["weights"], model["other_weights"], model["entry"]) == (0, "raw", "ema", "model")
    assert "Using the raw weights under model. The file also has EMA weights" in errors


def test_weights_that_are_not_there_are_never_replaced_by_others():
    with pytest.raises(BenchbenchError, match="has no ema weights"):
        load_model(saved({"model": seeded().state_dict(), "model_ema": None}), arch=SMALL, weights="ema")
    assert load_model(saved({"state_dict_ema": seeded().state_dict()}), arch=SMALL).info.weights == "ema"


@pytest.mark.parametrize(
    "nest", [dict, lambda **parts: {k: v for n, s in parts.items() for k, v in prefixed(f"{n}.", s).items()}]
)
def test_of_two_networks_the_user_chooses(nest):
    saved(nest(student=seeded(1).state_dict(), teacher=seeded(2).state_dict()))
    with pytest.raises(BenchbenchError, match=r"student, teacher.*entry="):
        load_model("model.pt", arch=SMALL)
    assert torch.equal(
        load_model("model.pt", arch=SMALL, entry="teacher").network[0].weight, seeded(2)[0].weight
    )
    with pytest.raises(BenchbenchError, match="no weights under 'pupil'"):
        load_model("model.pt", arch=SMALL, entry="pupil")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(state, dtype):
    model = load_model(saved({key: value.to(dtype) for key, value in state.items()}))
    assert torch.equal(model.network.conv1.weight, state["conv1.weight"].to(dtype).float())
    assert "weights to float32" in model.info.notes[0]


def test_keys_that_collide_without_their_wrappers_are_refused(state):
    with pytest.raises(BenchbenchError, match=r"fc\.bias and module\.fc\.bias"):
        load_model(saved({**state, "module.fc.bias": torch.zeros(1000)}))


def test_only_whole_segments_are_wrappers():
    Path("net.py").write_text(
        "import torch\nbuild = lambda: torch.nn.ModuleDict("
        "{'submodule': torch.nn.Linear(2, 3), 'module_a': torch.nn.Linear(3, 4)})"
    )
    state = load_model("net.py:build").network.state_dict()
    loaded = load_model(saved(prefixed("module.", spoilt(state))), arch="net.py:build").network
    assert torch.equal(loaded["submodule"].weight, 2 * state["submodule.weight"])


SETTINGS = {"arch": "resnetblur18", "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6], "img_size": 160}
SETTINGS |= {"interpolation": "bicubic"}


@pytest.mark.parametrize("holder", [dict, lambda values: Namespace(**values), CfgNode, OmegaConf.create])
def test_settings_beside_the_weights_are_used(state, holder):
    info = load_model(saved({"state_dict": state, "config": holder(SETTINGS)}), strict=True).info
    assert (info.arch, info.identified_by, info.input_size) == ("resnetblur18", "metadata", 160)
    assert (info.mean, info.std, info.interpolation) == ((0.1, 0.2, 0.3), (0.4, 0.5, 0.6), "bicubic")


def test_flags_overrule_what_is_recorded(state):
    saved({"state_dict": state, "config": SETTINGS})
    info = load_model("model.pt", arch="resnet18", mean="0,0,0", input_size=224).info
    assert (info.arch, info.mean, info.std, info.input_size) == ("resnet18", (0, 0, 0), (0.4, 0.5, 0.6), 224)


@pytest.mark.slow
def test_timms_unset_arguments_mean_its_defaults_also_from_args_yaml(state):
    unset = {"gp": None, "mean": None, "std": None, "img_size": None, "interpolation": ""}
    saved({"state_dict": state, "args": Namespace(model="resnet18", **unset)}, "inside/last.pth.tar")
    saved(state, "beside/trimmed.pth")
    Path("beside/args.yaml").write_text(json.dumps({"model": "resnet18", **unset}))
    for name in ("inside/last.pth.tar", "beside/trimmed.pth"):
        assert load_model(name, strict=True).info.interpolation == "bicubic"
    assert load_model("beside/trimmed.pth", arch="resnet18").info.interpolation == "bicubic"
    assert (
        load_model(saved(seeded().state_dict(), "beside/own.pth"), arch=SMALL).info.interpolation
        == "bilinear"
    )
    Path("beside/args.yaml").write_text(json.dumps({"model": "resnet50", **unset, "mean": [0.1] * 3}))
    assert load_model("beside/trimmed.pth").info.mean == MEAN


def test_a_recorded_name_counts_only_if_the_shapes_agree(state):
    info = load_model(saved({"arch": "resnet50", "state_dict": state})).info
    assert (info.arch, info.identified_by) == ("resnet18", "shapes")
    assert "recorded name, resnet50" in info.assumptions[0]


@pytest.mark.parametrize("path", ["hub", "hub/model.safetensors", "hub/config.json"])
def test_a_timm_folder_states_everything(state, path):
    as_timm_folder(state, mean=[0.5] * 3, crop_pct=0.95, interpolation="bicubic")
    info = load_model(path, strict=True).info
    assert (info.mean, info.crop_pct, info.interpolation) == ((0.5, 0.5, 0.5), 0.95, "bicubic")


def test_a_folder_that_timm_itself_wrote():
    network = varied(timm.create_model("deit_tiny_patch16_224", img_size=64, depth=2, num_classes=3))
    timm.models._hub.save_for_hf(network, "hub", model_args={"img_size": 64, "depth": 2})
    model = load_model("hub", strict=True)
    assert model.info.input_size == 64
    assert "global_pool" not in model.info.arch
    assert torch.equal(model(PIXELS), network(normalize(PIXELS, MEAN, STD)))


def test_settings_of_other_parts_are_not_the_images(state):
    settings = {"head": {"input_size": 512}, "noise_mean": [0.0], "noise_std": [0.1]}
    info = load_model(saved({"state_dict": state, "hyper_parameters": settings})).info
    assert (info.input_size, info.std) == (224, STD)


def test_a_missing_shard_is_named(state):
    Path(as_shards(state), "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(BenchbenchError, match=r"model-00002-of-00003\.safetensors is not beside it"):
        load_model("shards")


def test_a_saved_normaliser_is_applied_once(resnet, state):
    buffers = {"normalize.mean": torch.full((3,), 0.3), "normalize.std": torch.full((3,), 0.7)}
    model = load_model(saved({**buffers, **prefixed("model.", state)}))
    assert torch.equal(model(PIXELS), resnet((PIXELS - 0.3) / 0.7))


@pytest.mark.parametrize("arch", ["SelfNormalising", "small"])
@pytest.mark.parametrize(
    "keys", [("mean", "std", "network."), ("module.0.mean", "module.0.std", "module.1.")]
)
def test_it_is_applied_once_whether_or_not_the_users_network_has_it(arch, keys):
    network = seeded(3).eval()
    saved({**normaliser(*keys[:2], (1, 3, 1, 1)), **prefixed(keys[2], network.state_dict())})
    model = load_model("model.pt", arch=f"{NETWORKS}:{arch}")
    assert torch.equal(model(PIXELS), network(normalize(PIXELS, MEAN, STD)))


def test_a_live_module_with_a_normaliser_gets_plain_pixels():
    network = SelfNormalising().eval()
    assert torch.equal(load_model(network)(PIXELS), network(PIXELS))
    assert "has a normaliser too" in load_model(network, mean=MEAN, std=STD).info.assumptions[-1]


def test_torchvisions_released_weights_come_with_their_preprocessing(resnet, state, monkeypatch):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    model = load_model("torchvision:resnet18@IMAGENET1K_V1", strict=True)
    assert torch.equal(model(PIXELS), resnet(normalize(PIXELS, MEAN, STD)))
    assert (model.info.interpolation, model.info.crop_pct) == ("bilinear", 224 / 256)
    with pytest.raises(BenchbenchError, match="Its tags: IMAGENET1K_V1"):
        load_model("torchvision:resnet18@IMAGENET1K_V9")
