"""Fourier-basis noise and a low-pass filter, on N x 3 x H x W pixels in 0..1."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._core.sizes import Size, sides, size_of


# The default heatmap has 113 waves.
@lru_cache(maxsize=128)
def fourier_basis(u: int, v: int, size: Size, device: torch.device) -> Tensor:
    """Return the plane wave of norm 1 with u cycles down and v across, in the phase of Yin et al.'s code.

    That code is freq_heatmap.py in google-research/google-research.
    """
    height, width = sides(size)
    period = math.lcm(height, width)
    turns = torch.arange(period, dtype=torch.float64, device="cpu") * (2 * math.pi / period)
    is_own_mirror = 2 * u % height == 0 and 2 * v % width == 0
    wave = turns.cos() if is_own_mirror else math.sqrt(2) * (turns + math.pi / 4).cos()
    # One period is looked up by whole steps, so that every device gets the same values.
    down, across = (torch.arange(0, period, period // side, device=device) for side in (height, width))
    unit_wave = to_device((wave / math.sqrt(height * width)).float(), device)
    return unit_wave[(u * down[:, None] + v * across) % period]


def add_fourier_noise(pixels: Tensor, u: int, v: int, eps: float, seeds: Sequence[int]) -> Tensor:
    """Add the wave (u, v) with an L2 norm of eps to each channel, with signs taken from the image's seed."""
    is_positive = np.array(seeds, np.uint64)[:, None] & np.array([1, 2, 4], np.uint64)
    signs = to_device(np.where(is_positive, 1, -1).astype(np.float32), pixels.device)[:, :, None, None]
    wave = fourier_basis(u, v, size_of(*pixels.shape[-2:]), pixels.device) * eps
    # A product with a sign is exact, so fusing it with the sum changes nothing.
    return torch.addcmul(pixels, signs, wave).clamp_(0, 1)


def low_pass(pixels: Tensor, radius: float) -> Tensor:
    """Keep only the frequencies within `radius` of zero, and clip the resulting ringing to 0..1.

    The radius counts cycles along the shorter side, so the filter blurs both directions alike.
    """
    height, width = pixels.shape[-2:]
    period, short = math.lcm(height, width), min(height, width)
    # In cycles per common period, every frequency is a whole number.
    down, across = (torch.arange(0, period, period // side, device=pixels.device) for side in (height, width))
    down, across = torch.minimum(down, period - down), across[: width // 2 + 1]
    kept = down[:, None] ** 2 + across**2 <= math.floor((min(radius, short) * (period // short)) ** 2)
    filtered: Tensor = torch.fft.irfft2(torch.fft.rfft2(pixels) * kept, s=(height, width))
    return filtered.clamp_(0, 1)
