"""The rules of `check` as the gate's tracks, and their outcome as a verdict."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._check.findings import collapse_rule_text, loss_rule_text
from benchbench._check.gate.stopping import EarlyRule, Order, Track, has_failed
from benchbench._check.judge import check_has_figure, guards_classes, judge, tolerances_for
from benchbench._check.rules import FigureName, Rules
from benchbench._check.verdict import PAIRED_CHANGES, SHARED_ROWS, Finding, Verdict
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import all_of, counted
from benchbench._metrics.base import Metric
from benchbench._metrics.metrics import Retention, metric_of
from benchbench._metrics.result import Result
from benchbench._results.schema import STOPPED_EARLY, WOULD_BIAS

_LEFT_OPEN = "It was still open when another rule failed."
_CHECKS_ADVICE = re.compile(r"About [0-9,]+ images would tell\.( The set has [^.]*\.)?")


def _metric(baseline: Result, figure: FigureName) -> Metric:
    return metric_of(figure.key, baseline.benchmarks[figure.benchmark])


def _tolerances(baseline: Result, rules: Rules) -> dict[FigureName, float]:
    return tolerances_for(baseline, rules.benchmarks or list(baseline.benchmarks), rules)


def _figures(baseline: Result, rules: Rules) -> list[FigureName]:
    return [*(rule.figure for rule in rules.requirements), *_tolerances(baseline, rules)]


def compared_benchmarks(baseline: Result, rules: Rules) -> list[str]:
    """Return the benchmarks on which the model is held to the baseline."""
    return list(dict.fromkeys(figure.benchmark for figure in _tolerances(baseline, rules)))


def benchmarks_for(baseline: Result, rules: Rules) -> list[str]:
    """Return the benchmarks that the rules read. Raise if the baseline lacks one of their figures."""
    names = set()
    for figure in _figures(baseline, rules):
        if figure.benchmark not in baseline.benchmarks:
            raise BenchbenchError(
                f"The baseline has no {figure.benchmark}, and the gate scores only the baseline's rows. For "
                f"the rule on {figure}, make the baseline again, or run `benchbench eval` and then check."
            )
        check_has_figure(baseline, figure._replace(classes=None))
        names.add(figure.benchmark)
        if _metric(baseline, figure).needs_clean_rows:
            names.add(recorded_benchmark(figure.benchmark, baseline.benchmarks[figure.benchmark]).clean)
    return [name for name in baseline.benchmarks if name in names]


def tracks_for(baseline: Result, rules: Rules, orders: Mapping[str, Order]) -> list[Track]:
    """Return a track for each benchmark, with those of its rules that can be decided early."""
    tracks = {name: Track(name, order, []) for name, order in orders.items()}

    def add(figure: FigureName, text: str, allowed: float | None, *, is_limit: bool) -> None:
        track, metric = tracks[figure.benchmark], _metric(baseline, figure)
        weights = metric.error_weights(track.order.outcomes)
        is_planned = weights is not None and not weights[~track.order.outcomes.required].any()
        if weights is not None and is_planned and allowed is not None and figure.classes is None:
            track.rules.append(EarlyRule(text, figure, weights, allowed / 100, is_limit))
            return
        track.runs_to_end = True
        if metric.needs_clean_rows:
            tracks[track.order.outcomes.benchmark.clean].runs_to_end = True

    for rule in rules.requirements:
        is_accuracy = _metric(baseline, rule.figure).better == "higher"
        highest_error = 100 - rule.limit if is_accuracy else rule.limit
        points_right_way = is_accuracy == rule.is_floor
        add(rule.figure, str(rule), highest_error if points_right_way else None, is_limit=True)
    tolerances = _tolerances(baseline, rules)
    for figure, points in tolerances.items():
        add(figure, loss_rule_text(figure, f"{points:g}"), points, is_limit=False)
    for name in compared_benchmarks(baseline, rules):
        figures = [figure for figure in tolerances if figure.benchmark == name]
        tracks[name].guards_classes = guards_classes(baseline.benchmarks[name], figures)
    return list(tracks.values())


def check_budget(baseline: Result, rules: Rules, tracks: Sequence[Track], budget: int) -> None:
    """Raise if the budget may end before the clean rows that a computed benchmark's rule rests on."""
    rows = {track.name: track.order.available for track in tracks}
    for figure in _figures(baseline, rules):
        stored = baseline.benchmarks[figure.benchmark]
        if stored.perturbation and _metric(baseline, figure).needs_clean_rows:
            clean = recorded_benchmark(figure.benchmark, stored).clean
            # The benchmarks share the passes equally.
            fewest = sum(max(min(rows[item.name], rows[clean]), item.order.shortest) for item in tracks)
            if budget < fewest:
                raise BenchbenchError(
                    f"The rule on {figure} needs all {rows[clean]:,} rows of {clean}. Give "
                    f"{option('max_passes', fewest)} or more, or leave that rule out."
                )


def _in_metric_terms(rule: EarlyRule, metric: Metric) -> tuple[float, float, float]:
    """Return a rule's estimate and interval in percent, as a change of the metric or as its value."""
    estimate, low, high = (100 * share for share in (rule.estimate, *rule.interval()))
    if metric.better == "lower":
        return estimate, low, high
    start = 100 if rule.is_limit else 0
    return start - estimate + 0.0, start - high, start - low


def describe(rule: EarlyRule, baseline: Result) -> str:
    """Return a rule's state as a phrase, such as "mCE +1.20 (-0.40 to +2.90)"."""
    metric, sign = _metric(baseline, rule.figure), "" if rule.is_limit else "+"
    estimate, low, high = _in_metric_terms(rule, metric)
    return f"{metric.label} {estimate:{sign}.2f} ({low:{sign}.2f} to {high:{sign}.2f})"


def verdict_of(run: Result, baseline: Result, rules: Rules, tracks: Sequence[Track]) -> Verdict:
    """Return `check`'s verdict on the rows that were scored, with the early decisions in its place."""
    early = {rule.text: rule for track in tracks for rule in track.rules}
    by_name, failed = {track.name: track for track in tracks}, has_failed(tracks)
    limits = {str(rule): rule for rule in rules.requirements}

    def revise(finding: Finding) -> Finding:
        rule, track = early.get(finding.rule), by_name[finding.benchmark]
        if rule and (rule.status != "inconclusive" or failed):
            return _decided_early(finding, rule, baseline)
        if finding.images_needed:
            return replace(finding, message=_with_passes_needed(finding, track))
        limit = limits.get(finding.rule)
        if limit and _rows_left(track) and limit.holds(finding.low) != limit.holds(finding.high):
            message = f"{finding.message} {_way_out(track)}"
            return replace(finding, status="inconclusive", tolerated=False, message=message)
        return finding

    # After a failure, the other rules have too few rows, and some would be errors on so few.
    judged = judge(
        run,
        baseline,
        replace(rules, benchmarks=rules.benchmarks or list(baseline.benchmarks)),
        only={rule.figure for rule in early.values()} if failed else None,
        knows_stops=True,
        revise=revise,
    )
    findings = list(judged.findings)
    if judged.passed:
        unsure = [track for track in tracks if track.may_hide_collapse and _rows_left(track)]
        findings += [_open_classes(track, judged.findings) for track in unsure]
    passes = sum(track.done for track in tracks)
    notes = [*_notes(tracks, passes), *_notes_that_hold(judged.notes, tracks, failed)]
    return replace(judged, findings=tuple(findings), notes=tuple(notes), passes=passes)


def _rows_left(track: Track) -> int:
    return track.order.available - track.done


def _way_out(track: Track) -> str:
    if left := _rows_left(track):
        return f"The baseline has {counted(left, 'more row')}, so raise {option('max_passes')}."
    return "The baseline has no more rows, so make one on more images, or raise the tolerance."


def _open_classes(track: Track, findings: Sequence[Finding]) -> Finding:
    """Return the finding for a benchmark whose passes ran out before a collapsed class was ruled out."""
    mean = next(item for item in findings if item.benchmark == track.name and item.baseline is not None)
    message = f"The passes ran out before every class was seen to hold. {_way_out(track)}"
    rule = collapse_rule_text(track.name)
    return replace(mean, rule=rule, status="inconclusive", tolerated=False, message=message)


def _decided_early(finding: Finding, rule: EarlyRule, baseline: Result) -> Finding:
    finding = replace(finding, status=rule.status, tolerated=False, images_needed=None)
    if not rule.passes:
        return replace(finding, message=_LEFT_OPEN)
    _, low, high = _in_metric_terms(rule, _metric(baseline, rule.figure))
    change = "" if rule.is_limit else ", against the baseline"
    outcome = _LEFT_OPEN if rule.status == "inconclusive" else "That decided it early."
    message = f"{describe(rule, baseline)} after {rule.passes:,} passes{change}. {outcome}"
    return replace(finding, low=low, high=high, message=message)


def _with_passes_needed(finding: Finding, track: Track) -> str:
    """Return a finding's message with advice in passes. Only further source images add much certainty."""
    assert finding.images_needed
    more = max(round((finding.images_needed - finding.images) * track.done / finding.images, -1), 10)
    advice = f"If the measured change is the true one, about {more:,.0f} more passes would tell."
    return _CHECKS_ADVICE.sub(f"{advice} {_way_out(track)}", finding.message)


def _notes(tracks: Sequence[Track], passes: int) -> Iterator[str]:
    shares = ", ".join(f"{track.name} {track.done:,}" for track in tracks)
    yield f"Scored {counted(passes, 'row')}, with one forward pass each ({shares})."
    if any(rule.status != "inconclusive" for track in tracks for rule in track.rules):
        yield (
            "An early decision's interval allows for the stop, and each of its ends holds at least 97.5 "
            "times in 100. Its estimate is biased, so do not quote it."
        )
    if late := [track.name for track in tracks if track.runs_to_end]:
        what = "were not judged" if has_failed(tracks) else "could not be decided early"
        yield f"Some rules on {all_of(late)} {what}, because they need every row."


def _notes_that_hold(notes: Sequence[str], tracks: Sequence[Track], failed: bool) -> list[str]:
    """Drop `check`'s remarks on a method that was not used, and on figures that no rule reads."""
    rules = [rule for track in tracks for rule in track.rules]
    runs_to_end = any(track.runs_to_end for track in tracks)
    was_checked = not failed and (runs_to_end or any(rule.status == "inconclusive" for rule in rules))
    unused = [SHARED_ROWS, STOPPED_EARLY, WOULD_BIAS]
    unused += [] if was_checked else [PAIRED_CHANGES]
    unused += [] if runs_to_end else [Retention.label, Retention.label.capitalize()]
    return [note for note in notes if not any(text in note for text in unused)]
