"""The decision whether the change between two runs is a regression."""

import math
from dataclasses import dataclass

from scipy.special import ndtri

from benchbench._check.verdict import Status
from benchbench._stats.paired import CONFIDENCE, Change

PASS_RISK = 0.0125
"""How often a loss over the tolerance is proved to be within it. The gate's looks take as much again."""

_POWER = 0.8
# Means of 0s and 1s miss a round figure in their last digits, and 0.5 is not over a tolerance of 0.5.
_ROUNDING = 1e-9


def confidence_for(rules: int) -> float:
    """Return the level at which this many intervals all hold together 95 times in 100 (Bonferroni)."""
    return 1 - (1 - CONFIDENCE) / rules


@dataclass(frozen=True)
class Regression:
    """One figure's paired change from the baseline, with the loss that is tolerated."""

    change: Change
    higher_is_better: bool
    tolerance: float
    confidence: float

    @property
    def loss(self) -> float:
        """How much worse the figure became. An improvement is negative."""
        return -self.change.value if self.higher_is_better else self.change.value

    @property
    def is_within(self) -> bool:
        """Whether the measured loss is within the tolerance."""
        return self.loss <= self.tolerance + _ROUNDING

    @property
    def largest_loss(self) -> float:
        """The largest loss that the rows do not rule out."""
        risk = min(PASS_RISK, (1 - self.confidence) / 2)
        return min(self.loss + self.change.margin(risk), self.change.span)

    @property
    def status(self) -> Status:
        """The outcome: a pass is proved, and a failure is a significant loss over the tolerance."""
        if self.largest_loss <= self.tolerance + _ROUNDING:
            return "pass"
        low, high = self.change.interval(self.confidence)
        is_significant = (high < 0) if self.higher_is_better else (low > 0)
        return "fail" if is_significant and not self.is_within else "inconclusive"

    @property
    def images_needed(self) -> int | None:
        """How many images would decide the rule four times in five, if the loss is as measured.

        The value is None if no number of images would.
        """
        margin = self.tolerance - self.loss if self.is_within else self.loss
        if margin <= _ROUNDING:
            return None
        reach = float(ndtri((1 + self.confidence) / 2) + ndtri(_POWER)) * self.change.standard_error
        # On a handful of images, the interval is wide for want of degrees of freedom as well.
        images = max(self.change.sources * (reach / margin) ** 2, 2 * self.change.sources)
        step = 10 ** max(0, int(math.log10(images)) - 1)
        return int(math.ceil(images / step) * step)
