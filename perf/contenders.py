"""The three ways to run a model that perf/throughput.py times. Each lives in a process of its own."""

import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

SETTINGS = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "interpolation": "bicubic"}
_WORKERS, _BATCH = 4, 256


@dataclass(frozen=True)
class Task:
    model: str
    pretrained: bool
    benchmark: str
    data: Path
    classes: Path
    """The folder in `data` that holds the class folders."""
    images: int
    device: str
    precision: str
    compile: bool


@dataclass(frozen=True)
class Timing:
    seconds: float
    predictions: list[int] | None = None
    margins: list[float] | None = None
    """Between the two top logits."""
    whole_call: float | None = None


@cache
def _network(name: str, pretrained: bool) -> nn.Module:
    torch.manual_seed(0)
    return timm.create_model(name, pretrained=pretrained).eval()


def _plain_loop(task: Task, loader: Iterable[tuple[Tensor, Tensor]]) -> Timing:
    """It runs at PyTorch's defaults, whatever precision benchbench is given."""
    network, best = _network(task.model, task.pretrained).to(task.device), []
    started = time.perf_counter()
    with torch.no_grad():
        for pixels, _ in loader:
            values, indices = network(pixels.to(task.device)).float().topk(2)
            best.append((indices[:, 0].cpu(), (values[:, 0] - values[:, 1]).cpu()))
    seconds = time.perf_counter() - started
    return Timing(seconds, *(torch.cat(column).tolist() for column in zip(*best, strict=True)))


def usual(task: Task) -> Timing:
    crop = [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
    steps = [transforms.ToTensor(), transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)]
    images = datasets.ImageFolder(
        task.classes, transforms.Compose(crop * (task.benchmark == "imagenet") + steps)
    )
    return _plain_loop(
        task, DataLoader(images, _BATCH, num_workers=_WORKERS, pin_memory=task.device != "cpu")
    )


def ours(task: Task) -> Timing:
    """`seconds` runs from the first file to the written rows; listing, checks and report are the rest."""
    import benchbench
    from benchbench._core.errors import log
    from benchbench._eval import evaluate as evaluation

    log.setLevel("ERROR")
    spans, score = [], evaluation._score

    def timed(*arguments: object) -> None:
        spans.append(time.perf_counter())
        score(*arguments)
        spans.append(time.perf_counter())

    network = _network(task.model, task.pretrained)
    options = {"device": task.device, "precision": task.precision, "compile": task.compile, "input_size": 224}
    with tempfile.TemporaryDirectory() as out, patch.object(evaluation, "_score", timed):
        started = time.perf_counter()
        result = benchbench.evaluate(
            network, {task.benchmark: task.data}, out=out, quiet=True, **options, **SETTINGS
        )
        whole_call = time.perf_counter() - started
        predictions = result.predictions(task.benchmark)["prediction"].tolist()
    return Timing(spans[1] - spans[0], predictions, whole_call=whole_call)


def bare(task: Task) -> Timing:
    """The model alone, tuned as benchbench tunes it, on one batch that is ready on the device."""
    from benchbench._core.device import keeping_freed_memory, tuned_for
    from benchbench._core.ranks import usable_cores
    from benchbench._eval.speedups import Runner
    from perf.tuned import tuned

    options = {"device": task.device, "precision": task.precision, "compile": task.compile}
    with tuned_for(torch.device(task.device), usable_cores()), keeping_freed_memory():
        model, choice = tuned(_network(task.model, task.pretrained), task.images, **options)
        with model.active():
            runner, size = Runner(model, choice.speedups, choice.batch_size, pads=True), choice.batch_size
            pixels = torch.randint(256, (size, 224, 224, 3), dtype=torch.uint8, device=task.device)
            runner(pixels).cpu()
            started, batches = time.perf_counter(), max(1, task.images // size)
            for _ in range(batches):
                logits = runner(pixels)
            logits.cpu()
            return Timing((time.perf_counter() - started) * task.images / (batches * size))
