"""A run folder's result, worked out from nothing but its finished rows."""

from collections.abc import Callable, Iterable
from dataclasses import asdict

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import BUILTIN_NAMES, in_order, recorded_benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import accepting, doubt, warning, warning_texts
from benchbench._metrics import checks, migration
from benchbench._metrics.base import Outcomes, Scoring, StoredBenchmark
from benchbench._metrics.groups import group_metrics, group_results
from benchbench._metrics.masked_gradients import check_attack
from benchbench._metrics.metrics import BUILTIN_METRICS, metric_of, stored_metric, with_derived_metrics
from benchbench._metrics.result import Result
from benchbench._results.folder import RESULT_FORMAT, RunFolder
from benchbench._results.rows import data_checksum, without_pairing_rows
from benchbench._results.schema import (
    STOPPED_EARLY,
    BenchmarkResult,
    BenchmarkSetup,
    Breakdown,
    ConditionRecord,
    ConditionResult,
    Coverage,
    MetricValue,
)


class RunScorer:
    """The scorer of one run folder's benchmarks, which remembers those whose rows have not changed."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._scored: dict[str, BenchmarkResult | None] = {}

    def result_with_new_rows(self, changed: Benchmark) -> Result:
        """Return the folder's result after one benchmark's rows have been written."""
        for name, earlier in list(self._scored.items()):
            benchmark = earlier and recorded_benchmark(name, earlier)
            if not benchmark or changed.name in (name, benchmark.clean, *benchmark.scorer.needs):
                del self._scored[name]
        names = in_order([changed.name, *self._folder.benchmark_names()])
        self._scored |= {name: self._score(name) for name in names if name not in self._scored}
        if self._scored[changed.name] is None:
            raise BenchbenchError(
                f"The {changed.name} rows just written to {self._folder.path} do not read back. "
                f"Check the disk, or choose another folder with {option('out')}."
            )
        record, scored = self._folder.record, {name: item for name in names if (item := self._scored[name])}
        has_fp16 = any(
            item.audit and item.audit.fp16_rows and not item.audit.failed for item in scored.values()
        )
        return Result(
            format=RESULT_FORMAT,
            name=record.name,
            identity=record.digest,
            model=record.model,
            precision="fp16-checked" if has_fp16 else record.precision,
            benchmarks={name: with_derived_metrics(name, scored) for name in scored},
            environments=record.environments,
        )

    def outcomes(self, name: str) -> Outcomes:
        """Return the rows that a benchmark has just finished."""
        stored = self._stored(name)
        assert stored
        return stored.outcomes

    def _stored(self, name: str, *, with_pairing_rows: bool = True) -> StoredBenchmark | None:
        if (file := self._folder.finished(name)) is None:
            return None
        # Any other file is a user's renamed copy, or holds a later release's benchmark.
        is_from_plugin = file.header.setup.plugin and file.table["benchmark"][:1].to_pylist() == [name]
        if name not in BUILTIN_NAMES and not is_from_plugin:
            return None
        rows, setup = file.table if with_pairing_rows else without_pairing_rows(file.table), file.header.setup
        return StoredBenchmark(Outcomes.of(recorded_benchmark(name, setup), rows, setup.sample), setup)

    def _score(self, name: str) -> BenchmarkResult | None:
        stored = self._stored(name, with_pairing_rows=False)
        return stored and score(stored.outcomes, stored.setup, self._stored)


def score(
    outcomes: Outcomes, setup: BenchmarkSetup, rows_of: Callable[[str], StoredBenchmark | None]
) -> BenchmarkResult:
    """Return a benchmark's entry in result.json. `rows_of` gives the run's other benchmarks by name."""
    if not setup.notices and (setup.assumptions or setup.data_warnings):
        setup = migration.with_notices(setup)
    benchmark, errors = outcomes.benchmark, outcomes.errors
    scoring, metrics = Scoring(outcomes, setup, rows_of), {}
    present = {
        condition: ConditionResult(**asdict(condition), images=int(images), correct=int(images - wrong))
        for condition, images, wrong in zip(benchmark.conditions, errors.images, errors.hits, strict=True)
        if images
    }
    coverage: Coverage = "incomplete"
    if missing := checks.missing_conditions(benchmark, set(present)):
        scoring.warn(checks.incomplete_warning(benchmark, missing))
    else:
        coverage, metrics = checks.assess_coverage(scoring), _metrics(scoring)
    scoring.warn(*checks.subset_warnings(setup, len(outcomes.source_names)))
    if not checks.check_images(scoring, coverage) and not missing:
        coverage = "subset"
    if setup.sample and setup.sample.stopped_early and not missing:
        coverage = "stopped early"
        scoring.warn(
            f"{STOPPED_EARLY} by the gate, so its figures are biased and its intervals too narrow. Do not "
            "quote them. An eval into this folder reuses its rows."
        )
    if setup.audit and setup.audit.failed:
        scoring.warn(
            "The audit found that speed-ups change this model's outputs, so the rows were computed without "
            f"them. The figures hold. {option('no_speedups', True)} saves the second pass."
        )
    reference = setup.perturbation and setup.perturbation.reference
    if reference and reference.data_checksum != setup.data_checksum:
        text = f"The reference, {reference.name}, was scored on other images or labels than these."
        # A sample differs from its reference's whole set by design.
        scoring.notices.append(warning(text) if setup.sample else doubt("unpaired", text))

    manifest, is_scored = benchmark.manifest, outcomes.is_scored
    headline_rows = None if is_scored.all() else outcomes.rows.select(["checksum", "label"]).filter(is_scored)
    notices = accepting(scoring.notices, setup.accepted or ())
    return BenchmarkResult(
        **dict(setup.model_copy(update={"notices": notices or None})),
        coverage=coverage,
        images=len(outcomes.source_names),
        headline_checksum=None if headline_rows is None else data_checksum(headline_rows),
        metrics=metrics,
        counts=scoring.counts or None,
        withheld=scoring.withheld or None,
        normaliser=manifest.normaliser.name if manifest.normaliser else None,
        clean=scoring.clean_reference,
        groups=_breakdowns(scoring, ((group, None) for group in manifest.groups)),
        corruptions=_breakdowns(scoring, ((name, item.group) for name, item in manifest.corruptions.items())),
        by_group=group_results(outcomes, setup.grouping) if setup.grouping and "top1" in metrics else None,
        conditions=list(present.values()),
        missing=[ConditionRecord(**asdict(condition)) for condition in missing],
        warnings=warning_texts(notices),
        doubts=warning_texts(notice for notice in notices if notice.is_doubt) or None,
    )


def _metrics(scoring: Scoring) -> dict[str, MetricValue]:
    """Return the figures, and add what they show to the notices."""
    benchmark, setup = scoring.outcomes.benchmark, scoring.setup
    of_groups = group_metrics(scoring) if setup.grouping else ()
    metrics = [BUILTIN_METRICS[name] for name in (*benchmark.metrics, *of_groups)]
    metrics += [stored_metric(name, record) for name, record in (setup.plugin_metrics or {}).items()]
    figures = {
        metric.name: metric._stored(found) for metric in metrics if (found := metric.estimate(scoring))
    }
    scoring.note(*checks.imbalance_notes(scoring, figures))
    checks.check_class_order(scoring)
    if (settings := setup.perturbation) and settings.attack:
        check_attack(scoring, settings.attack, settings.size or 1)
    scoring.warn(*checks.near_chance(benchmark, figures))
    return figures


def _breakdowns(scoring: Scoring, parts: Iterable[tuple[str, str | None]]) -> dict[str, Breakdown]:
    def figure(key: str) -> MetricValue | None:
        estimate = metric_of(key).estimate(scoring)
        return MetricValue.of(estimate, 100) if estimate else None

    return {
        part: Breakdown(error=error, ce=figure(f"{part}.ce"), group=group)
        for part, group in parts
        if (error := figure(f"{part}.error"))
    }
