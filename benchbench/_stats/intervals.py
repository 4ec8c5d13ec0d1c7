"""Means with 95% intervals that stay valid on few images and near 0 or 1.

Conditions show the same photographs, so their rows are not independent. The unit of sampling is therefore the
source image: the photograph that a row was made from. Byte-identical files are one photograph.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

UPPER_QUANTILE = 0.975
Z = float(ndtri(UPPER_QUANTILE))


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def below(self) -> float:
        """How far the interval reaches below the value."""
        return self.value - self.low

    @property
    def above(self) -> float:
        """How far the interval reaches above the value."""
        return self.high - self.value

    def scaled(self, factor: float) -> "Estimate":
        """Return the estimate multiplied by a positive factor."""
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def complement(self) -> "Estimate":
        """Return one minus the estimate, which turns an error into an accuracy."""
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low)


def wilson(share: float, trials: float) -> Estimate:
    """Return a proportion with Wilson's score interval."""
    pull = Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half_width = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # The bounds hold in exact arithmetic; rounding can break them at 0 and 1.
    return Estimate(
        share, min(share, max(0.0, centre - half_width)), max(share, min(1.0, centre + half_width))
    )


def bounded(share: float, variance: float, sources: int, most_trials: float = math.inf) -> Estimate:
    """Return a proportion of known variance, with Wilson's interval at its effective sample size.

    The method is Korn and Graubard's. `sources` counts the source images, and `most_trials` caps the
    effective sample size.
    """
    share = min(1.0, max(0.0, share))
    spread = share * (1 - share)
    if sources < 2 or variance < 1e-18 or spread == 0:
        # No variation was seen, which does not show that there is none.
        return wilson(share, sources)
    few_sources_penalty = (Z / float(stdtrit(sources - 1, UPPER_QUANTILE))) ** 2
    return wilson(share, min(most_trials, spread / variance * few_sources_penalty))


def difference(first: Estimate, second: Estimate, correlation: float = 0.0) -> Estimate:
    """Return first - second by Newcombe's method, which recovers the variances from the two intervals."""

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one**2 + other**2 - 2 * correlation * one * other))

    value = first.value - second.value
    return Estimate(value, value - reach(first.below, second.above), value + reach(first.above, second.below))


def ratio(top: Estimate, bottom: Estimate, correlation: float = 0.0) -> Estimate:
    """Return top / bottom, which needs bottom.low > 0.

    The interval holds every r for which the interval of top - r * bottom contains zero.
    """

    def limit(top_reach: float, bottom_reach: float, side: int) -> float:
        square = bottom.value**2 - bottom_reach**2
        cross = top.value * bottom.value - correlation * top_reach * bottom_reach
        constant = top.value**2 - top_reach**2
        root = math.sqrt(max(0.0, cross**2 - square * constant))
        if side > 0:
            return (cross + root) / square
        # This is the other root, in a form that stays finite when `square` is zero or negative.
        return constant / (cross + root) if constant > 0 else 0.0

    value = top.value / bottom.value
    low, high = limit(top.below, bottom.above, -1), limit(top.above, bottom.below, 1)
    return Estimate(value, min(low, value), max(high, value))


Floats = NDArray[np.float64]
Codes = NDArray[np.integer]
Flags = NDArray[np.bool_]


def effective_count(copies: Codes) -> float:
    """Return how many independent images are worth as much as images with these numbers of files (Kish)."""
    return float(copies.sum()) ** 2 / float(np.square(copies, dtype=np.float64).sum())


def by_original(original: Codes, terms: Floats) -> Floats:
    """Return each source image's term, with those of its copies moved to the first of them."""
    return np.bincount(original, terms, len(original)).astype(np.float64)


@dataclass(frozen=True)
class Mean:
    """An estimate that keeps each source image's contribution, so that means can be combined."""

    estimate: Estimate
    influence: Floats
    """Each source image's contribution to the value. The squares sum to its variance."""

    def correlation(self, other: "Mean") -> float:
        """Return the correlation of two means over the same source images."""
        norms = float(np.linalg.norm(self.influence) * np.linalg.norm(other.influence))
        return float(self.influence @ other.influence) / norms if norms > 1e-18 else 0.0


class ConditionMeans:
    """The rate of a yes-or-no outcome under each condition, ready to be averaged.

    `condition` and `source` give each row's condition and source image as numbers from 0, and no pair
    repeats. `shape` is (conditions, source images). `original` maps each source image to the first of its
    byte-identical copies.
    """

    def __init__(
        self,
        outcome: Flags,
        condition: Codes,
        source: Codes,
        shape: tuple[int, int],
        original: Codes | None = None,
    ) -> None:
        from scipy.sparse import csr_array

        self._original = np.arange(shape[1]) if original is None else original
        self.images: Codes = np.bincount(condition, minlength=shape[0])
        self.hits: Codes = np.bincount(condition[outcome], minlength=shape[0])
        self._rates = self.hits / np.maximum(self.images, 1)
        # A lone image has no spread about its condition's rate, so the overall rate is used for it.
        centres = np.where(self.images == 1, self.hits.sum() / max(len(outcome), 1), self._rates)
        pull: Floats = outcome - centres[condition]
        pull /= np.sqrt(np.maximum(self.images * (self.images - 1), 1))[condition]
        # The matrix is sparse because a sampled run shows each image under few of the conditions.
        self._influence = csr_array((pull, (condition, source)), shape=shape)

    def sources(self, used: Flags) -> int:
        """Return how many source images appear under the `used` conditions, counting every copy."""
        return int(self.copies(used).sum())

    def copies(self, used: Flags) -> Codes:
        """Return the number of copies of each distinct image that appears under the `used` conditions."""
        is_shown = np.zeros(self._influence.shape[1], dtype=bool)
        is_shown[self._influence.indices[np.repeat(used, self.images)]] = True
        copies = np.bincount(self._original[is_shown])
        return copies[copies > 0]

    def weighted_sum(self, weights: Floats) -> Mean:
        """Return the sum of the conditions' rates, each multiplied by its weight."""
        used = weights > 0
        if not self.images[used].all():
            raise ValueError("a condition without images cannot be averaged")
        total = float(weights.sum())
        share = float(weights @ self._rates) / total
        influence = by_original(self._original, weights @ self._influence)
        rows, copies = int(self.images[used].sum()), self.copies(used)
        if used.sum() == 1:
            estimate = wilson(share, effective_count(copies))
        else:
            variance = float(influence @ influence) / total**2
            # Stratifying by condition beats as many independent trials, but not by more than a factor of two.
            estimate = bounded(share, variance, len(copies), most_trials=2 * rows)
        return Mean(estimate.scaled(total), influence)
