"""The steps that Pillow defines. They run on the CPU."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchbench._perturb.corruptions.draws import Draws

RELEASE_QUALITY = 85


def jpeg_compression(pixels: Tensor, _: Draws, quality: int) -> Tensor:
    return through_jpeg(pixels, quality)


def pixelate(pixels: Tensor, _: Draws, scale: float) -> Tensor:
    def coarsen(image: Image.Image) -> Image.Image:
        small = image.resize((int(image.width * scale), int(image.height * scale)), Image.Resampling.BOX)
        return small.resize(image.size, Image.Resampling.BOX)

    return _each_image(pixels, coarsen)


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
