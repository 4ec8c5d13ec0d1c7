"""The corruption metrics of Hendrycks and Dietterich, and retention.

Throughout, `chosen` marks the conditions to average, which are all severities of some corruptions.
`normaliser` gives, for each condition, the reference model's mean error on that corruption.
"""

import numpy as np

from benchbench._stats.intervals import ConditionMeans, Estimate, Flags, Floats, Mean, difference, ratio


def mean_rate(means: ConditionMeans, chosen: Flags) -> Mean:
    """Return the mean over the chosen conditions. Each counts equally, however many images it has."""
    return means.weighted_sum(chosen / chosen.sum())


def corruption_weights(chosen: Flags, normaliser: Floats) -> Floats:
    """Return the weight of each condition's error in the corruption error."""
    return np.asarray(chosen / chosen.sum() / normaliser)


def relative_weights(chosen: Flags, normaliser: Floats, normaliser_clean: float) -> Floats:
    """Return the weight of each condition's error in the relative corruption error."""
    return corruption_weights(chosen, np.where(chosen, normaliser - normaliser_clean, 1))


def corruption_error(errors: ConditionMeans, chosen: Flags, normaliser: Floats) -> Estimate:
    """Return the corruption error (CE) of one corruption, or the mean CE of several."""
    return errors.weighted_sum(corruption_weights(chosen, normaliser)).estimate


def relative_corruption_error(
    errors: ConditionMeans, chosen: Flags, normaliser: Floats, clean_error: Mean, normaliser_clean: float
) -> Estimate:
    """Return the relative CE. The clean error is subtracted from every severity, not once from their sum."""
    weights = relative_weights(chosen, normaliser, normaliser_clean)
    corrupted = errors.weighted_sum(weights)
    clean = clean_error.estimate.scaled(float(weights.sum()))
    return difference(corrupted.estimate, clean, corrupted.correlation(clean_error))


def retention(error: Mean, clean_error: Mean) -> Estimate | None:
    """Return corrupted accuracy divided by clean accuracy, or None if the clean accuracy is zero."""
    if clean_error.estimate.value == 1:
        return None
    return ratio(
        error.estimate.complement(), clean_error.estimate.complement(), error.correlation(clean_error)
    )
