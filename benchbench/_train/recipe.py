"""The keys of a training recipe, and their validation. docs/recipes.md describes each."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from benchbench._core.text import read_eps
from benchbench._options import Interpolation
from benchbench._train.augment.settings import MAX_SIZE, Augment, RecipeTable

FORMAT = 1

_DEPTH_KEYS = ("depth", "depths", "layers", "blocks")
_MAX_DEPTH = 1000

_Count = Annotated[int, Field(gt=0)]
_Whole = Annotated[int, Field(ge=0)]
_Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
# The limit keeps values within float32, whose maximum is about 3e38.
_Positive = Annotated[float, Field(gt=0, le=1e30)]
_Amount = Annotated[float, Field(ge=0, le=1e30)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Three = Field(min_length=3, max_length=3)


def _pixel_distance(value: Any) -> Any:
    if isinstance(value, str):
        value = read_eps(value)
    if isinstance(value, int | float) and value >= 1:
        raise ValueError(f'pixels are on a 0..1 scale here, so write "{value:g}/255"')
    return value


_Distance = Annotated[float, BeforeValidator(_pixel_distance), Field(gt=0)]


def _numbers_in(value: JsonValue) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)


def _within_limits(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    """Refuse huge numbers: a constructor may loop or allocate by any of them."""
    for key, value in arguments.items():
        limit = _MAX_DEPTH if key.endswith(_DEPTH_KEYS) else MAX_SIZE
        if any(abs(number) > limit for number in _numbers_in(value)):
            raise ValueError(f"{key} is over the limit of {limit:,}")
    return arguments


class ModelSettings(RecipeTable):
    """A recipe's [model] table: the network, its preprocessing and initial weights."""

    arch: Annotated[str, Field(min_length=1)]
    arguments: Annotated[dict[str, JsonValue], AfterValidator(_within_limits)] = Field(default={})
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

    kind: Literal["adamw", "sgd"] = "adamw"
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
    eps: Annotated[float, Field(gt=0, le=MAX_SIZE)] = 80
    """The noise's L2 norm at 224 px. Other sizes get the same noise per pixel."""
    generator_lr: _Positive = 8e-5
    objective: Literal["true_label", "random_target"] = "true_label"
    mixing: Literal["early", "full", "separate"] = "separate"
    duplicate: bool = False
    experts: Annotated[int, Field(gt=0, le=1024)] = 16
    history_momentum: _Fraction | None = None
    restart_steps: Annotated[int, Field(ge=0, le=MAX_SIZE)] = 0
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


class Recipe(RecipeTable):
    """All the settings that decide the trained weights."""

    format: Literal[1] = 1
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    data: Literal["imagenet", "cifar10", "cifar100", "tiny-imagenet", "custom"]
    method: Literal["plain", "ant", "conditional-ant", "pgd"] = "plain"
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
        return self.method in ("ant", "conditional-ant")

    def trained_on(self) -> list[str]:
        """Return the method and augmentations, named as the leaderboard's training flags name them."""
        own = f"{self.ant.noise}-{self.method}" if self.uses_ant else self.method
        return [*([] if self.method == "plain" else [own]), *self.augment.trained_on()]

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
        free = {"name", "description", "accumulate", "precision", "log_every", "save_minutes"}
        # max_steps also cuts the first recipe short, and that run is never resumed, so it stays fixed.
        free |= set() if self.model.first_recipe and not self.model.weights else {"max_steps"}
        return _dotted(self.model_dump(exclude=free | self.unused_tables))

    @property
    def unused_tables(self) -> set[str]:
        """The names of the tables that this recipe's method ignores."""
        return {"ant", "pgd"} - {"ant" if self.uses_ant else self.method}


def _dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
