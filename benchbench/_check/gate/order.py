"""The order in which the gate scores a baseline's rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchbench._benchmarks.sampling import Draw, Plan
from benchbench._metrics.base import Outcomes
from benchbench._stats.intervals import Codes

_MIN_BLOCK = 32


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
        turn = Plan(draw, slots, len(turn)).turns(turn, slot[outcomes.condition])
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
