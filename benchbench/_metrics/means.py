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
        self._seen = np.zeros(shape, dtype=bool)
        self._seen[condition, source] = True
        self._influence = np.zeros(shape)
        self._influence[condition, source] = outcome
        self.images: Codes = self._seen.sum(axis=1)
        self.hits: Codes = self._influence.sum(axis=1).astype(np.int64)
        self._rates = self.hits / np.maximum(self.images, 1)
        self._influence -= self._rates[:, None]
        self._influence *= self._seen
        self._influence /= np.sqrt(np.maximum(self.images * (self.images - 1), 1))[:, None]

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
            sources = int(self._seen[used].any(axis=0).sum())
            estimate = bounded(share, float(influence @ influence) / total**2, sources, most_trials=rows)
        return Mean(estimate.scaled(total), influence)
