"""The steps that Pillow defines. They run on the CPU."""

import io
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchbench._perturb.corruptions.draws import Draws

RELEASE_QUALITY = 85


def jpeg_compression(pixels: Tensor, _: Draws, quality: int) -> Tensor:
    return through_jpeg(pixels, quality)


def pixelate(pixels: Tensor, _: Draws, scale: float) -> Tensor:
    size = pixels.shape[2], pixels.shape[1]
    small = int(size[0] * scale), int(size[1] * scale)
    enlarge = Image.Resampling.NEAREST if all(map(_nearest_is_box, small, size)) else Image.Resampling.BOX
    return _each_image(pixels, lambda image: image.resize(small, Image.Resampling.BOX).resize(size, enlarge))


@cache
def _nearest_is_box(small: int, large: int) -> bool:
    """Nearest is much the faster way to enlarge, but at some sizes it breaks ties differently."""
    ramp = Image.fromarray(np.arange(small, dtype=np.float32)[None])
    nearest, box = (ramp.resize((large, 1), way) for way in (Image.Resampling.NEAREST, Image.Resampling.BOX))
    return nearest.tobytes() == box.tobytes()


def through_jpeg(pixels: Tensor, quality: int) -> Tensor:
    return _each_image(
        pixels, lambda image: Image.open(io.BytesIO(to_jpeg(image, quality)), formats=["JPEG"])
    )


def to_jpeg(image: Image.Image, quality: int, optimise: bool = False) -> bytes:
    """Optimising shrinks the file and leaves its pixels as they are."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, optimize=optimise)
    return file.getvalue()


def _each_image(pixels: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    images = pixels.cpu().numpy()
    changed = np.empty(images.shape, np.uint8)
    for index, image in enumerate(images):
        changed[index] = np.asarray(change(Image.fromarray(image)))
    return torch.from_numpy(changed).to(pixels.device)
