"""The gate's run: it finds the baseline's images, scores them in stages, and gives the verdict."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._check.doubts import check_baseline, notices_of_baseline, refuse_baseline
from benchbench._check.gate.order import Order, order_of
from benchbench._check.gate.same_images import check_same_images, other_data
from benchbench._check.gate.stopping import Track, has_failed, run_tracks
from benchbench._check.gate.tracks import (
    benchmarks_for,
    check_budget,
    compared_benchmarks,
    describe,
    tracks_for,
    verdict_of,
)
from benchbench._check.rules import Rules
from benchbench._check.verdict import Verdict
from benchbench._core.errors import BenchbenchError, log, without_repeated_warnings
from benchbench._core.runtime.distributed import Ranks
from benchbench._data.index import ImageIndex, WantedRows
from benchbench._data.locate import Location
from benchbench._data.plan import DataPlan, list_data
from benchbench._data.row_files import entries_of, only_named_files
from benchbench._eval.launch import check_before_listing
from benchbench._metrics.comparability import protocol_differences
from benchbench._metrics.outcomes import Outcomes
from benchbench._metrics.paired import check_finished, stored_outcomes
from benchbench._options import Options
from benchbench._report.run_report import write_reports
from benchbench._results.result import Result
from benchbench._results.schema import BenchmarkResult, Sample
from benchbench._stats.intervals import Codes, Flags

if TYPE_CHECKING:
    from benchbench._eval.evaluate import ModelRun
    from benchbench._eval.loop import EvalContext
    from benchbench._models.load import Model


@dataclass
class _Stages:
    """What scoring a prefix of one benchmark's order takes."""

    stored: BenchmarkResult
    """The baseline's result."""
    order: Order
    image_index: ImageIndex
    entries: Codes
    """The index's entry behind each row of the order."""
    seed: int

    def index_of(self, benchmark: Benchmark, size: int, *, is_stopped: bool) -> ImageIndex:
        """Return the index of the first rows, recorded as a sample unless they are all that there is."""
        rows, stored = self.order.outcomes, self.stored
        sample = Sample(
            seed=self.seed,
            passes=size,
            drawn_from=rows.pool,
            of_whole_set=stored.coverage in ("full", "sample"),
            stopped_early=is_stopped or None,
        )
        is_whole = size == rows.pool * rows.required.sum() and not stored.sample
        narrowed = self.image_index.only(np.unique(self.entries[:size]))
        narrowed = replace(narrowed, sample=None if is_whole else sample, turn=None)
        if not isinstance(benchmark, ComputedBenchmark):
            return narrowed
        wanted: dict[str, list[Condition]] = defaultdict(list)
        for source, code in zip(rows.source[:size].tolist(), rows.condition[:size].tolist(), strict=True):
            wanted[rows.source_names[source]].append(rows.benchmark.conditions[code])
        drawn_from = stored.perturbation.drawn_from if stored.perturbation else None
        return replace(narrowed, wanted=WantedRows(wanted, drawn_from))

    def wrong(self, found: Outcomes, size: int, where: str) -> Flags:
        """Return which of the first rows a model got wrong, after checking that it saw the same images."""
        expected, name = self.order.outcomes, found.benchmark.name
        if len(found.source) != size:
            raise BenchbenchError(f"Some images of {name} in {where} could not be read. Replace them.")
        place = {source: code for code, source in enumerate(expected.source_names)}
        source = np.array([place[item] for item in found.source_names])[found.source]
        keys = found.condition.astype(np.int64) * len(place) + source
        by_key = np.argsort(keys)
        wanted = expected.condition[:size].astype(np.int64) * len(place) + expected.source[:size]
        rows = by_key[keys[by_key].searchsorted(wanted)]
        for column, what in (("label", "label"), ("checksum", "bytes")):
            differs = found.rows[column].to_numpy()[rows] != expected.rows[column].to_numpy()[:size]
            if differs.any():
                raise other_data(self.image_index, expected, what, int(self.entries[differs.argmax()]))
        return np.asarray(~found.correct[rows])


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
        stages, data = _plan(baseline, names, options, budget)
        orders = {name: item.order for name, item in stages.items()}
        tracks = tracks_for(baseline, rules, orders)
        check_budget(baseline, rules, tracks, budget)
        from benchbench._eval.evaluate import claimed_runs

        taken = baseline._folder.resolve() if baseline._folder else None
        with claimed_runs([model], data, options, Ranks(), avoiding=taken) as ([run], context):
            result = _run(run, context(run), baseline, stages, tracks, budget)
            if run.tuner.has_failed:
                # Early stages may have decided a rule on rows that the audit has since replaced.
                tracks = tracks_for(baseline, rules, orders)
                result = _run(run, context(run), baseline, stages, tracks, budget)
    return verdict_of(result, baseline, rules, tracks)


def _narrowed(orders: Mapping[str, Order], benchmark: Benchmark, location: Location) -> Location:
    """Spare a set its listing if the baseline had all of it. Any other may have gained images."""
    order = orders.get(benchmark.name)
    if order and order.outcomes.pool == benchmark.manifest.images:
        return only_named_files(location, benchmark, order.outcomes)
    return location


def _plan(
    baseline: Result, names: list[str], options: Options, budget: int
) -> tuple[dict[str, _Stages], DataPlan]:
    """Order each benchmark's rows and find their files. The plan holds only the first stage's."""
    rows, seeds = {}, {}
    for name in names:
        check_finished(baseline, name)
        rows[name], sample = stored_outcomes(baseline, name), baseline.benchmarks[name].sample
        seeds[name] = sample.seed if sample else options.run.seed
    orders = {
        name: order_of(rows[name], seeds[name], max(budget, len(rows[name].required))) for name in names
    }

    narrow = partial(_narrowed, orders)
    stages, data = {}, {}
    for benchmark, image_index in list_data(options.data, options.settings, narrow).items():
        if (name := benchmark.name) not in names:
            continue
        if name in stages:
            raise BenchbenchError(f"{name} could come from several clean sets. Give only the baseline's.")
        order, stored = orders[name], baseline.benchmarks[name]
        if pack := image_index.sample:
            held = np.flatnonzero(entries_of(rows[name], benchmark, image_index) >= 0)
            if len(held) and len(held) < len(rows[name].source):
                order = order_of(rows[name].only(held), pack.seed, max(budget, len(rows[name].required)))
        entries = entries_of(order.outcomes, benchmark, image_index)
        check_same_images(order, entries, rows[name], stored, image_index)
        stages[name] = _Stages(stored, order, replace(image_index, sample=None), entries, seeds[name])
        first = image_index.only(np.unique(entries[: order.shortest]))
        data[benchmark] = replace(first, sample=None, turn=None, trial_pool=image_index)
    if absent := [name for name in names if name not in stages]:
        raise BenchbenchError(
            f"There is no data for {absent[0]}. Give it, or leave it out with --benchmarks."
        )
    if budget < (fewest := sum(item.order.shortest for item in stages.values())):
        raise BenchbenchError(
            f"--max-passes {budget} cannot reach every condition. The minimum is --max-passes {fewest}."
        )
    return stages, data


def _run(
    run: "ModelRun",
    context: "EvalContext",
    baseline: Result,
    stages: Mapping[str, _Stages],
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
        return stages[name].wrong(run.outcomes(name), size, stages[name].image_index.where)

    run_tracks(
        tracks,
        score,
        budget,
        (lambda _: None) if is_quiet else partial(_report, baseline, dict.fromkeys(stages, 0)),
    )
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
        states = "; ".join(describe(rule, baseline) for rule in track.rules if rule.passes)
        log.info("%s, after %s passes%s", track.name, f"{track.done:,}", f": {states}" if states else ".")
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
            f"The baseline's {name} and this run differ in {' and '.join(differences)}. Give the settings "
            "that the baseline ran with, or make the baseline again."
        )
