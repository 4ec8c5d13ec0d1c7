"""Which values of each kind of model a probe reads, and what a model without a head is told."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from torch import nn

from benchbench import BenchbenchError, load_model
from benchbench._eval.probes.classifier import _dry_run_of_backbone
from benchbench._models.load import build_model
from benchbench._options import DataOptions, ModelOptions, Options, RunOptions

PIXELS = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY |= {"image_size": 32, "patch_size": 8}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_features(model, expected, **flags):
    options = Options(ModelOptions(probe="knn", input_size=32, **flags), DataOptions(), RunOptions())
    loaded = build_model(model, options.model).with_flags(options.model)
    backbone = _dry_run_of_backbone(loaded, {}, torch.device("cpu"), options).model.network
    torch.testing.assert_close(backbone(PIXELS), expected, atol=1e-4, rtol=1e-4)


def body():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)], ids=repr)
def test_a_users_head_is_set_aside(ending):
    features = body()
    assert_features(nn.Sequential(features, nn.Linear(6, 4), ending), features(PIXELS))


def test_a_layer_inside_a_backbone_is_no_head():
    network = nn.Sequential(body(), nn.Linear(6, 4), nn.LayerNorm(4))
    assert_features(network, network(PIXELS))


def test_a_chosen_output_is_taken_as_it_is():
    network = nn.Sequential(body(), nn.Linear(6, 4))
    assert_features(network, network(PIXELS), output="0")


def test_a_feature_map_is_averaged():
    network = nn.Sequential(nn.Conv2d(3, 6, 3))
    assert_features(network, network(PIXELS).mean((2, 3)))


def test_both_heads_of_a_distilled_timm_model_are_set_aside():
    network = timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1).eval()
    assert_features(network, network.forward_features(PIXELS)[:, :2].mean(1))


@pytest.mark.parametrize("arch", [None, "torchvision:resnet18"])
@pytest.mark.parametrize("head", [{}, {"fc.0.weight": torch.ones(8, 512), "fc.2.weight": torch.ones(4, 8)}])
def test_a_headless_state_dict_loads(arch, head):
    network = torchvision.models.resnet18().eval()
    network.fc = nn.Identity()
    torch.save(
        {f"module.encoder.{key}": value for key, value in (network.state_dict() | head).items()}, "ssl.pt"
    )
    assert_features("ssl.pt", network(PIXELS), arch=arch)


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet"])
def test_a_backbones_own_layers_may_be_called_head(name):
    network = timm.create_model(name, num_classes=0).eval()
    torch.save(network.state_dict(), "ssl.pt")
    assert_features("ssl.pt", network(PIXELS), arch=name)


def test_a_deeper_backbone_is_not_cut_down_to_fit():
    torch.save(
        timm.create_model("resnet14t", num_classes=0).state_dict() | {"layer4.1.conv1.weight": torch.ones(1)},
        "ssl.pt",
    )
    with pytest.raises(BenchbenchError, match=r"layer4\.1\.conv1"):
        build_model("ssl.pt", ModelOptions(probe="knn", arch="resnet14t"))


@pytest.mark.parametrize(
    "kind", ["ViTModel", "ViTForImageClassification", "ViTMAEForPreTraining", "Dinov2Model"]
)
def test_a_transformers_vit_gives_its_class_token(kind):
    build = getattr(pytest.importorskip("transformers"), kind)
    network = build(build.config_class(**TINY, decoder_num_hidden_layers=1)).eval()
    network.save_pretrained("saved")
    network.config.mask_ratio = 0.0
    expected = network.base_model(PIXELS).last_hidden_state[:, 0]
    assert_features("saved", expected)
    assert_features(network, expected)


def test_a_transformers_clip_gives_its_pooled_output():
    transformers = pytest.importorskip("transformers")
    text = {key: TINY[key] for key in list(TINY)[:4]}
    network = transformers.CLIPModel(transformers.CLIPConfig(vision_config=TINY, text_config=text)).eval()
    network.save_pretrained("saved")
    assert_features("saved", network.vision_model(PIXELS).pooler_output)


def test_open_clip_gives_its_image_embedding():
    vision = {"layers": 1, "width": 64, "patch_size": 8, "image_size": 32}
    network = pytest.importorskip("open_clip").CLIP(8, vision, {"layers": 1, "width": 8, "heads": 1}).eval()
    assert_features(network, network.encode_image(PIXELS))


def test_a_hub_name_needs_no_prefix_and_a_backbone_is_told_about_probes(monkeypatch):
    transformers = pytest.importorskip("transformers")
    network = transformers.Dinov2Model(transformers.Dinov2Config(**TINY)).eval()
    network.save_pretrained("saved")
    monkeypatch.setattr("benchbench._models.sources.released._fetch", lambda *_: Path("saved"))
    assert_features("owner/name", network(PIXELS).pooler_output)
    with pytest.raises(BenchbenchError, match=r"without a classifier head.*probe='knn'"):
        load_model("owner/name")
