"""The blur corruptions."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import to_device
from benchbench._perturb.corruptions.planes import (
    Taps,
    bell,
    crops,
    gaussian,
    is_gpu,
    look_up,
    mix,
    mix_rows,
    padded_indices,
    to_pixels,
    to_planes,
    truncate,
    zoom_taps,
)
from benchbench._perturb.corruptions.randomness import RandomStreams

# Whole weights that add up to this keep every sum of 8-bit values exact in float32.
_STREAK_TOTAL = 1 << 16


def gaussian_blur(pixels: Tensor, _: RandomStreams, sigma: float) -> Tensor:
    """Blur with a Gaussian of `sigma` pixels."""
    return to_pixels(gaussian(to_planes(pixels), sigma))


def defocus_blur(pixels: Tensor, _: RandomStreams, radius: float, softness: float) -> Tensor:
    """Average over a disc with a softened edge.

    A disc is a stack of centred horizontal runs, so summing such runs first leaves few filter taps.
    """
    count, height, width = pixels.shape[:3]
    reach, taps = _defocus_taps(height, radius, softness)
    columns = _mirrored_columns(width, reach + 1, pixels.device)
    padded = to_planes(pixels).gather(3, columns.expand(count, 3, height, -1))
    # A run is the difference of two running totals, which are exact in rows of up to 65,000 pixels.
    totals = padded.cumsum(3, dtype=torch.int32).float().unfold(3, width, 1).unbind(3)
    runs = padded.new_empty(count, 3, reach + 1, height, width)
    for step, run in enumerate(runs.unbind(2)):
        torch.sub(totals[reach + 1 + step], totals[reach - step], out=run)
    return to_pixels(mix_rows(runs.flatten(2, 3), taps))


@lru_cache(maxsize=16)
def _mirrored_columns(width: int, reach: int, device: torch.device) -> Tensor:
    return to_device(padded_indices(width, reach, "reflect"), device)


@lru_cache(maxsize=16)
def _defocus_taps(height: int, radius: float, softness: float) -> tuple[int, Taps]:
    """Return the kernel's reach, and its taps on the sums of runs, which are stacked from the shortest."""
    half = max(8, int(radius))
    grid = np.arange(-half, half + 1)
    disc = grid**2 + grid[:, None] ** 2 <= radius**2
    soften = bell(1 if radius <= 8 else 2, softness)
    # Mirroring makes a disc that touches its frame sum to more than 1, as in the original.
    kernel = ndimage.correlate(disc / disc.sum(), np.outer(soften, soften), mode="mirror")
    run_weights = -np.diff(kernel[:, half:], append=0)
    kernel_rows, reaches = np.nonzero(np.abs(run_weights) > 1e-12)
    rows = padded_indices(height, half, "reflect")[np.arange(height)[:, None] + kernel_rows]
    weights = np.tile(run_weights[kernel_rows, reaches], (height, 1))
    return int(reaches.max()), Taps(rows + reaches * height, weights)


def glass_blur(pixels: Tensor, rng: RandomStreams, sigma: float, reach: int, passes: int) -> Tensor:
    """Blur, replace each pixel with a random neighbour `passes` times, and blur again."""
    count, height, width, _ = pixels.shape
    planes = truncate(gaussian(to_planes(pixels).transpose(0, 1), sigma)).float().view(3, -1)
    sources = None
    for _ in range(passes):
        choices = rng.levels(height, width).mul_((2 * reach) ** 2).bitwise_right_shift_(16)
        copied = glass_sources(choices, reach)
        sources = copied if sources is None else look_up(sources, copied)
    assert sources is not None
    shuffled = planes.gather(1, sources.long().expand(3, -1)).view(3, count, height, width)
    return to_pixels(gaussian(shuffled, sigma).transpose(0, 1))


def glass_sources(choices: Tensor, reach: int) -> Tensor:
    """Return, for each pixel of the flattened batch, the pixel whose value it holds after one pass.

    The original walks backwards through the image and means to swap each pixel with a neighbour, but only
    copies from it. A neighbour already visited passes on what it copied, so copies form chains. `choices` (N
    x H x W) number the neighbours row by row, from -reach to reach - 1 each way.
    """
    _, height, width = choices.shape
    offsets = torch.arange(-reach, reach, dtype=torch.int32, device=choices.device)
    visited = (slice(None), slice(reach + 1, height - reach + 1), slice(reach + 1, width - reach + 1))
    steps = torch.zeros_like(choices)
    steps[visited] = look_up((offsets[:, None] * width + offsets).view(-1), choices)[visited]
    steps = steps.view(-1)
    own = torch.arange(len(steps), dtype=torch.int32, device=choices.device)
    # A chain ends at a pixel whose neighbour is not later in the image, and so still untouched.
    ends = own + steps.clamp(min=0)
    # Each link raises x + (reach + 1) y, which bounds a chain, and each round doubles the links followed.
    for _ in range((width + (reach + 1) * height).bit_length()):
        further = look_up(ends, ends)
        # Asking a GPU whether it has finished would wait for it.
        if ends.is_cpu and torch.equal(further, ends):
            break
        ends = further
    return look_up(own + steps, ends)


def motion_blur(pixels: Tensor, rng: RandomStreams, radius: int, sigma: float) -> Tensor:
    """Streak each image at a random angle within 45 degrees of horizontal."""
    return to_pixels(streak(to_planes(pixels), radius, sigma, rng.fractions(1)[:, 0] * 90 - 45))


def streak(planes: Tensor, radius: int, sigma: float, degrees: NDArray[np.float64]) -> Tensor:
    """Apply ImageMagick's one-sided motion blur to whole grey levels, at one angle per image."""
    count, _, height, width = planes.shape
    cumulative = bell(2 * radius, sigma)[2 * radius :].cumsum()
    weights = np.diff(np.rint(cumulative / cumulative[-1] * _STREAK_TOTAL), prepend=0)
    (distances,) = np.nonzero(weights)
    angles = np.radians(degrees)
    down, across = np.ceil(distances[:, None] * np.stack([np.sin(angles), np.cos(angles)])[:, None] - 0.5)
    above, left = -int(down.min()), -int(across.min())
    padded = functional.pad(planes, (left, int(across.max()), above, int(down.max())), mode="replicate")
    if count > 1 and is_gpu(planes.device):
        # Each crop is then a copy, and bytes are a quarter as much to move.
        padded = padded.to(torch.uint8)
    corners = np.stack(np.broadcast_arrays(np.arange(count), down + above, across + left), axis=1)
    shifted = crops(padded, height, width, corners.astype(np.int64))
    total = torch.zeros_like(planes)
    for weight, window in zip(weights[distances], shifted, strict=True):
        total.add_(window, alpha=weight)
    # ImageMagick 6.9.11 rounds to 16 bits, and truncates those to 8 as it saves. The version behind the
    # released files is not known.
    return total.mul_(1 / _STREAK_TOTAL).add_(0.5 / 257).floor_()


def zoom_blur(pixels: Tensor, _: RandomStreams, stop: float, step: float) -> Tensor:
    """Average the image with central zooms of it, by factors from 1 up to `stop`."""
    planes = to_planes(pixels)
    height, width = planes.shape[2:]
    # Rounding in arange decides both the number of zooms and their crops, so it is kept.
    factors = np.arange(1, stop, step).tolist()
    columns_first = planes.mT.contiguous().mT
    total = planes.mul_(2)  # The first zoom, by 1, is the image again.
    for factor in factors[1:]:
        total += mix(columns_first, zoom_taps(height, factor), zoom_taps(width, factor))
    return to_pixels(total.mul_(1 / (len(factors) + 1)))
