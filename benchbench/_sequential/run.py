"""This module runs the gate: it finds the baseline's images, scores them in stages, and gives the verdict."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from benchbench._benchmarks.base import Benchmark, ComputedBenchmark, Condition
from benchbench._benchmarks.builtin.clean_sets import Custom
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from benchbench._benchmarks.shift import OWN_CORRUPTION_SET
from benchbench._data.index import ImageIndex, WantedRows
from benchbench._data.listing.locate import Location
from benchbench._data.plan import DataPlan, list_data
from benchbench._data.row_files import entries_of, only_named_files
from benchbench._eval.launch import check_before_listing
from benchbench._gate.rules import Rules
from benchbench._gate.verdict import Verdict
from benchbench._metrics.intervals import Codes, Flags
from benchbench._options import Options
from benchbench._report.run_report import write_reports
from benchbench._results.result import Result
from benchbench._results.schema import BenchmarkResult, Sample
from benchbench._results.unfinished import note_attempt
from benchbench._runtime.distributed import Ranks
from benchbench._scoring.comparability import protocol_differences
from benchbench._scoring.outcomes import Outcomes
from benchbench._scoring.paired import check_finished, stored_outcomes
from benchbench._sequential.order import Order, order_of
from benchbench._sequential.stopping import Track, has_failed, run_tracks
from benchbench._sequential.tracks import benchmarks_for, check_budget, describe, tracks_for, verdict_of
from benchbench._util.errors import BenchbenchError, log, without_repeated_warnings
from benchbench._util.notices import warn
from benchbench._util.text import counted

if TYPE_CHECKING:
    from benchbench._eval.evaluate import ModelRun
    from benchbench._eval.loop import EvalContext
    from benchbench._models.load import Model

PASSES_PER_BENCHMARK = 50_000
"""The default budget. It is what --quick spends on ImageNet-C."""


def settings_of(baseline: Result) -> dict[str, Any]:
    """Return the keywords of `evaluate` that a baseline records, which the gate takes as its defaults."""
    results = baseline.benchmarks.values()
    records = [*(item.perturbation for item in results), *(item.sample for item in results)]
    chosen = [item.selection for item in results if item.selection]
    found = {
        "seed": next((record.seed for record in records if record and record.seed is not None), None),
        "corruptions": list(dict.fromkeys(name for item in chosen for name in item.corruptions)) or None,
        "severities": sorted({level for item in chosen for level in item.severities}) or None,
    }
    return {key: value for key, value in found.items() if value is not None}


@dataclass
class _Stages:
    """This holds what scoring a prefix of one benchmark's order takes."""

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
                raise BenchbenchError(
                    f"{where} differs from the baseline's {name} in the {what} of "
                    f"{self.image_index.locate(int(self.entries[differs.argmax()]))}. Give the copy of the "
                    "data that the baseline ran on, or make the baseline again."
                )
        return np.asarray(~found.correct[rows])


def run_gate(
    model: "Model", baseline: Result, options: Options, rules: Rules, max_passes: int | None
) -> Verdict:
    """Score a model on the baseline's rows until the rules are decided, and return the verdict."""
    names = benchmarks_for(baseline, rules)
    options = _checked(options, baseline, names)
    check_before_listing([model], options, Ranks())
    budget = max_passes or PASSES_PER_BENCHMARK * len(names)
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


def _checked(options: Options, baseline: Result, names: list[str]) -> Options:
    """Return the options for just these benchmarks. Raise for what the gate cannot do."""
    out = options.run.out
    if out and baseline._folder and out.resolve() == baseline.path.resolve():
        raise BenchbenchError(f"{out} is the baseline, which the gate would write over. Give another --out.")
    if out:
        note_attempt(out, names)
    if (options.run.devices or 1) > 1 or options.data.skip_unreadable:
        flag = "--skip-unreadable" if options.data.skip_unreadable else "--devices"
        raise BenchbenchError(f"The gate scores each of the baseline's rows on one device. Leave {flag} out.")
    if options.run.gallery:
        warn("The gate writes no gallery. Run `benchbench gallery RUN --baseline RUN` after it.")
    for name in names:
        if name not in (*DATA_SETS, *COMPUTED, OWN_CORRUPTION_SET, *options.data.own_names):
            raise BenchbenchError(
                f"The baseline has {name}, which this command does not define. Give its --shift, "
                "--perturbation or --plugin, or leave it out with --benchmarks."
            )
    # Shifts and perturbations all run unless --benchmarks names some, so those without a rule are dropped.
    shifts, perturbations = (
        tuple(item for item in given or () if item[0] in names)
        for given in (options.data.shifts, options.data.perturbations)
    )
    data = replace(options.data, shifts=shifts, perturbations=perturbations)
    listed = tuple(Custom.name if name == OWN_CORRUPTION_SET else name for name in names)
    data = replace(data, benchmarks=listed, quick=False, sample=None)
    if not any(baseline.benchmarks[name].selection for name in names):
        data = replace(data, corruptions=None, severities=None)
    return replace(options, data=data)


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

    def narrow(benchmark: Benchmark, location: Location) -> Location:
        order = orders.get(benchmark.name)
        return only_named_files(location, benchmark, order.outcomes) if order else location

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
        _check_present(order, entries, image_index.where)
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


def _check_present(order: Order, entries: Codes, where: str) -> None:
    rows = order.outcomes
    if len(lacking := np.flatnonzero(entries < 0)):
        raise BenchbenchError(
            f"{where} lacks {counted(len(lacking), 'image')} of the baseline's {rows.benchmark.name}, such "
            f"as {rows.rows['image'][int(lacking[0])]}. Give the data that the baseline ran on."
        )
    if len(np.unique(rows.condition)) < rows.required.sum():
        raise BenchbenchError(
            f"{where} and the baseline's {rows.benchmark.name} share too few rows to reach every condition. "
            "Make both with the same --seed."
        )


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
