"""The "planes" on which most corruptions compute: their conversions, crops and linear filters.

Pixels are uint8 N x H x W x 3. Planes are float32 N x 3 x H x W, from 0 to 255.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import to_device

# Keeps a whole number that float32 missed by a rounding error from being truncated to the one below.
_SLACK = 2.0**-13

# A CPU is fastest on what fits its cache. On a GPU the limit only bounds the memory.
_CPU_PIXELS = 224 * 224
_GPU_PIXELS = 256 * 224 * 224
# Meta tensors take a GPU's path, so that its work can be counted without one.
_GPU_TYPES = ("cuda", "meta")

# As numpy.pad names them: aaa|abc, cb|abc and ba|abc.
Border = Literal["edge", "reflect", "symmetric"]


def is_gpu(device: torch.device) -> bool:
    """Return whether the device does everything in tensors, where a CPU may call a faster library."""
    return device.type in _GPU_TYPES


def images_at_once(height: int, width: int, device: torch.device, cost: int = 1) -> int:
    """Return how many images of this size to process together on a device. See `CorruptionSpec.cost`."""
    budget = _GPU_PIXELS // cost if is_gpu(device) else _CPU_PIXELS
    return max(1, budget // (height * width))


def to_planes(pixels: Tensor) -> Tensor:
    """Convert pixels to new planes."""
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)


def to_pixels(planes: Tensor) -> Tensor:
    """Convert planes to pixels. This overwrites `planes`."""
    return torch.stack(truncate(planes).unbind(1), dim=3)


def truncate(values: Tensor) -> Tensor:
    """Convert to uint8 by truncating, as the original does. This overwrites `values`."""
    values = values.add_(_SLACK).clamp_(0, 255)
    # On a CPU the two casts are vectorised and the direct one is not.
    return (values if is_gpu(values.device) else values.short()).to(torch.uint8)


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`, several times faster than indexing does on a CPU."""
    return table.index_select(0, indices.reshape(-1)).view(*indices.shape, *table.shape[1:])


def crops(planes: Tensor, height: int, width: int, corners: NDArray[np.int64]) -> Iterator[Tensor]:
    """Yield batches of crops, which must not be written to.

    `corners` is batches x 3 x N: the image that each crop is from, its top and its left.
    """
    windows = planes.unfold(2, height, 1).unfold(3, width, 1)
    if corners.shape[2] == 1:
        # One crop is a view, which saves a copy.
        return (windows[image : image + 1, :, top, left] for image, top, left in corners[..., 0].tolist())
    if is_gpu(planes.device):
        return (windows[image, :, top, left] for image, top, left in to_device(corners, planes.device))
    # NumPy copies whole rows, which is faster than torch's indexing on a CPU.
    return (torch.from_numpy(windows.numpy()[image, :, top, left]) for image, top, left in corners)


@cache
def per_channel(colour: tuple[float, float, float], device: torch.device) -> Tensor:
    """Return an RGB colour as a 3 x 1 x 1 tensor, which broadcasts over planes."""
    return to_device(np.array(colour, np.float32), device).view(3, 1, 1)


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
