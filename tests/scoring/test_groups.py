"""Figures by group: the published arithmetic, and the coverage of the worst group's intervals."""

import numpy as np
import pytest
from scipy.stats import binomtest

from benchbench._stats.groups import error_ratios, linearised_lowest, lowest
from benchbench._stats.intervals import ClassAccuracies, wilson
from benchbench._stats.paired import change, group_change

WATERBIRDS = [2255, 2255, 642, 642]


def accuracies(correct, group):
    return ClassAccuracies(correct, group, np.arange(len(group)), len(group))


def test_waterbirds_average_weights_the_groups_by_their_training_counts():
    group = np.repeat(range(4), 100)
    found = accuracies(np.tile(range(100), 4) < np.repeat([99, 80, 60, 95], 100), group)
    assert 100 * found.weighted(np.array([3498.0, 184, 56, 1057])).value == pytest.approx(96.93, abs=0.005)
    assert 100 * found.weighted(np.array(WATERBIRDS, float)).value == pytest.approx(86.84, abs=0.005)
    assert lowest(found.estimates).value == 0.6


def test_the_upper_end_is_the_exact_limit_at_a_share_of_the_risk():
    found = lowest([wilson(0.9, 200), wilson(0.6, 50), wilson(1, 5), wilson(0.8, 100)])
    assert found.high == pytest.approx(binomtest(30, 50).proportion_ci(1 - 0.05 / 4).high)
    assert found.low == pytest.approx(binomtest(30, 50).proportion_ci(method="wilson").low)


@pytest.mark.parametrize(
    ("rates", "sizes", "most"),
    [
        ([0.8] * 4, WATERBIRDS, 1),
        ([0.8] * 20, [50] * 20, 1),
        ([0.99] * 8, [40] * 8, 1),
        ([0.99, 0.8, 0.6, 0.95], WATERBIRDS, 0.985),
        ([0.95, 0.95, 0.5, 0.95], [30] * 4, 0.99),
    ],
)
def test_the_worst_groups_interval_covers(rates, sizes, most):
    draws = np.random.default_rng(0).binomial(sizes, rates, (1500, len(rates))) / sizes
    found = [lowest(list(map(wilson, shares, sizes))) for shares in draws]
    assert 0.95 <= np.mean([item.low <= min(rates) <= item.high for item in found]) <= most
    assert np.mean([item.high < min(rates) for item in found]) <= 0.03


def paired_draws(before, after, size, draws):
    """Two models that find the same images hard, apart from a fifth of them."""
    generator, group = np.random.default_rng(0), np.repeat(range(len(before)), size)
    for _ in range(draws):
        hardness, other, is_other = generator.random((3, len(group)))
        sides = (
            hardness < np.take(before, group),
            np.where(is_other < 0.2, other, hardness) < np.take(after, group),
        )
        yield [linearised_lowest(accuracies(side, group)) for side in sides]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([0.8] * 6, [0.8] * 6),
        ([0.8] * 6, [0.95] * 5 + [0.75]),  # The baseline's lowest is too low by chance, which hides the loss.
        ([0.95] * 5 + [0.8], [0.8] * 6),
        ([0.95, 0.6, 0.9], [0.95, 0.55, 0.9]),
        ([0.9, 0.7], [0.65, 0.9]),
    ],
)
def test_the_paired_interval_covers_and_proves_no_false_pass(before, after):
    truth = 100 * (min(after) - min(before))
    draws = list(paired_draws(before, after, 100, 400))
    found = [change(*sides).in_percent() for sides in draws]
    of_seeds = [group_change([one] * 2, [other] * 2).in_percent().interval() for one, other in draws]
    assert np.mean([low <= truth <= high for low, high in of_seeds]) >= 0.95
    assert np.mean([low <= truth <= high for low, high in (item.interval() for item in found)]) >= 0.95
    assert np.mean([item.value - item.margin(0.0125) > truth for item in found]) <= 0.0125


def test_the_paired_interval_finds_a_loss_that_separate_intervals_miss():
    group, place = np.repeat(range(4), 600), np.tile(range(600), 4)
    sides = [accuracies(place < np.repeat([590, 560, right, 570], 600), group) for right in (360, 340)]
    assert lowest(sides[1].estimates).high > lowest(sides[0].estimates).value
    before, after = map(linearised_lowest, sides)
    assert change(before, after).interval()[1] < 0
    assert change(before, before, is_exact=True).interval() == (0, 0)
    assert group_change([before, before], [after, after]).value == pytest.approx(-20 / 600)


def test_an_error_ratios_interval_covers():
    generator, rates, sizes = np.random.default_rng(0), np.array([0.15, 0.3, 0.5]), [600, 300, 40]
    group, truth = np.repeat(range(3), sizes), rates / np.average(rates, weights=sizes)
    covered = []
    for correct in generator.random((1000, len(group))) > rates[group]:
        found = error_ratios(accuracies(correct, group), accuracies(correct, 0 * group))
        covered.append([item.low <= ratio <= item.high for item, ratio in zip(found, truth, strict=True)])
    assert np.mean(covered, 0) == pytest.approx([0.95] * 3, abs=0.02)
