"""Variants of a timm network, made by changing its patch embedding and its FFNs."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from timm.models.pvt_v2 import PyramidVisionTransformerV2
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from benchbench._architectures.cvt import Cvt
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


@dataclass(frozen=True)
class VariantOptions:
    """The ways in which a variant differs from the stock network. The defaults change nothing."""

    overlap: int = 0
    conv_ffn: bool = False
    conv_ffn_experts: int = 0
    without_overlap: bool = False
    without_conv_ffn: bool = False

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if type(value) is not option.type or value < 0:
                kind = "True or False" if option.type is bool else "a whole number, 0 or more"
                raise BenchbenchError(f"{option.name} must be {kind}, not {value!r:.40}.")

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {option: value for option, value in asdict(self).items() if value}

    @property
    def removes_layers(self) -> bool:
        """Whether the variant lacks layers that the stock weights need."""
        return self.without_overlap or self.without_conv_ffn
