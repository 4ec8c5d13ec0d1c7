"""A result as tables of plain text, for any format to render."""

from dataclasses import dataclass

from benchbench._benchmarks.table import BENCHMARKS
from benchbench._manifests import EXTRA_GROUP, read_manifest
from benchbench._results.schema import BenchmarkResult, Breakdown, Metric, Result
from benchbench._text import counted

LEGEND = "Figures are in percent, with 95% intervals over source images."

# Name in result.json: label, and which way is better. Headline metrics come first.
_METRICS = {
    "mce": ("mCE", "lower"),
    "top1": ("top-1", "higher"),
    "top5": ("top-5", "higher"),
    "relative_mce": ("relative mCE", "lower"),
    "mce_without_noise": ("mCE without noise", "lower"),
    "mean_error": ("mean error", "lower"),
    "retention": ("retention", "higher"),
    "imagenet_200_top1": ("ImageNet-200 top-1", "higher"),
    "imagenet_200_gap": ("ImageNet-200 gap", "lower"),
    "aurra": ("AURRA", "higher"),
    "rms_calibration_error": ("RMS calibration error", "lower"),
    "rms_calibration_error_all_bins": ("RMS calibration error, all bins", "lower"),
    "ece": ("ECE", "lower"),
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    """A table without rows is still shown, for its title and notes."""
    notes: list[str]


def _cells(metric: Metric) -> list[str]:
    return [f"{metric.value:.2f}", f"{metric.low:.2f} to {metric.high:.2f}"]


def _title(name: str, benchmark: BenchmarkResult, part: str = "") -> str:
    manifest = read_manifest(name)
    extent = counted(benchmark.images, "image")
    if manifest.images:
        extent = f"{benchmark.images:,} of {manifest.images:,} images"
    if manifest.variants:
        part = f" {benchmark.variant or 'of unstated variant'}{part}"
    protocol = "" if benchmark.standard else ", non-standard preprocessing"
    return f"{manifest.title}{part} ({benchmark.coverage}, {extent}{protocol})"


def describe_model(result: Result) -> str:
    model = result.model
    return (
        f"{model.arch}, {counted(model.parameters, 'parameter')}, {model.input_size} px, {result.precision}"
    )


def metrics_table(name: str, benchmark: BenchmarkResult) -> Table:
    rows = [
        [label, *_cells(benchmark.metrics[key]), better]
        for key, (label, better) in _METRICS.items()
        if key in benchmark.metrics
    ]
    notes = []
    if benchmark.missing:
        notes.append(f"No overall figures, for want of {counted(len(benchmark.missing), 'condition')}.")
    if benchmark.normaliser and benchmark.corruptions:
        notes.append(f"CE and mCE are normalised by {benchmark.normaliser}.")
    if "mean_error" in benchmark.metrics and benchmark.clean is None:
        gains = "retention and relative mCE" if benchmark.normaliser else "retention"
        notes.append(f"Add the {BENCHMARKS[name].clean} set for {gains}.")
    notes += benchmark.assumptions or []
    return Table(_title(name, benchmark), ["Metric", "Value", "95% interval", "Better"], rows, notes)


def breakdown_tables(name: str, benchmark: BenchmarkResult) -> list[Table]:
    def table(part: str, kind: str, entries: dict[str, Breakdown]) -> Table:
        rows = [
            [label, *_cells(entry.error), *(_cells(entry.ce) if entry.ce else [])]
            for label, entry in entries.items()
        ]
        columns = [kind, "Error", "95% interval", *(["CE", "95% interval"] if benchmark.normaliser else [])]
        return Table(_title(name, benchmark, part), columns, rows, [])

    groups = {label: entry for label, entry in benchmark.groups.items() if label != EXTRA_GROUP}
    scored = {label: entry for label, entry in benchmark.corruptions.items() if entry.group != EXTRA_GROUP}
    extra = {label: entry for label, entry in benchmark.corruptions.items() if entry.group == EXTRA_GROUP}
    if EXTRA_GROUP in benchmark.groups:
        extra["their mean"] = benchmark.groups[EXTRA_GROUP]
    tables = [
        table(" by group", "Group", groups),
        table(" by corruption", "Corruption", scored),
        table(f" extras, not in {'mCE' if benchmark.normaliser else 'the mean error'}", "Corruption", extra),
    ]
    return [table for table in tables if table.rows]


def severity_table(name: str, benchmark: BenchmarkResult) -> Table | None:
    cells: dict[str, dict[int | None, str]] = {}
    for condition in benchmark.conditions:
        if condition.corruption:
            top1 = 100 * condition.correct / condition.images
            cells.setdefault(condition.corruption, {})[condition.severity] = f"{top1:.2f}"
    if not cells:
        return None
    severities = read_manifest(name).severities
    rows = [[label, *(found.get(level, "missing") for level in severities)] for label, found in cells.items()]
    return Table(
        _title(name, benchmark, " top-1 by severity"), ["Corruption", *map(str, severities)], rows, []
    )
