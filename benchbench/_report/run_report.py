"""A run's report as one document, for report.md, report.html and the terminal."""

from collections.abc import Iterable, Iterator

from benchbench._benchmarks.display import (
    NOT_RELEASED,
    attack_of,
    attack_precision_note,
    display_of,
    plot_of,
    top1_of,
)
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted, printable
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.checks import is_top1_misleading
from benchbench._metrics.metrics import figures_of, metric_of, metrics_of
from benchbench._metrics.result import Result
from benchbench._report.document import Document, Headline, Picture, Section, Table
from benchbench._report.formats import as_html, as_markdown, plain_console, print_document
from benchbench._report.group_table import group_table
from benchbench._report.plots import caption_of, titles_of, write_plot
from benchbench._report.published import WELL_KNOWN_COLUMNS, against_well_known
from benchbench._report.summary import (
    WeakPart,
    class_findings,
    clean_set_hint,
    reading_notes,
    warnings_of,
    weakest_parts,
)
from benchbench._report.wording import (
    ARROWS,
    FEWEST_IMAGES,
    LEGEND,
    assumptions_of,
    cells,
    coverage_of,
    describe_model,
    describe_reruns,
    extent_of,
    figure_cell,
    figure_text,
    interval_text,
    metric_notes,
    overview_keys,
    said_once,
    short_title,
    subjects_by_text,
    subset_name,
    title_of,
    titled,
    units_of,
    with_arrow,
)
from benchbench._results.files import PAGE_FILE, REPORT_FILE, plot_path, write_text
from benchbench._results.schema import BenchmarkResult, Breakdown, MetricValue

_WEAKEST = 5
# The first benchmark is usually the clean set, and the second the main test of robustness.
_BENCHMARKS_WITH_CLASSES = 2
_INTERVAL = "95% interval"


def write_reports(result: Result, changed: Iterable[str]) -> None:
    """Write report.md and report.html into the run folder, and redraw the changed benchmarks' plots."""
    # Drawing takes seconds. If it is interrupted, the Markdown already has the new figures.
    write_text(result.path / REPORT_FILE, as_markdown(run_document(result)))
    for name in changed:
        write_plot(result, name)
    write_text(result.path / PAGE_FILE, as_html(run_document(result)))


def print_result(result: Result) -> None:
    """Print a run's main tables and the path of its folder on standard output."""
    console, document = plain_console(), run_document(result, brief=True)
    console.print(printable(document.title), style="bold", soft_wrap=True)
    print_document(console, document)
    console.print("\n" + printable(f"Run folder: {result.path}") + "\n", soft_wrap=True)


def run_document(result: Result, *, brief: bool = False) -> Document:
    """Return the report of a run. It includes the plots that the run folder holds, and draws none.

    The brief form is for the terminal. It has only the main tables, because the warnings and
    assumptions were logged during the run.
    """
    description = describe_model(result) + (f", {gmacs:.3g} GMACs." if (gmacs := result.model.gmacs) else ".")
    sections = [_benchmark_section(result, name, brief) for name in result.benchmarks]
    if brief:
        return Document(result.name, [description, LEGEND], sections, warnings=[], assumptions=[])
    assumptions, warnings = assumptions_of(result, result.benchmarks), warnings_of(result)
    pointer = f" They rest on {counted(len(assumptions), 'assumption')}, listed at the end."
    environments = [
        ", ".join(f"{key} {value}" for key, value in facts.items())
        for environment in result.environments
        for facts in (environment.versions, environment.hardware)
    ]
    return Document(
        title=result.name,
        lead=[description, *_retention(result)],
        headlines=list(_headlines(result)),
        headline_notes=[f"{LEGEND}{pointer if assumptions else ''} {ARROWS}", *reading_notes([result])],
        warnings=[
            *(text for name, text in warnings if not name),
            *said_once((short_title(name, result.benchmarks[name]), text) for name, text in warnings if name),
        ],
        opening=[*_weakest_section(result), _published_section(result)],
        sections=[
            *sections,
            Section("Model", facts=list(_model_facts(result))),
            Section("Software and hardware", facts=environments),
        ],
        assumptions=assumptions,
    )


def _retention(result: Result) -> list[str]:
    """Return a sentence on how much of its clean accuracy the model keeps, if any benchmark shows that."""
    kept = [
        f"{figure_text(figure.value, 1)}% on {short_title(name, item)} ({coverage_of(item)})"
        for name, item in result.benchmarks.items()
        if (figure := item.metrics.get("retention"))
    ]
    return [f"Of its clean accuracy, the model keeps {', '.join(kept)}."] if kept else []


def _headlines(result: Result) -> Iterator[Headline]:
    for name, benchmark in result.benchmarks.items():
        for key in overview_keys(name, [benchmark]):
            label = titled(name, benchmark, with_arrow(metric_of(key, benchmark)))
            cell = figure_cell(figures_of(benchmark).get(key))
            yield Headline(label, cell.text, list(filter(None, [cell.detail, extent_of(benchmark)])))


def _model_facts(result: Result) -> Iterator[str]:
    model = result.model
    order = ", then BGR order" if model.channels == "bgr" else ""
    yield f"Model: {describe_model(result)}"
    yield f"Weights: {model.weights}, SHA-256 of the tensors {model.sha256}"
    yield f"Normalisation: mean {model.mean}, std {model.std}{order}"
    if model.other_weights:
        yield model.which_weights()
    if result.precision.endswith("16") and any(map(attack_of, result.benchmarks.values())):
        yield attack_precision_note(result.precision)
    for name, benchmark in result.benchmarks.items():
        if reruns := describe_reruns(benchmark):
            yield f"{name}: {reruns}"
    yield from model.notes or ()


def _weakest_section(result: Result) -> list[Section]:
    """Return the section on the weakest conditions and classes, if any are weaker than the rest."""
    tables = []
    for weakest in weakest_parts(result, _WEAKEST, _BENCHMARKS_WITH_CLASSES):
        benchmark = result.benchmarks[weakest.benchmark]
        count = f"{len(weakest.parts)} of {weakest.among:,} {weakest.kinds}"
        note = f"Coverage: {extent_of(benchmark)}."
        note += " Each figure is the mean over severities." if weakest.kind == "corruption" else ""
        title = f"{short_title(weakest.benchmark, benchmark)}: {count}"
        tables.append(_parts_table(title, weakest.kind, weakest.parts, [note]))
    lead = "The lowest of many figures tend to be lower than the truth, most of all on few images."
    return [Section("Where it is weakest", tables, lead=[lead])] if tables else []


def _published_section(result: Result) -> Section:
    """Return the section that places a run among published models, or says why it cannot be placed."""
    columns, refusals = [], []
    for name, key in WELL_KNOWN_COLUMNS:
        if not (benchmark := result.benchmarks.get(name)):
            continue
        if reason := _why_unlike_published(result, name):
            refusals.append((short_title(name, benchmark), reason))
        elif key in benchmark.metrics:
            columns.append((name, key))
    lead = [
        f"No comparison on {' or '.join(titles)}: {reason}."
        for reason, titles in subjects_by_text(refusals).items()
    ]
    title, none = (
        "Against published models",
        "benchbench holds no published figures that compare with this run's benchmarks.",
    )
    if not columns:
        return Section(title, lead=lead or [none])
    verdicts, table = against_well_known(result, columns)
    return Section(title, [table], lead=verdicts + lead)


def _why_unlike_published(result: Result, name: str) -> str | None:
    """Return how a benchmark's run departs from those behind published figures, or None if it does not."""
    benchmark = result.benchmarks[name]
    definition = recorded_benchmark(name, benchmark)
    reasons = (
        (result.model.adaptation, "the model adapted to the test images, and the published ones did not"),
        (benchmark.missing, "the data lacks some conditions"),
        (benchmark.generated or benchmark.has_other_pixels, "its files are not the released ones"),
        (benchmark.class_subset, "the model has only some of the classes"),
        (benchmark.selection, "only some corruptions or severities ran"),
        (
            benchmark.subset,
            f"the model ran on {benchmark.subset and subset_name(benchmark.subset)}, not the whole set",
        ),
        (not benchmark.standard, "the input size, crop or decoder is not the standard one"),
        (benchmark.protocol != definition.protocol, "the run followed another version of the protocol"),
        (benchmark.coverage == "stopped early", "the gate stopped the run early, which biases the figures"),
        (
            benchmark.coverage not in ("full", "sample"),
            "a subset may be easier or harder than the whole set. Run all of it, or a planned sample",
        ),
        (benchmark.doubts or result.model.warnings, "a warning puts the figures in doubt"),
    )
    return next((reason for applies, reason in reasons if applies), None)


def _benchmark_section(result: Result, name: str, brief: bool) -> Section:
    benchmark = result.benchmarks[name]
    display, pictures = display_of(recorded_benchmark(name, benchmark)), []
    tables = [_metrics_table(name, benchmark, brief), *_breakdown_tables(name, benchmark)]
    if benchmark.by_group:
        tables.append(group_table(name, benchmark, benchmark.by_group))
    # The table by severity is long. It is printed only to show which conditions are missing.
    if benchmark.missing or not brief:
        tables += _severity_tables(name, benchmark)
    if own := display.table(benchmark):
        rows = [cells(*labels, *_with_interval(figure)) for labels, figure in own.rows]
        title = title_of(name, benchmark, own.title_suffix)
        tables.append(Table(title, cells(*own.columns, _INTERVAL), rows, list(own.notes)))
    if not brief:
        tables += _class_tables(result, name)
        if plot_of(name, benchmark):
            svg = plot_path(result.path, name, "svg")
            files = {"svg": svg.read_bytes()} if svg.is_file() else {}
            pictures = [Picture(name, caption_of(titles_of(result, name, plot_of(name, benchmark))), files)]
    return Section(short_title(name, benchmark), tables, pictures)


def _with_interval(figure: MetricValue | None) -> list[str]:
    return [figure_text(figure.value), interval_text(figure)] if figure else []


def _metrics_table(name: str, benchmark: BenchmarkResult, brief: bool) -> Table:
    """Return the table of a benchmark's overall figures, with notes on any that are absent."""
    definition = recorded_benchmark(name, benchmark)
    rows = [
        cells(metric.label, *_with_interval(benchmark.metrics[key]), metric.better)
        for key, metric in metrics_of(benchmark).items()
        if key in benchmark.metrics and metric_of(key, benchmark).says_something(definition, benchmark)
    ]
    notes = []
    if is_top1_misleading(benchmark.metrics):
        notes.append("The classes are imbalanced: top-1 weights them by size, and balanced accuracy equally.")
    if benchmark.missing:
        notes.append(f"No overall figures: the data lacks {counted(len(benchmark.missing), 'condition')}.")
    if benchmark.normaliser and benchmark.corruptions:
        notes.append(f"CE and mCE are normalised by {benchmark.normaliser}.")
    notes += clean_set_hint(name, benchmark) + display_of(definition).notes(benchmark)
    notes += metric_notes(name, benchmark, metrics_of(benchmark)) + units_of(benchmark)
    notes += [NOT_RELEASED] if benchmark.generated else []
    geometry = f"Geometry: {'; '.join(benchmark.geometry)}."
    notes += (
        [*(benchmark.assumptions or ()), geometry]
        if brief
        else [f"Protocol {benchmark.protocol}. {geometry}"]
    )
    return Table(title_of(name, benchmark), cells("Metric", "Value", _INTERVAL, "Better"), rows, notes)


def _breakdown_tables(name: str, benchmark: BenchmarkResult) -> list[Table]:
    """Return the tables of error and CE by group, by corruption and for the extra corruptions."""

    def table(part: str, kind: str, entries: dict[str, Breakdown]) -> Table:
        header = cells(kind, "Error", _INTERVAL, *(["CE", _INTERVAL] if benchmark.normaliser else []))
        rows = [
            cells(label, *_with_interval(entry.error), *_with_interval(entry.ce))
            for label, entry in entries.items()
        ]
        return Table(title_of(name, benchmark, part), header, rows)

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


def _severity_tables(name: str, benchmark: BenchmarkResult) -> list[Table]:
    """Return the table of top-1 for each corruption and severity, if the benchmark has corruptions."""
    top1: dict[str, dict[int | None, str]] = {}
    for item in benchmark.conditions:
        if item.corruption:
            top1.setdefault(item.corruption, {})[item.severity] = figure_text(top1_of(item).value)
    if not top1:
        return []
    levels = recorded_benchmark(name, benchmark).manifest.severities
    rows = [cells(label, *(found.get(level, "missing") for level in levels)) for label, found in top1.items()]
    return [
        Table(title_of(name, benchmark, " top-1 by severity"), cells("Corruption", *map(str, levels)), rows)
    ]


def _parts_table(title: str, kind: str, parts: list[WeakPart], notes: list[str]) -> Table:
    header = cells(kind.capitalize(), *(["Images"] if parts[0].images else []), "Top-1", _INTERVAL)
    rows = [
        cells(name, *([f"{images:,}"] if images else []), *_with_interval(top1))
        for name, top1, images in parts
    ]
    return Table(title, header, rows, notes)


def _class_tables(result: Result, name: str) -> Iterator[Table]:
    """Yield a benchmark's table by class and its table of confusions, or a note on why there are none."""
    benchmark = result.benchmarks[name]
    title = title_of(name, benchmark, " by class")
    if not (found := class_findings(result, name)):
        if "top1" in benchmark.metrics:
            note = (
                "There are no figures by class, because the rows behind this result are not in predictions/."
            )
            yield Table(title, [], [], [note])
        return
    if found.weakest:
        small = f", leaving out those of fewer than {FEWEST_IMAGES} images" if found.has_small_classes else ""
        note = (
            f"These are the weakest {len(found.weakest)} of {found.classes:,} classes{small}. In Python, "
            f'load_result(RUN).per_class("{name}") gives them all.'
        )
        yield _parts_table(
            title, "class", found.weakest, [note] if found.classes > len(found.weakest) else []
        )
    if found.confusions:
        is_repeated = len(benchmark.conditions) > 1
        header = cells("Class → prediction", "Times", "Share", *(["Images"] if is_repeated else []))
        rows = [
            cells(f"{label} → {taken}", f"{times:,}", figure_text(share), f"{images:,}")[: len(header)]
            for label, taken, times, share, images in found.confusions
        ]
        note = "The share is in percent of all predictions for that class's images."
        note += " An image counts once under each condition." if is_repeated else ""
        yield Table(title_of(name, benchmark, ", commonest confusions"), header, rows, [note])
