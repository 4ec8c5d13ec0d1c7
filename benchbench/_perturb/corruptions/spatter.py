"""The spatter corruption."""

from typing import Literal

from torch import Tensor

from benchbench._perturb.corruptions.drops import shading
from benchbench._perturb.corruptions.filters import gaussian
from benchbench._perturb.corruptions.planes import per_channel, to_pixels, to_planes
from benchbench._perturb.corruptions.randomness import RandomStreams

_WATER = (175, 238, 238)
_MUD = (63, 42, 20)


def spatter(
    pixels: Tensor,
    rng: RandomStreams,
    liquid: Literal["water", "mud"],
    mean: float,
    spread: float,
    sigma: float,
    threshold: float,
    strength: float,
) -> Tensor:
    """Add drops of water or mud wherever a smooth random field reaches `threshold`."""
    planes, device = to_planes(pixels), pixels.device
    depth = gaussian(rng.normal(1, *pixels.shape[1:3]), sigma).mul_(spread).add_(mean)
    wet = depth >= threshold
    if liquid == "water":
        # A depth above 1 wraps round, as in the original.
        drops = depth.mul_(wet).mul_(255).int().bitwise_and_(255)
        shine = shading(drops[:, 0])[:, None].mul(drops).float()
        shine.div_(shine.amax((2, 3), keepdim=True).clamp_(min=1)).mul_(strength)
        return to_pixels(planes.add_(shine * per_channel(_WATER, device)))
    cover = gaussian(wet.float(), strength)
    cover *= cover >= 0.8
    return to_pixels(planes.mul_(1 - cover).add_(cover * per_channel(_MUD, device)))
