"""An order of classes that a module states is followed. One that nothing states is tried, or in doubt."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from benchbench import BenchbenchError, evaluate
from tests.support.own_sets import STATED
from tests.support.samples import save, values

GRADES = [f"grade{number}" for number in range(1, 12)]
MIXED = ["ant", "Bee", "cat", "Dog"]


class Levels(nn.Module):
    """Output k is highest for a grey level of 20 (k + 1). It takes pixels that `std` has divided."""

    def __init__(self, classes, std=1.0):
        super().__init__()
        self.levels, self.std = 20 * torch.arange(1, classes + 1), std

    def forward(self, pixels):
        return -(255 * pixels.mean((1, 2, 3))[:, None] * self.std - self.levels).abs()


def graded(order, folder="own", each=4):
    for place, name in enumerate(order):
        for number in range(each):
            noise = np.random.default_rng([place, number, *folder.encode()]).integers(-5, 6, (32, 32, 3))
            save(f"{folder}/{name}/{number}.png", Image.fromarray((20 * (place + 1) + noise).astype("uint8")))
    return folder


def scored(model, order, **options):
    return evaluate(model, {"custom": graded(order)}, **{"out": False, "workers": 0, **STATED, **options})


ORDER = ["bee", "ant", "cat"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("config", SimpleNamespace(id2label=dict(enumerate(ORDER)), label2id={"LABEL_0": 0})),
        ("class_to_idx", {"ant": 1, "bee": 0, "cat": 2}),
        ("classes", tuple(ORDER)),
        ("class_names", np.array(ORDER)),
        ("pretrained_cfg", {"label_names": ORDER}),
        ("hparams", {"classes": ORDER}),
    ],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_live_modules_own_order_is_followed(name, value, is_wrapped):
    setattr(model := Levels(3), name, value)
    assert values(scored(nn.Sequential(model) if is_wrapped else model, ORDER), "custom")["top1"] == 100


def test_placeholders_are_no_names_and_two_orders_are_refused():
    model = Levels(3)
    model.config = SimpleNamespace(id2label={index: f"LABEL_{index}" for index in range(3)})
    assert scored(model, sorted(ORDER)).model.classes_sha256 is None
    model.classes, model.config.id2label = ORDER, dict(enumerate(sorted(ORDER)))
    with pytest.raises(BenchbenchError, match="different orders"):
        scored(model, ORDER)


@pytest.mark.parametrize("order", [GRADES, sorted(GRADES), MIXED, sorted(MIXED)])
def test_a_trial_settles_an_order_that_nothing_states(order):
    result = scored(Levels(len(order)), order, shifts={"other": graded(order, "other")})
    assert [values(result, name)["top1"] for name in ("custom", "other")] == [100, 100]
    assert any(f"class order {', '.join(order[:3])}" in text for text in result.model.assumptions)


def test_the_order_and_the_normalisation_are_found_together():
    result = scored(Levels(11, std=1 / 255), GRADES, mean=None, std=None)
    assert (values(result, "custom")["top1"], result.model.std) == (100, (1 / 255,) * 3)


@pytest.mark.parametrize("order", [GRADES[::-1], [*GRADES[:5], *GRADES[:4:-1]]])
def test_an_order_that_no_trial_shows_is_in_doubt(order):
    with pytest.raises(BenchbenchError, match=r"grade1, grade10.*grade1, grade2.*classes=.*class-order"):
        scored(Levels(11), order)
    assert values(scored(Levels(11), order, classes=order), "custom")["top1"] == 100
    assert scored(Levels(11), order, accept="class-order").model.warnings
