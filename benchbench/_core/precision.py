"""The precisions that a model can run in."""

from typing import Literal

Arithmetic = Literal["fp32", "tf32", "bf16", "fp16"]
Precision = Literal["auto", "fp16-checked", Arithmetic]


def arithmetic_of(precision: Precision) -> Arithmetic:
    """Return the precision whose predictions this one gives. Runs that agree in it stand side by side."""
    return "fp32" if precision in ("auto", "fp16-checked") else precision
