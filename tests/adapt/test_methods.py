"""Each method against a plain loop, written from the papers' descriptions."""

import copy
import io
import math
from collections import OrderedDict

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn
from torch.distributions import Categorical
from torchvision.models import VisionTransformer

from benchbench import evaluate
from benchbench._eval.adapt.methods import entropy, learning_parameters
from benchbench._eval.adapt.settings import published
from tests.support.adapting import SETTINGS, batches, files, network, run, stream
from tests.support.containers import as_folder
from tests.support.own_sets import CLASSES
from tests.support.samples import save

LIMIT = 0.4 * math.log(3)


def adaptable(model=None):
    model = (model or network()).eval().requires_grad_(False)
    model[1].train().requires_grad_(True)
    return model, list(model[1].parameters())


def norm(inputs):
    return list(map(adaptable()[0], inputs))


def tent(inputs, model=None):
    (model, weights), outputs = adaptable(model), []
    adam = torch.optim.Adam(weights, 0.001)
    for x in inputs:
        outputs.append(model(x))
        adam.zero_grad()
        Categorical(logits=outputs[-1]).entropy().mean().backward()
        adam.step()
    return outputs


def eata(inputs, clean=(), weight=1):
    (model, weights), outputs, usual = adaptable(), [], None
    start, fisher = [item.detach().clone() for item in weights], [0, 0]
    for x in clean:
        found = torch.autograd.grad(nn.functional.cross_entropy(model(x), model(x).argmax(1)), weights)
        fisher = [total + item**2 / len(clean) for total, item in zip(fisher, found, strict=True)]
    adam = torch.optim.Adam(weights, 0.001)
    for x in inputs:
        outputs.append(model(x))
        answers = [Categorical(logits=row) for row in outputs[-1]]
        kept = [item for item in answers if item.entropy() < LIMIT]
        if usual is not None:
            kept = [item for item in kept if item.probs @ usual / item.probs.norm() / usual.norm() < 0.722]
        if kept:
            mean = sum(item.probs.detach() for item in kept) / len(kept)
            usual = mean if usual is None else 0.9 * usual + 0.1 * mean
            loss = sum(item.entropy() * math.exp(LIMIT - item.entropy().item()) for item in kept) / len(kept)
            for importance, now, then in zip(fisher, weights, start, strict=True):
                loss += weight * (importance * (now - then) ** 2).sum()
            adam.zero_grad()
            loss.backward()
            adam.step()
    return outputs


def sar(inputs, model=None, restart_below=0.2):
    (model, weights), outputs, usual = adaptable(model), [], None
    start, speeds = copy.deepcopy(model[1].state_dict()), [0, 0]
    for x in inputs:
        outputs.append(model(x))
        first = Categorical(logits=outputs[-1]).entropy()
        slopes = torch.autograd.grad(first[first < LIMIT].mean(), weights)
        moved, length = copy.deepcopy(model), torch.cat(slopes).norm() + 1e-12
        for weight, slope in zip(moved[1].parameters(), slopes, strict=True):
            weight.data += 0.05 * slope / length
        second = Categorical(logits=moved(x)).entropy()
        loss = second[(first < LIMIT) & (second < LIMIT)].mean()
        slopes = torch.autograd.grad(loss, list(moved[1].parameters()))
        speeds = [0.9 * speed + slope for speed, slope in zip(speeds, slopes, strict=True)]
        for weight, speed in zip(weights, speeds, strict=True):
            weight.data -= 0.00025 * 8 / 32 * speed
        if not loss.isnan():
            usual = loss.item() if usual is None else 0.9 * usual + 0.1 * loss.item()
        if usual is not None and usual < restart_below:
            model[1].load_state_dict(start)
    return outputs


def distance(result, outputs, ids, name="custom"):
    """Return the largest difference between a run's losses and those of these logits."""
    labels = torch.tensor([CLASSES.index(image[0]) for image in ids])
    expected = nn.functional.cross_entropy(torch.cat(outputs).detach(), labels, reduction="none")
    return np.abs(
        result.predictions(name).set_index("image")["loss"][ids].to_numpy() - expected.numpy()
    ).max()


IDS = stream(each=70)
INPUTS = batches(IDS, 8, each=70)


def long_run(method, **options):
    return run(method, {"custom": as_folder("long", files(70))}, **options)


@pytest.mark.parametrize(
    ("method", "loop", "other"),
    [
        ("norm", norm, tent),
        ("tent", tent, norm),
        ("eata", lambda inputs: eata(inputs, batches(IDS, 64, each=70)), tent),
        ("sar", sar, norm),
    ],
)
def test_a_method_gives_the_losses_of_its_plain_loop(method, loop, other):
    result = long_run(method)
    assert distance(result, loop(INPUTS), IDS) < 2e-6 < distance(result, other(INPUTS), IDS)


def test_eatas_fisher_information_holds_the_weights_back(monkeypatch):
    def heavier(*arguments):
        (found := published(*arguments)).settings["fisher_weight"] = 2000
        return found

    monkeypatch.setattr("benchbench._eval.adapt.model.published", heavier)
    result = long_run("eata")
    assert distance(result, eata(INPUTS, batches(IDS, 64, each=70), 2000), IDS) < 2e-6
    assert distance(result, eata(INPUTS), IDS) > 2e-4


def test_sar_starts_again_when_its_loss_collapses():
    def confident():
        model = network()
        model[-1].weight.data *= 2
        return model

    result = long_run("sar", model=confident())
    assert distance(result, sar(INPUTS, confident()), IDS) < 4e-6
    assert distance(result, sar(INPUTS, confident(), restart_below=0), IDS) > 4e-5


def test_tent_adapts_a_group_norm():
    def grouped():
        return network(lambda channels: nn.GroupNorm(1, channels))

    assert distance(long_run("tent", model=grouped()), tent(INPUTS, grouped()), IDS) < 2e-6


def test_a_function_gets_a_fresh_copy_with_gradients_on():
    class Own(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.adam = model, torch.optim.Adam(model[1].train().parameters(), 0.001)

        def forward(self, x):
            self.adam.zero_grad()
            Categorical(logits=(logits := self.model(x))).entropy().mean().backward()
            self.adam.step()
            return logits

    with torch.inference_mode():
        result = long_run(Own)
    assert distance(result, tent(INPUTS), IDS) < 2e-6
    assert result.name == "Sequential+Own"


@pytest.mark.parametrize("method", ["norm", "tent", "eata", "sar"])
def test_the_users_module_is_left_as_it_was(method):
    model = network()
    before = copy.deepcopy(model.state_dict())
    run(method, model=model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    assert model[1].track_running_stats
    assert all(item.requires_grad and item.grad is None for item in model.parameters())


def test_eata_without_clean_images_is_eta_and_says_so():
    as_folder("set/gaussian_noise/4", files(70))
    as_folder("set/gaussian_noise/5", files(70))
    result = run("eata", {"custom": "set"}, severities=5)
    [name] = result.benchmarks
    ids = stream(condition="gaussian_noise/5", each=70)
    assert distance(result, eata(batches(ids, 8, each=70)), ids, name) < 2e-6
    assert (result.name, result.model.adaptation.fisher_images) == ("Sequential+eta", None)
    assert any("So it is ETA" in text for text in result.model.warnings)


@pytest.mark.parametrize(
    ("side", "method", "batch_size", "expected"),
    [
        (32, "tent", None, (200, "adam", 0.001)),
        (96, "tent", None, (64, "sgd", 0.00025)),
        (96, "tent", 16, (16, "sgd", 0.000125)),
        (96, "sar", 1, (1, "sgd", 0.00025 / 16)),
    ],
)
def test_the_defaults_follow_the_data(side, method, batch_size, expected):
    found = run(method, input_size=side, batch_size=batch_size).model.adaptation
    assert (found.batch_size, found.optimiser, found.settings["rate"]) == expected


def test_imagenet_gets_the_settings_of_eatas_paper():
    for number, wnid in enumerate(["n01440764", "n01443537"]):
        save(f"val/{wnid}/ILSVRC2012_val_0000000{number + 1}.JPEG", Image.new("RGB", (256, 256), "red"))
    model = nn.Sequential(*network(lambda _: nn.Identity())[:-1], nn.LayerNorm(3), nn.Linear(3, 1000))
    settings = {**SETTINGS, "classes": None, "input_size": 224, "accept": "copies,labels,other-set,resized"}
    found = evaluate(model, {"imagenet": "val"}, adapt="eata", out=False, **settings).model.adaptation
    expected = {
        "rate": 0.001,
        "momentum": 0.9,
        "max_entropy": 2.763,
        "max_cosine": 0.05,
        "fisher_weight": 2000,
    }
    assert (found.batch_size, found.settings) == (64, pytest.approx(expected, abs=2e-4))


def test_sar_leaves_the_top_layers_alone():
    blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(1)) for _ in range(12)))
    layers = {"layer3": network(), "layer4": network(), "blocks": blocks, "norm": nn.LayerNorm(1)}
    model = nn.Sequential(OrderedDict(layers))
    assert [len(learning_parameters(model, method)) // 2 for method in ("tent", "sar")] == [15, 10]


def test_sar_finds_the_top_of_a_wrapped_vit_of_another_library():
    vit = VisionTransformer(8, 8, num_layers=12, num_heads=1, hidden_dim=4, mlp_dim=4)
    wrapped = nn.Sequential(OrderedDict(backbone=vit))
    assert [len(learning_parameters(wrapped, method)) // 2 for method in ("tent", "sar")] == [25, 18]


def test_a_class_that_the_head_lacks_adds_no_entropy():
    logits = torch.tensor([[0, 0, -torch.inf]], requires_grad=True)
    (found := entropy(logits)).backward()
    assert (found.item(), logits.grad.abs().sum().item()) == pytest.approx((math.log(2), 0), abs=1e-6)


@pytest.mark.slow
def test_class_folders_give_the_gain_of_batch_statistics(real_data):
    table, rng = pq.read_table(real_data / "cifar10/test-00000-of-00001.parquet"), np.random.default_rng(0)
    for number, row in enumerate(table.take(np.arange(0, 10_000, 10)).to_pylist()):
        noisy = np.asarray(Image.open(io.BytesIO(row["img"]["bytes"]))) + rng.normal(0, 20, (32, 32, 3))
        save(f"noisy/{row['label']}/{number}.png", Image.fromarray(noisy.clip(0, 255).astype(np.uint8)))
    [model] = real_data.rglob("resnet20-12fca82f.th")
    stated = {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225", "input_size": 32, "channels": "rgb"}
    results = (evaluate(model, {"custom": "noisy"}, adapt=way, out=False, **stated) for way in (None, "norm"))
    assert [item.to_dict()["custom/top1"] for item in results] == pytest.approx([24, 57], abs=3)
