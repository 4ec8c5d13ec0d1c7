"""Reduction of images with more than 8 bits a sample to 8, by the range that the file or the user states."""

import io
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from benchbench._data.containers.base import UnreadableImage
from benchbench._data.decode.unfit import UnfitImage
from benchbench._results.image_facts import NARROW_BITS, Trait

_TAG = ExifTags.Base
_FULL = 65535
# Some programs write an image's own brightest value as its MaxSampleValue, so only a sensor's range counts.
_SENSOR_RANGES = (1023, 4095, 16383)
_PNG_BIT_DEPTH = 24
"""The offset of the bit depth in a PNG file."""
# Resampling and arithmetic leave floats a little outside 0..1.
_FLOAT_SLACK = 1 / 510


def is_deep(image: Image.Image, content: bytes) -> bool:
    """Return whether a file has more than 8 bits a sample, which a colour image's mode does not show."""
    if _is_grey(image):
        return True
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    return content[_PNG_BIT_DEPTH] == 16 if image.format == "PNG" else _tag(image, _TAG.BitsPerSample) == 16


def follows_tags(image: ImageFile.ImageFile, bit_depth: int | None) -> bool:
    """Return whether a deep file that is not loaded yet has TIFF tags that Pillow would not follow."""
    return _has_raw_planes(image) or (not bit_depth and _tag(image, _TAG.MaxSampleValue) in _SENSOR_RANGES)


def in_8_bits(image: ImageFile.ImageFile, content: bytes, bit_depth: int | None) -> tuple[Image.Image, Trait]:
    """Load a deep file, and scale it to 8 bits. Pillow's own conversion clips a grey one at 255 instead."""
    traits = Trait.FOLLOWS_TAGS if follows_tags(image, bit_depth) else Trait(0)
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
    raise UnreadableImage(
        f"its {'floating-point' if image.mode == 'F' else 'signed or 32-bit'} values run from "
        f"{values.min():g} to {values.max():g}, and nothing says which range stands for black to white; "
        f"{'give --bit-depth, or ' * bool(values.min() >= 0)}save it with 8 or 16 bits, or as floats in 0..1"
    )


def _scaled(values: NDArray[Any], white: int, *, is_inverted: bool) -> Image.Image:
    if (high := values.max()) > white * (1 + _FLOAT_SLACK * (white == 1)):
        raise UnfitImage(
            f"it holds the value {high:,.0f}, and {white.bit_length()} bits end at {white:,}. Give "
            "--bit-depth the number of bits that the files use"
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
