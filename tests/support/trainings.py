"""Tiny sets and networks that train in a moment."""

import csv
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchbench._models.sources.trained import TrainingCard
from benchbench._train.distributed import RankGroup
from benchbench._train.loader import MicroBatch
from benchbench._train.methods import METHODS
from benchbench._train.recipe_files import load_recipe
from benchbench._train.schedule import Schedule
from benchbench._train.trainer import Trainer
from tests.support.samples import save

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
FROM_SCRATCH = ("first_recipe=", "kind=adamw", "lr=4e-3", "warmup_epochs=1", "weight_decay=0.05")
TINY = (
    *("data=custom", "model.size=16", "model.arguments.width=4", "batch_size=8", "epochs=2", "log_every=1"),
    *FROM_SCRATCH,
)
TINY_VIT = (
    *("model.arch=deit_tiny_patch16_224", "model.arguments={}"),
    "model.arguments={patch_size=4, embed_dim=8, depth=1, num_heads=2, drop_path_rate=0.1}",
)


def colour_set(folder="data", train=8, val=3, splits=("train", "val")):
    """Each class is a colour under noise."""
    draws = np.random.default_rng(0)
    for split, count in zip(splits, (train, val), strict=True):
        for name, colour in COLOURS.items():
            for number in range(count):
                pixels = (colour + draws.integers(-40, 40, (16, 16, 3))).astype(np.uint8)
                save(Path(folder, split, name, f"{number}.png"), Image.fromarray(pixels))
    return Path(folder)


def command(recipe, *settings, data="data", out="out", workers=0, flags=()):
    changes = [word for setting in (*TINY, *settings) for word in ("--set", setting)]
    return ["train", recipe, "--data", str(data), "--out", str(out), f"--workers={workers}", *changes, *flags]


def stored(out="out"):
    return torch.load(Path(out, "last.pt"), weights_only=True)


def logged(out="out"):
    with Path(out, "metrics.csv").open() as stream:
        return [
            {key: value for key, value in row.items() if key != "seconds"} for row in csv.DictReader(stream)
        ]


def assert_same_state(one, other, **tolerance):
    def state(out):
        content = stored(out)
        method = {key: value for key, value in content["method"].items() if key != "optimiser"}
        moments = [content[part].get("optimiser", {}).get("state") for part in ("learner", "method")]
        return content["model"], content.get("model_ema"), method, moments

    torch.testing.assert_close(state(one), state(other), **(tolerance or {"rtol": 0, "atol": 0}))


def method_around(network, recipe, *settings, classes=3, size=8):
    """Unnormalised, so that what the network is shown can be compared with the images."""
    loaded = load_recipe(recipe, [*FROM_SCRATCH, "label_smoothing=0", *settings])
    card = TrainingCard(
        name="toy",
        arch="toy",
        arguments={},
        data="custom",
        trained_on=[],
        steps=1,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        interpolation="bilinear",
        input_size=size,
        classes=list(map(str, range(classes))),
    )
    trainer = Trainer(network, card, loaded, RankGroup(torch.device("cpu")))
    return METHODS[loaded.method](trainer, Schedule(loaded, 50_000))


def toy_network(classes=3):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 6, 3), torch.nn.BatchNorm2d(6), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(2)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(24, classes))


def random_micro_batch(images=20, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return MicroBatch(torch.rand(images, 3, 8, 8, generator=draws), torch.arange(images) % 3, seed)
