"""The order of a baseline's rows, how many to score next, and when to stop. It needs no model.

A rule is decided early only when its figure is surely on one side of what is allowed, so that the verdict is
the one that `check` would give on all rows. The rules share the risk of a wrong failure.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from benchbench._benchmarks.sampling import Draw, Plan
from benchbench._check.findings import PASS_RISK
from benchbench._check.rules import FigureName
from benchbench._check.verdict import Status
from benchbench._metrics.base import Outcomes
from benchbench._stats import betting
from benchbench._stats.intervals import Codes, ConditionMeans, Flags, Floats, Linearised, effective_count
from benchbench._stats.paired import change, has_halved

_MIN_BLOCK = 32
_FAIL_RISK = 0.025
# The share of each risk for the looks at a set whose images come again.
_SHARE_OF_LOOKS = 0.2
_GROWTH = 1.25
# Before a stop, each class must show rows that the baseline got right: this many, or its share of a total.
_RIGHT_PER_CLASS, _RIGHT_IN_ALL = 8, 300
_SHOWN_PER_CLASS = 2


@dataclass(frozen=True)
class Order:
    """An order of rows in which every prefix is balanced over conditions and classes.

    It starts with one row of each source image. Only then does it come back to them under other conditions.
    """

    outcomes: Outcomes
    """The baseline's rows, in this order."""
    block: int
    """The number of rows in a block, which holds every condition equally often."""
    independent: int
    """How many rows lie in the leading blocks, in which no source image comes twice."""
    available: int
    """How many rows there were before the order was cut to a budget."""

    def __len__(self) -> int:
        return len(self.outcomes.source)

    @cached_property
    def shortest(self) -> int:
        """The fewest rows that give a figure, because they reach every condition."""
        return int(np.unique(self.outcomes.condition, return_index=True)[1].max()) + 1

    @cached_property
    def first_sweep(self) -> int:
        """The number of rows after which every source image has been shown."""
        return int(np.unique(self.outcomes.source, return_index=True)[1].max()) + 1


def order_of(baseline: Outcomes, seed: int, most: int) -> Order:
    """Return up to `most` of the rows that the metrics average over, in the seed's order."""
    outcomes = baseline.only(np.flatnonzero(baseline.required[baseline.condition]))
    benchmark = outcomes.benchmark
    draw = Draw(outcomes.source_names, seed, None, of_whole_set=True)
    turn = np.array([draw.positions[name] for name in outcomes.source_names])[outcomes.source]
    slots = draw.slots(benchmark)
    if len(turn) > len(draw):
        slot = np.array([slots.get(condition, -1) for condition in benchmark.conditions])
        turn = Plan(draw, slots, len(turn)).places_of(turn, slot[outcomes.condition])
    rows = np.argsort(turn, kind="stable")
    # A sample may lack some images, so the blocks are formed from the rows that there are.
    first = rows[turn[rows] < len(draw)]
    rows[: len(first)] = first[np.argsort(_count_before(outcomes.condition[first]), kind="stable")]
    each = np.bincount(outcomes.condition[first], minlength=len(benchmark.conditions))[outcomes.required]
    block = len(slots) * -(-_MIN_BLOCK // len(slots))
    independent = min(int(each.min()) * len(slots), most) // block * block
    return Order(outcomes.only(rows[:most]), block, independent, len(rows))


def _count_before(codes: Codes) -> Codes:
    """Return, for each code, how many equal ones come before it."""
    order = np.argsort(codes, kind="stable")
    counts = np.empty(len(codes), dtype=np.int64)
    counts[order] = np.arange(len(codes)) - codes[order].searchsorted(codes[order])
    return counts


@dataclass
class EarlyRule:
    """A rule on a weighted sum of the conditions' errors, which can be decided early.

    Its figures are fractions, and are errors or losses, so lower is better.
    """

    text: str
    figure: FigureName
    weights: Floats
    allowed: float
    """The loss against the baseline that is tolerated, or for a limit the highest error."""
    is_limit: bool
    status: Status = "inconclusive"
    estimate: float = math.nan
    interval: Callable[[], tuple[float, float]] = lambda: (-math.inf, math.inf)
    """A function that gives the bounds on demand, since finding them costs more than deciding does."""
    passes: int = 0
    """The number of rows that the estimate and the interval rest on."""

    def decide(self, *, is_within: bool, is_worse: bool) -> None:
        """Set the status. It stays open unless the figure is surely on one side of `allowed`."""
        if is_within:
            self.status = "pass"
        elif is_worse:
            self.status = "fail"


@dataclass
class Track:
    """One benchmark's progress along its order."""

    name: str
    order: Order
    rules: list[EarlyRule]
    runs_to_end: bool = False
    """Whether it also has a rule that only `check` can judge."""
    guards_classes: bool = False
    """Whether a collapsed class would fail it."""
    may_hide_collapse: bool = field(default=False, init=False)
    """Whether a class has been shown too little, or has so far lost over half of its top-1."""
    done: int = 0
    _looks: list[int] = field(init=False)

    def __post_init__(self) -> None:
        order, self._looks = self.order, []
        size = max(order.first_sweep, order.shortest) * (2 if order.independent else 1)
        while size < len(order):
            self._looks.append(size)
            size *= 2

    @property
    def is_open(self) -> bool:
        """Whether it has rows left, and a rule that needs them."""
        is_undecided = any(rule.status == "inconclusive" for rule in self.rules)
        return (self.runs_to_end or self.may_hide_collapse or is_undecided) and self.done < len(self.order)

    def next_size(self) -> int:
        """Return the number of rows at which the next decision is possible."""
        order = self.order
        if self.done < order.independent:
            blocks = math.ceil(max(self.done * _GROWTH, self.done + 1) / order.block)
            return min(blocks * order.block, order.independent)
        return next((size for size in self._looks if size > self.done), len(order))

    def observe(self, wrong: Flags, rules_in_all: int) -> None:
        """Update the open rules, given which of the first rows the model got wrong."""
        before, self.done = self.done, len(wrong)
        self.may_hide_collapse = self.guards_classes and self._has_suspect_class(wrong)
        share = _SHARE_OF_LOOKS if self.order.independent else 1.0
        if self.done in self._looks:
            test, share = self._look, share / len(self._looks)
        elif before < self.order.independent:
            test, share = self._bet, 1 - share if self._looks else 1
        else:
            return
        for rule in self.rules:
            if rule.status == "inconclusive":
                # The gate fails if any rule does, but passes only if all do, so passing need not share.
                test(rule, wrong, share * _FAIL_RISK / rules_in_all, share * PASS_RISK)

    def _has_suspect_class(self, wrong: Flags) -> bool:
        label, right, rows = self.order.outcomes.label, self.order.outcomes.correct, len(wrong)
        sizes = np.bincount(label)
        wanted = min(_RIGHT_PER_CLASS, _RIGHT_IN_ALL // int(np.count_nonzero(sizes)))
        for counted, least in ((right, wanted), (np.ones_like(right), _SHOWN_PER_CLASS)):
            seen = np.bincount(label[:rows], counted[:rows], len(sizes))
            if (seen < np.minimum(np.bincount(label, counted), least)).any():
                return True
        return bool(has_halved(right[:rows], ~wrong, label[:rows]).any())

    @cached_property
    def _files_per_image(self) -> float:
        original = self.order.outcomes.original
        return len(original) / effective_count(np.bincount(original))

    def _baseline_wrong(self, rule: EarlyRule, rows: int) -> Flags:
        return np.asarray(~self.order.outcomes.correct[:rows] & (not rule.is_limit))

    def _bet(self, rule: EarlyRule, wrong: Flags, fail_risk: float, pass_risk: float) -> None:
        order = self.order
        if not (rows := min(len(wrong), order.independent) // order.block * order.block):
            return
        scale = rule.weights * order.outcomes.required.sum()
        losses = wrong[:rows].astype(float) - self._baseline_wrong(rule, rows)
        blocks = (losses * scale[order.outcomes.condition[:rows]]).reshape(-1, order.block)
        most = float(scale.max())
        least = 0.0 if rule.is_limit else -most
        # An image that the set holds k times may be bet on k times, so a pass takes k times the evidence.
        pass_risk = max(pass_risk**self._files_per_image, sys.float_info.min)
        up, down = (least, most, fail_risk), (-most, -least, pass_risk)
        rule.estimate, rule.passes = float(blocks.mean()), rows
        rule.interval = cache(
            lambda: (betting.lower_bound(blocks, *up), -betting.lower_bound(-blocks, *down))
        )
        rule.decide(
            is_within=betting.is_above(-blocks, -rule.allowed, *down),
            is_worse=betting.is_above(blocks, rule.allowed, *up),
        )

    def _look(self, rule: EarlyRule, wrong: Flags, fail_risk: float, pass_risk: float) -> None:
        """Apply `check`'s test, whose unit is the source image, at one of a few sizes fixed in advance."""
        outcomes, rows = self.order.outcomes, len(wrong)
        cells = outcomes.condition[:rows], outcomes.source[:rows]
        shape = len(outcomes.benchmark.conditions), len(outcomes.source_names)
        sides = self._baseline_wrong(rule, rows), wrong
        means = (ConditionMeans(side, *cells, shape, outcomes.original) for side in sides)
        loss = change(*(Linearised.of(side, rule.weights) for side in means))
        low, high = loss.interval(1 - 2 * fail_risk)[0], min(loss.value + loss.margin(pass_risk), loss.span)
        rule.estimate, rule.passes, rule.interval = loss.value, rows, lambda: (low, high)
        rule.decide(is_within=high <= rule.allowed, is_worse=low > rule.allowed)


def has_failed(tracks: Sequence[Track]) -> bool:
    """Return whether any rule has failed for certain."""
    return any(rule.status == "fail" for track in tracks for rule in track.rules)


def run_tracks(
    tracks: Sequence[Track],
    score: Callable[[Track, int], Flags],
    max_passes: int,
    report: Callable[[Track], None] = lambda _: None,
) -> None:
    """Score rows until a rule fails, no benchmark is open or the passes are spent.

    `score(track, n)` says which of a track's first n rows the model gets wrong. `max_passes` must cover each
    order's shortest prefix.
    """
    rules = sum(len(track.rules) for track in tracks)

    def advance(track: Track, size: int) -> None:
        track.observe(score(track, size), rules)
        report(track)

    spare = (max_passes - sum(track.order.shortest for track in tracks)) // len(tracks)
    for track in tracks:
        shortest = track.order.shortest
        advance(track, max(shortest, min(track.next_size(), shortest + spare)))
    while (left := max_passes - sum(track.done for track in tracks)) > 0 and not has_failed(tracks):
        if not (still_open := [track for track in tracks if track.is_open]):
            return
        track = min(still_open, key=lambda item: item.done)
        # No benchmark may take more than its share of the passes that the open ones have between them.
        share = -(-(left + sum(item.done for item in still_open)) // len(still_open))
        advance(track, min(track.next_size(), track.done + left, max(share, track.done + 1)))
