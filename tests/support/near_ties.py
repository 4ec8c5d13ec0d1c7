"""Small networks on whose noise images plain fp16 changes some predictions, and a plain loop for them."""

import numpy as np
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from benchbench import evaluate
from tests.support.samples import UNNORMALISED, save

SIDE, CLASSES = 8, 10
STATED = {**UNNORMALISED, "input_size": SIDE, "interpolation": "bilinear", "channels": "rgb"}
STATED |= {"preprocess": "none", "device": "cpu", "quiet": True, "batch_size": 32}


def images(count):
    return np.random.default_rng(0).integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)


def as_floats(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def _with_spread_logits(network, head):
    """Make every class about as likely as any other, with logits of the usual size."""
    with torch.no_grad():
        logits = network.eval()(as_floats(images(200)))
        scale = 3 / logits.std(0)
        head.bias.sub_(logits.mean(0)).mul_(scale)
        head.weight.mul_(scale[:, None])
    return network


def cnn(classes=CLASSES):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [
            layer
            for before, after in ((3, 16), (16, 32))
            for layer in (nn.Conv2d(before, after, 3, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        ]
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes))
    return _with_spread_logits(network, network[-1])


def vit(classes=CLASSES):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = VisionTransformer(SIDE, 4, num_classes=classes, embed_dim=16, depth=2, num_heads=2)
    return _with_spread_logits(network, network.head)


def logits_of(network, pixels, dtype=None):
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype is not None):
        return network(as_floats(pixels)).float()


def as_folders(pixels, names=None, folder="own"):
    """Deal the images to the classes in turn, and return their labels among `names`."""
    names = names or [f"class{label}" for label in range(CLASSES)]
    for number, image in enumerate(pixels):
        save(f"{folder}/{names[number % len(names)]}/{number:05d}.png", Image.fromarray(image))
    return torch.arange(len(pixels)) % len(names)


def run(network, data=None, **options):
    options = {"out": "run", "precision": "fp16-checked", **STATED, **options}
    return evaluate(network, data or {"custom": "own"}, **options)


def rows_of(result, benchmark="custom"):
    """Return the rows in the order of `images`."""
    rows = result.predictions(benchmark)
    return rows.sort_values("image", key=lambda ids: ids.astype(str).str[-9:]).reset_index(drop=True)


def outcomes(logits, labels):
    """Return each image's prediction, and whether its label is among the top five."""
    return logits.argmax(1).tolist(), (logits.topk(5).indices == labels[:, None]).any(1).tolist()


def stored_outcomes(result):
    rows = rows_of(result)
    return rows["prediction"].tolist(), (rows["rank"] <= 5).tolist()
