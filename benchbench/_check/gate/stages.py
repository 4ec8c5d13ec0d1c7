"""The files behind each stage of a gate, and the checks that they are the baseline's."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._check.gate.stopping import Order, order_of
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import counted
from benchbench._data.index import ImageIndex, WantedRows
from benchbench._data.locate import Location
from benchbench._data.plan import DataPlan, list_data
from benchbench._data.row_files import entries_of, only_named_files
from benchbench._metrics.base import Outcomes
from benchbench._metrics.paired import check_finished, stored_outcomes
from benchbench._metrics.result import Result
from benchbench._options import Options
from benchbench._results.schema import BenchmarkResult, Sample
from benchbench._stats.intervals import Codes, Flags


@dataclass
class Stages:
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
        narrowed = replace(narrowed, sample=None if is_whole else sample, place_in_plan=None)
        if not isinstance(benchmark, ComputedBenchmark):
            return narrowed
        wanted: dict[str, list[Condition]] = defaultdict(list)
        for source, code in zip(rows.source[:size].tolist(), rows.condition[:size].tolist(), strict=True):
            wanted[rows.source_names[source]].append(rows.benchmark.conditions[code])
        drawn_from = stored.perturbation.drawn_from if stored.perturbation else None
        return replace(narrowed, wanted=WantedRows(wanted, drawn_from))

    def wrong(self, found: Outcomes, size: int) -> Flags:
        """Return which of the first rows a model got wrong, after checking that it saw the same images."""
        expected, name, where = self.order.outcomes, found.benchmark.name, self.image_index.where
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
                raise _other_data(self.image_index, expected, what, int(self.entries[differs.argmax()]))
        return np.asarray(~found.correct[rows])


def plan_stages(
    baseline: Result, names: list[str], options: Options, budget: int
) -> tuple[dict[str, Stages], DataPlan]:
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
        _check_present(order.outcomes, entries, image_index.where)
        _check_nothing_added(rows[name], stored, image_index)
        _check_labels(order.outcomes, entries, image_index)
        stages[name] = Stages(stored, order, replace(image_index, sample=None), entries, seeds[name])
        first = image_index.only(np.unique(entries[: order.shortest]))
        data[benchmark] = replace(first, sample=None, place_in_plan=None, images_for_trials=image_index)
    if absent := [name for name in names if name not in stages]:
        raise BenchbenchError(
            f"There is no data for {absent[0]}. Give it, or leave it out with {option('benchmarks')}."
        )
    if budget < (fewest := sum(item.order.shortest for item in stages.values())):
        raise BenchbenchError(
            f"{option('max_passes', budget)} cannot reach every condition. The minimum is "
            f"{option('max_passes', fewest)}."
        )
    return stages, data


def _narrowed(orders: Mapping[str, Order], benchmark: Benchmark, location: Location) -> Location:
    """Spare a set its listing if the baseline had all of it. Any other may have gained images."""
    order = orders.get(benchmark.name)
    if order and order.outcomes.pool == benchmark.manifest.images:
        return only_named_files(location, benchmark, order.outcomes)
    return location


def _other_data(image_index: ImageIndex, rows: Outcomes, what: str, entry: int) -> BenchbenchError:
    """Return the error for a file whose bytes or label are not the baseline's."""
    return BenchbenchError(
        f"{image_index.where} differs from the baseline's {rows.benchmark.name} in the {what} of "
        f"{image_index.locate(entry)}. Give the copy of the data that the baseline ran on, or make the "
        "baseline again."
    )


def _check_present(rows: Outcomes, entries: Codes, where: str) -> None:
    if len(lacking := np.flatnonzero(entries < 0)):
        raise BenchbenchError(
            f"{where} lacks {counted(len(lacking), 'image')} of the baseline's {rows.benchmark.name}, such "
            f"as {rows.rows['image'][int(lacking[0])]}. Give the data that the baseline ran on, and its "
            f"{option('split')}, which is all if it was scored whole."
        )
    if len(np.unique(rows.condition)) < rows.required.sum():
        raise BenchbenchError(
            f"{where} and the baseline's {rows.benchmark.name} share too few rows to reach every condition. "
            f"Make both with the same {option('seed')}."
        )


def _check_nothing_added(rows: Outcomes, stored: BenchmarkResult, image_index: ImageIndex) -> None:
    own = image_index.benchmark
    is_scored = np.isin(own.class_map.labels, stored.class_subset or own.class_map.labels)[image_index.labels]
    listed = set(map(own.source.photograph_of, compress(image_index.ids, is_scored)))
    new = listed - {*rows.source_names, *(own.source.photograph_of(item.image) for item in stored.skipped)}
    pool = (stored.perturbation and stored.perturbation.drawn_from) or rows.pool
    # A sample does not name the images that it left out, so only their number tells.
    if (added := len(new) - max(pool - len(rows.source_names), 0)) > 0:
        example = f", such as {min(new)}" if added == len(new) else ""
        raise BenchbenchError(
            f"{image_index.where} has {counted(added, 'image')} that the baseline's {rows.benchmark.name} "
            f"lacks{example}. Make the baseline again, or give the data that it ran on."
        )


def _check_labels(rows: Outcomes, entries: Codes, image_index: ImageIndex) -> None:
    is_same_order = image_index.benchmark.class_map.labels == rows.benchmark.class_map.labels
    if is_same_order and (differs := image_index.labels[image_index.image[entries]] != rows.label).any():
        raise _other_data(image_index, rows, "label", int(entries[differs.argmax()]))
