"""Perturbations that users wrote, with checks for output that would give a wrong figure.

A plug-in's transform takes a whole batch. The function of --perturbation takes one image at a time.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from benchbench._core.device import is_out_of_memory, seeded_randomness, to_unit_floats
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.sizes import Size, equal_side, sides

# Filters and interpolation overshoot by this much through rounding alone.
_ROUNDING = 1e-3

_TEST_IMAGES = 12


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
    return _checked_pixels(output, images, subject)


def _checked_pixels(output: object, images: Tensor, subject: str) -> Tensor:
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
    return _coarse_digest(together)


def _coarse_digest(images: Tensor) -> str:
    """Return a hash of a batch that is coarse and rounded, so that machines agree on it."""
    moments = torch.cat([images, images**2]).double()
    summary = (torch.nn.functional.adaptive_avg_pool2d(moments, 2) * 997).round().long()
    return xxhash.xxh3_64_hexdigest(repr(summary.tolist()).encode())


@contextmanager
def restoring_generators() -> Iterator[None]:
    """Give the caller's random state back, since an evaluation may run in the middle of a training."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def apply_to_each(
    function: Callable[..., Any], name: str, pixels: Tensor, severity: int, seeds: Sequence[int]
) -> Tensor:
    """Return `function(image, severity)` for each of uint8 N x H x W x 3 pixels, as one batch of floats.

    The function gets its images on the CPU, so it may use NumPy and draws the same numbers on any device.
    """
    subject, outputs = f"The perturbation {name}, at severity {severity},", []
    with restoring_generators(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        for image, seed in zip(to_unit_floats(pixels.cpu()), seeds, strict=True):
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            try:
                output = function(image.clone(memory_format=torch.contiguous_format), severity)
            except (Exception, SystemExit) as error:
                raise BenchbenchError(
                    f"{subject} failed ({describe(error)}). It is called as function(image, severity), with "
                    "a 3 x H x W float tensor in 0..1. Fix it and run the same command."
                ) from error
            outputs.append(_checked_pixels(output, image, subject))
    return torch.stack(outputs).to(pixels.device)


class FunctionDigests(NamedTuple):
    """Two hashes of what a function does to synthetic images."""

    coarse: str
    """A hash that machines agree on, which therefore decides whether two runs compare."""
    exact: str
    """A hash that shows the smallest change, and so decides whether stored rows are reused."""


def examine(
    function: Callable[..., Any], name: str, size: Size, severities: Sequence[int]
) -> FunctionDigests:
    """Run a function on synthetic images and return its digests. Raise if its output does not repeat."""
    pixels, seeds = _test_images(size), range(_TEST_IMAGES)
    coarse, exact = xxhash.xxh3_64(), xxhash.xxh3_64()
    for severity in severities:
        output = apply_to_each(function, name, pixels, severity, seeds)
        coarse.update(_coarse_digest(output[:2]).encode())
        exact.update(output.contiguous().numpy().tobytes())
        again = apply_to_each(function, name, pixels.flip(0), severity, seeds[::-1]).flip(0)
        if not torch.allclose(output, again, atol=1e-4):
            raise BenchbenchError(
                f"The perturbation {name} gives other pixels when it is called again with the same image and "
                "seed, so its figures would not repeat. The generators of torch, NumPy and `random` are "
                "seeded before each call. Seed any other from those, inside the function: with seed = "
                "random.getrandbits(32), write np.random.default_rng(seed) or A.Compose(..., seed=seed)."
            )
    return FunctionDigests(coarse.hexdigest()[:10], exact.hexdigest())


def _test_images(size: Size) -> Tensor:
    """Return textured uint8 images whose range of values goes from dark to bright."""
    height, width = sides(size)
    number, y, x, channel = np.ogrid[:_TEST_IMAGES, :height, :width, :3]
    texture = (x * x * (7 + number) + y * (x + 3) * (channel + 1)) % 256
    low, span = number % 3 * 96, np.where(number < _TEST_IMAGES // 2, 256, 64)
    return torch.from_numpy(((low + texture * span // 256) % 256).astype(np.uint8))
