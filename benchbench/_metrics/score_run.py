"""A run folder's result, worked out from nothing but its finished rows."""

from collections.abc import Callable, Iterable
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.computed import code_digest
from benchbench._benchmarks.registry import BUILTIN_NAMES, in_order, recorded_benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import accepting, doubt, warning, warning_texts
from benchbench._metrics.added_metrics import with_derived_metrics
from benchbench._metrics.chance import near_chance
from benchbench._metrics.data_checks import (
    assess_coverage,
    check_images,
    incomplete_warning,
    missing_conditions,
    subset_warnings,
)
from benchbench._metrics.imbalance import imbalance_notes
from benchbench._metrics.metrics import BUILTIN_METRICS, PLUGIN_METRICS, Metric, metric_of, stored_metric
from benchbench._metrics.outcomes import Outcomes, Scoring, StoredBenchmark
from benchbench._results.folder import RunFolder
from benchbench._results.result import RESULT_FORMAT, Result
from benchbench._results.rows import PUBLIC_COLUMNS, data_checksum, metric_column, without_partners
from benchbench._results.schema import (
    BenchmarkResult,
    BenchmarkSetup,
    Breakdown,
    ConditionRecord,
    ConditionResult,
    Coverage,
    MetricRecord,
    MetricValue,
)
from benchbench._stats.intervals import Floats

_MAX_METRIC_VALUE = 1e100
_RECHECKED_ROWS = 1000


class RunScorer:
    """The scorer of one run folder's benchmarks, which remembers those whose rows have not changed."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._scored: dict[str, BenchmarkResult | None] = {}

    def result_with_new_rows(self, changed: Benchmark) -> Result:
        """Return the folder's result after one benchmark's rows have been written."""
        for name, earlier in list(self._scored.items()):
            benchmark = earlier and recorded_benchmark(name, earlier)
            if not benchmark or changed.name in (name, benchmark.clean, *benchmark.needs):
                del self._scored[name]
        names = in_order([changed.name, *self._folder.benchmark_names()])
        self._scored |= {name: self._score(name) for name in names if name not in self._scored}
        if self._scored[changed.name] is None:
            raise BenchbenchError(
                f"The {changed.name} rows just written to {self._folder.path} do not read back. "
                "Check the disk, or choose another folder with --out."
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
            benchmarks=with_derived_metrics(scored),
            environments=record.environments,
        )

    def outcomes(self, name: str) -> Outcomes:
        """Return the rows that a benchmark has just finished."""
        stored = self._stored(name)
        assert stored
        return stored.outcomes

    def _stored(self, name: str, *, with_partners: bool = True) -> StoredBenchmark | None:
        if (file := self._folder.finished(name)) is None:
            return None
        # Any other file is a user's renamed copy, or holds a later release's benchmark.
        is_from_plugin = file.header.setup.plugin and file.table["benchmark"][:1].to_pylist() == [name]
        if name not in BUILTIN_NAMES and not is_from_plugin:
            return None
        rows, setup = file.table if with_partners else without_partners(file.table), file.header.setup
        return StoredBenchmark(Outcomes.of(recorded_benchmark(name, setup), rows, setup.sample), setup)

    def _score(self, name: str) -> BenchmarkResult | None:
        stored = self._stored(name, with_partners=False)
        return stored and score(stored.outcomes, stored.setup, self._stored)


def score(
    outcomes: Outcomes, setup: BenchmarkSetup, rows_of: Callable[[str], StoredBenchmark | None]
) -> BenchmarkResult:
    """Return a benchmark's entry in result.json. `rows_of` gives the run's other benchmarks by name."""
    benchmark, errors = outcomes.benchmark, outcomes.errors
    scoring, metrics = Scoring(outcomes, setup, rows_of), {}
    present = {
        condition: ConditionResult(**asdict(condition), images=int(images), correct=int(images - wrong))
        for condition, images, wrong in zip(benchmark.conditions, errors.images, errors.hits, strict=True)
        if images
    }
    coverage: Coverage = "incomplete"
    if missing := missing_conditions(benchmark, set(present)):
        scoring.warn(incomplete_warning(benchmark, missing))
    else:
        coverage, metrics = assess_coverage(scoring), _metrics(scoring)
    scoring.warn(*subset_warnings(setup, len(outcomes.source_names)))
    if not check_images(scoring, coverage) and not missing:
        coverage = "subset"
    if setup.sample and setup.sample.stopped_early and not missing:
        coverage = "stopped early"
        scoring.warn(
            "Stopped early by the gate, so its figures are biased and its intervals too narrow. Do not quote "
            "them. An eval into this folder reuses its rows."
        )
    if setup.audit and setup.audit.failed:
        scoring.warn(
            "The audit found that speed-ups change this model's outputs, so the rows were computed without "
            "them. The figures hold. --no-speedups saves the second pass."
        )
    reference = setup.perturbation and setup.perturbation.reference
    if reference and reference.data_checksum != setup.data_checksum:
        text = f"The reference, {reference.name}, was scored on other images or labels than these."
        # A sample differs from its reference's whole set by design.
        scoring.notices.append(warning(text) if setup.sample else doubt("unpaired", text))

    manifest, is_scored = benchmark.manifest, outcomes.required[outcomes.condition]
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
        conditions=list(present.values()),
        missing=[ConditionRecord(**asdict(condition)) for condition in missing],
        warnings=warning_texts(notices),
        doubts=warning_texts(notice for notice in notices if notice.is_doubt) or None,
    )


def _figure(metric: Metric, scoring: Scoring) -> MetricValue | None:
    estimate = metric.estimate(scoring)
    return MetricValue.of(estimate, 100 if metric.percent else 1) if estimate else None


def _metrics(scoring: Scoring) -> dict[str, MetricValue]:
    benchmark, from_plugins = scoring.outcomes.benchmark, scoring.setup.plugin_metrics or {}
    metrics = [BUILTIN_METRICS[name] for name in benchmark.metrics]
    metrics += [stored_metric(name, record) for name, record in from_plugins.items()]
    figures = {
        metric.name: figure.model_copy(update={"label": metric.label, "better": metric.better})
        for metric in metrics
        if (figure := _figure(metric, scoring))
    }
    scoring.note(*imbalance_notes(scoring, figures))
    for check in benchmark.row_checks:
        check(scoring)
    scoring.warn(*near_chance(benchmark, figures))
    return figures


def _breakdowns(scoring: Scoring, parts: Iterable[tuple[str, str | None]]) -> dict[str, Breakdown]:
    return {
        part: Breakdown(error=error, ce=_figure(metric_of(f"{part}.ce"), scoring), group=group)
        for part, group in parts
        if (error := _figure(metric_of(f"{part}.error"), scoring))
    }


def with_plugin_metrics(benchmark: Benchmark, rows: pa.Table) -> tuple[pa.Table, dict[str, MetricRecord]]:
    """Add a column for each plug-in metric, so that scoring and pairing do not need the plug-in."""
    records = {}
    for name, metric in PLUGIN_METRICS.items():
        try:
            if not metric.applies_to(benchmark):
                continue
            values, some = (
                _values(metric, rows),
                _values(metric, rows[: min(_RECHECKED_ROWS, len(rows) // 3 + 1)]),
            )
        except Exception as error:
            raise _bad_metric(name, benchmark, f"failed ({describe(error)}). Fix it") from error
        if values.shape != (len(rows),):
            problem = (
                f"returned shape {list(values.shape)} for {len(rows):,} rows. Return one number for each"
            )
            raise _bad_metric(name, benchmark, problem)
        if not (np.abs(values) < _MAX_METRIC_VALUE).all():
            raise _bad_metric(name, benchmark, "returned NaN or an infinite value. Return finite numbers")
        if some.ndim != 1 or not np.allclose(values[: len(some)], some):
            problem = "gives a row another value among other rows. Compute each from its own row alone"
            raise _bad_metric(name, benchmark, problem)
        if metric.percent and not 0 <= values.min() <= values.max() <= 1:
            problem = f"returned values from {values.min():g} to {values.max():g}"
            raise _bad_metric(name, benchmark, f"{problem}. Return shares in 0..1, or set percent = False")
        rows = rows.append_column(metric_column(name), pa.array(values))
        records[name] = MetricRecord(
            label=metric.label or name,
            better=metric.better,
            percent=metric.percent,
            headline=metric.headline,
            code=code_digest(type(metric).per_image),
        )
    return rows, records


def _values(metric: Metric, rows: pa.Table) -> Floats:
    import pandas as pd

    frame = rows.select(PUBLIC_COLUMNS).to_pandas()
    order, values = frame.index, metric.per_image(frame)
    # A Series that was sorted or grouped still says which row each value belongs to.
    return np.asarray(values.reindex(order) if isinstance(values, pd.Series) else values, dtype=np.float64)


def _bad_metric(name: str, benchmark: Benchmark, problem: str) -> BenchbenchError:
    return BenchbenchError(
        f"On {benchmark.name}, the metric {name} {problem}, and run the same command. The rows are saved."
    )
