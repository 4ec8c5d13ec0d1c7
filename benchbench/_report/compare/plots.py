"""A comparison's plots, each of which shows several runs together."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchbench._benchmarks.display import Curve, Heatmap, Row, plot_of
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted
from benchbench._manifests import Trend
from benchbench._metrics.effective_robustness import (
    EffectiveRobustness,
    line_at,
    predicted_top1,
    why_trend_does_not_apply,
)
from benchbench._report.compare.corruption_plots import by_corruption, by_severity
from benchbench._report.compare.find_runs import without_hashes
from benchbench._report.compare.pairing import NARROWED, ComparedRuns
from benchbench._report.compare.tables import SIGN_NOTES, UNLIKE, heading
from benchbench._report.document import Picture
from benchbench._report.latex import as_plain_text
from benchbench._report.plots import (
    ACROSS,
    DOWN,
    add_grid,
    add_legend,
    curve,
    heatmap,
    label_curve,
    picture,
    style_at,
)
from benchbench._report.seed_groups import SeedGroup
from benchbench._report.wording import coverage_of
from benchbench._results.schema import MetricValue

_TRAINING_PLOT = "robustness-over-training"
_PANELS_PER_ROW = 4
_LEGEND_WIDTH, _PANEL_TITLE_WIDTH = 70, 36
_INCHES_PER_LINE = 0.19
_TREND_POINTS = 400
_MAX_NAMED_TICKS, _TICK_WIDTH = 10, 24


class _Point(NamedTuple):
    """One row's clean and corrupted top-1, drawn hollow unless it compares with the rest."""

    clean: MetricValue
    corrupted: MetricValue
    is_comparable: bool


class _Checkpoint(NamedTuple):
    """One checkpoint's figure, drawn hollow and off the line unless it compares with the rest."""

    time: float
    figure: MetricValue
    is_comparable: bool


def pictures(compared: ComparedRuns, *, raw_latex: bool = False) -> Iterator[Picture]:
    """Yield all the plots of a comparison. `raw_latex` says that the names which the user typed are LaTeX."""
    names = [row.name for row in compared.rows] if compared.has_given_names else without_hashes(compared.rows)
    if raw_latex:
        typed = map(compared.is_named_by_user, compared.rows)
        names = [
            as_plain_text(name) if is_typed else name for name, is_typed in zip(names, typed, strict=True)
        ]
    kinds = [by_severity, by_corruption, _against_clean]
    if not compared.has_groups:
        yield from _over_training(compared, names)
        kinds += [_against_trend, _benchmarks_own]
    for kind in kinds:
        for name in compared.benchmarks:
            yield from kind(compared, name, names)


def possible_names(benchmarks: Sequence[str]) -> list[str]:
    """Return every name that a plot may have in a comparison of these benchmarks."""
    forms = ("{}", "clean-against-{}", "{}-difference", "{}-by-severity", "{}-by-corruption")
    return [_TRAINING_PLOT, *(form.format(name) for name in benchmarks for form in forms)]


def _label(compared: ComparedRuns, place: int, name: str, names: list[str], is_comparable: bool) -> str:
    row = compared.rows[place]
    setup, runs = row.runs[0].benchmarks[name], f"{counted(len(row.runs), 'run')}, " * compared.has_groups
    extent = f"{runs}{coverage_of(setup)}, {counted(setup.images, 'image')}"
    return f"{names[place]} ({extent}){'' if is_comparable else UNLIKE}"


def _scatter(
    compared: ComparedRuns, name: str, names: list[str], rows: list[SeedGroup], trend: Trend | None = None
) -> Iterator[Picture]:
    """Draw these rows' top-1 on a benchmark against their top-1 on its clean set."""
    points, clean_sets = {}, []
    for row in rows:
        clean = recorded_benchmark(name, row.runs[0].benchmarks[name]).clean
        if (across := row.figure(clean, "top1")) and (up := row.figure(name, "top1")):
            behind = (name, "top1"), (clean, "top1"), (name, EffectiveRobustness.name)
            is_comparable, place = (
                not any(compared.stands_apart(row, *item) for item in behind),
                compared.rows.index(row),
            )
            bars = [figure.with_bars(among_groups=compared.has_groups) for figure in (across, up)]
            points[place, _label(compared, place, name, names, is_comparable)] = _Point(
                bars[0], bars[1], is_comparable
            )
            clean_sets.append(row.runs[0].benchmarks[clean])
    if not points:
        return
    notes = [] if all(point.is_comparable for point in points.values()) else [SIGN_NOTES[UNLIKE]]
    if absent := len(compared.rows) - len(points):
        reason = "to which the trend does not apply" if trend else "without both figures"
        notes.append(f"Not shown: {counted(absent, 'row' if compared.has_groups else 'run')} {reason}.")
    bars_are = "as each group's mean and standard deviation" if compared.has_groups else "with 95% intervals"
    subject = (
        "effective robustness is the height above the trend"
        if trend
        else f"clean against corrupted accuracy, {bars_are}"
    )
    labels = f"Clean top-1 (%; {coverage_of(*clean_sets)})", f"{compared.title(name)} top-1 (%)"
    draw = partial(_draw_points, points, *labels, trend)
    yield picture(f"clean-against-{name}", draw, f"{compared.title(name)}: {subject}", *notes)


def _against_clean(compared: ComparedRuns, name: str, names: list[str]) -> Iterator[Picture]:
    return _scatter(compared, name, names, [row for row, setup in compared.having(name) if setup.corruptions])


def _against_trend(compared: ComparedRuns, name: str, names: list[str]) -> Iterator[Picture]:
    """Draw the runs that follow the protocol of a set's trend, also those beyond its fitted range."""
    rows, trend = [], None
    for row, setup in compared.having(name):
        definition = recorded_benchmark(name, setup)
        if not (definition.manifest.trend and (clean := row.setup(definition.clean))):
            continue
        if not why_trend_does_not_apply(
            definition, setup, recorded_benchmark(definition.clean, clean), clean
        ):
            rows.append(row)
            trend = definition.manifest.trend
    return _scatter(compared, name, names, rows, trend)


def _benchmarks_own(compared: ComparedRuns, name: str, names: list[str]) -> Iterator[Picture]:
    """Draw every run's curve or heatmap of one benchmark together."""
    plots = {
        (place, _label(compared, place, name, names, not compared.stands_apart(row, name, "top1"))): plot
        for place, row in enumerate(compared.rows)
        if (setup := row.setup(name)) and not setup.missing
        if (plot := plot_of(name, setup))
    }
    notes = [SIGN_NOTES[UNLIKE]] if any(label.endswith(UNLIKE) for _, label in plots) else []
    first = next(iter(plots.values()), None)
    if isinstance(first, Curve) and first.comparison_title:
        curves = {key: plot for key, plot in plots.items() if isinstance(plot, Curve)}
        yield picture(name, partial(_draw_curves, curves), first.comparison_title, *notes)
    elif isinstance(first, Heatmap):
        panels = {label: plot.rows for (_, label), plot in plots.items()}
        yield picture(name, partial(_draw_heatmaps, panels), first.comparison_title, *notes)
        yield from _heatmap_differences(compared, name, names, first)


def _heatmap_differences(
    compared: ComparedRuns, name: str, names: list[str], plot: Heatmap
) -> Iterator[Picture]:
    panels: dict[str, list[Row]] = {}
    for row, shown in zip(compared.rows, names, strict=True):
        if pairing := compared.pairing(row, name):
            change = {(cell.u, cell.v): -found.value for cell, found in pairing.by_condition.items()}
            extent = f"{coverage_of(row.runs[0].benchmarks[name])}, {counted(pairing.images, 'image')}"
            title = f"{shown} minus {names[0]} ({extent}){NARROWED * pairing.is_narrowed}"
            panels[title] = [
                {"u": u, "v": v, "error": change[ran]} for (u, v), ran in plot.cell_behind.items()
            ]
    if panels:
        notes = [SIGN_NOTES[NARROWED]] if any(title.endswith(NARROWED) for title in panels) else []
        draw = partial(_draw_heatmaps, panels, are_differences=True)
        yield picture(f"{name}-difference", draw, f"Differences between {plot.comparison_title}", *notes)


def _over_training(compared: ComparedRuns, names: list[str]) -> Iterator[Picture]:
    """Draw the headline figures of a folder's runs in order, if they can be checkpoints of one training."""
    models = [run.model for run in compared.runs]
    is_one_network = len({(model.arch, model.parameters) for model in models}) == 1
    if not (compared.found.is_one_folder and compared.others and is_one_network):
        return
    epochs = [model.epoch for model in models if model.epoch is not None]
    has_epochs = len(epochs) == len(models) and len(set(epochs)) > 1
    times = epochs if has_epochs else list(range(len(models)))
    panels = {}
    for column in compared.columns:
        stages = [
            _Checkpoint(time, figure.own, not compared.stands_apart(row, *column))
            for time, row in zip(times, compared.rows, strict=True)
            if (figure := row.figure(*column)) and figure.own
        ]
        if stages:
            cell = heading(compared, *column)
            panels[f"{cell.text}\n({cell.detail})"] = stages
    if not panels:
        return
    # Two models of one epoch come from different trainings, which no one line can follow.
    moments = epochs if len(epochs) == len(models) else times
    is_joined = len(set(zip(moments, (model.sha256 for model in models), strict=True))) == len(set(moments))
    is_mixed = not all(stage.is_comparable for stages in panels.values() for stage in stages)
    notes = ["A hollow point is on other images or by another protocol."] if is_mixed else []
    title = (
        f"Robustness {'over training' if has_epochs else 'by checkpoint, in name order'}, with 95% intervals"
    )
    draw = partial(_draw_training, panels, [] if has_epochs else names, is_joined)
    yield picture(_TRAINING_PLOT, draw, title, *notes)


# Drawing


def _add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    wrapped = [textwrap.fill(label, _LEGEND_WIDTH) for label in labels]
    figure.set_size_inches(6, 4.4 + _INCHES_PER_LINE * sum(label.count("\n") + 1 for label in wrapped))
    add_legend(figure, handles, wrapped)


def _draw_trend(axes: Axes, trend: Trend) -> dict[str, Artist]:
    """Draw a trend and its scatter over the fitted range only, and return their entries for the legend."""
    clean = np.linspace(trend.start, trend.lines[-1].up_to, _TREND_POINTS)
    shifted = np.array([100 * predicted_top1(trend, top1 / 100) for top1 in clean])
    low, high = shifted + np.transpose([line_at(trend, top1 / 100).scatter for top1 in clean])
    [line] = axes.plot(clean, shifted, color="0.35", linewidth=1)
    band = axes.fill_between(clean, low, high, color="0.5", alpha=0.18, linewidth=0)
    models = sum(line.models for line in trend.lines)
    return {f"Trend of {models:,} {trend.source}": line, "Where 95% of those models lie": band}


def _draw_points(
    points: Mapping[tuple[int, str], _Point], across: str, up: str, trend: Trend | None, figure: Figure
) -> None:
    """Draw corrupted against clean top-1. Each key of `points` is a run's position and its label."""
    axes, handles = figure.subplots(), []
    of_trend = _draw_trend(axes, trend) if trend else {}
    for (place, _), (clean, corrupted, is_comparable) in points.items():
        style = style_at(place)
        axes.hlines(corrupted.value, clean.low, clean.high, style["color"], alpha=0.4)
        axes.vlines(clean.value, corrupted.low, corrupted.high, style["color"], alpha=0.4)
        [point] = axes.plot(clean.value, corrupted.value, linestyle="none", markersize=7, clip_on=False)
        point.set(**style, markerfacecolor=style["color"] if is_comparable else "white")
        handles.append(point)
    left, right, bottom, top = (min(max(limit, 0), 100) for limit in axes.axis())
    axes.set(xlim=(left, right), ylim=(bottom, top), xlabel=across, ylabel=up)
    add_grid(axes)
    _add_legend(figure, [*handles, *of_trend.values()], [*(label for _, label in points), *of_trend])


def _draw_curves(curves: Mapping[tuple[int, str], Curve], figure: Figure) -> None:
    """Draw each run's curve on shared axes. Each key of `curves` is a run's position and its label."""
    axes = figure.subplots()
    for (place, _), plot in curves.items():
        curve(axes, plot.rows, plot.x, "top1", **style_at(place))
        label_curve(axes, plot)
    _add_legend(figure, list(axes.lines), [label for _, label in curves])


def _draw_training(
    panels: Mapping[str, Sequence[_Checkpoint]], names: Sequence[str], is_joined: bool, figure: Figure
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
        add_grid(axes)


def _draw_heatmaps(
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
