"""The precisions that a model can run in."""

from typing import Literal

Arithmetic = Literal["fp32", "tf32", "bf16", "fp16"]
Precision = Literal["auto", "fp16-checked", Arithmetic]
