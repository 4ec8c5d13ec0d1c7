"""The token mixers of the ViT and VMLP families. Each takes and returns a token map."""

import torch
from timm.layers.mlp import Mlp
from timm.models.swin_transformer import WindowAttention, window_partition, window_reverse
from torch import Tensor, nn
from torch.nn import functional

from benchbench._architectures.rbformer.design import RBFormerConfig, StagePlan
from benchbench._architectures.rbformer.layers import Blockwise, chain, depthwise


class Attention(nn.Module):
    """Self-attention over a token map.

    The `conv` form first gives queries, keys and values a depthwise convolution.
    """

    def __init__(self, design: RBFormerConfig, stage: StagePlan) -> None:
        super().__init__()
        self.heads, width = stage.heads, stage.width
        self.query, self.key, self.value = (
            chain(
                depthwise=depthwise(width, batch_norm=True, stride=stride)
                if design.mixer == "conv"
                else None,
                linear=nn.Linear(width, width, bias=False),
            )
            for stride in (1, design.key_stride, design.key_stride)
        )
        self.proj, self.drop = nn.Linear(width, width), nn.Dropout(design.dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """Attend over the whole map."""
        query, key, value = (
            projection(tokens).flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        mixed: Tensor = self.drop(self.proj(attended.transpose(1, 2).reshape(tokens.shape)))
        return mixed


class WindowedAttention(nn.Module):
    """Swin's attention within windows, which are moved by `shift` tokens."""

    mask: Tensor | None

    def __init__(self, stage: StagePlan, window: int, shift: int, dropout: float) -> None:
        super().__init__()
        self.size, self.shift = (window, window), shift
        self.attention = WindowAttention(
            stage.width, stage.heads, window_size=window, qkv_bias=False, proj_drop=dropout
        )
        self.register_buffer("mask", self._seams(stage.side) if shift else None, persistent=False)

    def _seams(self, side: int) -> Tensor:
        """Return the mask between tokens that share a window only because the roll wrapped them around."""
        wrapped = (torch.arange(side) >= side - self.shift).long()
        regions = window_partition((2 * wrapped[:, None] + wrapped)[None, :, :, None], self.size).flatten(1)
        return torch.where(regions[:, None] == regions[:, :, None], 0.0, -torch.inf)

    def forward(self, tokens: Tensor) -> Tensor:
        """Attend within each window."""
        if self.shift:
            tokens = tokens.roll((-self.shift, -self.shift), (1, 2))
        windows = self.attention(window_partition(tokens, self.size).flatten(1, 2), self.mask)
        tokens = window_reverse(windows, self.size, tokens.shape[1], tokens.shape[2])
        return tokens.roll((self.shift, self.shift), (1, 2)) if self.shift else tokens


class TokenMlp(nn.Module):
    """An MLP that mixes across tokens, separately for each channel, as in MLP-Mixer."""

    def __init__(self, side: int, dropout: float) -> None:
        super().__init__()
        self.mlp = Mlp(side**2, 4 * side**2, drop=dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        """Mix all the tokens of the map."""
        mixed: Tensor = self.mlp(tokens.flatten(1, 2).transpose(1, 2))
        return mixed.transpose(1, 2).reshape(tokens.shape)


class WindowedMlp(nn.Module):
    """A token MLP that works within windows.

    An MLP cannot mask the seams that a roll would leave, so its windows shift by padding with zeros.
    """

    def __init__(self, window: int, shift: int, dropout: float) -> None:
        super().__init__()
        self.before, self.after = (window - shift) % window, shift
        self.windows = Blockwise(TokenMlp(window, dropout), window)

    def forward(self, tokens: Tensor) -> Tensor:
        """Mix the tokens within each window."""
        inside = slice(self.before, self.before + tokens.shape[1])
        mixed: Tensor = self.windows(functional.pad(tokens, (0, 0, *(self.before, self.after) * 2)))
        return mixed[:, inside, inside]


def token_mixer(design: RBFormerConfig, stage: StagePlan, index: int) -> nn.Module:
    """Return the token mixer for the stage's block number `index`, counted from 0."""
    if design.mixer == "window":
        window = min(design.window_size, stage.side)
        shift = window // 2 if index % 2 and window < stage.side else 0
        if design.family == "vit":
            return WindowedAttention(stage, window, shift, design.dropout)
        return WindowedMlp(window, shift, design.dropout)
    if design.family == "vit":
        return Attention(design, stage)
    if design.mixer == "ori":
        return TokenMlp(stage.block_side, design.dropout)
    return chain(
        depthwise=depthwise(stage.width, batch_norm=False),
        pointwise=nn.Linear(stage.width, stage.width),
        drop=nn.Dropout(design.dropout),
    )
