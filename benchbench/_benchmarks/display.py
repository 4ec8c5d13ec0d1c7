"""Descriptions of what a benchmark wants shown of its result, which `_report` renders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from benchbench._core.sizes import size_text
from benchbench._core.text import counted, eps_text
from benchbench._manifests import Manifest
from benchbench._results.schema import Attack, BenchmarkResult, ConditionResult, MetricValue
from benchbench._stats.intervals import wilson

Row = dict[str, str | int | float]
"""One line of a plot's CSV file."""

NOT_RELEASED = "These are not the released files, so do not compare the figures with published ones."
NORM_NAMES = {"linf": "L-inf", "l2": "L2"}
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


def error_of(condition: ConditionResult) -> MetricValue:
    """Return the error under one condition, in percent."""
    return MetricValue.of(wilson(1 - condition.correct / condition.images, condition.images), 100)


def condition_row(condition: ConditionResult, kind: Literal["top1", "error"]) -> Row:
    """Return one condition's figures as columns of a plot's CSV file."""
    figure = top1_of(condition) if kind == "top1" else error_of(condition)
    return {"images": condition.images, kind: figure.value, "low": figure.low, "high": figure.high}


def clean_line(result: BenchmarkResult) -> CleanLine | None:
    """Return top-1 on the originals of a benchmark's images, or None unless each one was paired with its own.

    The clean set's top-1 will not do, since that set may hold other images too. Retention is top-1 divided by
    the figure that is wanted here, so it follows from those two without reading a row.
    """
    clean, retention = result.clean, result.metrics.get("retention")
    if not (clean and clean.paired and clean.images == result.images and retention and retention.value):
        return None
    correct = round(clean.images * result.metrics["top1"].value / retention.value)
    return CleanLine(100 * correct / clean.images, clean.images)


def severity_panels(result: BenchmarkResult, manifest: Manifest) -> SeverityPanels | None:
    """Return the plot of a corruption set, with a panel for each group or for every few corruptions."""
    rows: list[Row] = [
        {"corruption": item.corruption, "severity": item.severity, **condition_row(item, "error")}
        for item in result.conditions
        if item.corruption and item.severity
    ]
    present = list(dict.fromkeys(str(row["corruption"]) for row in rows))
    panels: dict[str, list[str]] = {}
    for place, corruption in enumerate(present):
        first = place - place % _LINES_PER_PANEL + 1
        numbers = f"{first} to {min(first + _LINES_PER_PANEL - 1, len(present))}"
        numbers = f"corruptions {numbers}" if len(present) > _LINES_PER_PANEL else ""
        panels.setdefault(manifest.corruptions[corruption].group or numbers, []).append(corruption)
    return SeverityPanels(rows, panels, clean_line(result)) if rows else None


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
