"""Cropping and augmentation of single PIL images in the loader's workers, including PixMix."""

import cmath
import math
import random
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
from timm.data.auto_augment import augment_and_mix_transform, rand_augment_transform
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision.transforms import ColorJitter

from benchbench._core.errors import BenchbenchError, explaining_os_errors
from benchbench._data.containers.base import UnreadableImage, is_clutter, is_image, reason_of
from benchbench._data.decode.pixels import decode
from benchbench._train.recipe import GENERATED, Augment

Transform = Callable[[Image.Image], Image.Image]

# timm skips a part that has no number, and finds some bad values only on the first image.
_NUMBER = r"\d{1,6}(\.\d+)?"
_RAND_PARTS = rf"m\d{{1,3}}|n[1-9]|p(0\.\d+|1(\.0+)?)|mstd{_NUMBER}|mmax\d{{1,3}}|inc[01]|t(weights|3aw|3a)"
_AUGMIX_PARTS = rf"m\d{{1,3}}|w[1-9]\d?|d\d\d?|a(?=[0.]*[1-9]){_NUMBER}|b[01]|mstd{_NUMBER}"
# Pillow can rotate and shear only with these filters.
_AFFINE_FILTERS = (Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)

Floats = NDArray[np.float32]
_PADDING = 4
_THREE_AUGMENT_JITTER = 0.3
_BILINEAR = Image.Resampling.BILINEAR
_PIXMIX_HINT = f'Set pixmix_pictures to a folder of images, or to "{GENERATED}" for a substitute.'


def randaugment(policy: str, resample: Image.Resampling, mean: tuple[float, float, float]) -> Transform:
    """Return timm's RandAugment for a policy string, refusing a part that timm would silently skip."""
    if not re.fullmatch(f"rand(-({_RAND_PARTS}))*", policy):
        raise BenchbenchError(
            f"randaugment = {policy!r} is not a RandAugment policy. Write one like 'rand-m9-mstd0.5-inc1', "
            "from the parts m and mmax (up to 999), n (1 to 9), p (up to 1), mstd and inc (0 or 1), each "
            "with its number, and tweights, t3a or t3aw."
        )
    step: Transform = rand_augment_transform(policy, _timm_hparams(resample, mean))
    return step


def augmix(policy: str, resample: Image.Resampling, mean: tuple[float, float, float]) -> Transform:
    """Return timm's AugMix for a policy string, refusing a part that timm would silently skip."""
    if not re.fullmatch(f"augmix(-({_AUGMIX_PARTS}))*", policy):
        raise BenchbenchError(
            f"augmix = {policy!r} is not an AugMix policy. Write one like 'augmix-m5-w3-d2', "
            "from the parts m (up to 999), w (1 to 99), d (up to 99), a (above 0), b (0 or 1) and mstd, "
            "each with its number."
        )
    step: Transform = augment_and_mix_transform(
        policy, _timm_hparams(resample, mean) | {"translate_pct": 0.3}
    )
    return step


def _timm_hparams(resample: Image.Resampling, mean: tuple[float, float, float]) -> dict[str, Any]:
    return {
        "img_mean": tuple(min(255, round(255 * channel)) for channel in mean),
        "interpolation": resample if resample in _AFFINE_FILTERS else Image.Resampling.BICUBIC,
    }


class ImageAugmenter:
    """The cropping, flipping and augmentation of one image that a recipe asks for.

    `mean` is the colour that fills the gaps left by RandAugment's and AugMix's rotations and shifts.
    """

    def __init__(
        self, settings: Augment, size: int, interpolation: str, mean: tuple[float, float, float]
    ) -> None:
        self._settings = settings
        self._size = size
        self._resample = Image.Resampling[interpolation.upper()]
        self._resized_crop: Transform = RandomResizedCropAndInterpolation(size, interpolation=interpolation)
        self._steps: list[Transform] = []
        if settings.randaugment:
            self._steps.append(randaugment(settings.randaugment, self._resample, mean))
        if settings.three_augment:
            self._steps.append(_grey_solarised_or_blurred)
        if jitter := settings.colour_jitter or settings.three_augment * _THREE_AUGMENT_JITTER:
            self._steps.append(ColorJitter(brightness=jitter, contrast=jitter, saturation=jitter))
        if settings.augmix:
            self._steps.append(augmix(settings.augmix, self._resample, mean))
        if settings.pixmix:
            self._steps.append(PixMix(settings, size))

    def __call__(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return uint8 views x size x size x 3. With three views, the first is only cropped and flipped."""
        image = self._cropped(image)
        if self._settings.flip and random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self._settings.views == 1:
            return np.array(self._augmented(image))[None]
        return np.stack(
            [np.asarray(view) for view in (image, self._augmented(image), self._augmented(image))]
        )

    def _cropped(self, image: Image.Image) -> Image.Image:
        if self._settings.crop == "resized":
            return self._resized_crop(image)
        size = self._size
        image = _with_short_side(image, size, self._resample)
        if self._settings.crop == "padded":
            return _random_crop(image, size, _PADDING)
        left, top = round((image.width - size) / 2), round((image.height - size) / 2)
        return image.crop((left, top, left + size, top + size))

    def _augmented(self, image: Image.Image) -> Image.Image:
        for step in self._steps:
            image = step(image)
        return image


def _grey_solarised_or_blurred(image: Image.Image) -> Image.Image:
    """Apply Three-Augment (Touvron et al., 2022). timm's policy `3a` has different strengths."""
    match random.randrange(3):
        case 0:
            return image.convert("L").convert("RGB")
        case 1:
            return ImageOps.solarize(image, 128)
        case _:
            return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _random_crop(image: Image.Image, size: int, padding: int = 0) -> Image.Image:
    """Return a random square that may reach `padding` pixels outside the image, where it is black."""
    left = random.randint(-padding, image.width - size + padding)
    top = random.randint(-padding, image.height - size + padding)
    return image.crop((left, top, left + size, top + size))


def _with_short_side(image: Image.Image, side: int, resample: Image.Resampling) -> Image.Image:
    """Resize the image so that its short side is `side`, keeping the aspect ratio."""
    short = min(image.size)
    if short == side:
        return image
    return image.resize((side * image.width // short, side * image.height // short), resample)


class PixMix:
    """Repeated mixing of an image with altered copies of itself or a picture (Hendrycks et al., 2022)."""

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
        # The authors keep floats, but the loader passes on 8-bit images.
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


class PictureFolder:
    """The user's folder of pictures. Each call returns a random crop of a random one."""

    def __init__(self, folder: str, size: int) -> None:
        self._size = size
        with explaining_os_errors():
            root = Path(folder).expanduser().absolute()
            if not root.is_dir():
                raise BenchbenchError(f"PixMix finds no folder at {root}. {_PIXMIX_HINT}")
            # Sorted, so that a seed picks the same pictures on every file system.
            self._paths = sorted(str(path) for path in root.rglob("*") if _is_picture(path, root))
        if not self._paths:
            raise BenchbenchError(f"PixMix finds no images in {root}. {_PIXMIX_HINT}")
        _read(self._paths[0])

    def __call__(self) -> Image.Image:
        side = self._size * 256 // 224
        picture = _with_short_side(_read(random.choice(self._paths)), side, _BILINEAR)
        return _random_crop(picture, self._size)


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
