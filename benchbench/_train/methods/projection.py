"""Adding a direction to an image so that, after clipping to 0..1, the distance is exactly eps.

The problem is that of Rauber and Bethge, "Fast differentiable clipping-aware normalization and rescaling".
"""

import torch
from torch import Tensor

_NOTHING = 1e-20


def project(images: Tensor, direction: Tensor, eps: float) -> Tensor:
    """Where eps is out of reach, every element that can move goes to its bound."""
    x, d = images.flatten(1), direction.flatten(1)
    largest = d.detach().abs().amax(1, keepdim=True)
    d = d / torch.where(largest > _NOTHING, largest, torch.inf)
    bound = (d >= 0).to(x.dtype)
    squares, room = d.square(), (bound - x).square()
    free = _unsaturated(squares.detach(), room.detach(), eps)
    # In the graph, so that the gradient knows that a longer direction gives the same noise.
    scale = _squared_scale(squares, room, free, eps).clamp_min(_NOTHING).sqrt()
    return torch.lerp(bound, x + scale * d, free).clamp(0, 1).view_as(images)


def _squared_scale(squares: Tensor, room: Tensor, free: Tensor, eps: float) -> Tensor:
    left = eps**2 - (room * (1 - free)).sum(1, keepdim=True)
    moving = (squares * free).sum(1, keepdim=True)
    return left.clamp_min(0) * (moving > _NOTHING) / moving.clamp_min(_NOTHING)


def _unsaturated(squares: Tensor, room: Tensor, eps: float) -> Tensor:
    """1 for the elements that stay within 0..1, and 0 for the rest.

    The squared distance is concave and piecewise linear in the squared scale. So Newton's method climbs to
    the answer without overshooting, and ends on it exactly, in a few passes and with no sort.
    """
    free = torch.ones_like(squares)
    while True:
        still = free * (_squared_scale(squares, room, free, eps) * squares <= room)
        if torch.equal(still, free):
            return free
        free = still
