"""The keys of a recipe's [augment] table, and their validation."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

GENERATED = "generated"
MAX_SIZE = 1_000_000
"""The limit on a recipe's counts and weights, where no lower one applies."""

# These are the deviations of ImageNet-C's five severities, which Rusak et al. (2020) trained on.
_NOISE_LEVELS = {"gaussian": (0.08, 0.12, 0.18, 0.26, 0.38), "speckle": (0.15, 0.2, 0.35, 0.45, 0.6)}

_Level = Annotated[float, Field(gt=0, le=10, strict=True)]


class RecipeTable(BaseModel):
    """The base class of a recipe's tables, which are immutable and refuse unknown keys and wrong types."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Augment(RecipeTable):
    """A recipe's [augment] table. docs/augmentations.md describes each key."""

    crop: Literal["resized", "padded", "none"] = "resized"
    flip: bool = True
    colour_jitter: float = Field(default=0.0, ge=0, le=1)
    randaugment: str = ""
    three_augment: bool = False
    augmix: str = ""
    jsd: float = Field(default=0.0, ge=0, le=MAX_SIZE)
    pixmix: bool = False
    pixmix_pictures: str = ""
    pixmix_rounds: int = Field(default=4, ge=1, le=100)
    pixmix_beta: float = Field(default=4.0, gt=0, le=MAX_SIZE)
    pixmix_severity: float = Field(default=1.0, ge=0.1, le=10)
    prime: Literal["", "imagenet", "cifar"] = ""
    noise: Literal["", "gaussian", "speckle"] = ""
    # TOML gives a list, which strict mode would not take for a tuple.
    noise_levels: tuple[_Level, ...] = Field(default=(), strict=False)
    mixup: float = Field(default=0.0, ge=0, le=MAX_SIZE)
    cutmix: float = Field(default=0.0, ge=0, le=MAX_SIZE)
    erasing: float = Field(default=0.0, ge=0, le=1)
    repeats: int = Field(default=1, ge=1, le=MAX_SIZE)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if any(0 < alpha < 1e-30 for alpha in (self.mixup, self.cutmix)):
            raise ValueError("a mixup or cutmix below 1e-30 is too small to draw from. Set it to 0")
        if self.jsd and self.mixes:
            raise ValueError(
                "jsd compares three views of one image, which Mixup and CutMix would blend with others. "
                "Set mixup and cutmix to 0, or jsd to 0"
            )
        if self.jsd and not (self.augmix or self.prime):
            raise ValueError("jsd needs augmix or prime to make its views. Set one of them, or jsd to 0")
        if self.pixmix and not self.pixmix_pictures:
            raise ValueError(
                "pixmix needs pictures to mix in. Set pixmix_pictures to a folder of them, "
                f'or to "{GENERATED}" for a substitute'
            )
        return self

    @property
    def views(self) -> int:
        """How many views of each image the network sees: three with the JSD loss, otherwise one."""
        return 3 if self.jsd else 1

    @property
    def mixes(self) -> bool:
        """Whether Mixup or CutMix is on."""
        return bool(self.mixup or self.cutmix)

    @property
    def noise_deviations(self) -> tuple[float, ...]:
        """The standard deviations from which each noisy image draws one."""
        return (self.noise_levels or _NOISE_LEVELS[self.noise]) if self.noise else ()

    def trained_on(self) -> list[str]:
        """Return the augmentations in use, named as the leaderboard's training flags name them."""
        used = {
            "crop": self.crop != "none",
            "flip": self.flip,
            "randaugment": self.randaugment,
            "blur": "-t3a" in self.randaugment,  # These two sets of timm's add a Gaussian blur.
            "three-augment": self.three_augment,
            "colour-jitter": self.colour_jitter,
            "pixmix-generated" if self.pixmix_pictures == GENERATED else "pixmix": self.pixmix,
            "timm-augmix": self.augmix,
            "prime": self.prime,
            f"{self.noise}-noise": self.noise,
            "mixup": self.mixup,
            "cutmix": self.cutmix,
            "erasing": self.erasing,
            "repeated-augmentation": self.repeats > 1,
        }
        return [word for word, is_on in used.items() if is_on] or ["none"]
