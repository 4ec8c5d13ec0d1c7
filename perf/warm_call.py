"""A second `evaluate(model, dataset, out=False)` against a plain DataLoader loop, in interleaved rounds.

python -m perf.warm_call --data TEST_DATA [--images 2000] [--rounds 7]

The model is the CIFAR-10 ResNet-20 of TEST_DATA, as a bare module. The Dataset holds uint8 arrays and gives
PIL images, as torchvision's CIFAR10 does.
"""

import argparse
import io
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import benchbench
from perf.ratios import median_and_range

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Cifar(Dataset[tuple[Any, int]]):
    def __init__(self, rows: list[dict[str, Any]], transform: Callable[[Any], Any]) -> None:
        self.pixels = np.stack([Image.open(io.BytesIO(row["img"]["bytes"])) for row in rows])
        self.labels, self.transform = [row["label"] for row in rows], transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


@torch.inference_mode()
def plain_loop(model: torch.nn.Module, dataset: Cifar, batch_size: int) -> float:
    batches = DataLoader(dataset, batch_size)
    return 100 * sum(int((model(x).argmax(1) == y).sum()) for x, y in batches) / len(dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    logging.getLogger("benchbench").setLevel("ERROR")
    table = pq.read_table(next((arguments.data / "cifar10").rglob("test*.parquet")))
    rows = table.take(np.linspace(0, len(table) - 1, arguments.images).astype(int)).to_pylist()
    model = benchbench.load_model(next(arguments.data.rglob("resnet20-12fca82f.th"))).network.eval()
    tensors = Cifar(rows, transforms.ToTensor())
    normalised = Cifar(rows, transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]))

    def ours(**options: Any) -> float:
        return benchbench.evaluate(model, tensors, out=False, quiet=True, **options).to_dict()["custom/top1"]

    def after_an_update(**options: Any) -> float:
        with torch.no_grad():
            list(model.parameters())[-1].add_(1e-4)  # It moves all logits alike.
        return ours(**options)

    stated = {"mean": MEAN, "std": STD, "input_size": 32, "channels": "rgb"}
    contenders: dict[str, Callable[[], float]] = {
        **{
            f"Plain loop, batches of {size}": lambda size=size: plain_loop(model, normalised, size)
            for size in (64, 256)
        },
        "evaluate, nothing stated": ours,
        "evaluate, preprocessing stated, new weights": lambda: after_an_update(**stated),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    top1 = {}
    for _ in range(arguments.rounds):
        for name, run in contenders.items():
            run()  # This is the first call, which makes the next one warm.
            started = time.perf_counter()
            top1[name] = run()
            seconds[name].append(time.perf_counter() - started)
    fastest_loop = np.min([times for name, times in seconds.items() if name.startswith("Plain")], axis=0)
    print("| Call | Top-1 | Seconds | Ratio to the faster plain loop |\n|---|--:|--:|---|")
    for name, times in seconds.items():
        spread = median_and_range(list(times / fastest_loop))
        print(f"| {name} | {top1[name]:.2f} | {statistics.median(times):.2f} | {spread} |")


if __name__ == "__main__":
    main()
