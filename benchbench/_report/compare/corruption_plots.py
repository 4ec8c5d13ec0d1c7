"""Several models' errors under corruptions, as curves by severity and as bars by corruption."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted
from benchbench._metrics.result import Result
from benchbench._metrics.severities import AtSeverity, with_severities
from benchbench._report.compare.pairing import ComparedRuns
from benchbench._report.compare.tables import SIGN_NOTES, UNLIKE
from benchbench._report.document import Picture
from benchbench._report.plots import add_grid, add_legend, picture, style_at
from benchbench._report.seed_groups import GroupFigure, SeedGroup
from benchbench._report.wording import extent_of
from benchbench._results.schema import BenchmarkResult, MetricValue

# These widths in inches keep the text legible in one column of a paper, and across two.
_COLUMN, _PAGE = 4.0, 7.5
_LEGEND_CHARACTERS_PER_INCH, _INCHES_PER_LINE = 15, 0.18


class _Series(NamedTuple):
    """One row's errors in percent, with the ends of their bars."""

    place: int
    label: str
    errors: dict[Any, MetricValue]
    """The error by severity or by corruption."""


def by_severity(compared: ComparedRuns, name: str, names: list[str]) -> Iterator[Picture]:
    """Draw each row's mean error over the scored corruptions against the severity."""
    rows = _scored_rows(compared, name, names)
    series = [_Series(place, label, _at_severities(compared, row, name)) for place, label, row in rows]
    if any(len(item.errors) > 1 for item in series):
        notes = _notes(compared, name, series)
        if not (compared.has_groups or all(row.runs[0]._has_rows(name) for *_, row in rows)):
            notes.append("A run without its rows has no intervals.")
        title = f"{compared.title(name)}: mean error by severity"
        yield picture(f"{name}-by-severity", partial(_draw_curves, series), title, *notes)


def by_corruption(compared: ComparedRuns, name: str, names: list[str]) -> Iterator[Picture]:
    """Draw each row's error under each scored corruption, as a mean over the severities."""
    series = []
    for place, label, row in _scored_rows(compared, name, names):
        figures = {
            part: row.figure(name, f"{part}.error") for part in _scored(name, row.runs[0].benchmarks[name])
        }
        among_groups = compared.has_groups
        bars = {part: found.with_bars(among_groups=among_groups) for part, found in figures.items() if found}
        series.append(_Series(place, label, bars))
    if any(item.errors for item in series):
        title = f"{compared.title(name)}: error by corruption"
        yield picture(
            f"{name}-by-corruption", partial(_draw_bars, series), title, *_notes(compared, name, series)
        )


def _scored(name: str, setup: BenchmarkResult) -> list[str]:
    """Return the corruptions that the benchmark's top-1 covers."""
    return recorded_benchmark(name, setup).manifest.scored_corruptions


def _scored_rows(compared: ComparedRuns, name: str, names: list[str]) -> list[tuple[int, str, SeedGroup]]:
    """Return each row that has all its corruptions, after its position and its label."""
    return [
        (place, names[place] + UNLIKE * compared.stands_apart(row, name, "top1"), row)
        for place, row in enumerate(compared.rows)
        if (setup := row.setup(name)) and setup.corruptions and row.figure(name, "top1")
    ]


def _notes(compared: ComparedRuns, name: str, series: list[_Series]) -> list[str]:
    extents = dict.fromkeys(extent_of(compared.rows[item.place].runs[0].benchmarks[name]) for item in series)
    bars = "each group's standard deviation" if compared.has_groups else "95% intervals"
    notes = [f"With {bars} ({'; '.join(extents)})."]
    notes += [SIGN_NOTES[UNLIKE]] if any(item.label.endswith(UNLIKE) for item in series) else []
    if absent := len(compared.rows) - len(series):
        notes.append(f"Not shown: {counted(absent, 'row')} without these figures.")
    return notes


def _at_severities(compared: ComparedRuns, row: SeedGroup, name: str) -> dict[int, MetricValue]:
    each = [_mean_errors(run, name) for run in row.runs]
    metrics, own = {severity: AtSeverity(severity, "error") for severity in each[0]}, {}
    if not compared.has_groups:
        # The stored counts give the means, but only the rows give their intervals.
        own = with_severities(row.runs[0], name, metrics.values()).benchmarks[name].metrics
    bars = {}
    for severity, metric in metrics.items():
        errors = [found[severity] for found in each]
        figure = GroupFigure(fmean(errors), own.get(metric.name), stdev(errors) if errors[1:] else None)
        bars[severity] = figure.with_bars(among_groups=compared.has_groups)
    return bars


def _mean_errors(run: Result, name: str) -> dict[int, float]:
    setup, errors = run.benchmarks[name], dict[int, list[float]]()
    scored = _scored(name, setup)
    for item in setup.conditions:
        if item.severity and item.corruption in scored:
            errors.setdefault(item.severity, []).append(100 - 100 * item.correct / item.images)
    return {severity: fmean(found) for severity, found in sorted(errors.items())}


def _add_legend(figure: Figure, handles: Sequence[Any], series: Sequence[_Series], width: float) -> None:
    room = int(width * _LEGEND_CHARACTERS_PER_INCH)
    labels = [textwrap.fill(item.label, room - 6) for item in series]
    columns = max(1, min(room // (max(len(item.label) for item in series) + 3), 4, len(labels)))
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_size_inches(width, 3.3 + _INCHES_PER_LINE * lines)
    add_legend(figure, handles, labels, ncols=columns, fontsize=8, columnspacing=1, handletextpad=0.5)


def _ends(errors: Sequence[MetricValue]) -> tuple[list[float], list[float], list[float]]:
    return [item.value for item in errors], [item.low for item in errors], [item.high for item in errors]


def _draw_curves(series: Sequence[_Series], figure: Figure) -> None:
    axes = figure.subplots()
    for place, _, errors in series:
        values, low, high = _ends(list(errors.values()))
        [line] = axes.plot(list(errors), values, markersize=3.5, linewidth=1.2, **style_at(place))
        axes.fill_between(list(errors), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    severities = sorted({severity for item in series for severity in item.errors})
    axes.set(xlabel="Severity", ylabel="Mean top-1 error (%)", xticks=severities)
    add_grid(axes)
    _add_legend(figure, list(axes.lines), series, _COLUMN)


def _draw_bars(series: Sequence[_Series], figure: Figure) -> None:
    axes, width = figure.subplots(), 0.8 / len(series)
    corruptions = list(dict.fromkeys(part for item in series for part in item.errors))
    for number, (place, _, errors) in enumerate(series):
        values, low, high = _ends(list(errors.values()))
        across = np.array([corruptions.index(part) for part in errors]) - 0.4 + (number + 0.5) * width
        axes.bar(across, values, width, color=style_at(place)["color"], hatch="//" * (place // 10))
        axes.vlines(across, low, high, "0.15", linewidth=0.6)
    labels = [part.replace("_", " ") for part in corruptions]
    axes.set_xticks(range(len(labels)), labels, rotation=35, ha="right", rotation_mode="anchor", fontsize=8)
    axes.set(ylabel="Top-1 error (%)", xlim=(-0.6, len(labels) - 0.4), ylim=(0, None), axisbelow=True)
    add_grid(axes)
    axes.grid(False, axis="x")
    _add_legend(figure, axes.containers, series, _PAGE)
