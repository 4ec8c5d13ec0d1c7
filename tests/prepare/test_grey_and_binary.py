"""Models that take one channel, and models that give one output."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchbench import BenchbenchError, load_model
from tests.support.own_sets import own_set, run_own, tinted
from tests.support.samples import save, values


def plain_loop(model, *steps):
    images = ImageFolder("own", transforms.Compose(steps))
    with torch.no_grad():
        return model.eval()(torch.stack([image for image, _ in images]))


def confidences(result):
    return result.predictions("custom")["confidence"].to_numpy()


def grey_network(*first):
    torch.manual_seed(0)
    return nn.Sequential(*first, nn.Conv2d(1, 3, 32), nn.Flatten())


@pytest.mark.parametrize(
    "build",
    [
        grey_network,
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 3)),
        lambda: timm.create_model("test_resnet", in_chans=1, num_classes=3),
    ],
)
def test_a_grey_model_is_found_out_and_sees_what_torchvision_shows_it(build):
    for file in own_set().rglob("*.png"):
        Image.open(file).convert("L").save(file)
    model = build()
    result = run_own(model=model, channels=None, mean=0.4, std="0.2")
    logits = plain_loop(model, transforms.Grayscale(), transforms.ToTensor(), transforms.Normalize(0.4, 0.2))
    assert result.model.channels == "grey"
    np.testing.assert_allclose(confidences(result), logits.softmax(1).amax(1), atol=1e-5)


def test_colour_becomes_pillows_luminance():
    image = tinted(0, 0)
    model = load_model(nn.Identity(), channels="grey", mean=0, std=1, input_size=32)
    seen = model(transforms.ToTensor()(image)[None])
    np.testing.assert_allclose(255 * seen[0, 0], np.asarray(image.convert("L")), atol=0.51)


def test_a_model_that_makes_its_own_grey_still_gets_rgb():
    class RedOnly(nn.Module):
        def forward(self, pixels):
            return pixels[:, :1]

    own_set()
    model = grey_network(RedOnly())
    expected = plain_loop(model, transforms.ToTensor()).softmax(1).amax(1)
    np.testing.assert_allclose(confidences(run_own(model=model, channels=None)), expected, atol=1e-5)


def test_a_loaded_grey_model_takes_rgb_and_averages_three_means():
    model = load_model(timm.create_model("resnet10t", in_chans=1, num_classes=3).eval(), mean=(0.1, 0.2, 0.6))
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 3)
    assert model.info.mean == (0.3, 0.3, 0.3)
    assert "average" in model.info.assumptions[0]


def test_rgb_stated_for_a_grey_model_names_the_way_out():
    own_set()
    with pytest.raises(BenchbenchError, match="try channels='grey'"):
        run_own(model=grey_network())


class Greenness(nn.Module):
    """Its one logit is high for class b."""

    def __init__(self, ending=lambda logit: logit[:, None]):
        super().__init__()
        self.ending = ending

    def forward(self, pixels):
        return self.ending((pixels[:, 1] - pixels[:, 0]).mean((1, 2)) + 0.05)


def run_binary(model, classes="a\nb", **options):
    for label, name in enumerate("ab"):
        for number in range(4):
            save(f"own/{name}/{number}.png", tinted((label + (number == 0)) % 2, 10 * label + number))
    Path("two.txt").write_text(classes)
    return run_own(model=model, classes="two.txt", **options)


@pytest.mark.parametrize(
    ("ending", "is_probability"),
    [(lambda z: z[:, None], False), (torch.squeeze, False), (torch.sigmoid, True)],
)
def test_one_output_is_the_second_class_against_the_first(ending, is_probability):
    result = run_binary(Greenness(ending), batch_size=7)
    chance = plain_loop(Greenness(torch.sigmoid), transforms.ToTensor())
    assert values(result, "custom")["top1"] == 75
    assert result.predictions("custom")["prediction"].tolist() == (chance > 0.5).long().tolist()
    np.testing.assert_allclose(confidences(result), torch.maximum(chance, 1 - chance), atol=1e-6)
    assert any("probability" in text for text in result.model.assumptions) == is_probability
    assert "A high value means b, and a low one a." in result.model.notes[-1]


@pytest.mark.parametrize(("names", "top1"), [("a\nb", 75), ("b\na", 25)])
def test_head_classes_name_the_positive_class_last(names, top1):
    Path("head.txt").write_text(names)
    result = run_binary(Greenness(), head_classes="head.txt")
    assert values(result, "custom")["top1"] == top1
    assert f"A high value means {names[-1]}," in result.model.notes[-1]


@pytest.mark.parametrize(("change", "is_warned"), [(1e-5, False), (1e-2, True)])
def test_rounding_in_one_output_is_not_taken_for_a_dependence_on_the_batch(change, is_warned):
    result = run_binary(Greenness(lambda logit: logit + change * len(logit)), accept="batch-dependent")
    assert bool(result.model.warnings) == is_warned


def test_a_binary_model_can_be_attacked():
    # Green less red is about 0.39, and each step of eps takes twice that off it.
    result = run_binary(Greenness(), benchmarks="pgd", pgd_eps=[0.1, 0.3])
    assert [item.correct for item in result.benchmarks["pgd"].conditions] == [6, 0]


def test_one_output_needs_exactly_two_classes():
    own_set()
    with pytest.raises(BenchbenchError, match="tells two classes apart, and custom has 3"):
        run_own(model=Greenness())
