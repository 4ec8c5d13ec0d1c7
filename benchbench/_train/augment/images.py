"""Augmentation of single PIL images, in the loader's workers."""

import random
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
from timm.data.auto_augment import augment_and_mix_transform, rand_augment_transform
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision.transforms import ColorJitter

from benchbench._core.errors import BenchbenchError
from benchbench._train.augment.crops import centre_crop, random_crop, with_short_side
from benchbench._train.augment.pixmix import PixMix
from benchbench._train.augment.settings import Augment

Transform = Callable[[Image.Image], Image.Image]

# timm skips a part that has no number, and finds some bad values only on the first image.
_NUMBER = r"\d{1,6}(\.\d+)?"
_RAND_PARTS = rf"m\d{{1,3}}|n[1-9]|p(0\.\d+|1(\.0+)?)|mstd{_NUMBER}|mmax\d{{1,3}}|inc[01]|t(weights|3aw|3a)"
_AUGMIX_PARTS = rf"m\d{{1,3}}|w[1-9]\d?|d\d\d?|a(?=[0.]*[1-9]){_NUMBER}|b[01]|mstd{_NUMBER}"
# Pillow can rotate and shear only with these filters.
_AFFINE_FILTERS = (Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC)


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


_PADDING = 4
_THREE_AUGMENT_JITTER = 0.3
_FILTERS = {resample.name.lower(): resample for resample in Image.Resampling}


class ImageAugmenter:
    """The cropping, flipping and augmentation of one image that a recipe asks for.

    `mean` is the colour that fills the gaps left by RandAugment's and AugMix's rotations and shifts.
    """

    def __init__(
        self, settings: Augment, size: int, interpolation: str, mean: tuple[float, float, float]
    ) -> None:
        if interpolation not in _FILTERS:
            raise BenchbenchError(f"There is no interpolation '{interpolation}'. Use {', '.join(_FILTERS)}.")
        self._settings = settings
        self._size = size
        self._resample = _FILTERS[interpolation]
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
        if self._settings.crop == "padded":
            return random_crop(with_short_side(image, self._size, self._resample), self._size, _PADDING)
        return centre_crop(image, self._size, self._resample)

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
