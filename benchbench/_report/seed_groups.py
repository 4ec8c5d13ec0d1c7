"""Runs that differ only in their seed, of training or of --adapt, and their mean and spread."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from benchbench._core.errors import BenchbenchError
from benchbench._metrics.metrics import figures_of
from benchbench._metrics.result import Result
from benchbench._options import arithmetic_of
from benchbench._report.document import Cell
from benchbench._report.wording import figure_cell, figure_text
from benchbench._results.schema import BenchmarkResult, MetricValue, ModelInfo

SPREAD = "± is the standard deviation between a group's runs."


class GroupFigure(NamedTuple):
    """A group's mean with its standard deviation, or a single run's own figure with its interval."""

    value: float
    own: MetricValue | None = None
    sd: float | None = None

    @property
    def cell(self) -> Cell:
        """The figure as a table shows it."""
        if self.sd is None:
            return figure_cell(self.own)
        return Cell(figure_text(self.value), value=self.value, spread=figure_text(self.sd))

    def with_bars(self, *, among_groups: bool) -> MetricValue:
        """Return the figure with the ends of a plot's bars: its interval, or among groups its deviation."""
        if self.own and not among_groups:
            return self.own
        spread = self.sd or 0
        return MetricValue(value=self.value, low=self.value - spread, high=self.value + spread)


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """Comparable runs that a table shows as one row. A single run is a group of one."""

    name: str
    runs: list[Result]

    @property
    def is_averaged(self) -> bool:
        """Whether it has several runs."""
        return len(self.runs) > 1

    @property
    def label(self) -> str:
        """The name, with the number of runs if there are several."""
        return f"{self.name} ({len(self.runs)} runs)" if self.is_averaged else self.name

    @property
    def mixes_models(self) -> bool:
        """Whether the runs differ in architecture or precision, and so not only in their seed."""
        return (
            len({(run.model.arch, run.model.parameters, arithmetic_of(run.precision)) for run in self.runs})
            > 1
        )

    def same_weights(self) -> tuple[int, int] | None:
        """Return the positions of two runs of the same weights, which would understate the spread."""
        seen: dict[tuple[str, str], int] = {}
        for place, run in enumerate(self.runs):
            if (earlier := seen.setdefault(run.model.replicate, place)) != place:
                return earlier, place
        return None

    def check_one_method(self) -> None:
        """Raise unless the runs are independent repeats of one way to adapt and to probe, or of none."""

        def method(model: ModelInfo) -> dict[str, object]:
            adaptation, probe = model.adaptation, model.probe
            return {"adaptation": adaptation and adaptation.in_any_order, "probe": probe and probe.method}

        first, ours = self.runs[0], method(self.runs[0].model)
        for run in self.runs:
            if what := [key for key, value in method(run.model).items() if value != ours[key]]:
                raise BenchbenchError(
                    f"Cannot average the group {self.name}: {first.name} and {run.name} differ in their "
                    f"{what[0]}, and not only in a seed. Narrow the group's pattern."
                )
        if any(ours.values()) and 1 < len({run.model.sha256 for run in self.runs}) < len(self.runs):
            raise BenchbenchError(
                f"Cannot average the group {self.name}: some of its runs share their weights and others do "
                "not, so they are no independent repeats. Take one run of each checkpoint, or one checkpoint."
            )

    def cost(self, kind: str) -> float | None:
        """Return the models' `parameters` or `gmacs`, or None if it is unknown or differs between them."""
        values: set[float | None] = {getattr(run.model, kind) for run in self.runs}
        return values.pop() if len(values) == 1 else None

    def setup(self, name: str) -> BenchmarkResult | None:
        """Return the first run's result on a benchmark. All share its coverage, but not its figures."""
        return self.runs[0].benchmarks.get(name)

    @cached_property
    def _figures(self) -> list[dict[str, dict[str, MetricValue]]]:
        return [{name: figures_of(item) for name, item in run.benchmarks.items()} for run in self.runs]

    def keys(self, name: str) -> list[str]:
        """Return the key of each figure that any of the runs has on a benchmark."""
        return list(dict.fromkeys(key for figures in self._figures for key in figures.get(name, ())))

    def figure(self, name: str, key: str) -> GroupFigure | None:
        """Return one figure, or None unless every run has it."""
        found = [figures.get(name, {}).get(key) for figures in self._figures]
        values = [item.value for item in found if item]
        if len(values) < len(self.runs):
            return None
        return (
            GroupFigure(fmean(values), sd=stdev(values)) if values[1:] else GroupFigure(values[0], found[0])
        )
