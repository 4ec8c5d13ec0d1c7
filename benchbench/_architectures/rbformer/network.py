"""The RBFormer network, assembled from its parts, and its names in timm."""

from functools import partial
from itertools import product
from typing import Any

from timm.models import build_model_with_cfg
from torch import Tensor, nn

from benchbench._architectures.rbformer import layers
from benchbench._architectures.rbformer.design import (
    PRESETS,
    ROWS,
    Parts,
    RBFormerConfig,
    StagePlan,
    rate,
    resolve_config,
)
from benchbench._architectures.rbformer.layers import chain
from benchbench._architectures.rbformer.mixers import token_mixer
from benchbench._architectures.registry import CIFAR10, register
from benchbench._architectures.staged import rising_rates
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warn


def _block(design: RBFormerConfig, stage: StagePlan, index: int, drop_path: float) -> nn.Module:
    def wrapped(layer: nn.Module) -> nn.Module:
        # Cut inside the skip, so that drop path still drops whole images.
        if stage.block_side < stage.side:
            layer = layers.Blockwise(layer, stage.block_side)
        branch = chain(norm=nn.LayerNorm(stage.width) if design.norm else None, layer=layer)
        return layers.Residual(branch, drop_path) if design.skip else branch

    return chain(
        mixer=wrapped(token_mixer(design, stage, index)),
        cmlp=None if design.cmlp == "none" else wrapped(layers.channel_mlp(design, stage.width)),
    )


def _stages(design: RBFormerConfig, channels: int, drop_path_rate: float) -> nn.Sequential:
    drop_paths = iter(rising_rates(drop_path_rate, sum(design.depths)))
    has_positions = design.stacking in ("orivit", "imagepy")
    stages = nn.Sequential()
    for level, stage in enumerate(design.stages):
        entry = layers.downsampling if level else layers.embedding
        blocks = [_block(design, stage, index, next(drop_paths)) for index in range(stage.depth)]
        stages.append(
            chain(
                entry=entry(design, channels, stage.width),
                positions=layers.Positions(stage.side, stage.width, design.dropout)
                if has_positions
                else None,
                blocks=nn.Sequential(*blocks),
            )
        )
        channels = stage.width
    return stages


class RBFormer(nn.Module):
    """Any member of the RBFormer family, with timm's classifier interface."""

    output_fmt = "NHWC"

    def __init__(
        self,
        design: RBFormerConfig,
        num_classes: int,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float | None = None,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if rate("drop_path_rate", drop_path_rate) and not design.skip:
            warn("This RBFormer has no skips, so drop_path_rate has no effect.")
        self.design, self.in_chans = design, in_chans
        self.num_features = self.head_hidden_size = width = design.stages[-1].width
        self.stages = _stages(design, in_chans, drop_path_rate)
        self.pre_logits = chain(
            norm=None if design.stacking == "cnn" else nn.LayerNorm(width),
            fc=nn.Linear(width, width) if design.stacking == "orivit" else None,
            act=nn.GELU() if design.stacking == "orivit" else None,
            drop=nn.Dropout(design.dropout if drop_rate is None else rate("drop_rate", drop_rate)),
        )
        self.reset_classifier(num_classes, global_pool)

    def no_weight_decay(self) -> set[str]:
        """Return the names of the position parameters, which timm's optimisers should not decay."""
        positional = ("pos_embed", "relative_position_bias_table")
        return {name for name, _ in self.named_parameters() if name.endswith(positional)}

    def get_classifier(self) -> nn.Module:
        """Return the head."""
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the head with a new one, or with the identity if `num_classes` is 0."""
        if global_pool not in (None, "avg", ""):
            raise BenchbenchError(f"RBFormer's global_pool must be 'avg' or '', not {global_pool!r}.")
        if global_pool is not None:
            self.global_pool = global_pool
        self.num_classes = num_classes
        like = next(self.parameters())
        self.head: nn.Module = (
            nn.Linear(self.num_features, num_classes, device=like.device, dtype=like.dtype)
            if num_classes
            else nn.Identity()
        )

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last stage's map, as (batch, height, width, channels)."""
        side = self.design.img_size
        if images.shape[-2:] != (side, side):
            raise BenchbenchError(
                f"This RBFormer is built for {side} x {side} px, not {images.shape[-2]} x "
                f"{images.shape[-1]}. Resize the images, or build it with another img_size."
            )
        features: Tensor = self.stages(images.permute(0, 2, 3, 1))
        return features

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        """Return the logits, or with `pre_logits` the features that the head would take."""
        hidden: Tensor = self.pre_logits(features.mean((1, 2)) if self.global_pool else features)
        return hidden if pre_logits else self.head(hidden)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        return self.forward_head(self.forward_features(images))


_DATA: dict[int, dict[str, Any]] = {
    32: {**CIFAR10, "mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.2435, 0.2616)},
    224: {},
}
_VARIANTS = PRESETS | ROWS
_TIMM_KEYWORDS = (
    *("pretrained_cfg", "pretrained_cfg_overlay", "pretrained_strict", "cache_dir"),
    *("num_classes", "in_chans", "global_pool", "drop_rate", "drop_path_rate"),
)


def _build(family: str, parts: Parts, size: int, name: str, pretrained: bool, **keywords: Any) -> nn.Module:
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


def _register(family: str, variant: str, size: int) -> str:
    name = f"rbformer_{family}_{variant}_{size}"
    register(name, partial(_build, family, _VARIANTS[variant], size), **_DATA[size], fixed_input_size=True)
    return name


NAMES = {
    size: tuple(_register(family, variant, size) for family, variant in product(("vit", "vmlp"), _VARIANTS))
    for size in _DATA
}
"""The 64 registered names for each image size."""
