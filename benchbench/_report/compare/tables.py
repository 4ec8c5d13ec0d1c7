"""A comparison's tables: the whole report, and the short summary that `compare` prints by default."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from rich.text import Text

from benchbench._benchmarks.display import NOT_RELEASED, describe_settings, display_of
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._core.errors import option
from benchbench._core.text import counted
from benchbench._data.labels.class_names import imagenet_descriptions
from benchbench._manifests import EXTRA_GROUP
from benchbench._metrics.metrics import figures_of, metric_of
from benchbench._report.compare.answers import answers_table, changed_by_row, changed_in_all, group_notes
from benchbench._report.compare.pairing import ALL_RUNS, NARROWED, ComparedRuns, Difference
from benchbench._report.document import BOLD_NOTE, Cell, Document, Picture, Section, Table
from benchbench._report.formats import table_lines, wrapped
from benchbench._report.seed_groups import SPREAD, SeedGroup
from benchbench._report.wording import (
    ARROWS,
    FEWEST_IMAGES,
    LEGEND,
    adaptation_notes,
    cells,
    cost_text,
    coverage_of,
    describe_model,
    figure_text,
    metric_notes,
    overview_keys,
    retention_in_words,
    subjects_by_text,
    title_of,
    titled,
    units_of,
    with_arrow,
)
from benchbench._results.schema import BenchmarkResult
from benchbench._stats.paired import Change

UNLIKE, _CLEAR, _NO_DIFFERENCE = "†", "*", "n/a"
SIGN_NOTES = {
    _CLEAR: f"{_CLEAR} The interval excludes zero, with no correction for multiple comparisons.",
    UNLIKE: f"{UNLIKE} Measured on other images or by another protocol, so it is not comparable.",
    NARROWED: f"{NARROWED} Computed on the rows that both runs have, so not the gap between their figures.",
    _NO_DIFFERENCE: (
        "n/a: the runs cannot be compared. One of them lacks the figure, or a warning gives the reason."
    ),
}
LossKind = Literal["class", "condition"]
LOSS_KINDS: dict[LossKind, str] = {"class": "classes", "condition": "conditions"}

_MOST_LOSSES = 5
_MAX_DECIMALS = 8
_SHORT_HASH = 12


# Cells and notes


def paired_interval(change: Change) -> str:
    """Return the 95% interval of a paired difference as text.

    An interval that excludes zero gets as many decimals as it takes to show that.
    """
    low, high = change.interval()
    nearest = 1 if low <= 0 <= high else min(abs(low), abs(high))
    digits = next((digits for digits in range(2, _MAX_DECIMALS) if round(nearest, digits)), _MAX_DECIMALS)
    return " to ".join(figure_text(end, digits, signed=True) for end in (low, high))


def heading(compared: ComparedRuns, name: str, key: str) -> Cell:
    """Return a figure's heading, with the coverage of the runs that have it."""
    results = compared.results(name)
    return Cell(titled(name, results[0], with_arrow(compared.metric(name, key))), coverage_of(*results))


def _headings(compared: ComparedRuns) -> list[Cell]:
    return [heading(compared, *column) for column in compared.overview]


def _own_figure(row: SeedGroup, name: str, key: str) -> Cell:
    if figure := row.figure(name, key):
        return figure.cell
    return Cell("not run" if not (setup := row.setup(name)) else "incomplete" if setup.missing else "none")


def _figure(compared: ComparedRuns, row: SeedGroup, name: str, key: str) -> Cell:
    """Return a run's figure with its interval, or a group's mean and spread, with its marks."""
    cell = _own_figure(row, name, key)
    text = cell.text + UNLIKE * compared.stands_apart(row, name, key)
    cell = cell._replace(text=text, mark="best" if row in compared.best(name, key) else None)
    return _with_coverage(cell, compared, row, name)


def _difference(difference: Difference | None, *, in_words: bool = False) -> Cell:
    """Return a difference with its interval. A star or a word says that the interval excludes zero."""
    if not difference:
        return Cell(_NO_DIFFERENCE)
    change, verdict, narrowed = difference.change, difference.verdict, NARROWED * difference.is_narrowed
    signs = narrowed if not verdict else f"{narrowed} {verdict}" if in_words else _CLEAR + narrowed
    text = figure_text(change.value, signed=True) + signs
    return Cell(text, paired_interval(change), verdict, change.value)


def _with_coverage(cell: Cell, compared: ComparedRuns, row: SeedGroup, name: str) -> Cell:
    """Add a row's coverage to its figure if the rows differ in it, so that the heading cannot give it."""
    coverages = {other: coverage_of(setup) for other, setup in compared.having(name)}
    if cell.value is None or len(set(coverages.values())) == 1:
        return cell
    return cell._replace(detail=", ".join(filter(None, [cell.detail, coverages[row]])))


def _sign_notes(rows: Iterable[list[Cell]], *, with_bold: bool = True) -> list[str]:
    """Return the notes that explain the marks and signs in these rows."""
    figures = [cell for row in rows for cell in row[1:]]
    bold = [BOLD_NOTE] if with_bold and any(cell.mark == "best" for cell in figures) else []
    return bold + [note for sign, note in SIGN_NOTES.items() if any(sign in cell.text for cell in figures)]


def _group_interval_notes(compared: ComparedRuns) -> Iterator[str]:
    if compared.has_groups and compared.others:
        yield "A difference's interval counts the spread between a group's runs and that between images."
        if not all(row.is_averaged for row in compared.rows):
            yield "A single run counts as a fixed model, so what another seed of it would give is left out."
    yield from group_notes(compared)


def caveat_of(name: str, benchmark: BenchmarkResult) -> str:
    """Return what must be said wherever this result is compared, if anything."""
    return (
        NOT_RELEASED
        if benchmark.generated
        else display_of(recorded_benchmark(name, benchmark)).caveat(benchmark)
    )


def definitions(compared: ComparedRuns, columns: Sequence[tuple[str, str]]) -> list[str]:
    """Return a sentence each on CE, mCE and retention, if these figures use them."""
    normalised = [(name, key) for name, key in columns if key.endswith(".ce") or "mce" in key.split("_")]
    references = subjects_by_text(
        (compared.title(name), result.normaliser)
        for name, _ in normalised
        for result in compared.results(name)
        if result.normaliser
    )
    reference = " and ".join(
        f"for {model}" + (f" on {', '.join(titles)}" if len(references) > 1 else "")
        for model, titles in references.items()
    )
    reference, said = reference or "for the reference model", []
    if any(key.endswith(".ce") for _, key in normalised):
        said.append(f"CE is one corruption's error, scaled to be 100 {reference}. mCE is its mean.")
    elif normalised:
        said.append(f"mCE is the mean corruption error, which is 100 {reference}.")
    for name in (name for name, key in columns if key == "retention"):
        said += [
            retention_in_words(result) for result in compared.results(name) if "retention" in result.metrics
        ]
    return list(dict.fromkeys(said))


def _what_ran(compared: ComparedRuns, name: str) -> list[str]:
    """Return notes on each row's images and settings. Rows that agree share one note."""

    def described(setup: BenchmarkResult) -> str:
        text = ", ".join(filter(None, (title_of(name, setup), describe_settings(setup)))) + "."
        text += f" CE and mCE are normalised by {setup.normaliser}." if setup.normaliser else ""
        return " ".join(filter(None, [text, caveat_of(name, setup), *units_of(setup, only_headline=True)]))

    notes = subjects_by_text((row.name, described(setup)) for row, setup in compared.having(name))
    return [text if len(notes) == 1 else f"{', '.join(rows)}: {text}" for text, rows in notes.items()]


def _notes_on_metrics(compared: ComparedRuns, name: str) -> Iterator[str]:
    """Yield the notes on a benchmark's metrics, each once, after the names of the runs that it concerns."""
    runs, notes = [run for run in compared.runs if name in run.benchmarks], []
    for run in runs:
        result = run.benchmarks[name]
        withheld = result.withheld or {}
        for text in metric_notes(name, result, [*overview_keys(name, [result]), *withheld]):
            # A reason does not name its benchmark, since a run's own report shows it under that heading.
            notes.append((run.name, f"{compared.title(name)}: {text}" if text in withheld.values() else text))
    for text, names in subjects_by_text(notes).items():
        yield text if len(names) == len(runs) else f"{', '.join(names)}: {text}"


# The whole report


def comparison_document(
    compared: ComparedRuns, paper: Table | None, pictures: Sequence[Picture] = ()
) -> Document:
    """Return the document for a comparison, leaving out the sections that would be empty."""
    first, others = compared.first, compared.others
    corruptions = (_by_corruption(compared, name) for name in compared.benchmarks)
    losses = (_losses_table(compared, row, kind) for row in others for kind in LOSS_KINDS)
    models = [
        f"{run.name}: {describe_model(run)}, {run.model.weights} weights {run.model.sha256[:_SHORT_HASH]}"
        for run in compared.runs
    ]
    overview = [_overview(compared), _differences(compared) if others else None, answers_table(compared)]
    sections = [
        Section("Overview", list(filter(None, overview))),
        Section("The paper's table", [paper] if paper else []),
        Section("Plots", pictures=list(pictures)),
        Section("By corruption", list(filter(None, corruptions))),
        Section("Members", [_members(compared)])
        if compared.has_groups
        else Section("What lost most", list(filter(None, losses))),
        Section("Models", facts=models),
    ]
    subject = (
        others[0].name if len(others) == 1 else counted(len(others), "row" if compared.has_groups else "run")
    )
    return Document(
        title=f"{subject} against {first.name}" if others else first.name,
        lead=[
            *(_verdict(compared, row) for row in others),
            f"{LEGEND} {ARROWS}",
            *adaptation_notes(compared.runs),
        ],
        sections=[section for section in sections if section.tables or section.pictures or section.facts],
        warnings=compared.warnings,
        assumptions=compared.assumptions,
    )


def _verdict(compared: ComparedRuns, row: SeedGroup) -> str:
    """Return a sentence that says where a row is better or worse than the first."""
    said: dict[str | None, list[str]] = {"better": [], "worse": [], None: []}
    for name, key in compared.columns:
        if difference := compared.difference(row, name, key):
            said[difference.verdict].append(titled(name, compared.results(name)[0], difference.metric.label))
    parts = [
        f"{word or 'no clear difference'} on {', '.join(found)}" for word, found in said.items() if found
    ]
    if sum(map(len, said.values())) < len(compared.columns):
        parts.append("not compared on the rest" if parts else "not compared")
    text = f"{row.name} against {compared.first.name}: {'; '.join(parts)}."
    return f"{text} In all, {changed}." if (changed := changed_in_all(compared, row)) else text


def _overview(compared: ComparedRuns) -> Table:
    """Return the table of each row's own headline figures and, unless some are groups, its size and cost."""
    header, rows = [Cell("Run")], [[Cell(row.label)] for row in compared.rows]
    if not compared.has_groups:
        header += [Cell("Params↓", "millions"), Cell("GMACs↓")]
        for line, model in zip(rows, (run.model for run in compared.runs), strict=True):
            line += cells(
                cost_text(model.parameters / 1e6), cost_text(model.gmacs, 2) if model.gmacs else "unknown"
            )
    for line, row in zip(rows, compared.rows, strict=True):
        line += [_figure(compared, row, *column) for column in compared.overview]
    notes = [SPREAD] * compared.has_groups + _sign_notes(rows) + definitions(compared, compared.columns)
    for name in compared.benchmarks:
        notes += [*_what_ran(compared, name), *_notes_on_metrics(compared, name)]
    title = "Each group's mean" if compared.has_groups else "Each run's own figures"
    return Table(title, header + _headings(compared), rows, notes)


def _differences(compared: ComparedRuns) -> Table:
    """Return the table of each later row's headline figures minus the first row's."""
    rows = [
        [Cell(row.label)]
        + [
            _with_coverage(_difference(compared.difference(row, name, key)), compared, row, name)
            for name, key in compared.overview
        ]
        for row in compared.others
    ]
    unit, intervals = ("row", "95%") if compared.has_groups else ("run", "paired 95%")
    title = f"Each {unit} minus {compared.first.name}, in points, with {intervals} intervals"
    notes = [*_group_interval_notes(compared), *_sign_notes(rows)]
    return Table(title, [Cell("Run"), *_headings(compared)], rows, notes)


def _members(compared: ComparedRuns) -> Table:
    """Return the table of the figures behind each group's mean."""
    rows = [
        [Cell(member.name, group.name), *(_own_figure(member, *column) for column in compared.overview)]
        for group in compared.rows
        if group.is_averaged
        for member in (SeedGroup(run.name, [run]) for run in group.runs)
    ]
    return Table("Each member's own figures", [Cell("Run"), *_headings(compared)], rows)


def _corruption_keys(name: str, results: list[BenchmarkResult], kind: str) -> dict[str, str]:
    """Map each row's label to its figure's key: the corruptions, their groups, the mean, then the extras."""
    facts = recorded_benchmark(name, results[0]).manifest.corruptions
    groups = dict.fromkeys(item.group for item in facts.values() if item.group not in (None, EXTRA_GROUP))
    mean = "mce" if kind == "ce" else "mean_error"
    keys = {
        **{part: f"{part}.{kind}" for part, item in facts.items() if item.group != EXTRA_GROUP},
        **{f"all {group}": f"{group}.{kind}" for group in groups},
        metric_of(mean).label: mean,
        **{f"{part} (extra)": f"{part}.{kind}" for part, item in facts.items() if item.group == EXTRA_GROUP},
    }
    present = {key for result in results for key in figures_of(result)}
    return {label: key for label, key in keys.items() if key in present}


def _by_corruption(compared: ComparedRuns, name: str) -> Table | None:
    """Return each row's CE by corruption, or its error unless every run has a normaliser."""
    results = compared.results(name)
    if not any(result.corruptions for result in results):
        return None
    kind, metric = ("ce", "CE↓") if all(result.normaliser for result in results) else ("error", "error↓")
    keys, interval = (
        _corruption_keys(name, results, kind),
        "95% interval" if compared.has_groups else "paired 95% interval",
    )
    header, rows = [Cell("Corruption")], [[Cell(label)] for label in keys]
    for row, setup in compared.having(name):
        header.append(Cell(f"{row.label} {metric}", coverage_of(setup)))
        for line, key in zip(rows, keys.values(), strict=True):
            line.append(_figure(compared, row, name, key)._replace(detail=""))
        if compared.pairing(row, name):
            header.append(Cell(f"{row.name} minus {compared.first.name}, {metric}", interval))
            for line, key in zip(rows, keys.values(), strict=True):
                line.append(_difference(compared.difference(row, name, key)))
    notes = [SPREAD] * compared.has_groups + _sign_notes(rows) + _what_ran(compared, name)
    if any(label.endswith("(extra)") for label in keys):
        notes.append("The extra corruptions are not part of the mean.")
    return Table(f"{compared.title(name)} by corruption", header, rows, notes)


class Losses(NamedTuple):
    """One benchmark's worst classes or conditions, with counts of how many lost and gained."""

    benchmark: str
    worst: dict[str, Change]
    lost: int
    gained: int
    among: int
    is_all: bool
    """Whether none was left out for having too few images."""
    is_narrowed: bool


def losses(
    compared: ComparedRuns, row: SeedGroup, kind: LossKind, fewest_images: int = 1
) -> Iterator[Losses]:
    """Yield the classes or conditions in which a run lost most top-1, for each benchmark that pairs."""
    for name in compared.benchmarks:
        if not ((pairing := compared.pairing(row, name)) and (setup := row.setup(name))):
            continue
        if kind == "condition":
            changes = {str(condition): change for condition, change in pairing.by_condition.items()}
        elif setup.perturbation and not setup.corruptions:
            # A class's mean over frequencies or radii says little.
            continue
        else:
            changes = {_readable(label): change for label, change in pairing.by_class.items()}
        large = {label: change for label, change in changes.items() if change.sources >= fewest_images}
        if len(large) > 1:
            lost = [item for item in large.items() if item[1].value < 0]
            # Rounded, so that equal losses are ordered by their image count and not by float noise.
            lost.sort(key=lambda item: (round(item[1].value, 9), -item[1].sources))
            gained = sum(change.value > 0 for change in large.values())
            worst, is_all = dict(lost[:_MOST_LOSSES]), len(large) == len(changes)
            yield Losses(name, worst, len(lost), gained, len(large), is_all, pairing.is_narrowed)


def _readable(name: str) -> str:
    """Return a class's description with its wnid, which is needed because "crane" names two classes."""
    description = imagenet_descriptions().get(name)
    return f"{description.partition(',')[0]} ({name})" if description else name


def _losses_table(compared: ComparedRuns, row: SeedGroup, kind: LossKind) -> Table | None:
    """Return the table of a run's worst classes or conditions, or None if there is nothing to rank."""
    first, rows, notes = compared.first, [], []
    for item in losses(compared, row, kind, FEWEST_IMAGES):
        coverage = coverage_of(*(side.runs[0].benchmarks[item.benchmark] for side in (first, row)))
        title, size = (
            compared.title(item.benchmark),
            "" if item.is_all else f" of {FEWEST_IMAGES} images or more",
        )
        counts = f"{item.lost:,} lost and {item.gained:,} gained"
        notes.append(f"{title} ({coverage}): of {item.among:,} {LOSS_KINDS[kind]}{size}, {counts}.")
        rows += [
            [
                Cell(label, f"{title}, {coverage}"),
                Cell(f"{change.sources:,}"),
                Cell(figure_text(change.second), f"from {figure_text(change.first)}"),
                Cell(
                    figure_text(change.value, signed=True) + NARROWED * item.is_narrowed,
                    paired_interval(change),
                ),
            ]
            for label, change in item.worst.items()
        ]
    if not notes:
        return None
    caution = (
        "These are the worst of many, so the losses are overstated, and the intervals do not correct for "
        "that. Even an equally good model loses on some."
    )
    header = [*cells(kind.capitalize(), "Images", "Top-1↑"), Cell("Difference↑", "paired 95% interval")]
    title = f"The {LOSS_KINDS[kind]} in which {row.name} lost most against {first.name}"
    return Table(title, header, rows, notes + _sign_notes(rows) + ([caution] if rows else []))


# The summary


def summary_lines(compared: ComparedRuns, width: int) -> Iterator[Text]:
    """Yield one table of each row's headline figures and their differences from the first, with its notes."""
    # Figures that only refine top-1, such as ReaL top-1, are left to the whole report.
    columns = [
        (name, key)
        for name, key in compared.columns
        if key == "retention" or (metric := compared.metric(name, key)).headline or not metric.is_in_overview
    ]
    header = [Cell("Run")]
    for name, key in columns:
        title, whole = compared.title(name), heading(compared, name, key)
        header.append(Cell(title, f"{whole.text.removeprefix(f'{title} ')}, {whole.detail}"))
    rows = [
        [Cell(row.label), *(_figure(compared, row, *column) for column in columns)] for row in compared.rows
    ]
    if compared.others:
        rows.append([Cell(f"Minus {compared.first.name}, in points (a word if the interval excludes zero)")])
    # A table of answers for each of several runs would outgrow the screen, so those get only a count.
    answers = None if compared.others[1:] else answers_table(compared)
    for row in compared.others:
        changes = (compared.difference(row, *column) for column in columns)
        rows.append([Cell(row.name), *(_difference(change, in_words=True) for change in changes)])

    notes = [SPREAD] * compared.has_groups + [
        *_group_interval_notes(compared),
        *_sign_notes(rows, with_bold=False),
    ]
    notes += [] if answers else changed_by_row(compared)
    notes += definitions(compared, columns)
    for name, key in columns:
        for result in compared.results(name):
            notes += [
                caveat_of(name, result),
                *units_of(result, only_headline=True),
                *metric_notes(name, result, [key]),
            ]
    yield from wrapped(
        ["Figures are in percent, with 95% intervals. Arrows show which way is good."], width, "dim"
    )
    yield from table_lines(Table("", header, rows), width)
    yield from wrapped(dict.fromkeys(notes), width, "dim")
    if answers:
        yield Text()
        yield from wrapped([answers.title], width, "bold")
        yield from table_lines(answers, width)
        yield from wrapped(answers.notes, width, "dim")


def closing_lines(compared: ComparedRuns, width: int, warnings: Sequence[str]) -> Iterator[Text]:
    """Yield the lines that end a summary: each assumption once, the warnings, and the way to the details."""
    shared = [text.removeprefix(ALL_RUNS) for text in compared.assumptions if text.startswith(ALL_RUNS)]
    yield from wrapped([ALL_RUNS + " ".join(shared)] if shared else [], width)
    yield from wrapped((text for text in compared.assumptions if not text.startswith(ALL_RUNS)), width)
    yield from wrapped((f"Warning: {text}" for text in warnings), width, "yellow")
    yield from wrapped(
        [
            f"{option('details', True)} prints every table, and {option('out', 'DIR')} writes a page with "
            "plots."
        ],
        width,
        "dim",
    )
