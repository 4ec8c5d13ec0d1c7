"""What each method's step costs beside a plain one, in interleaved rounds on images already in memory.

python -m perf.training [--device cuda] [--batch 20] [--rounds 5]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from benchbench._core.device import keeping_freed_memory, tuned_for
from benchbench._core.ranks import usable_cores
from benchbench._eval.model_run import describe_environment
from benchbench._train.distributed import RankGroup
from benchbench._train.initial_network import build_initial_network
from benchbench._train.loader import MicroBatch
from benchbench._train.methods import METHODS
from benchbench._train.recipe_files import load_recipe
from benchbench._train.schedule import Schedule
from benchbench._train.step import take_step
from benchbench._train.trainer import Trainer
from perf.ratios import median_and_range

RECIPES = ["deit-s", "deit-s-cond-ant-speckle", "deit-s-ant-speckle"]
_IMAGENET_IMAGES = 1_281_167


def timed_step(name: str, device: torch.device, batch: int) -> Callable[[int], float]:
    recipe = load_recipe(name)
    network, card = build_initial_network(recipe, tuple(map(str, range(1000))), 1, weights="")
    trainer = Trainer(network, card, recipe, RankGroup(device))
    method = METHODS[recipe.method](trainer, Schedule(recipe, _IMAGENET_IMAGES))
    images = torch.rand(batch, 3, card.input_size, card.input_size, device=device)
    labels = torch.randint(1000, (batch,), device=device)

    def step(seed: int) -> float:
        started = time.perf_counter()
        take_step(trainer, method, [MicroBatch(images, labels, seed)], lr=1e-5)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - started

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch", type=int, help="default 20 on a CPU, else 128")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--recipes", nargs="+", default=RECIPES, help="the first is the yardstick")
    arguments = parser.parse_args()
    device = arguments.device
    batch = arguments.batch or (20 if device.type == "cpu" else 128)
    print(describe_environment(device).hardware, f"torch {torch.__version__}, batch {batch}")
    with tuned_for(device, usable_cores()), keeping_freed_memory():
        steps = {name: timed_step(name, device, batch) for name in arguments.recipes}
        _, *rounds = [
            {name: steps[name](seed) for name in list(steps)[:: -1 if seed % 2 else 1]}
            for seed in range(arguments.rounds + 1)
        ]
    for name in steps:
        ratios = [found[name] / found[arguments.recipes[0]] for found in rounds]
        print(
            f"{name}: {statistics.median(found[name] for found in rounds):.3f} s a step, "
            f"{median_and_range(ratios)} times the first"
        )


if __name__ == "__main__":
    main()
