"""Conversions between "pixels" and the "planes" on which most corruptions compute.

Pixels are uint8 N x H x W x 3. Planes are float32 N x 3 x H x W, from 0 to 255.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._core.device import to_device

# Keeps a whole number that float32 missed by a rounding error from being truncated to the one below.
_SLACK = 2.0**-13

# A CPU is fastest on what fits its cache. On a GPU the limit only bounds the memory.
_CPU_PIXELS = 224 * 224
_GPU_PIXELS = 256 * 224 * 224
# Meta tensors take a GPU's path, so that its work can be counted without one.
_GPU_TYPES = ("cuda", "meta")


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
