"""PixMix (Hendrycks et al., 2022): an image, mixed in rounds with copies of itself and with a fractal."""

import random
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from benchbench._train.augment.mixing_pictures import Fractals, PictureFolder
from benchbench._train.augment.settings import GENERATED, Augment

Floats = NDArray[np.float32]

_BILINEAR = Image.Resampling.BILINEAR


class PixMix:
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
    if random.random() < 0.5:
        return random.betavariate(beta, 1), random.betavariate(1, beta)
    return 1 + random.betavariate(1, beta), -random.betavariate(1, beta)


def added(image: Floats, partner: Floats, a: float, b: float) -> Floats:
    return np.asarray(0.5 + a * (image - 0.5) + b * (partner - 0.5), dtype=np.float32)


def multiplied(image: Floats, partner: Floats, a: float, b: float) -> Floats:
    # The floor keeps a negative power of black finite.
    return np.asarray((2 * image) ** a * np.maximum(2 * partner, 1e-37) ** b / 2, dtype=np.float32)


def altered(image: Image.Image, severity: float) -> Image.Image:
    """One of nine operations. Angles and shifts are whole numbers, as in the authors' code."""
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
