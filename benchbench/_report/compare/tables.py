"""A comparison's tables: each run's figures, the differences, and both by corruption."""

from collections.abc import Iterable, Iterator

from benchbench._benchmarks.display import NOT_RELEASED, describe_settings
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._metrics.result import Result
from benchbench._report.compare.definitions import definitions
from benchbench._report.compare.differences import Difference
from benchbench._report.compare.findings import Findings
from benchbench._report.compare.lineup import Lineup
from benchbench._report.document import BOLD_NOTE, Cell, Grid
from benchbench._report.headlines import coverage_of, overview_keys, titled, with_arrow
from benchbench._report.tables import (
    interval_of,
    manifest_of,
    metric_notes,
    title_of,
    units_of,
)
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.paired import Change

UNPAIRED, NARROWED, _CLEAR = "†", "‡", "*"
NARROWED_NOTE = f"{NARROWED} Computed on the rows that both runs have, so not the gap between their figures."
NO_DIFFERENCE = (
    "n/a: the runs cannot be compared. One of them lacks the figure, or a warning gives the reason."
)
CORRUPTION_HEADINGS = {"ce": "CE↓", "error": "error↓"}
_MAX_DECIMALS = 8
_KEYS = {
    _CLEAR: f"{_CLEAR} The interval excludes zero, with no correction for multiple comparisons.",
    NARROWED: NARROWED_NOTE,
    UNPAIRED: f"{UNPAIRED} Not paired with the first run, so it may not be comparable. See the warnings.",
}


def signed(value: float) -> str:
    """Return a number with its sign and two decimals, never as -0.00."""
    return f"{value:+z.2f}"


def paired_interval(change: Change) -> str:
    """Return the 95% interval of a paired difference as text.

    An interval that excludes zero gets as many decimals as it takes to show that.
    """
    low, high = change.interval()
    nearest = 1 if low <= 0 <= high else min(abs(low), abs(high))
    digits = next((digits for digits in range(2, _MAX_DECIMALS) if round(nearest, digits)), _MAX_DECIMALS)
    return f"{low:+z.{digits}f} to {high:+z.{digits}f}"


def _columns(findings: Findings) -> list[tuple[str, str]]:
    return [
        (name, key)
        for name in findings.benchmarks
        for key in overview_keys(name, [benchmark for _, benchmark in findings.having(name)])
    ]


def header(findings: Findings, name: str, key: str) -> Cell:
    """Return a figure's heading, with the coverage of the runs that have it."""
    coverage = coverage_of(*(benchmark for _, benchmark in findings.having(name)))
    return Cell(titled(name, findings.having(name)[0][1], with_arrow(findings.metric(name, key))), coverage)


def _with_coverage(cell: Cell, findings: Findings, run: Result, name: str) -> Cell:
    """Add the run's coverage to a cell if the runs differ in it, so that the header cannot give it."""
    if cell.detail and len({benchmark.coverage for _, benchmark in findings.having(name)}) > 1:
        return cell._replace(detail=f"{cell.detail}, {run.benchmarks[name].coverage}")
    return cell


def _figure(findings: Findings, run: Result, name: str, key: str) -> Cell:
    if not (benchmark := run.benchmarks.get(name)):
        return Cell("not run")
    if not (metric := figures_of(benchmark).get(key)):
        return Cell("incomplete" if benchmark.missing else "none")
    is_best = run.name in findings.best(name, key, highest=findings.metric(name, key).better == "higher")
    flag = UNPAIRED if findings.is_unpaired(run, name, key) else ""
    return Cell(f"{metric.value:.2f}{flag}", interval_of(metric), "best" if is_best else None)


def difference_cell(difference: Difference | None) -> Cell:
    """Return a difference with its interval and its marks."""
    if not difference:
        return Cell("n/a")
    flags = (_CLEAR if difference.verdict else "") + (NARROWED if difference.is_narrowed else "")
    return Cell(
        signed(difference.change.value) + flags, paired_interval(difference.change), difference.verdict
    )


def keys(rows: Iterable[list[Cell]]) -> list[str]:
    """Return the notes that explain the marks in these rows."""
    cells = [cell for row in rows for cell in row[1:]]
    bold = [BOLD_NOTE] if any(cell.mark == "best" for cell in cells) else []
    return bold + [note for flag, note in _KEYS.items() if any(flag in cell.text for cell in cells)]


def caveat_of(name: str, benchmark: BenchmarkResult) -> str:
    """Return what must be said wherever this result is compared, if anything."""
    return NOT_RELEASED if benchmark.generated else recorded_benchmark(name, benchmark).caveat


def what_ran(findings: Findings, name: str) -> Iterator[str]:
    """Yield notes on each run's images and settings. Runs that agree share one note."""
    runs_by_text: dict[str, list[str]] = {}
    for run, benchmark in findings.having(name):
        text = ", ".join(filter(None, (title_of(name, benchmark), describe_settings(benchmark)))) + "."
        text += f" CE and mCE are normalised by {benchmark.normaliser}." if benchmark.normaliser else ""
        caveat = caveat_of(name, benchmark)
        text = " ".join(filter(None, [text, caveat, *units_of(benchmark, only_headline=True)]))
        runs_by_text.setdefault(text, []).append(run.name)
    for text, runs in runs_by_text.items():
        yield text if len(runs_by_text) == 1 else f"{', '.join(runs)}: {text}"


def notes_on_metrics(findings: Findings, name: str) -> Iterator[str]:
    """Yield the notes on a benchmark's metrics, each once, after the names of the runs that it concerns."""
    runs_by_text: dict[str, list[str]] = {}
    for run, benchmark in findings.having(name):
        withheld = benchmark.withheld or {}
        for text in metric_notes(name, benchmark, [*overview_keys(name, [benchmark]), *withheld]):
            # A reason does not name its benchmark, since a run's own report shows it under that heading.
            said = f"{findings.title(name)}: {text}" if text in withheld.values() else text
            runs_by_text.setdefault(said, []).append(run.name)
    for text, runs in runs_by_text.items():
        yield text if len(runs) == len(findings.having(name)) else f"{', '.join(runs)}: {text}"


def overview(findings: Findings) -> Grid:
    """Return the table of each run's size, cost and own headline figures."""
    columns = _columns(findings)
    costs = [Cell("Run"), Cell("Params↓", "millions"), Cell("GMACs↓")]
    rows = [
        [
            Cell(run.name),
            Cell(f"{run.model.parameters / 1e6:{',.1f' if run.model.parameters >= 1e6 else '.2g'}}"),
            Cell(f"{gmacs:{',.2f' if gmacs >= 0.1 else '.2g'}}" if (gmacs := run.model.gmacs) else "unknown"),
            *(
                _with_coverage(_figure(findings, run, name, key), findings, run, name)
                for name, key in columns
            ),
        ]
        for run in findings.runs
    ]
    notes = keys(rows) + definitions(findings, columns)
    for name in findings.benchmarks:
        notes += [*what_ran(findings, name), *notes_on_metrics(findings, name)]
    return Grid(
        "Each run's own figures", costs + [header(findings, *column) for column in columns], rows, notes
    )


def differences(findings: Findings) -> Grid:
    """Return the table of each later run's headline figures minus the first run's."""
    columns = _columns(findings)
    rows = [
        [
            Cell(run.name),
            *(
                _with_coverage(difference_cell(findings.difference(run, name, key)), findings, run, name)
                for name, key in columns
            ),
        ]
        for run in findings.others
    ]
    notes = keys(rows)
    if any(not findings.difference(run, *column) for run in findings.others for column in columns):
        notes.append(NO_DIFFERENCE)
    return Grid(
        f"Each run minus {findings.first.name}, in points, with paired 95% intervals",
        [Cell("Run"), *(header(findings, *column) for column in columns)],
        rows,
        notes,
    )


def verdicts(lineup: Lineup) -> Iterator[str]:
    """Yield a sentence for each later row that says where it is better or worse than the first."""
    columns, (first, *others) = lineup.columns, lineup.entries
    for entry in others:
        said: dict[str | None, list[str]] = {"better": [], "worse": [], None: []}
        for name, key in columns:
            if (difference := lineup.difference(entry, name, key)) and (setup := entry.setup(name)):
                said[difference.verdict].append(titled(name, setup, difference.metric.label))
        parts = [
            f"{verdict or 'no clear difference'} on {', '.join(found)}"
            for verdict, found in said.items()
            if found
        ]
        if sum(map(len, said.values())) < len(columns):
            parts.append("not compared on the rest" if parts else "not compared")
        yield f"{entry.name} against {first.name}: {'; '.join(parts)}."


def corruption_rows(findings: Findings, name: str, kind: str) -> dict[str, str]:
    """Map each row's label to its figure's key: the corruptions, their groups, the mean, then the extras."""
    benchmarks = [benchmark for _, benchmark in findings.having(name)]
    facts = manifest_of(name, benchmarks[0]).corruptions
    groups = dict.fromkeys(item.group for item in facts.values() if item.group not in (None, EXTRA_GROUP))
    mean = "mce" if kind == "ce" else "mean_error"
    rows = {
        **{part: f"{part}.{kind}" for part, item in facts.items() if item.group != EXTRA_GROUP},
        **{f"all {group}": f"{group}.{kind}" for group in groups},
        metric_of(mean).label: mean,
        **{f"{part} (extra)": f"{part}.{kind}" for part, item in facts.items() if item.group == EXTRA_GROUP},
    }
    present = {key for benchmark in benchmarks for key in figures_of(benchmark)}
    return {label: key for label, key in rows.items() if key in present}


def corruption_kind(findings: Findings, name: str) -> str | None:
    """Return "ce" if every run has a normaliser, "error" if not, and None for a set without corruptions."""
    benchmarks = [benchmark for _, benchmark in findings.having(name)]
    if not any(benchmark.corruptions for benchmark in benchmarks):
        return None
    return "ce" if all(benchmark.normaliser for benchmark in benchmarks) else "error"


def by_corruption(findings: Findings, name: str) -> Grid | None:
    """Return each run's CE or error by corruption, or None if the benchmark has no corruptions."""
    if not (kind := corruption_kind(findings, name)):
        return None
    having, metric, parts = (
        findings.having(name),
        CORRUPTION_HEADINGS[kind],
        corruption_rows(findings, name, kind),
    )
    headings, rows = [Cell("Corruption")], [[Cell(label)] for label in parts]
    for run, benchmark in having:
        headings.append(Cell(f"{run.name} {metric}", coverage_of(benchmark)))
        for row, key in zip(rows, parts.values(), strict=True):
            row.append(_figure(findings, run, name, key)._replace(detail=""))
        if findings.pairing(run, name):
            headings.append(Cell(f"{run.name} minus {findings.first.name}, {metric}", "paired 95% interval"))
            for row, key in zip(rows, parts.values(), strict=True):
                text, interval, mark = difference_cell(findings.difference(run, name, key))
                row.append(Cell(f"{text} ({interval})" if interval else text, mark=mark))
    notes = [*keys(rows), *what_ran(findings, name)]
    if any(label.endswith("(extra)") for label in parts):
        notes.append("The extra corruptions are not part of the mean.")
    return Grid(f"{findings.title(name)} by corruption", headings, rows, notes)
