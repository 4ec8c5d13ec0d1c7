"""Random numbers that depend only on each image's seed."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._perturb.corruptions import pcg
from benchbench._perturb.corruptions.planes import is_gpu

LEVELS = 1 << 16


class RandomStreams:
    """One random stream per image. Each draw continues the streams, and has the images on its first axis.

    Only PCG64's raw bits are used: NumPy keeps those fixed between releases, but not its distributions, and
    torch's generators differ between devices. A GPU computes the bits itself. On a CPU, NumPy is faster.
    """

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._seeds, self._device = seeds, device
        self._position = 0
        self._digits: NDArray[np.float64] | None = None
        self._generators: list[np.random.PCG64] = []

    def fractions(self, *shape: int) -> NDArray[np.float64]:
        """Return uniform numbers in [0, 1) on the host, for the few that set an angle or a position."""
        words = self._words(math.prod(shape), torch.device("cpu")).numpy().view(np.uint64)
        return (words >> np.uint64(11)).reshape((-1, *shape)) * 2.0**-53

    def levels(self, *shape: int) -> Tensor:
        """Return uniform int32 numbers from 0 to LEVELS - 1."""
        count = math.prod(shape)
        quarters = self._words(-(-count // 4), self._device).view(torch.int16)[:, :count]
        return quarters.int().bitwise_and_(LEVELS - 1).view(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Return uniform numbers in (-1, 1)."""
        return self.levels(*shape).float().sub_((LEVELS - 1) / 2).mul_(2 / LEVELS)

    def normal(self, *shape: int) -> Tensor:
        """Return standard normal numbers, from a table of LEVELS quantiles."""
        return look_up(_normal_quantiles(self._device), self.levels(*shape))

    def _words(self, count: int, device: torch.device) -> Tensor:
        if not is_gpu(self._device):
            self._generators = self._generators or [np.random.PCG64(int(seed)) for seed in self._seeds]
            return torch.from_numpy(
                np.stack([each.random_raw(count) for each in self._generators]).view("i8")
            )
        if self._digits is None:
            self._digits = pcg.seed_digits(self._seeds)
        start, self._position = self._position, self._position + count
        return pcg.words(self._digits, start, count, device)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`, several times faster than indexing does on a CPU."""
    return table.index_select(0, indices.reshape(-1)).view(*indices.shape, *table.shape[1:])


@cache
def _normal_quantiles(device: torch.device) -> Tensor:
    return to_device(ndtri((np.arange(LEVELS) + 0.5) / LEVELS).astype(np.float32), device)
