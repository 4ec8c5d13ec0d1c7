"""The plans behind --quick and --sample, which order all pairs of source image and condition.

A budget takes the start of that order, so a larger one extends a smaller one. Stored samples are
paired with new ones through it: a change here needs every protocol version raised.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import note
from benchbench._core.text import counted
from benchbench._results.schema import Sample
from benchbench._stats.intervals import Codes


def _random(seed: int, purpose: str, name: str = "") -> float:
    """Return a number that is uniform in 0..1, and the same on every machine and release."""
    return xxhash.xxh3_64_intdigest(f"{purpose}\0{name}".encode(), seed) / 2**64


def class_of(source: str) -> str:
    """Return the class folder in a source image's id."""
    return source.rpartition("/")[0]


class Draw:
    """An order of the source images in which every stretch holds each class in proportion."""

    def __init__(self, sources: Iterable[str], seed: int, budget: int | None, *, of_whole_set: bool) -> None:
        """`budget` is the number of passes, or None for --quick."""
        self.seed, self.budget, self.of_whole_set = seed, budget, of_whole_set
        by_class: dict[str, list[str]] = {}
        for source in sorted(set(sources), key=lambda name: (_random(seed, "image", name), name)):
            by_class.setdefault(class_of(source), []).append(source)
        self.classes = len(by_class)
        # Each class is spread evenly round a circle. A random start gives all images the same chances.
        circle = sorted(
            ((rank + offset) / len(members), source)
            for name, members in by_class.items()
            for offset in [_random(seed, "class", name)]
            for rank, source in enumerate(members)
        )
        start = int(_random(seed, "start") * len(circle))
        self.positions = {source: place for place, (_, source) in enumerate(circle[start:] + circle[:start])}

    def __len__(self) -> int:
        return len(self.positions)

    def slots(self, benchmark: Benchmark) -> dict[Condition, int]:
        """Return each scored condition's place in the rotation."""
        conditions = sorted(
            benchmark.required_conditions, key=lambda item: _random(self.seed, "turn", item.key)
        )
        return {condition: code for code, condition in enumerate(conditions)}

    def plan(self, benchmark: Benchmark) -> "Plan":
        """Return which of these images a benchmark shows under which conditions."""
        passes = passes_for(benchmark, self.budget, len(self))
        if self.budget is None and passes > len(self):
            note(
                f"{benchmark.name}: {counted(len(self), 'image')} cannot reach "
                f"{counted(passes, 'condition')} at one pass each, so {option('quick', True)} shows some of "
                "them again."
            ).tell()
        return Plan(self, self.slots(benchmark), passes)


def passes_for(benchmark: Benchmark, budget: int | None, sources: int) -> int:
    """Return how many passes a budget buys. Raise if it cannot reach every condition."""
    fewest = len(benchmark.required_conditions)
    if budget is not None and budget < fewest:
        raise BenchbenchError(
            f"{option('sample', budget)} cannot reach the {fewest:,} conditions of {benchmark.name}. "
            f"The minimum is {option('sample', fewest)}."
        )
    return min(budget or max(sources, fewest), sources * fewest)


@dataclass(frozen=True)
class Plan:
    """A schedule that goes over the images again and again, and gives each the next condition in turn."""

    draw: Draw
    slots: dict[Condition, int]
    """Each scored condition's index in that rotation."""
    passes: int

    @property
    def record(self) -> Sample | None:
        """What result.json stores about the plan. It is None when the budget covers everything."""
        draw = self.draw
        if self.passes == len(draw) * len(self.slots):
            return None
        return Sample(
            seed=draw.seed, passes=self.passes, drawn_from=len(draw), of_whole_set=draw.of_whole_set
        )

    @cached_property
    def _first_slot(self) -> Codes:
        """Each image's condition index in the first pass. The offset varies what a class meets."""
        position = np.arange(len(self.draw))
        return (position + position // math.lcm(self.draw.classes, len(self.slots))) % len(self.slots)

    @cached_property
    def _sweep_of_shift(self) -> Codes:
        """The pass in which each shift of the conditions comes. No image meets a condition twice."""
        sources, slots = len(self.draw), len(self.slots)
        dealt = np.arange(slots) * sources
        return np.argsort((dealt + dealt // math.lcm(sources, slots)) % slots)

    def places_of(self, position: Codes, slot: Codes) -> Codes:
        """Return each pair's place in the order. Those below `passes` are planned."""
        sweep = self._sweep_of_shift[(slot - self._first_slot[position]) % len(self.slots)]
        return np.asarray(sweep * len(self.draw) + position)

    def place_of(self, source: str, condition: Condition) -> int | None:
        """Return one pair's place in the order, or None if it is not planned."""
        position, slot = self.draw.positions.get(source), self.slots.get(condition)
        if position is None or slot is None:
            return None
        place = int(self.places_of(np.array(position), np.array(slot)))
        return place if place < self.passes else None

    @cached_property
    def _known_conditions(self) -> dict[tuple[int, int], tuple[Condition, ...]]:
        """The planned conditions by an image's first condition index and its number of passes."""
        return {}

    def conditions_of(self, source: str) -> tuple[Condition, ...]:
        """Return the conditions that are planned for one source image."""
        position = self.draw.positions[source]
        kind = int(self._first_slot[position]), len(range(position, self.passes, len(self.draw)))
        if kind not in self._known_conditions:
            places = self.places_of(np.array(position), np.arange(len(self.slots)))
            conditions, planned = list(self.slots), np.flatnonzero(places < self.passes)
            self._known_conditions[kind] = tuple(conditions[at] for at in planned)
        return self._known_conditions[kind]
