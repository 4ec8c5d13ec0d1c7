"""The design of RBFormer networks: their parts, the four stackings, and the paper's presets."""

from dataclasses import dataclass
from itertools import product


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
"""The rows of the paper's Tables A2 and A3."""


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
