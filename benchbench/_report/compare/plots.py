"""The choice of a comparison's plots, and the data for each."""

from collections.abc import Callable, Iterator
from functools import partial

from matplotlib.figure import Figure

from benchbench._benchmarks.display import Curve, Heatmap, Row
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted
from benchbench._metrics.effective_robustness import EffectiveRobustness, why_trend_does_not_apply
from benchbench._metrics.result import Result
from benchbench._report.compare import figures
from benchbench._report.compare.destination import TRAINING_PLOT
from benchbench._report.compare.findings import Findings
from benchbench._report.compare.lineup import Figure as RowFigure
from benchbench._report.compare.lineup import Lineup
from benchbench._report.compare.lineup_tables import UNLIKE_NOTE
from benchbench._report.compare.runs import without_hashes
from benchbench._report.compare.tables import NARROWED, NARROWED_NOTE, UNPAIRED, header
from benchbench._report.document import Picture
from benchbench._report.figures import render
from benchbench._report.headlines import coverage_of
from benchbench._results.schema import MetricValue

_UNPAIRED_NOTE = f"{UNPAIRED} Not paired with the first run, so it may not be comparable."


def _picture(name: str, draw: Callable[[Figure], None], title: str, *notes: str) -> Picture:
    return Picture(name, title, render(draw, [title, *notes]))


def _label(run: Result, name: str, *, is_paired: bool) -> str:
    benchmark = run.benchmarks[name]
    extent = f"{coverage_of(benchmark)}, {counted(benchmark.images, 'image')}"
    return f"{run.name} ({extent}){'' if is_paired else UNPAIRED}"


def _clean_against_corrupted(findings: Findings, name: str) -> Iterator[Picture]:
    points, clean_sets = {}, []
    for place, run in enumerate(findings.runs):
        if not (benchmark := run.benchmarks.get(name)) or not benchmark.corruptions or benchmark.missing:
            continue
        if clean := run.benchmarks.get(recorded_benchmark(name, benchmark).clean):
            # Retention has a difference only where both the corrupted and the clean rows pair.
            is_paired = not any(findings.is_unpaired(run, name, key) for key in ("top1", "retention"))
            point = figures.Point(clean.metrics["top1"], benchmark.metrics["top1"], is_paired)
            points[place, _label(run, name, is_paired=is_paired)] = point
            clean_sets.append(clean)
    if not points:
        return
    notes = [] if all(point.is_paired for point in points.values()) else [_UNPAIRED_NOTE]
    if absent := len(findings.runs) - len(points):
        notes.append(f"Not shown: {counted(absent, 'run')} without both figures.")
    across, up = f"Clean top-1 (%; {coverage_of(*clean_sets)})", f"{findings.title(name)} top-1 (%)"
    title = f"{findings.title(name)}: clean against corrupted accuracy, with 95% intervals"
    yield _picture(f"clean-against-{name}", partial(figures.draw_points, points, across, up), title, *notes)


def _runs_on_trend(findings: Findings, name: str) -> Iterator[Picture]:
    """Draw the runs that follow the protocol of a set's trend, also those beyond its fitted range."""
    points, clean_sets, trend = {}, [], None
    for place, run in enumerate(findings.runs):
        if not (benchmark := run.benchmarks.get(name)):
            continue
        definition = recorded_benchmark(name, benchmark)
        if not (definition.manifest.trend and (clean := run.benchmarks.get(definition.clean))):
            continue
        if why_trend_does_not_apply(
            definition, benchmark, recorded_benchmark(definition.clean, clean), clean
        ):
            continue
        behind = [(name, key) for key in ("top1", EffectiveRobustness.name) if key in benchmark.metrics]
        behind += [(definition.clean, "top1")] if definition.clean in findings.benchmarks else []
        is_paired = not any(findings.is_unpaired(run, *figure) for figure in behind)
        point = figures.Point(clean.metrics["top1"], benchmark.metrics["top1"], is_paired)
        points[place, _label(run, name, is_paired=is_paired)] = point
        clean_sets.append(clean)
        trend = definition.manifest.trend
    if not points:
        return
    notes = [] if all(point.is_paired for point in points.values()) else [_UNPAIRED_NOTE]
    if absent := len(findings.runs) - len(points):
        notes.append(f"Not shown: {counted(absent, 'run')} to which the trend does not apply.")
    across, up = f"Clean top-1 (%; {coverage_of(*clean_sets)})", f"{findings.title(name)} top-1 (%)"
    title = f"{findings.title(name)}: effective robustness is the height above the trend"
    draw = partial(figures.draw_points, points, across, up, trend=trend)
    yield _picture(f"clean-against-{name}", draw, title, *notes)


def _heatmap_differences(findings: Findings, name: str, heatmap: Heatmap) -> Iterator[Picture]:
    panels, notes = {}, []
    for run in findings.others:
        if pairing := findings.pairing(run, name):
            change = {(cell.u, cell.v): -found.value for cell, found in pairing.by_condition.items()}
            extent = f"{coverage_of(run.benchmarks[name])}, {counted(pairing.images, 'image')}"
            title = f"{run.name} minus {findings.first.name} ({extent})"
            if pairing.is_narrowed:
                title, notes = title + NARROWED, [NARROWED_NOTE]
            cells = heatmap.cell_behind.items()
            rows: list[Row] = [{"u": u, "v": v, "error": change[ran]} for (u, v), ran in cells]
            panels[title] = rows
    if panels:
        draw = partial(figures.draw_heatmaps, panels, are_differences=True)
        yield _picture(f"{name}-difference", draw, f"Differences between {heatmap.comparison_title}", *notes)


def _own_plots(findings: Findings, name: str) -> Iterator[Picture]:
    """Draw every run's curve or heatmap of one benchmark together."""
    plots = {
        (place, _label(run, name, is_paired=not findings.is_unpaired(run, name, "top1"))): plot
        for place, run in enumerate(findings.runs)
        if (benchmark := run.benchmarks.get(name)) and not benchmark.missing
        if (plot := recorded_benchmark(name, benchmark).plot(benchmark))
    }
    notes = [_UNPAIRED_NOTE] if any(label.endswith(UNPAIRED) for _, label in plots) else []
    first = next(iter(plots.values()), None)
    if isinstance(first, Curve) and first.comparison_title:
        curves = {key: plot for key, plot in plots.items() if isinstance(plot, Curve)}
        yield _picture(name, partial(figures.draw_curves, curves), first.comparison_title, *notes)
    elif isinstance(first, Heatmap):
        panels = {label: plot.rows for (_, label), plot in plots.items()}
        yield _picture(name, partial(figures.draw_heatmaps, panels), first.comparison_title, *notes)
        yield from _heatmap_differences(findings, name, first)


def _over_training(lineup: Lineup, names: list[str]) -> Iterator[Picture]:
    """Draw the headline figures of a folder's runs in order, if they can be checkpoints of one training."""
    models = [run.model for run in lineup.findings.runs]
    if (
        not lineup.is_one_folder
        or not models[1:]
        or len({(item.arch, item.parameters) for item in models}) > 1
    ):
        return
    epochs = [model.epoch for model in models if model.epoch is not None]
    has_epochs = len(epochs) == len(models) and len(set(epochs)) > 1
    times = epochs if has_epochs else list(range(len(models)))
    panels = {}
    for name, key in lineup.columns:
        stages = [
            figures.Stage(time, figure.own, entry in lineup.comparable(name, key))
            for time, entry in zip(times, lineup.entries, strict=True)
            if (figure := entry.figure(name, key)) and figure.own
        ]
        if stages:
            heading = header(lineup.findings, name, key)
            panels[f"{heading.text}\n({heading.detail})"] = stages
    if not panels:
        return
    # Two models of one epoch come from different trainings, which no one line can follow.
    stamps = epochs if len(epochs) == len(models) else times
    is_joined = len(set(zip(stamps, (model.sha256 for model in models), strict=True))) == len(set(stamps))
    is_mixed = not all(stage.is_comparable for stages in panels.values() for stage in stages)
    notes = ["A hollow point is on other images or by another protocol."] if is_mixed else []
    title = (
        f"Robustness {'over training' if has_epochs else 'by checkpoint, in name order'}, with 95% intervals"
    )
    draw = partial(figures.draw_training, panels, [] if has_epochs else names, is_joined)
    yield _picture(TRAINING_PLOT, draw, title, *notes)


def _group_means(lineup: Lineup, name: str, names: list[str]) -> Iterator[Picture]:
    """Draw each row's corrupted against its clean top-1, with a group's standard deviation as its bars."""

    def with_bars(figure: RowFigure) -> MetricValue:
        spread = figure.sd or 0
        return MetricValue(value=figure.value, low=figure.value - spread, high=figure.value + spread)

    points, clean_sets = {}, []
    for place, entry in enumerate(lineup.entries):
        if not (setup := entry.setup(name)) or not setup.corruptions:
            continue
        sets = (recorded_benchmark(name, setup).clean, name)
        clean, corrupted = (entry.figure(item, "top1") for item in sets)
        if clean and corrupted:
            is_paired = all(entry in lineup.comparable(item, "top1") for item in sets)
            extent = (
                f"{counted(len(entry.runs), 'run')}, {coverage_of(setup)}, {counted(setup.images, 'image')}"
            )
            label = f"{names[place]} ({extent}){'' if is_paired else UNPAIRED}"
            points[place, label] = figures.Point(with_bars(clean), with_bars(corrupted), is_paired)
            clean_sets.append(entry.runs[0].benchmarks[sets[0]])
    if points:
        notes = [] if all(point.is_paired for point in points.values()) else [UNLIKE_NOTE]
        short = lineup.findings.title(name)
        across, up = f"Clean top-1 (%; {coverage_of(*clean_sets)})", f"{short} top-1 (%)"
        title = f"{short}: clean against corrupted accuracy, as each group's mean and standard deviation"
        yield _picture(
            f"clean-against-{name}", partial(figures.draw_points, points, across, up), title, *notes
        )


def pictures(lineup: Lineup) -> Iterator[Picture]:
    """Yield all the plots of a comparison."""
    runs = lineup.findings.runs
    names = [run.name for run in runs] if lineup.has_given_names else without_hashes(runs)
    if lineup.has_groups:
        for name in lineup.findings.benchmarks:
            yield from _group_means(lineup, name, names)
        return
    yield from _over_training(lineup, names)
    findings = lineup.findings.renamed(names)
    for draw in (_clean_against_corrupted, _runs_on_trend, _own_plots):
        for name in findings.benchmarks:
            yield from draw(findings, name)
