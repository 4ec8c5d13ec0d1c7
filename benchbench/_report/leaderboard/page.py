"""The leaderboard's page, as a document of tables.

The page depends only on what the files contain, never on their names or locations.
"""

from collections.abc import Iterator
from itertools import groupby

from benchbench._benchmarks.display import attack_meaning, attack_of, describe_settings, display_of
from benchbench._benchmarks.registry import DATA_SETS, in_order, recorded_benchmark
from benchbench._core.sizes import size_text
from benchbench._core.text import counted
from benchbench._metrics.base import Metric
from benchbench._metrics.comparability import comparable_sets, differences, identify_images
from benchbench._metrics.metrics import BUILTIN_METRICS, metric_of, metrics_of, top1_by_eps
from benchbench._metrics.paired import is_defined_differently
from benchbench._report.document import Cell, Document, Section, Table
from benchbench._report.leaderboard.folder import GroupPattern, LeaderboardFolder
from benchbench._report.leaderboard.ranking import (
    FEWEST_TO_RANK,
    UNFINISHED,
    Entry,
    ListedModel,
    RankedRow,
    Ranking,
    check_groups,
    incomplete_entries,
    is_member,
    listed_models,
    rankings_of,
)
from benchbench._report.leaderboard.training import DeclaredTraining, effects_tested_by
from benchbench._report.published import COSTS, ERROR, Publication, PublishedTable
from benchbench._report.wording import (
    DIGEST_DIGITS,
    adaptation_notes,
    cells,
    cost_text,
    metric_notes,
    subjects_by_text,
    title_of,
    units_of,
)
from benchbench._results.schema import BenchmarkResult, says_cut_short

_LEAD = [
    "Written by benchbench leaderboard; edits here are lost. Scores are in percent. ↑ means that higher is "
    "better, and ↓ that lower is.",
    "Training overlap flags a model that was trained on noise (⚠⚠) or on other operations (⚠) that resemble "
    "the test's corruptions. Its figures say less about corruptions that it has not seen. The flag rests on "
    'what was declared, so "not stated" and "unjudged" do not mean that there is no overlap.',
]
_PUBLISHED = (
    "Copied in the source's order and with its digits. These were not measured here, and are not ranked."
)
_MEASURED = [
    "Models share a table only when they ran the same protocol on the same images. A single model has its "
    "95% interval over the images, and a group of seeds has its mean ± their standard deviation. Names that "
    "are joined by = are one set of weights.",
    "A pass is one image under one condition, such as fog at severity 3. A sample makes only some of the "
    "passes, which its seed chooses. A protocol is a version of a benchmark's rules.",
    '"Tied with" lists the ranks from which a row cannot be told apart: the interval of the difference, over '
    "images and seeds, holds zero. That test is unpaired, and so cautious. benchbench compare on the run "
    "folders gives the paired answer.",
]
_UNRANKED = (
    f"These evaluations are incomplete, or rest on fewer than {FEWEST_TO_RANK:,} images and under half of "
    "their set. They are in the order of their names, and have no mCE. Do not quote them as results for "
    "the set."
)
_IDENTITY = "An identity is a hash of the weights and of the way in which they were run."
_ADDING = (
    "Put a run folder, or only its result.json, anywhere in the leaderboard's folder, and write this page "
    "again with benchbench leaderboard. benchbench's docs/papers.md says how to declare a model's training, "
    "group seeds and cite published figures."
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
_NORMALISED = ("mce", "mce_without_noise")


def leaderboard_page(folder: LeaderboardFolder) -> Document:
    """Return the whole leaderboard page for a folder's contents."""
    models, patterns = listed_models(folder.results), sorted(folder.groups, key=lambda group: group.name)
    check_groups(patterns, models)
    distinct = {(item.title, item.model_dump_json()): item for item in folder.publications}
    sections = [_published(item) for _, item in sorted(distinct.items())]
    sections += [section for section in _measured(models, patterns) if section.tables]
    sections.append(Section("Add an entry", lead=[_ADDING]))
    return Document("Leaderboard", _LEAD, sections, warnings=[], assumptions=[], is_leaderboard=True)


def _published(item: Publication) -> Section:
    lead = _on_one_line(f"Source: {item.citation}", _PUBLISHED, *item.notes)
    return Section(
        f"Published: {item.title}", list(map(_published_table, item.tables)), lead=lead, link=item.url
    )


def _measured(models: list[ListedModel], patterns: list[GroupPattern]) -> list[Section]:
    names = in_order(
        name for listed in models for stored in listed.results for name in stored.result.benchmarks
    )
    rankings = [ranking for name in names for ranking in rankings_of(name, models, patterns)]
    rankings.sort(key=lambda ranking: (ranking.is_sliver, not ranking.entries[0].benchmark.corruptions))
    numbered = dict(enumerate(rankings, 1))
    tables: dict[bool, list[Table]] = {False: [], True: []}
    for number, ranking in numbered.items():
        siblings = {place: other for place, other in numbered.items() if other.name == ranking.name}
        tables[ranking.is_sliver].append(_ranking_table(ranking, number, siblings))
    incomplete = [_incomplete_table(name, own) for name in names if (own := incomplete_entries(name, models))]
    return [
        Section("Measured here", tables[False], lead=_MEASURED),
        Section("Not ranked", tables[True] + incomplete, lead=[_UNRANKED]),
        Section("The measured models", [_models_table(models, patterns)] if models else []),
    ]


def _on_one_line(*texts: str) -> list[str]:
    return [" ".join(text.split()) for text in texts]


def _prose(*headings: str) -> list[Cell]:
    return [Cell(text, is_prose=True) for text in headings]


def _heading(metric: Metric) -> str:
    return f"{metric.label} {'↑' if metric.better == 'higher' else '↓'}"


def _ranking_table(ranking: Ranking, number: int, siblings: dict[int, Ranking]) -> Table:
    """Return one ranking as a table. `siblings` holds all rankings of its benchmark, by table number."""
    name, rows, entries, keys = ranking.name, ranking.rows, ranking.entries, _shown_metrics(ranking)
    first, groups = entries[0].benchmark, [row.group for row in rows]
    definition = recorded_benchmark(name, first)
    tests = definition.manifest.scored_corruptions or [display_of(definition).resembles]
    columns = {} if ranking.is_sliver else {Cell("Rank"): cells(*(row.rank for row in rows))}
    columns[Cell("Model", is_prose=True)] = [Cell(row.label, _flag(row)) for row in rows]
    shown = {(name, key): _heading(metric_of(key, first)) for key in keys}
    if first.corruptions and _share_clean_images(entries, clean := definition.clean):
        setup = entries[0].stored.result.benchmarks[clean]
        shown[clean, "top1"] = f"clean top-1 ↑{'' if setup.coverage == 'full' else f' ({setup.coverage})'}"
    for figure, heading in shown.items():
        figures = (group.figure(*figure) for group in groups)
        columns[Cell(heading)] = [found.cell if found else Cell("none") for found in figures]
    if not ranking.is_sliver:
        columns[Cell("Tied with", is_prose=True)] = cells(*(_as_ranges(row.tied_with) for row in rows))
    if effects_tested_by(tests):
        columns[Cell(_OVERLAP, is_prose=True)] = cells(*(row.training.overlap_with(tests) for row in rows))
    for kind, unit in (("parameters", 1e6), ("gmacs", 1)):
        columns[Cell(_COST_HEADINGS[kind])] = [_cost(group.cost(kind), unit) for group in groups]
    # The title gives the first row's coverage, but the same images can be a sample or a subset.
    if any(entry.benchmark.coverage != first.coverage for entry in entries):
        columns[Cell("Coverage", is_prose=True)] = cells(*(row.entries[0].benchmark.coverage for row in rows))
    notes = [*_what_it_is(ranking), *_metric_notes(ranking, keys), *_group_notes(rows)]
    notes += [*_what_sets_it_apart(ranking, number, siblings), *_cautions(rows)]
    notes += adaptation_notes(entry.stored.result for entry in entries)
    # The images are the same, but an earlier release did not check their pixels.
    described = next((entry.benchmark for entry in entries if entry.benchmark.has_other_pixels), first)
    title = ", ".join(filter(None, [title_of(name, described), entries[0].adapting]))
    body = [list(line) for line in zip(*columns.values(), strict=True)]
    return Table(f"Table {number}: {title}", list(columns), body, notes)


def _flag(row: RankedRow) -> str:
    """Return the words beside a name that send the reader to its caveats."""
    caveats = [text for entry in row.entries for text in _caveats_of(entry)]
    return "training cut short" if any(map(says_cut_short, caveats)) else "see its caution" * bool(caveats)


def _share_clean_images(entries: list[Entry], clean: str) -> bool:
    """Return whether all entries have comparable clean top-1s, which stand for their corrupted images."""
    results = [entry.stored.result for entry in entries]
    for entry, result in zip(entries, results, strict=True):
        if not (setup := result.benchmarks.get(clean)) or "top1" not in setup.metrics:
            return False
        are_whole = {setup.coverage, entry.benchmark.coverage} <= {"full", "sample"}
        if setup.coverage in UNFINISHED or not (are_whole or setup.images == entry.benchmark.images):
            return False
    return len(comparable_sets(results, clean)) == 1


def _cost(cost: float | None, unit: float) -> Cell:
    return Cell("unknown") if cost is None else Cell(cost_text(cost / unit), value=cost / unit)


def _group_notes(rows: list[RankedRow]) -> Iterator[str]:
    for row in rows:
        if row.group.mixes_models:
            yield f"The models of {row.label} differ in architecture or precision, not only in seed."
        if len({entry.models[0].training for entry in row.entries}) > 1:
            yield f"The models of {row.label} differ in what they were trained on, not only in seed."


def _incomplete_table(name: str, entries: list[Entry]) -> Table:
    """Return the table of results that lack conditions or figures, or were stopped."""
    body = [
        cells(entry.label, title_of(name, entry.benchmark), f"{len(entry.benchmark.missing):,}")
        for entry in entries
    ]
    is_stopped = any(entry.benchmark.coverage == "stopped early" for entry in entries)
    title = f"Incomplete{' or stopped early' if is_stopped else ''}, so not ranked"
    reasons = [
        f"{entry.label}: {reason}"
        for entry in entries
        if not entry.benchmark.metrics and entry.benchmark.coverage not in UNFINISHED
        for reason in (*entry.benchmark.warnings, *(entry.benchmark.withheld or {}).values())
    ]
    reasons += [f"{entry.label}: {text}" for entry in entries for text in _caveats_of(entry)]
    return Table(title, [*_prose("Model", "Result"), Cell("Conditions missing")], body, reasons)


def _models_table(models: list[ListedModel], patterns: list[GroupPattern]) -> Table:
    """Return the table that describes each seed group and each other model, with their assumptions."""
    rows = [(group.name, [listed for listed in models if is_member(listed, group)]) for group in patterns]
    rows += [(item.label, [item]) for item in models if not any(is_member(item, group) for group in patterns)]
    body, notes = [], []
    for label, members in sorted(rows, key=lambda row: row[0].casefold()):
        facts = zip(*map(_facts_of, members), strict=True)
        body.append(cells(label, *("; ".join(dict.fromkeys(values)) for values in facts)))
        if members[1:]:
            notes.append(f"{label} holds {', '.join(listed.label for listed in members)}.")
    for listed in models:
        texts = {text for stored in listed.results for text in stored.result.model.assumptions}
        texts |= {f"It was {listed.model.adaptation}."} if listed.model.adaptation else set()
        notes += [f"{listed.label}: {text}" for text in sorted(texts)]
    header = _prose("Model", "Architecture", "Input", "Precision", "Trained on", "Identity")
    return Table("Architecture, input and training", header, body, [_IDENTITY, *notes])


def _facts_of(listed: ListedModel) -> tuple[str, ...]:
    model = listed.model
    shape = f"{size_text(model.input_size)} px, {'own transform' if model.transform else model.interpolation}"
    return model.arch, shape, listed.precision, str(listed.training), listed.identity[:DIGEST_DIGITS]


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
    return Table(table.title, header, body, _on_one_line(f"Coverage: {table.coverage}.", *table.notes))


def _published_heading(column: str) -> str:
    if column in COSTS:
        return _COST_HEADINGS[column]
    name, _, key = column.partition(".")
    return f"{DATA_SETS[name].manifest.title} {_heading(metric_of('top-1.error' if key == ERROR else key))}"


def _shown_metrics(ranking: Ranking) -> list[str]:
    results = [entry.benchmark for entry in ranking.entries]
    by_eps = list(top1_by_eps(results[0])) if results[0].conditions[1:] else []
    others = [key for key in metrics_of(results[0]) if key not in ranking.metrics and _is_shown(key, results)]
    # mCE divides by a reference's errors on the whole set, with which those on a sliver do not compare.
    hidden = _NORMALISED if ranking.is_sliver else ()
    return [key for key in ranking.metrics + by_eps + others if key not in hidden]


def _is_shown(key: str, results: list[BenchmarkResult]) -> bool:
    """Return whether a metric stands beside the headline ones. A plug-in's does if all rows share it."""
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
    entry = ranking.entries[0]
    benchmark, meaning = entry.benchmark, metric_of(ranking.metrics[0], entry.benchmark)
    order = "" if ranking.is_sliver else f"Ranked by {meaning.label}; {meaning.better} is better. "
    yield f"{order}Protocol {benchmark.protocol}, {identify_images(benchmark)}."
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
        yield f"{lead}: {crop}, at {size_text(entry.stored.result.model.input_size)} px."
    if benchmark.generated:
        yield "The files were generated by benchbench and are not the released ones."
    if benchmark.perturbation:
        conditions = counted(len(benchmark.conditions), "condition")
        yield f"The clean images were altered under {conditions} ({describe_settings(benchmark)})."
    if attack_of(benchmark):
        yield attack_meaning(
            benchmark, display_of(recorded_benchmark(ranking.name, benchmark)).caveat(benchmark)
        )
    yield from units_of(benchmark)
    if benchmark.normaliser and not ranking.is_sliver:
        yield f"mCE is normalised by {benchmark.normaliser}."
    if any(entry.repeat for entry in ranking.entries):
        yield "Numbered runs are of one model and disagree, as they can on different devices."


def _metric_notes(ranking: Ranking, keys: list[str]) -> Iterator[str]:
    """Yield the notes on the table's metrics, each once. The reason for a "none" names its rows."""
    reasons = {text for entry in ranking.entries for text in (entry.benchmark.withheld or {}).values()}
    notes = (
        (row.label, text)
        for row in ranking.rows
        for entry in row.entries
        for text in metric_notes(ranking.name, entry.benchmark, keys)
    )
    for text, labels in subjects_by_text(notes).items():
        yield f"{'; '.join(labels)}: {text}" if text in reasons else text


def _what_sets_it_apart(ranking: Ranking, number: int, siblings: dict[int, Ranking]) -> Iterator[str]:
    """Yield a note on how a table differs from its benchmark's first, or the first from the second."""
    if others := sorted(siblings.keys() - {number}):
        each = (
            differences(ours.stored.result, theirs.stored.result, ranking.name)
            for ours in ranking.entries
            for theirs in siblings[others[0]].entries
        )
        causes = [*next(filter(None, each), {}).values()]
        adapting = ranking.entries[0].adapting, siblings[others[0]].entries[0].adapting
        if adapting[0] != adapting[1]:
            causes.append(f"adaptation ({' against '.join(text or 'none' for text in adapting)})")
        yield (
            f"Not comparable with {'tables' if len(others) > 1 else 'table'} {_as_ranges(others)}. "
            f"It differs from table {others[0]} in: {'; '.join(causes)}."
        )


def _cautions(rows: list[RankedRow]) -> Iterator[str]:
    """Yield each caution once, with the rows that it concerns, or the seeds if it is not of all a group's."""
    notes = []
    for row in rows:
        each = [_cautions_of(entry) for entry in row.entries]
        for entry, texts in zip(row.entries, each, strict=True):
            notes += [
                (row.label if all(text in own for own in each) else entry.label, text) for text in texts
            ]
    for text, labels in subjects_by_text(notes).items():
        is_general = labels == [row.label for row in rows]
        yield f"Caution for {'every row' if is_general else '; '.join(labels)}: {text}"


def _cautions_of(entry: Entry) -> list[str]:
    return [*(entry.benchmark.assumptions or ()), *entry.benchmark.warnings, *_caveats_of(entry)]


def _caveats_of(entry: Entry) -> list[str]:
    models = (stored.result.model for listed in entry.models for stored in listed.results)
    return list(dict.fromkeys(text for model in models for text in model.caveats))
