"""--group-by against a plain loop with pandas, through Python and as a whole process, in turns.

python -m perf.groups --data TEST_DATA [--images 500,5000] [--rounds 3]

The model is the CIFAR-10 ResNet-20 of TEST_DATA. Its test images become files under a metadata.csv in
Waterbirds' form, which lists as many training images again.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from perf.ratios import median_and_range

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STATED = {"mean": MEAN, "std": STD, "input_size": 32, "channels": "rgb", "interpolation": "bilinear"}
FLAGS = [
    f"--{key.replace('_', '-')}={str(value).strip('()').replace(' ', '')}" for key, value in STATED.items()
]


class Listed(Dataset[torch.Tensor]):
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.files[index]).convert("RGB"))


@torch.inference_mode()
def plain_loop(model: torch.nn.Module, folder: Path) -> float:
    table = pd.read_csv(folder / "metadata.csv")
    test = table[table.split == 2]
    batches = DataLoader(Listed([folder / name for name in test.img_filename]), 128)
    correct = test.y == torch.cat([model(batch).argmax(1) for batch in batches]).numpy()
    groups, counts = (
        correct.groupby([test.y, test.place]).mean(),
        table[table.split == 0].groupby(["y", "place"]).size(),
    )
    assert 0 < (groups * counts).sum() / counts.sum() <= 1
    return 100 * groups.min()


def write_set(folder: Path, data: Path, images: int) -> Path:
    rows = pd.read_parquet(next((data / "cifar10").rglob("test*.parquet")))[:images]
    lines = ["img_id,img_filename,y,split,place"]
    for number, (image, label) in enumerate(zip(rows.img, rows.label, strict=True)):
        (folder / (species := f"kind{label}-{number % 3}")).mkdir(parents=True, exist_ok=True)
        (folder / species / f"{number}.png").write_bytes(image["bytes"])
        for split, prefix in ((2, ""), (int(number % 10 == 0), "other")):
            lines.append(f"{len(lines)},{species}/{prefix}{number}.png,{label},{split},{number // 7 % 2}")
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


def process(*arguments: object) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def row(name: str, plain: Callable[[], float], ours: Callable[[], float], rounds: int) -> str:
    seconds: dict[Callable[[], float], list[float]] = {plain: [], ours: []}
    worst = {}
    for number in range(rounds):
        for run in list(seconds)[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            worst[run] = run()
            seconds[run].append(time.perf_counter() - started)
    medians = " | ".join(f"{statistics.median(spent):.2f}" for spent in seconds.values())
    ratios = [mine / theirs for theirs, mine in zip(*seconds.values(), strict=True)]
    return f"| {name} | {medians} | {median_and_range(ratios)} | {worst[plain]:.2f}, {worst[ours]:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--images", default="500,5000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plain", type=Path, help="Be the plain script, with this saved model.")
    arguments = parser.parse_args()
    if arguments.plain:
        print(plain_loop(torch.load(arguments.plain, weights_only=False).eval(), arguments.data))
        return

    import benchbench

    weights = next(arguments.data.rglob("resnet20-12fca82f.th"))
    model = benchbench.load_model(weights).network.eval()

    def call(folder: Path) -> float:
        result = benchbench.evaluate(
            model, {"custom": folder}, group_by="place", out=False, quiet=True, **STATED
        )
        return result.to_dict()["custom/worst_group"]

    def command(folder: Path) -> float:
        out = tempfile.mkdtemp(dir=folder.parent)
        process(
            "benchbench",
            "eval",
            weights,
            f"--data=custom={folder}",
            "--group-by=place",
            f"--out={out}",
            *FLAGS,
        )
        return benchbench.load_result(out).to_dict()["custom/worst_group"]

    def script(folder: Path) -> float:
        return float(process("perf.groups", "--data", folder, "--plain", folder.parent / "model.pt"))

    print("| Run | Plain, s | Ours, s | Ours / plain | Worst group |\n|---|--:|--:|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(torch.fx.symbolic_trace(model), f"{scratch}/model.pt")  # It loads with torch alone.
        for images in map(int, arguments.images.split(",")):
            folder = write_set(Path(scratch, str(images)), arguments.data, images)
            for name, plain, ours in (
                ("Python", partial(plain_loop, model), call),
                ("Command", script, command),
            ):
                runs = partial(plain, folder), partial(ours, folder)
                print(row(f"{name}, {images:,} images", *runs, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
