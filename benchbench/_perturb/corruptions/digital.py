"""The corruptions of tone and colour, and the elastic transform.

For tone and colour the original converts to HSV and back. Hue never changes, so the same result is computed
directly in RGB.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import to_device
from benchbench._perturb.corruptions.planes import gaussian, per_channel, to_pixels, to_planes
from benchbench._perturb.corruptions.randomness import RandomStreams


def brightness(pixels: Tensor, _: RandomStreams, shift: float) -> Tensor:
    """Add `shift` to the value (V in HSV), on a scale of 0..1."""
    planes = to_planes(pixels)
    value = planes.amax(1, keepdim=True)
    brighter = (value + 255 * shift).clamp_(max=255)
    # Black has no saturation, so it turns grey.
    black = (1 - value).clamp_(min=0)
    return to_pixels(planes.add_(black).mul_(brighter.div_(value.add_(black))))


def saturate(pixels: Tensor, _: RandomStreams, gain: float, shift: float) -> Tensor:
    """Multiply the saturation (S in HSV) by `gain`, and add `shift`."""
    planes = to_planes(pixels)
    value = planes.amax(1, keepdim=True)
    chroma = value - planes.amin(1, keepdim=True)
    new_chroma = torch.minimum(chroma * gain + value * shift, value)
    # Grey has the hue 0, so it turns red.
    grey = (1 - chroma).clamp_(min=0)
    shortfall = (value - planes).add_(grey * per_channel((0, 1, 1), pixels.device))
    return to_pixels(value - shortfall.mul_(new_chroma.div_(chroma.add_(grey))))


def contrast(pixels: Tensor, _: RandomStreams, factor: float) -> Tensor:
    """Scale each channel's distance from its mean by `factor`."""
    planes = to_planes(pixels)
    # A row's sum is exact in float32, and the image's in int64.
    totals = planes.sum(3, keepdim=True).long().sum(2, keepdim=True)
    lift = totals.float().mul_((1 - factor) / (pixels.shape[1] * pixels.shape[2]))
    return to_pixels(planes.mul_(factor).add_(lift))


def elastic_transform(
    pixels: Tensor, rng: RandomStreams, unit: float, alpha: float, sigma: float, jitter: float
) -> Tensor:
    """Apply a random affine warp, and then a smooth random displacement of every pixel.

    `alpha` (the displacement's size), `sigma` (its smoothness) and `jitter` (the warp's size) are lengths, in
    multiples of `unit` times the short side.
    """
    _, height, width, _ = pixels.shape
    length = unit * min(height, width)
    xs = torch.arange(width, dtype=torch.float32, device=pixels.device)
    ys = torch.arange(height, dtype=torch.float32, device=pixels.device)[:, None]
    affine = _random_affine(rng, height, width, jitter * length)
    by_x, by_y, constant = to_device(affine, pixels.device)[..., None, None].unbind(1)
    from_x, from_y = ((by_x * xs + constant) + by_y * ys).unbind(1)
    warped = _sample(to_planes(pixels), from_x, from_y, repeat_edge=False)
    shifts = gaussian(rng.uniform(2, height, width), sigma * length, "symmetric", cut=3)
    across, down = shifts.mul_(alpha * length).unbind(1)
    return to_pixels(_sample(warped, across + xs, down + ys, repeat_edge=True))


def _random_affine(rng: RandomStreams, height: int, width: int, jitter: float) -> NDArray[np.float32]:
    """Return N x 3 x 2 coefficients of x, y and 1, which give each pixel's source position."""
    points = np.array([width // 2, height // 2]) + min(height, width) // 3 * np.array(
        [[1, 1], [1, -1], [-1, -1]]
    )
    moved = points + (2 * rng.fractions(3, 2) - 1) * jitter
    homogeneous = np.concatenate([moved, np.ones((len(moved), 3, 1))], axis=2)
    factors = np.linalg.solve(homogeneous, np.broadcast_to(points, moved.shape))
    return factors.astype(np.float32)


def _sample(planes: Tensor, xs: Tensor, ys: Tensor, repeat_edge: bool) -> Tensor:
    """Sample the planes bilinearly at pixel coordinates, with a mirrored border."""
    height, width = planes.shape[2:]
    axes = [
        (positions - (size - 1) / 2).mul_(2 / (size if repeat_edge else size - 1))
        for positions, size in ((xs, width), (ys, height))
    ]
    grid = torch.stack(axes, dim=3)
    return functional.grid_sample(planes, grid, padding_mode="reflection", align_corners=not repeat_edge)
