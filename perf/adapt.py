"""--adapt against a plain loop of each method, on a small and a large set of class folders.

python -m perf.adapt --data TEST_DATA [--sizes 400,10000] [--methods norm,tent] [--rounds 1]

The model is the CIFAR-10 ResNet-20 of TEST_DATA, and the images have Gaussian noise of 20 levels. Through
Python both sides are warm calls. Through the command both are whole processes. eata and sar can be named too.
"""

import argparse
import copy
import io
import logging
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from perf.ratios import median_and_range
from tests.support.networks import resnet20

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LIMIT = 0.4 * math.log(10)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


class Loop:
    """A method as one would write it for this one model. Each method's name is that of its step."""

    def __init__(self, model: nn.Module, method: str, clean: Iterable[tuple[Tensor, Tensor]]) -> None:
        self.model = model = copy.deepcopy(model).eval().requires_grad_(False)
        layers = [layer.train() for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
        self.weights = [
            item.requires_grad_(method != "norm") for layer in layers for item in layer.parameters()
        ]
        self.start = [item.detach().clone() for item in self.weights]
        self.optimiser = (
            torch.optim.SGD(self.weights, 0.00025, 0.9) if method == "sar" else torch.optim.Adam(self.weights)
        )
        self.usual: Tensor | None = None
        squares = [
            [slope**2 for slope in torch.autograd.grad(-model(x).log_softmax(1).amax(1).mean(), self.weights)]
            for x, _ in (clean if method == "eata" else ())
        ]
        self.fisher = [torch.stack(items).mean(0) for items in zip(*squares, strict=True)]

    def norm(self, _images: Tensor, _logits: Tensor) -> None:
        return

    def tent(self, _images: Tensor, logits: Tensor) -> None:
        entropy(logits).mean().backward()
        self.optimiser.step()

    def eata(self, _images: Tensor, logits: Tensor) -> None:
        spread, answers = entropy(logits), logits.detach().softmax(1)
        kept = spread < LIMIT
        if self.usual is not None:
            kept &= torch.cosine_similarity(self.usual[None], answers) < 0.4
        if kept.any():
            mean = answers[kept].mean(0)
            self.usual = mean if self.usual is None else self.usual.lerp(mean, 0.1)
            moves = zip(self.fisher, self.weights, self.start, strict=True)
            penalty = sum((fisher * (now - then) ** 2).sum() for fisher, now, then in moves)
            ((spread * (LIMIT - spread.detach()).exp())[kept].mean() + penalty).backward()
            self.optimiser.step()

    def sar(self, images: Tensor, logits: Tensor) -> None:
        first = entropy(logits)
        slopes = torch.autograd.grad(first[first < LIMIT].mean(), self.weights)
        moves = [0.05 * slope / (torch.cat(slopes).norm() + 1e-12) for slope in slopes]
        for weight, move in zip(self.weights, moves, strict=True):
            weight.data += move
        second = entropy(self.model(images))
        second[(first < LIMIT) & (second < LIMIT)].mean().backward()
        for weight, move in zip(self.weights, moves, strict=True):
            weight.data -= move
        self.optimiser.step()


def plain_loop(model: nn.Module, folder: Path, method: str) -> float:
    torch.manual_seed(0)
    images = datasets.ImageFolder(
        folder, transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    )
    loop, right = Loop(model, method, DataLoader(images, 64, shuffle=True)), 0
    for x, y in DataLoader(images, 200, shuffle=True):
        loop.optimiser.zero_grad()
        getattr(loop, method)(x, logits := loop.model(x))
        right += int((logits.argmax(1) == y).sum())
    return 100 * right / len(images)


def loaded(file: Path) -> nn.Module:
    model, weights = resnet20(), torch.load(file, map_location="cpu")["state_dict"]
    model.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
    return model


def noisy_folders(data: Path, folder: Path, count: int) -> Path:
    import pyarrow.parquet as pq

    table, rng = pq.read_table(next((data / "cifar10").rglob("test*.parquet"))), np.random.default_rng(0)
    for number, row in enumerate(table.take(np.linspace(0, len(table) - 1, count).astype(int)).to_pylist()):
        noisy = np.asarray(Image.open(io.BytesIO(row["img"]["bytes"]))) + rng.normal(0, 20, (32, 32, 3))
        (file := folder / str(row["label"]) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noisy.clip(0, 255).round().astype(np.uint8)).save(file)
    return folder


def compare(title: str, ours: Callable[[], object], plain: Callable[[], object], rounds: int) -> None:
    def seconds(call: Callable[[], object]) -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    times = [(seconds(ours), seconds(plain)) for _ in range(rounds)]
    medians = " | ".join(f"{statistics.median(side):.2f}" for side in zip(*times, strict=True))
    print(f"| {title} | {medians} | {median_and_range([a / b for a, b in times])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sizes", default="400,10000")
    parser.add_argument("--methods", default="norm,tent")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--plain", type=Path, help="run only the plain loop, on this folder")
    arguments = parser.parse_args()
    model = loaded(file := next(arguments.data.rglob("resnet20-12fca82f.th")))
    if arguments.plain:
        print(plain_loop(model, arguments.plain, arguments.methods))
        return
    import benchbench

    logging.getLogger("benchbench").setLevel("ERROR")
    stated = {
        "mean": ",".join(map(str, MEAN)),
        "std": ",".join(map(str, STD)),
        "channels": "rgb",
        "input_size": 32,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in stated.items()]

    def call(folder: Path, method: str) -> object:
        return benchbench.evaluate(model, {"custom": folder}, adapt=method, out=False, quiet=True, **stated)

    def process(*words: object) -> None:
        subprocess.run([sys.executable, "-m", *map(str, words)], check=True, capture_output=True)

    def command(folder: Path, method: str) -> None:
        with tempfile.TemporaryDirectory() as out:
            process(
                "benchbench",
                "eval",
                file,
                f"--data=custom={folder}",
                f"--adapt={method}",
                f"--out={out}",
                *flags,
            )

    print("| Method, images, way | Ours (s) | Plain loop (s) | Ratio |\n|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        warm = noisy_folders(arguments.data, Path(scratch, "warm"), 50)
        call(warm, "tent")
        plain_loop(model, warm, "tent")
        for size in map(int, arguments.sizes.split(",")):
            folder = noisy_folders(arguments.data, Path(scratch, str(size)), size)
            for method in arguments.methods.split(","):
                plain = "perf.adapt", f"--data={arguments.data}", f"--plain={folder}", f"--methods={method}"
                ways = {
                    "Python": (partial(call, folder, method), partial(plain_loop, model, folder, method)),
                    "command": (partial(command, folder, method), partial(process, *plain)),
                }
                for way, sides in ways.items():
                    compare(f"{method}, {size:,}, {way}", *sides, arguments.rounds)


if __name__ == "__main__":
    main()
