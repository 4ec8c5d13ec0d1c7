"""Decoding of image files to uint8 pixels, bit for bit as torchvision's Pillow transforms do.

`read_image` decodes one file, and `framed` resizes and crops it.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from benchbench._benchmarks.geometry import Geometry, PreCropped, ResizeAndCrop, Transformed, Unresized
from benchbench._core.errors import describe
from benchbench._core.sizes import sides, sides_text, size_of
from benchbench._data import limits
from benchbench._data.containers.base import UnreadableImage
from benchbench._data.decode.deep_images import follows_tags, in_8_bits, is_deep
from benchbench._data.decode.unfit import UnfitImage as UnfitImage
from benchbench._results.image_facts import ImageFacts, Trait

if TYPE_CHECKING:  # Worker processes would spend a third of a second on it.
    from benchbench._options import Exif

_USUAL_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF")
# Pillow hands these to outside programs, or can only identify them.
_REFUSED_FORMATS = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "IPTC")
_FORMATS_THAT_NEED_MORE = {
    (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1"): "HEIC, which Pillow cannot read by itself",
    (b"ftypavif", b"ftypavis"): "AVIF, which needs Pillow 11.3 or later",
    (b"JXL \r\n",): "JPEG XL, which this Pillow cannot read",
}
# By EXIF orientation. ImageOps.exif_transpose would also rewrite the EXIF data, and fail where it is odd.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    content: bytes, exif: Exif | None = None, bit_depth: int | None = None
) -> tuple[Image.Image, ImageFacts]:
    """Return a file's image in RGB, and what was found out about it. The format is told by the content.

    `exif` is None for official sets, whose scripts ignore the orientation.
    """
    with _explaining_failure(content):
        file = _open(content)
        image, traits = in_8_bits(file, content, bit_depth) if is_deep(file, content) else (file, Trait(0))
        image.load()
        size, orientation = image.size, exif and _orientation(file)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            traits |= Trait.TRANSPARENT if image.getchannel("A").getextrema() != (255, 255) else 0
        if orientation and exif == "apply":
            image = image.transpose(_TRANSPOSITIONS[orientation])
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        return rgb, ImageFacts(*size, int(traits | _exif_traits(orientation, exif)))


def read_facts(content: bytes, exif: Exif | None, bit_depth: int | None = None) -> ImageFacts:
    """Return what `read_image` would find out. A JPEG's header tells it all, which saves decoding."""
    with _explaining_failure(content):
        if (image := _open(content)).format == "JPEG":
            return ImageFacts(*image.size, int(_exif_traits(exif and _orientation(image), exif)))
    return read_image(content, exif, bit_depth)[1]


def needs_its_tags(content: bytes, bit_depth: int | None) -> bool:
    """Return whether a deep file would get the trait FOLLOWS_TAGS, from its header alone."""
    with _explaining_failure(content):
        return follows_tags(_open(content), bit_depth)


def unread_layers(content: bytes) -> str | None:
    """Return in words the pages or bands of a TIFF that decoding drops. Alpha and thumbnails are none."""
    with _explaining_failure(content):
        if not isinstance(image := _open(content), TiffImagePlugin.TiffImageFile):
            return None
        bands, read = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1), len(set(image.getbands()) - {"X"})
        if bands > read:
            return f"{bands} bands, of which {read} {'is' if read == 1 else 'are'} read"
        size = image.size
        pages = sum(page.size == size for page in ImageSequence.Iterator(image))
        return f"{pages} pages, of which the first is read" if pages > 1 else None


def _open(content: bytes) -> ImageFile.ImageFile:
    try:
        image = Image.open(io.BytesIO(content), formats=_USUAL_FORMATS)
    except UnidentifiedImageError:
        _load_plugins()
        formats = [name for name in Image.ID if name not in (*_USUAL_FORMATS, *_REFUSED_FORMATS)]
        image = Image.open(io.BytesIO(content), formats=formats)
    if image.width * image.height > limits.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError
    return image


@cache
def _load_plugins() -> None:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


@contextmanager
def _explaining_failure(content: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImage(_why_unidentified(content)) from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"it is over the limit of {limits.MAX_IMAGE_PIXELS:,} pixels") from None
    except (MemoryError, UnreadableImage, UnfitImage):
        raise
    except Exception as error:  # Damaged files make Pillow's decoders raise many types.
        raise UnreadableImage(describe(error)) from None


def _why_unidentified(content: bytes) -> str:
    for marks, what in _FORMATS_THAT_NEED_MORE.items():
        if content[4:12].startswith(marks):
            install = "install pillow-heif, or " if "HEIC" in what else ""
            return f"it is damaged or is {what}; {install}convert it to PNG"
    if content.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return "it is damaged, or is a TIFF whose bands Pillow cannot read; save it as RGB or grey"
    return "it is not an image" if content else "the file is empty"


def _orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation of an image that is not stored upright."""
    with suppress(Exception):  # Viewers also show an image with damaged EXIF data as it is stored.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TRANSPOSITIONS:
            return int(orientation)
    return None


def _exif_traits(orientation: int | None, exif: Exif | None) -> Trait:
    if not orientation:
        return Trait(0)
    return Trait.EXIF_ROTATION | Trait.EXIF_APPLIED if exif == "apply" else Trait.EXIF_ROTATION


Pixels = NDArray[Any]
"""An image as uint8 H x W x 3, or as float32 3 x H x W in 0..1 from the user's own transform."""

_MAX_RESIZED_PIXELS = 200_000_000


class WrongFrameSize(UnreadableImage):
    """The error for a file of a pre-cropped set that does not have the set's size."""

    def __init__(self, image: Image.Image, side: int) -> None:
        super().__init__(f"it is {image.width} x {image.height}, and this set's images are {side} x {side}")
        self.side = side


@contextmanager
def refusing_truncated_images() -> Iterator[None]:
    """Make Pillow refuse cut-off files. Training scripts often tell it to fill them with grey."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def to_pixels(content: bytes, geometry: Geometry) -> Pixels:
    """Return a file's pixels after resizing and cropping."""
    return framed(decode_for(content, geometry)[0], geometry)


def decode_for(content: bytes, geometry: Geometry) -> tuple[Image.Image, ImageFacts]:
    """Return a file's RGB image and facts, under the geometry's rules of decoding and its stored size."""
    image, facts = read_image(content, geometry.exif, geometry.bit_depth)
    if isinstance(geometry, PreCropped):
        return check_size(image, geometry.stored), facts
    return without_border(image, geometry.border), facts


def without_border(image: Image.Image, border: int) -> Image.Image:
    """Return an image with this many pixels cut from each side."""
    if min(image.size) <= 2 * border:
        raise UnreadableImage(f"at {image.width} x {image.height} it is nothing but border")
    return ImageOps.crop(image, border) if border else image


def framed(image: Image.Image, geometry: Geometry) -> Pixels:
    """Return an image's pixels after the geometry's resizing and cropping."""
    if isinstance(geometry, Transformed):
        if (size := size_of(*(pixels := geometry(image)).shape[1:])) != geometry.size:
            raise UnfitImage(
                f"the transform makes it {sides_text(size)}, and the first image "
                f"{sides_text(geometry.size)}. Add a resize or crop that gives every image one size"
            )
        return pixels
    if isinstance(geometry, Unresized):
        if (size := size_of(image.height, image.width)) != geometry.size:
            raise UnfitImage(
                f"its height and width are {sides_text(size)}, and --preprocess none needs every image to be "
                f"{sides_text(geometry.size)}. Use --preprocess squash for images of several sizes"
            )
    elif not isinstance(geometry, PreCropped):
        image = _resize_and_crop(image, geometry)
    elif geometry.size != geometry.stored:
        side = max(sides(geometry.size))
        image = _resize_and_crop(image, ResizeAndCrop(geometry.size, geometry.interpolation, side))
    return np.asarray(image)


def each_framed(images: Pixels, geometry: Geometry) -> Pixels:
    """Return `framed` of each of these uint8 N x H x W x 3 images."""
    return np.stack([framed(Image.fromarray(image), geometry) for image in images])


def decode(
    content: bytes, stored_side: int | None = None, exif: Exif | None = None, bit_depth: int | None = None
) -> Image.Image:
    """Return a file's RGB image. `stored_side` is the size that a pre-cropped set's files must have."""
    return check_size(read_image(content, exif, bit_depth)[0], stored_side)


def check_size(image: Image.Image, stored_side: int | None) -> Image.Image:
    """Return the image, or raise WrongFrameSize if `stored_side` is given and is not its size."""
    if stored_side and image.size != (stored_side, stored_side):
        raise WrongFrameSize(image, stored_side)
    return image


def _resize_and_crop(image: Image.Image, geometry: ResizeAndCrop) -> Image.Image:
    height, width = sides(geometry.resize)
    if height != width and not geometry.squash:
        # torchvision has no such resize, so this rounds as timm does.
        ratio = min(image.height / height, image.width / width)
        height, width = round(image.height / ratio), round(image.width / ratio)
    elif not geometry.squash:
        # torchvision truncates the long side, and rounds the crop's offset half to even.
        long_side = int(width * max(image.size) / min(image.size))
        width, height = (width, long_side) if image.width <= image.height else (long_side, height)
    if width * height > _MAX_RESIZED_PIXELS:
        raise UnreadableImage(f"at {image.width} x {image.height} it is too narrow to resize")
    resampling = Image.Resampling[geometry.interpolation.upper()]
    crop_height, crop_width = sides(geometry.size)
    left, top = round((width - crop_width) / 2), round((height - crop_height) / 2)
    if resampling != Image.Resampling.NEAREST and image.width - width >= image.height - height > 0:
        # Pillow shrinks such an image's width and then its height, and rounds in between. So a crop between
        # the two changes no pixel. For other shapes, its order depends on its release.
        image = image.resize((width, image.height), resampling).crop(
            (left, 0, left + crop_width, image.height)
        )
        width, left = crop_width, 0
    return image.resize((width, height), resampling).crop((left, top, left + crop_width, top + crop_height))
