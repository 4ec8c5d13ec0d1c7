"""Pillow's box resize of 8-bit images in integer tensors, bit for bit."""

import math
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchbench._core.device import to_device

_WEIGHT_BITS = 22
# Where few pixels are averaged both ways, the two orders of passes often agree by chance.
_MAX_TRIALS = 300


def resize(pixels: Tensor, width: int, height: int) -> Tensor:
    """Resize uint8 N x H x W x 3 pixels. Both passes round to 8 bits, so their order must be Pillow's."""
    if _goes_across_first((pixels.shape[2], pixels.shape[1]), (width, height)):
        return _resize_rows(_resize_columns(pixels, width), height)
    return _resize_columns(_resize_rows(pixels, height), width)


@lru_cache(maxsize=64)
def _goes_across_first(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Find out whether Pillow resizes the width first. Some releases start with a tall image's height."""
    cpu = torch.device("cpu")
    if any(_boxes(old, new, cpu)[0].shape[1] == 1 for old, new in zip(before, after, strict=True)):
        return True  # That pass only copies, so the order makes no difference.
    stream, box = np.random.PCG64(0), Image.Resampling.BOX
    for _ in range(_MAX_TRIALS):
        noise = Image.frombytes("L", before, stream.random_raw(math.prod(before) // 8 + 1).tobytes())
        across_first, down_first = (
            noise.resize(halfway, box).resize(after, box).tobytes()
            for halfway in ((after[0], before[1]), (before[0], after[1]))
        )
        if across_first != down_first:
            return noise.resize(after, box).tobytes() == across_first
    return True


def _resize_columns(pixels: Tensor, size: int) -> Tensor:
    return _resize_rows(pixels.transpose(1, 2), size).transpose(1, 2)


def _resize_rows(pixels: Tensor, size: int) -> Tensor:
    rows, weights = _boxes(pixels.shape[1], size, pixels.device)
    members = pixels.index_select(1, rows.view(-1)).unflatten(1, rows.shape)
    totals: Tensor = (members * weights[..., None, None]).sum(2, dtype=torch.int32)
    return totals.add_(1 << (_WEIGHT_BITS - 1)).bitwise_right_shift_(_WEIGHT_BITS).to(torch.uint8)


@lru_cache(maxsize=64)
def _boxes(before: int, after: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the old rows that each new row averages, and their weights, padded with zero weights."""
    # Rounding errors decide which box a row on a boundary joins, so Pillow is asked.
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    inside = np.asarray(identity.resize((before, after), Image.Resampling.BOX)) > 0
    counts = inside.sum(1, keepdims=True)
    places = np.arange(counts.max())
    rows = (inside.argmax(1)[:, None] + places).clip(max=before - 1)
    weights = (places < counts) * np.floor((1 << _WEIGHT_BITS) / counts.clip(min=1) + 0.5)
    return to_device(rows, device), to_device(weights.astype(np.int32), device)
