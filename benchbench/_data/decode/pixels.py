"""Decoding of image files to uint8 pixels, bit for bit as torchvision's Pillow transforms do.

`read_image` decodes one file, and `framed` resizes and crops it. An image with more than 8 bits a sample is
called deep, and is scaled by the range that the file or the user states.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, TiffImagePlugin, UnidentifiedImageError

from benchbench._benchmarks.geometry import Geometry, PreCropped, ResizeAndCrop, Transformed, Unresized
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.sizes import sides, sides_text, size_of
from benchbench._data import limits
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._results.image_facts import CHANGES_PIXELS, NARROW_BITS, ImageFacts, Trait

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
_TAG = ExifTags.Base
_FULL = 65535
# Some programs write an image's own brightest value as its MaxSampleValue, so only a sensor's range counts.
_SENSOR_RANGES = (1023, 4095, 16383)
_PNG_BIT_DEPTH = 24
"""The offset of the bit depth in a PNG file."""
# Resampling and arithmetic leave floats a little outside 0..1.
_FLOAT_SLACK = 1 / 510

Pixels = NDArray[Any]
"""An image as uint8 H x W x 3, or as float32 3 x H x W in 0..1 from the user's own transform."""


class UnfitImage(BenchbenchError):
    """The error for a sound image that gives no input of the model's shape or range.

    Such an image is never skipped, since leaving out all of one size or kind would bias the figures.
    The message says what to do.
    """

    def at(self, where: str) -> BenchbenchError:
        """Return the error for the user, which names the image."""
        return BenchbenchError(f"Cannot score {where}: {self}.")


class WrongFrameSize(UnreadableImage):
    """The error for a file of a pre-cropped set that does not have the set's size."""

    def __init__(self, image: Image.Image, side: int) -> None:
        super().__init__(f"it is {image.width} x {image.height}, and this set's images are {side} x {side}")
        self.side = side


def read_image(
    content: bytes, exif: Exif | None = None, bit_depth: int | None = None
) -> tuple[Image.Image, ImageFacts]:
    """Return a file's image in RGB, and what was found out about it. The format is told by the content.

    `exif` is None for official sets, whose scripts ignore the orientation.
    """
    with _explaining_failure(content):
        file = _open(content)
        image, traits = _in_8_bits(file, content, bit_depth) if _is_deep(file, content) else (file, Trait(0))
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
        return _follows_tags(_open(content), bit_depth)


def unread_layers(content: bytes) -> str | None:
    """Return in words the pages or bands of a TIFF that decoding drops. Alpha and thumbnails are none."""
    with _explaining_failure(content):
        if not isinstance(image := _open(content), TiffImagePlugin.TiffImageFile):
            return None
        bands, read = image.tag_v2.get(_TAG.SamplesPerPixel, 1), len(set(image.getbands()) - {"X"})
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
        if (orientation := image.getexif().get(_TAG.Orientation)) in _TRANSPOSITIONS:
            return int(orientation)
    return None


def _exif_traits(orientation: int | None, exif: Exif | None) -> Trait:
    if not orientation:
        return Trait(0)
    return Trait.EXIF_ROTATION | Trait.EXIF_APPLIED if exif == "apply" else Trait.EXIF_ROTATION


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
                f"its height and width are {sides_text(size)}, and {option('preprocess', 'none')} needs "
                f"every image to be {sides_text(geometry.size)}. Use {option('preprocess', 'squash')} for "
                "images of several sizes"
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
    if width * height > limits.MAX_IMAGE_PIXELS:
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


def _is_deep(image: Image.Image, content: bytes) -> bool:
    """Return whether a file has more than 8 bits a sample, which a colour image's mode does not show."""
    if _is_grey(image):
        return True
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    return content[_PNG_BIT_DEPTH] == 16 if image.format == "PNG" else _tag(image, _TAG.BitsPerSample) == 16


def _follows_tags(image: ImageFile.ImageFile, bit_depth: int | None) -> bool:
    """Return whether a deep file that is not loaded yet has TIFF tags that Pillow would not follow."""
    return _has_raw_planes(image) or (not bit_depth and _tag(image, _TAG.MaxSampleValue) in _SENSOR_RANGES)


def _in_8_bits(
    image: ImageFile.ImageFile, content: bytes, bit_depth: int | None
) -> tuple[Image.Image, Trait]:
    """Load a deep file, and scale it to 8 bits. Pillow's own conversion clips a grey one at 255 instead."""
    traits = Trait.FOLLOWS_TAGS if _follows_tags(image, bit_depth) else Trait(0)
    white = _stated_white(image, bit_depth)
    _load(image)
    if _is_grey(image):
        values, traits = np.asarray(image, dtype=np.float64), traits | Trait.RESCALED_GREY
        # Pillow opens a 16-bit PGM, and in older releases a PNG, as 32-bit integers.
        if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
            if white in (None, _FULL) and _holds_bytes(image, values):
                return image.convert("L"), Trait(0)
            white = _white_of_signed(image, values, white)
        is_narrow = 0 < values.max() < 2**NARROW_BITS
    else:
        # Pillow has kept the high byte of each sample.
        values, traits = np.asarray(image)[..., :3], traits | Trait.RESCALED_COLOUR
        is_narrow = values.max() < 2 ** (NARROW_BITS - 8)
    if is_narrow and not white:
        traits |= Trait.NARROW_RANGE
    if not _is_grey(image):
        if white in (None, _FULL):
            return image, traits
        values = values * 256.0 + _low_bytes(image, content)
    is_inverted = _tag(image, _TAG.PhotometricInterpretation) == 0
    return _scaled(values, white or _FULL, is_inverted=is_inverted), traits


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _tag(image: Image.Image, tag: int) -> Any:
    """Return a TIFF tag's value, or its first if it has one for each band."""
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) and value else value


def _stated_white(image: ImageFile.ImageFile, bit_depth: int | None) -> int | None:
    """Return the value that stands for white, once Pillow has loaded the file, if anything states it."""
    if (bits := _tag(image, _TAG.BitsPerSample)) and bits < 16:
        return int(2**bits - 1)
    if image.format == "PPM" and image.tile[0][0] != "raw":
        return _FULL  # Pillow scales a PGM from the largest value that its header allows.
    if bit_depth:
        return int(2**bit_depth - 1)
    return int(most) if (most := _tag(image, _TAG.MaxSampleValue)) in _SENSOR_RANGES else None


def _is_in_unit_range(image: Image.Image, values: NDArray[Any]) -> bool:
    return bool(image.mode == "F" and values.min() >= -_FLOAT_SLACK and values.max() <= 1 + _FLOAT_SLACK)


def _holds_bytes(image: Image.Image, values: NDArray[Any]) -> bool:
    is_whole = values.min() >= 0 and values.max() <= 255 and (values == values.round()).all()
    return bool(is_whole) and not _is_in_unit_range(image, values)


def _white_of_signed(image: Image.Image, values: NDArray[Any], stated: int | None) -> int:
    """Return the value that stands for white in floats, or in signed or 32-bit integers."""
    if _is_in_unit_range(image, values):
        return 1
    if stated and values.min() >= 0:
        return stated
    state_it = f"give {option('bit_depth')}, or " if values.min() >= 0 else ""
    raise UnreadableImage(
        f"its {'floating-point' if image.mode == 'F' else 'signed or 32-bit'} values run from "
        f"{values.min():g} to {values.max():g}, and nothing says which range stands for black to white; "
        f"{state_it}save it with 8 or 16 bits, or as floats in 0..1"
    )


def _scaled(values: NDArray[Any], white: int, *, is_inverted: bool) -> Image.Image:
    if (high := values.max()) > white * (1 + _FLOAT_SLACK * (white == 1)):
        raise UnfitImage(
            f"it holds the value {high:,.0f}, and {white.bit_length()} bits end at {white:,}. Give "
            f"{option('bit_depth')} the number of bits that the files use"
        )
    values = white - values if is_inverted else values
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _has_raw_planes(image: ImageFile.ImageFile) -> bool:
    """Return whether it has uncompressed planes of 16 bits, which Pillow would unpack as 8."""
    has_planes = _tag(image, _TAG.PlanarConfiguration) == 2 and _tag(image, _TAG.BitsPerSample) == 16
    return bool(has_planes and _tag(image, _TAG.Compression) in (None, 1))


def _load(image: ImageFile.ImageFile, *, swaps_bytes: bool = False) -> None:
    if _has_raw_planes(image):
        order = "L" if getattr(image, "tag_v2").prefix == b"II" else "B"  # noqa: B009
        _unpack_as(image, lambda band: image.mode if _is_grey(image) else f"{band};16{order}")
    if swaps_bytes:
        other = {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}
        _unpack_as(image, lambda mode: mode[:-1] + other[mode[-1]])
    image.load()


def _unpack_as(image: ImageFile.ImageFile, changed: Callable[[str], str]) -> None:
    """Change the raw mode of each tile, by which Pillow turns the file's bytes into pixels."""
    tiles: list[Any] = image.tile
    image.tile = [
        ImageFile._Tile(
            codec, box, offset, changed(how) if isinstance(how, str) else (changed(how[0]), *how[1:])
        )
        for codec, box, offset, how in tiles
    ]


def _low_bytes(image: ImageFile.ImageFile, content: bytes) -> NDArray[np.uint8]:
    """Return the bytes that Pillow drops from a colour image, by loading it in the other byte order."""
    # libtiff unpacks planes in its own way, whatever the raw mode says.
    if image.mode == "CMYK" or (_tag(image, _TAG.PlanarConfiguration) == 2 and not _has_raw_planes(image)):
        raise UnreadableImage(
            "Pillow reads only the high 8 bits of CMYK or of compressed colour planes; save it as "
            "interleaved RGB"
        )
    again = Image.open(io.BytesIO(content), formats=[str(image.format)])
    _load(again, swaps_bytes=True)
    return np.asarray(again)[..., :3]


def row_checksum(content: bytes, facts: ImageFacts) -> int:
    """Return the checksum that stands for a file's pixels.

    A file that was rotated or rescaled gets another one, so that its rows are neither reused for nor
    paired with those of a run that read the same bytes as other pixels.
    """
    return checksum(content) ^ (facts.traits & CHANGES_PIXELS)
