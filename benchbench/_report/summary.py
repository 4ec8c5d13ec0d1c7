"""The one-screen summary with which `eval` and `demo` end."""

import shlex
import shutil
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

from benchbench._core.text import counted, printable
from benchbench._metrics.comparability import images_of, protocol_of
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.document import Cell, Grid
from benchbench._report.formats import plain_console, print_cells
from benchbench._report.headlines import ARROWS, extent_of, overview_keys, short_title, titled, with_arrow
from benchbench._report.reading_notes import reading_notes, said_once
from benchbench._report.tables import assumptions_of, describe_model, interval_of, warnings_of
from benchbench._report.weakest import Weakest, weakest_parts
from benchbench._results.files import PAGE_FILE
from benchbench._results.schema import BenchmarkResult

_LEGEND = "Figures are in percent, with 95% intervals."
_WIDTH_OF_A_LOG = 100
_MIN_WIDTH = 40
_WEAKEST = 3
_MAX_PATHS = 4
_INDENT = "  "


def print_summary(results: Sequence[Result], logged: Collection[str] = ()) -> None:
    """Print the summary of one run, or one table of several, on standard output.

    `logged` holds the messages that the run has put on standard error. The warnings and assumptions among
    them are counted, and any others are printed in full.
    """
    if not results:
        return
    console = plain_console()
    console.width = max(shutil.get_terminal_size((_WIDTH_OF_A_LOG, 0)).columns, _MIN_WIDTH)
    if len(results) == 1:
        _print_run(console, results[0])
        notes = [_LEGEND]
    else:
        print_cells(console, _table(results))
        _print(console, _coverage(results))
        notes = [_LEGEND, ARROWS, *_differences(results)]
    _print(console, [*notes, *reading_notes(results), *_geometry(results)], style="dim")
    _print_ending(console, results, logged)


def _print(console: Console, phrases: Iterable[str], *, style: str = "", indent: str = "") -> None:
    """Print phrases with spaces between them, and break one only if it is longer than a line.

    Every line but the first starts with `indent`.
    """
    lines: list[str] = []
    for phrase in map(printable, phrases):
        if lines and cell_len(f"{lines[-1]} {phrase}") <= console.width:
            lines[-1] += f" {phrase}"
            continue
        lines += textwrap.wrap(
            phrase,
            console.width,
            initial_indent=indent if lines else "",
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    for line in lines:
        console.print(line, style=style or None, soft_wrap=True)


def _listed(items: Sequence[str], separator: str = ",", end: str = "") -> list[str]:
    return [item + separator for item in items[:-1]] + [items[-1] + end]


def _print_run(console: Console, result: Result) -> None:
    console.print(printable(f"{result.name}: {describe_model(result)}"), style="bold", soft_wrap=True)
    titles = {name: printable(short_title(name, item)) for name, item in result.benchmarks.items()}
    width = max(map(cell_len, titles.values()), default=0) + 1
    for name, benchmark in result.benchmarks.items():
        phrases = [*_listed(_figures(name, benchmark), end=";"), extent_of(benchmark)]
        padded = titles[name] + " " * (width - cell_len(titles[name]))
        _print(console, [f"{padded} {phrases[0]}", *phrases[1:]], indent=" " * (width + 1))
    for weakest in weakest_parts(result, _WEAKEST):
        _print(
            console,
            [f"Weakest {weakest.kinds}, {titles[weakest.benchmark]} top-1:", *_parts(weakest)],
            indent=_INDENT,
        )


def _figures(name: str, benchmark: BenchmarkResult) -> list[str]:
    if benchmark.missing:
        return [f"no figures, as the data lacks {counted(len(benchmark.missing), 'condition')}"]
    found, phrases = figures_of(benchmark), []
    for key in overview_keys(name, [benchmark]):
        label, figure = metric_of(key, benchmark).label, found.get(key)
        phrases.append(f"{label} {figure.value:.2f} ({interval_of(figure)})" if figure else f"no {label}")
    return phrases


def _parts(weakest: Weakest) -> list[str]:
    phrases = [
        f"{name} at {top1.value:.1f}" + (f" ({counted(images, 'image')})" if images else "")
        for name, top1, images in weakest.parts
    ]
    return _listed(phrases + ([f"{weakest.ties:,} more as low"] if weakest.ties else []))


def _runs_by_benchmark(results: Sequence[Result]) -> dict[str, list[Result]]:
    names = dict.fromkeys(name for result in results for name in result.benchmarks)
    return {name: [result for result in results if name in result.benchmarks] for name in names}


def _table(results: Sequence[Result]) -> Grid:
    uses = Counter(result.name for result in results)
    header = [Cell("Model")]
    rows = [[Cell(result.name if uses[result.name] == 1 else result.path.name)] for result in results]
    for name, runs in _runs_by_benchmark(results).items():
        benchmarks = [run.benchmarks[name] for run in runs]
        is_alike = len({benchmark.coverage for benchmark in benchmarks}) == 1
        for key in overview_keys(name, benchmarks):
            label = titled(name, benchmarks[0], with_arrow(metric_of(key, *benchmarks)))
            header.append(Cell(label, benchmarks[0].coverage if is_alike else ""))
            for row, result in zip(rows, results, strict=True):
                row.append(_cell(result.benchmarks.get(name), key, with_coverage=not is_alike))
    return Grid("", header, rows, [])


def _cell(benchmark: BenchmarkResult | None, key: str, *, with_coverage: bool) -> Cell:
    if not benchmark:
        return Cell("not run")
    figure = figures_of(benchmark).get(key)
    details = [*([interval_of(figure)] if figure else []), *([benchmark.coverage] if with_coverage else [])]
    return Cell(f"{figure.value:.2f}" if figure else "none", "; ".join(details))


def _coverage(results: Sequence[Result]) -> list[str]:
    phrases = []
    for name, runs in _runs_by_benchmark(results).items():
        names: dict[str, list[str]] = {}
        for run in runs:
            names.setdefault(extent_of(run.benchmarks[name]), []).append(run.name)
        title = short_title(name, runs[0].benchmarks[name])
        for extent, alike in names.items():
            phrases.append(f"{title}{' of ' + ', '.join(alike) if len(names) > 1 else ''}: {extent}.")
    return phrases


def _differences(results: Sequence[Result]) -> list[str]:
    """Return a sentence for the benchmarks whose figures stand in one column and yet do not compare."""
    notes = []
    for name, (first, *others) in _runs_by_benchmark(results).items():
        ours, theirs = protocol_of(first, name), [protocol_of(run, name) for run in others]
        differing = [key for key in ours if any(other[key] != ours[key] for other in theirs)]
        if len({images_of(run.benchmarks[name]) for run in (first, *others)}) > 1:
            differing.append("images")
        if differing:
            text = f"The runs differ in {' and '.join(differing)}, so their figures do not compare directly."
            notes.append((short_title(name, first.benchmarks[name]), text))
    return said_once(notes)


def _geometry(results: Sequence[Result]) -> list[str]:
    """Return each rule for resizing with its benchmarks. The first needs none if it holds for all others."""
    titles: dict[str, dict[str, None]] = {}
    for result in results:
        for name, benchmark in result.benchmarks.items():
            for rule in benchmark.geometry:
                titles.setdefault(rule, {})[short_title(name, benchmark)] = None
    if not titles:
        return []
    (first, named), *others = titles.items()
    if any(named.keys() & rest.keys() for _, rest in others):
        first = f"for {', '.join(named)}, {first}"
    return _listed(
        [f"Geometry: {first}", *(f"for {', '.join(rest)}, {rule}" for rule, rest in others)], ";", "."
    )


def _print_unlogged(
    console: Console, kind: str, notes: list[tuple[str, str]], logged: Collection[str]
) -> int:
    """Print those of the (subject, text) pairs that were not logged, and return how many texts were."""
    above = {text for _, text in notes if any(message.endswith(text) for message in logged)}
    for line in said_once([(subject, text) for subject, text in notes if text not in above]):
        _print(console, [f"{kind}: {line}"], style="yellow", indent=_INDENT)
    return len(above)


def _print_ending(console: Console, results: Sequence[Result], logged: Collection[str]) -> None:
    """Print or count the assumptions and warnings, and say where the reports are."""
    assumptions = [(run.name, text) for run in results for text in assumptions_of(run, run.benchmarks)]
    warnings = [
        (f"{run.name} on {name}" if name and len(results) > 1 else name or run.name, text)
        for run in results
        for name, text in warnings_of(run)
    ]
    assumed = _print_unlogged(console, "Assumption", assumptions, logged)
    if warned := _print_unlogged(console, "Warning", warnings, logged):
        _print(console, [f"Mind the {counted(warned, 'warning')} above, on standard error."], style="yellow")
    hint = (f"{counted(assumed, 'assumption')} above; " if assumed else "") + "--details prints more"
    paths = [f"Report: {_short(result.path / PAGE_FILE)}" for result in results]
    if len(paths) > _MAX_PATHS and len({result.path.parent for result in results}) == 1:
        paths = [f"Reports: {PAGE_FILE} in each run's folder, under {_short(results[0].path.parent)}"]
    if len(results) > 1:
        paths.append(f"To test the differences: benchbench compare {_folders(results)}")
    # A path is never wrapped, so that it can be copied.
    for line in (*paths[:-1], f"{paths[-1]} ({hint})"):
        console.print(printable(line), soft_wrap=True)


def _folders(results: Sequence[Result]) -> str:
    """Return the runs as arguments of a command. A folder that holds just them stands for them."""
    paths, parent = {result.path for result in results}, results[0].path.parent
    is_whole = paths == {path for path in parent.iterdir() if path.is_dir()}
    return shlex.join(
        str(_short(path)) for path in ([parent] if is_whole else [item.path for item in results])
    )


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
