"""The 19 corruptions of ImageNet-C and CIFAR-10-C (Hendrycks and Dietterich 2019).

Each corruption is a function of uint8 N x H x W x 3 pixels, their `RandomStreams`, and its parameters from
the table below. It returns pixels of the same kind. "The original" means the authors' code in
hendrycks/robustness, whose make_imagenet_c.py and make_cifar_c.py give the parameters.

An image's bytes must not depend on its batch or on the thread count. So unless the result is exact, the
operations use no matrix product, convolution or floating-point reduction, whose order of summation varies
with both, and no fused multiply-add (`alpha=`, `lerp`, `addcmul`).

The host works out a few numbers per image at most, for the whole batch at once. It must not wait for a GPU:
its values go through `to_device`, and only `weather.joined_to` reads anything back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import suggestion
from benchbench._perturb.corruptions import blur, codec, digital, noise, weather
from benchbench._perturb.corruptions.planes import images_at_once
from benchbench._perturb.corruptions.randomness import RandomStreams

SEVERITIES = (1, 2, 3, 4, 5)
CIFAR_SIDE = 32
SMALLEST_SIDE = 8
# Increase this with any change to the generated pixels, so that old and new images are never mixed.
# Raise the `protocol` of the benchmark `GeneratedCorruptions` too, so that stored rows are not reused.
VERSION = 1

Parameters = float | tuple[float | str, ...]
# The original's lengths are multiples of 244, a slip for 224 that the released set has.
_SLIP = 244 / 224


@dataclass(frozen=True)
class CorruptionSpec:
    """A corruption's function and its arguments at severities 1 to 5, for each set."""

    apply: Callable[..., Tensor]
    imagenet: Sequence[Parameters]
    cifar: Sequence[Parameters]
    cost: int = 1
    """A GPU takes this many times fewer images at once, to limit its memory."""


_TABLE = (
    CorruptionSpec(noise.gaussian_noise,
        [0.08, 0.12, 0.18, 0.26, 0.38], [0.04, 0.06, 0.08, 0.09, 0.1]),
    CorruptionSpec(noise.shot_noise, [60, 25, 12, 5, 3], [500, 250, 100, 75, 50]),
    CorruptionSpec(noise.impulse_noise,
        [0.03, 0.06, 0.09, 0.17, 0.27], [0.01, 0.02, 0.03, 0.05, 0.07]),
    CorruptionSpec(blur.defocus_blur,
        [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
        [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
        cost=4),
    CorruptionSpec(blur.glass_blur,
        [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
        [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)]),
    CorruptionSpec(blur.motion_blur,
        [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
        [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)]),
    CorruptionSpec(blur.zoom_blur,
        [(1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)],
        [(1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)]),
    CorruptionSpec(weather.snow,
        [(0.1, 0.3, 3, 0.5, 10, 4, 0.8), (0.2, 0.3, 2, 0.5, 12, 4, 0.7), (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
         (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65), (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55)],
        [(0.1, 0.2, 1, 0.6, 8, 3, 0.95), (0.1, 0.2, 1, 0.5, 10, 4, 0.9), (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
         (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85), (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8)]),
    CorruptionSpec(weather.frost,
        [(1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75)],
        [(1, 0.2, 5), (1, 0.3, 5), (0.9, 0.4, 5), (0.85, 0.4, 5), (0.75, 0.45, 5)]),
    CorruptionSpec(weather.fog,
        [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
        [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)]),
    CorruptionSpec(digital.brightness, [0.1, 0.2, 0.3, 0.4, 0.5], [0.05, 0.1, 0.15, 0.2, 0.3]),
    CorruptionSpec(digital.contrast, [0.4, 0.3, 0.2, 0.1, 0.05], [0.75, 0.5, 0.4, 0.3, 0.15]),
    CorruptionSpec(digital.elastic_transform,
        [(_SLIP, 2, 0.7, 0.1), (_SLIP, 2, 0.08, 0.2), (_SLIP, 0.05, 0.01, 0.02), (_SLIP, 0.07, 0.01, 0.02),
         (_SLIP, 0.12, 0.01, 0.02)],
        [(1, 0, 0, 0.08), (1, 0.05, 0.2, 0.07), (1, 0.08, 0.06, 0.06), (1, 0.1, 0.04, 0.05),
         (1, 0.1, 0.03, 0.03)]),
    CorruptionSpec(codec.pixelate, [0.6, 0.5, 0.4, 0.3, 0.25], [0.95, 0.9, 0.85, 0.75, 0.65]),
    CorruptionSpec(codec.jpeg_compression, [25, 18, 15, 10, 7], [80, 65, 58, 50, 40]),
    CorruptionSpec(noise.speckle_noise,
        [0.15, 0.2, 0.35, 0.45, 0.6], [0.06, 0.1, 0.12, 0.16, 0.2]),
    CorruptionSpec(blur.gaussian_blur, [1, 2, 3, 4, 6], [0.4, 0.6, 0.7, 0.8, 1]),
    CorruptionSpec(weather.spatter,
        [("water", 0.65, 0.3, 4, 0.69, 0.6), ("water", 0.65, 0.3, 3, 0.68, 0.6),
         ("water", 0.65, 0.3, 2, 0.68, 0.5), ("mud", 0.65, 0.3, 1, 0.65, 1.5),
         ("mud", 0.67, 0.4, 1, 0.65, 1.5)],
        [("water", 0.62, 0.1, 0.7, 0.7, 0.5), ("water", 0.65, 0.1, 0.8, 0.7, 0.5),
         ("water", 0.65, 0.3, 1, 0.69, 0.5), ("mud", 0.65, 0.1, 0.7, 0.69, 0.6),
         ("mud", 0.65, 0.1, 0.5, 0.68, 0.6)]),
    CorruptionSpec(digital.saturate,
        [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
        [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)]),
)  # fmt: skip

CORRUPTIONS = {corruption.apply.__name__: corruption for corruption in _TABLE}
NAMES = tuple(CORRUPTIONS)


def check_available() -> None:
    """Raise an error if the photographs that frost needs cannot be read."""
    weather.photographs()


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
    if name not in CORRUPTIONS:
        raise BenchbenchError(
            f"There is no corruption '{name}'.{suggestion(name, NAMES)} The names are {', '.join(NAMES)}."
        )
    if severity not in SEVERITIES:
        raise BenchbenchError(f"There is no severity {severity}. Choose from 1 to 5.")
    check_size(*pixels.shape[1:3])
    assert (pixels.dtype, pixels.shape[3:], len(seeds)) == (torch.uint8, (3,), len(pixels))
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


def check_size(height: int, width: int) -> None:
    """Raise an error for images that are too small to corrupt."""
    if min(height, width) < SMALLEST_SIDE:
        raise BenchbenchError(
            f"Cannot corrupt images of {height} x {width} pixels. Use at least {SMALLEST_SIDE} a side."
        )


def _is_cifar(pixels: Tensor) -> bool:
    return pixels.shape[1] == pixels.shape[2] == CIFAR_SIDE
