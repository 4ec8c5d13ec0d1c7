"""The snow and fog corruptions."""

import torch
from torch import Tensor

from benchbench._perturb.corruptions.blur import streak
from benchbench._perturb.corruptions.filters import mix, zoom_taps
from benchbench._perturb.corruptions.planes import to_pixels, to_planes, truncate
from benchbench._perturb.corruptions.randomness import RandomStreams


def snow(
    pixels: Tensor,
    rng: RandomStreams,
    mean: float,
    spread: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    keep: float,
) -> Tensor:
    """Lighten the image, and add flakes made from zoomed, thresholded and streaked noise."""
    _, height, width, _ = pixels.shape
    noise = rng.normal(1, height, width).mul_(spread).add_(mean)
    flakes = mix(noise, zoom_taps(height, zoom), zoom_taps(width, zoom))
    flakes = truncate(flakes.mul_(flakes >= threshold).mul_(255)).float()
    flakes = streak(flakes, radius, sigma, rng.fractions(1)[:, 0] * 90 - 135)
    planes = to_planes(pixels)
    red, green, blue = planes.split(1, dim=1)
    glare = (red * 0.299 + green * 0.587 + blue * 0.114).mul_(1.5).add_(127.5)
    lightened = torch.maximum(planes, glare).mul_(1 - keep).add_(planes.mul_(keep))
    return to_pixels(lightened.add_(flakes + flakes.flip(2, 3)))


def fog(pixels: Tensor, rng: RandomStreams, strength: float, decay: float) -> Tensor:
    """Add a fractal cloud, and rescale so that the image's brightest value is not exceeded."""
    _, height, width, _ = pixels.shape
    side = 1 << (max(height, width) - 1).bit_length()
    cloud = plasma(rng.uniform(side * side), side, decay)[:, None, :height, :width]
    planes = to_planes(pixels)
    peak = planes.amax((1, 2, 3), keepdim=True)
    return to_pixels(planes.add_(cloud * (255 * strength)).mul_(peak / (peak + 255 * strength)))


def plasma(noise: Tensor, side: int, decay: float) -> Tensor:
    """Return wrap-around diamond-square fractals in 0..1, made from N x side² uniform numbers."""
    corners = noise.new_zeros(len(noise), 1, 1)
    amplitude = 1.0
    while (size := corners.shape[1]) < side:
        bumps = (noise[:, size * size : 4 * size * size] * amplitude).view(-1, 3, size, size).unbind(1)
        vertical = corners + corners.roll(-1, 1)
        horizontal = corners + corners.roll(-1, 2)
        centres = (vertical + vertical.roll(-1, 2)).mul_(0.25).add_(bumps[0])
        tops = (centres + centres.roll(1, 1)).add_(horizontal).mul_(0.25).add_(bumps[1])
        lefts = (centres + centres.roll(1, 2)).add_(vertical).mul_(0.25).add_(bumps[2])
        finer = noise.new_empty(len(noise), 2 * size, 2 * size)
        finer[:, ::2, ::2], finer[:, ::2, 1::2] = corners, tops
        finer[:, 1::2, ::2], finer[:, 1::2, 1::2] = lefts, centres
        corners = finer
        # The original scales its noise twice by a number that shrinks by `decay`.
        amplitude /= decay**2
    corners -= corners.amin((1, 2), keepdim=True)
    return corners.div_(corners.amax((1, 2), keepdim=True))
