"""--probe against a plain loop, through the command and through Python, each from an empty cache.

python -m perf.probes --data TEST_DATA [--banks 1000 10000] [--rounds 1]
python -m perf.probes --memory 1281167

The backbone is the CIFAR-10 ResNet-20 of TEST_DATA, and a fifth as many images are scored as the bank has.
The plain linear probe is scikit-learn's, with seven values of C tried on a tenth of the bank. --memory gives
the peak memory of each head beyond that of so many made-up features, of 384 values and 1,000 classes.
"""

import argparse
import io
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import normalize

from perf.ratios import median_and_range

MEAN, STD = "0.485,0.456,0.406", "0.229,0.224,0.225"
SETTINGS = {"mean": MEAN, "std": STD, "input_size": 32, "interpolation": "bilinear", "channels": "rgb"}


@torch.inference_mode()
def plain_features(model: nn.Module, file: Path) -> tuple[Tensor, Tensor]:
    rows = pq.read_table(file).to_pylist()
    pixels = torch.from_numpy(np.stack([Image.open(io.BytesIO(row["img"]["bytes"])) for row in rows]))
    mean, std = (torch.tensor([*map(float, text.split(","))]).view(3, 1, 1) for text in (MEAN, STD))
    parts = [
        model((batch.permute(0, 3, 1, 2).contiguous() / 255 - mean) / std) for batch in pixels.split(128)
    ]
    return torch.cat(parts), torch.tensor([row["label"] for row in rows])


def plain_loop(kind: str, folder: Path) -> tuple[Tensor, Tensor]:
    """Return the predictions and the labels."""
    model = torch.load(folder / "backbone.pt", weights_only=False)
    (bank, labels), (test, truth) = (
        plain_features(model, folder / f"set/{split}.parquet") for split in ("train", "test")
    )
    if kind == "knn":
        cosines, nearest = (normalize(test) @ normalize(bank).T).topk(20)
        return torch.zeros(len(test), 10).scatter_add(1, labels[nearest], (cosines / 0.07).exp()).argmax(
            1
        ), truth
    from sklearn.linear_model import LogisticRegression

    def fitted(c: float, first: int) -> LogisticRegression:
        return LogisticRegression(C=c, max_iter=1000).fit(bank[first:].numpy(), labels[first:].numpy())

    tenth = len(bank) // 10
    c = max(
        np.logspace(-4, 2, 7),
        key=lambda c: fitted(c, tenth).score(bank[:tenth].numpy(), labels[:tenth].numpy()),
    )
    return torch.from_numpy(fitted(c, 0).predict(test.numpy())), truth


def write_inputs(data: Path, folder: Path, images: int) -> Path:
    """Write a part of CIFAR-10 and the network without its head, and return the checkpoint."""
    import benchbench

    (folder / "set").mkdir()
    for split, count in (("train", images), ("test", images // 5)):
        table = pq.read_table(next((data / "cifar10").rglob(f"{split}*.parquet")))
        pq.write_table(table.slice(0, count), folder / f"set/{split}.parquet")
    checkpoint = next(data.rglob("resnet20-12fca82f.th"))
    network = benchbench.load_model(checkpoint, **SETTINGS).network
    head = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1]
    setattr(network, head, nn.Identity())
    torch.save(network, folder / "backbone.pt")
    return checkpoint


def seconds(run: Callable[[], object]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BENCHBENCH_CACHE"], started = cache, time.perf_counter()
        run()
        return time.perf_counter() - started


def compare(kind: str, folder: Path, checkpoint: Path, rounds: int) -> None:
    import benchbench

    found = {}

    def call() -> None:
        model, data = torch.load(folder / "backbone.pt", weights_only=False), {"cifar10": folder / "set"}
        found["ours"] = benchbench.evaluate(model, data, probe=kind, out=False, quiet=True, **SETTINGS)

    def process(*arguments: object) -> None:
        subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SETTINGS.items()]
    command = "benchbench", "eval", checkpoint, f"--data=cifar10={folder / 'set'}", f"--probe={kind}", *flags
    pairs = {
        "Python": (call, lambda: found.update(plain=plain_loop(kind, folder))),
        "Command": (
            lambda: process(*command, f"--out={tempfile.mkdtemp(dir=folder)}"),
            partial(process, "perf.probes", "--plain", kind, folder),
        ),
    }
    for way, pair in pairs.items():
        ours, plain = zip(*(map(seconds, pair) for _ in range(rounds)), strict=True)
        result, (predictions, truth) = found["ours"], found["plain"]
        top1 = f"{result.to_dict()['cifar10/top1']:.2f} | {100 * (predictions == truth).double().mean():.2f}"
        times = " | ".join(f"{statistics.median(each):.1f}" for each in (ours, plain))
        ratios = median_and_range([mine / theirs for mine, theirs in zip(ours, plain, strict=True)])
        print(f"| {kind} | {result.model.probe.images:,} | {way} | {top1} | {times} | {ratios} |", flush=True)


def memory(images: int) -> None:
    from benchbench._eval.probes import knn, linear

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    features, labels = torch.randn(images, 384), torch.randint(1000, [images])
    before = peak()
    print(f"The features take {features.nbytes / 1e9:.2f} GB.")
    knn.Neighbours(features, labels, 1000, 20)(torch.randn(256, 384, requires_grad=True)).sum().backward()
    print(f"k-NN for 256 images, with gradients: {peak() - before:.2f} GB more.", flush=True)
    # Every step of a fit needs the same memory.
    linear._Problem(features, labels).loss(torch.arange(images // 10, images), torch.zeros(385, 1000))
    print(f"That, or a step of the linear fit: {peak() - before:.2f} GB more.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--banks", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--memory", type=int)
    parser.add_argument("--plain", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plain:
        plain_loop(arguments.plain[0], Path(arguments.plain[1]))
    elif arguments.memory:
        memory(arguments.memory)
    else:
        logging.getLogger("benchbench").setLevel("ERROR")
        print("| Probe | Bank | Through | Top-1 | Plain top-1 | Seconds | Plain seconds | Ratio |")
        print("|---|--:|---|--:|--:|--:|--:|---|")
        for images in arguments.banks:
            with tempfile.TemporaryDirectory() as name:
                checkpoint = write_inputs(arguments.data, Path(name), images)
                for kind in ("knn", "linear"):
                    compare(kind, Path(name), checkpoint, arguments.rounds)


if __name__ == "__main__":
    main()
