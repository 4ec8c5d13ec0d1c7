"""Assumptions are tried on labelled images, and given up only for what is clearly better."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, evaluate, load_model
from benchbench._eval.prepare.trials import TRIAL_SIZES, TrialOutcome, compare_logits
from tests.support.networks import ColourReader, Then, small
from tests.support.samples import NETWORKS, class_folders, corruption_folders, save, showing, values
from tests.support.saved_shapes import MEAN, STD

# ImageNet-A has all of these.
LABELS = [6, 11, 13, 15, 17] * 4
NORMALISATIONS = {"ImageNet's": (MEAN, STD), "halves": ((0.5,) * 3,) * 2, "none": ((0,) * 3, (1,) * 3)}
NORMALISATIONS["0..255"] = ((0,) * 3, (1 / 255,) * 3)


class Expecting(nn.Module):
    """Reads colours rightly only under one normalisation."""

    def __init__(self, mean, std):
        super().__init__()
        self.reader, self.undo = ColourReader(), torch.tensor([mean, std]).view(2, 3, 1, 1)

    def forward(self, pixels):
        return self.reader(pixels * self.undo[1] + self.undo[0])


@pytest.fixture
def data():
    return {"imagenet": class_folders("val", LABELS)}


@pytest.mark.parametrize("name", NORMALISATIONS)
def test_the_normalisation_that_a_model_needs_is_found_and_recorded(data, name, caplog):
    result = evaluate(Expecting(*NORMALISATIONS[name]), data)
    assert (result.model.mean, result.model.std) == NORMALISATIONS[name]
    assert values(result, "imagenet")["top1"] == 100
    chosen = [text for text in result.model.assumptions if text.startswith("Chose mean")]
    assert len(chosen) == (name != "ImageNet's")
    assert all("top-1 100% against 0%" in text and text in caplog.text for text in chosen)


def test_what_the_user_states_is_not_tried(data):
    model = Expecting(*NORMALISATIONS["halves"])
    assert evaluate(model, data, mean=MEAN, std=STD, channels="rgb").model.mean == MEAN
    assert model.reader.images_seen == len(LABELS)
    assert evaluate(load_model(model), data).model.mean == MEAN


def test_strict_refuses_instead(data):
    model = Expecting(*NORMALISATIONS["halves"])
    with pytest.raises(BenchbenchError, match=r"strict=True.*Assumed mean"):
        evaluate(model, data, strict=True)
    assert model.reader.images_seen == 0


def test_strict_also_refuses_what_was_assumed_about_the_data():
    for label, name in enumerate(["ant", "bee"]):
        save(f"own/{name}/1.png", showing(label))
    stated = {"mean": MEAN, "std": STD, "input_size": 224, "interpolation": "bicubic", "strict": True}
    with pytest.raises(BenchbenchError, match=r"strict=True.*order ant, bee"):
        evaluate(small(classes=2), {"custom": "own"}, **stated)


def test_a_cifar_model_that_was_trained_on_enlarged_images_gets_them():
    for number in range(20):
        save(f"cifar10/{number % 10}/{number}.png", showing(number % 10, (32, 32)))
    reader = ColourReader()
    model = Then(nn.Identity(), lambda pixels: reader(pixels * (pixels.shape[-1] == 224))[:, :10])
    result = evaluate(model, {"cifar10": "cifar10"}, mean=(0, 0, 0), std=(1, 1, 1))
    assert (result.model.input_size, values(result, "cifar10")["top1"]) == (224, 100)


def test_a_size_at_which_the_model_gives_other_outputs_is_no_alternative():
    for number in range(10):
        save(f"cifar10/{number}/1.png", showing(number, (32, 32)))
    for ending in (nn.Flatten(), nn.Identity()):
        assert (
            evaluate(nn.Sequential(nn.Conv2d(3, 10, 32, 32), ending), {"cifar10": "cifar10"}).model.input_size
            == 32
        )


def test_untrained_weights_keep_the_usual_choice(data):
    assert evaluate(small(), data).model.mean == MEAN


@pytest.mark.parametrize(
    ("name", "corruption", "is_tried"),
    [("imagenet-a", None, False), ("imagenet-c", "contrast", False), ("imagenet-c", "pixelate", True)],
)
def test_images_that_would_mislead_are_not_used(name, corruption, is_tried):
    folder = corruption_folders("set", LABELS, [corruption]) if corruption else class_folders("set", LABELS)
    network = Expecting(*NORMALISATIONS["halves"])
    if not is_tried:
        with pytest.raises(BenchbenchError, match=r"far better with mean 0\.5.*top-1 100% against.*mean="):
            evaluate(network, {name: folder})
    model = evaluate(network, {name: folder}, accept="preprocessing").model
    assert model.mean == ((0.5,) * 3 if is_tried else MEAN)
    assert is_tried or "Too few clean labelled images" in model.notes[-1]


def test_inspect_tries_them_when_given_data(cli, data):
    found = json.loads(
        cli("inspect", f"{NETWORKS}:reader", "--data", f"imagenet={data['imagenet']}", "--json")[1]
    )
    assert (found["mean"], found["std"]) == ([0, 0, 0], [1, 1, 1])


def final_verdict(rival, leader, labels):
    verdicts = (compare_logits(rival[:count], leader[:count], labels[:count]) for count in TRIAL_SIZES)
    return next((verdict for verdict in verdicts if verdict != TrialOutcome.OPEN), TrialOutcome.OPEN)


@pytest.mark.parametrize(("edge", "fewest", "most"), [(0, 0, 4), (-0.2, 0, 0), (0.6, 95, 100)])
def test_how_often_a_rival_wins(edge, fewest, most):
    """An equal one has at most 0.5% at each of five looks."""
    random, wins = np.random.default_rng(0), 0
    for _ in range(100):
        labels = torch.tensor(random.integers(10, size=TRIAL_SIZES[-1]))
        shared, ours, theirs = torch.tensor(random.normal(size=(3, TRIAL_SIZES[-1], 10)))
        truth = nn.functional.one_hot(labels, 10)
        rival, leader = shared + ours / 2 + (2 + edge) * truth, shared + theirs / 2 + 2 * truth
        wins += final_verdict(rival, leader, labels) == TrialOutcome.BETTER
    assert fewest <= wins <= most


def test_bolder_logits_are_no_better():
    labels = torch.arange(256) % 10
    logits = torch.randn(256, 10, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(10)[labels]
    assert final_verdict(logits * 3 + 1, logits, labels) == TrialOutcome.WORSE
