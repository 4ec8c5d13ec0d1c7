"""A test of a mean by betting, which stays valid however often it is looked at.

The method is Waudby-Smith and Ramdas's (2024). It bets that each value exceeds the mean that is to be
rejected. If that mean is the true one, the wealth is unlikely ever to grow large: by Ville's inequality, it
reaches 1 / alpha with a chance of at most alpha.
"""

import math

import numpy as np

from benchbench._stats.intervals import Floats

# Staking everything would lose it all to one value at the lower bound.
_MAX_STAKE = 0.9
_BISECTIONS = 22


def log_wealth(blocks: Floats, mean: float, low: float, high: float) -> float:
    """Return the logarithm of the most wealth that bets against "the mean is at most `mean`" have reached.

    `blocks` holds independent values from `low` to `high`, with one block in each row. A bet is set from the
    earlier blocks alone and holds for a whole block. The values of a block may therefore have different
    means, as under different corruptions: only their average is tested.
    """
    if not blocks.size or mean >= high:
        return 0.0
    if mean <= low:
        return math.inf if (blocks > mean).any() else 0.0
    seen = 1 + blocks.shape[1] * np.arange(len(blocks))
    total, squares = (np.cumsum(sums) - sums for sums in (blocks.sum(1), (blocks**2).sum(1)))
    # One made-up value starts both estimates, so that the first bets are small.
    prior = min(max(0.0, low), high)
    estimate = (prior + total) / seen
    variance = (((high - low) / 4) ** 2 + prior**2 + squares) / seen - estimate**2
    edge = estimate - mean
    bets = np.clip(edge / (variance + edge**2), 0, _MAX_STAKE / (mean - low))
    return max(0.0, float(np.log1p(bets[:, None] * (blocks - mean)).sum(1).cumsum().max()))


def is_above(blocks: Floats, mean: float, low: float, high: float, alpha: float) -> bool:
    """Return whether the values show that their mean is over `mean`, with a risk of error of `alpha`."""
    return log_wealth(blocks, mean, low, high) >= -math.log(alpha)


def lower_bound(blocks: Floats, low: float, high: float, alpha: float) -> float:
    """Return a mean that the values are shown to be above, and nearly the highest such. It may be `low`."""
    rejected, open_ = low, high
    for _ in range(_BISECTIONS):
        middle = (rejected + open_) / 2
        rejected, open_ = (
            (middle, open_) if is_above(blocks, middle, low, high, alpha) else (rejected, middle)
        )
    return rejected
