"""Variants of a timm network, made by changing its patch embedding and its FFNs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from timm.layers.mlp import Mlp
from timm.layers.patch_embed import PatchEmbed
from timm.models.pvt_v2 import MlpWithDepthwiseConv, OverlapPatchEmbed, PyramidVisionTransformerV2
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from benchbench._architectures.cvt import Cvt
from benchbench._architectures.layers import ConditionalMlp, DepthwiseMlp, Grid, OverlappingConv, placed_like
from benchbench._architectures.staged import ConvEmbedding
from benchbench._core.errors import BenchbenchError

_FAMILY_NAMES: dict[type[nn.Module], str] = {
    VisionTransformer: "DeiT, ViT",
    SwinTransformer: "Swin",
    PyramidVisionTransformerV2: "PVTv2",
    Cvt: "CvT",
}
_FAMILIES: dict[str, tuple[type[nn.Module], ...]] = {
    "overlap": (VisionTransformer, SwinTransformer),
    "conv_ffn": (VisionTransformer, SwinTransformer, Cvt),
    "conv_ffn_experts": (VisionTransformer, SwinTransformer, Cvt),
    "without_overlap": (PyramidVisionTransformerV2, Cvt),
    "without_conv_ffn": (PyramidVisionTransformerV2,),
}
OPTIONS = tuple(_FAMILIES)


_Shapes = Mapping[str, tuple[int, ...]]

OVERLAP_KEY = "patch_embed.proj.overlap"
_STEM_KEY = "patch_embed.proj.weight"
_CONV_FFN_KEY = re.compile(r".*\.mlp\.(dwconv|router)\.(weight|bias)")


@dataclass(frozen=True)
class VariantOptions:
    """How a variant differs from the stock network. The defaults change nothing."""

    overlap: int = 0
    """The pixels that each patch gains on every side.

    Tian et al. give Swin's patch size as 16. It stays 4 here, and patch merging stays as it is, because that
    gives their FLOPs and parameter counts.
    """
    conv_ffn: bool = False
    conv_ffn_experts: int = 0
    without_overlap: bool = False
    """Whether every stage's embedding loses its overlap, since PVTv1 has it in none."""
    without_conv_ffn: bool = False
    """Whether the FFNs lose their convolution. No position embedding is added, so only one thing changes."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if type(value) is not option.type or value < 0:
                kind = "True or False" if option.type is bool else "a whole number, 0 or more"
                raise BenchbenchError(f"{option.name} must be {kind}, not {value!r:.40}.")

    @property
    def options(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {option: value for option, value in asdict(self).items() if value}

    @property
    def removes_layers(self) -> bool:
        """Return whether the variant lacks layers that the stock weights need."""
        return self.without_overlap or self.without_conv_ffn


def options_of(network: nn.Module) -> Mapping[str, Any]:
    """Return the options that `redesign` has applied to a network."""
    design = getattr(network, "_benchbench_design", None)
    return design.options if isinstance(design, VariantOptions) else {}


def redesign(network: nn.Module, name: str, design: VariantOptions, *, keep_function: bool = False) -> None:
    """Apply the options to `network` in place. `name` is used in errors.

    With `keep_function`, the added layers are initialised so that the logits do not change.
    """
    _refuse_unsupported(network, name, design)
    if design.overlap:
        stem = _plain_stem(network, name)
        stem.proj = OverlappingConv(stem.proj, design.overlap, keep_function=keep_function)
    if design.without_overlap:
        _remove_overlap(network)
    if design.without_conv_ffn:
        for mlp in [module for module in network.modules() if isinstance(module, MlpWithDepthwiseConv)]:
            mlp.add_module("dwconv", nn.Identity())
    # Last, since it hooks the stem that the other options replace.
    if design.conv_ffn or design.conv_ffn_experts:
        _add_conv_ffn(network, name, design.conv_ffn_experts, keep_function)
    vars(network)["_benchbench_design"] = design


def _refuse_unsupported(network: nn.Module, name: str, design: VariantOptions) -> None:
    if present := options_of(network):
        raise BenchbenchError(
            f"{name} already has {' and '.join(present)}. Give the options to the stock model's name."
        )
    for option in design.options:
        if not isinstance(network, _FAMILIES[option]):
            families = ", ".join(_FAMILY_NAMES[family] for family in _FAMILIES[option])
            own = [other for other in OPTIONS if isinstance(network, _FAMILIES[other])]
            way_out = f"It takes {', '.join(own)}." if own else "Leave it out, or choose one of those."
            raise BenchbenchError(f"{option} is for {families}, not for {name}. {way_out}")


def _plain_stem(network: Any, name: str) -> Any:
    if type(network.patch_embed) is not PatchEmbed:
        raise BenchbenchError(f"{name} has no plain patch embedding. Use a DeiT, ViT or Swin with one.")
    return network.patch_embed


def _remove_overlap(network: nn.Module) -> None:
    for embedding in list(network.modules()):
        if isinstance(embedding, OverlapPatchEmbed | ConvEmbedding):
            stock, side = embedding.proj, embedding.proj.stride[0]
            embedding.proj = nn.Conv2d(
                stock.in_channels, stock.out_channels, side, side, **placed_like(stock.weight)
            )
            if isinstance(network, PyramidVisionTransformerV2):
                nn.init.kaiming_normal_(embedding.proj.weight, mode="fan_out")
                nn.init.zeros_(embedding.proj.get_parameter("bias"))


def _add_conv_ffn(network: nn.Module, name: str, experts: int, keep_function: bool) -> None:
    for block, grid, prefix_tokens in _blocks(network, name):
        if type(getattr(block, "mlp", None)) is not Mlp:
            raise BenchbenchError(
                f"The blocks of {name} have no plain MLP. Choose a model with plain MLP blocks."
            )
        if experts:
            block.mlp = ConditionalMlp(block.mlp, grid, prefix_tokens, experts, keep_function=keep_function)
        else:
            block.mlp = DepthwiseMlp(block.mlp, grid, prefix_tokens, keep_function=keep_function)


def _blocks(network: Any, name: str) -> Iterator[tuple[Any, Grid, int]]:
    """Yield each block, a grid that tracks its input's size, and its number of prefix tokens."""
    if isinstance(network, SwinTransformer):
        stages: Any = network.layers
        for block in (block for stage in stages for block in stage.blocks):
            grid = Grid(tuple(block.input_resolution))
            block.register_forward_pre_hook(grid.from_swin_block)
            yield block, grid, 0
    elif isinstance(network, Cvt):
        for stage in network.stages:
            grid = Grid()
            stage.patch_embed.proj.register_forward_hook(grid.from_stem)
            yield from ((block, grid, stage.prefix_tokens) for block in stage.blocks)
    else:
        if not isinstance(network.patch_drop, nn.Identity):
            raise BenchbenchError("conv_ffn needs every patch. Leave patch_drop_rate out.")
        stem = _plain_stem(network, name)
        grid = Grid(stem.grid_size)
        stem.proj.register_forward_hook(grid.from_stem)
        yield from ((block, grid, network.num_prefix_tokens) for block in network.blocks)


def without_additions(shapes: _Shapes) -> tuple[_Shapes, dict[str, Any]]:
    """Return the stock network's shapes, and the options that would turn it into this variant.

    Neither is checked against a real architecture.
    """
    stock = {key: shape for key, shape in shapes.items() if not _CONV_FFN_KEY.fullmatch(key)}
    options: dict[str, Any] = {"conv_ffn": True} if len(stock) < len(shapes) else {}
    if router := next((shape for key, shape in shapes.items() if key.endswith(".mlp.router.bias")), None):
        options["conv_ffn_experts"] = router[0]
    if (marker := stock.pop(OVERLAP_KEY, None)) and (stem := stock.get(_STEM_KEY)):
        options["overlap"] = marker[0]
        stock[_STEM_KEY] = (*stem[:2], *(side - 2 * marker[0] for side in stem[2:]))
    return stock, options
