"""Programs, ONNX, transformers and open_clip, each against its own library's output."""

import json
import os
import sys
import warnings
from pathlib import Path

import onnx
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

from benchbench import BenchbenchError, evaluate, load_model
from benchbench._eval.prepare.dry_run import with_classes
from tests.support.networks import Then, seeded, small, varied
from tests.support.samples import NETWORKS, class_folders, noise, save, val_id
from tests.support.saved_shapes import MEAN, STD, as_safetensors, prefixed, saved

PIXELS = torch.rand(5, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _without_deprecations():
    with warnings.catch_warnings(action="ignore"):
        yield


def exported(network, batch=3, **options):
    torch.export.save(torch.export.export(network, (PIXELS[:batch],), **options), "model.pt2")
    return Path("model.pt2").rename("exported.pt")


def as_onnx(network, example, **options):
    torch.onnx.export(network, (example,), "model.onnx", dynamo=False, input_names=["x"], **options)
    return "model.onnx"


def scripted(module):
    module.save("model.pt")
    return "model.pt"


PROGRAMS = {
    "scripted": lambda network: scripted(torch.jit.script(network.train())),
    "traced and frozen": lambda network: scripted(torch.jit.freeze(torch.jit.trace(network, PIXELS))),
    "exported for one batch size": exported,
    "exported for any": lambda network: exported(network, dynamic_shapes=({0: torch.export.Dim.AUTO},)),
    "pickled module": lambda network: saved(nn.DataParallel(network.train())),
    "pickled module among others": lambda network: saved({"epoch": 3, "net": network}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_program_runs_only_with_trust(cli, kind):
    network = varied(small())
    file = PROGRAMS[kind](network)
    with pytest.raises(BenchbenchError, match=r"would run its code.*trust=True"):
        load_model(file)
    expected = network.eval()(normalize(PIXELS, MEAN, STD))
    for count in (1, 5):
        torch.testing.assert_close(load_model(file, trust=True)(PIXELS[:count]), expected[:count])
    data = {"imagenet": class_folders("val", [1, 2, 3])}
    rows = [
        evaluate(model, data, trust=True, input_size=64).predictions("imagenet") for model in (file, network)
    ]
    assert rows[0]["loss"].tolist() == pytest.approx(rows[1]["loss"].tolist(), abs=1e-4)
    found = json.loads(cli("inspect", file, "--trust", "--input-size=64", "--json")[1])
    assert found["gmacs"] == pytest.approx((16 * 8 * 3 * 16 * 16 + 32 * 1000) / 1e9)


def test_a_graph_exported_in_training_mode_is_refused():
    with pytest.raises(BenchbenchError, match="exported in training mode"):
        load_model(exported(small()), trust=True)


def test_a_pickled_modules_weights_need_neither_trust_nor_its_class():
    saved(Then(seeded(6), torch.relu), _use_new_zipfile_serialization=False)
    Path("model.pt").write_bytes(
        Path("model.pt").read_bytes().replace(b"tests.support.networks", b"lost_package")
    )
    with pytest.raises(BenchbenchError, match=r"needs its author's code.*lost_package.*arch="):
        load_model("model.pt", trust=True)
    assert torch.equal(
        load_model("model.pt", arch=f"{NETWORKS}:small").network[0].weight, seeded(6)[0].weight
    )


class ChannelsLast(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels):
        return self.network(pixels.permute(0, 3, 1, 2)).softmax(1)


def test_an_onnx_file_gives_its_oblong_grey_input():
    network = nn.Sequential(nn.Conv2d(1, 3, (8, 12)), nn.Flatten()).eval()
    model = load_model(as_onnx(network, torch.rand(1, 1, 8, 12)), mean=0, std=1)
    assert (model.info.input_size, model.info.channels) == ((8, 12), "grey")
    grey = torch.rand(2, 1, 8, 12)
    torch.testing.assert_close(model(grey.expand(-1, 3, -1, -1)), network(grey))


@pytest.mark.parametrize("form", ["any batch", "side file", "channels last, batch 1, softmax"])
def test_onnx(cli, monkeypatch, form):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    network = varied(small())
    if "last" in form:
        as_onnx(ChannelsLast(network).eval(), PIXELS[:1].permute(0, 2, 3, 1))
    else:
        as_onnx(network, PIXELS, dynamic_axes={"x": {0: "batch"}})
    if form == "side file":
        onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights")
    data = {"imagenet": class_folders("val", [1, 2, 3])}
    ours, theirs = evaluate("model.onnx", data), evaluate(network, data, input_size=64)
    losses = [result.predictions("imagenet")["loss"].tolist() for result in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    found = json.loads(cli("inspect", "model.onnx", "--json")[1])
    assert found["gmacs"] == pytest.approx((16 * 8 * 3 * 16 * 16 + 32 * 1000) / 1e9)
    with pytest.raises(BenchbenchError, match="Leave precision= out"):
        evaluate("model.onnx", data, precision="bf16")
    if form == "side file":
        Path("weights").write_bytes(Path("weights").read_bytes()[::-1])
        assert load_model("model.onnx").info.sha256 != ours.model.sha256
        Path("weights").unlink()
        with pytest.raises(BenchbenchError, match="keeps its weights in weights"):
            load_model("model.onnx")


def test_a_missing_extra_is_named(monkeypatch):
    as_onnx(small().eval(), PIXELS)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BenchbenchError, match=r"needs onnxruntime.*\[onnx\] extra"):
        load_model("model.onnx")


def tiny_vit(kind="ViTForImageClassification", **settings):
    config = getattr(transformers, kind).config_class(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=64,
        **settings,
    )
    return varied(getattr(transformers, kind)(config))


SQUARE = {"height": 64, "width": 64}
PROCESSORS = {
    "ViT": {"size": SQUARE},
    "ConvNext": {"size": {"shortest_edge": 64}, "image_mean": MEAN, "image_std": STD},
    "MobileViT": {"size": {"shortest_edge": 80}, "crop_size": SQUARE},
    "DeiT": {"size": SQUARE, "crop_size": SQUARE, "do_rescale": False, "do_normalize": False},
}


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_transformers_folder_is_normalised_as_its_processor_does(processor):
    network = tiny_vit(
        "DeiTForImageClassificationWithTeacher" if processor == "DeiT" else "ViTForImageClassification"
    )
    network.save_pretrained("folder", max_shard_size="20KB")
    processor = getattr(transformers, f"{processor}ImageProcessor")(**PROCESSORS[processor])
    processor.save_pretrained("folder")
    image = Image.new("RGB", (64, 64), (200, 90, 10))
    model = load_model("folder", strict=True)
    expected = network(**processor(image, return_tensors="pt")).logits
    torch.testing.assert_close(model(to_tensor(image)[None]), expected, atol=1e-4, rtol=1e-4)
    assert model.info.input_size == 64


def test_transformers_never_leaves_a_random_head():
    tiny_vit("ViTModel").save_pretrained("backbone")
    with pytest.raises(BenchbenchError, match="backbone without a classifier head"):
        load_model("backbone")
    tiny_vit(num_labels=3).save_pretrained("edited")
    tiny_vit(num_labels=4).config.save_pretrained("edited")
    with pytest.raises(BenchbenchError, match=r"of another shape: classifier\.bias"):
        load_model("edited")


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}},
        {"attn_implementation": "owner/kernel"},
    ],
)
def test_a_config_that_names_code_needs_trust(change):
    tiny_vit().save_pretrained("folder")
    config = Path("folder/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(BenchbenchError, match="trust=True"):
        load_model("folder")


CLIP_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 64, "layers": 1, "width": 64, "patch_size": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
}


def zero_shot_logits(clip, names, pixels):
    head = open_clip.build_zero_shot_classifier(
        clip, open_clip.tokenize, names, open_clip.OPENAI_IMAGENET_TEMPLATES
    )
    return clip.logit_scale.exp() * clip.encode_image(pixels, normalize=True) @ head


@pytest.fixture
def clip():
    torch.manual_seed(0)
    return open_clip.CLIP(**CLIP_CONFIG).eval()


def test_a_clip_folder_is_scored_zero_shot(clip):
    as_safetensors(clip.state_dict(), "clip/open_clip_model.safetensors")
    config = {"model_cfg": CLIP_CONFIG, "preprocess_cfg": {"mean": [0.3] * 3, "std": [0.6] * 3}}
    Path("clip/open_clip_config.json").write_text(json.dumps(config))
    model = load_model("clip", strict=True)
    expected = zero_shot_logits(clip, ["tench", "goldfish"], (PIXELS - 0.3) / 0.6)
    wnids = [val_id(label, 1)[:9] for label in (0, 1)]
    torch.testing.assert_close(with_classes(model, wnids)(PIXELS), expected, atol=1e-4, rtol=0)

    for number, name in enumerate(["hot_dog", "pizza"]):
        save(f"food/{name}/1.png", noise(number).resize((1, 1)).resize((99, 99)))
    rows = evaluate("clip", {"custom": "food"}).predictions("custom")
    pixels = torch.stack([to_tensor(Image.open(f"food/{image}").resize((64, 64))) for image in rows["image"]])
    logits = zero_shot_logits(clip, ["hot dog", "pizza"], (pixels - 0.3) / 0.6)
    assert rows["loss"].tolist() == pytest.approx((-logits.log_softmax(1).diagonal()).tolist(), abs=1e-4)


def test_a_clip_training_checkpoint_is_matched_to_a_config(clip, monkeypatch):
    for name, quick in (("Tiny", False), ("Tiny-quickgelu", True)):
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, name, {**CLIP_CONFIG, "quick_gelu": quick})
    saved({"name": "my-run", "state_dict": prefixed("module.", clip.state_dict())})
    info = load_model("model.pt").info
    assert info.candidates == ["open_clip:Tiny", "open_clip:Tiny-quickgelu"]
    assert info.mean == open_clip.OPENAI_DATASET_MEAN
    assert load_model("model.pt", arch="open_clip:Tiny-quickgelu").info.candidates is None
    with pytest.raises(BenchbenchError, match="image tower without its text tower"):
        load_model(saved({key: value for key, value in clip.state_dict().items() if "visual" in key}))
