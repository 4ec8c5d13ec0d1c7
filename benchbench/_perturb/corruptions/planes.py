"""Between uint8 N x H x W x 3 and the float32 N x 3 x H x W, from 0 to 255, that most operations use."""

import torch
from torch import Tensor

# Keeps a whole number that float32 missed by a rounding error from being truncated to the one below.
_SLACK = 2.0**-13


def to_planes(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def to_pixels(planes: Tensor) -> Tensor:
    """Overwrites `planes`."""
    return torch.stack(truncate(planes).unbind(1), dim=3)


def truncate(values: Tensor) -> Tensor:
    """To uint8 as the original does, without rounding. Overwrites `values`."""
    # On a CPU the two casts are vectorised and the direct one is not.
    return values.add_(_SLACK).clamp_(0, 255).to(torch.int32).to(torch.uint8)


def per_channel(colour: tuple[float, float, float], device: torch.device) -> Tensor:
    return torch.tensor(colour, dtype=torch.float32, device=device).view(3, 1, 1)
