"""The corruptions of tone and colour.

The original converts to HSV and back. Hue never changes, so the same result is computed directly in RGB.
"""

import torch
from torch import Tensor

from benchbench._perturb.corruptions.planes import per_channel, to_pixels, to_planes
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
