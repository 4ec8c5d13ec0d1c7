"""The leaderboard's rankings, models and published figures as tables of plain text."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from benchbench._benchmarks.builtin.attacks import AttackBenchmark
from benchbench._benchmarks.display import describe_settings
from benchbench._benchmarks.registry import DATA_SETS, recorded_benchmark
from benchbench._core.precision import arithmetic_of
from benchbench._core.sizes import size_text
from benchbench._core.text import counted
from benchbench._metrics.base import Metric
from benchbench._metrics.comparability import describe_images, images_of, protocol_differences
from benchbench._metrics.metrics import BUILTIN_METRICS, figures_of, metric_of, metrics_of, top1_by_eps
from benchbench._metrics.paired import is_defined_differently
from benchbench._report.leaderboard.group_means import GroupRow
from benchbench._report.leaderboard.models import DIGEST_DIGITS, ListedModel
from benchbench._report.leaderboard.published import COSTS, MEANINGS, PublishedTable
from benchbench._report.leaderboard.ranking import Ranking, Row
from benchbench._report.leaderboard.training import DeclaredTraining, effects_tested_by
from benchbench._report.tables import Table, manifest_of, metric_notes, title_of, units_of
from benchbench._results.schema import BenchmarkResult, MetricValue, ModelInfo

OVERLAP = "Training overlap"
_FRAMINGS = {
    "standard": "the benchmark's framing",
    "native": "each model's own crop",
    "squash": "the whole image resized",
    "none": "the images as they are",
    "transform": "each model's own transform",
}
_MODEL_COLUMNS = ["Model", "Architecture", "Input", "Precision", "Trained on", "Identity"]
WORDY_COLUMNS = {*_MODEL_COLUMNS, "Coverage", "Group", "Result", "Tied with", OVERLAP}

_SPREAD = (
    "Each figure is the mean and the sample standard deviation over a group's models, best first. "
    "The order is not a test: benchbench compare --group gives intervals for the differences."
)
_ARROWS = {"higher": "\N{UPWARDS ARROW}", "lower": "\N{DOWNWARDS ARROW}"}


def ranking_table(ranking: Ranking, number: int, siblings: dict[int, Ranking]) -> Table:
    """Return one ranking as a table. `siblings` holds all rankings of its benchmark, by table number."""
    name, rows = ranking.name, ranking.rows
    first = rows[0].benchmark
    metrics = _shown_metrics(ranking)
    tests = manifest_of(name, first).scored_corruptions or [recorded_benchmark(name, first).resembles]
    columns = {
        "Rank": [str(row.rank) for row in rows],
        "Model": [row.label for row in rows],
        **{_heading(metric_of(key, first)): [_cell(row, key) for row in rows] for key in metrics},
        "Tied with": [_as_ranges(row.tied_with) for row in rows],
    }
    if effects_tested_by(tests):
        columns[OVERLAP] = [row.models[0].training.overlap_with(tests) for row in rows]
    columns[COSTS["parameters"]] = [_millions(row.models[0].model) for row in rows]
    columns[COSTS["gmacs"]] = [_gmacs(row.models[0].model) for row in rows]
    # The title gives the first row's coverage, but the same images can be a sample or a subset.
    if any(row.benchmark.coverage != first.coverage for row in rows):
        columns["Coverage"] = [row.benchmark.coverage for row in rows]
    notes = [*_what_it_is(ranking), *_metric_notes(ranking, metrics)]
    notes += [*_what_sets_it_apart(ranking, number, siblings), *_cautions(rows)]
    body = [list(cells) for cells in zip(*columns.values(), strict=True)]
    return Table(f"Table {number}: {title_of(name, first)}", list(columns), body, notes)


def groups_table(ranking: Ranking, number: int, groups: list[GroupRow]) -> Table:
    """Return the mean and spread of each seed group in the ranking that has this table number."""
    metrics, first = _shown_metrics(ranking), ranking.rows[0].benchmark
    body, notes = [], [_SPREAD]
    for group in groups:
        runs = f"{len(group.rows)}" + (f" of {group.members}" if len(group.rows) < group.members else "")
        figures = [group.mean_and_sd(key) for key in metrics]
        cells = [
            f"{figure[0]:.2f} \N{PLUS-MINUS SIGN} {figure[1]:.2f}" if figure else "none" for figure in figures
        ]
        body.append([group.name, runs, *cells])
        notes.append(f"{group.name} holds {', '.join(sorted(row.label for row in group.rows))}.")
        runs_of = [row.stored.result for row in group.rows]
        if len({(run.model.arch, run.model.parameters, arithmetic_of(run.precision)) for run in runs_of}) > 1:
            notes.append(f"The models of {group.name} differ in architecture or precision, not only in seed.")
        if len({row.models[0].training for row in group.rows}) > 1:
            notes.append(f"The models of {group.name} differ in what they were trained on, not only in seed.")
    columns = ["Group", "Runs", *(_heading(metric_of(key, first)) for key in metrics)]
    return Table(f"Table {number}, averaged over seeds", columns, body, notes)


def _shown_metrics(ranking: Ranking) -> list[str]:
    first = ranking.rows[0].benchmark
    by_eps = list(top1_by_eps(first)) if first.conditions[1:] else []
    others = [key for key in metrics_of(first) if key not in ranking.metrics and _is_shown(key, ranking.rows)]
    return ranking.metrics + by_eps + others


def _is_shown(key: str, rows: list[Row]) -> bool:
    """Return whether a metric stands beside the headline ones. A plug-in's does if all rows share it."""
    results = [row.benchmark for row in rows]
    is_wanted = key not in BUILTIN_METRICS or BUILTIN_METRICS[key].is_on_leaderboard
    return (
        is_wanted
        and any(key in item.metrics for item in results)
        and all(key in item.metrics or key in (item.withheld or ()) for item in results)
        and not is_defined_differently(key, *results)
    )


def _cell(row: Row, key: str) -> str:
    return _with_interval(figure) if (figure := figures_of(row.benchmark).get(key)) else "none"


def _metric_notes(ranking: Ranking, keys: list[str]) -> Iterator[str]:
    """Yield the notes on the table's metrics, each once. The reason for a "none" names its rows."""
    concerned: dict[str, list[str]] = defaultdict(list)
    for row in ranking.rows:
        for note in metric_notes(ranking.name, row.benchmark, keys):
            concerned[note] += [row.label] if note in (row.benchmark.withheld or {}).values() else []
    for note, labels in concerned.items():
        yield f"{'; '.join(labels)}: {note}" if labels else note


def incomplete_table(name: str, rows: list[Row]) -> Table:
    """Return the table of results that cannot be ranked: they lack conditions or figures, or were stopped."""
    body = [[row.label, title_of(name, row.benchmark), f"{len(row.benchmark.missing):,}"] for row in rows]
    is_stopped = any(row.benchmark.coverage == "stopped early" for row in rows)
    title = f"Incomplete{' or stopped early' if is_stopped else ''}, so not ranked"
    reasons = [
        f"{row.label}: {reason}"
        for row in rows
        if not row.benchmark.metrics
        if row.benchmark.coverage not in ("incomplete", "stopped early")
        for reason in (*row.benchmark.warnings, *(row.benchmark.withheld or {}).values())
    ]
    return Table(title, ["Model", "Result", "Conditions missing"], body, reasons)


def models_table(models: list[ListedModel]) -> Table:
    """Return the table that describes each measured model, with its assumptions and warnings as notes."""
    body = [
        [
            listed.label,
            listed.model.arch,
            f"{size_text(listed.model.input_size)} px, "
            + ("own transform" if listed.model.transform else listed.model.interpolation),
            listed.precision,
            str(listed.training),
            listed.identity[:DIGEST_DIGITS],
        ]
        for listed in models
    ]
    notes = [
        f"{listed.label}: {assumption}"
        for listed in models
        for assumption in sorted(
            {
                item
                for stored in listed.results
                for item in (*stored.result.model.assumptions, *(stored.result.model.warnings or ()))
            }
        )
    ]
    return Table("Measured models", _MODEL_COLUMNS, body, notes)


def published_table(table: PublishedTable) -> Table:
    """Return a table of published figures, with a column for training overlap where it applies."""
    benchmarks = {column.partition(".")[0] for column in table.columns if column not in COSTS}
    tests = {test for name in benchmarks for test in DATA_SETS[name].manifest.scored_corruptions}
    body = [[row.model, *row.figures] for row in table.rows]
    columns = ["Model", *map(_published_heading, table.columns)]
    if effects_tested_by(tests):
        columns.append(OVERLAP)
        for cells, row in zip(body, table.rows, strict=True):
            cells.append(DeclaredTraining.of(row.trained_on).overlap_with(tests))
    return Table(table.title, columns, body, [f"Coverage: {table.coverage}.", *table.notes])


def _heading(meaning: Metric) -> str:
    return f"{meaning.label} {_ARROWS[meaning.better]}"


def _published_heading(column: str) -> str:
    if column in COSTS:
        return COSTS[column]
    benchmark, _, metric = column.partition(".")
    return f"{DATA_SETS[benchmark].manifest.title} {_heading(MEANINGS[metric])}"


def _with_interval(metric: MetricValue) -> str:
    return f"{metric.value:.2f} ({metric.low:.2f} to {metric.high:.2f})"


def _millions(model: ModelInfo) -> str:
    return _rounded(model.parameters / 1e6)


def _gmacs(model: ModelInfo) -> str:
    return "unknown" if model.gmacs is None else _rounded(model.gmacs)


def _rounded(cost: float) -> str:
    return f"{cost:,.1f}" if cost >= 1 else f"{cost:.2g}"


def _as_ranges(ranks: list[int]) -> str:
    """Return sorted numbers as text such as "1, 2, 4 to 9"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return ", ".join(parts) or "none"


def _images(benchmark: BenchmarkResult) -> str:
    return f"{describe_images(benchmark)}, checksum {images_of(benchmark)[:DIGEST_DIGITS]}"


def _what_it_is(ranking: Ranking) -> Iterator[str]:
    """Yield the notes that say how a table is ranked, and on which images and protocol."""
    row = ranking.rows[0]
    benchmark, meaning = row.benchmark, metric_of(ranking.metrics[0], row.benchmark)
    yield (
        f"Ranked by {meaning.label}; {meaning.better} is better. "
        f"Protocol {benchmark.protocol}, {_images(benchmark)}."
    )
    if subset := benchmark.subset:
        origin = "published" if subset.official else "not the published one"
        yield f"Subset {subset.name}: a list of {counted(subset.listed, 'image')}, {origin}."
    if classes := benchmark.class_subset:
        yield f"These models choose among only {len(classes):,} of ImageNet's classes, which is easier."
    if benchmark.coverage == "subset":
        yield "Only a subset of the images ran, so do not compare these figures with those of the whole set."
    if not benchmark.standard:
        lead = "Non-standard preprocessing" if benchmark.is_non_standard else "Preprocessing"
        crop = _FRAMINGS.get(benchmark.preprocess, f"--preprocess {benchmark.preprocess}")
        crop = "each run's own resizing" if benchmark.classes else crop
        yield f"{lead}: {crop}, at {size_text(row.stored.result.model.input_size)} px."
    if benchmark.generated:
        yield "The files were generated by benchbench and are not the released ones."
    if benchmark.perturbation:
        conditions = counted(len(benchmark.conditions), "condition")
        yield f"Computed from the clean images, under {conditions} ({describe_settings(benchmark)})."
    if isinstance(definition := recorded_benchmark(ranking.name, benchmark), AttackBenchmark):
        yield definition.meaning(benchmark)
    yield from units_of(benchmark)
    if benchmark.normaliser:
        yield f"mCE is normalised by {benchmark.normaliser}."
    if any(row.repeat for row in ranking.rows):
        yield "Numbered runs are of one model and disagree, as they can on different devices."


def _what_sets_it_apart(ranking: Ranking, number: int, siblings: dict[int, Ranking]) -> Iterator[str]:
    """Yield a note on how a table differs from its benchmark's first, or the first from the second."""
    if others := sorted(siblings.keys() - {number}):
        ours, theirs = ranking.rows[0], siblings[others[0]].rows[0]
        differences = protocol_differences(ours.stored.result, theirs.stored.result, ranking.name)
        if images_of(ours.benchmark) != images_of(theirs.benchmark):
            differences.append(f"images ({_images(ours.benchmark)} against {_images(theirs.benchmark)})")
        yield (
            f"Not comparable with {'tables' if len(others) > 1 else 'table'} {_as_ranges(others)}. "
            f"It differs from table {others[0]} in: {'; '.join(differences)}."
        )


def _cautions(rows: list[Row]) -> Iterator[str]:
    """Yield each assumption or warning once, with the rows that it concerns."""
    concerned: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        for caution in dict.fromkeys([*(row.benchmark.assumptions or []), *row.benchmark.warnings]):
            concerned[caution].append(row.label)
    for caution, labels in concerned.items():
        yield f"Caution for {'every row' if len(labels) == len(rows) else '; '.join(labels)}: {caution}"
