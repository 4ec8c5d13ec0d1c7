"""The prefixes and normalisers that wrappers and training code add to a state dict."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._models.preprocessing import Normalisation

State = dict[str, Tensor]

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# These keys are step counters, GroupDRO's group weights, and Lightning's losses and metrics.
BOOKKEEPING = re.compile(
    r"(.*\.)?(n_averaged|initted|steps?|update_count)|q|(\w*_)?(criterion|loss(_fn|_func)?|acc(uracy)?|metrics?)\..*"
)
_MEAN = re.compile(r"(?P<stem>(.*[._])?)(?<!running_)(?P<word>mean|mu)", re.DOTALL)


def without_wrappers(key: str) -> str:
    """Return the key without segments such as `module.` and `_orig_mod.`."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def unwrapped(keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its form without wrapper segments, and without the prefix that all keys share."""
    paths = {key: without_wrappers(key).split(".") for key in keys}
    columns = zip(*(path[:-1] for path in paths.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    originals: dict[str, str] = {}
    for key, path in paths.items():
        if (first := originals.setdefault(".".join(path[shared:]), key)) != key:
            raise BenchbenchError(
                f"The keys {first} and {key} are the same once their wrappers are removed, so either could "
                "be meant. Save one network's state dict alone."
            )
    return {key: short for short, key in originals.items()}


def normalisations(values: Mapping[str, Any]) -> dict[tuple[str, str], Normalisation]:
    """Find pairs such as normalize.mean and normalize.std, and map their keys to values on the 0..1 scale."""
    found = {}
    for key, value in values.items():
        if not (match := _MEAN.fullmatch(key)):
            continue
        partner = match["stem"] + ("std" if match["word"] == "mean" else "sigma")
        mean, std = _channels(value), _channels(values.get(partner))
        if mean and std and min(std) > 0 and min(mean) >= 0:
            scale = 255 if max(mean) > 1 else 1
            # Seven digits undo float32's rounding, so that 0.485 is 0.485 however it was saved.
            found[key, partner] = {
                name: tuple(float(f"{channel / scale:.7g}") for channel in channels)
                for name, channels in (("mean", mean), ("std", std))
            }
    return found


def normaliser_tensors(state: State) -> State:
    """Return the tensors of a state dict that hold an input mean or std."""
    return {key: state[key] for pair in normalisations(state) for key in pair}


def unit_channels(value: Any, name: str) -> tuple[float, ...] | None:
    """Return a lone mean or std as three numbers in 0..1, or None if it is not one. `name` says which."""
    channels = _channels(value)
    is_valid = (
        channels and max(channels) <= 1 and (min(channels) > 0 or (name == "mean" and min(channels) == 0))
    )
    return tuple(channels) if channels and is_valid else None


def _channels(value: Any) -> list[float] | None:
    if isinstance(value, Tensor):
        # A lone number counts only if it is shaped to broadcast over an image.
        is_per_channel = value.numel() == 3 or (value.numel() == 1 and value.dim() >= 3)
        return _channels(value.flatten().tolist()) if is_per_channel and not value.is_meta else None
    if not (isinstance(value, list | tuple) and len(value) in (1, 3)):
        return None
    if not all(isinstance(item, int | float) and abs(item) <= 255 and math.isfinite(item) for item in value):
        return None
    return [float(item) for item in value] * (3 // len(value))


def distinct(found: Iterable[Normalisation]) -> list[Normalisation]:
    """Return the normalisations without repeats."""
    return list({(pair["mean"], pair["std"]): pair for pair in found}.values())
