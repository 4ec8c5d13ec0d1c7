"""Tiny stand-ins for the files that the manual's examples name. Each class is a colour."""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import benchbench
from tests.support.paths import REPOSITORY
from tests.support.samples import C_NAMES, WNIDS, save

COLOURS = [(200, 70, 70), (70, 200, 70), (70, 70, 200), (200, 200, 70)]
PARTS = ["dent", "ok", "scratch"]
CIFAR = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
# Goldfish, great white shark, hammerhead and goldfinch, which are in ImageNet-R too.
LABELS = [1, 2, 4, 11]
MEAN, STD = 0.5, 0.25


def picture(colour, number, side):
    """Return a flat image of that colour, in a shade of its own for each number."""
    shade = np.array([number % 5, number // 5 % 5, number // 25]) * 2
    return Image.new("RGB", (side, side), tuple(int(value) for value in COLOURS[colour % 4] + shade))


def fitted(arch, labels, outputs, side, seed=0):
    """Return random weights, with a head that gives each colour its label."""
    torch.manual_seed(seed)
    model = benchbench.create_model(arch, num_classes=outputs).eval()
    images = (
        torch.stack([to_tensor(picture(colour, 0, side)) for colour in range(len(labels))]) - MEAN
    ) / STD
    head = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    seen = []
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(images)
        centre = seen[0].mean(0)
        directions = seen[0] - centre
        head.weight.zero_()
        head.bias.fill_(-10)
        head.weight[labels] = 5 * directions / directions.square().sum(1, keepdim=True)
        head.bias[labels] = -head.weight[labels] @ centre
    return model


def save_imagenet_model(path, seed=0, **facts):
    weights = fitted("test_resnet", LABELS, 1000, 224, seed).state_dict()
    stated = {"arch": "test_resnet", "mean": [MEAN] * 3, "std": [STD] * 3, "interpolation": "bilinear"}
    Path(path).parent.mkdir(exist_ok=True)
    torch.save({"model": weights, "img_size": 224, **stated, **facts}, path)


def own_model():
    return fitted("cifar_resnet8", [0, 1, 2], 3, 96)


def write_official_sets():
    for colour, label in enumerate(LABELS):
        name = f"{WNIDS[label]}/ILSVRC2012_val_{100 + colour:08d}.JPEG"
        save(f"val/{name}", picture(colour, 0, 256))
        save(f"imagenet-r/{WNIDS[label]}/art_0.jpg", picture(colour, 1, 256))
        for corruption in C_NAMES if colour < 2 else ():
            for severity in range(1, 6):
                save(f"ImageNet-C/{corruption}/{severity}/{name}", picture(colour, severity, 224))
    save(f"birds/{WNIDS[LABELS[3]]}/0.png", picture(3, 0, 256))
    shutil.copytree("val", "DATA/imagenet")
    shutil.copytree("ImageNet-C", "DATA/imagenet-c")
    for label, name in enumerate(CIFAR):
        for number, split in enumerate(["train", "train", "test"]):
            save(f"cifar10/{split}/{name}/{number}.png", picture(label, 3 * label + number, 32))


def write_own_sets():
    table = ["file,defect"]
    for label, name in enumerate(PARTS):
        for number in range(8):
            # The model is wrong about one image, so that its accuracy says something.
            image = picture(1 if (label, number) == (0, 7) else label, 8 * label + number, 96)
            save(f"data/val/{name}/{number}.png", image)
            save(f"photos/{name[0]}{number}.png", image)
            table.append(f"{name[0]}{number}.png,{name}")
            save(f"data/night/{name}/{number}.png", picture(label, 30 + number, 96))
            save(f"data/train/{name}/{number}.png", picture(label, 60 + number, 96))
    Path("labels.csv").write_text("\n".join(table))
    cameras = zip(table, ["camera", *["old", "new"] * 12], strict=True)
    Path("cameras.csv").write_text("\n".join(map(",".join, cameras)))
    Path("classes.txt").write_text("\n".join(PARTS))


def write_all():
    """Write the data, the checkpoints and the earlier runs into the working folder."""
    write_official_sets()
    write_own_sets()
    torch.save({"model": own_model().state_dict(), "epoch": 3}, "best.pt")
    for seed, name in enumerate(["model", "deit", "deit-ant"]):
        save_imagenet_model(f"{name}.pt", seed)
    for epoch in (1, 2):
        save_imagenet_model(f"checkpoints/epoch{epoch}.pt", epoch, epoch=epoch)
    benchbench.evaluate("model.pt", data_root="DATA", quick=True, out="runs/old")
    for seed, name in enumerate(["base-1", "base-2", "ant-1", "ant-2"]):
        save_imagenet_model("seed.pt", seed)
        benchbench.evaluate("seed.pt", {"imagenet": "val"}, name=name, out=f"seeds/{name}")
    shutil.copy(REPOSITORY / "docs/examples/plugin.py", ".")
    shutil.copytree(REPOSITORY / "leaderboard/published", "leaderboard/published")
    Path("leaderboard/measured").mkdir()
