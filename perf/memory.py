"""Peak memory of a run on ImageNet val and ImageNet-C at their full size, and of the same from stored rows.

python -m perf.memory [--images 50000]

Only the pixels are left out: each file is read but not decoded, and the model gets 8 x 8 pixels. Listing,
planning, reading out, recording, scoring and the report are the real code, on every row.
"""

import argparse
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from benchbench._core.errors import log
from benchbench._data.decode import batches
from benchbench._results.image_facts import ImageFacts
from perf import made_data
from perf.harness import SETTINGS

_SIDE = 8


class Guesser(nn.Module):
    """Its answers vary, so that the rows do not compress to nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.logits = 4 * torch.randn(1009, 1000, generator=torch.Generator().manual_seed(0))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.logits[(pixels[:, :, 0].sum((1, 2)) * 1000).long() % len(self.logits)]


def _noise(_: bytes, __: object, frames: list[np.ndarray]) -> ImageFacts:
    frames[0][0, 0] = tuple(random.randbytes(3))
    return ImageFacts(224, 224)


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def run(data: dict[str, Path], out: Path) -> str:
    import benchbench._eval.model_run
    from benchbench._eval.recheck import Recheck

    log.setLevel("ERROR")
    options = SETTINGS | {"input_size": _SIDE, "device": "cpu", "workers": 0, "quiet": True}
    options |= {"precision": "fp16-checked", "batch_size": 256}  # As on a GPU.
    options["accept"] = "other-set,copies,resized"  # A few files, repeated, stand in for both sets.
    imports, started = _peak(), time.process_time()
    # The noise is new in each run, so the recheck is done but not believed.
    with patch.object(batches, "_frame", _noise), patch.object(Recheck, "has_failed", lambda _: False):
        result = benchbench.evaluate(Guesser(), data, out=out, **options)
    rows = sum(item.images for item in result.benchmarks["imagenet-c"].conditions)
    return (
        f"{rows:,} rows, {time.process_time() - started:.0f} s of CPU, peak {_peak():.2f} GB, of which "
        f"imports {imports:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=50_000, help="in each of the 75 conditions")
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        files = made_data.source_files(scratch, "imagenet-c", None)
        corrupted = made_data.corruption_folders(scratch / "c", files, images)
        data = {"imagenet": corrupted / made_data.CONDITIONS[0], "imagenet-c": corrupted}
        for label in ("fresh", "from stored rows"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"{label}: {pool.apply(run, (data, scratch / 'run'))}", flush=True)


if __name__ == "__main__":
    main()
