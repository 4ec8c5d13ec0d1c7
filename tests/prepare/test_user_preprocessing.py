"""Inputs that are not square or not cropped, and the user's own transform, against a plain loop."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import nn
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from benchbench import BenchbenchError, check, load_result
from tests.support.own_sets import CLASSES, StrongestChannel, own_set, run_own
from tests.support.paths import REPOSITORY
from tests.support.samples import UNNORMALISED, class_folders, corruption_folders, noise, read_colours, save
from tests.support.saved_shapes import saved

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
BICUBIC = v1.InterpolationMode.BICUBIC
UNSTATED = dict.fromkeys(["mean", "std", "input_size", "interpolation", "channels"])


class Fussy(nn.Module):
    """Every pixel has a weight of its own, so half a grey level shows in the loss."""

    def __init__(self, channels=3):
        super().__init__()
        self.channels = channels

    def forward(self, pixels):
        assert pixels.shape[1] == self.channels
        weights = torch.randn(pixels[0].numel(), 3, generator=torch.Generator().manual_seed(0))
        return pixels.flatten(1) @ weights / len(weights) ** 0.5


def photographs(sizes=((90, 60), (61, 83), (70, 70))):
    for number in range(9):
        save(f"own/{CLASSES[number // 3]}/{number}.png", noise(number, sizes[number % len(sizes)]))


def run(model=None, **options):
    return run_own(model=model or Fussy(), **{**UNSTATED, **options})


def assert_as_plain_loop(result, transform, model=None, benchmark="custom"):
    images, labels = next(iter(torch.utils.data.DataLoader(ImageFolder("own", transform), 100)))
    logits, rows = (model or Fussy())(images).detach(), result.predictions(benchmark)
    assert rows["prediction"].tolist() == logits.argmax(1).tolist()
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    np.testing.assert_allclose(rows["loss"], losses, atol=3e-5)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"input_size": (24, 40)}, [v1.Resize((24, 40))]),
        ({"input_size": "40x24", "workers": 1}, [v1.Resize((40, 24))]),
        ({"input_size": 80, "preprocess": "squash"}, [v1.Resize((80, 80))]),
    ],
)
def test_the_whole_image_is_resized_as_torchvision_does(options, steps):
    photographs()
    assert_as_plain_loop(run_own(model=Fussy(), **options), v1.Compose([*steps, v1.ToTensor()]))


def test_the_native_crop_of_an_oblong_model_is_timms():
    photographs()
    model = Fussy()
    model.pretrained_cfg = {"input_size": (3, 24, 40), "crop_pct": 0.9, "crop_mode": "center"}
    result = run_own(
        model=model, input_size=None, preprocess="native", benchmarks="custom,fourier", fourier_grid=2
    )
    assert_as_plain_loop(result, create_transform((3, 24, 40), crop_pct=0.9, **UNNORMALISED))


def test_an_oblong_model_gets_the_centre_of_official_sets():
    data = {"imagenet": class_folders("val", [1]), "imagenet-c": corruption_folders("c", [1], ["fog"])}
    found = read_colours(data, input_size=(56, 112)).benchmarks
    assert found["imagenet"].geometry == ["short side to 128 (bilinear), centre crop 56 x 112"]
    assert found["imagenet-c"].geometry == [
        "as stored at 224 x 224, rescaled to 112 (bilinear), centre crop 56 x 112"
    ]
    assert found["imagenet"].is_non_standard


def test_without_preprocessing_the_images_give_the_size():
    photographs([(50, 30)])
    result = run(preprocess="none", channels="rgb", strict=True, **UNNORMALISED)
    assert load_result("run").model.input_size == (30, 50)
    assert_as_plain_loop(result, v1.ToTensor())
    save("own/c/odd.png", noise(0, (30, 50)))
    with pytest.raises(BenchbenchError, match=r"odd.png: its height and width are 50 x 30.*'squash'"):
        run(preprocess="none", channels="rgb", skip_unreadable=True, **UNNORMALISED)


@pytest.mark.parametrize(
    ("given", "size"), [("32x32", 32), ([32], 32), ("16 X 48", (16, 48)), (np.int64(8), 8)]
)
def test_a_square_size_stays_a_number(given, size):
    own_set()
    assert run_own(input_size=given).model.input_size == size


@pytest.mark.parametrize("given", ["32x", (3, 32, 32), "0x8", 22.5, "5000x8"])
def test_a_bad_size_is_refused(given):
    with pytest.raises(BenchbenchError, match="Bad value for input_size"):
        run_own(input_size=given)


def halved(image, severity):
    return image / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"input_size": (16, 24), "preprocess": "squash"},
        {**UNSTATED, "transform": v1.Compose([v1.ToTensor(), v1.Resize((24, 16), BICUBIC)])},
    ],
)
def test_every_computed_benchmark_runs_on_oblong_input(options):
    own_set(each=1)
    names = "corruptions,fourier,low-pass,pgd,lipschitz,autoattack"
    result = run_own(
        benchmarks=names,
        perturbations={"halved": halved},
        shifts={"other": own_set("other", each=1, first=9)},
        fourier_grid=4,
        pgd_eps=[0.1, 0.3],
        autoattack_eps=0.3,
        autoattack_attacks="square",
        **options,
    )
    found = load_result("run").benchmarks
    assert [item.correct for item in found["pgd"].conditions] == [3, 0]
    assert found["autoattack"].metrics["top1"].value == 0
    assert {found[name].metrics["top1"].value for name in ("fourier", "low-pass", "halved", "other")} == {100}
    assert found["corruptions"].metrics["retention"].value > 80
    assert len({tuple(item.geometry) for item in found.values()}) == 1
    assert check(result, result)


def equalised(image):
    return ImageOps.equalize(image)


TRANSFORMS = {
    "v1": v1.Compose([v1.Resize(40), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "between levels": v1.Compose([v1.ToTensor(), v1.Resize((100, 90), BICUBIC), v1.Normalize(MEAN, STD)]),
    "v2": v2.Compose(
        [
            v2.ToImage(),
            v2.Resize((20, 30)),
            v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]),
            v2.ToPureTensor(),
        ]
    ),
    "timm": create_transform(48, interpolation="bicubic", mean=MEAN, std=STD),
    "preset": ResNet18_Weights.DEFAULT.transforms(),
    "own step": v1.Compose([equalised, v1.Resize((8, 8)), v1.ToTensor(), v1.Normalize(0.5, 0.25)]),
    "not normalised": lambda image: v1.functional.to_tensor(image.resize((9, 7))),
    "never random": v1.Compose([v1.Resize((8, 8)), v1.RandomHorizontalFlip(1), v1.ToTensor()]),
    "normalised in a function": lambda image: TRANSFORMS["v1"](image),
    "0..255": v1.Compose([v1.Resize((8, 8)), v1.ToTensor(), lambda x: x * 255, v1.Normalize(120, 60)]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_the_plain_loops_predictions(name):
    photographs()
    result = run(transform=TRANSFORMS[name], strict=True, workers=2, batch_size=4)
    assert_as_plain_loop(result, TRANSFORMS[name])


@pytest.mark.parametrize("kind", ["ViT", "ConvNext", "MobileViT"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_image_processor_is_a_transform(kind, is_wrapped):
    photographs()
    size = {"height": 24, "width": 40} if kind == "ViT" else {"shortest_edge": 32}
    crop = {"crop_size": 28} if kind == "MobileViT" else {}
    processor = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessor")(size=size, **crop)

    def pixel_values(image):
        return processor(image, return_tensors="pt")["pixel_values"][0]

    result = run(transform=pixel_values if is_wrapped else processor, strict=True)
    assert_as_plain_loop(result, pixel_values)
    assert result.model.std == ((1, 1, 1) if kind == "MobileViT" else (0.5, 0.5, 0.5))


@pytest.mark.parametrize("options", [{"transform": v1.ToTensor()}, {"preprocess": "none"}])
def test_unreadable_files_are_named_where_the_images_give_the_size(options):
    for name in CLASSES:
        save(f"own/{name}/0.tif", noise(0), format="TIFF").write_bytes(b"II*\0" + name.encode() * 40)
    with pytest.raises(BenchbenchError, match=r"0\.tif: it is damaged, or is a TIFF whose bands"):
        run(**options)


def test_a_grey_transform_makes_a_grey_model():
    photographs()
    transform = v1.Compose([v1.Grayscale(), v1.Resize((8, 8)), v1.ToTensor(), v1.Normalize([0.1], [0.3])])
    result = run(Fussy(1), transform=transform)
    assert (result.model.channels, result.model.mean) == ("grey", (0.1, 0.1, 0.1))
    assert_as_plain_loop(result, transform, Fussy(1))


def test_a_transform_that_ends_with_an_image_leaves_the_normalisation_to_the_model():
    photographs()
    result = run(transform=v1.Resize((8, 8)), mean=MEAN, std=STD)
    assert_as_plain_loop(result, v1.Compose([v1.Resize((8, 8)), v1.ToTensor(), v1.Normalize(MEAN, STD)]))


def test_a_perturbation_acts_before_the_final_normalize():
    photographs()
    *steps, normalize = TRANSFORMS["v1"].transforms
    result = run(transform=TRANSFORMS["v1"], perturbations={"halved": halved}, severities=1)
    assert (result.model.mean, result.model.std) == (MEAN, STD)
    assert_as_plain_loop(result, v1.Compose([*steps, lambda x: x / 2, normalize]), benchmark="halved")


def test_a_transform_that_draws_numbers_runs_in_the_thread_that_seeds_perturbations():
    def noted(image):
        local.add(threading.current_thread())
        return image

    own_set()
    local = set()
    transform = v1.Compose([noted, *TRANSFORMS["never random"].transforms])
    run(transform=transform, perturbations={"halved": halved}, severities=1, workers=2)
    assert local == {threading.main_thread()}


SOURCE = """
from torchvision import transforms as T
LIMIT = {}
composed = T.Compose([T.Resize((8, 12)), T.ToTensor(), T.Normalize(0.5, 0.5)])
def build(train=False):
    return composed
def direct(image):
    return T.functional.to_tensor((image.rotate(90) if image.width > LIMIT else image).resize((12, 8)))
"""


@pytest.mark.parametrize("name", ["composed", "build", "direct"])
def test_the_command_takes_a_transform_or_its_builder_and_states_the_geometry(cli, name):
    own_set()
    Path("val.py").write_text(SOURCE.format(500))
    Path("net.py").write_text("from tests.support.own_sets import StrongestChannel as build")
    code, out, error = cli("eval", "net.py:build", "--data", "custom=own", "--transform", f"val.py:{name}")
    assert code == 0, error
    assert all(text in out for text in ("8 x 12 px", "Geometry: own transform", "100.00"))
    assert "non-standard" not in out
    out = cli("inspect", "net.py:build", "--data", "custom=own", "--transform", f"val.py:{name}", "--json")[1]
    assert json.loads(out)["input_size"] == [8, 12]


@pytest.mark.slow
def test_several_processes_load_the_transform_from_its_file():
    photographs()
    Path("val.py").write_text(SOURCE.format(500))
    Path("net.py").write_text(
        f"import sys\nsys.path.append({str(REPOSITORY)!r})\nfrom {__name__} import Fussy as build"
    )
    result = run("net.py:build", transform="val.py:composed", devices=2, device="cpu", batch_size=2)
    assert_as_plain_loop(result, v1.Compose([v1.Resize((8, 12)), v1.ToTensor(), v1.Normalize(0.5, 0.5)]))
    with pytest.raises(BenchbenchError, match="Give it as file"):
        run("net.py:build", transform=sized(), devices=2, device="cpu")


@pytest.mark.usefixtures("without_recheck")
def test_rows_are_reused_only_for_the_same_transform():
    def passes(limit):
        Path("val.py").write_text(SOURCE.format(limit))
        model = StrongestChannel()
        run(model, transform="val.py:direct")
        return model.images

    own_set()
    assert passes(500) - passes(500) == 12
    # No test image is that wide, so only the value of the global shows this change.
    with pytest.raises(BenchbenchError, match="transform"):
        passes(600)


def test_a_change_that_only_the_output_shows_is_another_model():
    def transform(image):
        return image.resize((8, 8), int(Path("filter.txt").read_text()))

    own_set()
    identities = set()
    for resampling in (Image.BILINEAR, Image.BICUBIC, Image.BILINEAR):
        Path("filter.txt").write_text(str(int(resampling)))
        identities.add(run(transform=transform, out=None, channels="rgb", **UNNORMALISED).identity)
    assert len(identities) == 2


def sized(*steps):
    return v1.Compose([v1.Resize((16, 16)), v1.ToTensor(), *steps])


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (sized(v1.RandomHorizontalFlip()), {}, "is random"),
        (sized(v1.RandomErasing(0.1)), {}, "is random"),
        (sized(lambda x: x * np.random.default_rng().random()), {}, "is random"),
        (lambda image: image.rotate(random.choice([0, 180])), {}, "is random"),
        (lambda image: 1 / 0, {}, r"0.png: the transform failed \(ZeroDivisionError"),
        (sized(lambda x: (x - x.mean()) / (x.std() + 1e-6)), {}, "no fixed mean and std"),
        (sized(lambda x: {"image": x}), {}, "returned a dict"),
        (sized(lambda x: torch.stack([x, x])), {}, r"shape \[2, 3, 16, 16\]"),
        (v1.Compose([v1.Resize(16), v1.ToTensor()]), {}, "1.png: the transform makes it 21 x 16"),
        (sized(), {"input_size": 32}, "returns 16 px"),
        (sized(v1.Normalize(MEAN, STD)), {"mean": 0.5}, "another mean"),
        (sized(), {"preprocess": "squash"}, "Keep one"),
        (sized().transforms, {}, "such as a Compose"),
        ("absent.py:val", {}, "absent.py does not exist"),
    ],
)
def test_a_faulty_transform_is_explained(transform, options, message):
    photographs()
    with pytest.raises(BenchbenchError, match=message):
        run(transform=transform, skip_unreadable=True, **options)


def test_overruling_what_the_checkpoint_records_is_an_assumption():
    own_set()
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    model = saved({"state_dict": state, "arch": "test_resnet", "img_size": 64, "mean": MEAN, "std": STD})
    assumption = run(model, transform=sized()).model.assumptions[0]
    assert "records 64 px input and mean 0.5,0.4,0.3 and std" in assumption
    assert not run(model, transform=sized(), input_size=16, out="stated", **UNNORMALISED).model.assumptions


@pytest.mark.parametrize("crops", [False, True])
def test_cropping_a_cropped_set_again_is_pointed_out(caplog, crops):
    data = {"imagenet-c": corruption_folders("c", [1], ["fog"])}
    transform = v1.Compose([*[v1.Resize(256), v1.CenterCrop(200)] * crops, v1.ToTensor()])
    assert read_colours(data, transform=transform).benchmarks["imagenet-c"].is_non_standard
    assert ("already resized and cropped" in caplog.text) == crops
