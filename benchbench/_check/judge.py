"""The application of rules to a run. A rule that cannot be checked is an error, never a pass."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial

from benchbench._benchmarks.display import attack_of, describe_attack
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._check.classes import (
    COLLAPSE_RISK,
    ClassFinding,
    class_label,
    classes_named,
    collapse,
    joined,
)
from benchbench._check.doubts import check_baseline, notices_of, notices_of_baseline, repairs, unless_in_doubt
from benchbench._check.regression import Regression, confidence_for
from benchbench._check.rules import DEFAULT_TOLERANCE, EVERY_CLASS, Figure, Requirement, Rules
from benchbench._check.verdict import Finding, Verdict
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warning_texts
from benchbench._core.text import counted, some_of, suggestion
from benchbench._metrics.added_metrics import with_added_metrics
from benchbench._metrics.metrics import Metric, figures_of, headline_metrics, metric_of
from benchbench._metrics.paired import Pair, check_finished, is_defined_differently, pair_runs
from benchbench._metrics.per_class import ClassFigure, class_figures
from benchbench._report.wording import figure_text
from benchbench._results.files import CACHE_FOLDER
from benchbench._results.result import Result
from benchbench._results.schema import BenchmarkResult, MetricValue
from benchbench._results.unfinished import UNFINISHED_FILE, read_unfinished
from benchbench._stats.paired import Change


def judge(
    run: Result,
    baseline: Result | None,
    rules: Rules,
    *,
    only: Collection[Figure] | None = None,
    knows_stops: bool = False,
    revise: Callable[[Finding], Finding] = lambda finding: finding,
) -> Verdict:
    """Return the verdict on a run, with a finding for each limit and each comparison with the baseline.

    The keywords are for the gate. It may want `only` some figures, it `knows_stops`, having made them, and it
    may `revise` a finding before the doubts are applied.
    """
    if baseline is None and not rules.requirements:
        raise BenchbenchError(
            "There is nothing to check. Give --baseline RUN, --require 'imagenet-c.mce<=55' or --rules FILE."
        )
    if baseline is None and (rules.tolerance is not None or rules.tolerances):
        raise BenchbenchError(
            "A tolerance is set, but there is no baseline to compare the run with. Give --baseline RUN."
        )
    if run._folder and not knows_stops:
        _check_up_to_date(run, rules)
    named = {figure.key for figure in (*rules.tolerances, *(rule.figure for rule in rules.requirements))}
    run = with_added_metrics(run, named=named)
    baseline = baseline and with_added_metrics(baseline)
    names = list(
        dict.fromkeys(rules.benchmarks or [*(baseline.benchmarks if baseline else ()), *run.benchmarks])
    )
    read = [*names, *(rule.figure.benchmark for rule in rules.requirements)]
    for name in read if only is None else ():
        check_finished(run, name, knows_stops=knows_stops)
    classes_of = cache(partial(class_figures, run))
    repaired = repairs(run, baseline, rules) if baseline else []

    def settled(figure: Figure, finding: Finding, against: Result | None = None) -> Finding:
        behind = _benchmarks_behind(run, figure)
        notices = notices_of(run, behind, rules)
        if against:
            notices += [*notices_of_baseline(against, behind, rules), *repaired]
        return unless_in_doubt(revise(finding), notices)

    findings = [
        settled(requirement.figure, _absolute(run, requirement, classes_of))
        for requirement in rules.requirements
        if only is None or requirement.figure in only
    ]
    notes = [f"Rules from {file}." for file in rules.files]
    if baseline:
        # A benchmark that is new since the baseline is still checked when a requirement names it.
        required = {finding.benchmark for finding in findings} - {
            *baseline.benchmarks,
            *(rules.benchmarks or ()),
        }
        notes += [
            f"The baseline has no {name}, so only its requirements are checked." for name in sorted(required)
        ]
        compared = [name for name in names if name not in required]
        tolerances = tolerances_for(baseline if knows_stops else run, compared, rules)
        tolerances = {
            figure: points for figure, points in tolerances.items() if only is None or figure in only
        }
        if tolerances or only is None:
            found = _regressions(run, baseline, tolerances, notes, knows_stops)
            findings += [
                settled(figure, finding, baseline)
                for figure, finding in found
                if only is None or figure in only
            ]
        held = list(dict.fromkeys(figure.benchmark for figure in tolerances))
        doubts = [*check_baseline(baseline, held, rules), *notices_of_baseline(baseline, held, rules)]
        notes += [f"The baseline: {text}" for text in warning_texts(item for item in doubts if item.is_doubt)]
        notes += warning_texts(repaired)
    notes += _notes_on(run, dict.fromkeys(finding.benchmark for finding in findings), rules)
    return Verdict(run.name, baseline.name if baseline else None, rules.strict, tuple(findings), tuple(notes))


def _notes_on(run: Result, names: Iterable[str], rules: Rules) -> Iterator[str]:
    of_model = warning_texts(notices_of(run, (), rules))
    yield from (f"{run.name}: {text}" for text in of_model)
    for name in names:
        if selection := run.benchmarks[name].selection:
            yield f"{name}: The run covers only {selection}."
        said = warning_texts(notices_of(run, [name], rules))
        yield from (f"{name}: {text}" for text in said if text not in of_model)


def _check_up_to_date(run: Result, rules: Rules) -> None:
    """Raise if a later eval meant to replace figures that the rules read."""
    unfinished, read = read_unfinished(run.path), None
    # Before there was a record of it, only saved rows showed that a benchmark had been begun.
    begun = {
        file.parent.name for file in (run.path / CACHE_FOLDER).glob("*/*.parquet")
    } - run.benchmarks.keys()
    unfinished = unfinished.model_copy(update={"benchmarks": [*unfinished.benchmarks, *begun]})
    if rules.benchmarks is not None:
        figures = [rule.figure for rule in rules.requirements]
        figures += [figure for figure in rules.tolerances if figure.benchmark in rules.benchmarks]
        read = [*rules.benchmarks, *(name for figure in figures for name in _benchmarks_behind(run, figure))]
    if reason := unfinished.explain(run.path, read):
        rest = "" if read else ", or check the rest with --benchmarks"
        advice = f"Run that eval again, which reuses all finished work{rest}."
        if unfinished.failed_to_start:
            advice = (
                "Fix that eval's error and run it again, or delete "
                f"{run.path / UNFINISHED_FILE} to accept the earlier result."
            )
        raise BenchbenchError(f"{reason} {advice}")


def _benchmarks_behind(result: Result, figure: Figure) -> list[str]:
    """Return the figure's benchmark, and the clean set if the figure rests on that as well."""
    name = figure.benchmark
    if name in result.benchmarks and _metric(result, figure).needs_clean_rows:
        return [name, recorded_benchmark(name, result.benchmarks[name]).clean]
    return [name]


def _metric(result: Result, figure: Figure) -> Metric:
    return metric_of(figure.key, *result.benchmarks.values())


def stored_figure(result: Result, figure: Figure) -> MetricValue:
    """Return a run's figure, or raise an error that says why it has none."""
    check_finished(result, figure.benchmark, knows_stops=True)
    figures = figures_of(result.benchmarks[figure.benchmark])
    if figure.key not in figures:
        definition = recorded_benchmark(figure.benchmark, result.benchmarks[figure.benchmark])
        hint = suggestion(figure.key, figures) or f" It has {some_of(figures, 10)}."
        if reason := (result.benchmarks[figure.benchmark].withheld or {}).get(figure.key):
            hint = f" {reason}"
        elif _metric(result, figure).needs_clean_rows and figure.key in definition.metrics:
            warnings = result.benchmarks[figure.benchmark].warnings
            is_there = definition.clean in result.benchmarks and warnings
            hint = " ".join(["" if is_there else " That needs the clean set in the same run.", *warnings])
        elif definition.selection:
            hint = f" It covers only {definition.selection}, so it has {some_of(figures, 10)}."
        raise BenchbenchError(f"The run of {result.name} has no {figure}.{hint}")
    return figures[figure.key]


def _attack(benchmark: BenchmarkResult) -> str | None:
    return describe_attack(attack) if (attack := attack_of(benchmark)) else None


def _absolute(
    run: Result, rule: Requirement, classes_of: Callable[[str], Mapping[str, ClassFigure]]
) -> Finding:
    figure = rule.figure
    whole, benchmark = stored_figure(run, figure), run.benchmarks[figure.benchmark]
    if figure.classes is None:
        return _against_limit(rule, benchmark, _metric(run, figure).label, benchmark.images, whole)
    scored, known = (
        classes_of(figure.benchmark),
        recorded_benchmark(figure.benchmark, benchmark).shown_classes,
    )
    found = {
        name: ClassFinding(
            _against_limit(rule, benchmark, class_label(name), *scored[name]),
            scored[name].top1.value * (1 if rule.is_floor else -1),
        )
        for name in classes_named(figure, known, scored)
    }
    return joined(figure, found, known, is_whole=not benchmark.sample)


def _against_limit(
    rule: Requirement, benchmark: BenchmarkResult, label: str, images: int, metric: MetricValue
) -> Finding:
    holds = rule.holds(metric.value)
    # 55.004 against a limit of 55 must not read as 55.00.
    is_close = metric.value != rule.limit and round(metric.value, 2) == round(rule.limit, 2)
    message = f"{label} is {metric.value:.{6 if is_close else 2}f} ({metric.low:.2f} to {metric.high:.2f})."
    if rule.holds(metric.low) != rule.holds(metric.high):
        message += " The limit lies inside that interval."
    return Finding(
        rule=str(rule),
        status="pass" if holds else "fail",
        benchmark=rule.figure.benchmark,
        coverage=benchmark.coverage,
        images=images,
        value=metric.value,
        baseline=None,
        low=metric.low,
        high=metric.high,
        message=message,
        attack=_attack(benchmark),
    )


def tolerances_for(run: Result, names: list[str], rules: Rules) -> dict[Figure, float]:
    """Return the figures that are held to the baseline, with the loss that each may have."""
    usual = DEFAULT_TOLERANCE if rules.tolerance is None else rules.tolerance
    for name in names:
        check_finished(run, name)
        if not headline_metrics(run.benchmarks[name]):
            raise BenchbenchError(
                f"The {name} run of {run.name} has no figure to compare. "
                f"{' '.join(run.benchmarks[name].warnings)} Or leave it out with --benchmarks."
            )
    tolerances = {
        Figure(name, key): usual for name in names for key in headline_metrics(run.benchmarks[name])
    }
    tolerances |= {
        figure: points
        for figure, points in rules.tolerances.items()
        if figure.benchmark in names or rules.benchmarks is None
    }
    return tolerances


def loss_rule_text(figure: Figure, allowed: str) -> str:
    """Return what a verdict calls the rule that holds a figure to the baseline."""
    return f"{figure} loses at most {allowed}"


def _regressions(
    run: Result,
    baseline: Result,
    tolerances: dict[Figure, float],
    notes: list[str],
    knows_stops: bool,
) -> Iterator[tuple[Figure, Finding]]:
    if not tolerances:
        raise BenchbenchError(
            f"{run.name} and its baseline {baseline.name} share no benchmark. Run both on the same data."
        )
    for figure in tolerances:
        check_finished(baseline, figure.benchmark)
        stored_figure(run, figure)
        if figure.key in (baseline.benchmarks[figure.benchmark].withheld or ()):
            stored_figure(baseline, figure)
    confidence = confidence_for(len(tolerances))
    together = f": 95% for {len(tolerances)} rules at once" if len(tolerances) > 1 else ""
    notes.append(f"Changes have paired {100 * confidence:.4g}% intervals{together}.")
    if any(figure.classes == EVERY_CLASS for figure in tolerances):
        notes.append("A rule for every class widens its intervals further, for the number of classes.")
    names = dict.fromkeys(figure.benchmark for figure in tolerances)
    for name in names:
        figures = [figure for figure in tolerances if figure.benchmark == name]
        pair = pair_runs(
            baseline,
            run,
            name,
            with_clean=any(_metric(run, figure).is_paired_with_clean for figure in figures),
            knows_stops=knows_stops,
        )
        if pair.is_narrowed:
            notes.append(
                f"{name}: one run is a sample of the other, so both are scored on the rows they share."
            )
        smaller = min(run.benchmarks[name], baseline.benchmarks[name], key=_rows)
        for figure in figures:
            yield figure, _against_baseline(pair, smaller, figure, tolerances[figure], confidence)
        if guards_classes(smaller, figures) and (
            found := collapse(pair, smaller, COLLAPSE_RISK / len(names))
        ):
            yield Figure(name, "top1", EVERY_CLASS), found


def guards_classes(benchmark: BenchmarkResult, figures: Collection[Figure]) -> bool:
    """Return whether a collapsed class fails a benchmark. A tolerance for every class replaces that rule."""
    return "top1" in benchmark.metrics and not any(figure.classes == EVERY_CLASS for figure in figures)


def _rows(benchmark: BenchmarkResult) -> int:
    return sum(condition.images for condition in benchmark.conditions)


def _against_baseline(
    pair: Pair, benchmark: BenchmarkResult, figure: Figure, tolerance: float, confidence: float
) -> Finding:
    meaning = metric_of(figure.key, *pair.results)
    if figure.classes is not None:
        return _classes_against_baseline(pair, benchmark, figure, tolerance, confidence)
    if is_defined_differently(figure.key, *pair.results):
        raise BenchbenchError(
            f"{figure} is missing from the baseline, or its plug-in was changed since. Run both again "
            "with the same plug-in, which reuses their rows."
        )
    if (change := pair.change(figure.key)) is None:
        cause = (
            "needs the same clean images in both runs"
            if meaning.is_paired_with_clean
            else "has no paired interval"
        )
        raise BenchbenchError(f"{figure} {cause}. Drop its tolerance, or set a limit on it with require.")
    return _judge_change(pair, benchmark, figure, meaning.label, change, tolerance, confidence)


def _classes_against_baseline(
    pair: Pair, benchmark: BenchmarkResult, figure: Figure, tolerance: float, confidence: float
) -> Finding:
    changes, known = pair.top1_by_class, pair.first.benchmark.shown_classes
    names = classes_named(figure, known, changes)
    # The classes share their rule's chance of a false alarm, so the other rules stay as sharp as they were.
    confidence = 1 - (1 - confidence) / len(names)
    found = {
        name: ClassFinding(
            _judge_change(pair, benchmark, figure, class_label(name), changes[name], tolerance, confidence),
            changes[name].value,
        )
        for name in names
    }
    return joined(figure, found, known, is_whole=pair.covers_first)


def _judge_change(
    pair: Pair,
    benchmark: BenchmarkResult,
    figure: Figure,
    label: str,
    change: Change,
    tolerance: float,
    confidence: float,
) -> Finding:
    meaning = metric_of(figure.key, *pair.results)
    allowed = f"{tolerance:g}"
    if not meaning.percent:
        # It has no scale of its own, so its tolerance is a share of the baseline's.
        allowed, tolerance = f"{allowed}%", tolerance / 100 * abs(change.first)
    regression = Regression(change, meaning.better == "higher", tolerance, confidence)
    low, high = change.interval(confidence)
    direction = "worse" if regression.loss > 0 else "better" if regression.loss < 0 else "unchanged"
    message = (
        f"{label} went from {figure_text(change.first)} to {figure_text(change.second)}: {direction}, "
        f"{figure_text(change.value, signed=True)} ({low:+.2f} to {high:+.2f})."
    )
    needed, is_open = None, regression.status == "inconclusive"
    if is_open:
        needed, images = regression.images_needed, counted(change.sources, "image")
        if not regression.is_within:
            message += f" That loss is over {allowed}, though on {images} it could be chance. "
        else:
            message += f" On {images}, a loss of up to {regression.largest_loss:.2f} is not ruled out"
            message += ". " if pair.covers_first else ", and the baseline has rows that this run lacks. "
        official = pair.first.benchmark.manifest.images if figure.classes is None else None
        message += _advice(needed, benchmark, official)
    return Finding(
        rule=loss_rule_text(figure, allowed),
        status=regression.status,
        benchmark=figure.benchmark,
        coverage=benchmark.coverage,
        images=change.sources,
        value=change.second,
        baseline=change.first,
        low=low,
        high=high,
        message=message,
        images_needed=needed,
        tolerated=is_open and regression.is_within and pair.covers_first,
        attack=_attack(benchmark),
    )


def _advice(needed: int | None, benchmark: BenchmarkResult, official: int | None) -> str:
    if needed is None:
        return "No number of images would tell at this tolerance: raise it."
    advice = f"About {needed:,} images would tell."
    if official and needed > official:
        more_passes = (
            "try a larger --sample, or " if benchmark.sample and len(benchmark.conditions) > 1 else ""
        )
        advice += f" The set has {official:,}, so {more_passes}raise the tolerance."
    return advice
