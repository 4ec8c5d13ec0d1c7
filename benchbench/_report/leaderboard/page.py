"""The leaderboard's tables, and its page as Markdown.

The page depends only on what the files contain, never on their names or locations.
"""

from collections.abc import Iterator
from itertools import groupby

from benchbench._benchmarks.display import attack_meaning, attack_of, describe_settings, display_of
from benchbench._benchmarks.registry import DATA_SETS, in_order, recorded_benchmark
from benchbench._core.sizes import size_text
from benchbench._core.text import counted
from benchbench._metrics.base import Metric
from benchbench._metrics.comparability import differences, identify_images
from benchbench._metrics.metrics import BUILTIN_METRICS, figures_of, metric_of, metrics_of, top1_by_eps
from benchbench._metrics.paired import is_defined_differently
from benchbench._report.document import Cell, Table
from benchbench._report.formats import bullets, escaped, markdown_table
from benchbench._report.leaderboard.folder import GroupPattern, LeaderboardFolder
from benchbench._report.leaderboard.ranking import (
    UNFINISHED,
    ListedModel,
    RankedGroup,
    RankedRow,
    Ranking,
    check_groups,
    incomplete_rows,
    listed_models,
    ranked_groups,
    rankings_of,
)
from benchbench._report.leaderboard.training import DeclaredTraining, effects_tested_by
from benchbench._report.published import COSTS, ERROR, Publication, PublishedTable
from benchbench._report.wording import (
    DIGEST_DIGITS,
    adaptation_notes,
    cells,
    cost_text,
    figure_cell,
    metric_notes,
    subjects_by_text,
    title_of,
    units_of,
)

_OPENING = """\
# Leaderboard

Written by `benchbench leaderboard`; edits here are lost. Scores are in percent. ↑ means that higher is
better, and ↓ that lower is.

**Training overlap** flags a model that was trained on noise (⚠⚠) or on other operations (⚠) that resemble
the test's corruptions. Its figures say less about corruptions that it has not seen. The flag rests on what
was declared, so "not stated" and "unjudged" do not mean that there is no overlap."""

_MEASURED = """\
## Measured

Models share a table only when they ran the same protocol on the same images. Brackets hold 95% intervals
over source images. **Tied with** lists the ranks from which a model cannot be told apart: the interval of
the difference holds zero. That test is unpaired, and so cautious. `benchbench compare` on two run folders
gives the paired answer."""

_PUBLISHED = """\
## Published

Copied from the sources cited, in their order and with their digits. These figures were not measured here,
have no intervals, and are not ranked."""

_ADDING = """\
## Add an entry

Put a run folder, or only its `result.json`, anywhere in the leaderboard's folder, `DIR`. Then write this
page again.

```sh
benchbench eval MODEL --data-root DATA --trained-on randaugment,mixup --out RUN
cp RUN/result.json DIR/NAME.json
benchbench leaderboard DIR --out DIR/README.md
```

Published figures go in `DIR/published/NAME.toml`. benchbench's `docs/formats.md` gives that format, and
`docs/papers.md` the words for `--trained-on`."""

_SPREAD = (
    "Each figure is the mean and the sample standard deviation over a group's models, best first. "
    "The order is not a test: benchbench compare --group gives intervals for the differences."
)
_RESIZING = {
    "standard": "the benchmark's crop",
    "native": "each model's own crop",
    "squash": "the whole image resized",
    "none": "the images as they are",
    "transform": "each model's own transform",
}
_COST_HEADINGS = {"parameters": "Parameters (M)", "gmacs": "GMACs"}
_OVERLAP = "Training overlap"


def leaderboard_page(folder: LeaderboardFolder) -> str:
    """Return the whole leaderboard page for a folder's contents."""
    models = listed_models(folder.results)
    check_groups(folder.groups, models)
    blocks = [_OPENING, *_measured(models, folder.groups), *_published(folder.publications), _ADDING]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _measured(models: list[ListedModel], patterns: list[GroupPattern]) -> Iterator[str]:
    if not models:
        return
    yield _MEASURED
    next_number = 1
    for name in in_order(
        name for listed in models for stored in listed.results for name in stored.result.benchmarks
    ):
        siblings = dict(enumerate(rankings_of(name, models), next_number))
        next_number += len(siblings)
        for number, ranking in siblings.items():
            yield from _blocks(_ranking_table(ranking, number, siblings), 3)
            if groups := ranked_groups(ranking, patterns, models):
                yield from _blocks(_groups_table(ranking, number, groups), 4)
        if unranked := incomplete_rows(name, models):
            yield from _blocks(_incomplete_table(name, unranked), 3)
    yield from _blocks(_models_table(models), 3)


def _published(publications: list[Publication]) -> Iterator[str]:
    if publications:
        yield _PUBLISHED
    distinct = {(item.title, item.model_dump_json()): item for item in publications}
    for _, item in sorted(distinct.items()):
        yield f"### {escaped(item.title)}"
        yield f"Source: {escaped(item.citation)}" + (f" <{item.url}>" if item.url else "")
        yield _listed(item.notes)
        for table in item.tables:
            yield from _blocks(_published_table(table), 4)


def _blocks(table: Table, level: int) -> list[str]:
    return [f"{'#' * level} {escaped(table.title)}", markdown_table(table), _listed(table.notes)]


def _listed(notes: list[str]) -> str:
    return bullets(" ".join(note.split()) for note in notes)


def _prose(*headings: str) -> list[Cell]:
    return [Cell(text, is_prose=True) for text in headings]


def _heading(metric: Metric) -> str:
    return f"{metric.label} {'↑' if metric.better == 'higher' else '↓'}"


def _ranking_table(ranking: Ranking, number: int, siblings: dict[int, Ranking]) -> Table:
    """Return one ranking as a table. `siblings` holds all rankings of its benchmark, by table number."""
    name, rows, keys = ranking.name, ranking.rows, _shown_metrics(ranking)
    first, models = rows[0].benchmark, [row.models[0] for row in rows]
    definition = recorded_benchmark(name, first)
    tests = definition.manifest.scored_corruptions or [display_of(definition).resembles]
    columns = {
        Cell("Rank"): cells(*(row.rank for row in rows)),
        Cell("Model", is_prose=True): cells(*(row.label for row in rows)),
    }
    for key in keys:
        figures = (figures_of(row.benchmark).get(key) for row in rows)
        columns[Cell(_heading(metric_of(key, first)))] = list(map(figure_cell, figures))
    columns[Cell("Tied with", is_prose=True)] = cells(*(_as_ranges(row.tied_with) for row in rows))
    if effects_tested_by(tests):
        columns[Cell(_OVERLAP, is_prose=True)] = cells(
            *(item.training.overlap_with(tests) for item in models)
        )
    columns[Cell(_COST_HEADINGS["parameters"])] = [_cost(item.model.parameters / 1e6) for item in models]
    columns[Cell(_COST_HEADINGS["gmacs"])] = [_cost(item.model.gmacs) for item in models]
    # The title gives the first row's coverage, but the same images can be a sample or a subset.
    if any(row.benchmark.coverage != first.coverage for row in rows):
        columns[Cell("Coverage", is_prose=True)] = cells(*(row.benchmark.coverage for row in rows))
    notes = [*_what_it_is(ranking), *_metric_notes(ranking, keys)]
    notes += [*_what_sets_it_apart(ranking, number, siblings), *_cautions(rows)]
    notes += adaptation_notes(row.stored.result for row in rows)
    title = ", ".join(filter(None, [title_of(name, first), rows[0].adapting]))
    body = [list(line) for line in zip(*columns.values(), strict=True)]
    return Table(f"Table {number}: {title}", list(columns), body, notes)


def _cost(cost: float | None) -> Cell:
    return Cell("unknown") if cost is None else Cell(cost_text(cost), value=cost)


def _groups_table(ranking: Ranking, number: int, groups: list[RankedGroup]) -> Table:
    """Return the mean and spread of each seed group in the ranking that has this table number."""
    keys, first = _shown_metrics(ranking), ranking.rows[0].benchmark
    body, notes = [], [_SPREAD]
    for group, rows, members in groups:
        figures = (group.figure(ranking.name, key) for key in keys)
        runs = f"{len(rows)}" + (f" of {members}" if len(rows) < members else "")
        body.append(cells(group.name, runs) + [figure.cell if figure else Cell("none") for figure in figures])
        notes.append(f"{group.name} holds {', '.join(sorted(row.label for row in rows))}.")
        if group.mixes_models:
            notes.append(f"The models of {group.name} differ in architecture or precision, not only in seed.")
        if len({row.models[0].training for row in rows}) > 1:
            notes.append(f"The models of {group.name} differ in what they were trained on, not only in seed.")
    header = _prose("Group") + cells("Runs", *(_heading(metric_of(key, first)) for key in keys))
    return Table(f"Table {number}, averaged over seeds", header, body, notes)


def _incomplete_table(name: str, rows: list[RankedRow]) -> Table:
    """Return the table of results that cannot be ranked: they lack conditions or figures, or were stopped."""
    body = [
        cells(row.label, title_of(name, row.benchmark), f"{len(row.benchmark.missing):,}") for row in rows
    ]
    is_stopped = any(row.benchmark.coverage == "stopped early" for row in rows)
    title = f"Incomplete{' or stopped early' if is_stopped else ''}, so not ranked"
    reasons = [
        f"{row.label}: {reason}"
        for row in rows
        if not row.benchmark.metrics and row.benchmark.coverage not in UNFINISHED
        for reason in (*row.benchmark.warnings, *(row.benchmark.withheld or {}).values())
    ]
    return Table(title, [*_prose("Model", "Result"), Cell("Conditions missing")], body, reasons)


def _models_table(models: list[ListedModel]) -> Table:
    """Return the table that describes each measured model, with its assumptions and warnings as notes."""
    body, notes = [], []
    for listed in models:
        model, copies = listed.model, [stored.result.model for stored in listed.results]
        shape = (
            f"{size_text(model.input_size)} px, {'own transform' if model.transform else model.interpolation}"
        )
        identity = listed.identity[:DIGEST_DIGITS]
        body.append(cells(listed.label, model.arch, shape, listed.precision, str(listed.training), identity))
        texts = {text for copy in copies for text in (*copy.assumptions, *(copy.warnings or ()))}
        texts |= {f"It was {model.adaptation}."} if model.adaptation else set()
        notes += [f"{listed.label}: {text}" for text in sorted(texts)]
    header = _prose("Model", "Architecture", "Input", "Precision", "Trained on", "Identity")
    return Table("Measured models", header, body, notes)


def _published_table(table: PublishedTable) -> Table:
    """Return a table of published figures, with a column for training overlap where it applies."""
    benchmarks = {column.partition(".")[0] for column in table.columns if column not in COSTS}
    tests = {test for name in benchmarks for test in DATA_SETS[name].manifest.scored_corruptions}
    header = _prose("Model") + cells(*map(_published_heading, table.columns))
    body = [cells(row.model, *row.figures) for row in table.rows]
    if effects_tested_by(tests):
        header += _prose(_OVERLAP)
        for line, row in zip(body, table.rows, strict=True):
            line += cells(DeclaredTraining.of(row.trained_on).overlap_with(tests))
    return Table(table.title, header, body, [f"Coverage: {table.coverage}.", *table.notes])


def _published_heading(column: str) -> str:
    if column in COSTS:
        return _COST_HEADINGS[column]
    name, _, key = column.partition(".")
    return f"{DATA_SETS[name].manifest.title} {_heading(metric_of('top-1.error' if key == ERROR else key))}"


def _shown_metrics(ranking: Ranking) -> list[str]:
    first = ranking.rows[0].benchmark
    by_eps = list(top1_by_eps(first)) if first.conditions[1:] else []
    others = [key for key in metrics_of(first) if key not in ranking.metrics and _is_shown(key, ranking.rows)]
    return ranking.metrics + by_eps + others


def _is_shown(key: str, rows: list[RankedRow]) -> bool:
    """Return whether a metric stands beside the headline ones. A plug-in's does if all rows share it."""
    results = [row.benchmark for row in rows]
    is_wanted = key not in BUILTIN_METRICS or BUILTIN_METRICS[key].is_on_leaderboard
    return (
        is_wanted
        and any(key in item.metrics for item in results)
        and all(key in item.metrics or key in (item.withheld or ()) for item in results)
        and not is_defined_differently(key, *results)
    )


def _as_ranges(ranks: list[int]) -> str:
    """Return sorted numbers as text such as "1, 2, 4 to 9"."""
    runs = ([rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]))
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return ", ".join(parts) or "none"


def _what_it_is(ranking: Ranking) -> Iterator[str]:
    """Yield the notes that say how a table is ranked, and on which images and protocol."""
    row = ranking.rows[0]
    benchmark, meaning = row.benchmark, metric_of(ranking.metrics[0], row.benchmark)
    yield (
        f"Ranked by {meaning.label}; {meaning.better} is better. "
        f"Protocol {benchmark.protocol}, {identify_images(benchmark)}."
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
        crop = _RESIZING.get(benchmark.preprocess, f"--preprocess {benchmark.preprocess}")
        crop = "each run's own resizing" if benchmark.classes else crop
        yield f"{lead}: {crop}, at {size_text(row.stored.result.model.input_size)} px."
    if benchmark.generated:
        yield "The files were generated by benchbench and are not the released ones."
    if benchmark.perturbation:
        conditions = counted(len(benchmark.conditions), "condition")
        yield f"Computed from the clean images, under {conditions} ({describe_settings(benchmark)})."
    if attack_of(benchmark):
        yield attack_meaning(
            benchmark, display_of(recorded_benchmark(ranking.name, benchmark)).caveat(benchmark)
        )
    yield from units_of(benchmark)
    if benchmark.normaliser:
        yield f"mCE is normalised by {benchmark.normaliser}."
    if any(row.repeat for row in ranking.rows):
        yield "Numbered runs are of one model and disagree, as they can on different devices."


def _metric_notes(ranking: Ranking, keys: list[str]) -> Iterator[str]:
    """Yield the notes on the table's metrics, each once. The reason for a "none" names its rows."""
    reasons = {text for row in ranking.rows for text in (row.benchmark.withheld or {}).values()}
    notes = (
        (row.label, text) for row in ranking.rows for text in metric_notes(ranking.name, row.benchmark, keys)
    )
    for text, labels in subjects_by_text(notes).items():
        yield f"{'; '.join(labels)}: {text}" if text in reasons else text


def _what_sets_it_apart(ranking: Ranking, number: int, siblings: dict[int, Ranking]) -> Iterator[str]:
    """Yield a note on how a table differs from its benchmark's first, or the first from the second."""
    if others := sorted(siblings.keys() - {number}):
        each = (
            differences(ours.stored.result, theirs.stored.result, ranking.name)
            for ours in ranking.rows
            for theirs in siblings[others[0]].rows
        )
        causes = [*next(filter(None, each), {}).values()]
        adapting = ranking.rows[0].adapting, siblings[others[0]].rows[0].adapting
        if adapting[0] != adapting[1]:
            causes.append(f"adaptation ({' against '.join(text or 'none' for text in adapting)})")
        yield (
            f"Not comparable with {'tables' if len(others) > 1 else 'table'} {_as_ranges(others)}. "
            f"It differs from table {others[0]} in: {'; '.join(causes)}."
        )


def _cautions(rows: list[RankedRow]) -> Iterator[str]:
    """Yield each assumption or warning once, with the rows that it concerns."""
    notes = (
        (row.label, text)
        for row in rows
        for text in (*(row.benchmark.assumptions or ()), *row.benchmark.warnings)
    )
    for text, labels in subjects_by_text(notes).items():
        yield f"Caution for {'every row' if len(labels) == len(rows) else '; '.join(labels)}: {text}"
