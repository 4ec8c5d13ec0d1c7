"""How alike two models' answers to the same rows are, with 95% intervals over source images."""

import numpy as np
from scipy.special import stdtrit

from benchbench._stats.intervals import (
    UPPER_QUANTILE,
    Codes,
    Estimate,
    Flags,
    Mean,
    Z,
    bounded,
    effective_count,
    wilson,
)


class AnswerCounts:
    """Each source image's rows, counted by which model is right and by whether the two answers differ.

    The arrays have an entry for each row, and every row counts equally. Copies share one number in `source`.
    """

    def __init__(self, first_right: Flags, second_right: Flags, is_changed: Flags, source: Codes) -> None:
        kind = first_right * np.uint8(4) + second_right * np.uint8(2) + is_changed
        counts = np.bincount(8 * source + kind, minlength=8 * (int(source.max()) + 1)).reshape(-1, 2, 2, 2)
        counts = counts[counts.any(axis=(1, 2, 3))]
        self._rows, self._changed = counts.sum((1, 2, 3)), counts[..., 1].sum((1, 2))
        self._both, self._broken, self._fixed = (counts[:, *at].sum(1) for at in ((1, 1), (1, 0), (0, 1)))
        self.rows, self.changed = len(source), int(self._changed.sum())
        self.broken, self.fixed = int(self._broken.sum()), int(self._fixed.sum())

    def agreement(self) -> Estimate:
        """Return the share of rows with the same answer, right or wrong."""
        return self._share(self._changed).estimate.complement()

    def negative_flips(self) -> Estimate:
        """Return the share of all rows that only the first model gets right (Yan et al. 2021)."""
        return self._share(self._broken).estimate

    def error_consistency(self) -> Estimate:
        """Return Cohen's kappa of being right (Geirhos et al. 2020).

        That is 1 less a ratio: the rows that just one model gets right, over as many as independent models
        would have. A ratio's interval holds when such rows are few, where the usual one of kappa does not.
        """
        first, second = (self._share(self._both + own) for own in (self._broken, self._fixed))
        ours, theirs = first.estimate.value, second.estimate.value
        if not (chance := ours * (1 - theirs) + theirs * (1 - ours)):
            return Estimate(1.0, -1.0, 1.0)  # Both are always right, or always wrong, which shows nothing.
        influence = (1 - 2 * theirs) * first.influence + (1 - 2 * ours) * second.influence
        # Where errors are few, chance may have left out the images on which both err. So allow for one.
        influence = np.append(influence, 2 * (ours + theirs - 1) / effective_count(self._rows))
        expected = Mean(bounded(chance, float(influence @ influence), len(self._rows)), influence)
        alone = self._share(self._broken + self._fixed)
        kappa = Mean(alone.estimate, np.append(alone.influence, 0)).over(expected).complement()
        return Estimate(kappa.value, max(kappa.low, -1.0), kappa.high)

    def _share(self, hits: Codes) -> Mean:
        """Return a share of the rows, with Wilson's interval at its effective sample size."""
        share, images = int(hits.sum()) / self.rows, len(hits)
        influence = (hits - share * self._rows) / self.rows * (images / max(images - 1, 1)) ** 0.5
        # An image's rows tell at least as much as one of them, and at most as much as independent ones.
        trials = effective_count(self._rows)
        if images > 1:
            # They also change together, so allow for one more image of which half the rows do.
            variance = float(influence @ influence) + (0.5 / trials) ** 2
            penalty = (Z / float(stdtrit(images - 1, UPPER_QUANTILE))) ** 2
            trials = min(max(trials, share * (1 - share) / variance * penalty), self.rows)
        return Mean(wilson(share, trials), influence)
