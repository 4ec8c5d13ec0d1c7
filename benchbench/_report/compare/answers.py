"""How each run's answers differ from the first run's, as a table, as notes and as records."""

from collections.abc import Collection, Iterator

from benchbench._benchmarks.display import attack_of
from benchbench._core.errors import option
from benchbench._metrics.agreement import PAIR_METRICS, Agreement, changed_text
from benchbench._report.compare.pairing import NARROWED, ComparedRuns
from benchbench._report.document import Cell, Table
from benchbench._report.seed_groups import SeedGroup
from benchbench._report.wording import cells, figure_cell, with_arrow


def answers_table(compared: ComparedRuns) -> Table | None:
    """Return a line for each later run and each benchmark on which it pairs with the first, if any does."""
    rows = []
    for row in compared.others:
        lines = [
            [
                Cell(compared.title(name) + NARROWED * pairing.is_narrowed),
                Cell(f"{found.changed:,} of {found.answers:,}"),
                *(figure_cell(found.figures.get(key)) for key in PAIR_METRICS),
            ]
            for name in compared.benchmarks
            if (pairing := compared.pairing(row, name)) and (found := pairing.agreement)
        ]
        rows += [[Cell(row.name)], *lines] if lines and compared.others[1:] else lines
    if not rows:
        return None
    header = cells("Benchmark", "Changed", *(with_arrow(item).capitalize() for item in PAIR_METRICS.values()))
    subject = "each run" if compared.others[1:] else compared.others[0].name
    notes = list(answer_notes(compared, compared.benchmarks, PAIR_METRICS))
    if any(NARROWED in line[0].text for line in rows if line[1:]):
        notes.append(f"{NARROWED} Counted on the rows that both runs have.")
    return Table(f"The answers of {subject} against those of {compared.first.name}", header, rows, notes)


def _totals(compared: ComparedRuns, row: SeedGroup) -> tuple[int, int]:
    """Return how many of a row's answers changed on all benchmarks, and how many it shares with the first."""
    paired = [found for name in compared.benchmarks if (found := compared.agreement(row, name))]
    return sum(found.changed for found in paired), sum(found.answers for found in paired)


def changed_in_all(compared: ComparedRuns, row: SeedGroup) -> str:
    """Return how many of a run's answers differ from the first's on all benchmarks, or "" if none does."""
    changed, answers = _totals(compared, row)
    return changed_text(changed, answers) if changed else ""


def changed_by_row(compared: ComparedRuns) -> list[str]:
    """Return one note with each later row's count of changed answers, if any has some."""
    totals = [_totals(compared, row) for row in compared.others]
    if not any(changed for changed, _ in totals):
        return []
    counts = (f"{changed:,} of {answers:,}" if answers else "n/a" for changed, answers in totals)
    return [f"Answers changed, row by row: {'; '.join(counts)}."]


def answer_notes(compared: ComparedRuns, names: Collection[str], keys: Collection[str]) -> Iterator[str]:
    """Yield what a reader must know of these figures of a pair, on these benchmarks."""
    yield " ".join(metric.definition for key, metric in PAIR_METRICS.items() if key in keys)
    if any(attack_of(result) for name in names for result in compared.results(name)):
        yield "Under an attack, each model answers images that were made against it, so the two saw others."


def group_notes(compared: ComparedRuns) -> list[str]:
    """Return why a group has no figure of a pair, if the comparison has one."""
    note = (
        "Agreement is between two single runs, so a group has none. To count changed answers, compare its "
        f"members without {option('group')}."
    )
    return [note] if compared.has_groups and compared.others else []


def answer_fields(found: Agreement | None) -> dict[str, float | None]:
    """Return the counts and figures as fields of a record. They are the same fields where there are none."""
    broken, fixed = found.flips if found and found.flips else (None, None)
    return {
        "paired_answers": found.answers if found else None,
        "changed_answers": found.changed if found else None,
        "right_to_wrong": broken,
        "wrong_to_right": fixed,
        **{
            key + suffix: getattr(found and found.figures.get(key), end, None)
            for key in PAIR_METRICS
            for suffix, end in (("", "value"), ("_low", "low"), ("_high", "high"))
        },
    }
