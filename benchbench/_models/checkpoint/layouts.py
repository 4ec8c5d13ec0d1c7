"""Renaming the keys of authors' own code to those of timm and torchvision. No value is resampled."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from benchbench._models.checkpoint.keys import State

_Rename = tuple[str, str | Callable[[re.Match[str]], str]]
_MAE_PROBE_EPSILON = 1e-6


@dataclass(frozen=True)
class Layout:
    name: str
    marker: str
    """A pattern that some key matches in this layout, and none in the library's."""
    renames: tuple[_Rename, ...]
    reshapes: bool = False
    """Whether the library stores some of its tensors with other axes of length 1."""


def _counted(template: str, shift: int) -> Callable[[re.Match[str]], str]:
    return lambda match: template.format(int(match[1]) + shift)


_LAYOUTS = (
    Layout(
        "official Swin",
        r"layers\.0\.downsample\.reduction\.weight",
        ((r"^layers\.(\d)\.downsample", _counted("layers.{}.downsample", 1)), (r"^head\.(?!fc)", "head.fc.")),
    ),
    Layout(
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
    Layout(
        "official PiT",
        r"pools\.0\.conv\.weight",
        ((r"^pools\.(\d)\.", _counted("transformers.{}.pool.", 1)),),
    ),
    Layout(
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
    Layout("official DeiT III", r"blocks\.0\.gamma_1", ((r"\.gamma_([12])$", r".ls\1.gamma"),)),
    Layout(
        "early torchvision DenseNet",
        r"features\.denseblock1\.denselayer1\.norm\.1\.weight",
        ((r"(denselayer\d+\.(norm|conv))\.([12])\.", r"\1\3."),),
    ),
    Layout(
        "early torchvision ViT",
        r"encoder\.layers\.encoder_layer_0\.mlp\.linear_1\.weight",
        ((r"\.mlp\.linear_1\.", ".mlp.0."), (r"\.mlp\.linear_2\.", ".mlp.3.")),
    ),
)


def translated(state: State) -> tuple[State, Layout] | None:
    """None for keys in no known layout."""
    if {"head.0.running_var", "head.0.running_mean", "head.1.weight", "head.1.bias", "cls_token"} <= set(
        state
    ):
        return _fold_linear_probe(state)
    for layout in _LAYOUTS:
        if any(re.fullmatch(layout.marker, key) for key in state):
            renamed = {_rename(key, layout): tensor for key, tensor in state.items()}
            return (renamed, layout) if len(renamed) == len(state) else None
    return None


def _rename(key: str, layout: Layout) -> str:
    for pattern, replacement in layout.renames:
        key = re.sub(pattern, replacement, key)
    return key


def _fold_linear_probe(state: State) -> tuple[State, Layout] | None:
    """MAE's probe is a BatchNorm without affine terms and a linear layer, which together are linear."""
    parts = ("0.running_mean", "0.running_var", "1.weight", "1.bias")
    mean, variance, weight, bias = (state[f"head.{part}"].double() for part in parts)
    if weight.shape != (*bias.shape, *mean.shape) or mean.shape != variance.shape or weight.dim() != 2:
        return None
    weight = weight / (variance + _MAE_PROBE_EPSILON).sqrt()
    folded = {f"head.{part}" for part in (*parts, "0.num_batches_tracked")}
    rest = {key: tensor for key, tensor in state.items() if key not in folded}
    head = {"head.weight": weight.float(), "head.bias": (bias - weight @ mean).float()}
    return rest | head, Layout("MAE linear-probe", "", ())
