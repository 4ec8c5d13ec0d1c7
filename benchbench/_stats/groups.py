"""The lowest of several groups' accuracies, and a group's error as a multiple of the whole's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import betaincinv

from benchbench._stats.intervals import UPPER_QUANTILE, ClassAccuracies, Estimate, Linearised, Z, ratio


def lowest(estimates: Sequence[Estimate]) -> Estimate:
    """Return the lowest of several proportions, with an interval for the lowest true one.

    The lower end fails only if the truly lowest group's does, so it needs no allowance. The upper end fails
    if any group is unlucky, so the groups share its risk (Bonferroni).
    """
    risk = (1 - UPPER_QUANTILE) / len(estimates)
    return Estimate(
        min(item.value for item in estimates),
        min(item.low for item in estimates),
        min(_upper_limit(item, risk) for item in estimates),
    )


def _upper_limit(share: Estimate, risk: float) -> float:
    """Return Clopper and Pearson's limit, since Wilson's is too low this far out when errors are rare."""
    if share.high >= 1:
        return 1.0
    # This is the number of independent trials that gives the estimate's own interval.
    trials = Z**2 * share.high * (1 - share.high) / share.above**2
    return float(betaincinv(trials * share.value + 1, trials * (1 - share.value), 1 - risk))


def linearised_lowest(groups: ClassAccuracies) -> Linearised:
    """Return the lowest accuracy in the form that a paired difference takes."""
    places = np.arange(len(groups.rates))
    worst = groups.linearised_mean((places == groups.rates.argmin()).astype(np.float64))
    return replace(worst, lowest_of=tuple(map(groups.linearised_class, places.tolist())))


def error_ratios(groups: ClassAccuracies, whole: ClassAccuracies) -> list[Estimate | None]:
    """Return each group's error divided by that of all groups together, which `whole` holds as one class."""
    if (overall := whole.estimates[0].complement()).value == 0:
        return [None] * len(groups.rates)
    spread = float(np.linalg.norm(whole.linearised_class(0).influence))

    def correlation(place: int) -> float:
        # The whole contains the group, in proportion to its size.
        own = (
            np.linalg.norm(groups.linearised_class(place).influence) * groups.images[place] / whole.images[0]
        )
        return min(1.0, float(own) / spread) if spread else 0.0

    return [
        ratio(item.complement(), overall, correlation(place)) for place, item in enumerate(groups.estimates)
    ]
