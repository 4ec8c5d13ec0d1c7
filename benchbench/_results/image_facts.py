"""What decoding learns about an image file, which is stored in each of its rows."""

from enum import IntFlag
from typing import NamedTuple


class Trait(IntFlag):
    """A way in which a file's pixels may differ from what a viewer shows.

    The values are stored in rows, so they must not change.
    """

    EXIF_ROTATION = 1
    """A file whose EXIF data asks for a rotation or a mirroring. Only the user's own sets are looked at."""
    EXIF_APPLIED = 2
    TRANSPARENT = 4
    RESCALED_GREY = 8
    """A grey image of more than 8 bits, which benchbench scaled to 0..255 where Pillow would clip."""
    RESCALED_COLOUR = 32
    """A 16-bit colour image, which Pillow reduces to 8 bits, so its row checksum is the file's own."""
    RESCALED = RESCALED_GREY | RESCALED_COLOUR
    """The mask for either kind of image with more than 8 bits a sample."""
    NARROW_RANGE = 16
    """An image that uses no more than `NARROW_BITS` of its 16 bits, with nothing to state its range."""
    FOLLOWS_TAGS = 64
    """A TIFF whose planes or stated range were followed, where Pillow alone gives other pixels."""


NARROW_BITS = 14
CHANGES_PIXELS = int(Trait.EXIF_APPLIED | Trait.RESCALED_GREY | Trait.FOLLOWS_TAGS)


class ImageFacts(NamedTuple):
    """An image's size as stored, and its traits. Each field is a column of its rows."""

    width: int
    height: int
    traits: int = 0
