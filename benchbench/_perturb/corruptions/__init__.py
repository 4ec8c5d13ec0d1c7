"""The 19 corruptions of ImageNet-C and CIFAR-10-C (Hendrycks and Dietterich 2019).

Each corruption is a function of uint8 N x H x W x 3 pixels, their `RandomStreams`, and its parameters from
table.py. It returns pixels of the same kind. "The original" means the authors' code in hendrycks/robustness.

An image's bytes must not depend on its batch or on the thread count. So unless the result is exact, the
operations use no matrix product, convolution or floating-point reduction, whose order of summation varies
with both, and no fused multiply-add (`alpha=`, `lerp`, `addcmul`).

The host works out a few numbers per image at most, for the whole batch at once. It must not wait for a GPU:
its values go through `to_device`, and only `drops.joined_to` reads anything back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import suggestion
from benchbench._perturb.corruptions import codec, frost
from benchbench._perturb.corruptions.planes import images_at_once
from benchbench._perturb.corruptions.randomness import RandomStreams
from benchbench._perturb.corruptions.table import CORRUPTIONS

NAMES = tuple(CORRUPTIONS)
SEVERITIES = (1, 2, 3, 4, 5)
CIFAR_SIDE = 32
SMALLEST_SIDE = 8
# Increase this with any change to the generated pixels, so that old and new images are never mixed.
VERSION = 1


def check_available() -> None:
    """Raise an error if the photographs that frost needs cannot be read."""
    frost.photographs()


def corrupt(pixels: Tensor, name: str, severity: int, seeds: Sequence[int]) -> Tensor:
    """Corrupt uint8 N x H x W x 3 pixels, given one seed per image.

    The result includes the JPEG compression of ImageNet-C's released files. Images of 32 x 32 get
    CIFAR-10-C's parameters instead, and no compression.
    """
    distorted = distort(pixels, name, severity, seeds)
    if _is_cifar(pixels):
        return distorted
    return codec.through_jpeg(distorted, codec.RELEASE_QUALITY)


def distort(pixels: Tensor, name: str, severity: int, seeds: Sequence[int]) -> Tensor:
    """Corrupt the pixels as `corrupt` does, but without the final JPEG compression."""
    check_condition(name, severity)
    _check_batch(pixels, seeds)
    if pixels.device.type not in ("cpu", "cuda", "meta"):
        # Other backends lack some of the operations in some releases of torch.
        return distort(pixels.cpu(), name, severity, seeds).to(pixels.device)
    corruption = CORRUPTIONS[name]
    parameters = (corruption.cifar if _is_cifar(pixels) else corruption.imagenet)[severity - 1]
    arguments = parameters if isinstance(parameters, tuple) else (parameters,)
    step = images_at_once(pixels.shape[1], pixels.shape[2], pixels.device, corruption.cost)
    distorted = torch.empty_like(pixels, memory_format=torch.contiguous_format)
    with torch.autocast("cuda" if pixels.is_cuda else "cpu", enabled=False):
        for start in range(0, len(pixels), step):
            part = slice(start, start + step)
            rng = RandomStreams(seeds[part], pixels.device)
            distorted[part] = corruption.apply(pixels[part].contiguous(), rng, *arguments)
    return distorted


def check_condition(name: str, severity: int) -> None:
    """Raise an error for an unknown corruption or severity."""
    if name not in CORRUPTIONS:
        raise BenchbenchError(
            f"There is no corruption '{name}'.{suggestion(name, NAMES)} The names are {', '.join(NAMES)}."
        )
    if severity not in SEVERITIES:
        raise BenchbenchError(f"There is no severity {severity}. Choose from 1 to 5.")


def check_size(height: int, width: int) -> None:
    """Raise an error for images that are too small to corrupt."""
    if min(height, width) < SMALLEST_SIDE:
        raise BenchbenchError(
            f"Cannot corrupt images of {height} x {width} pixels. Use at least {SMALLEST_SIDE} a side."
        )


def _is_cifar(pixels: Tensor) -> bool:
    return pixels.shape[1] == pixels.shape[2] == CIFAR_SIDE


def _check_batch(pixels: Tensor, seeds: Sequence[int]) -> None:
    if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
        raise BenchbenchError(
            f"Cannot corrupt {pixels.dtype} pixels of shape {tuple(pixels.shape)}. Give uint8 N x H x W x 3."
        )
    check_size(*pixels.shape[1:3])
    if len(seeds) != len(pixels):
        raise BenchbenchError(f"There are {len(seeds)} seeds for {len(pixels)} images. Give one for each.")
