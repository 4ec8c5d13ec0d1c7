"""What every report says in the same way: figures, titles, coverage, and the notes beside a figure."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from benchbench._benchmarks.display import attack_of, describe_attack, display_of
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.sizes import size_text
from benchbench._core.text import counted
from benchbench._metrics.base import Metric
from benchbench._metrics.checks import is_top1_misleading
from benchbench._metrics.groups import WorstGroup
from benchbench._metrics.metrics import BUILTIN_METRICS, headline_metrics, metric_of, metrics_of, top1_by_eps
from benchbench._metrics.result import Result
from benchbench._report.document import Cell, Table
from benchbench._results.schema import OTHER_PIXELS, STORED_DECIMALS, BenchmarkResult, MetricValue, Subset

LEGEND = "Figures are in percent, with 95% intervals over source images."
ARROWS = "Arrows point the better way."
ROUNDING = 1e-5
"""The gap within which two stored figures are the same."""
DIGEST_DIGITS = 10
"""The digits of a run's identity with which the name of its default folder ends."""
FEWEST_IMAGES = 10
"""The size below which a class or condition is not listed as weak, since chance would choose the list."""

_LISTS = {"robustbench": "RobustBench's list"}


def figure_text(value: float, digits: int = 2, *, signed: bool = False) -> str:
    """Return a figure as every output prints it.

    It is first rounded as result.json rounds it. Otherwise 19.125 would print as 19.12 where it was stored,
    and as 19.13 where it was computed again as 19.125000000000004.
    """
    stored = round(float(value), max(STORED_DECIMALS, digits))
    return f"{stored:{'+' if signed else ''}z.{digits}f}"


def interval_text(figure: MetricValue) -> str:
    """Return a figure's 95% interval as text, such as "40.93 to 92.85"."""
    return f"{figure_text(figure.low)} to {figure_text(figure.high)}"


def cost_text(cost: float, digits: int = 1) -> str:
    """Return millions of parameters, or GMACs, with these decimals but at least two significant digits."""
    return f"{cost:,.{digits}f}" if cost >= 10 ** (1 - digits) else f"{Decimal(f'{cost:.2g}'):f}"


def figure_cell(figure: MetricValue | None) -> Cell:
    """Return a cell that holds a figure with its interval, or says that there is none."""
    return (
        Cell(figure_text(figure.value), interval_text(figure), value=figure.value) if figure else Cell("none")
    )


def cells(*items: str | float | Decimal | None) -> list[Cell]:
    """Return a row of plain cells. A number keeps all its digits, and None is an empty cell."""
    return [
        Cell(item or "") if isinstance(item, str | None) else Cell(str(item), value=item) for item in items
    ]


def table_of_records(records: Sequence[Mapping[str, str | float | None]]) -> Table:
    """Return a table with a column for each key of the records."""
    return Table("", cells(*records[0]), [cells(*record.values()) for record in records])


def subjects_by_text(notes: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Return each distinct text of these (subject, text) pairs with its subjects, so that it is said once."""
    subjects: dict[str, list[str]] = {}
    for subject, text in dict.fromkeys(notes):
        subjects.setdefault(text, []).append(subject)
    return subjects


def said_once(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Return each distinct text of these (subject, text) pairs once, after all its subjects."""
    return [f"{', '.join(subjects)}: {text}" for text, subjects in subjects_by_text(notes).items()]


def overview_keys(name: str, benchmarks: Sequence[BenchmarkResult]) -> list[str]:
    """Return the keys of the figures that an overview shows for these runs of one benchmark.

    The list is never empty, so a benchmark that is incomplete in every run still gets a column.
    """
    keys = [key for benchmark in benchmarks for key in top1_by_eps(benchmark)] or [
        key
        for benchmark in benchmarks
        for key in (
            *display_of(recorded_benchmark(name, benchmark)).overview_metrics,
            *headline_metrics(benchmark),
            *(key for key, metric in BUILTIN_METRICS.items() if metric.is_in_overview),
        )
        if key in benchmark.metrics and _is_in_overview(name, benchmark, key)
    ]
    scored = [benchmark.metrics for benchmark in benchmarks if benchmark.metrics]
    if any(map(is_top1_misleading, scored)) and all("balanced_accuracy" in metrics for metrics in scored):
        keys.append("balanced_accuracy")
    return list(dict.fromkeys(keys)) or [
        "mce" if benchmarks[0].normaliser else recorded_benchmark(name, benchmarks[0]).metrics[0]
    ]


def _is_in_overview(name: str, benchmark: BenchmarkResult, key: str) -> bool:
    chosen = (
        ()
        if benchmark.selection or benchmark.class_subset
        else display_of(recorded_benchmark(name, benchmark)).overview_metrics
    )
    return not chosen or key in (*chosen, *(benchmark.plugin_metrics or ()), WorstGroup.name)


def short_title(name: str, benchmark: BenchmarkResult) -> str:
    """Return what headings call a benchmark."""
    definition = recorded_benchmark(name, benchmark)
    return display_of(definition).heading(definition)


def titled(name: str, benchmark: BenchmarkResult, label: str) -> str:
    """Return a figure's label after its benchmark's title, unless it starts with that already."""
    title = short_title(name, benchmark)
    return f"{title} {label.removeprefix(f'{title} ')}"


def with_arrow(metric: Metric) -> str:
    """Return a metric's label with an arrow that points the better way."""
    return f"{metric.label}{'↑' if metric.better == 'higher' else '↓'}"


def subset_name(subset: Subset) -> str:
    """Return the name of a subset's image list, saying so if it is not the published one."""
    listed = _LISTS.get(subset.name, f"the {subset.name} list")
    return listed if subset.official else f"an unofficial stand-in for {listed}"


def title_of(name: str, benchmark: BenchmarkResult, part: str = "") -> str:
    """Return a table's title: the benchmark, its coverage and anything non-standard about the run.

    `part` goes after the benchmark's name, as in " by group".
    """
    manifest = recorded_benchmark(name, benchmark).manifest
    extent = counted(benchmark.images, "image")
    if manifest.images:
        extent = f"{benchmark.images:,} of {manifest.images:,} images"
    if benchmark.subset:
        extent += f", {subset_name(benchmark.subset)}"
    if benchmark.selection:
        extent += f", only {benchmark.selection}"
    if sample := benchmark.sample:
        extent += f", {sample.passes:,} {'pass' if sample.passes == 1 else 'passes'} with seed {sample.seed}"
    if manifest.variants:
        part = f" {benchmark.variant or 'of unstated variant'}{part}"
    protocol = ", non-standard preprocessing" if benchmark.is_non_standard else ""
    protocol += f", {OTHER_PIXELS}" if benchmark.has_other_pixels else ""
    title = manifest.title
    if benchmark.generated:
        title = f"{title} stand-ins" if benchmark.perturbation else f"Stand-in for {title}"
    if attack := attack_of(benchmark):
        protocol += f"; {describe_attack(attack)}"
    return f"{title}{part} ({benchmark.coverage}, {extent}{protocol})"


def _departures(benchmark: BenchmarkResult) -> Iterator[str]:
    """Yield a phrase for each way in which a run departs from the published protocol."""
    if benchmark.subset:
        yield subset_name(benchmark.subset)
    if benchmark.class_subset:
        yield f"only {len(benchmark.class_subset):,} classes"
    if benchmark.selection:
        yield f"only {benchmark.selection}"
    if benchmark.generated:
        yield "stand-in files"
    if benchmark.has_other_pixels:
        yield OTHER_PIXELS
    if benchmark.is_non_standard:
        yield "non-standard"
    if attack := attack_of(benchmark):
        # Robust accuracy has its eps in its label.
        is_constant = not all(metric_of(key, benchmark).percent for key in headline_metrics(benchmark)[:1])
        yield describe_attack(attack, with_eps=is_constant) + (", not in percent" if is_constant else "")


def coverage_of(*benchmarks: BenchmarkResult) -> str:
    """Return the coverage of these runs, and anything else that sets them apart from published ones."""
    coverage = " / ".join(dict.fromkeys(benchmark.coverage for benchmark in benchmarks))
    uses = Counter(text for benchmark in benchmarks for text in _departures(benchmark))
    return ", ".join(
        [coverage, *(text if uses[text] == len(benchmarks) else f"partly {text}" for text in uses)]
    )


def extent_of(benchmark: BenchmarkResult) -> str:
    """Return a run's coverage, its variant if the set has several, and its number of images."""
    variant = f", {benchmark.variant}" if benchmark.variant else ""
    # A sample of a subset has the coverage "subset", which alone would hide that it is a sample.
    is_hidden = (
        benchmark.sample and benchmark.coverage == "subset" and benchmark.sample.passes != benchmark.images
    )
    passes = f"{benchmark.sample.passes:,} passes on " if benchmark.sample and is_hidden else ""
    return f"{coverage_of(benchmark)}{variant}, {passes}{counted(benchmark.images, 'image')}"


def describe_model(result: Result) -> str:
    """Return the model's architecture, parameter count, input size and precision as one line."""
    model = result.model
    shape = f"{size_text(model.input_size)} px{' grey' if model.channels == 'grey' else ''}"
    adapted = f", {model.adaptation}" if model.adaptation else ""
    arch = f"{model.arch} with a {model.probe}" if model.probe else model.arch
    return f"{arch}, {counted(model.parameters, 'parameter')}, {shape}, {result.precision}{adapted}"


def adaptation_notes(results: Iterable[Result]) -> list[str]:
    """Return what the intervals cover, if any of these runs adapted."""
    text = (
        "An adapted run's interval covers the choice of images as if its answers were independent. It leaves "
        "out the order of the stream, which a group of runs with different seeds covers."
    )
    return [text] if any(result.model.adaptation for result in results) else []


def describe_reruns(benchmark: BenchmarkResult) -> str | None:
    """Return how a benchmark's rows in fp16 were checked, if it has any."""
    if not (audit := benchmark.audit) or not audit.fp16_rows or audit.failed:
        return None
    rerun = f"{audit.rerun:,} ({audit.rerun / audit.fp16_rows:.1%}) rerun in fp32"
    return f"{counted(audit.fp16_rows, 'row')} in fp16, {rerun}, and {audit.audited:,} audited"


def assumptions_of(result: Result, names: Collection[str]) -> list[str]:
    """Return what was assumed about the model and about the data of the named benchmarks."""
    of_data = [
        text for name, item in result.benchmarks.items() if name in names for text in item.assumptions or ()
    ]
    return list(dict.fromkeys(result.model.assumptions + of_data))


def metric_notes(name: str, benchmark: BenchmarkResult, keys: Collection[str]) -> list[str]:
    """Return what must be said about these figures, and the reason for each one that is withheld."""
    definition, withheld = recorded_benchmark(name, benchmark), benchmark.withheld or {}
    notes = (
        metric.note(definition, benchmark) if key in benchmark.metrics else withheld.get(key)
        for key, metric in metrics_of(benchmark).items()
        if key in keys
    )
    return list(filter(None, notes))


def units_of(benchmark: BenchmarkResult, *, only_headline: bool = False) -> list[str]:
    """Return a sentence for each plug-in metric that is not in percent."""
    records = (
        item for item in (benchmark.plugin_metrics or {}).values() if item.headline or not only_headline
    )
    return [f"The metric '{record.label}' is not in percent." for record in records if not record.percent]


def retention_in_words(benchmark: BenchmarkResult) -> str:
    """Return retention's definition. A paired one may divide by another figure than the clean set's own."""
    if benchmark.clean and benchmark.clean.paired:
        return "Retention divides top-1 by the same images' clean top-1."
    return "On other images than the clean ones, retention divides top-1 by the whole clean set's."
