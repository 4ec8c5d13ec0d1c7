"""Measures of how well a score tells positives, which should score high, from negatives."""

import math

import numpy as np
from scipy.special import bdtr

from benchbench._stats.intervals import UPPER_QUANTILE, Estimate, Floats, Linearised, wilson


def _at_least(scores: Floats, thresholds: Floats) -> Floats:
    """Return how many of the scores reach each threshold."""
    return np.asarray(len(scores) - np.sort(scores).searchsorted(thresholds), dtype=np.float64)


def _linearised(value: float, of_positives: Floats, of_negatives: Floats) -> Linearised:
    """Return a metric given its derivative by each image's weight. The two groups' sizes are fixed."""
    groups = of_positives, of_negatives
    influence = [(terms - terms.mean()) * math.sqrt(len(terms) / max(len(terms) - 1, 1)) for terms in groups]
    fewest = min(map(len, groups))
    # One changed score moves an area by about half of its image's share.
    return Linearised(value, np.concatenate(influence), fewest, 0.5 / fewest, 1.0)


def auroc(positives: Floats, negatives: Floats) -> Linearised:
    """Return the chance that a positive outscores a negative, with DeLong's variance. Ties count half."""

    def share_below(scores: Floats, others: Floats) -> Floats:
        return (_at_least(-others, -scores) + len(others) - _at_least(others, scores)) / (2 * len(others))

    wins, losses = share_below(positives, negatives), 1 - share_below(negatives, positives)
    return _linearised(float(wins.mean()), wins / len(positives), losses / len(negatives))


def average_precision(positives: Floats, negatives: Floats, negative_weight: float = 1) -> Linearised:
    """Return the area under the curve of precision against recall, as a sum of steps.

    Each negative counts `negative_weight` times, which restores the proportions of a sampled set.
    """
    ordered = np.sort(positives)
    hits, false_alarms = _at_least(positives, ordered), negative_weight * _at_least(negatives, ordered)
    flagged = hits + false_alarms

    def up_to(terms: Floats, scores: Floats) -> Floats:
        # An image enters the precision of each positive that does not outscore it.
        return np.asarray(np.cumsum([0, *terms])[ordered.searchsorted(scores, side="right")])

    precision = (hits / flagged)[ordered.searchsorted(positives)]
    return _linearised(
        float(precision.mean()),
        (precision + up_to(false_alarms / flagged**2, positives)) / len(positives),
        -negative_weight * up_to(hits / flagged**2, negatives) / len(positives),
    )


def false_positive_rate(positives: Floats, negatives: Floats, recall: float) -> Estimate:
    """Return the share of negatives that reach the highest threshold with at least this recall.

    The interval joins the uncertainty of that share with that of the threshold.
    """
    descending, count = np.sort(positives)[::-1], len(positives)
    fewest, most = bdtr(np.arange(count + 1), count, recall).searchsorted(
        [1 - UPPER_QUANTILE, UPPER_QUANTILE]
    )
    ranks = np.array([math.ceil(recall * count - 1e-9), fewest, most + 1])
    thresholds = np.concatenate([[np.inf], descending, [-np.inf]])[ranks]
    value, lowest, highest = (_at_least(negatives, thresholds) / len(negatives)).tolist()
    own = wilson(value, len(negatives))
    low, high = value - math.hypot(own.below, value - lowest), value + math.hypot(own.above, highest - value)
    return Estimate(value, max(low, 0.0), min(high, 1.0))
