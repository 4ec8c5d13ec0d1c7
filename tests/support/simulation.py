"""Runs drawn from real predictions: 100 photographs under 75 conditions stand for all there are."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._benchmarks.sampling import Draw
from benchbench._check.findings import Regression, confidence_for
from benchbench._stats.intervals import ConditionMeans, Linearised
from benchbench._stats.paired import change
from tests.scoring.test_published_figures import ALEXNET
from tests.support.samples import C_NAMES

BENCHMARK = DATA_SETS["imagenet-c"]
NORMALISER = np.repeat([np.mean(ALEXNET[name]) for name in C_NAMES], 5)
_TRIALS_PER_PLAN = 50
_EVERY = np.ones(75, bool)


def real_errors(real_data):
    """Model x condition x image, for ResNet-18 and ResNet-50, and the images' ids."""
    rows = pd.read_parquet(real_data / "expected/corrupted.parquet")
    rows["wrong"] = rows["prediction"] != rows["label"]
    table = rows.pivot_table("wrong", ["model", "corruption", "severity"], "image", observed=True)
    order = [(name, level) for name in C_NAMES for level in range(1, 6)]
    models = [table.loc[f"resnet{depth}.a1_in1k"].loc[order].to_numpy(bool) for depth in (18, 50)]
    return np.stack(models), list(table.columns)


def true_mce(errors):
    return 100 * (errors.mean(-1) / NORMALISER).mean(-1)


def planned(ids, seed, budget):
    """The condition and image of each row. The budget is "full", "quick" or a number of passes."""
    passes = {"full": 75 * len(ids), "quick": None}.get(budget, budget)
    plan = Draw(ids, seed, passes, of_whole_set=True).plan(BENCHMARK)
    position = np.array([plan.draw.positions[name] for name in ids])
    slot = np.array([plan.slots[condition] for condition in BENCHMARK.required_conditions])
    return np.nonzero(plan.places_of(position[None], slot[:, None]) < plan.passes)


def mce_of(wrong, rows, images):
    return (
        ConditionMeans(wrong, *rows, (75, images)).weighted_sum(_EVERY / 75 / NORMALISER).estimate.scaled(100)
    )


def changes(first, second, rows, images):
    """Of mCE and of top-1 error, the gate's two rules."""
    means = [ConditionMeans(wrong, *rows, (75, images)) for wrong in (first, second)]
    return [
        change(*(Linearised.of(item, weights) for item in means)).in_percent()
        for weights in (1 / 75 / NORMALISER, _EVERY / 75)
    ]


def gate_fails(found, tolerance):
    return any(Regression(item, False, tolerance, confidence_for(2)).status == "fail" for item in found)


def draws(errors, images, budget, trials):
    """Each trial's generator, rows and photographs. Classes are dealt out regardless of the photographs."""
    generator = np.random.default_rng(images)
    ids = [f"{number % 1000}/{number}" for number in range(images)]
    for trial in range(trials):
        if trial % _TRIALS_PER_PLAN == 0:
            rows = planned(ids, trial, budget)
        yield generator, rows, generator.integers(errors.shape[-1], size=images)


def equally_good(errors, generator, rows, photographs):
    """Two models that swap the two real ones' answers on a random half of the images."""
    (condition, image), side = rows, generator.integers(2, size=len(photographs))
    return [errors[which[image], condition, photographs[image]] for which in (side, 1 - side)]


@dataclass
class Trials:
    covered: list = field(default_factory=list)
    change_covered: list = field(default_factory=list)
    error: list = field(default_factory=list)
    half_width: list = field(default_factory=list)
    off_full: list = field(default_factory=list)
    """The estimate less the figure on all conditions of the same images."""
    equal: list = field(default_factory=list)
    """The changes between two equally good models."""


def simulate(errors, images, budget, trials):
    found, truth = Trials(), true_mce(errors)
    by_photograph = 100 * (errors[0] / NORMALISER[:, None]).mean(0)
    for generator, rows, photographs in draws(errors, images, budget, trials):
        small, large = errors[:, rows[0], photographs[rows[1]]]
        estimate = mce_of(small, rows, images)
        low, high = changes(small, large, rows, images)[0].interval()
        found.covered.append(estimate.low <= truth[0] <= estimate.high)
        found.change_covered.append(low <= truth[1] - truth[0] <= high)
        found.error.append(estimate.value - truth[0])
        found.half_width.append((estimate.high - estimate.low) / 2)
        found.off_full.append(estimate.value - by_photograph[photographs].mean())
        found.equal.append(changes(*equally_good(errors, generator, rows, photographs), rows, images))
    return found


def catch_rate(errors, images, budget, trials, points, tolerance):
    """How often the gate fails a model whose right answers turn wrong at random, for `points` of mCE."""
    share = points / true_mce(~errors).mean()
    caught = 0
    for generator, rows, photographs in draws(errors, images, budget, trials):
        baseline, candidate = equally_good(errors, generator, rows, photographs)
        candidate |= generator.random(len(candidate)) < share
        caught += gate_fails(changes(baseline, candidate, rows, images), tolerance)
    return caught / trials
