"""A perturbation that a user wrote, with checks for output that would give a wrong figure."""

from collections.abc import Callable, Sequence

import torch
import xxhash
from torch import Tensor

from benchbench._core.device import is_out_of_memory, seeded_randomness, to_unit_floats
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.sizes import Size, equal_side, sides

# Filters and interpolation overshoot by this much through rounding alone.
_ROUNDING = 1e-3


def apply_checked(transform: Callable[[Tensor], object], pixels: Tensor, subject: str) -> Tensor:
    """Return the transform of uint8 N x H x W x 3 pixels. `subject` opens any error message."""
    images = to_unit_floats(pixels)
    try:
        # The model's precision must not change what it is shown.
        with torch.autocast(images.device.type, enabled=False):
            output = transform(images)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BenchbenchError(f"{subject} failed ({describe(error)}). Fix the plug-in.") from error
    return checked_pixels(output, images, subject)


def checked_pixels(output: object, images: Tensor, subject: str) -> Tensor:
    """Return the output as float32 pixels, or raise unless it is shaped like `images` and lies in 0..1."""
    shape = images.shape
    if not isinstance(output, Tensor) or output.shape != shape or not output.is_floating_point():
        found = f"{output.dtype} of shape {list(output.shape)}" if isinstance(output, Tensor) else None
        raise BenchbenchError(
            f"{subject} returned {found or type(output).__name__}. Return a float tensor of shape "
            f"{list(shape)}, like its input."
        )
    low, high = map(float, output.detach().aminmax())
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise BenchbenchError(
            f"{subject} returned values from {low:g} to {high:g}. Return pixels in 0..1, for example with "
            ".clamp(0, 1), and do not normalise them."
        )
    return output.detach().to(images.device, torch.float32).clamp(0, 1)


def fingerprint(perturb: Callable[[Tensor, Sequence[int]], Tensor], size: Size, subject: str) -> str:
    """Return a hash of what a perturbation does to two synthetic images. Raise if it does not repeat.

    It shows changes that the code's text does not, such as those in a global or in an imported function.
    """
    y, x, channel = (torch.arange(count, device="cpu") for count in (*sides(size), 3))
    y, x = y[:, None, None], x[:, None]
    ramps, texture = (
        (x * (channel + 1) + 2 * y) * 50 // equal_side(size),
        x * x * 7 + y * (x + 3) * (channel + 1),
    )
    pixels = (torch.stack([ramps, texture]) % 256).to(torch.uint8)
    with torch.no_grad(), seeded_randomness(pixels.device):
        together, alone = perturb(pixels, [1, 2]), perturb(pixels[1:], [2])
    if (together[1:] - alone).abs().mean() > _ROUNDING:
        raise BenchbenchError(
            f"{subject} gives other pixels for the same image and seed in another batch, so its figures "
            "would not repeat. Draw random numbers from each image's seed, as in "
            "torch.Generator().manual_seed(seeds[i]), and use no other image of the batch."
        )
    return coarse_digest(together)


def coarse_digest(images: Tensor) -> str:
    """Return a hash of a batch that is coarse and rounded, so that machines agree on it."""
    moments = torch.cat([images, images**2]).double()
    summary = (torch.nn.functional.adaptive_avg_pool2d(moments, 2) * 997).round().long()
    return xxhash.xxh3_64_hexdigest(repr(summary.tolist()).encode())
