"""RBFormer's embeddings, channel MLPs and wrappers.

A token map has the shape (batch, height, width, channels).
"""

from collections import OrderedDict

import torch
from timm.layers.drop import DropPath
from timm.layers.mlp import Mlp
from timm.models.swin_transformer import PatchMerging, window_partition, window_reverse
from torch import Tensor, nn

from benchbench._architectures.rbformer.design import STACKINGS, RBFormerConfig


def chain(**layers: nn.Module | None) -> nn.Sequential:
    """Return a Sequential of named layers, leaving out those that are None."""
    return nn.Sequential(OrderedDict((name, layer) for name, layer in layers.items() if layer is not None))


class ChannelsFirst(nn.Sequential):
    """A wrapper that runs convolutional layers on a channels-last token map."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Run the layers, and return a channels-last map."""
        planes = tokens.permute(0, 3, 1, 2)
        for layer in self:
            planes = layer(planes)
        return planes.permute(0, 2, 3, 1)


class Blockwise(nn.Module):
    """A wrapper that runs a layer separately on each square of the map."""

    def __init__(self, layer: nn.Module, side: int) -> None:
        super().__init__()
        self.layer, self.size = layer, (side, side)

    def forward(self, tokens: Tensor) -> Tensor:
        """Cut the map into squares, run the layer, and join them again."""
        blocks = self.layer(window_partition(tokens, self.size))
        merged: Tensor = window_reverse(blocks, self.size, tokens.shape[1], tokens.shape[2])
        return merged


class Residual(nn.Module):
    """A wrapper that adds a skip connection.

    Being a module, it shows in the state dict's keys, so the weights cannot load into a network without
    skips.
    """

    def __init__(self, branch: nn.Module, drop_path: float) -> None:
        super().__init__()
        self.branch, self.drop_path = branch, DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the tokens plus the branch's output."""
        change: Tensor = self.drop_path(self.branch(tokens))
        return tokens + change


class Positions(nn.Module):
    """A layer that adds a learnt position embedding."""

    def __init__(self, side: int, width: int, dropout: float) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.empty(1, side, side, width))
        self.drop = nn.Dropout(dropout)
        nn.init.normal_(self.pos_embed, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """Add the embedding, and apply dropout."""
        placed: Tensor = self.drop(tokens + self.pos_embed)
        return placed


def depthwise(width: int, *, batch_norm: bool, stride: int = 1) -> nn.Module:
    """Return a depthwise 3 x 3 convolution of a token map, with BatchNorm if asked."""
    convolution = nn.Conv2d(width, width, 3, stride, padding=1, groups=width, bias=not batch_norm)
    return ChannelsFirst(convolution, *([nn.BatchNorm2d(width)] if batch_norm else []))


def _overlapping_patches(channels: int, width: int, patch: int) -> nn.Module:
    convolution = nn.Conv2d(channels, width, 2 * patch - 1, patch, padding=patch - 1)
    return chain(proj=ChannelsFirst(convolution), norm=nn.LayerNorm(width))


def embedding(design: RBFormerConfig, channels: int, width: int) -> nn.Module:
    """Return the layer that turns an image into the first stage's tokens."""
    patch = design.patch_size
    if design.embedding == "pconv":
        return _overlapping_patches(channels, width, patch)
    stem = None
    if design.embedding == "conv":
        hidden = design.scaled(32)
        stem = ChannelsFirst(nn.Conv2d(channels, hidden, 3, padding=1, bias=False), nn.BatchNorm2d(hidden))
        channels = hidden
    # This convolution equals a linear layer on flattened patches.
    return chain(stem=stem, proj=ChannelsFirst(nn.Conv2d(channels, width, patch, patch)))


def downsampling(design: RBFormerConfig, channels: int, width: int) -> nn.Module:
    """Return the layer that halves the map between two stages."""
    if design.stacking == "cnn":
        return _overlapping_patches(channels, width, 2)
    if design.stacking == "swin":
        return PatchMerging(channels, width)
    return chain(
        proj=ChannelsFirst(nn.Conv2d(channels, width, 3, padding=1)),
        norm=nn.LayerNorm(width),
        pool=ChannelsFirst(nn.MaxPool2d(3, stride=2, padding=1)),
    )


def channel_mlp(design: RBFormerConfig, width: int) -> nn.Module:
    """Return a block's channel MLP, which the paper calls the CMLP."""
    hidden = width * STACKINGS[design.stacking].cmlp_ratio
    if design.cmlp == "ori":
        return Mlp(width, hidden, drop=design.dropout)
    return chain(
        fc1=nn.Linear(width, hidden),
        act1=nn.Hardswish(),
        depthwise=depthwise(hidden, batch_norm=design.stacking == "cnn"),
        pointwise=nn.Linear(hidden, hidden),
        act2=nn.Hardswish(),
        drop1=nn.Dropout(design.dropout),
        fc2=nn.Linear(hidden, width),
        drop2=nn.Dropout(design.dropout),
    )
