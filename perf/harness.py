"""What benchbench itself costs on ImageNet-C files, with a model that does nothing.

python -m perf.harness [--data TEST_DATA] [--images 3000] [--rounds 3]

Each figure is for further files: the difference between a run on `--images` photographs under 75 conditions
and one on a tenth of them, so start-up does not count.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import simplejpeg
import torch
from torch import Tensor, nn

import benchbench
from benchbench._core.ranks import usable_cores
from perf import made_data
from perf.ratios import median_and_range

SETTINGS = {"mean": 0.5, "std": 0.25, "interpolation": "bilinear", "input_size": 224, "channels": "rgb"}
_DECODES = 20_000


class Nothing(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.new_zeros(len(pixels), 1000)


def nothing() -> nn.Module:
    return Nothing()


def _decoding_rate(contents: list[bytes]) -> float:
    frame, started = np.empty((224, 224, 3), np.uint8), time.perf_counter()
    for number in range(_DECODES):
        simplejpeg.decode_jpeg(contents[number % len(contents)], buffer=frame)
    return _DECODES / (time.perf_counter() - started)


def simplejpeg_rate(files: list[Path]) -> float:
    """Return images/s on all cores, from bytes in memory into one buffer."""
    with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:
        return sum(pool.map(_decoding_rate, [[file.read_bytes() for file in files]] * usable_cores()))


def command_seconds(data: Path) -> float:
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in SETTINGS.items()]
    with tempfile.TemporaryDirectory() as out:
        command = ["eval", f"{__file__}:nothing", f"--data=imagenet-c={data}", f"--out={out}", "--device=cpu"]
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "benchbench", *command, *flags], check=True, capture_output=True
        )
        return time.perf_counter() - started


def _main_process_seconds(data: Path) -> float:
    from benchbench._core.errors import log
    from benchbench._eval.device_model import DeviceModel
    from benchbench._eval.predictor import LogitReader

    log.setLevel("ERROR")
    logits, columns, on_gpu = 4 * torch.randn(1, 1000), LogitReader.columns, [0.0]

    def read_out(*arguments: object) -> object:
        started = time.thread_time()
        found = columns(*arguments)
        on_gpu[0] += time.thread_time() - started
        return found

    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(DeviceModel, "forward", lambda _, pixels: logits.expand(len(pixels), -1)),
        patch.object(LogitReader, "columns", read_out),
    ):
        started = time.process_time()
        options = {"out": out, "device": "cpu", "batch_size": 256, "quiet": True}
        benchbench.evaluate(Nothing(), {"imagenet-c": data}, **options, **SETTINGS)
        return time.process_time() - started - on_gpu[0]


def main_process_seconds(data: Path) -> float:
    """Return the CPU time of all its threads at a GPU's batch size, without the GPU's tensor work."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_main_process_seconds, (data,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--images", type=int, default=3000, help="in each of the 75 conditions")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    counts = arguments.images // 10, arguments.images
    further = 75 * (counts[1] - counts[0])
    print("| From | Images/s | simplejpeg alone | Ratio | Main process, us a row |\n|---|--:|--:|---|--:|")
    with tempfile.TemporaryDirectory() as name:
        files = made_data.source_files(scratch := Path(name), "imagenet-c", arguments.data)
        # Fifty images to a class, as in the real set.
        folders = [made_data.corruption_folders(scratch / f"c{n}", files, n, max(1, n // 50)) for n in counts]
        tars = [made_data.as_tar(folder.with_suffix(".tar"), folder) for folder in folders]
        for kind, (small, large) in (("Folders", folders), ("Tar", tars)):
            ours, alone, costs = [], [], []
            for _ in range(arguments.rounds):
                ours.append(further / (command_seconds(large) - command_seconds(small)))
                alone.append(simplejpeg_rate(files))
                costs.append((main_process_seconds(large) - main_process_seconds(small)) / further * 1e6)
            rates = " | ".join(f"{statistics.median(each):,.0f}" for each in (ours, alone))
            ratios = median_and_range([mine / theirs for mine, theirs in zip(ours, alone, strict=True)])
            print(f"| {kind} | {rates} | {ratios} | {median_and_range(costs)} |", flush=True)


if __name__ == "__main__":
    main()
