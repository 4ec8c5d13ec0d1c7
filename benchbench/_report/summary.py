"""The gist of a run: its headline figures, its weakest parts, and the one screen with which `eval` ends."""

import shlex
import shutil
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.cells import cell_len
from rich.console import Console

from benchbench._benchmarks.base import CONDITION_FIELDS, Condition
from benchbench._benchmarks.display import NOT_RELEASED, attack_of, display_of, top1_of
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import counted, printable
from benchbench._data.labels.class_names import class_name
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.base import Outcomes
from benchbench._metrics.comparability import differences
from benchbench._metrics.groups import WorstGroup, describe_worst
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.document import Cell, Table
from benchbench._report.formats import plain_console, print_lines, table_lines
from benchbench._report.group_table import highest_ratios
from benchbench._report.wording import (
    ARROWS,
    FEWEST_IMAGES,
    ROUNDING,
    adaptation_notes,
    assumptions_of,
    describe_model,
    extent_of,
    figure_cell,
    figure_text,
    interval_text,
    metric_notes,
    overview_keys,
    retention_in_words,
    said_once,
    short_title,
    subjects_by_text,
    titled,
    units_of,
    with_arrow,
)
from benchbench._results.files import PAGE_FILE, predictions_path
from benchbench._results.schema import BenchmarkResult, MetricValue

_MAX_CLASSES = 20
_MAX_CONFUSIONS = 10
_MAX_CACHED = 512
_COLUMNS = ("image", *CONDITION_FIELDS, "label", "prediction", "rank")

_LEGEND = "Figures are in percent, with 95% intervals."
_WIDTH_OF_A_LOG = 100
_MIN_WIDTH = 40
_WEAKEST = 3
_MAX_PATHS = 4
_INDENT = "  "


# Where the model is weakest


class WeakPart(NamedTuple):
    """One class, corruption or condition of a benchmark, with its top-1."""

    name: str
    top1: MetricValue
    images: int | None = None


class Weakest(NamedTuple):
    """The parts of one benchmark that have the lowest top-1, in rising order."""

    benchmark: str
    kind: str
    """What one part is: a corruption, a condition or a class."""
    parts: list[WeakPart]
    among: int

    @property
    def kinds(self) -> str:
        """The plural of `kind`."""
        return self.kind + ("es" if self.kind.endswith("s") else "s")


class Confusion(NamedTuple):
    """A count of the predictions that took one class for another."""

    label: str
    prediction: str
    times: int
    share: float
    """The percentage of the label's rows."""
    images: int
    """The source images among them, each of which may count under several conditions."""


class ClassFindings(NamedTuple):
    """What reports say about a benchmark's classes. Its size does not grow with their number."""

    weakest: list[WeakPart]
    """The lowest of the classes that have enough images and some error. Among equals, the larger is first."""
    classes: int
    has_small_classes: bool
    confusions: list[Confusion]


# Reports are rewritten after every benchmark, and a full corruption set has millions of rows.
_CACHE: dict[tuple[object, ...], tuple[BenchmarkResult, ClassFindings]] = {}


def weakest_parts(result: Result, limit: int, with_classes: int = 1) -> list[Weakest]:
    """Return up to `limit` of the weakest conditions of each benchmark, and then of the weakest classes.

    Classes are given for the first `with_classes` benchmarks that have them. A part that does as well as the
    whole benchmark is never called weak, although it may be the lowest of those that have enough images.
    """

    def lowest(name: str, parts: list[WeakPart]) -> list[WeakPart]:
        rising = sorted(parts, key=lambda part: part.top1.value)[:limit]
        whole = result.benchmarks[name].metrics
        return [part for part in rising if part.top1.value < whole["top1"].value - ROUNDING]

    found = []
    for name, benchmark in result.benchmarks.items():
        kind, parts = _conditions(benchmark)
        found.append(Weakest(name, kind, lowest(name, parts), len(parts)))
    by_class = ((name, item) for name in result.benchmarks if (item := class_findings(result, name)))
    for name, item in islice(by_class, with_classes):
        found.append(Weakest(name, "class", lowest(name, item.weakest), item.classes))
    return [item for item in found if item.parts]


def _conditions(benchmark: BenchmarkResult) -> tuple[str, list[WeakPart]]:
    # An incomplete set may lack its hardest conditions, and each eps of an attack is a headline already.
    if "top1" not in benchmark.metrics or attack_of(benchmark) or benchmark.images < FEWEST_IMAGES:
        return "condition", []
    scored = {name: item.error for name, item in benchmark.corruptions.items() if item.group != EXTRA_GROUP}
    if len(scored) > 1:
        rows = {
            name: sum(item.images for item in benchmark.conditions if item.corruption == name)
            for name in scored
        }
        return "corruption", [
            WeakPart(name, MetricValue(value=100 - error.value, low=100 - error.high, high=100 - error.low))
            for name, error in scored.items()
            if rows[name] >= FEWEST_IMAGES
        ]
    large = [item for item in benchmark.conditions if item.images >= FEWEST_IMAGES]
    return "condition", [WeakPart(Condition.of(item).key, top1_of(item)) for item in large]


def class_findings(result: Result, name: str) -> ClassFindings | None:
    """Return a benchmark's findings, or None if it has no top-1 or the rows behind it cannot be read."""
    benchmark = result.benchmarks[name]
    if "top1" not in benchmark.metrics:
        return None
    try:
        file = predictions_path(result.path, name)
        status = file.stat()
        key = file, result.identity, status.st_ino, status.st_mtime_ns, status.st_size
        if key not in _CACHE or _CACHE[key][0].conditions != benchmark.conditions:
            if not (found := _from_rows(result, name)):
                return None
            if len(_CACHE) >= _MAX_CACHED:
                del _CACHE[next(iter(_CACHE))]
            _CACHE[key] = benchmark, found
    except (BenchbenchError, OSError):
        return None
    return _CACHE[key][1]


def _from_rows(result: Result, name: str) -> ClassFindings | None:
    benchmark = result.benchmarks[name]
    outcomes = Outcomes.of(recorded_benchmark(name, benchmark), result._rows(name, _COLUMNS))
    # The same model on the same data can still leave other rows, as on another device.
    if outcomes.correct.sum() != sum(condition.correct for condition in benchmark.conditions):
        return None
    found, classes = outcomes.by_class, outcomes.benchmark.class_map.labels
    top1, is_large = [MetricValue.of(item, 100) for item in found.estimates], found.images >= FEWEST_IMAGES
    rising = np.lexsort((-found.images, found.rates))
    weak = [place for place in rising if is_large[place] and top1[place].value < 100]
    weakest = [
        WeakPart(class_name(classes[found.labels[place]]), top1[place], int(found.images[place]))
        for place in weak[:_MAX_CLASSES]
    ]
    return ClassFindings(weakest, len(top1), not is_large.all(), list(_confusions(outcomes)))


def _confusions(outcomes: Outcomes) -> Iterator[Confusion]:
    """Yield the commonest confusions of more than one image, over the conditions that top-1 averages."""
    classes, label = outcomes.benchmark.class_map.labels, outcomes.label
    kept, prediction = outcomes.required[outcomes.condition], np.asarray(outcomes.rows["prediction"])
    is_confused = kept & ~outcomes.correct & (prediction != label)
    pair = label[is_confused].astype(np.int64) * len(classes) + prediction[is_confused]
    pairs, times = np.unique(pair, return_counts=True)
    sources = len(outcomes.source_names)
    pair_of_each_image = np.unique(pair * sources + outcomes.source[is_confused]) // sources
    images, rows = np.unique(pair_of_each_image, return_counts=True)[1], np.bincount(label[kept])
    falling = np.argsort(-times, kind="stable")
    for place in falling[images[falling] > 1][:_MAX_CONFUSIONS]:
        true, taken = divmod(int(pairs[place]), len(classes))
        share = float(100 * times[place] / rows[true])
        yield Confusion(
            class_name(classes[true]),
            class_name(classes[taken]),
            int(times[place]),
            share,
            int(images[place]),
        )


# What must be said beside the headline figures


def reading_notes(results: Sequence[Result]) -> list[str]:
    """Return the definitions and caveats of the headline figures, and why any is withheld.

    Each is said once, after the benchmarks and the runs that it concerns.
    """
    definitions: list[str] = []
    notes = []
    normalisers = {item.normaliser for run in results for item in run.benchmarks.values() if item.normaliser}
    for name, runs in _runs_by_benchmark(results).items():
        benchmarks = [run.benchmarks[name] for run in runs]
        keys, title = overview_keys(name, benchmarks), short_title(name, benchmarks[0])
        for benchmark in benchmarks:
            shown = [key for key in keys if key in benchmark.metrics]
            if "retention" in shown:
                definitions.append(retention_in_words(benchmark))
            if "mce" in shown:
                where = f" on {title}" if len(normalisers) > 1 else ""
                definitions.append(f"mCE{where} is mean corruption error relative to {benchmark.normaliser}.")
            definitions += metric_notes(name, benchmark, shown) + units_of(benchmark, only_headline=True)
        caveats = ((run.name, text) for run in runs for text in _caveats(name, run.benchmarks[name]))
        for text, names in subjects_by_text(caveats).items():
            is_of_all = len(names) == len({run.name for run in runs})
            notes.append((title if is_of_all else f"{title} of {', '.join(names)}", text))
    # The shortest come first, so that they share a line in a terminal.
    return [*sorted(dict.fromkeys(definitions), key=len), *said_once(notes), *adaptation_notes(results)]


def _caveats(name: str, benchmark: BenchmarkResult) -> Iterator[str]:
    if caveat := display_of(recorded_benchmark(name, benchmark)).caveat(benchmark):
        yield caveat
    if benchmark.generated:
        yield NOT_RELEASED
    if benchmark.by_group and WorstGroup.name in benchmark.metrics:
        yield describe_worst(benchmark.by_group)
    yield from clean_set_hint(name, benchmark)
    yield from (benchmark.withheld or {}).values()


def clean_set_hint(name: str, benchmark: BenchmarkResult) -> list[str]:
    """Return how to get retention, if the benchmark could have it and used no clean rows."""
    definition = recorded_benchmark(name, benchmark)
    if not (benchmark.metrics and "retention" in definition.metrics and benchmark.clean is None):
        return []
    gains = "retention and relative mCE" if benchmark.normaliser else "retention"
    return [f"For {gains}, run it together with the {definition.clean} set."]


def warnings_of(result: Result) -> list[tuple[str, str]]:
    """Return each warning of a run after the name of its benchmark, which is empty if it is the model's."""
    of_devices = [text for environment in result.environments for text in environment.warnings or ()]
    return [
        *(("", text) for text in dict.fromkeys([*(result.model.warnings or ()), *of_devices])),
        *((name, text) for name, item in result.benchmarks.items() for text in item.warnings),
    ]


def _runs_by_benchmark(results: Sequence[Result]) -> dict[str, list[Result]]:
    names = dict.fromkeys(name for result in results for name in result.benchmarks)
    return {name: [result for result in results if name in result.benchmarks] for name in names}


# The terminal's summary


def print_summary(results: Sequence[Result], logged: Collection[str] = ()) -> None:
    """Print the summary of one run, or one table of several, on standard output.

    `logged` holds the messages that the run has put on standard error. The warnings and assumptions among
    them are counted, and any others are printed in full.
    """
    if not results:
        return
    console = _console()
    if len(results) == 1:
        print_headlines(results[0])
        notes = [_LEGEND]
    else:
        print_lines(console, table_lines(_table(results), console.width))
        _print(console, _coverage(results))
        notes = [_LEGEND, ARROWS, *_differences(results)]
    _print(console, [*notes, *reading_notes(results), *_geometry(results)], style="dim")
    _print_ending(console, results, logged)


def _console() -> Console:
    console = plain_console()
    console.width = max(shutil.get_terminal_size((_WIDTH_OF_A_LOG, 0)).columns, _MIN_WIDTH)
    return console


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


def print_headlines(result: Result) -> None:
    """Print a run's headline figures and its weakest parts."""
    console = _console()
    console.print(printable(f"{result.name}: {describe_model(result)}"), style="bold", soft_wrap=True)
    titles = {name: printable(short_title(name, item)) for name, item in result.benchmarks.items()}
    width = max(map(cell_len, titles.values()), default=0) + 1
    for name, benchmark in result.benchmarks.items():
        phrases = [*_listed(_figures(name, benchmark), end=";"), extent_of(benchmark)]
        padded = titles[name] + " " * (width - cell_len(titles[name]))
        _print(console, [f"{padded} {phrases[0]}", *phrases[1:]], indent=" " * (width + 1))
    for weakest in weakest_parts(result, _WEAKEST):
        parts = [
            f"{name} at {figure_text(top1.value, 1)}" + (f" ({counted(images, 'image')})" if images else "")
            for name, top1, images in weakest.parts
        ]
        lead = f"Weakest {weakest.kinds}, {titles[weakest.benchmark]} top-1:"
        _print(console, [lead, *_listed(parts)], indent=_INDENT)
    for name, benchmark in result.benchmarks.items():
        if benchmark.by_group and (ratios := highest_ratios(benchmark.by_group, _WEAKEST)):
            _print(
                console,
                [f"Highest ImageNet-X error ratios, {titles[name]}:", *_listed(ratios)],
                indent=_INDENT,
            )


def _figures(name: str, benchmark: BenchmarkResult) -> list[str]:
    if benchmark.missing:
        return [f"no figures, as the data lacks {counted(len(benchmark.missing), 'condition')}"]
    found, phrases = figures_of(benchmark), []
    for key in overview_keys(name, [benchmark]):
        label, figure = metric_of(key, benchmark).label, found.get(key)
        phrases.append(
            f"{label} {figure_text(figure.value)} ({interval_text(figure)})" if figure else f"no {label}"
        )
    return phrases


def _table(results: Sequence[Result]) -> Table:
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
    return Table("", header, rows)


def _cell(benchmark: BenchmarkResult | None, key: str, *, with_coverage: bool) -> Cell:
    if not benchmark:
        return Cell("not run")
    cell = figure_cell(figures_of(benchmark).get(key))
    return cell._replace(detail="; ".join(filter(None, [cell.detail, with_coverage * benchmark.coverage])))


def _coverage(results: Sequence[Result]) -> Iterator[str]:
    for name, runs in _runs_by_benchmark(results).items():
        names = subjects_by_text((run.name, extent_of(run.benchmarks[name])) for run in runs)
        title = short_title(name, runs[0].benchmarks[name])
        for extent, alike in names.items():
            yield f"{title}{' of ' + ', '.join(alike) if len(names) > 1 else ''}: {extent}."


def _differences(results: Sequence[Result]) -> list[str]:
    """Return a sentence for the benchmarks whose figures stand in one column and yet do not compare."""
    notes = []
    for name, runs in _runs_by_benchmark(results).items():
        if found := dict.fromkeys(
            what for one, other in combinations(runs, 2) for what in differences(one, other, name)
        ):
            text = f"The runs differ in {' and '.join(found)}, so their figures do not compare directly."
            notes.append((short_title(name, runs[0].benchmarks[name]), text))
    return said_once(notes)


def _geometry(results: Sequence[Result]) -> list[str]:
    """Return each rule for resizing with its benchmarks. The first needs none if it holds for all others."""
    titles = subjects_by_text(
        (short_title(name, benchmark), rule)
        for result in results
        for name, benchmark in result.benchmarks.items()
        for rule in benchmark.geometry
    )
    if not titles:
        return []
    (first, named), *others = titles.items()
    if any(set(named) & set(rest) for _, rest in others):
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
    hint = (
        f"{counted(assumed, 'assumption')} above; " if assumed else ""
    ) + f"{option('details', True)} prints more"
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
