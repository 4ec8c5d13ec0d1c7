"""JPEG compression and pixelation, whose results Pillow defines.

The CPU calls Pillow. A GPU uses tensor versions, once a check has shown that they give Pillow's bytes.
"""

import io
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from benchbench._core.device import to_device
from benchbench._core.notices import warn
from benchbench._perturb.corruptions import box, jpeg
from benchbench._perturb.corruptions.planes import images_at_once, is_gpu
from benchbench._perturb.corruptions.randomness import RandomStreams

RELEASE_QUALITY = 85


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
    return box.resize(box.resize(pixels, *small), pixels.shape[2], pixels.shape[1])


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
