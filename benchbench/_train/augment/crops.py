"""Square crops that keep the whole of an image's short side."""

import random

from PIL import Image


def centre_crop(image: Image.Image, size: int, resample: Image.Resampling) -> Image.Image:
    image = with_short_side(image, size, resample)
    left, top = round((image.width - size) / 2), round((image.height - size) / 2)
    return image.crop((left, top, left + size, top + size))


def random_crop(image: Image.Image, size: int, padding: int = 0) -> Image.Image:
    """Pillow fills what lies outside the image with black."""
    left = random.randint(-padding, image.width - size + padding)
    top = random.randint(-padding, image.height - size + padding)
    return image.crop((left, top, left + size, top + size))


def with_short_side(image: Image.Image, side: int, resample: Image.Resampling) -> Image.Image:
    short = min(image.size)
    if short == side:
        return image
    return image.resize((side * image.width // short, side * image.height // short), resample)
