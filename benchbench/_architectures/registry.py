"""Registration of our architectures with timm."""

from collections.abc import Callable
from typing import Any

from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import generate_default_cfgs, register_model
from torch import nn

# This is DeiT's preprocessing, which Swin, PVT and CvT share.
_IMAGENET = {
    "num_classes": 1000,
    "input_size": (3, 224, 224),
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "classifier": "head",
}
CIFAR10: dict[str, Any] = {"num_classes": 10, "input_size": (3, 32, 32), "crop_pct": 1.0}

default_cfgs: dict[str, Any] = {}
"""timm looks for this name in the module of each function that it registers."""


def register(tagged_name: str, build: Callable[..., nn.Module], **config: Any) -> None:
    """Register NAME[.TAG], which `build(name, pretrained, **arguments)` builds.

    `config` holds the fields of its `pretrained_cfg` that differ from ImageNet's.
    """
    name = tagged_name.partition(".")[0]

    def create(pretrained: bool = False, **arguments: Any) -> nn.Module:
        return build(name, pretrained, **arguments)

    create.__name__ = name
    default_cfgs.update(generate_default_cfgs({tagged_name: _IMAGENET | config}))
    register_model(create)
