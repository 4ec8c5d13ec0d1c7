"""A run's report as one document, for report.md, report.html and the terminal."""

from collections.abc import Iterable
from dataclasses import replace

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import counted, printable
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.breakdowns import class_grids, weakest_section
from benchbench._report.document import Card, Document, Grid, Picture, Section
from benchbench._report.formats import as_html, as_markdown, plain_console, print_document
from benchbench._report.headlines import (
    ARROWS,
    coverage_of,
    extent_of,
    overview_keys,
    short_title,
    titled,
    with_arrow,
)
from benchbench._report.plots import write_plot
from benchbench._report.reading_notes import reading_notes, said_once
from benchbench._report.standing import standing_section
from benchbench._report.tables import (
    LEGEND,
    assumptions_of,
    describe_model,
    describe_protocol,
    detail_tables,
    environment_facts,
    interval_of,
    metrics_table,
    model_facts,
    severity_table,
    title_of,
    warnings_of,
)
from benchbench._results.files import PAGE_FILE, REPORT_FILE, plot_path, write_text
from benchbench._results.schema import BenchmarkResult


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
    model, benchmarks = result.model, result.benchmarks.items()
    description = describe_model(result) + (f", {model.gmacs:.3g} GMACs." if model.gmacs else ".")
    sections = [_section(result, name, brief) for name in result.benchmarks]
    if brief:
        return Document(result.name, [description, LEGEND], sections, warnings=[], assumptions=[])
    assumptions = assumptions_of(result, result.benchmarks)
    warnings = list(warnings_of(result))
    pointer = [f"They rest on {counted(len(assumptions), 'assumption')}, listed at the end."]
    return Document(
        title=result.name,
        lead=[description, *_verdicts(result)],
        card_notes=[" ".join([LEGEND, *(pointer if assumptions else []), ARROWS]), *reading_notes([result])],
        opening=[*weakest_section(result), standing_section(result)],
        cards=[_card(name, item, key) for name, item in benchmarks for key in overview_keys(name, [item])],
        warnings=[
            *(text for name, text in warnings if not name),
            *said_once(
                [(short_title(name, result.benchmarks[name]), text) for name, text in warnings if name]
            ),
        ],
        assumptions=assumptions,
        sections=[
            *sections,
            Section("Model", facts=[*model_facts(result), *(model.notes or ())]),
            Section("Software and hardware", facts=environment_facts(result)),
        ],
    )


def _verdicts(result: Result) -> list[str]:
    """Return a sentence on how much of its clean accuracy the model keeps, if any benchmark shows that."""
    kept = [
        f"{figure.value:.1f}% on {short_title(name, item)} ({coverage_of(item)})"
        for name, item in result.benchmarks.items()
        if (figure := item.metrics.get("retention"))
    ]
    return [f"Of its clean accuracy, the model keeps {', '.join(kept)}."] if kept else []


def _card(name: str, benchmark: BenchmarkResult, key: str) -> Card:
    label = titled(name, benchmark, with_arrow(metric_of(key, benchmark)))
    extent = extent_of(benchmark)
    if metric := figures_of(benchmark).get(key):
        return Card(label, f"{metric.value:.2f}", [interval_of(metric), extent])
    return Card(label, "none", [extent])


def _section(result: Result, name: str, brief: bool) -> Section:
    benchmark = result.benchmarks[name]
    metrics, details = metrics_table(name, benchmark), detail_tables(name, benchmark)
    pictures, by_class = [], []
    if brief:
        # The table by severity is long. It is printed only to show which conditions are missing.
        hidden = None if benchmark.missing else severity_table(name, benchmark)
        details = [table for table in details if table != hidden]
        metrics = replace(metrics, notes=[*metrics.notes, f"Geometry: {'; '.join(benchmark.geometry)}."])
    else:
        notes = [note for note in metrics.notes if note not in (benchmark.assumptions or ())]
        metrics = replace(metrics, notes=[*notes, describe_protocol(benchmark)])
        by_class = class_grids(result, name)
        if recorded_benchmark(name, benchmark).plot(benchmark):
            svg = plot_path(result.path, name, "svg")
            files = {"svg": svg.read_bytes()} if svg.is_file() else {}
            pictures = [Picture(name, f"Plot of {title_of(name, benchmark)}", files)]
    return Section(short_title(name, benchmark), [*map(Grid.of, (metrics, *details)), *by_class], pictures)
