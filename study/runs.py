"""Training and evaluation of the study's models, through the benchbench command."""

import csv
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from study.plan import EXTRA_CORRUPTIONS, Training

_ATTACKS = (
    "pgd,lipschitz,autoattack",
    *("--pgd-eps", "2/255,8/255", "--pgd-steps", "20", "--pgd-images", "1000"),
    *("--lipschitz-images", "1000", "--autoattack-images", "100"),
)


@dataclass(frozen=True)
class Workspace:
    """The study's images, checkpoints and runs. Finished work is not done again."""

    cifar10: Path
    folder: Path
    resnet_precision: str = "auto"

    @property
    def images(self) -> Path:
        """The folder with the training images in train/, and the held-out ones in val/."""
        return self.folder / "images"

    def training_folder(self, name: str) -> Path:
        """Return the output folder of a training."""
        return self.folder / "trainings" / name

    def run_folder(self, name: str) -> Path:
        """Return the run folder of a training's evaluation."""
        return self.folder / "runs" / name

    def logged(self, name: str) -> list[dict[str, str]]:
        """Return the rows of a training's metrics.csv."""
        with (self.training_folder(name) / "metrics.csv").open(encoding="utf-8") as stream:
            return list(csv.DictReader(stream))

    def train(self, training: Training) -> None:
        """Train a model. A fine-tuning starts from its first recipe, which must be trained already."""
        model, settings = training.loaded().model, [*training.settings, f"name={training.name}"]
        if model.first_recipe:
            settings.append(
                f"model.weights={self.training_folder(Path(model.first_recipe).stem) / 'last.pt'}"
            )
        if "resnet" in model.arch:
            settings.append(f"precision={self.resnet_precision}")
        changes = [word for setting in settings for word in ("--set", setting)]
        out = self.training_folder(training.name)
        self._once(training, "train", training.recipe, "--data", self.images, "--out", out, *changes)

    def try_out(self, training: Training) -> None:
        """Train a model, and score it on the held-out images under the four extra corruptions."""
        self.train(training)
        flags = "--corruptions", ",".join(EXTRA_CORRUPTIONS), "--sample", "40000"
        self._evaluate(training, self.images / "val", "cifar10,corruptions", *flags)

    def test(self, training: Training) -> None:
        """Train a model, and score it on the test images under the 15 main corruptions."""
        self.train(training)
        self._evaluate(training, self.cifar10, "cifar10,corruptions", "--sample", "75000")

    def attack(self, training: Training) -> None:
        """Train and test a model, and add the attacks to its run."""
        self.test(training)
        self._evaluate(training, self.cifar10, *_ATTACKS)

    def analyse(self, training: Training) -> None:
        """Train and test a model, and add the Fourier heatmap and the low-pass curve to its run."""
        self.test(training)
        sizes = "--fourier-images", "400", "--low-pass-images", "2000"
        self._evaluate(training, self.cifar10, "fourier,low-pass", *sizes)

    def _evaluate(self, training: Training, images: Path, benchmarks: str, *flags: str) -> None:
        model, out = self.training_folder(training.name) / "last.pt", self.run_folder(training.name)
        data = f"cifar10={images}"
        self._once(training, "eval", model, "--data", data, "--benchmarks", benchmarks, "--out", out, *flags)

    def _once(self, training: Training, *arguments: str | Path) -> None:
        """Run a command unless it has finished for this recipe. Resuming would take a while to start."""
        # The record lies in the folder that the command writes, so deleting that folder repeats the command.
        record = Path(arguments[arguments.index("--out") + 1], "commands.txt")
        line = f"{(*map(str, arguments), training.loaded().fixed_settings())!a}\n"
        done = record.read_text(encoding="ascii") if record.exists() else ""
        if line not in done:
            benchbench(*arguments, "--quiet")
            record.write_text(done + line, encoding="ascii")


def benchbench(*arguments: str | Path) -> None:
    """Run one benchbench command. Its output is shown only if it fails."""
    words = [str(argument) for argument in arguments]
    print("benchbench", shlex.join(words), flush=True)
    # The weights depend on the number of threads, and so small a network gains little from a second one.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchbench", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"benchbench {shlex.join(words)} failed:\n{done.stderr}")
