"""The gate's run, which scores the baseline's rows in stages and gives the verdict."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from benchbench._benchmarks.base import Benchmark
from benchbench._check.gate.stages import Stages, plan_stages
from benchbench._check.gate.stopping import Track, has_failed, run_tracks
from benchbench._check.gate.tracks import (
    benchmarks_for,
    check_budget,
    compared_benchmarks,
    describe,
    tracks_for,
    verdict_of,
)
from benchbench._check.judge import check_baseline, notices_of_baseline, refuse_baseline
from benchbench._check.rules import Rules
from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, log
from benchbench._core.notices import without_repeated_warnings
from benchbench._core.ranks import Ranks
from benchbench._core.text import all_of
from benchbench._eval.evaluate import check_before_listing
from benchbench._metrics.comparability import protocol_differences
from benchbench._metrics.result import Result
from benchbench._options import Options
from benchbench._report.run_report import write_reports
from benchbench._stats.intervals import Flags

if TYPE_CHECKING:
    from benchbench._eval.loop import EvalContext
    from benchbench._eval.model_run import ModelRun
    from benchbench._models.load import Model


def run_gate(
    model: "Model", baseline: Result, options: Options, rules: Rules, max_passes: int | None
) -> Verdict:
    """Score a model on the baseline's rows until the rules are decided. `options_for` gives the options."""
    names = benchmarks_for(baseline, rules)
    check_baseline(baseline, compared := compared_benchmarks(baseline, rules), rules)
    refuse_baseline(baseline, notices_of_baseline(baseline, compared, rules))
    check_before_listing([model], options, Ranks())
    budget = max_passes or sum(item.images for name in names for item in baseline.benchmarks[name].conditions)
    with without_repeated_warnings():
        stages, data = plan_stages(baseline, names, options, budget)
        orders = {name: item.order for name, item in stages.items()}
        tracks = tracks_for(baseline, rules, orders)
        check_budget(baseline, rules, tracks, budget)
        from benchbench._eval.model_run import claimed_runs

        taken = baseline._folder.resolve() if baseline._folder else None
        with claimed_runs([model], data, options, Ranks(), is_gate=True, avoiding=taken) as ([run], context):
            result = _run(run, context(run), baseline, stages, tracks, budget)
            if run.tuner.has_failed:
                # Early stages may have decided a rule on rows that the audit has since replaced.
                tracks = tracks_for(baseline, rules, orders)
                result = _run(run, context(run), baseline, stages, tracks, budget)
    return verdict_of(result, baseline, rules, tracks)


def _run(
    run: "ModelRun",
    context: "EvalContext",
    baseline: Result,
    stages: Mapping[str, Stages],
    tracks: list[Track],
    budget: int,
) -> Result:
    from benchbench._eval.loop import run_jobs

    is_quiet = context.options.run.quiet
    context = replace(context, options=replace(context.options, run=replace(context.options.run, quiet=True)))

    def commit(name: str, size: int, *, is_stopped: bool) -> None:
        benchmark = run.device_models[name][0]
        job = run.job(name, context, stages[name].index_of(benchmark, size, is_stopped=is_stopped))
        run_jobs(context, [job])

    def score(track: Track, size: int) -> Flags:
        name = track.name
        if not track.done:
            _check_conditions(run.device_models[name][0], track.order.outcomes.benchmark)
        commit(name, size, is_stopped=True)
        if not track.done:
            _check_protocol(run.scored(run.device_models[name][0]), baseline, name)
        return stages[name].wrong(run.outcomes(name), size)

    report = (lambda _: None) if is_quiet else partial(_report, baseline, dict.fromkeys(stages, 0))
    run_tracks(tracks, score, budget, report)
    failed = has_failed(tracks)
    # Clean sets come first, because a shift records the clean rows that it was run with.
    for track in sorted(tracks, key=lambda item: not item.order.outcomes.benchmark.is_clean):
        # A benchmark that ran out of rows or of passes was not stopped by what its rows showed.
        if track.done == stages[track.name].order.available or (
            not failed and (track.is_open or track.done == budget)
        ):
            commit(track.name, track.done, is_stopped=False)
    for track in tracks:
        result = run.result_after(run.device_models[track.name][0])
    if context.options.writes_files:
        write_reports(result, [track.name for track in tracks])
    return result


def _report(baseline: Result, reported: dict[str, int], track: Track) -> None:
    """Log a benchmark's intervals each time that its passes have doubled, and when it is decided."""
    is_decided = all(rule.status != "inconclusive" for rule in track.rules) or has_failed([track])
    if track.done >= 2 * reported[track.name] or (is_decided and track.rules and not track.runs_to_end):
        # A rule's figures stand still once it is decided.
        if moved := [rule for rule in track.rules if rule.passes > reported[track.name]]:
            states = "; ".join(describe(rule, baseline) for rule in moved)
            log.info("%s, after %s passes: %s", track.name, f"{max(rule.passes for rule in moved):,}", states)
        reported[track.name] = track.done


def _check_conditions(benchmark: Benchmark, stored: Benchmark) -> None:
    if benchmark.conditions != stored.conditions:
        raise BenchbenchError(
            f"The baseline's {benchmark.name} has other conditions than these settings give. Give the "
            "settings that the baseline ran with."
        )


def _check_protocol(run: Result, baseline: Result, name: str) -> None:
    if differences := protocol_differences(baseline, run, name):
        raise BenchbenchError(
            f"The baseline's {name} and this run differ in {all_of(differences)}. Give the settings "
            "that the baseline ran with, or make the baseline again."
        )
