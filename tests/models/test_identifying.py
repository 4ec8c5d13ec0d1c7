"""Telling the architecture from names and shapes."""

import json
import re

import pytest
import timm
import torch
import torchvision
from timm.models import convnext, pit, pvt_v2, swin_transformer, vision_transformer
from torch import nn
from torchvision.transforms.functional import normalize

from benchbench import BenchbenchError, load_model
from benchbench._models.identify import index
from tests.support.networks import small, varied
from tests.support.saved_shapes import prefixed, saved


def assert_same_function(model, network, size):
    info, pixels = model.info, torch.rand(1, 3, size, size)
    assert info.input_size == size
    with torch.no_grad():
        torch.testing.assert_close(model(pixels), network(normalize(pixels, info.mean, info.std)))


def renamed(state, *rules):
    def rename(key):
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in state.items()}


def shifted(template, by):
    return lambda match: template.format(int(match[1]) + by)


CONVNEXT = [
    (r"^stem", "downsample_layers.0"),
    (r"^stages\.(\d)\.downsample", r"downsample_layers.\1"),
    (r"blocks\.", ""),
    ("conv_dw", "dwconv"),
    (r"mlp\.fc", "pwconv"),
    (r"head\.norm", "norm"),
    (r"head\.fc", "head"),
]
OFFICIAL = {
    "swin_tiny_patch4_window7_224": (
        swin_transformer,
        [(r"layers\.(\d)\.downsample", shifted("layers.{}.downsample", -1)), (r"head\.fc", "head")],
    ),
    "pvt_v2_b0": (
        pvt_v2,
        [
            (r"^patch_embed", "patch_embed1"),
            (r"^stages\.(\d)\.downsample", shifted("patch_embed{}", 1)),
            (r"^stages\.(\d)\.blocks", shifted("block{}", 1)),
            (r"^stages\.(\d)\.norm", shifted("norm{}", 1)),
            ("dwconv", "dwconv.dwconv"),
        ],
    ),
    "pit_ti_distilled_224": (pit, [(r"transformers\.(\d)\.pool", shifted("pools.{}", -1))]),
    "convnext_atto": (convnext, CONVNEXT),
    "deit3_small_patch16_224": (vision_transformer, [(r"ls(\d)\.gamma", r"gamma_\1")]),
    "deit_tiny_distilled_patch16_224": (vision_transformer, []),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OFFICIAL)
def test_authors_own_layouts(name):
    module, rules = OFFICIAL[name]
    network = varied(timm.create_model(name, num_classes=7))
    official = renamed(network.state_dict(), *rules)
    official = {key: value.squeeze() if "pwconv" in key else value for key, value in official.items()}
    # timm's own converter vouches that these are the authors' keys.
    options = {"adapt_layer_scale": True} if name.startswith("deit3") else {}
    assert (
        module.checkpoint_filter_fn(dict(official), network, **options).keys() == network.state_dict().keys()
    )
    if name.startswith("swin"):
        official["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
        official["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49, dtype=torch.int64)
    model = load_model(saved({"model": official}))
    assert model.info.arch == name
    assert_same_function(model, network, 224)


@pytest.mark.parametrize("head", ["fine-tuned", "linear probe"])
def test_maes_layouts(head):
    network = timm.create_model(
        "vit_tiny_patch16_224", global_pool="avg" if head == "fine-tuned" else "token"
    )
    if head == "linear probe":
        network.head = nn.Sequential(nn.BatchNorm1d(192, affine=False, eps=1e-6), network.head)
    assert_same_function(load_model(saved({"model": varied(network).state_dict()})), network, 224)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("efficientnet_b0", {}),
        ("squeezenet1_1", {}),
        ("mnasnet0_5", {}),
        ("googlenet", {"init_weights": False}),
    ],
)
def test_torchvisions_own_layouts(name, arguments):
    network = varied(torchvision.models.get_model(name, num_classes=7, **arguments))
    model = load_model(saved(dict(network.state_dict())))
    assert model.info.arch == f"torchvision:{name}"
    assert_same_function(model, network, 224)


def test_an_architecture_with_a_part_called_module():
    if not timm.is_model("iformer_t"):
        pytest.skip("this timm has no iFormer")
    network = varied(timm.create_model("iformer_t"))
    assert_same_function(load_model(saved(prefixed("module.", network.state_dict()))), network, 224)


def test_densenet_as_torchvision_first_released_it():
    network = varied(torchvision.models.densenet121())
    early = renamed(network.state_dict(), (r"(denselayer\d+\.(norm|conv))(\d)", r"\1.\3"))
    assert_same_function(load_model(saved(early)), network, 224)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {"img_size": 32, "num_classes": 10}),
        ("deit_tiny_distilled_patch16_224", {"img_size": 160, "num_classes": 2}),
        ("pit_ti_224", {"img_size": 128, "num_classes": 1}),
        ("mixer_s32_224", {"img_size": 96, "num_classes": 1001}),
        ("swin_tiny_patch4_window7_224", {"img_size": 128, "window_size": 4, "num_classes": 5}),
    ],
)
def test_any_class_count_and_input_size(name, arguments):
    network = varied(timm.create_model(name, **arguments))
    assert_same_function(load_model(saved(network.state_dict())), network, arguments["img_size"])


def test_position_embeddings_are_never_resampled():
    saved(timm.create_model("deit_tiny_patch16_224", img_size=96).state_dict())
    with pytest.raises(BenchbenchError, match="are for 96 px input, not 224"):
        load_model("model.pt", input_size=224)


def test_twins_are_listed_and_strict_refuses_to_choose():
    saved(timm.create_model("efficientnet_b0").state_dict())
    assert load_model("model.pt").info.candidates[0] == "efficientnet_b0"
    assert "tf_efficientnet_b0" in load_model("model.pt").info.candidates
    stated = {"mean": "0,0,0", "std": "1,1,1", "interpolation": "bicubic", "input_size": 224, "strict": True}
    with pytest.raises(BenchbenchError, match=r"strict=True.*tf_efficientnet_b0.*arch="):
        load_model("model.pt", **stated)
    assert load_model("model.pt", arch="tf_efficientnet_b0", **stated).info.candidates is None


def test_arch_takes_arguments():
    network = varied(
        timm.create_model("vit_tiny_patch16_224", patch_size=4, img_size=32, depth=2, num_heads=6)
    )
    model = load_model(
        saved(network.state_dict()), arch="vit_tiny_patch16_224(patch_size=4, depth=2, num_heads=6)"
    )
    assert_same_function(model, network, 32)


def test_an_architecture_that_the_index_lacks_is_found(monkeypatch):
    stored = {name: signature for name, signature in index._stored().items() if name != "resnet10t"}
    monkeypatch.setattr(index, "_stored", lambda: stored)
    assert load_model(saved(timm.create_model("resnet10t").state_dict())).info.arch == "resnet10t"


def resnet(**arguments):
    return timm.create_model("resnet18", **arguments).state_dict()


def generator():
    return nn.Sequential(nn.Conv2d(3, 20, 1), nn.ReLU(), nn.Conv2d(20, 3, 1)).state_dict()


def masked_pretraining():
    encoder = timm.create_model("vit_tiny_patch16_224", num_classes=0).state_dict()
    return {**encoder, "mask_token": torch.zeros(1, 1, 8), "decoder_pred.weight": torch.zeros(768, 8)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: resnet(num_classes=0), r"resnet18 backbone without its classifier head.*fc\.weight"),
        (lambda: prefixed("module.encoder.", resnet(num_classes=0)), "backbone without its classifier head"),
        (masked_pretraining, "masked pretraining and has no head"),
        (generator, "not look like a classifier.*noise generator"),
        (lambda: {**resnet(), "gate.weight": torch.ones(2)}, r"resnet18: 1 key unexpected \(gate\.weight\)"),
        (lambda: {**resnet(), "conv1.weight": torch.ones(64, 3, 5, 5)}, r"resnet18: .*\[64, 3, 5, 5\], not"),
        (lambda: small().state_dict(), r"fits no architecture.*arch='file\.py:function'.*nearest"),
    ],
)
def test_weights_that_fit_nothing_get_the_cause_and_the_next_step(make, message):
    with pytest.raises(BenchbenchError, match=message):
        load_model(saved(make()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "gmacs"),
    # torchvision's documentation for ResNet-18, and Touvron et al. 2021 for DeiT-Ti.
    [("resnet18", 11_689_512, 1.81), ("deit_tiny_patch16_224", 5_717_416, 1.26)],
)
def test_inspect(cli, name, parameters, gmacs):
    saved(timm.create_model(name).state_dict())
    found = json.loads(cli("inspect", "model.pt", "--json")[1])
    assert name in found["candidates"]
    assert (found["parameters"], found["gmacs"]) == (parameters, pytest.approx(gmacs, abs=0.01))
    code, output, _ = cli("inspect", "model.pt", "--name", "[bold]mine")
    assert code == 0
    assert all(text in output for text in ("[bold]mine", name, "Open: 3 architectures", f"{parameters:,}"))
