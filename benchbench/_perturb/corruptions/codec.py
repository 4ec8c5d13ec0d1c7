"""JPEG compression and pixelation, whose results Pillow defines.

The CPU calls Pillow. A GPU uses tensor versions, once a check has shown that they give Pillow's bytes.
"""

import io
import math
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._core.notices import warn
from benchbench._perturb.corruptions import jpeg
from benchbench._perturb.corruptions.planes import images_at_once, is_gpu
from benchbench._perturb.corruptions.randomness import RandomStreams

RELEASE_QUALITY = 85

_WEIGHT_BITS = 22
# Where few pixels are averaged both ways, the two orders of passes often agree by chance.
_MAX_TRIALS = 300


def jpeg_compression(pixels: Tensor, _: RandomStreams, quality: int) -> Tensor:
    """Compress and decode each image as a JPEG of the given quality."""
    return through_jpeg(pixels, quality)


def pixelate(pixels: Tensor, _: RandomStreams, scale: float) -> Tensor:
    """Shrink each image by `scale` with a box filter, and enlarge it again."""
    small = int(pixels.shape[2] * scale), int(pixels.shape[1] * scale)
    return (_tensor_pixelate if _in_tensors(pixels) else _pillow_pixelate)(pixels, small)


def through_jpeg(pixels: Tensor, quality: int) -> Tensor:
    """Return uint8 N x H x W x 3 pixels as they would be after saving and loading a JPEG."""
    return (_tensor_jpeg if _in_tensors(pixels) else _pillow_jpeg)(pixels, quality)


def to_jpeg(image: Image.Image, quality: int, optimise: bool = False) -> bytes:
    """Encode an image as JPEG. `optimise` shrinks the file without changing its pixels."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, optimize=optimise)
    return file.getvalue()


def _in_tensors(pixels: Tensor) -> bool:
    return len(pixels) > 0 and is_gpu(pixels.device) and _matches_pillow(pixels.device)


@cache
def _matches_pillow(device: torch.device) -> bool:
    """Return whether the tensor versions match this Pillow, which may use another JPEG library."""
    noise = torch.from_numpy(np.random.PCG64(0).random_raw((2, 38, 53, 3)).astype(np.uint8))
    sent = to_device(noise, device)
    pairs = [(_tensor_jpeg(sent, quality), _pillow_jpeg(noise, quality)) for quality in (7, RELEASE_QUALITY)]
    pairs.append((_tensor_pixelate(sent, (21, 15)), _pillow_pixelate(noise, (21, 15))))
    if all(torch.equal(ours.cpu(), pillows) for ours, pillows in pairs):
        return True
    warn(f"JPEG coding and pixelate on {device} differ from this Pillow's, so they run on the CPU.")
    return False


def _tensor_pixelate(pixels: Tensor, small: tuple[int, int]) -> Tensor:
    return _box_resize(_box_resize(pixels, *small), pixels.shape[2], pixels.shape[1])


def _pillow_pixelate(pixels: Tensor, small: tuple[int, int]) -> Tensor:
    size = pixels.shape[2], pixels.shape[1]
    enlarge = Image.Resampling.NEAREST if all(map(_nearest_is_box, small, size)) else Image.Resampling.BOX
    return _each_image(pixels, lambda image: image.resize(small, Image.Resampling.BOX).resize(size, enlarge))


@cache
def _nearest_is_box(small: int, large: int) -> bool:
    """Return whether enlarging by nearest neighbour, which is much faster, equals the box filter here."""
    ramp = Image.fromarray(np.arange(small, dtype=np.float32)[None])
    nearest, box = (ramp.resize((large, 1), way) for way in (Image.Resampling.NEAREST, Image.Resampling.BOX))
    return nearest.tobytes() == box.tobytes()


def _tensor_jpeg(pixels: Tensor, quality: int) -> Tensor:
    parts = pixels.split(images_at_once(pixels.shape[1], pixels.shape[2], pixels.device))
    return torch.cat([jpeg.round_trip(part, *_quantisation(quality)) for part in parts])


@cache
def _quantisation(quality: int) -> tuple[jpeg.Matrix, jpeg.Matrix]:
    """Return the quantisation tables for luma and chroma, read from a file that Pillow saves."""
    tables = list(_reopened(Image.new("RGB", (1, 1)), quality).quantization.values())
    luma, chroma = (tuple(map(tuple, np.reshape(tables[index], (8, 8)).tolist())) for index in (0, -1))
    return luma, chroma


def _pillow_jpeg(pixels: Tensor, quality: int) -> Tensor:
    return _each_image(pixels, lambda image: _reopened(image, quality))


def _reopened(image: Image.Image, quality: int) -> JpegImageFile:
    return JpegImageFile(io.BytesIO(to_jpeg(image, quality)))


def _each_image(pixels: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    images = pixels.cpu().numpy()
    changed = np.empty(images.shape, np.uint8)
    for index, image in enumerate(images):
        changed[index] = np.asarray(change(Image.fromarray(image)))
    return to_device(changed, pixels.device)


def _box_resize(pixels: Tensor, width: int, height: int) -> Tensor:
    """Resize uint8 N x H x W x 3 pixels. Both passes round to 8 bits, so their order must be Pillow's."""
    if _goes_across_first((pixels.shape[2], pixels.shape[1]), (width, height)):
        return _resize_rows(_resize_columns(pixels, width), height)
    return _resize_columns(_resize_rows(pixels, height), width)


@lru_cache(maxsize=64)
def _goes_across_first(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Find out whether Pillow resizes the width first. Some releases start with a tall image's height."""
    cpu = torch.device("cpu")
    if any(_boxes(old, new, cpu)[0].shape[1] == 1 for old, new in zip(before, after, strict=True)):
        return True  # That pass only copies, so the order makes no difference.
    stream, box = np.random.PCG64(0), Image.Resampling.BOX
    for _ in range(_MAX_TRIALS):
        noise = Image.frombytes("L", before, stream.random_raw(math.prod(before) // 8 + 1).tobytes())
        across_first, down_first = (
            noise.resize(halfway, box).resize(after, box).tobytes()
            for halfway in ((after[0], before[1]), (before[0], after[1]))
        )
        if across_first != down_first:
            return noise.resize(after, box).tobytes() == across_first
    return True


def _resize_columns(pixels: Tensor, size: int) -> Tensor:
    return _resize_rows(pixels.transpose(1, 2), size).transpose(1, 2)


def _resize_rows(pixels: Tensor, size: int) -> Tensor:
    rows, weights = _boxes(pixels.shape[1], size, pixels.device)
    members = pixels.index_select(1, rows.view(-1)).unflatten(1, rows.shape)
    totals: Tensor = (members * weights[..., None, None]).sum(2, dtype=torch.int32)
    return totals.add_(1 << (_WEIGHT_BITS - 1)).bitwise_right_shift_(_WEIGHT_BITS).to(torch.uint8)


@lru_cache(maxsize=64)
def _boxes(before: int, after: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the old rows that each new row averages, and their weights, padded with zero weights."""
    # Rounding errors decide which box a row on a boundary joins, so Pillow is asked.
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    inside = np.asarray(identity.resize((before, after), Image.Resampling.BOX)) > 0
    counts = inside.sum(1, keepdims=True)
    places = np.arange(counts.max())
    rows = (inside.argmax(1)[:, None] + places).clip(max=before - 1)
    weights = (places < counts) * np.floor((1 << _WEIGHT_BITS) / counts.clip(min=1) + 0.5)
    return to_device(rows, device), to_device(weights.astype(np.int32), device)
