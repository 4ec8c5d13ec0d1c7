"""Conversion of one item of a Dataset into a label and a lossless image file.

As a file, the image is decoded, hashed and checked by the same code as any other.
"""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.sizes import Size, size_of
from benchbench._core.text import some_of
from benchbench._data.containers.base import UnreadableImage

MODEL_INPUT = "pixel_values"
"""Hugging Face's name for an image that is ready for the model. It may stand beside the original."""
_IMAGE_KEYS = (MODEL_INPUT, "image", "img", "x", "input")
LABEL_KEYS = ("label", "labels", "fine_label", "target", "class", "y")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
# Resampling leaves floats a little outside 0..1.
_FLOAT_SLACK = 1 / 510
# In grey levels. It allows for the rounding of float16.
_GRID_SLACK = 0.07
NORMALISED = (
    "benchbench perturbs pixels in 0..1 and then normalises them itself. Take Normalize out of the data "
    "set's transform or collate_fn, and give its numbers as mean=[...] and std=[...]. Or give the data set "
    "no transform, and pass yours as transform=. For a Hugging Face data set, that is the one without "
    "pixel_values."
)


class Item(NamedTuple):
    """One encoded image of a Dataset, with its label."""

    content: bytes
    label: int | str
    tensor_size: Size | None = None
    """The image's size if it came as floats, which a plain loop would give straight to the model."""
    is_rounded: bool = False
    """Whether those floats lay between the 256 levels."""
    is_model_input: bool = False
    is_relabelled: bool = False
    """Whether a collate_fn changed its label, which then counts through no list of the Dataset's."""
    label_key: str | None = None
    """Where its label was, if it came as a dict."""
    split: str = ""


class BadItem(BenchbenchError):
    """The error for a faulty item. Its message goes on from the item's name to say what is wrong."""


def encoded(item: Any, label_key: str | None = None, collate: Callable[[Any], Any] | None = None) -> Item:
    """Return an item, which is (image, label) or a dict of them, in encoded form.

    `collate` gives the item as the user's DataLoader would. `label_key` takes priority over the usual keys.
    """
    before: int | str | None = None
    split = str(item.get("split", "")) if isinstance(item, Mapping) else ""
    if collate:
        with suppress(BadItem):
            before = _label(_image_and_label(item, label_key)[1])
        item = collate(item)
    image, label, key = _image_and_label(item, label_key)
    found = _encoded(image, label, is_ready=isinstance(item, Mapping) and MODEL_INPUT in item)
    return found._replace(is_relabelled=before not in (None, found.label), label_key=key, split=split)


def collated_alone(collate_fn: Callable[[Any], Any], item: Any) -> Any:
    """Return what a collate_fn makes of one item, without the batch around it."""
    batch = collate_fn([item])
    if isinstance(batch, Mapping):
        return {key: _first(value) for key, value in batch.items()}
    if not isinstance(batch, tuple | list):
        raise BadItem(f"is a {type(batch).__name__}. A batch must be (images, labels), or a dict of them.")
    return batch[0] if len(batch) == 1 else tuple(map(_first, batch))


def _first(values: Any) -> Any:
    return values[0] if isinstance(values, tuple | list) or getattr(values, "shape", None) else values


def in_mode(content: bytes, mode: str) -> bytes:
    """Return an image file converted to one of Pillow's modes, or itself if decoding gives the same."""
    try:
        with Image.open(io.BytesIO(content)) as image:
            is_same = image.mode == mode or (mode == "RGB" and image.mode in ("L", "P", "RGBA", "CMYK"))
            return content if is_same else _lossless_file(image.convert(mode))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"it cannot be converted to the mode {mode}: {describe(error)}") from None


def _encoded(image: Any, label: Any, *, is_ready: bool) -> Item:
    if isinstance(image, Image.Image):
        return Item(_lossless_file(image), _label(label))
    pixels = _array(image)
    if pixels.dtype == np.uint8:
        return Item(_ppm_file(pixels), _label(label))
    if pixels.dtype.kind != "f":
        raise BadItem(f"has an image of type {pixels.dtype}. Give uint8 values, or floats in 0..1.")
    low, high = float(pixels.min()), float(pixels.max())
    if not -_FLOAT_SLACK <= low <= high <= 1 + _FLOAT_SLACK:
        raise BadItem(f"has values from {low:.3g} to {high:.3g}, {_why_out_of_range(low, high)}")
    scaled = pixels.astype(np.float32, copy=False) * 255
    levels = scaled.round()
    is_rounded = bool(np.abs(scaled - levels).max() > _GRID_SLACK)
    content, size = _ppm_file(levels.clip(0, 255).astype(np.uint8)), size_of(*pixels.shape[:2])
    return Item(content, _label(label), size, is_rounded, is_ready)


def _why_out_of_range(low: float, high: float) -> str:
    if not np.isfinite([low, high]).all():
        return "which are not all numbers. Remove or repair it."
    if low >= 0 and 16 < high <= 255:
        return "so it is on a 0..255 scale. Give it as uint8, or divide it by 255."
    if low > -0.15 and high < 1.15:
        return f"a little outside 0..1. If resizing did that, clamp it. If it is normalised: {NORMALISED}"
    return f"so it seems to be normalised already. {NORMALISED}"


def _image_and_label(item: Any, label_key: str | None) -> tuple[Any, Any, str | None]:
    if isinstance(item, Mapping):
        labels = (label_key, *LABEL_KEYS) if label_key else LABEL_KEYS
        image, label = (
            next((key for key in wanted if key in item), None) for wanted in (_IMAGE_KEYS, labels)
        )
        if not (image and label):
            raise BadItem(
                f"has the keys {some_of(item)}. Name two of them image and label, or give the label's key as "
                f"{option('label_column')}."
            )
        return item[image], item[label], label
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise BadItem(f"is of type {type(item).__name__}. Each item must be a pair, (image, label).")
    return item[0], item[1], None


def _label(label: Any) -> int | str:
    value = label.tolist() if hasattr(label, "tolist") else label
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and float(value).is_integer() and value >= 0:
        return int(value)
    raise BadItem(f"has the label {value!r:.60}. A label is one class index, from 0, or a class name.")


def _array(image: Any) -> NDArray[Any]:
    """Return an array or tensor as H x W x C, with one or three channels."""
    if is_tensor := hasattr(image, "detach"):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if not isinstance(image, np.ndarray):
        raise BadItem(f"has an image of type {type(image).__name__}. Give a PIL image, an array or a tensor.")
    if image.ndim == 2 and image.size:
        return image[..., None]
    axes = [axis for axis in (0, 2) if image.ndim == 3 and image.size and image.shape[axis] in (1, 3)]
    if not axes:
        raise BadItem(
            f"has an image of shape {list(image.shape)}. Give one image as C x H x W or H x W x C, with 1 or "
            "3 channels."
        )
    return image.transpose(1, 2, 0) if axes[0 if is_tensor else -1] == 0 else image


def _ppm_file(pixels: NDArray[np.uint8]) -> bytes:
    height, width, channels = pixels.shape
    return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height) + pixels.tobytes()


def _lossless_file(image: Image.Image) -> bytes:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.mode == "RGB" and orientation == 1 and not image.has_transparency_data:
        return b"P6 %d %d 255\n" % image.size + image.tobytes()
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=0, exif=exif)
    else:
        image.save(file, "TIFF", compression="raw", exif=exif)
    return file.getvalue()
