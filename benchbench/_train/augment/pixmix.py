"""PixMix (Hendrycks et al., 2022) and the sources of its mixing pictures."""

import cmath
import math
import random
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from benchbench._core.errors import BenchbenchError, explaining_os_errors
from benchbench._data.containers.base import UnreadableImage, is_clutter, is_image, reason_of
from benchbench._data.decode.pixels import decode
from benchbench._train.augment.crops import random_crop, with_short_side
from benchbench._train.augment.settings import GENERATED, Augment

Floats = NDArray[np.float32]

_BILINEAR = Image.Resampling.BILINEAR


class PixMix:
    """Repeated mixing of an image with altered copies of itself or with a mixing picture."""

    def __init__(self, settings: Augment, size: int) -> None:
        self._settings = settings
        source = settings.pixmix_pictures
        self._draw_picture = Fractals(size) if source == GENERATED else PictureFolder(source, size)

    def __call__(self, image: Image.Image) -> Image.Image:
        severity = self._settings.pixmix_severity
        # One picture serves every round, and is read only if a round asks for it.
        picture = cache(self._draw_picture)
        mixed = _floats(altered(image, severity) if random.random() < 0.5 else image)
        for _ in range(random.randint(0, self._settings.pixmix_rounds)):
            partner = _floats(altered(image, severity) if random.random() < 0.5 else picture())
            combine = random.choice((added, multiplied))
            mixed = combine(mixed, partner, *weights(self._settings.pixmix_beta)).clip(0, 1)
        return Image.fromarray(np.rint(mixed * 255).astype(np.uint8))


def weights(beta: float) -> tuple[float, float]:
    """Draw the weights of the image and its partner for one round."""
    if random.random() < 0.5:
        return random.betavariate(beta, 1), random.betavariate(1, beta)
    return 1 + random.betavariate(1, beta), -random.betavariate(1, beta)


def added(image: Floats, partner: Floats, a: float, b: float) -> Floats:
    """Mix two images in 0..1 by a weighted sum around mid-grey."""
    return np.asarray(0.5 + a * (image - 0.5) + b * (partner - 0.5), dtype=np.float32)


def multiplied(image: Floats, partner: Floats, a: float, b: float) -> Floats:
    """Mix two images in 0..1 by a product of powers."""
    # The floor keeps a negative power of black finite.
    return np.asarray((2 * image) ** a * np.maximum(2 * partner, 1e-37) ** b / 2, dtype=np.float32)


def altered(image: Image.Image, severity: float) -> Image.Image:
    """Apply one of nine operations at random.

    Angles and shifts are whole numbers, as in the authors' code.
    """
    level = random.uniform(0.1, severity) / 10
    signed = random.choice((-level, level))
    shift = int(signed * image.width / 3)
    operations = (
        lambda: ImageOps.autocontrast(image),
        lambda: ImageOps.equalize(image),
        lambda: ImageOps.posterize(image, max(1, 4 - int(4 * level))),
        lambda: ImageOps.solarize(image, 256 - int(256 * level)),
        lambda: image.rotate(int(30 * signed), _BILINEAR),
        lambda: _affine(image, (1, 0.3 * signed, 0, 0, 1, 0)),
        lambda: _affine(image, (1, 0, 0, 0.3 * signed, 1, 0)),
        lambda: _affine(image, (1, 0, shift, 0, 1, 0)),
        lambda: _affine(image, (1, 0, 0, 0, 1, shift)),
    )
    return random.choice(operations)()


def _affine(image: Image.Image, matrix: tuple[float, ...]) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, _BILINEAR)


def _floats(image: Image.Image) -> Floats:
    return np.asarray(image, dtype=np.float32) / np.float32(255)


_HINT = f'Set pixmix_pictures to a folder of images, or to "{GENERATED}" for a substitute.'


class PictureFolder:
    """The user's folder of pictures. Each call returns a random crop of a random one."""

    def __init__(self, folder: str, size: int) -> None:
        self._size = size
        with explaining_os_errors():
            root = Path(folder).expanduser().absolute()
            if not root.is_dir():
                raise BenchbenchError(f"PixMix finds no folder at {root}. {_HINT}")
            # Sorted, so that a seed picks the same pictures on every file system.
            self._paths = sorted(str(path) for path in root.rglob("*") if _is_picture(path, root))
        if not self._paths:
            raise BenchbenchError(f"PixMix finds no images in {root}. {_HINT}")
        _read(self._paths[0])

    def __call__(self) -> Image.Image:
        side = self._size * 256 // 224
        picture = with_short_side(_read(random.choice(self._paths)), side, Image.Resampling.BILINEAR)
        return random_crop(picture, self._size)


def _is_picture(path: Path, root: Path) -> bool:
    clutter = any(map(is_clutter, path.relative_to(root).parts))
    return is_image(path.name) and not clutter and path.is_file()


def _read(path: str) -> Image.Image:
    try:
        return decode(Path(path).read_bytes())
    except (OSError, UnreadableImage) as error:
        raise BenchbenchError(
            f"Cannot read the PixMix picture {path}: {reason_of(error)}. Replace or remove it."
        ) from None


class Fractals:
    """A substitute for the authors' download, which draws a new mixing picture at each call.

    Each picture is shaded by the orbits of points that are mirrored and inverted in turn.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    def __call__(self) -> Image.Image:
        axis = np.linspace(-1, 1, self._size, dtype=np.float32)
        zoom_and_turn = cmath.rect(random.uniform(0.15, 1), random.uniform(0, math.tau))
        centre = complex(random.uniform(-1, 1), random.uniform(-1, 1))
        points = (axis + 1j * axis[:, None]) * zoom_and_turn + centre
        x, y = points.real, points.imag
        step_x, step_y = random.uniform(0.3, 1), random.uniform(0.3, 1)
        shade = np.zeros_like(x)
        for _ in range(random.randint(6, 12)):
            squared = x * x + y * y + 1e-9
            shade += 1 / (1 + squared)
            x, y = np.abs(x) / squared - step_x, np.abs(y) / squared - step_y
        shade = (shade - shade.min()) / (np.ptp(shade) + 1e-9)
        waves = [np.cos(random.uniform(3, 12) * shade + random.uniform(0, math.tau)) for _ in "RGB"]
        return Image.fromarray(np.rint(127.5 + 127.5 * np.stack(waves, axis=-1)).astype(np.uint8))
