"""The classes that a rule names, their joint finding, and the finding for a class that collapses."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from benchbench._check.rules import EVERY_CLASS, Figure
from benchbench._check.verdict import Finding
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import composed, printable, some_of, suggestion
from benchbench._metrics.paired import Pair
from benchbench._report.wording import figure_text
from benchbench._results.schema import BenchmarkResult

COLLAPSE_RISK = 0.05
"""How often an equally good model may seem to have a collapsed class, over all classes and benchmarks."""

_WORST_FIRST = ("fail", "inconclusive", "pass")


class ClassFinding(NamedTuple):
    """A rule's outcome for one class. The lower the margin, the worse the class did."""

    finding: Finding
    margin: float


def class_label(name: str) -> str:
    """Return what messages call a class's top-1."""
    return f"top-1 of '{printable(name)}'"


def classes_named(figure: Figure, known: Collection[str], scored: Collection[str]) -> list[str]:
    """Return the classes of a figure, among the `scored` ones. Raise if it names another."""
    typed = figure.classes or ""
    if typed == EVERY_CLASS:
        return list(scored)
    by_text = {composed(name): name for name in known} | {name: name for name in known}
    bare = typed.strip()
    unquoted = bare[1:-1] if bare[:1] + bare[-1:] in ("''", '""') else bare
    name = next(
        (by_text[text] for text in (typed, composed(typed), composed(unquoted)) if text in by_text), None
    )
    if name is None:
        hint = suggestion(unquoted, by_text) or f" Its classes are {some_of(map(printable, known), 10)}."
        raise BenchbenchError(f"{figure.benchmark} has no class '{printable(unquoted)}'.{hint}")
    if name not in scored:
        raise BenchbenchError(
            f"{figure} cannot be checked, because no image of that class was scored. Add some to the set, or "
            "run a larger sample."
        )
    return [name]


def joined(
    figure: Figure, found: Mapping[str, ClassFinding], known: Collection[str], *, is_whole: bool
) -> Finding:
    """Return a rule's finding, which is that of its worst class. `is_whole` says that no rows are left."""

    def rank(name: str) -> tuple[int, bool, float]:
        finding, margin = found[name]
        return _WORST_FIRST.index(finding.status), finding.tolerated, margin

    order = sorted(found, key=rank)
    worst = found[order[0]].finding
    if figure.classes != EVERY_CLASS:
        return worst
    alike = [printable(name) for name in order if found[name].finding.status == worst.status]
    outcome = {"fail": "Fails", "inconclusive": "Undecided", "pass": "Holds"}[worst.status]
    names = "" if worst.status == "pass" else f" ({some_of(alike)})"
    message = f"{outcome} for {len(alike):,} of {len(found):,} classes{names}. The worst: {worst.message}"
    if absent := [printable(name) for name in known if name not in found]:
        message += f" No image was scored of {some_of(absent)}, so the rule is undecided there."
        if worst.status == "pass" or worst.tolerated:
            worst = replace(worst, status="inconclusive", tolerated=is_whole)
    return replace(worst, message=message)


def collapse_rule_text(benchmark: str) -> str:
    """Return what a verdict calls the rule that no class collapses."""
    return f"{Figure(benchmark, 'top1', EVERY_CLASS)} keeps half of the baseline's"


def collapse(pair: Pair, benchmark: BenchmarkResult, risk: float) -> Finding | None:
    """Return a failure if any class lost over half of its top-1 beyond chance, which the mean may hide."""
    if not (names := pair.collapsed_classes(risk)):
        return None
    changes, name = pair.top1_by_class, pair.first.benchmark.name
    names.sort(key=lambda item: changes[item].value)
    worst = changes[names[0]]
    message = (
        f"Over half was lost in {len(names):,} of {len(changes):,} classes "
        f"({some_of(map(printable, names))}), which is beyond chance. The worst: {class_label(names[0])} "
        f"went from {figure_text(worst.first)} to {figure_text(worst.second)}."
    )
    low, high = worst.interval()
    return Finding(
        rule=collapse_rule_text(name),
        status="fail",
        benchmark=name,
        coverage=benchmark.coverage,
        images=worst.sources,
        value=worst.second,
        baseline=worst.first,
        low=low,
        high=high,
        message=message,
    )
