"""A small network with BatchNorm, images for it, and a method that notes all that it is shown."""

import hashlib
import json
from collections import OrderedDict
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchbench import evaluate
from tests.support.containers import as_folder, encoded
from tests.support.own_sets import CLASSES, STATED

SETTINGS = {**STATED, "classes": CLASSES, "quiet": True, "workers": 0}
TWO_CONDITIONS = {"benchmarks": "corruptions", "corruptions": "gaussian_noise,contrast", "severities": 5}


@cache
def pixels_by_id(each=14):
    """Return images in the order of class folders. Some show their class faintly, and some clearly."""
    rng, found = np.random.default_rng(0), {}
    for label, name in enumerate(CLASSES):
        for number in range(each):
            pixels = rng.integers(40, 120, (32, 32, 3), dtype=np.uint8)
            pixels[..., label] += rng.integers(5, 100, dtype=np.uint8)
            found[f"{name}/{name}{number}.png"] = pixels
    return found


def files(each=14):
    return {name: encoded(Image.fromarray(pixels)) for name, pixels in pixels_by_id(each).items()}


def network(norm=nn.BatchNorm2d):
    """Return a network that favours the strongest channel, with a dropout that must stay off."""
    torch.manual_seed(0)
    first, head = nn.Conv2d(3, 3, 4, 4), nn.Linear(3, 3)
    with torch.no_grad():
        first.weight += torch.eye(3)[..., None, None] / 4
        head.weight += 1.5 * torch.eye(3)
    return nn.Sequential(first, norm(3), nn.Dropout(0.5), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def stream(seed=0, condition="all images", each=14):
    """Return the ids in the documented order."""

    def place(image):
        text = json.dumps([seed, image, f"stream of {condition}"])
        return hashlib.blake2b(text.encode(), digest_size=8).digest()

    return sorted(pixels_by_id(each), key=place)


def batches(ids, size, each=14):
    pixels = torch.from_numpy(np.stack([pixels_by_id(each)[name] for name in ids]))
    return (pixels.permute(0, 3, 1, 2).contiguous() / 255).split(size)


def run(adapt, data=None, model=None, **options):
    data = data or {"custom": as_folder("own", files())}
    return evaluate(
        model or network(), data, adapt=adapt, **{"out": False, "batch_size": 8, **SETTINGS, **options}
    )


def losses(result, benchmark="custom"):
    rows = result.predictions(benchmark)
    return rows.sort_values([name for name in ("corruption", "image") if name in rows])["loss"].tolist()


class Watcher(nn.Module):
    """A method whose answers depend on random numbers and on all its earlier batches."""

    def __init__(self, model):
        super().__init__()
        self.model, self.drift = model, 0

    def forward(self, pixels):
        self.drift = self.drift + pixels.mean((0, 2, 3)) + torch.rand(3)
        return self.model(pixels) + self.drift / 10


def watched(monkeypatch, stop_after=None):
    """Return a list that gets, for each `Watcher`, the list of its batches. Its code stays the same."""
    streams, known = [], []

    def note(module, inputs):
        if isinstance(module, Watcher):
            if sum(map(len, streams)) == stop_after:
                raise KeyboardInterrupt
            if module not in known:
                known.append(module)
                streams.append([])
            streams[-1].append(inputs[0].clone())

    monkeypatch.setattr(nn.modules.module, "_global_forward_pre_hooks", OrderedDict({-1: note}))
    return streams
