"""Comparison of a state dict with a network, which loads it only if every key and shape fits."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchbench._architectures.design import OVERLAP_KEY
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.text import counted, some_of
from benchbench._models.checkpoint.keys import State

Shapes = Mapping[str, tuple[int, ...]]

# These keys may be absent or extra, because training scripts differ in which they save: counters, tables that
# the network computes for itself, and heads used only in training.
SPARE_KEY = re.compile(
    r"(.*\.)?(num_batches_tracked|relative_position_index|relative_coords_table|attn_mask|attention_bias_idxs"
    r"|total_ops|total_params)|(AuxLogits|aux1|aux2)\..*"
)


@dataclass(frozen=True)
class Differences:
    """The keys on which a state dict and a network disagree. The object is falsy if there are none."""

    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, tuple[tuple[int, ...], tuple[int, ...]]]
    """The saved shape and the expected shape, by key."""

    def __len__(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.misshapen)

    def __str__(self) -> str:
        shapes = [f"{key} is {list(saved)}, not {list(own)}" for key, (saved, own) in self.misshapen.items()]
        kinds = {"of another shape": shapes, "missing": self.missing, "unexpected": self.unexpected}
        return "; ".join(
            f"{counted(len(keys), 'key')} {how} ({some_of(keys, 3)})" for how, keys in kinds.items() if keys
        )


def shapes_of(state: Mapping[str, Any]) -> Shapes:
    """Return the shape of each tensor in a state dict."""
    return {key: tuple(value.shape) for key, value in state.items() if torch.is_tensor(value)}


def differences(saved: Shapes, expected: Shapes, *, reshapes: bool = False) -> Differences:
    """Compare saved shapes with expected ones. With `reshapes`, axes of length 1 are ignored."""

    def sides(shape: tuple[int, ...]) -> list[int]:
        return [side for side in shape if side != 1 or not reshapes]

    saved, expected = (
        {key: shape for key, shape in shapes.items() if not SPARE_KEY.fullmatch(key)}
        for shapes in (saved, expected)
    )
    return Differences(
        # Only benchbench saves the overlap marker, so other files may lack it. A network without overlap
        # still refuses a file that has it.
        missing=[key for key in expected if key not in saved and key != OVERLAP_KEY],
        unexpected=[key for key in saved if key not in expected],
        misshapen={
            key: (saved[key], shape)
            for key, shape in expected.items()
            if key in saved and sides(saved[key]) != sides(shape)
        },
    )


def differences_from(network: nn.Module, state: State, *, reshapes: bool = False) -> Differences:
    """Compare a state dict with the network's own keys and shapes."""
    # A lazy module takes its shapes from the file.
    own = {
        key: state.get(key, torch.empty(0)) if nn.parameter.is_lazy(value) else value
        for key, value in network.state_dict().items()
    }
    return differences(shapes_of(state), shapes_of(own), reshapes=reshapes)


def load_strictly(
    network: nn.Module,
    state: State,
    file: Path,
    arch: str,
    fix: str = "",
    *,
    reshapes: bool = False,
) -> None:
    """Load a state dict, or raise an error that ends with `fix` if any key or shape differs.

    Only keys that match SPARE_KEY may be absent or extra. With `reshapes`, axes of length 1 are ignored.
    """
    fix = fix or f"Check {option('arch')}."
    if found := differences_from(network, state, reshapes=reshapes):
        raise BenchbenchError(f"{file} does not fit {arch}: {found}. {fix}")
    own = network.state_dict()
    complete = OrderedDict((key, _value(key, state.get(key), value, file)) for key, value in own.items())
    # Copying `_metadata` marks the keys as current, so no module converts them from an old version.
    vars(complete).update(vars(own) if isinstance(own, OrderedDict) else {})
    try:
        # The network's own load_state_dict is bypassed, because it may be overridden to be lenient.
        nn.Module.load_state_dict(network, complete, strict=True)
    except RuntimeError as error:
        raise BenchbenchError(f"{file} does not load into {arch} ({describe(error)}). {fix}") from error


def _value(key: str, saved: Tensor | None, own: object, file: Path) -> object:
    if saved is None or not isinstance(own, Tensor):
        return own
    if nn.parameter.is_lazy(own):
        return saved
    same_kind = (
        saved.is_floating_point() == own.is_floating_point() and saved.is_complex() == own.is_complex()
    )
    if SPARE_KEY.fullmatch(key) and (saved.dtype != own.dtype or saved.shape != own.shape):
        return own
    if not same_kind:
        raise BenchbenchError(
            f"{key} in {file} is {saved.dtype}, where the network has {own.dtype}. If the model is "
            "quantised, save it as TorchScript or ONNX."
        )
    return saved.reshape(own.shape)
