"""Measures of how well confidence tracks accuracy: ECE, RMS calibration error and AURRA."""

from collections.abc import Callable

import numpy as np

from benchbench._stats.intervals import UPPER_QUANTILE, Codes, Estimate, Flags, Floats, bounded, wilson

ECE_BINS = 15
RMS_BIN_SIZE = 100
# In 95% of samples, noise alone puts no bin's gap beyond this many standard errors.
_CLEAR_GAP = 3.0
_ECE_DRAWS = 4000
_BOOTSTRAP_DRAWS = 400
_SEED = 0


def expected_calibration_error(confidence: Floats, correct: Flags, source: Codes) -> Estimate:
    """Return the ECE over equal-width bins, with an interval for the true ECE.

    `source` numbers the photograph behind each row. Noise in a bin's gap can only add to a sum of absolute
    gaps, so the estimate is biased upwards and a plain bootstrap interval would miss small true values. This
    interval therefore reaches further down than up.
    """
    rows = len(confidence)
    bins = np.clip(np.ceil(confidence * ECE_BINS).astype(np.int64) - 1, 0, ECE_BINS - 1)
    rows_per_source = np.bincount(source)
    gaps_per_source = np.bincount(
        source.astype(np.int64) * ECE_BINS + bins, correct - confidence, len(rows_per_source) * ECE_BINS
    ).reshape(-1, ECE_BINS)
    gaps = gaps_per_source.sum(axis=0) / rows
    value = float(np.abs(gaps).sum())
    sources = int(np.count_nonzero(rows_per_source))
    if sources < 2:
        return Estimate(value, 0.0, 1.0)

    influence = (gaps_per_source - np.outer(rows_per_source, gaps)) / rows
    covariance = influence.T @ influence * sources / (sources - 1)
    # The symmetric root is unique, so the same rows give the same interval on any machine.
    variances, axes = np.linalg.eigh(covariance)
    root = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T
    noise = np.random.default_rng(_SEED).standard_normal((_ECE_DRAWS, ECE_BINS)) @ root
    clear_gaps = np.where(np.abs(gaps) > _CLEAR_GAP * np.sqrt(np.diag(covariance)), gaps, 0.0)
    overshoot = np.abs(clear_gaps + noise).sum(axis=1) - np.abs(clear_gaps).sum()
    undershoot = noise @ np.sign(gaps)
    # Confident mistakes too rare to show up in this many images would still add this much.
    unseen = wilson(0.0, sources).high
    low = value - max(float(np.quantile(overshoot, UPPER_QUANTILE)), unseen)
    high = value + max(float(np.quantile(undershoot, UPPER_QUANTILE)), unseen)
    return Estimate(value, max(0.0, low), min(1.0, high))


def rms_calibration_error(confidence: Floats, correct: Flags, *, skip_last_bin: bool) -> Estimate | None:
    """Return the RMS gap between confidence and accuracy over bins of 100 images, or None with too few.

    The official code skips the last bin, so `skip_last_bin` is needed to match published figures.
    """
    rows = len(confidence)
    bins = rows // RMS_BIN_SIZE
    summed = bins - skip_last_bin
    if summed < 1:
        return None
    starts = np.arange(bins) * RMS_BIN_SIZE
    sizes = np.diff(starts, append=rows)

    def statistic(ascending: Floats, accuracy: Floats) -> float:
        gaps = np.add.reduceat(ascending - accuracy, starts) / sizes
        return float(np.sqrt((sizes / rows * gaps**2)[:summed].sum()))

    return _bootstrap(statistic, confidence, correct)


def aurra(confidence: Floats, correct: Flags) -> Estimate:
    """Return the area under the curve of accuracy against response rate, most confident images first."""

    def statistic(_: Floats, accuracy: Floats) -> float:
        return float(np.mean(np.cumsum(accuracy[::-1]) / np.arange(1, len(accuracy) + 1)))

    return _bootstrap(statistic, confidence, correct)


def _bootstrap(statistic: Callable[[Floats, Floats], float], confidence: Floats, correct: Flags) -> Estimate:
    """Bootstrap a statistic that takes confidences in ascending order and the accuracy at each."""
    order = np.lexsort((correct, confidence))
    confidence, correct = confidence[order], correct[order]
    tie = np.unique(confidence, return_inverse=True)[1]

    def of(rows: Codes) -> float:
        # Equally confident images share their accuracy, so that file order cannot move the figure.
        ties = tie[rows]
        accuracy = np.bincount(ties, correct[rows])[ties] / np.bincount(ties)[ties]
        return statistic(confidence[rows], accuracy)

    count = len(confidence)
    generator = np.random.default_rng(_SEED)
    draws = [of(np.sort(generator.integers(count, size=count))) for _ in range(_BOOTSTRAP_DRAWS)]
    return bounded(of(np.arange(count)), float(np.var(draws, ddof=1)), count)
