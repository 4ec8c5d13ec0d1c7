"""`benchbench.corrupt`, which imports torch only when it is called."""

from numbers import Integral
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from PIL import Image

from benchbench._core.errors import BenchbenchError
from benchbench._core.extras import LazyModule
from benchbench._perturb.seeds import seeds_for

if TYPE_CHECKING:
    import torch
else:
    torch = LazyModule("torch")

_Images = TypeVar("_Images", "torch.Tensor", Image.Image)


def corrupt(images: _Images, name: str, severity: int, seed: int = 0) -> _Images:
    """Return a copy of the images under one of ImageNet-C's 19 corruptions.

    The steps are those of the "corruptions" benchmark, and end with ImageNet-C's JPEG compression. Images of
    32 x 32 get CIFAR-10-C's parameters instead, and no compression.

    Args:
        images: A uint8 RGB tensor of N x 3 x H x W or 3 x H x W, or one PIL image, which comes back in RGB.
            Each side must have at least 8 pixels.
        name: The corruption, such as "fog" or "motion_blur".
        severity: Its strength, from 1 to 5.
        seed: With an image's position in the batch, it decides that image's random draws. Pass another seed
            for each batch to get other draws.

    Raises:
        BenchbenchError: On an unknown name or severity, or images of another type or shape.
    """
    from benchbench._perturb import corruptions

    for keyword, value in (("severity", severity), ("seed", seed)):
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise BenchbenchError(f"The {keyword} is {value!r:.80}. Give a whole number.")
    pixels = _pixels_of(images)
    seeds = seeds_for(seed, [str(position) for position in range(len(pixels))], f"{name}/{severity}")
    corrupted = corruptions.corrupt(pixels, str(name), int(severity), seeds)
    if isinstance(images, Image.Image):
        return Image.fromarray(corrupted[0].numpy())
    return corrupted.permute(0, 3, 1, 2).contiguous().view(images.shape)


def _pixels_of(images: object) -> "torch.Tensor":
    """Return the images as uint8 N x H x W x 3, or raise an error that says how to convert them."""
    if isinstance(images, Image.Image):
        if images.mode.startswith(("I", "F")):
            raise BenchbenchError(
                f"Cannot corrupt an image of mode {images.mode}, whose values would be clipped at 255. "
                "Scale it to 8 bits first."
            )
        return torch.from_numpy(np.array(images.convert("RGB")))[None]
    if not isinstance(images, torch.Tensor):
        raise BenchbenchError(
            f"Cannot corrupt an object of type {type(images).__name__}. Give a uint8 tensor of "
            "N x 3 x H x W, or one PIL image. PIL.Image.fromarray makes one of an H x W x 3 array."
        )
    if images.dtype != torch.uint8:
        raise BenchbenchError(
            f"Cannot corrupt {images.dtype} pixels. Give uint8 ones, before any normalisation. Convert "
            "floats in 0..1 with (images * 255).round().byte()."
        )
    if images.ndim not in (3, 4) or images.shape[-3] != 3:
        raise BenchbenchError(
            f"Cannot corrupt a tensor of shape {list(images.shape)}. Give N x 3 x H x W: move channels that "
            "come last with images.movedim(-1, -3), and repeat a grey channel three times."
        )
    return (images if images.ndim == 4 else images[None]).permute(0, 2, 3, 1)
