"""What a result says about its model."""

from typing import Literal

from benchbench._options import Interpolation
from benchbench._results.record import Record


class ModelInfo(Record):
    """The model, and the part of preprocessing that it owns."""

    arch: str
    sha256: str
    """Of the tensors' names, shapes, types and values, whatever file they came from."""
    file_sha256: str | None = None
    """Of the checkpoint file, when there is one."""
    code_sha256: str | None = None
    """Of the module tree and the user's Python file, when the architecture is not built from a timm name."""
    parameters: int
    weights: Literal["raw", "ema"] = "raw"
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: Interpolation
    input_size: int
    crop_pct: float | None = None
    """The model's own crop, which only native preprocessing uses."""
    crop_mode: str | None = None
    assumptions: list[str] = []
    """What nothing stated, and what was taken in its place."""
