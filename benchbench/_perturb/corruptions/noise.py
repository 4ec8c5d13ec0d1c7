"""The noise corruptions, which act on every channel value independently."""

from functools import lru_cache

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._perturb.corruptions.planes import look_up, truncate
from benchbench._perturb.corruptions.randomness import LEVELS, RandomStreams

# The Poisson table has this many quantiles for each grey level, which makes 4 MB.
QUANTILES = 1 << 14


def gaussian_noise(pixels: Tensor, rng: RandomStreams, sigma: float) -> Tensor:
    """Add Gaussian noise with a deviation of `sigma`, on a scale of 0..1."""
    return truncate(rng.normal(*pixels.shape[1:]).mul_(255 * sigma).add_(pixels))


def speckle_noise(pixels: Tensor, rng: RandomStreams, sigma: float) -> Tensor:
    """Add Gaussian noise whose deviation is `sigma` times each value."""
    return truncate(rng.normal(*pixels.shape[1:]).mul_(sigma).add_(1).mul_(pixels))


def impulse_noise(pixels: Tensor, rng: RandomStreams, share: float) -> Tensor:
    """Set a random `share` of the values to 0 or 255, half to each."""
    drawn = rng.levels(*pixels.shape[1:])
    each = round(share * LEVELS / 2)
    return pixels.masked_fill(drawn < each, 0).masked_fill_(drawn >= LEVELS - each, 255)


def shot_noise(pixels: Tensor, rng: RandomStreams, rate: float) -> Tensor:
    """Replace each value with a Poisson count, whose mean is `rate` for white, scaled back to 0..255."""
    quantiles = rng.levels(*pixels.shape[1:]).bitwise_and_(QUANTILES - 1)
    return look_up(_shot_table(rate, pixels.device), quantiles.add_(pixels, alpha=QUANTILES))


@lru_cache(maxsize=5)
def _shot_table(rate: int, device: torch.device) -> Tensor:
    """Return the output for each grey level and quantile. Counts from `rate` up are all white."""
    counts = np.arange(rate + 1)
    outputs = (counts / rate * 255).astype(np.uint8)
    at_most = pdtr(counts, np.arange(256)[:, None] / 255 * rate)
    at_most[:, -1] = 1
    runs = np.diff(np.rint(at_most * QUANTILES).astype(np.int64), prepend=0)
    return to_device(np.repeat(np.tile(outputs, 256), runs.ravel()), device)
