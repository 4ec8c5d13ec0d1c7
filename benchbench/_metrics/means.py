"""Means over conditions that show the same photographs. The source image is the unit of sampling."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchbench._metrics.intervals import Estimate, bounded, wilson

Floats = NDArray[np.float64]
Codes = NDArray[np.integer]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Mean:
    estimate: Estimate
    influence: Floats
    """Each source image's pull on the value. Their squares sum to its variance."""

    def correlation(self, other: "Mean") -> float:
        norms = float(np.linalg.norm(self.influence) * np.linalg.norm(other.influence))
        return float(self.influence @ other.influence) / norms if norms > 1e-18 else 0.0


class ConditionMeans:
    """The rate of a yes-or-no outcome under each condition, ready to be averaged in any way.

    `condition` and `source` number each row from 0, and no pair of them repeats.
    """

    def __init__(self, outcome: Flags, condition: Codes, source: Codes, shape: tuple[int, int]) -> None:
        from scipy.sparse import csr_array

        self.images: Codes = np.bincount(condition, minlength=shape[0])
        self.hits: Codes = np.bincount(condition[outcome], minlength=shape[0])
        self._rates = self.hits / np.maximum(self.images, 1)
        # One image shows no spread about its own condition's rate, so it is held against all rows.
        centres = np.where(self.images == 1, self.hits.sum() / max(len(outcome), 1), self._rates)
        pull: Floats = outcome - centres[condition]
        pull /= np.sqrt(np.maximum(self.images * (self.images - 1), 1))[condition]
        # Sparse, because a sample shows each image under few of the conditions.
        self._influence = csr_array((pull, (condition, source)), shape=shape)

    def sources(self, used: Flags) -> int:
        """How many source images these conditions show."""
        is_shown = np.zeros(self._influence.shape[1], dtype=bool)
        is_shown[self._influence.indices[np.repeat(used, self.images)]] = True
        return int(is_shown.sum())

    def weighted_sum(self, weights: Floats) -> Mean:
        used = weights > 0
        if not self.images[used].all():
            raise ValueError("a condition without images cannot be averaged")
        total = float(weights.sum())
        share = float(weights @ self._rates) / total
        influence = weights @ self._influence
        rows = int(self.images[used].sum())
        if used.sum() == 1:
            estimate = wilson(share, rows)
        else:
            variance = float(influence @ influence) / total**2
            # Fixing each condition's share of the rows beats as many free trials, but hardly by half.
            estimate = bounded(share, variance, self.sources(used), most_trials=2 * rows)
        return Mean(estimate.scaled(total), influence)
