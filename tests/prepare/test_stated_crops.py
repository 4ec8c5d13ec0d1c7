"""With no option, an own set is resized and cropped as the model's own loop would do it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch.utils.data import TensorDataset
from torchvision import transforms as v1

import benchbench
from benchbench import BenchbenchError, check, evaluate
from benchbench._benchmarks.source import photograph_geometry
from benchbench._data.decode.pixels import framed
from benchbench._models.sources.transformers import _preprocessing
from benchbench._options import ModelOptions
from benchbench._perturb.corruptions import corrupt
from benchbench._perturb.seeds import seed_for
from benchbench._results.schema import ModelInfo
from tests.prepare.test_user_preprocessing import Fussy, assert_as_plain_loop, photographs
from tests.support.galleries import Recorder
from tests.support.own_sets import STATED, run_own
from tests.support.samples import UNNORMALISED, noise, save
from tests.support.saved_shapes import saved

WHOLE = v1.Compose([v1.Resize((96, 96)), v1.ToTensor()])
STANDARD = v1.Compose([v1.Resize(110), v1.CenterCrop(96), v1.ToTensor()])


def run(model=None, data="own", **options):
    return run_own(data, model or Fussy(), **{"input_size": 96, "strict": True, **options})


def configured(**config):
    model = Fussy()
    model.pretrained_cfg = config
    return model


def test_images_of_the_models_size_are_left_alone_and_a_stray_is_resized():
    photographs([(96, 96)] * 8 + [(120, 70)])
    for model in (Fussy(), configured(crop_pct=0.9)):
        result = run(model, shifts={"again": "own"}, accept="copies")
        for name in ("custom", "again"):
            assert_as_plain_loop(result, WHOLE, benchmark=name)
            assert result.benchmarks[name].preprocess == "squash"
    assert_as_plain_loop(run(preprocess="standard"), STANDARD)


@pytest.mark.parametrize(
    ("config", "recorded"),
    [
        ({"crop_pct": 0.95}, "crop:0.95"),
        ({"crop_pct": 1.0}, "crop:1"),
        ({"crop_pct": 0.9, "crop_mode": "squash"}, "squash:0.9"),
        ({"crop_pct": 1.0, "crop_mode": "squash"}, "squash"),
        ({"crop_pct": 0.872}, "standard"),
    ],
)
def test_a_timm_config_is_followed_and_can_be_given_to_another_model(config, recorded):
    photographs()
    expected = create_transform(96, **config, **UNNORMALISED)
    result = run(configured(**config), benchmarks="custom,corruptions", corruptions="fog", severities=1)
    assert_as_plain_loop(result, expected)
    assert {item.preprocess for item in result.benchmarks.values()} == {recorded}
    assert "retention" in result.benchmarks["corruptions"].metrics
    again = run(
        preprocess=recorded, out="again", benchmarks="custom,corruptions", corruptions="fog", severities=1
    )
    assert_as_plain_loop(again, expected)
    assert check(again, result, accept="chance")


@pytest.mark.parametrize("given", ["crop", "crop:0", "crop:1.5", "squash:0.01", "Standard"])
def test_a_bad_preprocess_is_refused(given):
    with pytest.raises(BenchbenchError, match=r"as in crop:0\.95"):
        run(preprocess=given)


def stating(**settings):
    state = benchbench.create_model("test_resnet", num_classes=3).state_dict()
    return saved({"state_dict": state, "arch": "test_resnet", **settings})


def test_a_stated_crop_applies_to_files_of_the_models_size_but_not_to_tensors():
    photographs([(96, 96)])
    model = stating(crop_pct=0.8)
    assert run(model, strict=False).benchmarks["custom"].geometry == [
        "short side to 120 (bilinear), centre crop 96"
    ]
    images = torch.stack([WHOLE(noise(seed, (96, 96))) for seed in range(3)])
    result = run(model, TensorDataset(images, torch.arange(3)), strict=False)
    assert result.benchmarks["custom"].preprocess == "squash"


@pytest.mark.parametrize(
    ("steps", "geometry"),
    [
        ("dict(type='ResizeEdge', scale=100), dict(type='CenterCrop', crop_size=96)", "short side to 100"),
        ("dict(type='Resize', size=(100, -1)), dict(type='CenterCrop', crop_size=96)", "short side to 100"),
        ("dict(type='Resize', scale=(96, 96))", "squash to 96 x 96"),
    ],
)
def test_an_mmpretrain_pipeline_is_followed(steps, geometry):
    photographs()
    result = run(stating(meta={"cfg": f"test_pipeline = [{steps}]"}), strict=False, input_size=None)
    assert result.model.input_size == 96
    assert result.benchmarks["custom"].geometry[0].startswith(geometry)


def test_a_stated_crop_that_pads_stops_the_run():
    photographs()
    with pytest.raises(BenchbenchError, match=r"pads the image.*transform="):
        run(stating(crop_pct=1.15), strict=False)


def test_models_of_one_command_each_get_their_own_crop_and_still_compare(cli):
    photographs()
    Path("nets.py").write_text(
        "from tests.prepare.test_stated_crops import Fussy, configured\n"
        "def plain(): return Fussy()\n"
        "def whole(): return configured(crop_pct=1.0, crop_mode='squash')\n"
    )
    flags = ["--input-size=96", "--mean=0", "--std=1", "--channels=rgb", "--interpolation=bilinear"]
    code, _, errors = cli("eval", "nets.py:plain", "nets.py:whole", "--data=custom=own", "--out=runs", *flags)
    assert (code, "differ in" in errors) == (0, False)
    first, second = map(benchbench.load_result, sorted(Path("runs").glob("*/")))
    assert_as_plain_loop(first, STANDARD)
    assert_as_plain_loop(second, WHOLE)
    assert check(second, first, tolerance=100, accept="chance")
    assert "differ in" not in "".join(cli("compare", "runs")[1:])


def test_a_run_with_stated_preprocessing_pairs_only_with_the_same_pixels():
    photographs([(96, 96)])
    default = run()
    assert check(default, run(preprocess="none", out="none"), accept="chance")
    with pytest.raises(BenchbenchError, match=r"preprocessing \(standard against squash\)"):
        check(default, run(preprocess="standard", out="standard"), accept="chance")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 32}}),
        ("DeiT", {}),
        ("CLIP", {}),
        ("Levit", {}),
        ("MobileNetV2", {}),
        ("PoolFormer", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_a_processors_resize_and_crop_are_followed(kind, settings):
    transformers = pytest.importorskip("transformers")
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained("model")
    stated, _ = _preprocessing(transformers, Path("model"), ModelOptions())
    model = ModelInfo(arch=kind, sha256="", parameters=0, **stated)
    image = noise(0, (20, 12)).resize((500, 300), Image.Resampling.BICUBIC)
    expected = processor(image, do_normalize=False, return_tensors="pt")["pixel_values"][0] * 255
    found = framed(image, photograph_geometry(model, "native"))
    # The two libraries may round a crop's offset differently.
    assert np.abs(found - expected.permute(1, 2, 0).numpy()).mean() < 3


@pytest.mark.parametrize(("name", "side"), [("cifar10", 32), ("custom", 32), ("custom", 64)])
@pytest.mark.parametrize("has_transform", [False, True])
def test_small_images_are_corrupted_at_their_own_size_and_enlarged_afterwards(name, side, has_transform):
    image = noise(0, (side, side))
    for label in ("cat", "dog"):
        save(f"set/{label}/0.png", image if label == "cat" else noise(1, (side, side)))
    model = Recorder(10 if name == "cifar10" else 2)
    options = {"transform": WHOLE} if has_transform else {**STATED, "input_size": 96}
    chosen = {"benchmarks": "corruptions", "corruptions": "gaussian_noise", "severities": 5}
    result = evaluate(model, {name: "set"}, out=False, workers=0, **chosen, **options)
    seed = seed_for(0, "cat/0.png", "gaussian_noise/5")
    small = corrupt(torch.from_numpy(np.array(image))[None], "gaussian_noise", 5, [seed])[0]
    enlarged = Image.fromarray(small.numpy()).resize((96, 96), Image.Resampling.BILINEAR)
    assert enlarged.tobytes() in model.answers
    found = result.benchmarks["corruptions"]
    assert (found.protocol, found.perturbation.size) == (2, side)


def test_frequencies_are_those_of_the_small_image_unless_the_standard_crop_is_asked_for():
    photographs([(32, 32)])
    options = {"benchmarks": "fourier,low-pass", "fourier_grid": 2}
    for preprocess, protocol, eps, radius in ((None, 2, 4.0, 2.86), ("standard", 1, 6.7286, 8.57)):
        found = run(preprocess=preprocess, **options).benchmarks
        assert {item.protocol for item in found.values()} == {protocol}
        assert (found["fourier"].perturbation.eps, found["low-pass"].perturbation.radii[0]) == (eps, radius)
        shutil.rmtree("run")
