"""One rule's finding: a figure against a limit or the baseline, for a whole benchmark or for its classes."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from scipy.special import ndtri

from benchbench._benchmarks.display import attack_of, describe_attack
from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._check.rules import EVERY_CLASS, FigureName, Requirement
from benchbench._check.verdict import Finding, Status
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import composed, counted, printable, some_of, suggestion
from benchbench._metrics.agreement import Agreement
from benchbench._metrics.metrics import metric_of
from benchbench._metrics.paired import Pair, is_defined_differently
from benchbench._metrics.result import ClassFigure, Result
from benchbench._report.wording import figure_text
from benchbench._results.schema import STORED_DECIMALS, BenchmarkResult, MetricValue
from benchbench._stats.paired import CONFIDENCE, Change

PASS_RISK = 0.0125
"""How often a loss over the tolerance is proved to be within it. The gate's looks take as much again."""

_POWER = 0.8
# Means of 0s and 1s miss a round figure in their last digits, and 0.5 is not over a tolerance of 0.5.
_ROUNDING = 1e-9

COLLAPSE_RISK = 0.05
"""How often an equally good model may seem to have a collapsed class, over all classes and benchmarks."""
_WORST_FIRST = ("fail", "inconclusive", "pass")


def confidence_for(rules: int) -> float:
    """Return the level at which this many intervals all hold together 95 times in 100 (Bonferroni)."""
    return 1 - (1 - CONFIDENCE) / rules


@dataclass(frozen=True)
class Regression:
    """One figure's paired change from the baseline, with the loss that is tolerated."""

    change: Change
    higher_is_better: bool
    tolerance: float
    confidence: float

    @property
    def loss(self) -> float:
        """How much worse the figure became. An improvement is negative."""
        return -self.change.value if self.higher_is_better else self.change.value

    @property
    def is_within(self) -> bool:
        """Whether the measured loss is within the tolerance."""
        return self.loss <= self.tolerance + _ROUNDING

    @property
    def largest_loss(self) -> float:
        """The largest loss that the rows do not rule out."""
        risk = min(PASS_RISK, (1 - self.confidence) / 2)
        return min(self.loss + self.change.margin(risk), self.change.span)

    @property
    def status(self) -> Status:
        """The outcome: a pass is proved, and a failure is a significant loss over the tolerance."""
        if self.largest_loss <= self.tolerance + _ROUNDING:
            return "pass"
        low, high = self.change.interval(self.confidence)
        is_significant = (high < 0) if self.higher_is_better else (low > 0)
        return "fail" if is_significant and not self.is_within else "inconclusive"

    @property
    def images_needed(self) -> int | None:
        """How many images would decide the rule four times in five, if the loss is as measured.

        The value is None if no number of images would.
        """
        margin = self.tolerance - self.loss if self.is_within else self.loss
        if margin <= _ROUNDING:
            return None
        reach = float(ndtri((1 + self.confidence) / 2) + ndtri(_POWER)) * self.change.standard_error
        # On a handful of images, the interval is wide for want of degrees of freedom as well.
        images = max(self.change.sources * (reach / margin) ** 2, 2 * self.change.sources)
        step = 10 ** max(0, int(math.log10(images)) - 1)
        return int(math.ceil(images / step) * step)


def against_limit(
    run: Result, rule: Requirement, whole: MetricValue, classes_of: Callable[[str], Mapping[str, ClassFigure]]
) -> Finding:
    """Return the finding for a fixed limit. `whole` is the run's figure over all classes."""
    figure, benchmark = rule.figure, run.benchmarks[rule.figure.benchmark]

    def finding(label: str, images: int, metric: MetricValue) -> Finding:
        # 55.004 against a limit of 55 must not read as 55.00.
        is_close = metric.value != rule.limit and round(metric.value, 2) == round(rule.limit, 2)
        value = f"{metric.value:.{6 if is_close else 2}f}"
        message = f"{label} is {value} ({metric.low:.2f} to {metric.high:.2f})."
        if rule.holds(metric.low) != rule.holds(metric.high):
            message += " The limit lies inside that interval."
        return Finding(
            rule=str(rule),
            status="pass" if rule.holds(metric.value) else "fail",
            benchmark=figure.benchmark,
            coverage=benchmark.coverage,
            images=images,
            value=metric.value,
            baseline=None,
            low=metric.low,
            high=metric.high,
            message=message,
            attack=_attack(benchmark),
        )

    if figure.classes is None:
        return finding(figure.metric(run).label, benchmark.images, whole)
    scored = classes_of(figure.benchmark)
    known = recorded_benchmark(figure.benchmark, benchmark).class_map.shown
    names = sorted(
        _classes_named(figure, known, scored),
        key=lambda name: scored[name].top1.value * (1 if rule.is_floor else -1),
    )
    found = {name: finding(_class_label(name), *scored[name]) for name in names}
    return _worst_class(figure, found, known, is_whole=not benchmark.sample)


def against_pair_limit(pair: Pair, run: Result, rule: Requirement) -> Finding:
    """Return the finding for a limit on a figure of the pair, such as its agreement.

    As with any limit the value decides, but on part of the baseline's rows the whole interval must.
    """
    found = against_limit(run, rule, pair.agreement.figures[rule.figure.key], lambda _: {})
    found = replace(found, images=pair.images, coverage=smaller_of(pair).coverage)
    if not pair.covers_first and rule.holds(found.low) != rule.holds(found.high):
        message = f"{found.message} This run lacks some of the baseline's rows, which would decide it."
        found = replace(found, status="inconclusive", message=message)
    return _with_answers(found, pair.agreement)


def smaller_of(pair: Pair) -> BenchmarkResult:
    """Return the result of the run with fewer rows, or the second if they have as many."""
    return min(pair.results[::-1], key=lambda stored: sum(item.images for item in stored.conditions))


def _with_answers(finding: Finding, agreement: Agreement) -> Finding:
    return replace(finding, answers=agreement.answers, changed_answers=agreement.changed)


def loss_rule_text(figure: FigureName, allowed: str) -> str:
    """Return what a verdict calls the rule that holds a figure to the baseline."""
    return f"{figure} loses at most {allowed}"


def against_baseline(
    pair: Pair, benchmark: BenchmarkResult, figure: FigureName, tolerance: float, confidence: float
) -> Finding:
    """Return the finding for a figure's change. `benchmark` is the result of the run with fewer rows."""
    meaning = metric_of(figure.key, *pair.results)

    def finding(label: str, change: Change, confidence: float) -> Finding:
        allowed, points = f"{tolerance:g}", tolerance
        if not meaning.percent:
            # It has no scale of its own, so its tolerance is a share of the baseline's.
            allowed, points = f"{allowed}%", tolerance / 100 * abs(change.first)
        regression = Regression(change, meaning.better == "higher", points, confidence)
        low, high = change.interval(confidence)
        direction = "no net change" if pair.agreement.changed else "unchanged"
        if abs(regression.loss) > _ROUNDING:
            direction = "worse" if regression.loss > 0 else "better"
        before, after = round(change.first, STORED_DECIMALS), round(change.second, STORED_DECIMALS)
        message = (
            f"{label} went from {figure_text(before)} to {figure_text(after)}: {direction}, "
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
            value=after,
            baseline=before,
            low=low,
            high=high,
            message=message,
            images_needed=needed,
            tolerated=is_open and regression.is_within and pair.covers_first,
            attack=_attack(benchmark),
        )

    if figure.classes is not None:
        changes, known = pair.top1_by_class, pair.first.benchmark.class_map.shown
        names = sorted(_classes_named(figure, known, changes), key=lambda name: changes[name].value)
        # The classes share their rule's chance of a false alarm, so that the other rules stay as sharp.
        each = 1 - (1 - confidence) / len(names)
        found = {name: finding(_class_label(name), changes[name], each) for name in names}
        return _worst_class(figure, found, known, is_whole=pair.covers_first)
    if is_defined_differently(figure.key, *pair.results):
        raise BenchbenchError(
            f"{figure} is missing from the baseline, or its plug-in was changed since. Run both again "
            "with the same plug-in, which reuses their rows."
        )
    if (change := pair.change(figure.key)) is None:
        needs_clean = meaning.is_paired_with_clean
        cause = "needs the same clean images in both runs" if needs_clean else "has no paired interval"
        raise BenchbenchError(f"{figure} {cause}. Drop its tolerance, or set a limit on it with require.")
    whole = finding(meaning.label, change, confidence)
    # Beside one corruption or severity, the benchmark's count would be taken for that part's.
    return whole if "." in figure.key else _with_answers(whole, pair.agreement)


def _attack(benchmark: BenchmarkResult) -> str | None:
    return describe_attack(attack) if (attack := attack_of(benchmark)) else None


def _advice(needed: int | None, benchmark: BenchmarkResult, official: int | None) -> str:
    if needed is None:
        return "No number of images would tell at this tolerance: raise it."
    advice = f"About {needed:,} images would tell."
    if official and needed > official:
        can_grow = benchmark.sample and len(benchmark.conditions) > 1
        more_passes = f"try a larger {option('sample')}, or " if can_grow else ""
        advice += f" The set has {official:,}, so {more_passes}raise the tolerance."
    return advice


def _class_label(name: str) -> str:
    """Return what messages call a class's top-1."""
    return f"top-1 of '{printable(name)}'"


def _classes_named(figure: FigureName, known: Collection[str], scored: Collection[str]) -> list[str]:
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


def _worst_class(
    figure: FigureName, found: Mapping[str, Finding], known: Collection[str], *, is_whole: bool
) -> Finding:
    """Return a rule's finding, given those of its classes from the worst figure to the best.

    `is_whole` says that no rows are left.
    """
    order = sorted(found, key=lambda name: (_WORST_FIRST.index(found[name].status), found[name].tolerated))
    worst = found[order[0]]
    if figure.classes != EVERY_CLASS:
        return worst
    alike = [printable(name) for name in order if found[name].status == worst.status]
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
    return f"{FigureName(benchmark, 'top1', EVERY_CLASS)} keeps half of the baseline's"


def collapse(pair: Pair, benchmark: BenchmarkResult, risk: float) -> Finding | None:
    """Return a failure if any class lost over half of its top-1 beyond chance, which the mean may hide."""
    if not (names := pair.collapsed_classes(risk)):
        return None
    changes, name = pair.top1_by_class, pair.first.benchmark.name
    names.sort(key=lambda item: changes[item].value)
    worst = changes[names[0]]
    message = (
        f"Over half was lost in {len(names):,} of {len(changes):,} classes "
        f"({some_of(map(printable, names))}), which is beyond chance. The worst: {_class_label(names[0])} "
        f"went from {figure_text(worst.first)} to {figure_text(worst.second)}."
    )
    low, high = worst.interval()
    return Finding(
        rule=collapse_rule_text(name),
        status="fail",
        benchmark=name,
        coverage=benchmark.coverage,
        images=worst.sources,
        value=round(worst.second, STORED_DECIMALS),
        baseline=round(worst.first, STORED_DECIMALS),
        low=low,
        high=high,
        message=message,
    )
