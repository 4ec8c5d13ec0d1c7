"""Matplotlib figures that show several runs together."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchbench._benchmarks.display import Curve, Row
from benchbench._manifests import Trend
from benchbench._metrics.effective_robustness import line_at, predicted_top1
from benchbench._report.figures import ACROSS, DOWN, MARKERS, curve, heatmap, label_curve
from benchbench._results.schema import MetricValue

_COLOURS = 10
_PANELS_PER_ROW = 4
_LEGEND_WIDTH, _PANEL_TITLE_WIDTH = 70, 36
_INCHES_PER_LINE = 0.19
_TREND_POINTS = 400
_MAX_NAMED_TICKS, _TICK_WIDTH = 10, 24


class Point(NamedTuple):
    """One run's clean and corrupted top-1, drawn hollow unless it pairs with the first run."""

    clean: MetricValue
    corrupted: MetricValue
    is_paired: bool


def _style(place: int) -> dict[str, str]:
    """Return a colour and marker for a run's position, so that it looks the same in every plot."""
    return {"color": f"C{place % _COLOURS}", "marker": MARKERS[(place + place // _COLOURS) % len(MARKERS)]}


def _add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    wrapped = [textwrap.fill(label, _LEGEND_WIDTH) for label in labels]
    figure.set_size_inches(6, 4.4 + _INCHES_PER_LINE * sum(label.count("\n") + 1 for label in wrapped))
    legend = figure.legend(handles, ["run"] * len(labels), loc="outside lower center", frameon=False)
    # Set afterwards, because matplotlib drops a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), wrapped, strict=True):
        text.set_text(label)


def _draw_trend(axes: Axes, trend: Trend) -> dict[str, Artist]:
    """Draw a trend and its scatter over the fitted range only, and return their entries for the legend."""
    clean = np.linspace(trend.start, trend.lines[-1].up_to, _TREND_POINTS)
    shifted = np.array([100 * predicted_top1(trend, top1 / 100) for top1 in clean])
    low, high = shifted + np.transpose([line_at(trend, top1 / 100).scatter for top1 in clean])
    [line] = axes.plot(clean, shifted, color="0.35", linewidth=1)
    band = axes.fill_between(clean, low, high, color="0.5", alpha=0.18, linewidth=0)
    models = sum(line.models for line in trend.lines)
    return {f"Trend of {models:,} {trend.source}": line, "Where 95% of those models lie": band}


def draw_points(
    points: Mapping[tuple[int, str], Point], across: str, up: str, figure: Figure, trend: Trend | None = None
) -> None:
    """Draw corrupted against clean top-1. Each key of `points` is a run's position and its label."""
    axes, handles = figure.subplots(), []
    of_trend = _draw_trend(axes, trend) if trend else {}
    for (place, _), (clean, corrupted, is_paired) in points.items():
        style = _style(place)
        axes.hlines(corrupted.value, clean.low, clean.high, style["color"], alpha=0.4)
        axes.vlines(clean.value, corrupted.low, corrupted.high, style["color"], alpha=0.4)
        [point] = axes.plot(clean.value, corrupted.value, linestyle="none", markersize=7, clip_on=False)
        point.set(**style, markerfacecolor=style["color"] if is_paired else "white")
        handles.append(point)
    left, right, bottom, top = (min(max(limit, 0), 100) for limit in axes.axis())
    axes.set(xlim=(left, right), ylim=(bottom, top), xlabel=across, ylabel=up)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure, [*handles, *of_trend.values()], [*(label for _, label in points), *of_trend])


def draw_curves(curves: Mapping[tuple[int, str], Curve], figure: Figure) -> None:
    """Draw each run's curve on shared axes. Each key of `curves` is a run's position and its label."""
    axes = figure.subplots()
    for (place, _), plot in curves.items():
        curve(axes, plot.rows, plot.x, "top1", **_style(place))
        label_curve(axes, plot)
    _add_legend(figure, list(axes.lines), [label for _, label in curves])


class Stage(NamedTuple):
    """One checkpoint's figure, drawn hollow and off the line unless it compares with the rest."""

    time: float
    figure: MetricValue
    is_comparable: bool


def draw_training(
    panels: Mapping[str, Sequence[Stage]], names: Sequence[str], is_joined: bool, figure: Figure
) -> None:
    """Draw one panel for each figure against the epoch or, if `names` is given, against those names."""
    lines = math.ceil(len(panels) / _PANELS_PER_ROW)
    columns = math.ceil(len(panels) / lines)
    figure.set_size_inches(max(3.3 * columns, 6), (3.9 if names else 3.1) * lines + 0.6)
    times = [stage.time for stages in panels.values() for stage in stages]
    margin = max(max(times) - min(times), 1) / 20
    for place, (title, stages) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        joined = [(time, value.value) for time, value, is_comparable in stages if is_comparable and is_joined]
        axes.plot([time for time, _ in joined], [value for _, value in joined], color="C0")
        for time, value, is_comparable in stages:
            axes.vlines(time, value.low, value.high, "C0", alpha=0.4)
            axes.plot(time, value.value, "o", color="C0", markerfacecolor="C0" if is_comparable else "white")
        axes.set_title(
            "\n".join(textwrap.fill(line, _PANEL_TITLE_WIDTH) for line in title.split("\n")), fontsize=9
        )
        axes.set(xlim=(min(times) - margin, max(times) + margin), xlabel="" if names else "Epoch")
        if names:
            ticks = range(0, len(names), math.ceil(len(names) / _MAX_NAMED_TICKS))
            labels = [textwrap.fill(names[tick], _TICK_WIDTH) for tick in ticks]
            axes.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=8)
        else:
            axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)


def draw_heatmaps(
    panels: Mapping[str, Sequence[Row]], figure: Figure, *, are_differences: bool = False
) -> None:
    """Draw heatmaps side by side on one colour scale, which is centred on zero for differences."""
    lines = math.ceil(len(panels) / _PANELS_PER_ROW)
    columns = math.ceil(len(panels) / lines)
    titles = [textwrap.fill(title, _PANEL_TITLE_WIDTH) for title in panels]
    height = 3 + _INCHES_PER_LINE * max(title.count("\n") + 1 for title in titles)
    figure.set_size_inches(3.2 * columns + 1.4, height * lines + 0.8)
    reach = max(1, *(abs(float(row["error"])) for rows in panels.values() for row in rows))
    for place, (title, rows) in enumerate(zip(titles, panels.values(), strict=True), 1):
        axes = figure.add_subplot(lines, columns, place)
        image = heatmap(axes, rows, "RdBu_r", (-reach, reach)) if are_differences else heatmap(axes, rows)
        axes.set_title(title, fontsize=9)
        axes.tick_params(labelsize=7)
    figure.supxlabel(ACROSS, fontsize=9)
    figure.supylabel(DOWN, fontsize=9)
    label = "Top-1 error, difference in points (red is more error)" if are_differences else "Top-1 error (%)"
    figure.colorbar(image, ax=figure.axes, label=label, shrink=0.85)
