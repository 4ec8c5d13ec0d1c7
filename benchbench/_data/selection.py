"""Narrowing of a run to the corruptions and severities that --corruptions and --severities name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import warn
from benchbench._core.text import loosely, suggestion
from benchbench._data.index import ImageIndex
from benchbench._options import DataOptions
from benchbench._results.schema import Selection

_LEFT_OUT = "Left out %s, which has none of the chosen conditions."


def needed_corruptions(benchmark: Benchmark, options: DataOptions) -> tuple[str, ...]:
    """Return those of a set's corruptions that a run with these options can score."""
    manifest = benchmark.manifest
    if options.corruptions:
        wanted = set(map(loosely, options.corruptions))
        return tuple(name for name in manifest.corruptions if loosely(name) in wanted)
    lacks_severities = options.severities and set(manifest.severities) - set(options.severities)
    lacks_extras = options.quick or options.sample or lacks_severities
    return tuple(manifest.scored_corruptions if lacks_extras else manifest.corruptions)


def selected(
    data: dict[Benchmark, ImageIndex], options: DataOptions, unlisted: Sequence[Benchmark] = ()
) -> dict[Benchmark, ImageIndex]:
    """Return the benchmarks with only the chosen conditions. Those without severities stay whole.

    `unlisted` are the run's sets that have none of the chosen corruptions.
    """
    if options.corruptions is None and options.severities is None:
        return data
    graded = [benchmark for benchmark in (*unlisted, *data) if _severities(benchmark)]
    if options.benchmarks and options.corruptions and not any(map(_corruptions, graded)):
        warn("--corruptions is not used: none of the chosen benchmarks has corruptions.")
        return selected(data, replace(options, corruptions=None))
    if options.benchmarks and not graded:
        warn("--severities is not used: none of the chosen benchmarks has severities.")
        return data
    _check_choice(graded, options)
    for benchmark in unlisted:
        warn(_LEFT_OUT % benchmark.name)
    narrowed = {}
    for benchmark, image_index in data.items():
        if benchmark not in graded:
            narrowed[benchmark] = image_index
        elif not (selection := _selection(benchmark, options)):
            warn(_LEFT_OUT % benchmark.name)
        elif options.corruptions is None and list(selection.severities) == _severities(benchmark):
            narrowed[benchmark] = image_index
        else:
            chosen, is_computed = (
                replace(benchmark, selection=selection),
                isinstance(benchmark, ComputedBenchmark),
            )
            narrowed[chosen] = image_index if is_computed else _of_conditions(image_index, chosen)
    return narrowed


def _corruptions(benchmark: Benchmark) -> list[str]:
    return list(dict.fromkeys(item.corruption for item in benchmark.conditions if item.corruption))


def _severities(benchmark: Benchmark) -> list[int]:
    return sorted({item.severity for item in benchmark.conditions if item.severity is not None})


def _check_choice(graded: list[Benchmark], options: DataOptions) -> None:
    corruptions = list(dict.fromkeys(name for benchmark in graded for name in _corruptions(benchmark)))
    severities = sorted({level for benchmark in graded for level in _severities(benchmark)})
    if not (corruptions if options.corruptions else severities):
        raise BenchbenchError(
            f"{'--corruptions' if options.corruptions else '--severities'} chooses among a benchmark's "
            "corruptions, and none in this run has any. To generate them from the clean set, name "
            "corruptions in --benchmarks."
        )
    for name in options.corruptions or ():
        if loosely(name) not in map(loosely, corruptions):
            raise BenchbenchError(
                f"There is no corruption '{name}'.{suggestion(name, corruptions)} This run's are "
                f"{', '.join(corruptions)}."
            )
    for level in options.severities or ():
        if level not in severities:
            raise BenchbenchError(
                f"There is no severity {level}. This run's are {', '.join(map(str, severities))}."
            )


def _selection(benchmark: Benchmark, options: DataOptions) -> Selection | None:
    """Return the part of the user's choice that this benchmark has, in the benchmark's own order."""
    wanted = set(map(loosely, options.corruptions or benchmark.manifest.scored_corruptions))
    kept = [
        item
        for item in benchmark.conditions
        if (item.corruption is None or loosely(item.corruption) in wanted)
        and (options.severities is None or item.severity in options.severities)
    ]
    if not kept:
        return None
    return Selection(
        corruptions=tuple(dict.fromkeys(item.corruption for item in kept if item.corruption)),
        severities=tuple(sorted({item.severity or 0 for item in kept})),
    )


def _of_conditions(image_index: ImageIndex, chosen: Benchmark) -> ImageIndex:
    if image_index.sample:
        raise BenchbenchError(
            f"{image_index.where} is a packed sample of all conditions, so it cannot be narrowed to some. "
            "Give the whole set, and add --quick or --sample for a short run."
        )
    codes = {condition: code for code, condition in enumerate(chosen.conditions)}
    new_code = np.array([codes.get(item, -1) for item in image_index.benchmark.conditions], dtype=np.int32)
    kept = image_index.only(np.flatnonzero(new_code[image_index.condition] >= 0))
    if not len(kept):
        raise BenchbenchError(
            f"{image_index.where} has no images of {chosen.selection}. Add them, or choose others."
        )
    return replace(kept, benchmark=chosen, condition=new_code[kept.condition])
