"""The choice of a model's mean, std, interpolation and input size.

The user's flags come first, then what the model's files record, then the usual values for its architecture.
Using a usual value counts as an assumption.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.sizes import size_of, size_text
from benchbench._options import Interpolation, ModelOptions

Normalisation = dict[str, tuple[float, ...]]

IMAGENET: Normalisation = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALVES: Normalisation = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
UNCHANGED: Normalisation = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
BYTES: Normalisation = {"mean": (0.0, 0.0, 0.0), "std": (1 / 255, 1 / 255, 1 / 255)}

_DEFAULTS = {**IMAGENET, "interpolation": "bilinear", "input_size": 224}


@dataclass(frozen=True)
class PreprocessingHints:
    """The known facts about a model's input, under the field names of `ModelInfo`."""

    recorded: Mapping[str, Any] = field(default_factory=dict)
    """The values stated for these very weights, by their files or by the user."""
    usual: Mapping[str, Any] = field(default_factory=dict)
    """The values that are only customary for the architecture, so that using one is an assumption."""
    other_normalisations: Sequence[Normalisation] = ()
    """Normalisations worth testing on labelled images, besides the common ones."""
    normalises_inside: bool = False
    """Whether the network holds a mean and a std of its own."""
    knows_channels: bool = False
    """Whether the channel order is certain, so that BGR need not be tested."""

    def with_flags(self, options: ModelOptions) -> "PreprocessingHints":
        """Return a copy with the user's flags among the recorded values, where they override all others."""
        given = {
            key: value for key in (*_DEFAULTS, "channels") if (value := getattr(options, key)) is not None
        }
        inherited = dict(options.inherited)
        if self.knows_channels or self.usual.get("channels") == "grey":
            inherited.pop("channels", None)
        return replace(self, recorded={**inherited, **self.recorded, **given})


def from_timm_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a timm `pretrained_cfg` to values under the field names of `ModelInfo`."""
    values = {key: config.get(key) for key in ("mean", "std", "crop_pct", "crop_mode")}
    if config.get("interpolation") in get_args(Interpolation):
        values["interpolation"] = config["interpolation"]
    if shape := config.get("input_size"):
        if shape[0] not in (1, 3):
            raise BenchbenchError(
                f"The model takes {' x '.join(map(str, shape))} input. "
                "These benchmarks need a model of RGB or grey images."
            )
        values["input_size"] = size_of(*shape[1:])
        values["channels"] = "grey" if shape[0] == 1 else None
    return {key: value for key, value in values.items() if value is not None}


def crop_share(crop: int, resize: int) -> float:
    """Return timm's `crop_pct` for a resize and a crop, rounded so that floor(crop / share) is `resize`."""
    return int(crop / resize * 1e6) / 1e6


def crop_settings(share: float, *, squash: bool = False) -> dict[str, Any]:
    """Return the settings for a centre crop, after a resize that keeps the aspect ratio unless `squash`."""
    return {"crop_pct": share, "crop_mode": "squash" if squash else "center"}


def normalises(values: Mapping[str, Any]) -> bool:
    """Return whether the mean and std among these values change any pixel."""
    return any(values[key] != three for key, three in UNCHANGED.items())


def describe_normalisation(values: Normalisation) -> str:
    """Return text such as 'mean 0.5,0.5,0.5 and std 0.5,0.5,0.5'."""
    return " and ".join(f"{key} {','.join(f'{value:g}' for value in three)}" for key, three in values.items())


def for_grey(values: Normalisation) -> Normalisation:
    """Return the values with the channels' average in every channel, unless they are equal already."""
    return {
        key: three if len(set(three)) == 1 else (round(sum(three) / 3, 4),) * 3
        for key, three in values.items()
    }


def _three_numbers(name: str, value: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        three = tuple(map(float, value)) * (3 if len(value) == 1 else 1)
        if len(three) == 3 and all(map(math.isfinite, three)) and (name == "mean" or all(three)):
            return three
    raise BenchbenchError(
        f"The model's recorded {name}, {str(value)[:60]}, is not three usable numbers, or one. "
        f"Give {option('mean')} and {option('std')}."
    )


def resolve_preprocessing(hints: PreprocessingHints) -> tuple[dict[str, Any], list[str]]:
    """Return the values to use, and a sentence for each one that had to be assumed."""
    stated = hints.recorded
    values = {**_DEFAULTS, **hints.usual, **stated}
    values |= {key: _three_numbers(key, values[key]) for key in ("mean", "std")}
    if "crop_pct" in values and "crop_pct" not in stated:
        values["crop_is_usual"] = True

    assumptions = []
    if values.get("channels") == "grey":
        grey = for_grey({key: values[key] for key in ("mean", "std")})
        if averaged := {key: grey[key] for key in grey if key in stated and grey[key] != values[key]}:
            assumptions.append(
                f"Assumed {describe_normalisation(averaged)} for the grey channel, the average of the three "
                f"stated. Set {option('mean')} and {option('std')} to one number each."
            )
        values |= grey
    if unstated := [key for key in ("mean", "std") if key not in stated]:
        taken = describe_normalisation({key: values[key] for key in unstated})
        if hints.normalises_inside and not normalises(values):
            taken += ", since the network holds a normaliser of its own"
        assumptions.append(
            f"Assumed {taken}. Set {option('mean')} and {option('std')} if training used others "
            "(0,0,0 and 1,1,1 if the model normalises inside)."
        )
    if "interpolation" not in stated:
        assumptions.append(
            f"Assumed {values['interpolation']} resizing. Set {option('interpolation')} to change it."
        )
    if "input_size" not in stated:
        size = size_text(values["input_size"])
        assumptions.append(f"Assumed {size} px input. Set {option('input_size')} to change it.")
    if hints.normalises_inside and normalises(values):
        assumptions.append(
            "Assumed that pixels must be normalised before the network, although it has a normaliser too. "
            f"If that normalises them twice, pass {option('mean', '0,0,0')} {option('std', '1,1,1')}."
        )
    return values, assumptions
