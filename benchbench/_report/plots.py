"""A benchmark's plot files: plots/BENCHMARK.png, .svg and .pdf, and .csv for its numbers."""

from functools import partial

from benchbench._benchmarks.display import Plot, SeverityPanels, describe_settings
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.text import printable
from benchbench._metrics.result import Result
from benchbench._report.csv_text import csv_text
from benchbench._report.tables import title_of
from benchbench._results.files import PLOT_KINDS, atomic_file, plot_path, write_text

# Drawing takes about a second, so each benchmark's latest plot is kept for later calls.
_LATEST: dict[str, tuple[object, dict[str, bytes]]] = {}


def write_plot(result: Result, name: str) -> None:
    """Write a benchmark's plot and its numbers. If it has none now, remove that of an earlier run."""
    benchmark = result.benchmarks[name]
    if not (plot := recorded_benchmark(name, benchmark).plot(benchmark)):
        for kind in PLOT_KINDS if benchmark.perturbation else ():
            plot_path(result.path, name, kind).unlink(missing_ok=True)
        return
    rows = plot.rows
    write_text(plot_path(result.path, name, "csv"), csv_text([rows[0], *(row.values() for row in rows)]))
    for kind, content in _drawn(result, name, plot).items():
        with atomic_file(plot_path(result.path, name, kind)) as stream:
            stream.write(content)


def _drawn(result: Result, name: str, plot: Plot) -> dict[str, bytes]:
    from benchbench._report import figures

    benchmark = result.benchmarks[name]
    subject = ": error by severity" if isinstance(plot, SeverityPanels) else ""
    titles = [printable(result.name), title_of(name, benchmark, subject), describe_settings(benchmark)]
    if name not in _LATEST or _LATEST[name][0] != (plot, titles):
        _LATEST[name] = (plot, titles), figures.render(partial(figures.draw_plot, plot), titles)
    return _LATEST[name][1]
