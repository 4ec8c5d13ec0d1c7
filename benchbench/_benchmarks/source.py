"""A benchmark's source of images: what kind of files it has, and how they become a model's input."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal, Self, TypeVar

from benchbench._benchmarks.geometry import (
    MAX_SMALL_SIDE,
    STANDARD_SIZE,
    Geometry,
    PreCropped,
    ResizeAndCrop,
    Unresized,
)
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.sizes import Size, sides, size_of
from benchbench._manifests import read_manifest
from benchbench._options import Exif, Preprocess, preprocess_of
from benchbench._results.schema import BenchmarkSetup, ModelInfo, Subset

CIFAR_SIDE = 32
_STANDARD_RESIZE = 256
_Geometry = TypeVar("_Geometry", bound=Geometry)
_VAL_NAME = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)


def val_number(file_name: str) -> int | None:
    """Return which val image this is, whatever suffix or extension a copy gave its name."""
    found = _VAL_NAME.search(file_name)
    return int(found[1]) if found else None


@dataclass(frozen=True, kw_only=True)
class Source:
    """The files of a data set. A computed benchmark shares its clean set's, and a shift wraps them."""

    is_custom = False

    # What a set declares.
    shows_val_images: bool = False
    has_new_images: bool = False
    """Whether its release shows other photographs than the clean set does."""
    stored_side: int | None = None
    """The side of all its files, if they are stored at their final size and so are never cropped."""
    added_suffix: str = ""
    """What `data corrupt` adds to the id of a table's row, which may have no file name until then."""
    border: int = 0
    crops_as_imagenet_c: bool = False
    """Whether photographs are cropped as ImageNet-C's authors did, whatever model came later."""
    trial_priority: int | None = None
    """Unstated model settings are tested on the set with the lowest number. None rules a set out."""

    # What one run asks of it, and finds out by listing it.
    own_classes: tuple[str, ...] = ()
    """A custom set's classes, once its data is listed."""
    variant: str | None = None
    generated: bool = False
    """Whether other files stand in for the authors', as those of `data corrupt` and of the demo do."""
    subset: Subset | None = None
    split: Literal["train", "val"] | None = None
    """Which split of a clean set is listed for training."""
    asked_split: str | None = field(default=None, compare=False)
    """What --split says, while its data is listed."""
    label_column: str | None = field(default=None, compare=False)
    """What --label-column says, while its data is listed."""
    group_by: tuple[str, ...] = field(default=(), compare=False)
    """What --group-by says, while its data is listed."""
    exif: Exif | None = None
    """What is done about the EXIF orientation of an own set, once its data is listed."""
    bit_depth: int | None = None
    """What --bit-depth says of an own set."""
    usual_size: Size | None = field(default=None, compare=False)
    """The size that most files of an own set have, if there is one."""
    holds_tensors: bool = field(default=False, compare=False)
    """Whether an own set is a Dataset of float tensors, which a plain loop gives straight to the model."""

    @property
    def is_cifar(self) -> bool:
        """Whether its images are of CIFAR's kind, and so may come in that set's own files."""
        return self.stored_side == CIFAR_SIDE

    @property
    def standard_size(self) -> int:
        """The input size that the protocol was made for."""
        return self.stored_side or STANDARD_SIZE

    @property
    def shows_clean_images(self) -> bool:
        """Whether its images are the clean set's, as generated ones are, so that retention pairs them."""
        return self.generated or not self.has_new_images

    @property
    def exif_rule(self) -> Exif | None:
        """What decoding does about EXIF orientation. It is None for official sets, which never look."""
        return (self.exif or "apply") if self.is_custom else None

    def photograph_of(self, image: str) -> str:
        """Return the photograph behind an image id, whatever suffix or extension a copy gave its name."""
        if not self.shows_val_images:
            return image.removesuffix(".png" if self.is_cifar else self.added_suffix)
        wnid, _, file_name = image.partition("/")
        number = _VAL_NAME.search(file_name)
        return f"{wnid}/{number[1] if number else PurePosixPath(file_name).stem}"

    def stored_size(self, corruption: str | None = None) -> int | None:
        """Return the side that its files, or a corruption's, must have if they are stored already cropped."""
        return self.stored_side

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        """Return the --preprocess that applies. A set that its authors cropped has only the standard one."""
        return "standard" if self.crops_as_imagenet_c or self.stored_side else asked or "standard"

    def geometry(self, model: ModelInfo, preprocess: Preprocess, corruption: str | None = None) -> Geometry:
        """Return how its files, or a corruption's, are resized and cropped for this model."""
        if stored := self.stored_size(corruption):
            return self.decoding(PreCropped(model.input_size, model.interpolation, stored))
        if self.crops_as_imagenet_c and preprocess == "standard":
            model = model.model_copy(update={"interpolation": "bilinear"})
        return self.decoding(self._resizing(model, preprocess))

    def _resizing(self, model: ModelInfo, preprocess: Preprocess) -> ResizeAndCrop | Unresized:
        return replace(photograph_geometry(model, preprocess), border=self.border)

    def decoding(self, geometry: _Geometry) -> _Geometry:
        """Return a geometry under this set's rules for EXIF orientation and bit depth."""
        return replace(geometry, exif=self.exif_rule, bit_depth=self.bit_depth)

    def small_side(self, model: ModelInfo, preprocess: Preprocess | None) -> int | None:
        """Return the side of a clean set's small images, if they are resized for this model."""
        return self.stored_side if self.stored_side != model.input_size else None

    def as_recorded(self, setup: BenchmarkSetup) -> Self:
        """Return the source with what a run stored about it."""
        return replace(
            self,
            own_classes=tuple(setup.classes or ()),
            variant=setup.variant,
            subset=setup.subset,
            generated=bool(setup.generated),
            exif=(setup.exif or "ignore") if self.is_custom else None,
            bit_depth=setup.bit_depth,
        )


@dataclass(frozen=True, kw_only=True)
class CorruptedSource(Source):
    """The files of an official corruption set, which were cropped before they were corrupted."""

    set_name: str
    trial_priority: int | None = 9

    def stored_size(self, corruption: str | None = None) -> int | None:
        if corruption is None:
            return self.stored_side
        return None if read_manifest(self.set_name).corruptions[corruption].video else self.standard_size

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        return "standard"

    def _resizing(self, model: ModelInfo, preprocess: Preprocess) -> ResizeAndCrop:
        """Return the geometry of video frames, which alone come uncropped, and are squashed whole."""
        return ResizeAndCrop(model.input_size, "bilinear", max(sides(model.input_size)), squash=True)


class CustomSource(Source):
    """The files of the user's own clean set, whose sizes have a say in how they are resized."""

    is_custom = True

    def preprocess_for(self, asked: Preprocess | None, model: ModelInfo) -> Preprocess:
        """Return what was asked for, or else what the model and the files call for.

        That is called standard wherever it gives the standard pixels, so that such runs stand side by side.
        """
        if asked:
            return "standard" if self.crops_as_imagenet_c and asked == "native" else asked
        chosen = self._called_for(model)
        is_alike = self._resizing(model, chosen).key == self._resizing(model, "standard").key
        # Under standard, small images are enlarged before they are perturbed.
        return "standard" if is_alike and not self._enlarges(model) else chosen

    def _called_for(self, model: ModelInfo) -> Preprocess:
        size = model.input_size
        has_its_size = self.usual_size == size
        is_stated = model.crop_pct and not model.crop_is_usual and not (has_its_size and self.holds_tensors)
        if not is_stated:
            if self._enlarges(model) or (has_its_size and not _is_shown_whole(model)):
                return "squash"
            if not model.crop_pct or _pads(model) or has_its_size or _is_small(model):
                return "standard"
        kind, _, share = _own_crop(model).partition(":")
        return preprocess_of(float(share), squash=kind == "squash")

    def _enlarges(self, model: ModelInfo) -> bool:
        side = self.usual_size
        return isinstance(side, int) and side <= MAX_SMALL_SIDE and not _is_small(model)

    def small_side(self, model: ModelInfo, preprocess: Preprocess | None) -> int | None:
        """Return the side of small images that are enlarged for this model, unless by the standard crop."""
        is_kept = self._enlarges(model) and preprocess not in ("standard", "native")
        return self.usual_size if is_kept and isinstance(self.usual_size, int) else None

    def _resizing(self, model: ModelInfo, preprocess: Preprocess) -> ResizeAndCrop | Unresized:
        """Return the usual resize and crop. A small model gets no margin, and a non-square one no crop."""
        size = model.input_size
        if preprocess == "standard" and _is_shown_whole(model):
            return ResizeAndCrop(size, model.interpolation, size, not isinstance(size, int))
        return super()._resizing(model, preprocess)


def _is_small(model: ModelInfo) -> bool:
    return max(sides(model.input_size)) <= MAX_SMALL_SIDE


def _is_shown_whole(model: ModelInfo) -> bool:
    return not isinstance(model.input_size, int) or _is_small(model)


def photograph_geometry(model: ModelInfo, preprocess: Preprocess) -> ResizeAndCrop | Unresized:
    """Return the benchmarks' usual resize and crop, or what --preprocess asks for in its place."""
    size = model.input_size
    if preprocess == "none":
        return Unresized(size)
    if preprocess == "squash":
        return ResizeAndCrop(size, model.interpolation, size, squash=True)
    if preprocess == "standard":
        # By the longer side, a model that is not square sees what it sees of the pre-cropped sets.
        short_side = round(max(sides(size)) * _STANDARD_RESIZE / STANDARD_SIZE)
        return ResizeAndCrop(size, model.interpolation, short_side)
    kind, _, share = (_own_crop(model) if preprocess == "native" else preprocess).partition(":")
    resize = size_of(*(math.floor(side / float(share)) for side in sides(size)))
    return ResizeAndCrop(size, model.interpolation, resize, squash=kind == "squash")


def _pads(model: ModelInfo) -> bool:
    """Return whether the model's own preprocessing pads an image, which no geometry does."""
    return model.crop_mode not in ("center", "squash", None) or (model.crop_pct or 1) > 1


def _own_crop(model: ModelInfo) -> str:
    """Return the model's own resize and crop as crop:SHARE or squash:SHARE."""
    if model.crop_pct is None:
        raise BenchbenchError(
            f"{option('preprocess', 'native')} needs the model's own crop, and nothing records one for "
            f"{model.arch}. State it, as in {option('preprocess', 'crop:0.95')}, or give {option('arch')} a "
            "timm name with its tag."
        )
    if _pads(model):
        raise BenchbenchError(
            f"The own preprocessing of {model.arch} pads the image, which {option('preprocess')} cannot do. "
            f"Pass that preprocessing as {option('transform')}, or choose another, as with "
            f"{option('preprocess', 'standard')}."
        )
    return f"{'squash' if model.crop_mode == 'squash' else 'crop'}:{model.crop_pct!r}"
