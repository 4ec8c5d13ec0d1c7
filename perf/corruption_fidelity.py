"""Our corruptions against files and statistics that the original functions made, after the JPEG save.

    python perf/corruption_fidelity.py TEST_DATA [--seed N] [--no-model]

TEST_DATA is the folder of real images that docs/architecture.md describes. ResNet-18 takes some minutes.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from torchvision import transforms

from benchbench._manifests import imagenet_indices, read_manifest
from benchbench._perturb.corruptions import NAMES, SEVERITIES, corrupt
from benchbench._perturb.seeds import seed_for

DETERMINISTIC = {"defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}
DETERMINISTIC |= {"gaussian_blur", "saturate"}
# In percent: how far two draws of the original lie apart, at most.
NOISE = {"elastic_transform": 6, "frost": 6, "fog": 3, "motion_blur": 3}
RELEASED = "expected/released-defocus_blur-1-val_00000293.jpeg", "n01440764/ILSVRC2012_val_00000293.JPEG"


def gap(pixels: torch.Tensor, file: Path) -> float:
    return float(np.abs(pixels.numpy().astype(int) - np.asarray(Image.open(file))).mean())


def statistics(pixels: torch.Tensor, clean: torch.Tensor) -> dict[str, float]:
    values = pixels.float()
    roughness = (values.diff(dim=1).abs().mean() + values.diff(dim=2).abs().mean()) / 2
    return {"distance": float((values - clean).abs().mean()), "roughness": float(roughness)}


@torch.inference_mode()
def top1(model: torch.nn.Module, pixels: torch.Tensor, labels: torch.Tensor) -> float:
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    logits = torch.cat([model(normalise(part.permute(0, 3, 1, 2) / 255)) for part in pixels.split(8)])
    return 100 * float((logits.argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-model", action="store_true")
    options = parser.parse_args()

    files = sorted(options.data.glob("imagenet-val/*/*"))
    ids = [f"{file.parent.name}/{file.name}" for file in files]
    labels = torch.tensor([imagenet_indices()[file.parent.name] for file in files])
    crop = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    clean = torch.from_numpy(np.stack([crop(Image.open(file).convert("RGB")) for file in files]))
    model = None if options.no_model else timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    expected = pd.read_csv(options.data / "expected/corruption-statistics.csv")
    expected = expected.groupby(["corruption", "severity"]).mean()

    print("| Corruption | Pixels | Distance, % | Roughness, % | Allowed, % | Top-1 | Original's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    accuracies = {}
    for name in NAMES:
        rows = []
        for severity in SEVERITIES:
            seeds = [seed_for(options.seed, image, f"{name}/{severity}") for image in ids]
            pixels = corrupt(clean, name, severity, seeds)
            made = [options.data / f"imagenet-c/{name}/{severity}/{image}" for image in ids]
            gaps = [gap(image, file) for image, file in zip(pixels, made, strict=True) if file.exists()]
            accuracy = top1(model, pixels, labels) if model else np.nan
            rows.append({"gap": np.mean(gaps), "top1": accuracy, **statistics(pixels, clean)})
        ours, theirs = pd.DataFrame(rows, index=SEVERITIES), expected.loc[name]
        accuracies[name] = ours["top1"].mean(), theirs["top1"].mean()
        worst = [max(100 * (ours[key] / theirs[key] - 1), key=abs) for key in ("distance", "roughness")]
        is_fixed = name in DETERMINISTIC
        cells = [f"`{name}`", f"{ours['gap'].max():.2f}" if is_fixed else "", *(f"{x:+.1f}" for x in worst)]
        cells += ["" if is_fixed else str(3 * NOISE.get(name, 1)), *(f"{x:.1f}" for x in accuracies[name])]
        print(f"| {' | '.join(cells)} |", flush=True)
    means = np.mean([accuracies[name] for name in read_manifest("imagenet-c").scored_corruptions], axis=0)
    print(f"| **The 75 conditions** | | | | | {means[0]:.2f} | {means[1]:.2f} |")
    blurred = corrupt(clean[[ids.index(RELEASED[1])]], "defocus_blur", 1, [0])[0]
    print(f"\ndefocus_blur/1 against the released file: {gap(blurred, options.data / RELEASED[0]):.2f}")


if __name__ == "__main__":
    main()
