"""A result as tables of plain text, which any output format can render."""

from collections.abc import Collection
from dataclasses import dataclass

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.display import (
    NOT_RELEASED,
    attack_of,
    attack_precision_note,
    describe_attack,
)
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.sizes import size_text
from benchbench._core.text import counted
from benchbench._manifests import EXTRA_GROUP, Manifest
from benchbench._metrics.checks import is_top1_misleading
from benchbench._metrics.metrics import metrics_of
from benchbench._metrics.result import Result
from benchbench._results.schema import BenchmarkResult, Breakdown, MetricValue, Subset

LEGEND = "Figures are in percent, with 95% intervals over source images."
IMBALANCED = "The classes are imbalanced: top-1 weights them by size, and balanced accuracy equally."

_LISTS = {"robustbench": "RobustBench's list"}


@dataclass(frozen=True)
class Table:
    """A title, column headings, rows of text and the notes that go under them."""

    title: str
    columns: list[str]
    rows: list[list[str]]
    """The rows of text. A table without any is still shown, for its title and notes."""
    notes: list[str]


def _cells(metric: MetricValue) -> list[str]:
    return [f"{metric.value:.2f}", interval_of(metric)]


def interval_of(metric: MetricValue) -> str:
    """Return a figure's 95% interval as text, such as "40.93 to 92.85"."""
    return f"{metric.low:.2f} to {metric.high:.2f}"


def manifest_of(name: str, benchmark: BenchmarkResult) -> Manifest:
    """Return the manifest of the benchmark that a stored result belongs to."""
    return recorded_benchmark(name, benchmark).manifest


def list_of(subset: Subset) -> str:
    """Return the name of a subset's image list, saying so if it is not the published one."""
    listed = _LISTS.get(subset.name, f"the {subset.name} list")
    return listed if subset.official else f"an unofficial stand-in for {listed}"


def title_of(name: str, benchmark: BenchmarkResult, part: str = "") -> str:
    """Return a table's title: the benchmark, its coverage and anything non-standard about the run.

    `part` goes after the benchmark's name, as in " by group".
    """
    manifest = manifest_of(name, benchmark)
    extent = counted(benchmark.images, "image")
    if manifest.images:
        extent = f"{benchmark.images:,} of {manifest.images:,} images"
    if benchmark.subset:
        extent += f", {list_of(benchmark.subset)}"
    if benchmark.selection:
        extent += f", only {benchmark.selection}"
    if sample := benchmark.sample:
        extent += f", {sample.passes:,} {'pass' if sample.passes == 1 else 'passes'} with seed {sample.seed}"
    if manifest.variants:
        part = f" {benchmark.variant or 'of unstated variant'}{part}"
    protocol = ", non-standard preprocessing" if benchmark.is_non_standard else ""
    title = f"Generated stand-in for {manifest.title}" if benchmark.generated else manifest.title
    if attack := attack_of(benchmark):
        protocol += f"; {describe_attack(attack)}"
    return f"{title}{part} ({benchmark.coverage}, {extent}{protocol})"


def describe_model(result: Result) -> str:
    """Return the model's architecture, parameter count, input size and precision as one line."""
    model = result.model
    shape = f"{size_text(model.input_size)} px{' grey' if model.channels == 'grey' else ''}"
    return f"{model.arch}, {counted(model.parameters, 'parameter')}, {shape}, {result.precision}"


def describe_reruns(benchmark: BenchmarkResult) -> str | None:
    """Return how a benchmark's rows in fp16 were checked, if it has any."""
    if not (audit := benchmark.audit) or not audit.fp16_rows or audit.failed:
        return None
    rerun = f"{audit.rerun:,} ({audit.rerun / audit.fp16_rows:.1%}) rerun in fp32"
    return f"{counted(audit.fp16_rows, 'row')} in fp16, {rerun}, and {audit.audited:,} audited"


def model_facts(result: Result) -> list[str]:
    """Return the lines of a report that describe the model, its weights and its normalisation."""
    model, has_attacks = result.model, any(map(attack_of, result.benchmarks.values()))
    return [
        f"Model: {describe_model(result)}",
        f"Weights: {model.weights}, SHA-256 of the tensors {model.sha256}",
        f"Normalisation: mean {model.mean}, std {model.std}"
        + (", then BGR order" if model.channels == "bgr" else ""),
        *([model.which_weights()] if model.other_weights else []),
        *(
            [attack_precision_note(result.precision)]
            if has_attacks and result.precision.endswith("16")
            else []
        ),
        *(f"{name}: {text}" for name, item in result.benchmarks.items() if (text := describe_reruns(item))),
    ]


def assumptions_of(result: Result, names: Collection[str]) -> list[str]:
    """Return what was assumed about the model and about the data of the named benchmarks."""
    of_data = [
        text for name, item in result.benchmarks.items() if name in names for text in item.assumptions or ()
    ]
    return list(dict.fromkeys(result.model.assumptions + of_data))


def warnings_of(result: Result) -> list[tuple[str, str]]:
    """Return each warning of a run after the name of its benchmark, which is empty if it is the model's."""
    of_devices = [text for environment in result.environments for text in environment.warnings or ()]
    return [
        *(("", text) for text in dict.fromkeys([*(result.model.warnings or ()), *of_devices])),
        *((name, text) for name, item in result.benchmarks.items() for text in item.warnings),
    ]


def environment_facts(result: Result) -> list[str]:
    """Return the lines of a report that list library versions and hardware."""
    return [
        ", ".join(f"{key} {value}" for key, value in facts.items())
        for environment in result.environments
        for facts in (environment.versions, environment.hardware)
    ]


def describe_protocol(benchmark: BenchmarkResult) -> str:
    """Return a line that gives the protocol version and how images were resized and cropped."""
    return f"Protocol {benchmark.protocol}. Geometry: {'; '.join(benchmark.geometry)}."


def metrics_table(name: str, benchmark: BenchmarkResult) -> Table:
    """Return the table of a benchmark's overall figures, with notes on any that are absent."""
    definition = recorded_benchmark(name, benchmark)
    rows = [
        [metric.label, *_cells(benchmark.metrics[key]), metric.better]
        for key, metric in metrics_of(benchmark).items()
        if key in benchmark.metrics and _says_something(key, definition, benchmark)
    ]
    notes = [IMBALANCED] if is_top1_misleading(benchmark.metrics) else []
    if benchmark.missing:
        notes.append(f"No overall figures: the data lacks {counted(len(benchmark.missing), 'condition')}.")
    if benchmark.normaliser and benchmark.corruptions:
        notes.append(f"CE and mCE are normalised by {benchmark.normaliser}.")
    notes += clean_set_hint(name, benchmark)
    notes += (
        definition.notes(benchmark) + metric_notes(name, benchmark, definition.metrics) + units_of(benchmark)
    )
    notes += [NOT_RELEASED] if benchmark.generated else []
    notes += benchmark.assumptions or []
    return Table(title_of(name, benchmark), ["Metric", "Value", "95% interval", "Better"], rows, notes)


def clean_set_hint(name: str, benchmark: BenchmarkResult) -> list[str]:
    """Return how to get retention, if the benchmark could have it and used no clean rows."""
    definition = recorded_benchmark(name, benchmark)
    if not (benchmark.metrics and "retention" in definition.metrics and benchmark.clean is None):
        return []
    gains = "retention and relative mCE" if benchmark.normaliser else "retention"
    return [f"For {gains}, run it together with the {definition.clean} set."]


def metric_notes(name: str, benchmark: BenchmarkResult, keys: Collection[str]) -> list[str]:
    """Return what must be said about these figures, and the reason for each one that is withheld."""
    definition, withheld = recorded_benchmark(name, benchmark), benchmark.withheld or {}
    notes = (
        metric.note(definition, benchmark) if key in benchmark.metrics else withheld.get(key)
        for key, metric in metrics_of(benchmark).items()
        if key in keys
    )
    return list(filter(None, notes))


def _says_something(key: str, definition: Benchmark, benchmark: BenchmarkResult) -> bool:
    """Return False for top-5 of five classes or fewer, and for an official set's second copy of top-1."""
    if key == "top5":
        return len(definition.shown_classes) > 5
    if key == "balanced_accuracy" and not definition.own_classes:
        return benchmark.metrics[key].value != benchmark.metrics["top1"].value
    return True


def detail_tables(name: str, benchmark: BenchmarkResult) -> list[Table]:
    """Return the tables that break a benchmark down by corruption, severity or another condition."""
    tables = (
        *breakdown_tables(name, benchmark),
        severity_table(name, benchmark),
        _own_table(name, benchmark),
    )
    return [table for table in tables if table]


def breakdown_tables(name: str, benchmark: BenchmarkResult) -> list[Table]:
    """Return the tables of error and CE by group, by corruption and for the extra corruptions."""

    def table(part: str, kind: str, entries: dict[str, Breakdown]) -> Table:
        rows = [
            [label, *_cells(entry.error), *(_cells(entry.ce) if entry.ce else [])]
            for label, entry in entries.items()
        ]
        columns = [kind, "Error", "95% interval", *(["CE", "95% interval"] if benchmark.normaliser else [])]
        return Table(title_of(name, benchmark, part), columns, rows, [])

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
    """Return top-1 for each corruption and severity, or None if the benchmark has no corruptions."""
    cells: dict[str, dict[int | None, str]] = {}
    for condition in benchmark.conditions:
        if condition.corruption:
            top1 = 100 * condition.correct / condition.images
            cells.setdefault(condition.corruption, {})[condition.severity] = f"{top1:.2f}"
    if not cells:
        return None
    severities = manifest_of(name, benchmark).severities
    rows = [[label, *(found.get(level, "missing") for level in severities)] for label, found in cells.items()]
    return Table(
        title_of(name, benchmark, " top-1 by severity"), ["Corruption", *map(str, severities)], rows, []
    )


def _own_table(name: str, benchmark: BenchmarkResult) -> Table | None:
    """Return the table that the benchmark's class defines, if it has one."""
    if not (own := recorded_benchmark(name, benchmark).table(benchmark)):
        return None
    rows = [[*labels, *_cells(figure)] for labels, figure in own.rows]
    title = title_of(name, benchmark, own.title_suffix)
    return Table(title, [*own.columns, "95% interval"], rows, list(own.notes))


def units_of(benchmark: BenchmarkResult, *, only_headline: bool = False) -> list[str]:
    """Return a sentence for each plug-in metric that is not in percent."""
    records = (
        item for item in (benchmark.plugin_metrics or {}).values() if item.headline or not only_headline
    )
    return [f"The metric '{record.label}' is not in percent." for record in records if not record.percent]
