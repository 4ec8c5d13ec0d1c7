"""The overlapping embedding and convolutional FFN of Tian et al., arXiv 2204.12143."""

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from timm.layers.cond_conv2d import CondConv2d
from timm.layers.mlp import Mlp
from torch import Tensor, nn

# PVTv2's initialisation of a depthwise 3 x 3 kernel: He's, by fan-out.
_KERNEL_STD = math.sqrt(2 / 9)
_SMALL_STD = 0.02


def placed_like(weight: Tensor) -> dict[str, Any]:
    """Return the keywords that give a new layer the device and dtype of `weight`."""
    return {"device": weight.device, "dtype": weight.dtype}


class OverlappingConv(nn.Conv2d):
    """A patch embedding that also sees `overlap` pixels on each side of its patch."""

    def __init__(self, stock: nn.Conv2d, overlap: int, *, keep_function: bool) -> None:
        height, width = stock.kernel_size
        super().__init__(
            stock.in_channels,
            stock.out_channels,
            (height + 2 * overlap, width + 2 * overlap),
            stride=(height, width),
            padding=overlap,
            bias=stock.bias is not None,
            **placed_like(stock.weight),
        )
        # In a state dict, this buffer's length tells a 16 px patch with overlap 8 from a plain 32 px one.
        self.register_buffer("overlap", stock.weight.new_zeros(overlap))
        if keep_function:
            with torch.no_grad():
                self.weight.copy_(nn.functional.pad(stock.weight, [overlap] * 4))
            self.bias = stock.bias
        self.register_load_state_dict_pre_hook(_add_missing_overlap)  # type: ignore[no-untyped-call]


def _add_missing_overlap(conv: OverlappingConv, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Accept checkpoints from other code, which saves the kernel without the `overlap` buffer."""
    state_dict.setdefault(f"{prefix}overlap", conv.overlap)


@dataclass
class Grid:
    """The height and width of a token map, tracked because timm's blocks do not pass them to their MLP.

    Its methods are hooks. Unlike closures, they follow a network through deepcopy and pickle.
    """

    size: tuple[int, ...] = ()

    def from_stem(self, stem: nn.Module, inputs: Any, output: Tensor) -> None:
        """Record the size of the patch embedding's output."""
        self.size = tuple(output.shape[2:])

    def from_swin_block(self, block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Record the size of a Swin block's input."""
        self.size = tuple(inputs[0].shape[1:3])


class ConvMlp(nn.Module):
    """The base class of MLPs with a depthwise 3 x 3 convolution before the activation.

    The convolution has a bias but no norm or skip, as in PVTv2, which the paper follows.
    """

    def __init__(self, stock: Mlp, grid: Grid, prefix_tokens: int) -> None:
        super().__init__()
        self.grid, self.prefix_tokens = grid, prefix_tokens
        self.fc1, self.act, self.drop1 = stock.fc1, stock.act, stock.drop1
        self.norm, self.fc2, self.drop2 = stock.norm, stock.fc2, stock.drop2

    def convolve(self, maps: Tensor) -> Tensor:
        """Apply the depthwise convolution to N x C x H x W maps."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        """Run the MLP. Class tokens skip the convolution."""
        hidden = self.fc1(tokens)
        maps = hidden[:, self.prefix_tokens :].unflatten(1, self.grid.size).permute(0, 3, 1, 2)
        mixed = self.convolve(maps).flatten(2).transpose(1, 2)
        if self.prefix_tokens:
            mixed = torch.cat([hidden[:, : self.prefix_tokens], mixed], dim=1)
        return cast(Tensor, self.drop2(self.fc2(self.norm(self.drop1(self.act(mixed))))))


class DepthwiseMlp(ConvMlp):
    """A convolutional FFN that uses the same kernels for every image."""

    def __init__(self, stock: Mlp, grid: Grid, prefix_tokens: int, *, keep_function: bool) -> None:
        super().__init__(stock, grid, prefix_tokens)
        width = len(stock.fc1.weight)
        self.dwconv = nn.Conv2d(width, width, 3, padding=1, groups=width, **placed_like(stock.fc1.weight))
        nn.init.zeros_(cast(Tensor, self.dwconv.bias))
        if keep_function:
            nn.init.dirac_(self.dwconv.weight, groups=width)
        else:
            nn.init.normal_(self.dwconv.weight, std=_KERNEL_STD)

    def convolve(self, maps: Tensor) -> Tensor:
        """Apply the depthwise convolution."""
        return cast(Tensor, self.dwconv(maps))


class ConditionalMlp(ConvMlp):
    """A convolutional FFN that mixes its experts' kernels and biases anew for each image.

    No row of the paper reports this form. Its routing, by one sigmoid router in each block, is taken from
    the paper's noise generator.
    """

    def __init__(
        self, stock: Mlp, grid: Grid, prefix_tokens: int, experts: int, *, keep_function: bool
    ) -> None:
        super().__init__(stock, grid, prefix_tokens)
        width, place = len(stock.fc1.weight), placed_like(stock.fc1.weight)
        self.dwconv = CondConv2d(width, width, 3, padding=1, groups=width, bias=True, num_experts=experts)
        self.dwconv.to(**place)
        self.router = nn.Linear(width, experts, **place)
        nn.init.zeros_(self.dwconv.bias)
        nn.init.zeros_(self.router.bias)
        if keep_function:
            self._start_as_identity(experts)
        else:
            nn.init.trunc_normal_(self.router.weight, std=_SMALL_STD)
            # Weighted by about a half each, the experts add up to one plain kernel.
            nn.init.normal_(self.dwconv.weight, std=2 * _KERNEL_STD / math.sqrt(experts))

    @torch.no_grad()
    def _start_as_identity(self, experts: int) -> None:
        """Make the mixed kernel the identity.

        Equal experts would always get equal gradients, so they differ by noise that sums to zero.
        """
        self.router.weight.zero_()
        kernels = self.dwconv.weight.normal_(std=_SMALL_STD)
        kernels -= kernels.mean(dim=0)
        kernels.view(experts, -1, 3, 3)[:, :, 1, 1] += 2 / experts

    def convolve(self, maps: Tensor) -> Tensor:
        """Convolve each image with the experts' kernels, weighted from the mean of its hidden tokens."""
        return cast(Tensor, self.dwconv(maps, self.router(maps.mean(dim=(2, 3))).sigmoid()))
