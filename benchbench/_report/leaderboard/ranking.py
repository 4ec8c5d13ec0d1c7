"""Ranked tables of comparable results, with their statistical ties."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warn
from benchbench._metrics.comparability import images_of, protocol_of
from benchbench._metrics.metrics import headline_metrics, metric_of
from benchbench._report.leaderboard.folder import ResultFile
from benchbench._report.leaderboard.models import ListedModel
from benchbench._results.schema import BenchmarkResult, Coverage
from benchbench._stats.intervals import Estimate, difference

# Equal counts, summed in another order, differ in their last bits.
_DECIMALS = 8
_UNRANKED = ("incomplete", "stopped early")


@dataclass
class Row:
    """One model's figures. Copies of a result share a row, even under different names."""

    models: list[ListedModel]
    stored: ResultFile
    benchmark: BenchmarkResult
    repeat: int | None = None
    """The number of this run, if several runs of one model gave different figures."""
    rank: int = 0
    tied_with: list[int] = field(default_factory=list)

    @property
    def label(self) -> str:
        """All the row's names joined with "=", and the run's number if there is one."""
        names = " = ".join(listed.label for listed in self.models)
        return f"{names}, run {self.repeat}" if self.repeat else names


@dataclass(frozen=True)
class Ranking:
    """The results of one benchmark that share a protocol and images, best first."""

    name: str
    metrics: list[str]
    """The headline metrics. The first one decides the rank."""
    rows: list[Row]


def rankings_of(name: str, models: list[ListedModel]) -> list[Ranking]:
    """Return a benchmark's rankings, starting with the one closest to the official protocol."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in _rows_of(name, models):
        if _can_be_ranked(row.benchmark):
            groups[ascii(protocol_of(row.stored.result, name)), images_of(row.benchmark)].append(row)
    order = sorted(groups, key=lambda key: (min(map(_distance_from_official, groups[key])), key))
    return [_ranked(name, _without_copies(groups[key])) for key in order]


def incomplete_rows(name: str, models: list[ListedModel]) -> list[Row]:
    """Return a row for each distinct result of the benchmark that cannot be ranked."""
    rows = [row for row in _rows_of(name, models) if not _can_be_ranked(row.benchmark)]
    return list({(row.label, row.benchmark.data_checksum): row for row in rows}.values())


def _can_be_ranked(benchmark: BenchmarkResult) -> bool:
    return benchmark.coverage not in _UNRANKED and bool(headline_metrics(benchmark))


def _rows_of(name: str, models: list[ListedModel]) -> list[Row]:
    return [
        Row([listed], stored, stored.result.benchmarks[name])
        for listed in models
        for stored in listed.results
        if name in stored.result.benchmarks
    ]


def _distance_from_official(row: Row) -> tuple[int, ...]:
    benchmark = row.benchmark
    return (
        bool(benchmark.class_subset),
        bool(benchmark.generated),
        not benchmark.standard,
        bool(benchmark.selection),
        -benchmark.protocol,
        get_args(Coverage).index(benchmark.coverage),
        -(benchmark.sample.passes if benchmark.sample else benchmark.images),
    )


def _losses(row: Row) -> tuple[float, ...]:
    """Return a row's headline figures, signed so that lower is better."""
    return tuple(
        round(row.benchmark.metrics[key].value, _DECIMALS)
        * (1 if metric_of(key, row.benchmark).better == "lower" else -1)
        for key in headline_metrics(row.benchmark)
    )


def _without_copies(rows: list[Row]) -> list[Row]:
    kept: dict[tuple[str, tuple[float, ...]], Row] = {}
    for row in rows:
        (listed,) = row.models
        first = kept.setdefault((listed.identity, _losses(row)), row)
        # Only a copy that has its rows beside it gets the metrics that were added after it was stored.
        if len(row.benchmark.metrics) > len(first.benchmark.metrics):
            first.stored, first.benchmark = row.stored, row.benchmark
        if not any(listed is known for known in first.models):
            first.models.append(listed)
    return list(kept.values())


def _ranked(name: str, rows: list[Row]) -> Ranking:
    metrics = headline_metrics(rows[0].benchmark)
    if odd := next((row for row in rows if headline_metrics(row.benchmark) != metrics), None):
        raise BenchbenchError(
            f"{rows[0].stored.file} and {odd.stored.file} share a protocol for {name} but not its metrics, "
            "so one was altered. Run its eval command again."
        )
    rows = sorted(rows, key=_losses)
    _number_repeats(name, rows)
    losses = [_losses(row)[0] for row in rows]
    figures = [row.benchmark.metrics[metrics[0]] for row in rows]
    estimates = [Estimate(figure.value, figure.low, figure.high) for figure in figures]
    for row, loss in zip(rows, losses, strict=True):
        row.rank = losses.index(loss) + 1
    for row, ours in zip(rows, estimates, strict=True):
        others = ((other, theirs) for other, theirs in zip(rows, estimates, strict=True) if other is not row)
        row.tied_with = sorted({other.rank for other, theirs in others if _is_tie(ours, theirs)})
    return Ranking(name, metrics, rows)


def _is_tie(first: Estimate, second: Estimate) -> bool:
    gap = difference(first, second)
    return gap.low <= 0 <= gap.high


def _number_repeats(name: str, rows: list[Row]) -> None:
    by_label: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_label[row.label].append(row)
    for label, repeats in by_label.items():
        if len(repeats) > 1:
            files = " and ".join(str(row.stored.file) for row in repeats)
            warn(f"{files} give {label} different figures on the same {name} images. Each is listed.")
            for number, row in enumerate(repeats, 1):
                row.repeat = number
