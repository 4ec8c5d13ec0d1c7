"""The function of --perturbation, called on one image at a time under that image's seed."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from benchbench._core.device import to_unit_floats
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.sizes import Size, sides
from benchbench._perturb.user_transform import checked_pixels, coarse_digest

_TEST_IMAGES = 12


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
            outputs.append(checked_pixels(output, image, subject))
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
        coarse.update(coarse_digest(output[:2]).encode())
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
