"""Square crops of PIL images, and the resizing that goes with them."""

import random

from PIL import Image


def centre_crop(image: Image.Image, size: int, resample: Image.Resampling) -> Image.Image:
    """Resize the short side to `size`, and return the central square."""
    image = with_short_side(image, size, resample)
    left, top = round((image.width - size) / 2), round((image.height - size) / 2)
    return image.crop((left, top, left + size, top + size))


def random_crop(image: Image.Image, size: int, padding: int = 0) -> Image.Image:
    """Return a random square that may reach `padding` pixels outside the image, where it is black."""
    left = random.randint(-padding, image.width - size + padding)
    top = random.randint(-padding, image.height - size + padding)
    return image.crop((left, top, left + size, top + size))


def with_short_side(image: Image.Image, side: int, resample: Image.Resampling) -> Image.Image:
    """Resize the image so that its short side is `side`, keeping the aspect ratio."""
    short = min(image.size)
    if short == side:
        return image
    return image.resize((side * image.width // short, side * image.height // short), resample)
