"""Gates on made-up candidates, run through the real order and the real stopping code.

The 100 photographs of the real predictions stand for all there are: each image of a run is one of them.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.sampling import Draw
from benchbench._check.findings import COLLAPSE_RISK, Regression, confidence_for
from benchbench._check.gate.stopping import EarlyRule, Order, Track, has_failed, order_of, run_tracks
from benchbench._check.rules import FigureName
from benchbench._metrics.base import Outcomes
from benchbench._stats.intervals import ConditionMeans, Linearised
from benchbench._stats.paired import change, collapsed_classes
from tests.support.simulation import BENCHMARK, NORMALISER

WEIGHTS = {"mce": np.pad(1 / 75 / NORMALISER, (0, 20)), "top1": np.pad(np.full(75, 1 / 75), (0, 20))}
_TRIALS_PER_ORDER = 25


class Outcome(NamedTuple):
    status: str
    """pass if every rule is proved, tolerated if some hold only as measured, and otherwise fail."""
    is_early: bool
    passes: int


def ordered(images, passes, seed, classes=1000):
    """The order of a baseline that --sample drew from this many images."""
    ids = sorted(f"{number % classes}/{number}" for number in range(images))
    plan = Draw(ids, seed, passes, of_whole_set=True).plan(BENCHMARK)
    position = np.array([plan.draw.positions[name] for name in ids])
    slot = np.array([plan.slots[condition] for condition in BENCHMARK.required_conditions])
    condition, source = np.nonzero(plan.places_of(position[None], slot[:, None]) < plan.passes)
    label = np.array([int(name.partition("/")[0]) for name in ids])[source]
    rows = pa.table({"rank": np.ones(len(source), np.int32), "label": label})
    return order_of(Outcomes(BENCHMARK, rows, condition, source, ids, images), seed, passes)


def gate(order, baseline, candidate, tolerance=0.005, rules=tuple(WEIGHTS)):
    """Decide as the gate does, given which rows of the order each model gets wrong."""
    rows = order.outcomes
    table = pa.table({"rank": 1 + baseline, "label": rows.label})
    rows = Outcomes(BENCHMARK, table, rows.condition, rows.source, rows.source_names)
    order = Order(rows, order.block, order.independent, order.available)
    rules = [EarlyRule(key, FigureName("imagenet-c", key), WEIGHTS[key], tolerance, False) for key in rules]
    track = Track("imagenet-c", order, rules, guards_classes=True)
    run_tracks([track], lambda _, size: candidate[:size], len(order))
    if has_failed([track]):
        return Outcome("fail", True, track.done)
    done = slice(track.done)
    if len(
        collapsed_classes(
            ~baseline[done], ~candidate[done], rows.label[done], rows.source[done], COLLAPSE_RISK
        )
    ):
        return Outcome("fail", False, track.done)
    if all(rule.status == "pass" for rule in rules):
        return Outcome("pass", True, track.done)
    shape = 95, len(rows.source_names)
    means = [ConditionMeans(side, rows.condition, rows.source, shape) for side in (baseline, candidate)]
    changes = [
        change(*(Linearised.of(side, rule.weights) for side in means))
        for rule in rules
        if rule.status != "pass"
    ]
    late = [Regression(item, False, tolerance, confidence_for(len(rules))) for item in changes]
    is_proved, is_within = all(item.status == "pass" for item in late), all(item.is_within for item in late)
    return Outcome("pass" if is_proved else "tolerated" if is_within else "fail", False, track.done)


def failing_images(share, differing=0.0):
    """A candidate that fails this share of the images under every condition, where the baseline fails none.

    Besides, each model errs on rows of its own, so that their answers differ this often.
    """

    def make(resnet18, resnet50, error, source, rng):
        baseline, candidate = rng.random((2, len(source))) < differing / 2
        return baseline, candidate | (rng.random(source.max() + 1) < share / (1 - differing / 2))[source]

    return make


def with_changes(loss, differing):
    """A candidate with this loss of top-1, whose answers differ from ResNet-50's this often."""

    def make(resnet18, resnet50, error, source, rng):
        chance = np.where(resnet50, (differing - loss) / 2 / error, (differing + loss) / 2 / (1 - error))
        return resnet50, resnet50 ^ (rng.random(len(resnet50)) < chance)

    return make


def with_mce_loss(errors, loss, differing):
    """As `with_changes`, with the loss of top-1 that raises the expected mCE by `loss`."""
    rates, error = errors[1].mean(1), errors[1].mean()
    worse, better = ((side / NORMALISER).mean() / 2 for side in ((1 - rates) / (1 - error), rates / error))
    return with_changes((loss - differing * (worse - better)) / (worse + better), differing)


def resnet18(resnet18, resnet50, error, source, rng):
    return resnet50, resnet18


def swapped_by_image(resnet18, resnet50, error, source, rng):
    """Two equally good models that differ as the ResNets do, and alike under all of an image's conditions."""
    is_swapped = rng.random(source.max() + 1)[source] < 0.5
    return np.where(is_swapped, resnet18, resnet50), np.where(is_swapped, resnet50, resnet18)


def simulate(errors, make, trials, *, images=50_000, passes=50_000, seed=0, classes=1000, **rules):
    """`errors` is model x condition x photograph, as `real_errors` gives it."""
    rng, found = np.random.default_rng(seed), []
    for trial in range(trials):
        if trial % _TRIALS_PER_ORDER == 0:
            order = ordered(images, passes, seed + trial, classes)
        rows = order.outcomes
        photograph = rng.integers(errors.shape[2], size=images)[rows.source]
        pair = make(*errors[:, rows.condition, photograph], errors[1].mean(), rows.source, rng)
        found.append(gate(order, *pair, **rules))
    return found
