"""PVTv1 (Wang et al., arXiv 2102.12122), with the state-dict keys of whai362/PVT."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from timm.layers.helpers import to_2tuple
from timm.layers.mlp import Mlp
from timm.models import build_model_with_cfg
from timm.models.pvt_v2 import Attention
from torch import Tensor, nn

from benchbench._architectures.registry import register
from benchbench._architectures.staged import (
    Block,
    ClassTokenNetwork,
    ConvEmbedding,
    as_maps,
    as_tokens,
    rising_rates,
)

# This is for the blocks and the last norm. The embeddings and the spatial reductions keep torch's 1e-5.
_EPSILON = 1e-6
_DEPTHS = {"tiny": (2, 2, 2, 2), "small": (3, 4, 6, 3), "medium": (3, 4, 18, 3), "large": (3, 8, 27, 3)}


class PvtV1(ClassTokenNetwork):
    """The first version of the Pyramid Vision Transformer."""

    def __init__(
        self,
        *,
        depths: Sequence[int],
        embed_dims: Sequence[int] = (64, 128, 320, 512),
        num_heads: Sequence[int] = (1, 2, 5, 8),
        mlp_ratios: Sequence[float] = (8, 8, 4, 4),
        sr_ratios: Sequence[int] = (8, 4, 2, 1),
        img_size: int | Sequence[int] = 224,
        patch_size: int = 4,
        in_chans: int = 3,
        num_classes: int = 1000,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if sr_ratios[-1] != 1:
            raise ValueError("the last of sr_ratios must be 1, since that stage holds the class token")
        self.grids: list[tuple[int, ...]] = []
        rates = iter(rising_rates(drop_path_rate, sum(depths)))
        grid, channels = tuple(to_2tuple(img_size)), in_chans
        stages = zip(depths, embed_dims, num_heads, mlp_ratios, sr_ratios, strict=True)
        for stage, (depth, width, heads, ratio, reduction) in enumerate(stages, 1):
            stride = patch_size if stage == 1 else 2
            grid = tuple(side // stride for side in grid)
            self.grids.append(grid)
            positions = nn.Parameter(torch.empty(1, grid[0] * grid[1] + (stage == len(depths)), width))
            blocks = (
                Block(
                    width, Attention(width, heads, reduction), Mlp(width, int(ratio * width)), rate, _EPSILON
                )
                for rate in [next(rates) for _ in range(depth)]
            )
            self.register_parameter(f"pos_embed{stage}", positions)
            self.add_module(f"patch_embed{stage}", ConvEmbedding(channels, width, stride, stride, 0))
            self.add_module(f"block{stage}", nn.ModuleList(blocks))
            channels = width
        self.cls_token = nn.Parameter(torch.empty(1, 1, channels))
        for table in self.parameters(recurse=False):
            nn.init.normal_(table, std=0.02)
        self._finish(channels, num_classes, drop_rate, _EPSILON)

    def no_weight_decay(self) -> set[str]:
        """Return the parameters not to decay. The authors do decay the position embeddings."""
        return {"cls_token"}

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last stage's normalised tokens, with the class token first."""
        maps = images
        for stage, own_grid in enumerate(self.grids, 1):
            is_last = stage == len(self.grids)
            tokens, grid = getattr(self, f"patch_embed{stage}")(maps)
            if is_last:
                tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
            tokens = tokens + _resized(getattr(self, f"pos_embed{stage}"), own_grid, grid)
            for block in getattr(self, f"block{stage}"):
                tokens = block(tokens, grid)
            if not is_last:
                maps = as_maps(tokens, grid)
        return cast(Tensor, self.norm(tokens))


def _resized(positions: Tensor, grid: tuple[int, ...], new_grid: tuple[int, ...]) -> Tensor:
    """Resize position embeddings bilinearly, as the authors' network does for another input size."""
    if grid == new_grid:
        return positions
    prefix = positions.shape[1] - grid[0] * grid[1]
    maps = nn.functional.interpolate(as_maps(positions[:, prefix:], grid), new_grid, mode="bilinear")
    return torch.cat([positions[:, :prefix], as_tokens(maps)], dim=1)


def _adapted(released: dict[str, Any], network: PvtV1) -> dict[str, Tensor]:
    """Return the released weights, resized for the input size that the network was built for."""
    state = dict(released.get("model", released))
    for stage, grid in enumerate(network.grids, 1):
        positions = state[f"pos_embed{stage}"]
        if positions.shape != getattr(network, f"pos_embed{stage}").shape:
            side = int(positions.shape[1] ** 0.5)
            state[f"pos_embed{stage}"] = _resized(positions, (side, side), grid)
    return state


for _size, _depths in _DEPTHS.items():
    register(
        f"pvt_v1_{_size}.in1k",
        partial(build_model_with_cfg, PvtV1, pretrained_filter_fn=_adapted, depths=_depths),
        url=f"https://github.com/whai362/PVT/releases/download/v2/pvt_{_size}.pth",
        first_conv="patch_embed1.proj",
        fixed_input_size=True,
    )
