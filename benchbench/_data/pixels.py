"""Bytes to uint8 pixels, bit for bit as torchvision's Pillow transforms make them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from benchbench._benchmarks.geometry import Geometry, PreCropped, ResizeAndCrop
from benchbench._data import limits
from benchbench._errors import describe

Pixels = NDArray[np.uint8]

# Pillow would otherwise hand some formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")
_MOST_RESIZED_PIXELS = 200_000_000


class UnreadableImage(Exception):
    """The message is the reason, without the path."""


class WrongFrameSize(UnreadableImage):
    """A file of a pre-cropped set that does not have the set's size."""

    def __init__(self, image: Image.Image, side: int) -> None:
        super().__init__(f"it is {image.width} x {image.height}, and this set's images are {side} x {side}")
        self.side = side


def reason_of(error: OSError | UnreadableImage) -> str:
    """Without the path, which differs between copies of the data."""
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


@contextmanager
def refusing_truncated_images() -> Iterator[None]:
    """Training scripts often switch this Pillow global on, which fills a cut-off file with grey."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def to_pixels(content: bytes, geometry: Geometry) -> Pixels:
    """Height x width x RGB."""
    return framed(decode(content, stored_side(geometry)), geometry)


def stored_side(geometry: Geometry) -> int | None:
    return geometry.stored if isinstance(geometry, PreCropped) else None


def framed(image: Image.Image, geometry: Geometry) -> Pixels:
    if isinstance(geometry, PreCropped):
        return np.asarray(_whole_frame(image, geometry))
    return np.asarray(_resize_and_crop(image, geometry))


def decode(content: bytes, stored_side: int | None = None) -> Image.Image:
    """In RGB. `stored_side` is the size that a pre-cropped set's files must have."""
    image = _decode(content)
    if stored_side and image.size != (stored_side, stored_side):
        raise WrongFrameSize(image, stored_side)
    return image


def _decode(content: bytes) -> Image.Image:
    """By content, not by name. EXIF orientation is ignored, as in the official scripts."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > limits.MOST_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")
    except UnidentifiedImageError:
        raise UnreadableImage("it is not an image" if content else "the file is empty") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it is over the limit of {limits.MOST_IMAGE_PIXELS:,} pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Damaged files make Pillow's decoders raise many types.
        raise UnreadableImage(describe(error)) from None


def _whole_frame(image: Image.Image, geometry: PreCropped) -> Image.Image:
    if geometry.size == geometry.stored:
        return image
    return image.resize((geometry.size, geometry.size), Image.Resampling[geometry.interpolation.upper()])


def _resize_and_crop(image: Image.Image, geometry: ResizeAndCrop) -> Image.Image:
    width = height = geometry.resize
    if not geometry.squash:
        # torchvision truncates the long side, and rounds the crop's offset half to even.
        long_side = int(geometry.resize * max(image.size) / min(image.size))
        width, height = (width, long_side) if image.width <= image.height else (long_side, height)
    if width * height > _MOST_RESIZED_PIXELS:
        raise UnreadableImage(f"at {image.width} x {image.height} it is too narrow to resize")
    image = image.resize((width, height), Image.Resampling[geometry.interpolation.upper()])
    left, top = round((width - geometry.size) / 2), round((height - geometry.size) / 2)
    return image.crop((left, top, left + geometry.size, top + geometry.size))
