"""The parts that the multi-stage transformers PVTv1 and CvT share."""

from typing import cast

import torch
from timm.layers.drop import DropPath
from timm.layers.mlp import Mlp
from torch import Tensor, nn


class ConvEmbedding(nn.Module):
    """A strided convolution and a LayerNorm that turn feature maps into tokens."""

    def __init__(self, channels: int, width: int, kernel: int, stride: int, padding: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, kernel, stride, padding)
        self.norm = nn.LayerNorm(width)

    def forward(self, maps: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """Return the tokens, and the height and width of their grid."""
        maps = self.proj(maps)
        return self.norm(as_tokens(maps)), tuple(maps.shape[2:])


class Block(nn.Module):
    """A pre-norm transformer block that passes the token grid's size to its attention."""

    def __init__(self, width: int, attention: nn.Module, mlp: Mlp, drop_path: float, epsilon: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=epsilon)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width, eps=epsilon)
        self.mlp = mlp
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, grid: tuple[int, ...]) -> Tensor:
        """Apply attention and then the MLP, each with a skip connection."""
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens), grid))
        return cast(Tensor, tokens + self.drop_path(self.mlp(self.norm2(tokens))))


class ClassTokenNetwork(nn.Module):
    """A base class that gives timm's classifier interface to a network that ends in a class token."""

    def _finish(self, width: int, classes: int, drop_rate: float, epsilon: float) -> None:
        """Add the head, and initialise every linear layer as DeiT does."""
        self.num_features = self.head_hidden_size = width
        self.norm = nn.LayerNorm(width, eps=epsilon)
        self.head_drop = nn.Dropout(drop_rate)
        self.reset_classifier(classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)

    def get_classifier(self) -> nn.Module:
        """Return the head."""
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the head with a new one, or with the identity if `num_classes` is 0."""
        self.num_classes = num_classes
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        self.head: nn.Module = head.to(self.norm.weight)

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the last stage's normalised tokens, with the class token first."""
        raise NotImplementedError

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        """Return the logits, or with `pre_logits` the class token's features."""
        features = self.head_drop(tokens[:, 0])
        return cast(Tensor, features if pre_logits else self.head(features))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        return self.forward_head(self.forward_features(images))


def rising_rates(last: float, blocks: int) -> list[float]:
    """Return each block's drop-path rate, rising linearly from 0 to `last`."""
    return [last * block / max(blocks - 1, 1) for block in range(blocks)]


def as_tokens(maps: Tensor) -> Tensor:
    """Reshape N x C x H x W maps into N x HW x C tokens."""
    return maps.flatten(2).transpose(1, 2)


def as_maps(tokens: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Reshape N x HW x C tokens into N x C x H x W maps, where `grid` is (H, W)."""
    return torch.unflatten(tokens.transpose(1, 2), 2, grid)
