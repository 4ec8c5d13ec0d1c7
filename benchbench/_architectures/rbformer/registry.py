"""Registration of every RBFormer name with timm."""

from itertools import product
from typing import Any

from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, register_model
from torch import nn

from benchbench._architectures.rbformer.design import PRESETS, ROWS
from benchbench._architectures.rbformer.keywords import resolve_config
from benchbench._architectures.rbformer.network import RBFormer

_DATA: dict[int, dict[str, Any]] = {
    32: {
        "num_classes": 10,
        "mean": (0.4914, 0.4822, 0.4465),
        "std": (0.247, 0.2435, 0.2616),
        "crop_pct": 1.0,
    },
    224: {"num_classes": 1000, "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD, "crop_pct": 0.875},
}
_VARIANTS = PRESETS | ROWS
_TIMM_KEYWORDS = (
    *("pretrained_cfg", "pretrained_cfg_overlay", "pretrained_strict", "cache_dir"),
    *("num_classes", "in_chans", "global_pool", "drop_rate", "drop_path_rate"),
)

default_cfgs: dict[str, dict[str, Any]] = {}
"""timm looks for this name in the module of each function that it registers."""


def _register(family: str, variant: str, size: int) -> str:
    name, parts = f"rbformer_{family}_{variant}_{size}", _VARIANTS[variant]

    def create(pretrained: bool = False, **keywords: Any) -> nn.Module:
        usual = {key: keywords.pop(key) for key in _TIMM_KEYWORDS if key in keywords}
        design = resolve_config(family, parts, size, keywords)
        model: Any = build_model_with_cfg(
            RBFormer, name, pretrained, design=design, kwargs_filter=("img_size",), **usual
        )
        model.pretrained_cfg["input_size"] = (model.in_chans, design.img_size, design.img_size)
        model.pretrained_cfg["first_conv"] = next(
            path for path, module in model.named_modules() if isinstance(module, nn.Conv2d)
        )
        network: nn.Module = model
        return network

    create.__name__ = name
    default_cfgs[name] = _DATA[size] | {
        "input_size": (3, size, size),
        "fixed_input_size": True,
        "interpolation": "bicubic",
        "classifier": "head",
    }
    register_model(create)
    return name


NAMES = {
    size: tuple(_register(family, variant, size) for family, variant in product(("vit", "vmlp"), _VARIANTS))
    for size in _DATA
}
"""The 64 registered names for each image size."""
