"""Narrowing of a run's images to the sample of --quick or --sample."""

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import replace

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.sampling import Draw, Plan, class_of, passes_for
from benchbench._benchmarks.source import Condition
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import warn
from benchbench._data.index import ImageIndex, ImageRef, evenly
from benchbench._metrics.checks import is_official_set
from benchbench._options import Options
from benchbench._results.schema import Sample
from benchbench._stats.intervals import Codes


def sample_sets(data: dict[Benchmark, ImageIndex], options: Options) -> dict[Benchmark, ImageIndex]:
    """Return each benchmark with the images that --quick or --sample plans, or else with all."""
    budget, seed = options.data.sample, options.run.seed
    if not (options.data.quick or budget):
        return data
    planned: dict[Benchmark, ImageIndex] = {}
    # The clean sets come last, since they also score the photographs of their corruption sets' samples.
    for benchmark, image_index in sorted(data.items(), key=lambda item: item[0].is_clean):
        if isinstance(benchmark, ComputedBenchmark):
            planned[benchmark] = draw_sources(image_index, benchmark.max_images, budget, seed)
            continue
        originals = {
            source
            for other, theirs in planned.items()
            if other.clean == benchmark.name and theirs.benchmark.manifest.corruptions
            for source in _planned_sources(theirs)
        }
        planned[benchmark] = _sample_set(image_index, budget, seed, originals)
    return {
        benchmark: replace(planned[benchmark], before_sampling=whole) for benchmark, whole in data.items()
    }


def _sample_set(image_index: ImageIndex, budget: int | None, seed: int, originals: Set[str]) -> ImageIndex:
    """Return the planned part of a set. No budget stands for --quick.

    A clean set also keeps the `originals` of corrupted images, which retention needs. They are no part of its
    own sample.
    """
    benchmark = image_index.benchmark
    if image_index.sample and image_index.turn is not None:
        return _from_pack(image_index, image_index.sample, image_index.turn, budget, seed)
    if budget is None and len(benchmark.conditions) == 1:
        return image_index
    passes_for(benchmark, budget, 1)  # Refuses a small budget.
    sources = _scored_sources(image_index)
    if not sources:
        return image_index  # Only extra corruptions, which make an incomplete result either way.
    plan = Draw(sources, seed, budget, of_whole_set=_is_whole(benchmark, sources)).plan(benchmark)

    place = [plan.draw.positions.get(benchmark.source.photograph_of(image), -1) for image in image_index.ids]
    slot = np.array([plan.slots.get(condition, -1) for condition in benchmark.conditions])
    scored = np.flatnonzero((slot >= 0)[image_index.condition])
    turn = plan.turns(
        np.array(place, dtype=np.int64)[image_index.image[scored]], slot[image_index.condition[scored]]
    )
    beyond = frozenset(source for source in originals & sources if plan.draw.positions[source] >= plan.passes)
    is_original = np.array(
        [benchmark.source.photograph_of(image) in beyond for image in image_index.ids], dtype=bool
    )

    planned = replace(
        image_index.only(scored[(turn < plan.passes) | is_original[image_index.image[scored]]]),
        sample=plan.record,
        plan=plan,
        partners=beyond,
    )
    _check_same_images(image_index, planned, plan)
    return planned


def _planned_sources(image_index: ImageIndex) -> set[str]:
    """Return the source images that a sampled index will score."""
    if plan := image_index.plan:
        return {source for source, position in plan.draw.positions.items() if position < plan.passes}
    return set(map(image_index.benchmark.source.photograph_of, image_index.ids))


def _scored_sources(image_index: ImageIndex) -> set[str]:
    """Return the source images of the scored conditions."""
    benchmark = image_index.benchmark
    required = set(benchmark.required_conditions)
    is_required = np.array([condition in required for condition in benchmark.conditions])
    images = np.unique(image_index.image[is_required[image_index.condition]])
    return {benchmark.source.photograph_of(image_index.ids[image]) for image in images}


def _is_whole(benchmark: Benchmark, sources: Collection[str]) -> bool:
    return is_official_set(benchmark, np.unique(list(map(class_of, sources)), return_counts=True)[1])


def _check_same_images(whole: ImageIndex, planned: ImageIndex, plan: Plan) -> None:
    """Raise if the conditions do not hold the same images, which would leave holes in the plan."""
    benchmark = whole.benchmark
    present = [
        code for code in np.unique(whole.condition).tolist() if benchmark.conditions[code] in plan.slots
    ]
    expected = plan.passes * len(present) / len(plan.slots)
    if len(np.unique(planned.condition)) < len(present) or len(planned) < expected / 2:
        raise BenchbenchError(
            f"The conditions in {whole.where} do not show the same images: it has only {len(planned):,} of "
            f"the {plan.passes:,} files planned. Run it without {option('quick', True)} and "
            f"{option('sample')}, or use a whole copy."
        )


def _from_pack(
    image_index: ImageIndex, held: Sample, turn: Codes, budget: int | None, seed: int
) -> ImageIndex:
    passes = passes_for(image_index.benchmark, budget, held.drawn_from)
    if passes > held.passes:
        raise BenchbenchError(
            f"{image_index.where} holds a sample of {held.passes:,} passes, not the {passes:,} that "
            f"{option('sample', budget) if budget else option('quick', True)} asks for. Leave that flag "
            "out, or pack again with it."
        )
    if seed != held.seed:
        warn(
            f"{image_index.where} was packed with {option('seed', held.seed)}, so its sample keeps that seed."
        )
    return replace(
        image_index.only(np.flatnonzero(turn < passes)), sample=held.model_copy(update={"passes": passes})
    )


def draw_sources(image_index: ImageIndex, most: int | None, budget: int | None, seed: int) -> ImageIndex:
    """Return the clean images for a benchmark that is computed from them.

    It keeps at most `most` images and draws their order. Conditions are assigned later, because they depend
    on the model's input size.
    """
    benchmark = image_index.benchmark
    ids = sorted(image_index.ids)
    sources = [benchmark.source.photograph_of(image) for image in ids]
    is_whole = image_index.sample.of_whole_set if image_index.sample else _is_whole(benchmark, sources)
    chosen = evenly(len(ids), most or len(ids))
    draw = Draw((sources[place] for place in chosen), seed, budget, of_whole_set=is_whole)
    kept = {ids[place] for place in chosen if draw.positions[sources[place]] < (budget or len(draw))}
    return replace(
        image_index.with_images(kept.__contains__),
        draw=draw,
        listed=image_index.listed or len(ids),
    )


class SourceImages:
    """The clean images that a computed benchmark uses: all, some spread evenly, or a sample."""

    def __init__(self, benchmark: ComputedBenchmark, image_index: ImageIndex) -> None:
        self._benchmark, self._image_index = benchmark, image_index
        self.entries = np.arange(len(image_index))
        """The index's entries that it uses, in ascending order."""
        self.plan = image_index.draw.plan(benchmark) if image_index.draw else None
        self.sample = self.plan.record if self.plan else None
        count = available = len(image_index)
        if wanted := image_index.wanted:
            self.sample, self.drawn_from = image_index.sample, wanted.drawn_from
            self.images = len(wanted.conditions)
            """How many clean images it uses."""
            self.passes = sum(map(len, wanted.conditions.values()))
            return
        if self.plan:
            count = len(self.plan.draw)
        elif (most := benchmark.max_images) is not None:
            ids = sorted(image_index.ids)
            chosen = {ids[position] for position in evenly(len(ids), most)}
            self.entries = image_index.entries_of(chosen.__contains__)
            count, available = len(chosen), len(ids)
        available = image_index.listed or available
        self.images = min(count, self.plan.passes) if self.plan else count
        self.drawn_from = None if count == available else available
        self.passes = self.plan.passes if self.plan else count * len(benchmark.conditions)

    def items(self) -> Iterator[ImageRef]:
        """Return the images, in storage order."""
        return self._image_index.items(self.entries)

    @property
    def varies(self) -> bool:
        """Whether images may differ in their conditions, as those of a sample do."""
        return bool(self.plan or self._image_index.wanted)

    def conditions_of(self, image: str) -> Sequence[Condition]:
        """Return the conditions under which the image with this id is shown."""
        benchmark = self._benchmark
        if wanted := self._image_index.wanted:
            return wanted.conditions[benchmark.source.photograph_of(image)]
        return (
            self.plan.conditions_of(benchmark.source.photograph_of(image))
            if self.plan
            else benchmark.conditions
        )
