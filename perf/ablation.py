"""What each speed-up gains alone on a CPU: the rate with it over the rate without it, in turns.

python -m perf.ablation [--rounds 7]
"""

import argparse
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import timm
import torch

from benchbench._core.device import keeping_freed_memory
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.speedups import Runner, Speedups
from perf.ratios import median_and_range
from perf.throughput import MODELS
from perf.tuned import tuned

_PIXELS = torch.randint(256, (8, 224, 224, 3), dtype=torch.uint8)


def gain(without: Callable[[], float], with_it: Callable[[], float], rounds: int) -> str:
    return median_and_range([without() / with_it() for _ in range(rounds)])


def forward_seconds(model: DeviceModel, speedups: Speedups, *, keeps_memory: bool = True) -> float:
    with keeping_freed_memory() if keeps_memory else nullcontext(), model.active():
        runner = Runner(model, speedups, len(_PIXELS))
        runner(_PIXELS)
        started = time.perf_counter()
        for _ in range(3):
            runner(_PIXELS)
        return time.perf_counter() - started


def of_model(name: str, rounds: int) -> str:
    model, (fastest, *_) = tuned(timm.create_model(name), len(_PIXELS), device="cpu")
    timed = partial(partial, forward_seconds, model)
    cells = [
        gain(timed(replace(fastest, folds=())), timed(fastest), rounds) if fastest.folds else "",
        gain(timed(replace(fastest, packs=False)), timed(fastest), rounds),
        gain(timed(fastest, keeps_memory=False), timed(fastest), rounds),
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| Model | Folding BatchNorm | Packing the weights | Keeping freed memory |\n|---|---|---|---|")
    for name in MODELS:
        print(of_model(name, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
