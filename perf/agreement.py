"""`compare` beside a plain pandas script that gives agreement, negative flips and kappa for two runs.

python -m perf.agreement [--images 400 50000] [--rounds 3]

The runs are synthetic, with each image clean and under ImageNet-C's 75 conditions. `compare` also gives every
paired difference and all the intervals. The script gives neither.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import benchbench
from perf.ratios import median_and_range
from tests.support.made_runs import chances, made_run

PLAIN = """
import pandas as pd

keys = ["image", "corruption", "severity"]
for name in ("imagenet", "imagenet-c"):
    files = (f"{run}/predictions/{name}.parquet" for run in runs)
    first, second = (pd.read_parquet(file, columns=[*keys, "label", "prediction"]) for file in files)
    rows = first.merge(second, on=[*keys, "label"])
    before, after = rows.prediction_x == rows.label, rows.prediction_y == rows.label
    chance = before.mean() * after.mean() + (1 - before.mean()) * (1 - after.mean())
    kappa = ((before == after).mean() - chance) / (1 - chance)
    figures = (rows.prediction_x == rows.prediction_y).mean(), (before & ~after).mean(), kappa
"""


def make(folder: Path, seed: int, images: int) -> None:
    made_run(folder, {"imagenet": chances(seed, 0.8, images, 1), "imagenet-c": chances(seed, 0.45, images)})


def command(*words: object) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True)


def in_python(runs: list[str]) -> str:
    return benchbench.compare(runs).render(details=False)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, nargs="+", default=[400, 50_000])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Rows of a run | Through | compare, s | pandas, s | Ratio |\n|--:|---|--:|--:|---|")
    for images in arguments.images:
        with tempfile.TemporaryDirectory() as scratch:
            runs = [str(Path(scratch, name)) for name in ("first", "second")]
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.starmap(make, [(Path(run), seed, images) for seed, run in enumerate(runs)])
            ways = {
                "Command": (command("-m", "benchbench", "compare", *runs), command("-c", f"{runs=}{PLAIN}")),
                "Python": (partial(in_python, runs), partial(exec, PLAIN, {"runs": runs})),
            }
            for way, works in ways.items():
                # The first round pays for the imports and fills the disk's cache.
                _, *rounds = ([seconds(work) for work in works] for _ in range(1 + arguments.rounds))
                medians = " | ".join(f"{statistics.median(side):.2f}" for side in zip(*rounds, strict=True))
                ratios = median_and_range([ours / plain for ours, plain in rounds])
                print(f"| {76 * images:,} | {way} | {medians} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
