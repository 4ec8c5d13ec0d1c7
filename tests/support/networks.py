"""Small networks. Tests import them, and also name them as networks.py:function."""

import os
import signal
import time
import traceback
from collections import OrderedDict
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
    def scored(self):
        """The batches after the three that precede a run: two check the model and one counts its cost."""
        return self.batches[3:]

    @property
    def images_seen(self):
        return sum(map(len, self.scored))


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


class SelfNormalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((1, 3, 1, 1), 0.2))
        self.register_buffer("std", torch.full((1, 3, 1, 1), 0.3))
        self.network = small()

    def forward(self, pixels):
        return self.network((pixels - self.mean) / self.std)


def varied(network):
    """Fresh networks have many tensors at 0 or 1, where a misplaced one would not show."""
    generator = torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand(tensor.shape, generator=generator) * (0.1 if tensor.dim() < 2 else 0.001)
    return network.eval()


def reader():
    print("chatter from the model's file")
    return ColourReader()


def stalling():
    """With STALL_AT set, hangs in that pass of the run in run/ until a signal, and says so by a file."""
    calls = 0

    def after(logits):
        nonlocal calls
        calls += Path("run/run.json").exists()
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


class _Block(nn.Module):
    """He et al.'s CIFAR block, whose shortcut subsamples and pads with zeros."""

    def __init__(self, before, after):
        super().__init__()
        self.stride, self.padding = after // before, (after - before) // 2
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, self.stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)

    def forward(self, x):
        shortcut = nn.functional.pad(
            x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, *[self.padding] * 2)
        )
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + shortcut).relu()


def resnet20():
    layers = {"conv1": nn.Conv2d(3, 16, 3, 1, 1, bias=False), "bn1": nn.BatchNorm2d(16), "relu": nn.ReLU()}
    for stage, (before, after) in enumerate([(16, 16), (16, 32), (32, 64)], 1):
        layers[f"layer{stage}"] = nn.Sequential(
            _Block(before, after), _Block(after, after), _Block(after, after)
        )
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "linear": nn.Linear(64, 10)}
    return nn.Sequential(OrderedDict(layers))


def logging_reader():
    """Notes in scored/ each plain image that it sees. The rank in DYING_RANK is killed in its third batch."""
    batches = 0

    def note(_, inputs, logits):
        nonlocal batches
        if inputs[0][:, 2].max() > 0 or not inputs[0].any():
            return  # A probe, or the pass that counts its cost.
        if any(frame.name == "has_other_answers" for frame in traceback.extract_stack()):
            return  # The recheck of stored rows.
        batches += 1
        if os.environ.get("RANK", "") == os.environ.get("DYING_RANK"):
            time.sleep(1.1 * (batches == 2))  # Long enough that this batch is followed by a save.
            if batches == 3:
                time.sleep(1)  # Another thread does that save.
                os.kill(os.getpid(), signal.SIGKILL)
        Path("scored").mkdir(exist_ok=True)
        with Path("scored", str(os.getpid())).open("a") as file:
            print(*logits.argmax(1).tolist(), file=file)

    reader = ColourReader()
    reader.register_forward_hook(note)
    return reader
