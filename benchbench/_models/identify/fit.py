"""Comparison of weights with one architecture, at the class count and input size that they imply."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from benchbench._core.sizes import Size, equal_side
from benchbench._models.checkpoint.keys import CandidateState
from benchbench._models.checkpoint.strict_loading import Differences, differences, shapes_of
from benchbench._models.identify.architecture import Architecture
from benchbench._models.identify.index import Signature, pattern_of
from benchbench._options import MAX_SIDE

_USUAL_CLASSES = 1000
_SWIN_TABLE = "layers.0.blocks.0.attn.relative_position_bias_table"
_SWIN_STRIDE = 32
_PATCH_SIZES = (4, 8, 14, 16, 32)
_MAX_SIZES = 8


@dataclass(frozen=True)
class Fit:
    """The result of comparing one candidate state dict with one architecture."""

    architecture: Architecture
    signature: Signature
    candidate: CandidateState
    classes: int
    size: Size | None
    """The input size to build the network for, or None for its default."""
    differences: Differences
    has_fastai_head: bool = False
    """Whether the architecture is only the body of a fastai model."""

    @property
    def is_exact(self) -> bool:
        """Whether every key and shape agrees."""
        return not self.differences

    @property
    def lacks_head(self) -> bool:
        """Whether the weights are this architecture's backbone without its classifier head."""
        missing = set(self.differences.missing)
        return not self.differences.misshapen and bool(missing) and missing <= set(self.signature.head)


def fit(
    architecture: Architecture, signature: Signature, candidate: CandidateState, size: Size | None
) -> Fit:
    """Return the closest fit over the architecture's input sizes and poolings. `size` is tried first."""
    candidate = _with_head_in_place(candidate, signature)
    saved = shapes_of(candidate.state)
    classes = next((saved[key][0] for key in reversed(signature.head) if saved.get(key)), _USUAL_CLASSES)

    def attempt(architecture: Architecture, size: Size | None) -> Fit:
        size = size if architecture.is_built_for_one_size and size != architecture.default_size else None
        found = differences(saved, architecture.shapes(classes, size), reshapes=candidate.reshapes)
        return Fit(architecture, signature, candidate, classes, size, found)

    try:
        best = attempt(architecture, size)
    except Exception:  # A constructor may refuse a size with any exception.
        best = attempt(architecture, None)
    if _is_grey(best):
        best = attempt(architecture.with_arguments({"in_chans": 1}), best.size)
    if pooled := _with_other_pooling(best):
        best = min(best, attempt(pooled, best.size), key=lambda found: len(found.differences))
    for other, other_size in _other_sizes(best, size):
        try:
            found = attempt(other, other_size)
        except Exception:
            continue
        if not found.differences.misshapen:
            return found
    return best


def _with_head_in_place(candidate: CandidateState, signature: Signature) -> CandidateState:
    loose = {key.rpartition(".")[2]: key for key in candidate.loose_head}
    own = {key.rpartition(".")[2]: key for key in signature.head}
    if not loose or len(own) != len(signature.head) or not set(loose) <= set(own):
        return replace(candidate, state=candidate.state | candidate.loose_head, loose_head={})
    head = {own[part]: candidate.loose_head[key] for part, key in loose.items()}
    if "bias" in own:
        head.setdefault(own["bias"], head[own["weight"]].new_zeros(len(head[own["weight"]])))
    return replace(candidate, state=candidate.state | head)


def _is_grey(found: Fit) -> bool:
    """Return whether a convolution that reads three channels in the architecture was saved with one."""
    return "in_chans" not in found.architecture.arguments and any(
        len(saved) == len(own) == 4 and (saved[1], own[1]) == (1, 3)
        for saved, own in found.differences.misshapen.values()
    )


def _with_other_pooling(found: Fit) -> Architecture | None:
    """Switch a ViT's pooling if the keys suggest it: average pooling renames the last norm to fc_norm."""
    moved = {"fc_norm.weight": "avg", "norm.weight": "token"}
    for key in found.differences.unexpected:
        if key in moved and moved.keys() & found.differences.missing:
            return found.architecture.with_arguments({"global_pool": moved[key]})
    return None


def _other_sizes(found: Fit, stated: Size | None) -> Iterator[tuple[Architecture, Size]]:
    """Yield input sizes, likeliest first, that could explain the shapes that differ."""
    architecture, misshapen = found.architecture, found.differences.misshapen
    if not (misshapen and architecture.is_built_for_one_size):
        return
    if re.match(r"(robust_)?swin_.*_window", architecture.name) and _SWIN_TABLE in misshapen:
        window = (math.isqrt(misshapen[_SWIN_TABLE][0][0]) + 1) // 2
        yield architecture.with_arguments({"window_size": window}), stated or window * _SWIN_STRIDE
    if any(pattern_of(key) not in found.signature.sized for key in misshapen):
        return
    base = found.size or architecture.default_size
    side = equal_side(base)
    ratios = [
        ratio
        for saved, expected in misshapen.values()
        for ours, theirs in zip(saved, expected, strict=False)
        if ours != theirs
        for ratio in _size_ratios(ours, theirs)
    ]
    estimates = [side * ratio for ratio in dict.fromkeys(ratios)]
    exact = [round(size) for size in estimates if math.isclose(size, round(size))]
    near = [step * round(size / step) for step in (32, 16, 1) for size in estimates]
    sizes = [
        size
        for size in dict.fromkeys([*exact[:2], equal_side(architecture.default_size), *near])
        if size != base
    ]
    # A size a little over a whole number of patches gives the same shapes.
    patch = next((tensor.shape[-1] for tensor in found.candidate.state.values() if _is_stem(tensor)), 1)
    sizes.sort(key=lambda size: patch in _PATCH_SIZES and size % patch != 0)
    yield from ((architecture, size) for size in sizes[:_MAX_SIZES] if 0 < size <= MAX_SIDE)


def _is_stem(weight: Tensor) -> bool:
    return weight.dim() == 4 and weight.shape[1] in (1, 3)


def _size_ratios(ours: int, theirs: int) -> list[float]:
    """Return the ratios of input sizes that could explain two lengths of one axis.

    An axis may count a grid's tokens, its rows, or the offsets within a window along one or both sides.
    """
    root, their_root = math.isqrt(ours), math.isqrt(theirs)
    if theirs % 2 and their_root**2 == theirs and root**2 == ours:
        return [(root + 1) / (their_root + 1), root / their_root]
    if theirs - their_root**2 == ours - root**2 and theirs > 32:
        return [root / their_root]
    return [ours / theirs, (ours + 1) / (theirs + 1), root / their_root]
