import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

from benchbench._stats.agreement import AnswerCounts
from benchbench._stats.intervals import wilson


def table(both, first_only, second_only, neither):
    sizes = [both, first_only, second_only, neither]
    return np.repeat([True, True, False, False], sizes), np.repeat([True, False, True, False], sizes)


def counts_of(first, second, source=None):
    source = np.arange(first.size) if source is None else source
    return AnswerCounts(first.ravel(), second.ravel(), (first != second).ravel(), source.ravel())


@pytest.mark.parametrize(
    ("cells", "kappa", "flips"),
    [((74, 6, 4, 16), 0.6988, 0.06), ((34_737, 3_328, 3_640, 8_295), 0.6131, 0.06656)],
)
def test_the_worked_examples_of_kappa(cells, kappa, flips):
    counts = counts_of(*table(*cells))
    assert counts.error_consistency().value == pytest.approx(kappa, abs=5e-5)
    assert counts.error_consistency().value == pytest.approx(cohen_kappa_score(*table(*cells)))
    assert counts.negative_flips().value == pytest.approx(flips)


@pytest.mark.parametrize("cells", [(9, 0, 0, 0), (0, 0, 0, 9), (1, 0, 0, 0), (5, 0, 0, 4)])
def test_kappa_is_1_whenever_both_err_alike_but_few_images_do_not_prove_it(cells):
    kappa = counts_of(*table(*cells)).error_consistency()
    assert (kappa.value, kappa.high) == (1, 1)
    assert -1 <= kappa.low < 0.6


@pytest.mark.parametrize("cells", [(0, 1, 0, 0), (0, 9, 0, 0), (0, 4, 4, 0), (8, 1, 0, 0), (0, 0, 1, 1)])
def test_kappa_of_lopsided_tables(cells):
    kappa = counts_of(*table(*cells)).error_consistency()
    assert kappa.value == pytest.approx(cohen_kappa_score(*table(*cells)))
    assert -1 <= kappa.low <= kappa.value <= kappa.high <= 1


def test_one_row_an_image_gets_wilsons_interval_and_repeating_the_rows_does_not_narrow_it():
    first, second = table(320, 6, 6, 68)
    repeated = counts_of(np.tile(first, 5), np.tile(second, 5), np.tile(np.arange(400), 5))
    for counts in (counts_of(first, second), repeated):
        assert vars(counts.agreement()) == pytest.approx(vars(wilson(0.97, 400)))


def drawn(rng, images, conditions, accuracy, noise, breaks):
    """Images differ in hardness and in how much the copy moves them, and a share `breaks` fails wholly."""
    margin = accuracy + rng.normal(size=images) + 0.6 * rng.normal(size=(conditions, images))
    moved = margin + noise * (rng.normal(size=images) + rng.normal(size=margin.shape))
    source = np.broadcast_to(np.arange(images), margin.shape)
    return margin > 0, (moved > 0) & (rng.random(images) >= breaks), source


@pytest.mark.parametrize(
    ("images", "conditions", "accuracy", "noise", "breaks"),
    [
        (400, 1, 1, 0.08, 0),  # A quantised copy.
        (100, 1, 1, 0.03, 0),  # One that often changes no answer.
        (50, 1, 2, 0.5, 0),  # Few errors.
        (400, 1, 3, 0.5, 0),
        (200, 1, 0, 2, 0),  # Another model.
        (30, 15, 0, 0.3, 0),
        (100, 15, 1, 0.05, 0.01),  # Rare images that change under every condition.
    ],
)
def test_the_intervals_cover_the_true_figures(images, conditions, accuracy, noise, breaks):
    rng = np.random.default_rng(0)
    first, second, _ = (rows.ravel() for rows in drawn(rng, 10**6, 1, accuracy, noise, breaks))
    truths = np.mean(first == second), np.mean(first & ~second), cohen_kappa_score(first, second)
    covered = []
    for _ in range(1000):
        counts = counts_of(*drawn(rng, images, conditions, accuracy, noise, breaks))
        found = counts.agreement(), counts.negative_flips(), counts.error_consistency()
        covered.append([item.low <= truth <= item.high for item, truth in zip(found, truths, strict=True)])
    print(coverage := np.mean(covered, axis=0))
    # Wilson's interval dips to 92% where less than one changed answer is expected.
    assert (coverage >= (0.91 if noise < 0.05 else 0.935)).all()
    assert coverage.min() < 0.995  # Intervals that always cover would say nothing.
