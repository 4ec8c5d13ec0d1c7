"""Small networks. Tests import them, and also name them as networks.py:function."""

import os
import time
from pathlib import Path

import torch
from torch import nn


class ColourReader(nn.Module):
    """Predicts the class that the centre pixel's red and green spell, with class 0 as runner-up.

    It needs unnormalised pixels.
    """

    def __init__(self):
        super().__init__()
        self.batches = []

    def forward(self, pixels):
        self.batches.append(pixels)
        centre = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
        red, green, _ = (centre * 255).round().long().unbind(1)
        logits = 10.0 * nn.functional.one_hot((red * 256 + green) % 1000, 1000)
        logits[:, 0] += 1
        return logits

    @property
    def images_seen(self):
        """Without the two passes of the check that precedes a run."""
        return sum(map(len, self.batches[2:]))


def small(classes=1000):
    return nn.Sequential(
        nn.Conv2d(3, 8, 16, 16),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


class Then(nn.Module):
    """A network followed by code, which leaves no trace in the weights or the module tree."""

    def __init__(self, network, after):
        super().__init__()
        self.network = network
        self.after = after

    def forward(self, pixels):
        return self.after(self.network(pixels))


def reader():
    print("chatter from the model's file")
    return ColourReader()


def stalling():
    """With STALL_AT set, hangs in that forward pass until a signal comes, and says so by a file."""
    calls = 0

    def after(logits):
        nonlocal calls
        calls += 1
        stall_at = int(os.environ.get("STALL_AT", 0))
        if calls == stall_at - 1:
            time.sleep(1.1)  # Long enough that this batch is followed by a save.
        if calls == stall_at:
            Path("stalled").touch()
            time.sleep(120)
        return logits

    return Then(small(), after)


def seeded(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return small()
