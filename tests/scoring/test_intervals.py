import numpy as np
import pytest
from scipy import stats

from benchbench._stats.intervals import ConditionMeans, Estimate, difference, ratio, wilson


def means_of(matrix):
    condition, source = np.indices(matrix.shape).reshape(2, -1)
    return ConditionMeans(matrix.ravel(), condition, source, matrix.shape)


@pytest.mark.parametrize(("right", "images"), [(81, 100), (0, 12), (12, 12), (1, 1), (38_065, 50_000)])
def test_accuracy_has_scipys_wilson_interval(right, images):
    estimate = means_of(np.arange(images)[None] < right).mean(np.array([True])).estimate
    expected = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=1e-12)


def test_difference_matches_newcombes_worked_example():
    # Newcombe 1998, Statistics in Medicine 17: 56/70 - 48/80 by method 10.
    estimate = difference(wilson(56 / 70, 70), wilson(48 / 80, 80))
    assert (estimate.low, estimate.high) == pytest.approx((0.0524, 0.3339), abs=5e-5)


@pytest.mark.parametrize("correlation", [0, 0.7, -0.3])
def test_a_ratios_limits_are_where_the_difference_stops_holding_zero(correlation):
    top, bottom = Estimate(0.4, 0.3, 0.55), Estimate(0.7, 0.5, 0.8)
    estimate = ratio(top, bottom, correlation)
    assert difference(top, bottom.scaled(estimate.low), correlation).low == pytest.approx(0, abs=1e-12)
    assert difference(top, bottom.scaled(estimate.high), correlation).high == pytest.approx(0, abs=1e-12)


def test_showing_the_same_photographs_again_adds_no_certainty():
    once = np.arange(1000) < 400
    repeated = means_of(np.tile(once, (75, 1))).mean(np.ones(75, bool)).estimate
    expected = stats.binomtest(400, 1000).proportion_ci(method="wilson")
    assert (repeated.low, repeated.high) == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("images", [30, 500])
def test_intervals_cover_the_truth_about_95_times_in_100(images):
    """Each image has its own difficulty, which ties its outcomes together as on real data."""
    generator = np.random.default_rng(0)
    thresholds = np.r_[-0.7, np.linspace(-0.5, 0.9, 20)]
    clean_error, *errors = stats.norm.cdf(thresholds)
    chosen, normaliser = np.ones(20, bool), np.linspace(0.6, 0.9, 20)
    relative = 1 / 20 / (normaliser - 0.43)
    truth = [
        np.mean(errors / normaliser),
        np.mean((errors - clean_error) / (normaliser - 0.43)),
        (1 - np.mean(errors)) / (1 - clean_error),
    ]
    covered = []
    for _ in range(1500):
        wrong = (
            0.8 * generator.normal(size=images) + 0.6 * generator.normal(size=(21, images))
            < thresholds[:, None]
        )
        clean, corrupted = means_of(wrong[:1]).mean(np.array([True])), means_of(wrong[1:])
        estimates = [
            corrupted.weighted_sum(1 / 20 / normaliser).estimate,
            corrupted.weighted_sum(relative).less(clean, relative.sum()),
            corrupted.mean(chosen).complement().over(clean.complement()),
        ]
        covered.append(
            [found.low <= true <= found.high for found, true in zip(estimates, truth, strict=True)]
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.02)
