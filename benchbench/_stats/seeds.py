"""The comparison of two groups of models, such as training seeds, that ran on the same images.

The difference of the groups' means varies with the seeds that were trained and with the images that were
drawn, and its interval counts both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from benchbench._stats.paired import CONFIDENCE, Change, Linearised, change


@dataclass(frozen=True)
class GroupChange(Change):
    """The difference between two groups' means. `standard_error` covers only the images."""

    shared_error: float
    """The part of `standard_error` that the spread between seeds does not already contain."""
    seed_errors: tuple[tuple[float, int], ...]
    """For each group of several models, the standard error of its mean and its size."""

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Return the confidence interval. It is never narrower than that over the images alone."""
        quantile = (1 + confidence) / 2
        images = float(stdtrit(self.sources - 1, quantile)) if self.sources > 1 else math.inf
        shared = images * self.shared_error if self.shared_error else 0.0
        reach = math.hypot(shared, self._reach_of_seeds(quantile))
        low, high = super().interval(confidence)
        return max(-self.span, min(low, self.value - reach)), min(self.span, max(high, self.value + reach))

    def in_percent(self) -> "GroupChange":
        """Return the change with its fractions converted to percent."""
        seeds = tuple((100 * error, size) for error, size in self.seed_errors)
        return GroupChange(
            **vars(super().in_percent()), shared_error=100 * self.shared_error, seed_errors=seeds
        )

    def _reach_of_seeds(self, quantile: float) -> float:
        variance = sum(error**2 for error, _ in self.seed_errors)
        if variance > 1e-24 and len({size for _, size in self.seed_errors}) == 1:
            freedom = variance**2 / sum(error**4 / (size - 1) for error, size in self.seed_errors)
            return float(stdtrit(freedom, quantile)) * math.sqrt(variance)
        # Welch's interval, above, covers as little as 89% when one group is smaller. Banerjee's always holds.
        return math.hypot(*(float(stdtrit(size - 1, quantile)) * error for error, size in self.seed_errors))


def _mean(members: Sequence[Linearised]) -> Linearised:
    return replace(
        members[0],
        value=float(np.mean([member.value for member in members])),
        influence=np.mean([member.influence for member in members], axis=0),
        step=max(member.step for member in members) / len(members),
        image_step=max(member.image_step for member in members) / len(members),
        span=max(member.span for member in members),
    )


def group_change(first: Sequence[Linearised], second: Sequence[Linearised]) -> GroupChange:
    """Return the second group's mean minus the first's. All members' terms are over the same images.

    A group of one is taken as a fixed model, with no spread between seeds.
    """
    means = _mean(first), _mean(second)
    over_images = change(*means)
    variance, seed_errors = over_images.standard_error**2, []
    for members, mean in zip((first, second), means, strict=True):
        if (size := len(members)) > 1:
            spread = float(np.std([member.value for member in members], ddof=1))
            seed_errors.append((spread / math.sqrt(size), size))
            # Seeds also disagree on single images. That is part of both variances, and must count only once.
            squares = sum(float(np.square(member.influence - mean.influence).sum()) for member in members)
            variance -= squares / (size * (size - 1))
    return GroupChange(
        **vars(over_images), shared_error=math.sqrt(max(variance, 0)), seed_errors=tuple(seed_errors)
    )
