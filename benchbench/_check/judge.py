"""The verdict on a run: which rules apply, and the doubts that keep one from passing.

A rule that cannot be checked is an error, never a pass.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._check.findings import (
    COLLAPSE_RISK,
    against_baseline,
    against_limit,
    against_pair_limit,
    collapse,
    confidence_for,
    smaller_of,
)
from benchbench._check.rules import DEFAULT_TOLERANCE, EVERY_CLASS, FigureName, Requirement, Rules
from benchbench._check.verdict import PAIRED_CHANGES, SHARED_ROWS, Finding, Verdict
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, accepting, doubt, explained, open_doubts, texts, warning_texts
from benchbench._core.text import some_of, suggestion
from benchbench._metrics.checks import near_chance
from benchbench._metrics.groups import WorstGroup
from benchbench._metrics.metrics import figures_of, headline_metrics, held_metrics
from benchbench._metrics.migration import migrated
from benchbench._metrics.paired import Pair, check_finished, pair_runs
from benchbench._metrics.result import Result, class_figures
from benchbench._metrics.severities import with_severities
from benchbench._report.wording import adaptation_notes
from benchbench._results.files import CACHE_FOLDER, UNFINISHED_FILE
from benchbench._results.folder import read_unfinished
from benchbench._results.schema import AFTER_A_TRIAL, CLASS_ORDER, BenchmarkResult, MetricValue

# Means and stds that are this close, as CIFAR's and ImageNet's means are, repair nothing.
_SIMILAR = 0.05


def judge(
    run: Result,
    baseline: Result | None,
    rules: Rules,
    *,
    only: Collection[FigureName] | None = None,
    knows_stops: bool = False,
    revise: Callable[[Finding], Finding] = lambda finding: finding,
) -> Verdict:
    """Return the verdict on a run, with a finding for each limit and each comparison with the baseline.

    The keywords are for the gate. It may want `only` some figures, it `knows_stops`, having made them, and it
    may `revise` a finding before the doubts are applied.
    """
    of_pair = [rule for rule in rules.requirements if rule.figure.is_of_pair(run)]
    if baseline is None:
        _check_without_baseline(rules, of_pair)
    if run._folder and not knows_stops:
        _check_up_to_date(run, rules)
    named = {figure.key for figure in (*rules.tolerances, *(rule.figure for rule in rules.requirements))}
    run = migrated(run, named=named)
    baseline = baseline and migrated(baseline)
    names = list(
        dict.fromkeys(rules.benchmarks or [*(baseline.benchmarks if baseline else ()), *run.benchmarks])
    )
    read = [*names, *(rule.figure.benchmark for rule in rules.requirements)]
    for name in read if only is None else ():
        check_finished(run, name, knows_stops=knows_stops)
    classes_of = cache(partial(class_figures, run))
    unlike = [*_repairs(run, baseline), *_other_probe(run, baseline)] if baseline else []
    unlike = accepting(unlike, rules.accept)

    def settled(figure: FigureName, finding: Finding, against: Result | None = None) -> Finding:
        behind = figure.benchmarks_behind(run)
        notices = _notices_of(run, behind, rules)
        if against:
            notices += [*notices_of_baseline(against, behind, rules), *unlike]
        return _unless_in_doubt(revise(finding), notices)

    def is_wanted(figure: FigureName) -> bool:
        return only is None or figure in only

    findings = [
        settled(rule.figure, against_limit(run, rule, stored_figure(run, rule.figure), classes_of))
        for rule in rules.requirements
        if is_wanted(rule.figure) and rule not in of_pair
    ]
    notes = [f"Rules from {file}." for file in rules.files]
    if baseline:
        # A benchmark that is new since the baseline is still checked when a requirement names it.
        expected = {*baseline.benchmarks, *(rules.benchmarks or ())}
        required = {finding.benchmark for finding in findings} - expected
        notes += [
            f"The baseline has no {name}, so only its requirements are checked." for name in sorted(required)
        ]
        compared = [name for name in names if name not in required]
        tolerances = tolerances_for(baseline if knows_stops else run, compared, rules)
        tolerances = {figure: points for figure, points in tolerances.items() if is_wanted(figure)}
        limits = [rule for rule in of_pair if is_wanted(rule.figure)]
        if tolerances or limits or only is None:
            found = _paired_findings(run, baseline, tolerances, limits, notes, knows_stops)
            findings += [settled(figure, item, baseline) for figure, item in found if is_wanted(figure)]
        held = list(
            dict.fromkeys(item.benchmark for item in (*tolerances, *(rule.figure for rule in limits)))
        )
        doubts = [*check_baseline(baseline, held, rules), *notices_of_baseline(baseline, held, rules)]
        notes += [f"The baseline: {text}" for text in warning_texts(item for item in doubts if item.is_doubt)]
        notes += warning_texts(unlike)
    notes += _notes_on(run, dict.fromkeys(finding.benchmark for finding in findings), rules)
    notes += adaptation_notes(filter(None, [run, baseline]))
    return Verdict(run.name, baseline.name if baseline else None, rules.strict, tuple(findings), tuple(notes))


def _check_without_baseline(rules: Rules, of_pair: list[Requirement]) -> None:
    """Raise if there is no rule, or one that needs a baseline."""
    give = f"Give {option('baseline', 'RUN')}"
    if not rules.requirements:
        raise BenchbenchError(
            f"There is nothing to check. {give}, {option('require', 'imagenet-c.mce<=55')} or "
            f"{option('rules', 'FILE')}."
        )
    if rules.tolerance is not None or rules.tolerances:
        raise BenchbenchError(
            f"A tolerance is set, but there is no baseline to compare the run with. {give}."
        )
    if of_pair:
        raise BenchbenchError(
            f"{of_pair[0].figure} is a figure of two runs, but there is no baseline to compare the run with. "
            f"{give}."
        )


def _notes_on(run: Result, names: Iterable[str], rules: Rules) -> Iterator[str]:
    of_model = warning_texts(_notices_of(run, (), rules))
    yield from (f"{run.name}: {text}" for text in of_model)
    for name in names:
        if selection := run.benchmarks[name].selection:
            yield f"{name}: The run covers only {selection}."
        said = warning_texts(_notices_of(run, [name], rules))
        yield from (f"{name}: {text}" for text in said if text not in of_model)


def _check_up_to_date(run: Result, rules: Rules) -> None:
    """Raise if a later eval meant to replace figures that the rules read."""
    unfinished, read = read_unfinished(run.path), None
    # Before there was a record of it, only saved rows showed that a benchmark had been begun.
    saved = {file.parent.name for file in (run.path / CACHE_FOLDER).glob("*/*.parquet")}
    begun = saved - run.benchmarks.keys()
    unfinished = unfinished.model_copy(update={"benchmarks": [*unfinished.benchmarks, *begun]})
    if rules.benchmarks is not None:
        figures = [rule.figure for rule in rules.requirements]
        figures += [figure for figure in rules.tolerances if figure.benchmark in rules.benchmarks]
        read = [*rules.benchmarks, *(name for figure in figures for name in figure.benchmarks_behind(run))]
    if reason := unfinished.explain(run.path, read):
        rest = "" if read else f", or check the rest with {option('benchmarks')}"
        advice = f"Run that eval again, which reuses all finished work{rest}."
        if unfinished.failed_to_start:
            advice = (
                "Fix that eval's error and run it again, or delete "
                f"{run.path / UNFINISHED_FILE} to accept the earlier result."
            )
        raise BenchbenchError(f"{reason} {advice}")


def check_has_figure(result: Result, figure: FigureName) -> None:
    """Raise an error that says why a run has no such figure, either on its own or against another run."""
    check_finished(result, figure.benchmark, knows_stops=True)
    definition = recorded_benchmark(figure.benchmark, result.benchmarks[figure.benchmark])
    if not figure.is_of_pair(result):
        stored_figure(result, figure)
    elif not figure.metric(result).applies_to(definition):
        raise BenchbenchError(
            f"There is no {figure}, because no answer to those images is right. Set a limit on "
            f"{figure.benchmark}.agreement."
        )


def stored_figure(result: Result, figure: FigureName) -> MetricValue:
    """Return a run's figure, or raise an error that says why it has none."""
    check_finished(result, figure.benchmark, knows_stops=True)
    stored = with_severities(result, figure.benchmark, [figure.metric(result)]).benchmarks[figure.benchmark]
    if figure.key in (figures := figures_of(stored)):
        return figures[figure.key]
    definition = recorded_benchmark(figure.benchmark, stored)
    hint = suggestion(figure.key, figures) or f" It has {some_of(figures, 10)}."
    if reason := (stored.withheld or {}).get(figure.key):
        hint = f" {reason}"
    elif figure.metric(result).needs_clean_rows and figure.key in definition.metrics:
        is_there = definition.clean in result.benchmarks and stored.warnings
        hint = " ".join(["" if is_there else " That needs the clean set in the same run.", *stored.warnings])
    elif figure.key == WorstGroup.name:
        hint = f" Repeat its eval with {option('group_by', 'COLUMN')}, which reuses the rows."
    elif definition.selection:
        hint = f" It covers only {definition.selection}, so it has {some_of(figures, 10)}."
    raise BenchbenchError(f"The run of {result.name} has no {figure}.{hint}")


def tolerances_for(run: Result, names: list[str], rules: Rules) -> dict[FigureName, float]:
    """Return the figures that are held to the baseline, with the loss that each may have."""
    usual = DEFAULT_TOLERANCE if rules.tolerance is None else rules.tolerance
    for name in names:
        check_finished(run, name)
        if not headline_metrics(run.benchmarks[name]):
            raise BenchbenchError(
                f"The {name} run of {run.name} has no figure to compare. "
                f"{' '.join(run.benchmarks[name].warnings)} Or leave it out with {option('benchmarks')}."
            )
    tolerances = {
        FigureName(name, key): usual for name in names for key in held_metrics(run.benchmarks[name])
    }
    tolerances |= {
        figure: points
        for figure, points in rules.tolerances.items()
        if figure.benchmark in names or rules.benchmarks is None
    }
    return tolerances


def _paired_findings(
    run: Result,
    baseline: Result,
    tolerances: dict[FigureName, float],
    limits: list[Requirement],
    notes: list[str],
    knows_stops: bool,
) -> Iterator[tuple[FigureName, Finding]]:
    """Yield each finding that needs both runs' rows, and add to `notes` how they were reached."""
    if not (tolerances or limits):
        raise BenchbenchError(
            f"{run.name} and its baseline {baseline.name} share no benchmark. Run both on the same data."
        )
    for figure in (*tolerances, *(rule.figure for rule in limits)):
        check_finished(baseline, figure.benchmark)
        check_has_figure(run, figure)
        if figure.key in (baseline.benchmarks[figure.benchmark].withheld or ()):
            stored_figure(baseline, figure)
    confidence = confidence_for(max(len(tolerances), 1))
    together = f": 95% for {len(tolerances)} rules at once" if len(tolerances) > 1 else ""
    notes.append(f"{PAIRED_CHANGES} {100 * confidence:.4g}% intervals{together}.")
    if any(figure.classes == EVERY_CLASS for figure in tolerances):
        notes.append("A rule for every class widens its intervals further, for the number of classes.")
    names = dict.fromkeys(figure.benchmark for figure in tolerances)
    for name in names | dict.fromkeys(rule.figure.benchmark for rule in limits):
        figures = [figure for figure in tolerances if figure.benchmark == name]
        with_clean = any(figure.metric(run).is_paired_with_clean for figure in figures)
        pair = pair_runs(baseline, run, name, with_clean=with_clean, knows_stops=knows_stops)
        if pair.is_narrowed:
            notes.append(f"{name}: {SHARED_ROWS}.")
        notes.append(_changed_answers(pair, name))
        own = [rule for rule in limits if rule.figure.benchmark == name]
        yield from ((rule.figure, against_pair_limit(pair, run, rule)) for rule in own)
        smaller = smaller_of(pair)
        for figure in figures:
            yield figure, against_baseline(pair, smaller, figure, tolerances[figure], confidence)
        is_guarded = figures and guards_classes(smaller, figures)
        if is_guarded and (found := collapse(pair, smaller, COLLAPSE_RISK / len(names))):
            yield FigureName(name, "top1", EVERY_CLASS), found


def _changed_answers(pair: Pair, name: str) -> str:
    """Return the note on a benchmark's changed answers. A stop biases the figures, but not the counts."""
    is_stopped = smaller_of(pair).coverage == "stopped early"
    figures = "" if is_stopped or not pair.agreement.changed else f" {pair.agreement.figures_text}"
    return f"{name}: {pair.agreement}.{figures}"


def guards_classes(benchmark: BenchmarkResult, figures: Collection[FigureName]) -> bool:
    """Return whether a collapsed class fails a benchmark. A tolerance for every class replaces that rule."""
    return "top1" in benchmark.metrics and not any(figure.classes == EVERY_CLASS for figure in figures)


def _notices_of(result: Result, names: Iterable[str], rules: Rules) -> list[Notice]:
    """Return the notices of a model and of these benchmarks. Under --strict, what eval accepted is open."""
    found = list(result.model.notices or ())
    for stored in (result.benchmarks[name] for name in names if name in result.benchmarks):
        found += stored.notices or ()
    found = [replace(notice, accepted=False) for notice in found] if rules.strict else found
    return accepting(found, rules.accept)


def notices_of_baseline(baseline: Result, names: Iterable[str], rules: Rules) -> list[Notice]:
    """Return a baseline's notices, except the doubt about training images.

    The run is on the same images, so it raises that doubt itself unless the user has since settled it.
    """
    return [notice for notice in _notices_of(baseline, names, rules) if notice.kind != "training-images"]


def _repairs(run: Result, baseline: Result) -> list[Notice]:
    """Return a doubt if a trial set the run up otherwise than the baseline, which can hide a fault."""
    ours, theirs = run.model, baseline.model
    is_alike = (ours.channels == "bgr") == (theirs.channels == "bgr") and np.allclose(
        [ours.mean, ours.std], [theirs.mean, theirs.std], atol=_SIMILAR
    )
    chosen = [
        text
        for text in texts(ours.notices or (), "assumption")
        if AFTER_A_TRIAL in text
        and not (ours.classes_sha256 == theirs.classes_sha256 if CLASS_ORDER in text else is_alike)
    ]
    if not chosen:
        return []
    text = (
        f"A trial set this model up otherwise than the baseline. {' '.join(chosen)} State what it will be "
        f"served with, by {option('mean')}, {option('std')}, {option('channels')} or {option('classes')}."
    )
    return [doubt("preprocessing", text)]


def _other_probe(run: Result, baseline: Result) -> list[Notice]:
    """Return a doubt unless both were probed alike, since a better head can hide a worse backbone."""
    probes = [result.model.probe for result in (run, baseline)]
    if len({probe and (probe.method, probe.bank) for probe in probes}) == 1:
        return []
    ours, theirs = (f"a {probe}" if probe else "its own head" for probe in probes)
    way_out = f"Give both the same {option('probe')} and {option('probe_data')}."
    return [doubt("probe", f"This model was scored with {ours}, and the baseline with {theirs}. {way_out}")]


def _unless_in_doubt(finding: Finding, notices: Iterable[Notice]) -> Finding:
    """Return the finding, made inconclusive if it would let the run pass on a figure with an open doubt."""
    if not (doubts := open_doubts(notices)) or finding.status == "fail":
        return finding
    message = f"{finding.message} The figure is in doubt. {explained(doubts)}"
    return replace(finding, status="inconclusive", tolerated=False, message=message)


def check_baseline(baseline: Result, names: Iterable[str], rules: Rules) -> list[Notice]:
    """Raise if a baseline is at chance, since any model would pass. Return that doubt if it is accepted."""
    found = []
    for name in filter(baseline.benchmarks.__contains__, names):
        stored = baseline.benchmarks[name]
        # A computed benchmark has its clean set's labels, so only that set shows a broken model.
        if stored.perturbation and stored.perturbation.source in baseline.benchmarks:
            name, stored = stored.perturbation.source, baseline.benchmarks[stored.perturbation.source]
        signs = near_chance(recorded_benchmark(name, stored), stored.metrics)
        kinds = [*rules.accept, *(() if rules.strict else stored.accepted or ())]
        found += accepting([doubt("chance", f"On {name}: {text}") for text in signs], kinds)
    refuse_baseline(baseline, found)
    return list(dict.fromkeys(found))


def refuse_baseline(baseline: Result, notices: Iterable[Notice]) -> None:
    """Raise if any of a baseline's notices is an open doubt."""
    if doubts := open_doubts(notices):
        raise BenchbenchError(f"{baseline.name} cannot serve as a baseline. {explained(doubts)}")
