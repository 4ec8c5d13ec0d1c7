"""Measures of whether a noise generator has collapsed onto one kind of noise."""

from typing import NamedTuple

import torch
from torch import Tensor

# A share counts as collapsed when it has gone this far from the untrained generator's towards 100%.
_CAST_LIMIT, _AXIS_LIMIT = 0.25, 0.5


class NoiseShares(NamedTuple):
    """Two percentages of the noise's energy, its squared L2 norm, that show how little variety it has."""

    cast: float
    """The share in a colour cast, which is the mean colour of an image's noise. White noise has almost 0."""
    axis: float
    """The share along the main colour axis of an image's noise, cast included. White noise has a third."""

    def has_collapsed_from(self, untrained: "NoiseShares") -> bool:
        """Return whether either share is far above that of an untrained generator on the same images.

        A fixed limit would not do: clipping gives dark images a cast, and speckle gives red ones an axis.
        """
        limits = zip(self, untrained, (_CAST_LIMIT, _AXIS_LIMIT), strict=True)
        return any(share > start + limit * (100 - start) for share, start, limit in limits)


def noise_shares(noise: Tensor) -> NoiseShares:
    """Return the shares of N x 3 x H x W noise, in which each image has its own cast and axis."""
    pixels = noise.detach().cpu().double().flatten(2)
    moments = pixels @ pixels.mT / pixels.shape[2]
    energy = moments.diagonal(dim1=1, dim2=2).sum().item()
    if not energy > 0:  # Speckle on black images is no noise, and a diverged generator's is NaN.
        return NoiseShares(0.0, 0.0)
    cast, axis = pixels.mean(2).square().sum().item(), torch.linalg.eigvalsh(moments)[:, -1].sum().item()
    return NoiseShares(100 * cast / energy, 100 * axis / energy)
