"""Other code's ways of saving a network that timm or torchvision has, and their conversion.

Authors' own code has other keys. Pruning, weight norm and spectral norm save the tensors that a weight is
computed from, in place of the weight itself. No value is resampled.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_Rename = tuple[str, str | Callable[[re.Match[str]], str]]
_MAE_PROBE_EPSILON = 1e-6


@dataclass(frozen=True)
class KeyLayout:
    """The rules for renaming the keys of one code base to those of timm or torchvision."""

    name: str
    marker: str
    """A pattern that matches some key in this layout, and none in the library's."""
    renames: tuple[_Rename, ...]
    reshapes: bool = False
    """Whether the library stores some tensors with more or fewer axes of length 1."""


def _counted(template: str, shift: int) -> Callable[[re.Match[str]], str]:
    return lambda match: template.format(int(match[1]) + shift)


_LAYOUTS = (
    KeyLayout(
        "official Swin",
        r"layers\.0\.downsample\.reduction\.weight",
        ((r"^layers\.(\d)\.downsample", _counted("layers.{}.downsample", 1)), (r"^head\.(?!fc)", "head.fc.")),
    ),
    KeyLayout(
        "official PVTv2",
        r"block1\.0\.mlp\.dwconv\.dwconv\.weight",
        (
            (r"^patch_embed1\.", "patch_embed."),
            (r"^patch_embed(\d)\.", _counted("stages.{}.downsample.", -1)),
            (r"^block(\d)\.", _counted("stages.{}.blocks.", -1)),
            (r"^norm(\d)\.", _counted("stages.{}.norm.", -1)),
            (r"dwconv\.dwconv", "dwconv"),
        ),
    ),
    KeyLayout(
        "official PiT",
        r"pools\.0\.conv\.weight",
        ((r"^pools\.(\d)\.", _counted("transformers.{}.pool.", 1)),),
    ),
    KeyLayout(
        "official ConvNeXt",
        r"stages\.0\.0\.pwconv1\.weight",
        (
            (r"^stages\.(\d)\.(\d+)\.", r"stages.\1.blocks.\2."),
            (r"^downsample_layers\.0\.", "stem."),
            (r"^downsample_layers\.(\d)\.", r"stages.\1.downsample."),
            (r"\.dwconv\.", ".conv_dw."),
            (r"\.pwconv(\d)\.", r".mlp.fc\1."),
            (r"\.grn\.gamma", ".mlp.grn.weight"),
            (r"\.grn\.beta", ".mlp.grn.bias"),
            (r"^head\.", "head.fc."),
            (r"^norm\.", "head.norm."),
        ),
        reshapes=True,
    ),
    KeyLayout("official DeiT III", r"blocks\.0\.gamma_1", ((r"\.gamma_([12])$", r".ls\1.gamma"),)),
    KeyLayout(
        "pytorch-cifar ResNet",
        r"layer2\.0\.shortcut\.0\.weight",
        ((r"\.shortcut\.", ".downsample."), (r"^linear\.", "fc.")),
    ),
    KeyLayout(
        "early torchvision DenseNet",
        r"features\.denseblock1\.denselayer1\.norm\.1\.weight",
        ((r"(denselayer\d+\.(norm|conv))\.([12])\.", r"\1\3."),),
    ),
    KeyLayout(
        "early torchvision ViT",
        r"encoder\.layers\.encoder_layer_0\.mlp\.linear_1\.weight",
        ((r"\.mlp\.linear_1\.", ".mlp.0."), (r"\.mlp\.linear_2\.", ".mlp.3.")),
    ),
)


def translated(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], KeyLayout] | None:
    """Return the state dict with the library's keys and its old layout, or None if that is unknown."""
    probe = {"head.0.running_var", "head.0.running_mean", "head.1.weight", "head.1.bias", "cls_token"}
    if probe <= set(state):
        return _fold_linear_probe(state)
    for layout in _LAYOUTS:
        if any(re.fullmatch(layout.marker, key) for key in state):
            keys = list(state)
            for pattern, replacement in layout.renames:
                keys = [re.sub(pattern, replacement, key) for key in keys]
            renamed = dict(zip(keys, state.values(), strict=True))
            return (renamed, layout) if len(renamed) == len(state) else None
    return None


def _fold_linear_probe(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], KeyLayout] | None:
    """Merge MAE's linear probe, a BatchNorm without affine terms and a linear layer, into one layer."""
    parts = ("0.running_mean", "0.running_var", "1.weight", "1.bias")
    mean, variance, weight, bias = (state[f"head.{part}"].double() for part in parts)
    if weight.shape != (*bias.shape, *mean.shape) or mean.shape != variance.shape or weight.dim() != 2:
        return None
    weight = weight / (variance + _MAE_PROBE_EPSILON).sqrt()
    folded = {f"head.{part}" for part in (*parts, "0.num_batches_tracked")}
    rest = {key: tensor for key, tensor in state.items() if key not in folded}
    head = {"head.weight": weight.float(), "head.bias": (bias - weight @ mean).float()}
    return rest | head, KeyLayout("MAE linear-probe", "", ())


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
_REPARAMETRISATIONS = (
    _Reparametrisation("pruning", ("{}_orig", "{}_mask"), _pruned),
    _Reparametrisation("weight_norm", ("{}_g", "{}_v"), _weight_normed),
    _Reparametrisation("weight_norm", (f"{_NEW}original0", f"{_NEW}original1"), _weight_normed),
    _Reparametrisation("spectral_norm", ("{}_orig", "{}_u", "{}_v"), _spectral_normed),
    _Reparametrisation("spectral_norm", (f"{_NEW}original", f"{_NEW}0._u", f"{_NEW}0._v"), _spectral_normed),
)


def with_plain_weights(state: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Return the state dict with each known reparametrisation applied, and the names of those it had."""
    state, names = dict(state), []
    for known in _REPARAMETRISATIONS:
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
