"""A baseline 4:2:0 JPEG save and load that gives the results of libjpeg-turbo's integer arithmetic.

Entropy coding loses nothing, so it is left out. CUDA has no integer matrix product, so the DCT runs in
float64, where its sums are exact. The private functions take C x N x H x W planes, centred on zero.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._perturb.corruptions.planes import look_up

_BLOCK = 8
_MID_GREY = 128

_COLOUR_BITS = 16
_HALF = 1 << (_COLOUR_BITS - 1)
# Each row has the weights of red, green and blue, then what is added before the shift.
_TO_YCC = (
    (19595, 38470, 7471, _HALF - (_MID_GREY << _COLOUR_BITS)),
    (-11059, -21709, 32768, _HALF - 1),
    (32768, -27439, -5329, _HALF - 1),
)
# What Cb and Cr add to the luma, for red, green and blue.
_FROM_CHROMA = ((0, -22554, 116130), (91881, -46802, 0))

_COSINE_BITS = 13
# Bits that a transform keeps between its two passes, and the factor of 8 that the two gain.
_GUARD_BITS, _GAIN_BITS = 2, 3
# The "accurate integer" DCT rounds only at the end of a pass, so a pass is this matrix. Its entries
# are sums of rounded constants, which is why equal cosines differ by one here and there.
_COSINES = (
    (8192, 8192, 8192, 8192, 8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260, -2260, -6437, -9633, -11363),
    (10703, 4433, -4433, -10703, -10703, -4433, 4433, 10703),
    (9633, -2259, -11362, -6436, 6436, 11362, 2259, -9633),
    (8192, -8192, -8192, 8192, 8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633, -9633, -2261, 11362, -6437),
    (4433, -10704, 10704, -4433, -4433, 10704, -10704, 4433),
    (2260, -6436, 9633, -11363, 11363, -9633, 6436, -2260),
)
_INVERSE = tuple(zip(*_COSINES, strict=True))
# Too small to change any rounding but that of an exact half.
_NUDGE = 2.0**-20

Matrix = tuple[tuple[int, ...], ...]


def round_trip(pixels: Tensor, luma_steps: Matrix, chroma_steps: Matrix) -> Tensor:
    """Return uint8 N x H x W x 3 pixels, at least 5 wide, after JPEG coding with these quantisers."""
    _, height, width, _ = pixels.shape
    planes = _to_ycc(pixels.permute(3, 0, 1, 2))
    [luma] = _quantised(planes[:1], luma_steps)[..., :width]
    chroma = _quantised(_halved(planes[1:]), chroma_steps)[..., : (width + 1) // 2]
    blue, red = _doubled(chroma)[..., :height, :width]
    tints = look_up(_tints(pixels.device), red.int().add_(blue, alpha=256).add_(257 * _MID_GREY))
    return tints.add_(luma[..., None]).clamp_(0, 255).to(torch.uint8)


@cache
def _on_device(matrix: Matrix, device: torch.device, scale: float | None = None) -> Tensor:
    """Return the matrix in int32, or times `scale` in float64."""
    return to_device(np.array(matrix, np.int32) if scale is None else np.array(matrix) * scale, device)


def _to_ycc(planes: Tensor) -> Tensor:
    *weights, total = _on_device(_TO_YCC, planes.device)[..., None, None, None].unbind(1)
    for weight, plane in zip(
        weights, planes.to(torch.int32, memory_format=torch.contiguous_format), strict=True
    ):
        total = torch.addcmul(total, weight, plane)
    return total.bitwise_right_shift_(_COLOUR_BITS)


@cache
def _tints(device: torch.device) -> Tensor:
    """Return the RGB colour of each pair of Cb and Cr at a luma of zero, unclipped."""
    pairs = np.indices((256, 256)).reshape(2, -1).T - _MID_GREY
    return to_device((((pairs @ _FROM_CHROMA + _HALF) >> _COLOUR_BITS) + _MID_GREY).astype(np.int16), device)


def _extended(planes: Tensor, dim: int, multiple: int) -> Tensor:
    """Repeat the last row or column until their number is a multiple of `multiple`."""
    missing = -planes.shape[dim] % multiple
    return torch.cat([planes, *[planes.narrow(dim, -1, 1)] * missing], dim) if missing else planes


def _halved(chroma: Tensor) -> Tensor:
    """Downsample chroma. As in libjpeg, columns are padded to whole blocks first, but rows only later."""
    chroma = _extended(_extended(chroma, 2, 2), 3, 2 * _BLOCK)
    pairs = chroma[:, :, ::2] + chroma[:, :, 1::2]
    totals = pairs[..., ::2] + pairs[..., 1::2]
    # libjpeg rounds halves down and up in turn.
    totals[..., 1::2].add_(1)
    return totals.add_(1).bitwise_right_shift_(2)


def _doubled(chroma: Tensor) -> Tensor:
    totals = _interpolated(_interpolated(chroma, 2), 3)
    # libjpeg rounds halves up and down in turn.
    totals[..., ::2].add_(1)
    return totals.add_(7).bitwise_right_shift_(4)


def _interpolated(planes: Tensor, dim: int) -> Tensor:
    """Double the samples along `dim`. Each is three times the nearest plus the next nearest."""
    size = planes.shape[dim]
    padded = torch.cat([planes.narrow(dim, 0, 1), planes, planes.narrow(dim, -1, 1)], dim)
    sides = [padded.narrow(dim, start, size).add(planes, alpha=3) for start in (0, 2)]
    return torch.stack(sides, dim + 1).flatten(dim, dim + 1)


def _quantised(planes: Tensor, table: Matrix) -> Tensor:
    """Return int16 planes after quantising their DCT, with the columns still padded to whole blocks."""
    padded = _extended(_extended(planes, 2, _BLOCK), 3, _BLOCK)
    # With the blocks along the last axis, neighbouring threads read neighbouring values.
    tiles = padded.unflatten(3, (-1, _BLOCK)).unflatten(2, (-1, _BLOCK)).permute(3, 5, 0, 1, 2, 4)
    blocks = tiles.to(torch.float64, memory_format=torch.contiguous_format).flatten(2)
    blocks = _across(blocks, _COSINES, _COSINE_BITS - _GUARD_BITS)
    blocks = _down(blocks, _COSINES, _COSINE_BITS + _GUARD_BITS)
    # With slightly smaller divisors, halves round away from zero.
    divisors = _on_device(table, planes.device, (1 << _GAIN_BITS) * (1 - _NUDGE**2))
    blocks.div_(divisors[..., None]).round_().mul_(_on_device(table, planes.device, 1.0)[..., None])
    blocks = _down(blocks, _INVERSE, _COSINE_BITS - _GUARD_BITS)
    blocks = _across(blocks, _INVERSE, _COSINE_BITS + _GUARD_BITS + _GAIN_BITS)

    tiles = blocks.view(tiles.shape).permute(2, 3, 4, 0, 5, 1)
    levels = tiles.to(torch.int16, memory_format=torch.contiguous_format).view(padded.shape)
    return levels.clamp_(-_MID_GREY, _MID_GREY - 1)[:, :, : planes.shape[2]]


def _down(blocks: Tensor, matrix: Matrix, bits: int) -> Tensor:
    return _across(blocks.view(1, _BLOCK, -1), matrix, bits).view(blocks.shape)


def _across(blocks: Tensor, matrix: Matrix, bits: int) -> Tensor:
    """Multiply the middle axis by the matrix, and round away the lowest `bits`. This overwrites `blocks`."""
    # The matrix's first column is positive, so this raises every result and halves round up.
    blocks[:, 0].add_(_NUDGE)
    scaled = _on_device(matrix, blocks.device, 2.0**-bits)
    return torch.bmm(scaled.expand(len(blocks), -1, -1), blocks).round_()
