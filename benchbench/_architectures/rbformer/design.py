"""The design of RBFormer networks: their parts, stackings and presets, and the keywords that change them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted


@dataclass(frozen=True)
class Stacking:
    """A layout of stages, with their depths, widths and heads. "Stacking" is the paper's term."""

    depths: tuple[int, ...]
    widths: tuple[int, ...]
    heads: tuple[int, ...]
    patch_sizes: dict[int, int]
    """The patch size for each image size."""
    cmlp_ratio: int = 4
    dropout: float = 0.0


STACKINGS = {
    "orivit": Stacking((12,), (512,), (16,), {32: 4, 224: 16}, cmlp_ratio=1, dropout=0.1),
    # CvT's stride of 4 would leave nine blocks with one key at 32 px, and so with nothing to attend to.
    "cnn": Stacking((1, 2, 9), (64, 192, 384), (1, 3, 6), {32: 2, 224: 4}),
    "swin": Stacking((2, 2, 6, 2), (96, 192, 384, 768), (3, 6, 12, 24), {32: 2, 224: 4}),
    "imagepy": Stacking((2, 2, 8), (96, 192, 384), (3, 6, 12), {32: 2, 224: 8}),
}
WINDOW_SIZES = {32: 4, 224: 7}


@dataclass(frozen=True)
class Parts:
    """One choice for each component that the paper varies."""

    stacking: str
    embedding: str
    mixer: str
    cmlp: str
    norm: bool = True
    skip: bool = True


PRESETS = {
    "b": Parts("orivit", "ori", "ori", "ori"),
    "h": Parts("orivit", "conv", "ori", "conv"),
    "i": Parts("cnn", "pconv", "conv", "ori"),
    "j": Parts("cnn", "pconv", "conv", "conv"),
    "k": Parts("swin", "ori", "window", "ori"),
    "l": Parts("swin", "pconv", "window", "conv"),
    "m": Parts("imagepy", "ori", "ori", "ori"),
    "n": Parts("imagepy", "pconv", "conv", "conv"),
}
"""The presets of the paper's Table A1."""

ROWS = {
    f"row{number}": Parts("orivit", embedding, "ori", cmlp, norm, skip)
    for number, (embedding, cmlp, norm, skip) in enumerate(
        product(("ori", "conv"), ("ori", "none", "conv"), (True, False), (True, False)), start=1
    )
}
"""The rows of the paper's Tables A2 and A3. Several without skips stayed at chance there."""


@dataclass(frozen=True)
class StagePlan:
    """The sizes of one stage."""

    depth: int
    width: int
    heads: int
    side: int
    """The side of the token map."""
    block_side: int
    """The side of the squares that are mixed separately. Only ImagePy's are smaller than the map."""


@dataclass(frozen=True, kw_only=True)
class RBFormerConfig(Parts):
    """A complete description of one network, with every default filled in."""

    family: str
    img_size: int
    patch_size: int
    window_size: int
    depths: tuple[int, ...]
    width: float
    dropout: float

    def scaled(self, channels: int) -> int:
        """Scale a channel count by `width`, to a multiple of four.

        A LayerNorm over only one or two channels would leave no signal.
        """
        return 4 * max(1, round(channels * self.width / 4))

    @property
    def key_stride(self) -> int:
        """The stride at which attention takes its keys and values."""
        return 2 if (self.family, self.stacking, self.mixer) == ("vit", "cnn", "conv") else 1

    @property
    def stages(self) -> list[StagePlan]:
        """The sizes of each stage."""
        stacking = STACKINGS[self.stacking]
        sides = [self.img_size // self.patch_size // 2**level for level in range(len(self.depths))]
        plans = []
        for depth, channels, heads, side in zip(
            self.depths, stacking.widths, stacking.heads, sides, strict=True
        ):
            width = self.scaled(channels)
            # Fewer heads rather than smaller ones, which would make a narrow network slow.
            most = max(1, round(heads * self.width))
            heads = max(count for count in range(1, most + 1) if width % count == 0)
            plans.append(
                StagePlan(depth, width, heads, side, sides[-1] if self.stacking == "imagepy" else side)
            )
        return plans


_CHOICES = {
    "embedding": ("ori", "conv", "pconv"),
    "mixer": ("ori", "conv", "window"),
    "cmlp": ("ori", "conv", "none"),
}
_SWITCHED_ON = {"norm": "ln", "skip": "res"}


def resolve_config(family: str, parts: Parts, size: int, keywords: Mapping[str, Any]) -> RBFormerConfig:
    """Return the config for a registered name's parts and the caller's keywords, or say what is wrong."""
    stacking = STACKINGS[parts.stacking]
    defaults = asdict(parts) | {
        "img_size": size,
        "patch_size": stacking.patch_sizes[size],
        "window_size": WINDOW_SIZES[size],
        "depths": stacking.depths,
        "width": 1.0,
        "dropout": stacking.dropout,
    }
    del defaults["stacking"]
    if unknown := sorted(keywords.keys() - defaults.keys()):
        raise BenchbenchError(
            f"RBFormer has no keyword {unknown[0]}. Its keywords are {', '.join(defaults)}."
        )
    given = defaults | dict(keywords)
    design = RBFormerConfig(
        family=family,
        stacking=parts.stacking,
        embedding=_choice("embedding", given["embedding"]),
        mixer=_choice("mixer", given["mixer"]),
        cmlp=_choice("cmlp", given["cmlp"]),
        norm=_switch("norm", given["norm"]),
        skip=_switch("skip", given["skip"]),
        img_size=_side("img_size", given["img_size"]),
        patch_size=_side("patch_size", given["patch_size"]),
        window_size=_side("window_size", given["window_size"]),
        depths=_depths(given["depths"], len(stacking.depths)),
        width=_width(given["width"]),
        dropout=rate("dropout", given["dropout"]),
    )
    _check_sizes(design)
    if design.mixer == "window":
        _check_windows(design)
    return design


def _invalid(keyword: str, value: object, wanted: str) -> BenchbenchError:
    return BenchbenchError(f"RBFormer's {keyword} must be {wanted}, not {value!r}.")


def _choice(keyword: str, value: object) -> str:
    if not isinstance(value, str) or value.lower() not in _CHOICES[keyword]:
        raise _invalid(keyword, value, f"one of {', '.join(map(repr, _CHOICES[keyword]))}")
    return value.lower()


def _switch(keyword: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    on = _SWITCHED_ON[keyword]
    if not isinstance(value, str) or value.lower() not in (on, "none"):
        raise _invalid(keyword, value, f"true or {on!r}, or false or 'none'")
    return value.lower() == on


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _side(keyword: str, value: Any) -> int:
    is_square = isinstance(value, list | tuple) and len(value) == 2 and value[0] == value[1]
    side: int = value[0] if is_square else value
    if not _is_count(side):
        raise _invalid(keyword, value, "the side of a square, as a whole number above 0")
    return side


def _depths(value: Any, stages: int) -> tuple[int, ...]:
    depths = tuple(value) if isinstance(value, list | tuple) else (value,) * stages
    if len(depths) != stages or not all(map(_is_count, depths)):
        raise _invalid(
            "depths", value, f"a whole number above 0, or a list of them for {counted(stages, 'stage')}"
        )
    return depths


def _width(value: Any) -> float:
    if type(value) not in (int, float) or not value > 0:
        raise _invalid("width", value, "a factor above 0, such as 0.25")
    # Someone who means channels would ask for terabytes.
    if value >= 8:
        raise _invalid("width", value, "a factor below 8 that scales the published widths")
    return float(value)


def rate(keyword: str, value: object) -> float:
    """Return a dropout or drop-path rate, after checking that it is at least 0 and below 1."""
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise _invalid(keyword, value, "at least 0 and below 1")
    return float(value)


def _check_sizes(design: RBFormerConfig) -> None:
    stride = design.patch_size * 2 ** (len(design.depths) - 1)
    # Attention to one key ignores its queries, and an MLP across one token mixes nothing.
    least = stride * (design.key_stride + 1)
    if design.img_size % stride or design.img_size < least:
        raise BenchbenchError(
            f"With patch_size {design.patch_size}, this RBFormer needs an img_size that is a multiple of "
            f"{stride} and at least {least}, not {design.img_size}. Change either."
        )


def _check_windows(design: RBFormerConfig) -> None:
    if design.stacking == "imagepy":
        raise BenchbenchError(
            "The ImagePy stacking cuts the map into blocks itself, so it takes no window mixer. "
            "Use mixer 'ori' or 'conv', or preset k or l."
        )
    if design.window_size == 1:
        raise _invalid("window_size", 1, "at least 2")
    for stage in design.stages:
        if stage.side % min(design.window_size, stage.side):
            raise BenchbenchError(
                f"Windows of {design.window_size} do not tile this RBFormer's map of "
                f"{stage.side} x {stage.side} tokens. Change window_size, img_size or patch_size."
            )
