"""Recovery of the plain weights behind torch's pruning, weight norm and spectral norm.

Each of them saves the tensors that a weight is computed from, in place of the weight itself.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchbench._models.checkpoint.keys import State


def _pruned(original: Tensor, mask: Tensor) -> Tensor | None:
    return original * mask if original.shape == mask.shape else None


def _weight_normed(length: Tensor, direction: Tensor) -> Tensor | None:
    """Scale `direction` to `length`, whose shape shows which axis the norm leaves out."""
    for axis in (-1, *range(direction.dim())):
        if (norm := torch.norm_except_dim(direction, 2, axis)).shape == length.shape:
            return direction * (length / norm)
    return None


def _spectral_normed(original: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    """Divide by the singular value that the saved vectors give, as the layer does in eval mode."""
    for axis in range(original.dim()):
        matrix = original.movedim(axis, 0).reshape(original.shape[axis], -1)
        if left.dim() == 1 and matrix.shape == (*left.shape, *right.shape):
            return original / (left @ (matrix @ right))
    return None


@dataclass(frozen=True)
class _Reparametrisation:
    """The keys under which a weight's parts are saved, and the way to combine them."""

    name: str
    parts: tuple[str, ...]
    """The parts' keys within the layer, where {} stands for the weight's name."""
    combine: Callable[..., Tensor | None]
    """The function that gives the weight, or None if the shapes show that the tensors are something else."""


_NEW = "parametrizations.{}."
# Pruning comes first, because it may have been applied to a part of one of the others.
_KNOWN = (
    _Reparametrisation("pruning", ("{}_orig", "{}_mask"), _pruned),
    _Reparametrisation("weight_norm", ("{}_g", "{}_v"), _weight_normed),
    _Reparametrisation("weight_norm", (f"{_NEW}original0", f"{_NEW}original1"), _weight_normed),
    _Reparametrisation("spectral_norm", ("{}_orig", "{}_u", "{}_v"), _spectral_normed),
    _Reparametrisation("spectral_norm", (f"{_NEW}original", f"{_NEW}0._u", f"{_NEW}0._v"), _spectral_normed),
)


def with_plain_weights(state: State) -> tuple[State, list[str]]:
    """Return the state dict with each known reparametrisation applied, and the names of those it had."""
    state, names = dict(state), []
    for known in _KNOWN:
        first = re.compile(r"(.*\.|)" + re.escape(known.parts[0]).replace(r"\{\}", r"(\w+)"))
        for match in filter(None, map(first.fullmatch, list(state))):
            layer, weight = match.groups()
            keys = [layer + part.format(weight) for part in known.parts]
            if layer + weight in state or not all(key in state for key in keys):
                continue
            if (plain := known.combine(*(state[key].float() for key in keys))) is not None:
                for key in keys:
                    del state[key]
                state[layer + weight] = plain
                names.append(known.name)
    return state, list(dict.fromkeys(names))
