"""The attacks on a trained CIFAR-10 ResNet-20, against foolbox's PGD and pyautoattack's own loop.

python -m perf.attacks TEST_DATA pgd [--images 500]
python -m perf.attacks TEST_DATA autoattack [--images 4]
"""

import argparse
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torchvision import transforms

import benchbench
from benchbench._core.text import read_eps
from tests.support.networks import resnet20

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BOUNDS = {"linf": ["0.25/255", "0.5/255", "1/255"], "l2": ["0.05", "0.1"]}
AUTOATTACK_EPS = "0.5/255"
STEPS, BATCH = 10, 50


class Trial:
    """Ours reads a Parquet file; the others get the same images by way of Pillow and torchvision."""

    def __init__(self, data: Path, count: int, scratch: Path) -> None:
        [file] = data.glob("checkpoints/**/resnet20-12fca82f.th")
        self.network = resnet20().eval().requires_grad_(False)
        weights = torch.load(file, map_location="cpu")["state_dict"]
        self.network.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
        self.model = torch.nn.Sequential(transforms.Normalize(MEAN, STD), self.network).eval()
        table = pq.read_table(data / "cifar10/test-00000-of-00001.parquet")[:count]
        self.scratch = scratch
        pq.write_table(table, scratch / "test.parquet")
        files = (io.BytesIO(cell["bytes"]) for cell in table["img"].to_pylist())
        self.images = torch.stack([transforms.ToTensor()(Image.open(file)) for file in files])
        self.labels = torch.tensor(table["label"].to_pylist())
        self.clean = self.is_right(self.images)

    def is_right(self, images: torch.Tensor) -> np.ndarray:
        return (
            torch.cat([self.model(part) for part in images.split(BATCH)]).argmax(1) == self.labels
        ).numpy()

    def ours(self, name: str, **options: object) -> np.ndarray:
        """Each image's `broken_by`, in the file's order."""
        data, out = {"cifar10": self.scratch / "test.parquet"}, self.scratch / "run"
        result = benchbench.evaluate(
            self.network, data, benchmarks=name, mean=MEAN, std=STD, batch_size=BATCH, out=out, **options
        )
        rows = result.predictions(name)
        order = np.argsort([int(image.rpartition("/")[2]) for image in rows["image"]])
        return np.where(rows["rank"] == 1, "none", rows["broken_by"].astype(str))[order]

    def report(self, label: str, ours: np.ndarray, attacked: torch.Tensor) -> None:
        robust, theirs = ours == "none", self.clean & self.is_right(attacked)
        figures = f"{self.clean.mean():.1%} | {robust.mean():.1%} | {theirs.mean():.1%}"
        print(f"{label} | {figures} | {(robust != theirs).sum()}", flush=True)


def against_foolbox(trial: Trial) -> None:
    import foolbox

    model = foolbox.PyTorchModel(trial.model, (0, 1), device="cpu")
    for norm, bounds in BOUNDS.items():
        kind = foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD
        attack = kind(rel_stepsize=2.5 / STEPS, steps=STEPS)
        for eps in bounds:
            ours = trial.ours("pgd", pgd_norm=norm, pgd_eps=eps, pgd_steps=STEPS)
            batches = zip(trial.images.split(BATCH), trial.labels.split(BATCH), strict=True)
            attacked = torch.cat([attack(model, *batch, epsilons=read_eps(eps))[1] for batch in batches])
            trial.report(f"{norm} {eps}", ours, attacked)


def against_pyautoattack(trial: Trial) -> None:
    from pyautoattack import AutoAttack

    started = time.process_time()
    ours = trial.ours("autoattack", autoattack_eps=AUTOATTACK_EPS)
    print(f"Broken by {', '.join(ours)}, in {time.process_time() - started:.0f} s of CPU")
    suite = AutoAttack(trial.model, eps=read_eps(AUTOATTACK_EPS), seed=0, version="standard")
    trial.report(f"linf {AUTOATTACK_EPS}", ours, suite.run_standard_evaluation(trial.images, trial.labels)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("attack", choices=["pgd", "autoattack"])
    parser.add_argument("--images", type=int)
    arguments = parser.parse_args()
    run, images = (against_foolbox, 500) if arguments.attack == "pgd" else (against_pyautoattack, 4)
    torch.manual_seed(0)
    print("norm and eps | clean | ours | theirs | images that differ")
    with tempfile.TemporaryDirectory() as scratch:
        run(Trial(arguments.data, arguments.images or images, Path(scratch)))


if __name__ == "__main__":
    main()
