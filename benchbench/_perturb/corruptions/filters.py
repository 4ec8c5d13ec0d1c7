"""Linear filters of float32 planes, as weighted sums of whole rows."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import to_device

# As numpy.pad names them: aaa|abc, cb|abc and ba|abc.
Border = Literal["edge", "reflect", "symmetric"]


@dataclass(frozen=True, eq=False)
class Taps:
    """A filter: output row i is the sum over j of weights[i, j] times input row rows[i, j]."""

    rows: NDArray[np.int64]
    weights: NDArray[np.float64]


def mix_rows(planes: Tensor, taps: Taps) -> Tensor:
    """Filter the planes vertically.

    It uses `embedding_bag`, which unlike a convolution sums in one fixed order, and never in TF32.
    """
    *leading, height, width = planes.shape
    count, device = math.prod(leading), planes.device
    starts = torch.arange(0, count * height, height, dtype=torch.int32, device=device).view(-1, 1, 1)
    rows, weights = _on_device(taps, device)
    rows, weights = (rows + starts).flatten(0, 1), weights.repeat(count, 1)
    table = planes.contiguous().view(-1, width)
    mixed = functional.embedding_bag(rows, table, per_sample_weights=weights, mode="sum")
    return mixed.view(*leading, -1, width)


@lru_cache(maxsize=256)
def _on_device(taps: Taps, device: torch.device) -> tuple[Tensor, Tensor]:
    return to_device(taps.rows.astype(np.int32), device), to_device(taps.weights.astype(np.float32), device)


def mix(planes: Tensor, down: Taps, across: Taps) -> Tensor:
    """Apply a separable filter: `across` horizontally, and then `down` vertically."""
    return mix_rows(mix_rows(planes.mT, across).mT, down)


def padded_indices(size: int, reach: int, border: Border) -> NDArray[np.int64]:
    """Return the indices of an axis that is padded by `reach` at each end."""
    return np.pad(np.arange(size, dtype=np.int64), reach, mode=border)


def gaussian(planes: Tensor, sigma: float, border: Border = "edge", cut: float = 4) -> Tensor:
    """Apply scikit-image's Gaussian filter, truncated at `cut` sigmas. The result is always a new tensor."""
    down, across = (_gaussian_taps(size, sigma, border, cut) for size in planes.shape[-2:])
    return mix(planes, down, across)


def bell(reach: int, sigma: float) -> NDArray[np.float64]:
    """Return a Gaussian kernel of 2 * reach + 1 weights that sum to 1."""
    weights = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2) if reach else np.ones(1)
    return np.asarray(weights / weights.sum())


@lru_cache(maxsize=128)
def _gaussian_taps(size: int, sigma: float, border: Border, cut: float) -> Taps:
    reach = int(cut * sigma + 0.5)
    kernel = bell(reach, sigma)
    rows = np.lib.stride_tricks.sliding_window_view(padded_indices(size, reach, border), len(kernel))
    if len(kernel) <= size:
        return Taps(rows.copy(), np.tile(kernel, (size, 1)))
    # A kernel longer than the image meets rows more than once, so their weights are merged.
    merged = np.stack([np.bincount(row, kernel, size) for row in rows]).astype(np.float64)
    return Taps(np.tile(np.arange(size), (size, 1)), merged)


@lru_cache(maxsize=512)
def zoom_taps(size: int, factor: float) -> Taps:
    """Return the taps that enlarge an axis's central 1 / factor to `size`, as SciPy's linear zoom does."""
    kept = math.ceil(size / factor)
    enlarged = round(kept * factor)
    positions = (np.arange(size) + (enlarged - size) // 2) * ((kept - 1) / (enlarged - 1))
    before = np.floor(positions).astype(np.int64)
    rows = np.stack([before, before + 1], axis=1).clip(max=kept - 1) + (size - kept) // 2
    return Taps(rows, np.stack([1 - (positions - before), positions - before], axis=1))
