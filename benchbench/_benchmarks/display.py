"""What is shown of each benchmark's result: its notes, table and plot, which `_report` renders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin import data_sets as sets
from benchbench._benchmarks.builtin.attacks import NORM_NAMES, AutoAttack, Lipschitz, Pgd
from benchbench._benchmarks.builtin.perturbations import Fourier, GeneratedCorruptions, LowPass
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._benchmarks.own_tests import Shift
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._benchmarks.source import CIFAR_SIDE
from benchbench._core.errors import option
from benchbench._core.sizes import size_text
from benchbench._core.text import counted, eps_text
from benchbench._results.schema import Attack, BenchmarkResult, ConditionResult, MetricValue
from benchbench._stats.intervals import wilson

Row = dict[str, str | int | float]
"""One line of a plot's CSV file."""

NOT_RELEASED = "These are not the released files, so do not compare the figures with published ones."
_WORST_CELLS = 5
_LINES_PER_PANEL = 4


class DetailTable(NamedTuple):
    """A table in which each row ends in one figure with its interval."""

    title_suffix: str
    columns: list[str]
    rows: list[tuple[list[str], MetricValue]]
    notes: Sequence[str] = ()


class CleanLine(NamedTuple):
    """Top-1, in percent, on the clean originals of the images behind a plot."""

    top1: float
    images: int


@dataclass(frozen=True)
class Curve:
    """A plot of top-1 against one column of the rows."""

    rows: list[Row]
    x: str
    x_label: str
    comparison_title: str | None = None
    """The title of the plot in which `compare` draws every run's curve, if it should."""
    y_label: str = "Top-1"
    tick_text: Callable[[float], str] | None = None
    clean: CleanLine | None = None


@dataclass(frozen=True)
class Heatmap:
    """A plot of the error in each cell of a grid of frequencies."""

    rows: list[Row]
    comparison_title: str
    cell_behind: Mapping[tuple[int, int], tuple[int, int]]
    """For each cell of the grid, row by row, the cell that ran in its place."""


@dataclass(frozen=True)
class SeverityPanels:
    """Panels that plot each corruption's error against its severity."""

    rows: list[Row]
    panels: dict[str, list[str]]
    clean: CleanLine | None = None


Plot = Curve | Heatmap | SeverityPanels


def top1_of(condition: ConditionResult) -> MetricValue:
    """Return the accuracy under one condition, in percent."""
    return MetricValue.of(wilson(condition.correct / condition.images, condition.images), 100)


def _error_of(condition: ConditionResult) -> MetricValue:
    """Return the error under one condition, in percent."""
    return MetricValue.of(wilson(1 - condition.correct / condition.images, condition.images), 100)


def _condition_row(condition: ConditionResult, kind: Literal["top1", "error"]) -> Row:
    """Return one condition's figures as columns of a plot's CSV file."""
    figure = top1_of(condition) if kind == "top1" else _error_of(condition)
    return {"images": condition.images, kind: figure.value, "low": figure.low, "high": figure.high}


def _clean_line(result: BenchmarkResult) -> CleanLine | None:
    """Return top-1 on the originals of a benchmark's images, or None unless each one was paired with its own.

    The clean set's top-1 will not do, since that set may hold other images too. Retention is top-1 divided by
    the figure that is wanted here, so it follows from those two without reading a row.
    """
    clean, retention = result.clean, result.metrics.get("retention")
    if not (clean and clean.paired and clean.images == result.images and retention and retention.value):
        return None
    correct = round(clean.images * result.metrics["top1"].value / retention.value)
    return CleanLine(100 * correct / clean.images, clean.images)


def _severity_panels(benchmark: Benchmark, result: BenchmarkResult) -> SeverityPanels | None:
    """Return the plot of a corruption set, with a panel for each group or for every few corruptions."""
    rows: list[Row] = [
        {"corruption": item.corruption, "severity": item.severity, **_condition_row(item, "error")}
        for item in result.conditions
        if item.corruption and item.severity
    ]
    present = list(dict.fromkeys(str(row["corruption"]) for row in rows))
    panels: dict[str, list[str]] = {}
    for place, corruption in enumerate(present):
        first = place - place % _LINES_PER_PANEL + 1
        numbers = f"{first} to {min(first + _LINES_PER_PANEL - 1, len(present))}"
        numbers = f"corruptions {numbers}" if len(present) > _LINES_PER_PANEL else ""
        panels.setdefault(benchmark.manifest.corruptions[corruption].group or numbers, []).append(corruption)
    return SeverityPanels(rows, panels, _clean_line(result)) if rows else None


def describe_settings(result: BenchmarkResult) -> str:
    """Return a computed benchmark's settings in a few words, such as "224 px, seed 0"."""
    if not (settings := result.perturbation):
        return ""
    cells = len(settings.frequencies or ())
    parts = [
        f"{size_text(settings.size or 0)} px" + " before resizing" * bool(settings.resized_afterwards),
        *([f"{cells} x {cells} cells", f"eps {settings.eps:g}"] if cells else []),
        *(f"{name} {value}" for name, value in (settings.settings or {}).items()),
        *([] if settings.seed is None else [f"seed {settings.seed}"]),
    ]
    return ", ".join(parts)


def attack_of(result: BenchmarkResult) -> Attack | None:
    """Return the attack behind a result, if there is one."""
    return result.perturbation.attack if result.perturbation else None


def describe_attack(attack: Attack, *, with_eps: bool = True) -> str:
    """Return an attack's settings in a few words, such as "L-inf, eps 4/255, 10 steps"."""
    parts = [NORM_NAMES[attack.norm]]
    if with_eps:
        parts.append(f"eps {' and '.join(map(eps_text, attack.eps))}")
    if attack.version == "custom":
        parts.append(f"custom version ({' + '.join(attack.attacks or ())})")
    elif attack.version:
        parts.append("standard version")
    if attack.attacks != ["square"]:
        parts.append(counted(attack.steps, "step"))
    if attack.step_size:
        parts[-1] += f" of {eps_text(attack.step_size)}"
    if attack.version == "custom" and attack.queries:
        parts.append(f"{attack.queries:,} {'query' if attack.queries == 1 else 'queries'}")
    return ", ".join(parts)


def attack_precision_note(precision: str) -> str:
    """Return what a run in half precision must say about its attacks."""
    return (
        f"Attacks run in fp32, since {precision} would hide gradients. "
        f"Only their clean pass is in {precision}."
    )


def _tiny_c_notes(result: BenchmarkResult) -> list[str]:
    if not result.clean or result.generated:
        return []
    return [f"Its images are not those of {sets.Tiny.clean}, so retention compares different photographs."]


def _cue_conflict_notes(result: BenchmarkResult) -> list[str]:
    if not (counts := result.counts):
        return []
    return [
        f"Of {counts['conflicts']:,} images whose shape and texture differ, the model named the shape of "
        f"{counts['shape']:,} and the texture of {counts['texture']:,}. Shape bias is the first as a "
        "share of both. For people it is about 96."
    ]


def _detection_notes(result: BenchmarkResult) -> list[str]:
    if not (counts := result.counts):
        return []
    is_weighted = any(counts[key] != counts[f"{key}_in_set"] for key in ("unknown", "known"))
    weights = f"They are weighted as {counts['unknown_in_set']:,} and {counts['known_in_set']:,}. "
    return [
        f"Its {counts['unknown']:,} images are told from {counts['known']:,} val images by the highest "
        f"softmax over its classes. {weights if is_weighted else ''}By chance AUPR would be "
        f"{sets.chance_aupr(counts):.2f}, and AUROC 50. This is detection, not the top-1 that OpenCLIP's "
        "tables call ImageNet-O."
    ]


def _shift_notes(result: BenchmarkResult) -> list[str]:
    if not ((clean := result.clean) and result.plugin):
        return []
    images = "the originals of its images" if clean.paired else f"all {clean.images:,} images"
    return [f"Retention and gap are measured against {images} in the {result.plugin.clean} set."]


def _computed_notes(result: BenchmarkResult) -> list[str]:
    return [f"Means over {counted(len(result.conditions), 'condition')} ({describe_settings(result)})."]


def _by_condition(result: BenchmarkResult) -> DetailTable | None:
    rows = [([Condition.of(item).key], top1_of(item)) for item in result.conditions]
    return DetailTable(" by condition", ["Condition", "Top-1"], rows) if rows[1:] else None


def _parameter_curve(benchmark: Benchmark, result: BenchmarkResult) -> Plot | None:
    """Return top-1 against the parameter's value, if the conditions lie on one such curve."""
    points = {item.value: item for item in result.conditions if item.value is not None}
    parameters = {str(item.parameter) for item in result.conditions}
    if len(parameters) > 1 or len(points) < max(2, len(result.conditions)):
        return None
    rows = [{"value": value, **_condition_row(points[value], "top1")} for value in sorted(points)]
    return Curve(rows, "value", parameters.pop(), benchmark.title, clean=_clean_line(result))


def _generated_caveat(result: BenchmarkResult) -> str:
    side = CIFAR_SIDE if result.perturbation and result.perturbation.size == CIFAR_SIDE else STANDARD_SIZE
    made = f"The corruptions were generated with Hendrycks and Dietterich's parameters for {side} px"
    # The user's own images have no published figures.
    return f"{made}." if result.classes else f"{made}, so do not compare the figures with published ones."


def _generated_notes(result: BenchmarkResult) -> list[str]:
    made = f"Made from the clean images ({describe_settings(result)}). {_generated_caveat(result)}"
    hint = f"For an mCE, name another model's run with {option('reference')}."
    return [made] if result.normaliser or result.selection else [made, hint]


def _worst_cells(result: BenchmarkResult) -> DetailTable:
    worst = sorted(result.conditions, key=lambda item: item.correct / item.images)[:_WORST_CELLS]
    note = "Each cell stands for its mirror too. Picking the worst of many overstates their errors."
    rows = [([f"{item.u}, {item.v}"], _error_of(item)) for item in worst]
    return DetailTable(", worst cells", ["u, v", "Error"], rows, [note])


def _heatmap(benchmark: Fourier, result: BenchmarkResult) -> Plot:
    ran = {(item.u, item.v): _condition_row(item, "error") for item in result.conditions}
    behind = benchmark.cell_behind()
    rows: list[Row] = [{"u": u, "v": v, **ran[cell]} for (u, v), cell in behind.items()]
    return Heatmap(rows, "Fourier heatmaps", behind)


def _by_radius(result: BenchmarkResult) -> DetailTable:
    rows = [([f"{item.radius:g}"], top1_of(item)) for item in result.conditions]
    return DetailTable(" by radius", ["Radius", "Top-1"], rows)


def _low_pass_curve(_: Benchmark, result: BenchmarkResult) -> Plot:
    rows: list[Row] = [
        {"radius": item.radius or 0.0, **_condition_row(item, "top1")} for item in result.conditions
    ]
    return Curve(rows, "radius", "Radius kept (cycles per image)", "Low-pass curves")


def attack_meaning(result: BenchmarkResult, caveat: str = "") -> str:
    """Return a sentence that says what an attack's main figure is."""
    mean = f", as a mean over the {count} eps" if (count := len(result.conditions)) > 1 else ""
    return caveat or f"Top-1 counts the images that are right both clean and attacked{mean}."


def _attack_notes(result: BenchmarkResult, caveat: str = "") -> list[str]:
    return [f"{attack_meaning(result, caveat)} Run at {describe_settings(result)}."]


def _by_eps(result: BenchmarkResult) -> DetailTable | None:
    rows = [([eps_text(item.eps or 0), f"{item.images:,}"], top1_of(item)) for item in result.conditions]
    return DetailTable(" by eps", ["eps", "Images", "Top-1"], rows) if rows[1:] else None


def _eps_curve(_: Benchmark, result: BenchmarkResult) -> Plot | None:
    rows: list[Row] = [{"eps": item.eps or 0.0, **_condition_row(item, "top1")} for item in result.conditions]
    return Curve(rows, "eps", "eps", y_label="Robust top-1", tick_text=eps_text) if rows[1:] else None


@dataclass(frozen=True, kw_only=True)
class Display:
    """How reports show the results of one kind of benchmark."""

    heading: Callable[[Benchmark], str] = lambda benchmark: benchmark.manifest.title
    """What column headings call it."""
    caveat: Callable[[BenchmarkResult], str] = lambda _: ""
    """What must be said wherever its figures are compared."""
    overview_metrics: Sequence[str] = ()
    """The metrics that overviews show, if not the headline ones."""
    resembles: str = ""
    """The kind of training that would give a model an unfair lead, for the leaderboard."""
    notes: Callable[[BenchmarkResult], list[str]] = lambda _: []
    """The sentences that stand under its table of metrics."""
    table: Callable[[BenchmarkResult], DetailTable | None] = lambda _: None
    """A table of its conditions. The tables of corruptions come without it."""
    plot: Callable[[Any, BenchmarkResult], Plot | None] = _severity_panels
    """What to plot, given the benchmark and its result."""


_MASKED = "Top-1 is by the masked rule, in which only ObjectNet's classes compete."
_RULES = f"{_MASKED} By the open rule all 1,000 of ImageNet's do. The two do not compare."
_BIAS = "Shape bias describes how a model decides, not how often it is right."
_BOUND = (
    "The Lipschitz constant is no percentage: it is a lower bound that grows with the scale of the logits."
)
_NAMED = Display(heading=lambda item: item.name if item.title == item.name else item.name.capitalize())
_COMPUTED = replace(_NAMED, notes=_computed_notes, table=_by_condition, plot=_parameter_curve)
_ATTACK = replace(_NAMED, resembles="attacks", notes=_attack_notes, table=_by_eps, plot=_eps_curve)
DISPLAYS: dict[type, Display] = {
    Benchmark: Display(),
    sets.ImageNetC: Display(overview_metrics=("mce", "retention")),
    sets.ImageNet3DCC: Display(overview_metrics=("top1", "mce")),
    sets.TinyImageNetC: Display(notes=_tiny_c_notes),
    sets.ObjectNet: Display(caveat=lambda _: _MASKED, notes=lambda _: [_RULES]),
    sets.CueConflict: Display(caveat=lambda _: _BIAS, notes=_cue_conflict_notes),
    sets.ImageNetO: Display(overview_metrics=("aupr", "auroc"), notes=_detection_notes),
    Shift: Display(notes=_shift_notes),
    ComputedBenchmark: _COMPUTED,
    GeneratedCorruptions: replace(_NAMED, caveat=_generated_caveat, notes=_generated_notes),
    Fourier: replace(_COMPUTED, resembles="noise", table=_worst_cells, plot=_heatmap),
    LowPass: replace(_COMPUTED, resembles="blur", table=_by_radius, plot=_low_pass_curve),
    Pgd: replace(_ATTACK, heading=lambda _: "PGD"),
    AutoAttack: replace(_ATTACK, heading=lambda _: "AutoAttack"),
    Lipschitz: replace(_ATTACK, caveat=lambda _: _BOUND, notes=partial(_attack_notes, caveat=_BOUND)),
}


def display_of(benchmark: Benchmark) -> Display:
    """Return how a benchmark is shown, which is as the nearest of its classes is."""
    return next(DISPLAYS[kind] for kind in type(benchmark).__mro__ if kind in DISPLAYS)


def plot_of(name: str, result: BenchmarkResult) -> Plot | None:
    """Return what to plot of a stored result."""
    benchmark = recorded_benchmark(name, result)
    return display_of(benchmark).plot(benchmark, result)
