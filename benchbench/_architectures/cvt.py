"""CvT (Wu et al., arXiv 2103.15808), with the state-dict keys of microsoft/CvT."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from timm.layers.activations import QuickGELU
from timm.layers.mlp import Mlp
from timm.models import build_model_with_cfg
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

_EPSILON = 1e-5
# Kernel, stride and padding.
_STEM, _BETWEEN_STAGES = (7, 4, 2), (3, 2, 1)


def _depthwise(width: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(width, width, 3, stride, padding=1, groups=width, bias=False)
    return nn.Sequential(OrderedDict[str, nn.Module](conv=conv, bn=nn.BatchNorm2d(width)))


class ConvAttention(nn.Module):
    """Attention whose queries, keys and values come from depthwise convolutions."""

    def __init__(self, width: int, heads: int, prefix_tokens: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.heads, self.prefix_tokens = heads, prefix_tokens
        # The authors scale by the whole width, not by that of a head.
        self.scale = width**-0.5
        self.conv_proj_q, self.conv_proj_k, self.conv_proj_v = (_depthwise(width, step) for step in (1, 2, 2))
        self.proj_q, self.proj_k, self.proj_v, self.proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, tokens: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Attend over the tokens, which form a map of size `grid` after any class token."""
        prefix, maps = tokens[:, : self.prefix_tokens], as_maps(tokens[:, self.prefix_tokens :], grid)

        def by_head(conv: nn.Module, linear: nn.Module) -> Tensor:
            projected: Tensor = linear(torch.cat([prefix, as_tokens(conv(maps))], dim=1))
            return torch.unflatten(projected, 2, (self.heads, -1)).transpose(1, 2)

        mixed = nn.functional.scaled_dot_product_attention(
            by_head(self.conv_proj_q, self.proj_q),
            by_head(self.conv_proj_k, self.proj_k),
            by_head(self.conv_proj_v, self.proj_v),
            scale=self.scale,
        )
        return cast(Tensor, self.proj(mixed.transpose(1, 2).flatten(2)))


class Stage(nn.Module):
    """One of CvT's convolutional embeddings and the blocks that follow it."""

    def __init__(
        self, embedding: ConvEmbedding, heads: int, mlp_ratio: float, rates: list[float], *, is_last: bool
    ) -> None:
        super().__init__()
        width, self.prefix_tokens = embedding.proj.out_channels, int(is_last)
        self.patch_embed = embedding
        if is_last:
            self.cls_token = nn.Parameter(torch.empty(1, 1, width))
            nn.init.normal_(self.cls_token, std=0.02)
        self.blocks = nn.ModuleList()
        for rate in rates:
            attention = ConvAttention(width, heads, self.prefix_tokens)
            # QuickGELU is the authors' activation. transformers' CvT differs from them here.
            mlp = Mlp(width, int(mlp_ratio * width), act_layer=QuickGELU)
            self.blocks.append(Block(width, attention, mlp, rate, _EPSILON))

    def forward(self, maps: Tensor) -> Tensor:
        """Return tokens from the last stage, and feature maps from the others."""
        tokens, grid = self.patch_embed(maps)
        if self.prefix_tokens:
            tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        for block in self.blocks:
            tokens = block(tokens, grid)
        return cast(Tensor, tokens) if self.prefix_tokens else as_maps(tokens, grid)


class Cvt(ClassTokenNetwork):
    """The Convolutional vision Transformer. The defaults give CvT-13."""

    def __init__(
        self,
        *,
        depths: Sequence[int] = (1, 2, 10),
        embed_dims: Sequence[int] = (64, 192, 384),
        num_heads: Sequence[int] = (1, 3, 6),
        mlp_ratio: float = 4,
        in_chans: int = 3,
        num_classes: int = 1000,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        channels = in_chans
        for stage, (depth, width, heads) in enumerate(zip(depths, embed_dims, num_heads, strict=True)):
            is_last = stage == len(depths) - 1
            embedding = ConvEmbedding(channels, width, *(_BETWEEN_STAGES if stage else _STEM))
            # The authors drop paths in the last stage alone.
            rates = rising_rates(drop_path_rate if is_last else 0.0, depth)
            self.add_module(f"stage{stage}", Stage(embedding, heads, mlp_ratio, rates, is_last=is_last))
            channels = width
        self._finish(channels, num_classes, drop_rate, _EPSILON)

    @property
    def stages(self) -> list[Stage]:
        """The stages in order."""
        return [child for child in self.children() if isinstance(child, Stage)]

    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that timm's optimisers should not decay."""
        return {f"stage{len(self.stages) - 1}.cls_token"}

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last stage's normalised tokens, with the class token first."""
        features = images
        for stage in self.stages:
            features = stage(features)
        return cast(Tensor, self.norm(features))


register("cvt_13.in1k", partial(build_model_with_cfg, Cvt), first_conv="stage0.patch_embed.proj")
