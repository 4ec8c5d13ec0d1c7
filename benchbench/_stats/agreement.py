"""A test of whether two computations of a model's outputs differ by more than rounding."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A logit this far below an image's highest has no probability left. Masks such as -1e4 are among those.
MAX_COMPETING_GAP = 50.0
# This relative error covers fp32's rounding over many layers, and the six digits that run.json keeps.
FP32_ROUNDING = 2e-5


def differing_outputs(
    ours: ArrayLike, theirs: ArrayLike, tolerance: float, rounding: float = FP32_ROUNDING
) -> NDArray[np.bool_]:
    """Return, for each image, whether its outputs differ between two images x outputs arrays.

    `tolerance` is relative to the typical gap between an image's highest output and the others. It is not
    relative to the outputs' size, because one masked logit or a common offset would then hide any change.
    """
    first, second = np.asarray(ours, dtype=np.float64), np.asarray(theirs, dtype=np.float64)
    if second.shape[1] == 1:
        # A binary model's one logit competes with zero.
        first, second = (np.pad(side, ((0, 0), (1, 0))) for side in (first, second))
    is_finite = np.isfinite(first) & np.isfinite(second)
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    first, second = np.where(is_finite, first, 0), np.where(is_finite, second, 0)
    top = second.max(1, keepdims=True, where=is_finite, initial=-np.inf)
    gaps = np.where(is_finite, top - second, 0)
    below = gaps[gaps > 0]
    competing = below[below < MAX_COMPETING_GAP]
    typical = np.median(competing) if len(competing) else below.min() if len(below) else 0
    allowed = tolerance * np.maximum(gaps, typical) + rounding * np.abs(second)
    return np.asarray(~(is_equal | (is_finite & (np.abs(first - second) <= allowed))).all(1))
