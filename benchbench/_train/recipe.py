"""The keys of a training recipe, and their validation."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from benchbench._core.text import read_eps
from benchbench._options import Interpolation

FORMAT = 2
GENERATED = "generated"
_MAX_SIZE = 1_000_000
"""The limit on a recipe's counts and weights, where no lower one applies."""

# These are the deviations of ImageNet-C's five severities, which Rusak et al. (2020) trained on.
# Tian et al. do not name their five levels of speckle, so we assume these.
_NOISE_LEVELS = {"gaussian": (0.08, 0.12, 0.18, 0.26, 0.38), "speckle": (0.15, 0.2, 0.35, 0.45, 0.6)}


_Count = Annotated[int, Field(gt=0)]
_Whole = Annotated[int, Field(ge=0)]
_Size = Annotated[int, Field(gt=0, le=_MAX_SIZE)]
# The limit keeps values within float32, whose maximum is about 3e38.
_Positive = Annotated[float, Field(gt=0, le=1e30)]
_Amount = Annotated[float, Field(ge=0, le=1e30)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Three = Field(min_length=3, max_length=3)
_Level = Annotated[float, Field(gt=0, le=10, strict=True)]


class RecipeTable(BaseModel):
    """The base class of a recipe's tables, which are immutable and refuse unknown keys and wrong types."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Augment(RecipeTable):
    """A recipe's [augment] table."""

    crop: Literal["resized", "padded", "none"] = "resized"
    flip: bool = True
    colour_jitter: float = Field(default=0.0, ge=0, le=1)
    randaugment: str = ""
    three_augment: bool = False
    augmix: str = ""
    jsd: float = Field(default=0.0, ge=0, le=_MAX_SIZE)
    pixmix: bool = False
    pixmix_pictures: str = ""
    pixmix_rounds: int = Field(default=4, ge=1, le=100)
    pixmix_beta: float = Field(default=4.0, gt=0, le=_MAX_SIZE)
    pixmix_severity: float = Field(default=1.0, ge=0.1, le=10)
    prime: Literal["", "imagenet", "cifar"] = ""
    noise: Literal["", "gaussian", "speckle"] = ""
    # TOML gives a list, which strict mode would not take for a tuple.
    noise_levels: tuple[_Level, ...] = Field(default=(), strict=False)
    mixup: float = Field(default=0.0, ge=0, le=_MAX_SIZE)
    cutmix: float = Field(default=0.0, ge=0, le=_MAX_SIZE)
    erasing: float = Field(default=0.0, ge=0, le=1)
    repeats: int = Field(default=1, ge=1, le=_MAX_SIZE)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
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


def _pixel_distance(value: Any) -> Any:
    if isinstance(value, str):
        value = read_eps(value)
    if isinstance(value, int | float) and value >= 1:
        raise ValueError(f'pixels are on a 0..1 scale here, so write "{value:g}/255"')
    return value


_Distance = Annotated[float, BeforeValidator(_pixel_distance), Field(gt=0)]


class ModelSettings(RecipeTable):
    """A recipe's [model] table: the network, its preprocessing and initial weights."""

    arch: Annotated[str, Field(min_length=1)]
    arguments: dict[str, JsonValue] = Field(default={})
    size: Annotated[int, Field(gt=0, le=4096)] = 224
    mean: Annotated[list[_Fraction], _Three] | None = None
    std: Annotated[list[Annotated[float, Field(gt=0, le=1)]], _Three] | None = None
    interpolation: Interpolation = "bicubic"
    weights: str = ""
    """The weights to start from, in any form that `eval` accepts as MODEL."""
    first_recipe: str = ""
    """A recipe to train first and start from, if `weights` is empty."""


class OptimiserSettings(RecipeTable):
    """A recipe's [optimiser] table, which includes the learning-rate schedule."""

    kind: Literal["adamw", "sgd", "muon"] = "adamw"
    lr: _Positive = 5e-4
    lr_batch_size: _Whole = 0
    """The batch size that `lr` was tuned for, from which it is scaled linearly. 0 turns scaling off."""
    warmup_epochs: _Amount = 0
    warmup_lr: _Amount = 0
    final_lr: _Amount = 0
    scale_ends: bool = False
    """Whether `warmup_lr` and `final_lr` scale with the batch as `lr` does."""
    weight_decay: _Amount = 0.05
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    clip_norm: _Amount = 0
    ema_decay: Annotated[float, Field(ge=0, lt=1)] = 0


class AntSettings(RecipeTable):
    """A recipe's [ant] table, for adversarial noise training."""

    noise: Literal["gaussian", "speckle"] = "gaussian"
    kernel: Literal[1, 3] = 1
    eps: Annotated[float, Field(gt=0, le=_MAX_SIZE)] = 80
    """The noise's L2 norm at 224 px. Other sizes get the same noise per pixel.

    Tian et al. give only "80". As in Rusak et al.'s code, it is taken over the whole image in 0..1 units,
    and holds exactly after clipping.
    """
    generator_lr: _Positive = 8e-5
    objective: Literal["true_label", "random_target"] = "true_label"
    """Whether the generator raises the true label's loss, or lowers that of a random one.

    Tian et al.'s Table XIV calls the default "targeted", but its two names look swapped.
    """
    mixing: Literal["early", "full", "separate"] = "separate"
    duplicate: bool = False
    """Whether every image is shown both clean and noisy, as in Tian et al.'s Table XVI.

    The details are ours: the copy is split 60/40 between current and earlier noise, the loss is the mean
    over both halves, and the learning rate is scaled by the batch size before duplication.
    """
    experts: Annotated[int, Field(gt=0, le=1024)] = 16
    history_momentum: _Fraction | None = None
    restart_steps: Annotated[int, Field(ge=0, le=_MAX_SIZE)] = 0
    restart_lr: _Positive = 5e-4
    restart_when: Literal["after_epoch", "before_epoch"] = "after_epoch"
    """Rusak et al. restart before each epoch, so also before the first."""
    constraint: Literal["none", "zero_mean", "whitened"] = "none"
    """A remedy of ours against collapse. Neither paper constrains the noise's colours."""


class PgdSettings(RecipeTable):
    """A recipe's [pgd] table, for PGD adversarial training."""

    eps: _Distance = 8 / 255
    steps: Annotated[int, Field(gt=0, le=10_000)] = 10
    step_size: _Distance = 0.01


class MethodFacts(NamedTuple):
    """What is known about a training method without importing torch. Its class is in methods.py."""

    table: str | None
    """The recipe's table that holds its settings."""
    trained_on: str | None
    """What it shows the model, as a word of --trained-on. It may name one of its settings in braces."""


METHOD_FACTS = {
    "plain": MethodFacts(None, None),
    "ant": MethodFacts("ant", "{noise}-ant"),
    "conditional-ant": MethodFacts("ant", "{noise}-conditional-ant"),
    "pgd": MethodFacts("pgd", "pgd"),
}


def _known_method(name: str) -> str:
    if name not in METHOD_FACTS:
        raise ValueError(f"there is no method '{name}'. Write one of {', '.join(METHOD_FACTS)}")
    return name


class Recipe(RecipeTable):
    """All the settings that decide the trained weights."""

    format: Literal[1, 2] = 2
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    data: Literal["imagenet", "cifar10", "cifar100", "tiny-imagenet", "custom"]
    method: Annotated[str, AfterValidator(_known_method)] = "plain"
    epochs: _Size
    batch_size: _Size
    accumulate: _Size = 1
    max_steps: _Whole = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    log_every: _Count = 50
    save_minutes: _Amount = 10
    model: ModelSettings
    optimiser: OptimiserSettings = OptimiserSettings()
    augment: Augment = Augment()
    ant: AntSettings = AntSettings()
    pgd: PgdSettings = PgdSettings()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.optimiser.warmup_epochs >= self.epochs:
            raise ValueError(
                f"the warm-up of {self.optimiser.warmup_epochs:g} epochs fills all {self.epochs}. Lower "
                "optimiser.warmup_epochs, or cut the run short with max_steps"
            )
        if self.method != "plain" and self.augment.views > 1:
            raise ValueError(f"{self.method} takes one view of each image. Set augment.jsd to 0")
        if self.method == "conditional-ant" and self.ant.objective != "true_label":
            raise ValueError(
                "conditional ANT shares the classifier's loss, so ant.objective must be true_label"
            )
        if self.method == "conditional-ant" and self.ant.restart_steps:
            raise ValueError("only plain ANT restarts its generator. Set ant.restart_steps to 0")
        if self.ant.restart_when == "before_epoch" and self.method == "ant" and not self.ant.restart_steps:
            raise ValueError("ant.restart_when has no restarts to time. Set ant.restart_steps above 0")
        return self

    @property
    def uses_ant(self) -> bool:
        """Whether the method is either kind of adversarial noise training."""
        return METHOD_FACTS[self.method].table == "ant"

    def trained_on(self) -> list[str]:
        """Return the method and augmentations, named as the leaderboard's training flags name them."""
        table, word = METHOD_FACTS[self.method]
        settings = dict(getattr(self, table)) if table else {}
        return [*([word.format(**settings)] if word else []), *self.augment.trained_on()]

    def with_paths(self, change: Callable[[str], str]) -> Self:
        """Return the recipe with `change` applied to each setting that may name a file."""
        model = {key: change(getattr(self.model, key)) for key in ("arch", "weights", "first_recipe")}
        augment = {"pixmix_pictures": change(self.augment.pixmix_pictures)}
        tables = {
            "model": self.model.model_copy(update=model),
            "augment": self.augment.model_copy(update=augment),
        }
        return self.model_copy(update=tables)

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings that must not change when a run resumes, by dotted key."""
        free = {"format", "name", "description", "accumulate", "precision", "log_every", "save_minutes"}
        # max_steps also cuts the first recipe short, and that run is never resumed, so it stays fixed.
        free |= set() if self.model.first_recipe and not self.model.weights else {"max_steps"}
        return _dotted(self.model_dump(exclude=free | self.unused_tables))

    @property
    def unused_tables(self) -> set[str]:
        """The names of the tables that this recipe's method ignores."""
        own = METHOD_FACTS[self.method].table
        return {table for table, _ in METHOD_FACTS.values() if table and table != own}


def _dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
