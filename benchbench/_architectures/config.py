"""What timm records about each of our architectures."""

from typing import Any

from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD


def imagenet_config(**fields: Any) -> dict[str, Any]:
    """DeiT's preprocessing, which the authors of Swin, PVT and CvT share."""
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
