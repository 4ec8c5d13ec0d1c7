"""The default `pretrained_cfg` of our architectures."""

from typing import Any

from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD


def imagenet_config(**fields: Any) -> dict[str, Any]:
    """Return a timm config with DeiT's preprocessing, which Swin, PVT and CvT share, updated by `fields`."""
    return {
        "num_classes": 1000,
        "input_size": (3, 224, 224),
        "mean": IMAGENET_DEFAULT_MEAN,
        "std": IMAGENET_DEFAULT_STD,
        "interpolation": "bicubic",
        "crop_pct": 0.875,
        "classifier": "head",
        **fields,
    }
