"""What PVTv1 and CvT share: an embedding, a block, and timm's interface around a class token."""

from typing import cast

import torch
from timm.layers.drop import DropPath
from timm.layers.mlp import Mlp
from torch import Tensor, nn


class ConvEmbedding(nn.Module):
    def __init__(self, channels: int, width: int, kernel: int, stride: int, padding: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, width, kernel, stride, padding)
        self.norm = nn.LayerNorm(width)

    def forward(self, maps: Tensor) -> tuple[Tensor, tuple[int, ...]]:
        """The tokens and their grid."""
        maps = self.proj(maps)
        return self.norm(as_tokens(maps)), tuple(maps.shape[2:])


class Block(nn.Module):
    def __init__(self, width: int, attention: nn.Module, mlp: Mlp, drop_path: float, epsilon: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=epsilon)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width, eps=epsilon)
        self.mlp = mlp
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, grid: tuple[int, ...]) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens), grid))
        return cast(Tensor, tokens + self.drop_path(self.mlp(self.norm2(tokens))))


class ClassTokenNetwork(nn.Module):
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
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        self.head: nn.Module = head.to(self.norm.weight)

    def forward_features(self, images: Tensor) -> Tensor:
        """The last stage's normalised tokens, the class token first."""
        raise NotImplementedError

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        features = self.head_drop(tokens[:, 0])
        return cast(Tensor, features if pre_logits else self.head(features))

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def rising_rates(last: float, blocks: int) -> list[float]:
    return [last * block / max(blocks - 1, 1) for block in range(blocks)]


def as_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


def as_maps(tokens: Tensor, grid: tuple[int, ...]) -> Tensor:
    return torch.unflatten(tokens.transpose(1, 2), 2, grid)
