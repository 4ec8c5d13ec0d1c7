"""The shading of spatter's drops of water, in integer tensors of N x H x W.

The original uses OpenCV, which would be a large dependency whose several distributions overwrite one another.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from benchbench._perturb.corruptions.planes import is_gpu

_WEAK_EDGE, _STRONG_EDGE = 50, 150
_TAN_22_5 = 13573  # in 15-bit fixed point
# Few batches have a weak edge that is longer, so a GPU is seldom waited for twice.
_STEPS_PER_WAIT = 12

_PIXEL = 10_000
_FURTHEST = 20
# OpenCV's 5 x 5 approximation of Euclidean distance: a move down and across, and its cost.
_MOVES = (
    *((move, _PIXEL) for move in ((0, 1), (1, 0))),
    *((move, 14_000) for move in ((1, 1), (1, -1))),
    *((move, 21_969) for move in ((1, 2), (1, -2), (2, 1), (2, -1))),
)

_Border = Literal["zero", "edge", "reflect"]


def shading(drops: Tensor) -> Tensor:
    """Return the embossed shading of drops of 0..255, from each pixel's distance to a drop's edge."""
    distance = _box_sum(_distance_to(_canny(drops))).div_(9 * _PIXEL, rounding_mode="trunc")
    at = _neighbours(_equalised(distance), "reflect")
    embossed = 2 * (at(1, 1) - at(-1, -1)) + at(0, 1) + at(1, 0) - at(0, -1) - at(-1, 0) + at(0, 0)
    return _box_sum(embossed.clamp_(0, 255)).add_(4).div_(9, rounding_mode="trunc")


def _padded(planes: Tensor, border: _Border) -> Tensor:
    padded = functional.pad(planes, (1, 1, 1, 1))
    if border != "zero":
        inner = 1 if border == "edge" else 2
        for lines in (padded, padded.mT):
            lines[:, 0], lines[:, -1] = lines[:, inner], lines[:, -1 - inner]
    return padded


def _neighbours(planes: Tensor, border: _Border) -> Callable[[int, int], Tensor]:
    _, height, width = planes.shape
    padded = _padded(planes, border)
    return lambda down, across: padded[:, 1 + down : 1 + down + height, 1 + across : 1 + across + width]


def _box_sum(planes: Tensor, border: _Border = "reflect") -> Tensor:
    padded = _padded(planes, border)
    rows = (padded[:, :-2] + padded[:, 1:-1]).add_(padded[:, 2:])
    return (rows[:, :, :-2] + rows[:, :, 1:-1]).add_(rows[:, :, 2:])


def _canny(planes: Tensor) -> Tensor:
    at = _neighbours(planes.short(), "edge")
    falling, rising = at(1, 1) - at(-1, -1), at(-1, 1) - at(1, -1)
    dx = (falling + rising).add_(at(0, 1) - at(0, -1), alpha=2)
    dy = (falling - rising).add_(at(1, 0) - at(-1, 0), alpha=2)
    run, rise = dx.abs(), dy.abs()
    size = run + rise
    run, rise = run.int(), rise.int() * (1 << 15)
    level, steep = rise < run * _TAN_22_5, rise > run * (_TAN_22_5 + (2 << 15))
    diagonal, opposed = ~(level | steep), (dx ^ dy) < 0
    at = _neighbours(size, "zero")
    ridges = (size > _WEAK_EDGE) & (
        (level & (size > torch.maximum(at(0, -1), at(0, 1) - 1)))
        | (steep & (size > torch.maximum(at(-1, 0), at(1, 0) - 1)))
        | (diagonal & opposed & (size > torch.maximum(at(-1, 1), at(1, -1))))
        | (diagonal & ~opposed & (size > torch.maximum(at(-1, -1), at(1, 1))))
    )
    return joined_to(ridges & (size > _STRONG_EDGE), ridges)


def joined_to(strong: Tensor, ridges: Tensor) -> Tensor:
    """Return the ridges that a chain of ridges joins to a strong one. Diagonal neighbours count."""
    if not is_gpu(ridges.device):
        in_one_image = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))
        lines, count = ndimage.label(ridges.numpy(), in_one_image)
        kept = np.zeros(count + 1, np.bool_)
        kept[lines[strong.numpy()]] = True
        return torch.from_numpy(kept.take(lines))
    # With a blank border round each image, neighbours are fixed distances apart in the flattened batch.
    allowed, padded = _padded(ridges, "zero").view(-1), _padded(strong, "zero")
    joined, row = padded.view(-1), padded.shape[2]
    while True:
        for step in range(_STEPS_PER_WAIT):
            if step == _STEPS_PER_WAIT - 1:
                before = joined.clone()
            wide = (joined[:-2] | joined[1:-1]).bitwise_or_(joined[2:])
            near = (wide[: -2 * row] | wide[row:-row]).bitwise_or_(wide[2 * row :])
            torch.bitwise_and(near, allowed[row + 1 : -row - 1], out=joined[row + 1 : -row - 1])
        if torch.equal(joined, before):
            return padded[:, 1:-1, 1:-1]


def _distance_to(edges: Tensor) -> Tensor:
    """Return the distance to the nearest edge. Moves commute, so each is swept once, in doubling strides."""
    distance = (~edges).int().mul_(_FURTHEST * _PIXEL)
    for (down, across), cost in _MOVES:
        while cost < _FURTHEST * _PIXEL:
            (top, bottom), (left, right) = _overlap(down), _overlap(across)
            moved = distance + cost
            distance[:, top, left].clamp_max_(moved[:, bottom, right])
            distance[:, bottom, right].clamp_max_(moved[:, top, left])
            down, across, cost = 2 * down, 2 * across, 2 * cost
    return distance


def _overlap(shift: int) -> tuple[slice, slice]:
    """Return slices of the positions that have a partner `shift` further on, and of those partners."""
    start, end = slice(None, -abs(shift) or None), slice(abs(shift), None)
    return (start, end) if shift >= 0 else (end, start)


def _equalised(distance: Tensor) -> Tensor:
    """Equalise each image's histogram, into int16. A flat image stays as it is."""
    count, height, width = distance.shape
    levels = distance.long()
    # Counting each column apart keeps a GPU's threads from queueing at the same few totals.
    counts = distance.new_zeros(count, _FURTHEST + 1, width)
    at_most = counts.scatter_add_(1, levels, distance.new_ones(()).expand_as(levels)).sum(2).cumsum(1)
    darkest = at_most.masked_fill(at_most == 0, height * width).amin(1, keepdim=True)
    above = (at_most - darkest).clamp_(min=0).float()
    total = above[:, -1:]
    spread = (above * (torch.full_like(total, 255) / total)).round_()
    table = torch.where(total > 0, spread, torch.arange(_FURTHEST + 1, device=distance.device))
    return table.short().gather(1, levels.flatten(1)).view(levels.shape)
