import gc
import weakref

import pytest
import torch
from torch import nn

from benchbench import evaluate
from benchbench._report import plots as figures
from tests.support.own_sets import STATED, tinted

ITEMS = [(tinted(number % 3, number), number % 3) for number in range(24)]


class Counted(nn.Module):
    """It names the strongest channel, and counts the images that it sees."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))
        self.layers[0].weight.data = 5 * torch.eye(3)[..., None, None]
        self.images = 0

    def forward(self, pixels):
        self.images += len(pixels)
        return self.layers(pixels).mean((2, 3))


def run(model, items=ITEMS, **options):
    model.images = 0
    return evaluate(model, items, **{"out": False, "quiet": True, "input_size": 32, **options})


def test_a_second_call_runs_only_the_probe_the_images_and_the_audit():
    model = Counted()
    first, passes = run(model), model.images
    assert run(model).to_json() == first.to_json()
    # The probe takes three passes, and finding the BatchNorm layers to fold takes two.
    assert model.images == len(ITEMS) + first.benchmarks["custom"].audit.audited + 5 < passes


def test_new_weights_or_labels_are_tested_again():
    model = Counted()
    assert run(model).model.channels != "bgr"
    assert run(model, [(image, 2 - label) for image, label in ITEMS]).model.channels == "bgr"
    assert run(model).model.channels != "bgr"
    model.layers[0].weight.data = model.layers[0].weight.data.flip(1)
    assert run(model).model.channels == "bgr"


def test_a_model_is_not_kept_alive():
    model = Counted()
    result, reference = run(model), weakref.ref(model)
    del model
    gc.collect()
    assert (reference(), len(result.predictions("custom"))) == (None, 24)


@pytest.mark.draws
def test_a_plot_is_drawn_only_for_a_folder_and_only_when_it_has_changed(monkeypatch):
    drawn = []
    monkeypatch.setattr(figures, "render", lambda _, titles: drawn.append(titles) or {})
    options = {"perturbations": {"dim": lambda image, severity: image / severity}, **STATED}
    for out, seed, expected in ((False, 0, 0), ("run", 0, 1), ("run", 0, 1), ("run", 1, 2)):
        run(Counted(), out=out, seed=seed, **options)
        assert len(drawn) == expected
