"""Geometries: the rules for resizing and cropping an image file, which `_data` applies."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from benchbench._core.sizes import Size, sides, sides_text, size_text

if TYPE_CHECKING:  # The workers that decode would spend a third of a second on this.
    from benchbench._options import Exif, Interpolation

STANDARD_SIZE = 224
MAX_SMALL_SIDE = 64
"""Images of up to this side, such as SVHN's, are scored whole and perturbed at their own size."""
CUT = "cut "
"""The text of a geometry starts with this if it removes a border."""


@dataclass(frozen=True, kw_only=True)
class _Decoding:
    """What is done to a file before it is resized."""

    exif: Exif | None = field(default=None, compare=False)
    """Set for the user's own sets. It changes only some images, so their rows record it and not the key."""
    bit_depth: int | None = None
    border: int = 0
    """How many pixels are cut from each side."""

    def _then(self, rest: str) -> str:
        cut = f"{CUT}{self.border} px from each side, " if self.border else ""
        depth = f"scaled from {self.bit_depth} bits, " if self.bit_depth not in (None, 16) else ""
        return cut + depth + rest


@dataclass(frozen=True)
class ResizeAndCrop(_Decoding):
    """Scaling until an image covers `resize`, or squashing to that, followed by a central crop to `size`."""

    size: Size
    interpolation: Interpolation
    resize: Size
    squash: bool = False

    @property
    def key(self) -> str:
        """The text that rows are stored under. A change to it makes stored rows unusable."""
        what = "squash to" if self.squash else "scale to cover"
        what = f"{what} {sides_text(self.resize)}"
        if isinstance(self.resize, int) and not self.squash:
            what = f"short side to {self.resize}"
        crop = "" if self.squash and self.resize == self.size else f", centre crop {size_text(self.size)}"
        return self._then(f"{what} ({self.interpolation}){crop}")


@dataclass(frozen=True)
class PreCropped(_Decoding):
    """A file that is the whole frame, and is rescaled only for a model of another input size.

    A model that is not square gets the centre of the frame, so that nothing is distorted.
    """

    size: Size
    interpolation: Interpolation
    stored: int = STANDARD_SIZE

    @property
    def key(self) -> str:
        """The text that rows are stored under. A change to it makes stored rows unusable."""
        side = max(sides(self.size))
        rescaled = "" if side == self.stored else f", rescaled to {side} ({self.interpolation})"
        crop = "" if side == self.size else f", centre crop {size_text(self.size)}"
        return self._then(f"as stored at {self.stored} x {self.stored}{rescaled}{crop}")


@dataclass(frozen=True)
class Unresized(_Decoding):
    """An image that goes to the model as it is. Every file must have the model's input size."""

    size: Size

    @property
    def key(self) -> str:
        """The text that rows are stored under. A change to it makes stored rows unusable."""
        return self._then(f"not resized or cropped, at {sides_text(self.size)}")


@dataclass(frozen=True)
class Transformed(_Decoding):
    """The user's own transform, which makes 3 x H x W floats where other geometries give bytes."""

    size: Size
    function: Callable[[Any], NDArray[np.float32]] = field(compare=False)
    digest: str
    stated: Mapping[str, Any] = field(compare=False)
    """What the transform says about the model's mean, std and channels."""
    gives_floats: bool
    """False if it ends with a PIL image or bytes, and so leaves the normalisation open."""
    draws: bool
    """Whether it takes numbers from a global random generator, although its output does not vary."""

    @property
    def key(self) -> str:
        """The text that rows are stored under. A change to it makes stored rows unusable."""
        return self._then(f"own transform {self.digest}, to {sides_text(self.size)}")

    def __call__(self, image: Any) -> NDArray[np.float32]:
        """Return the pixels of an RGB PIL image."""
        return self.function(image)


Geometry = ResizeAndCrop | PreCropped | Unresized | Transformed
