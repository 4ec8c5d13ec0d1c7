"""The plan of a run's data, checked as far as possible before the first forward pass."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import Geometry, Transformed
from benchbench._benchmarks.own_tests import Shift, perturbation_named
from benchbench._benchmarks.registry import (
    COMPUTED,
    check_own_names,
    computed_name,
    find_data_set,
    settings_for,
)
from benchbench._benchmarks.sampling import Draw, Plan, class_of, passes_for
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import note, warn
from benchbench._core.text import loosely
from benchbench._data.containers.base import UnreadableImage, reason_of
from benchbench._data.decode.pixels import UnfitImage, WrongFrameSize, to_pixels
from benchbench._data.groups import grouped_sets
from benchbench._data.index import ImageIndex, ImageRef, evenly
from benchbench._data.layout import HoldsCorruptions
from benchbench._data.listing import list_images, with_image_facts
from benchbench._data.locate import Location, find_clean_sets, locate_data, with_needed_clean_sets
from benchbench._data.shifts import check_same_crop, list_own_corruptions, list_shifts, with_orientation_doubt
from benchbench._data.subsets import only_chosen_conditions, only_classes, only_val_images_in
from benchbench._metrics.checks import incomplete_warning, is_official_set, missing_conditions
from benchbench._metrics.metrics import BUILTIN_METRICS
from benchbench._options import DataOptions, Options
from benchbench._results.schema import BenchmarkSetup, ModelInfo, Sample
from benchbench._stats.intervals import Codes

DataPlan = dict[Benchmark, ImageIndex]
"""The benchmarks of a run in their order, each with the images that it reads."""

_MAX_TRIES = 20
_EARLIER_PROTOCOL = (
    "The baseline enlarged the images before it perturbed them, so the gate does too. `eval` perturbs them "
    "at their own size, which gives other figures. Make the baseline again to gate on those."
)


def plan_data(options: Options) -> DataPlan:
    """Return each benchmark of the run with its images, narrowed to what --quick or --sample plans."""
    return sample_sets(list_data(options.data, options.settings), options)


def plan_one_set(options: Options) -> ImageIndex:
    """Return the planned images of the one set in the options, without any set that scoring it needs."""
    [image_index] = sample_sets(list_data(options.data), options).values()
    return image_index


def with_class_subsets(
    data: DataPlan, subsets: Mapping[Benchmark, tuple[str, ...]], options: Options
) -> DataPlan:
    """Return the plan with some benchmarks narrowed to fewer classes, and any sample drawn anew."""
    if not any(subsets.values()):
        return data
    narrowed: DataPlan = {}
    for benchmark, image_index in data.items():
        classes, whole = subsets[benchmark], image_index.before_sampling or image_index
        narrowed[replace(benchmark, class_subset=classes)] = (
            only_classes(whole, classes) if classes else whole
        )
    return sample_sets(narrowed, options)


def list_data(
    options: DataOptions,
    settings: Mapping[str, Any] | None = None,
    narrow: Callable[[Benchmark, Location], Location] = lambda _, location: location,
) -> DataPlan:
    """Find and list the data of every benchmark that the options ask for.

    With `settings` it is for an evaluation, and adds the clean sets that other sets cannot be scored without.
    `narrow` may name just some of a set's files, which saves listing the others.
    """
    check_own_names(options.own_names)
    names = options.other_benchmarks or ()
    computed = [kind for known, kind in COMPUTED.items() if known in map(computed_name, names)]
    computed += [perturbation_named(*given) for given in options.running(options.perturbations)]
    sets = [find_data_set(name) for name in names if not computed_name(name)]
    locations = _locate(options, sets, [*(kind.name for kind in computed), *options.own_names])
    if settings is not None:
        locations = with_needed_clean_sets(locations, options)
    if options.classes and not any(benchmark.source.is_custom for benchmark in locations):
        raise BenchbenchError(
            f"{option('classes')} orders the classes of the custom set, which is not in this run. Add "
            f"{option('data', {'custom': 'PATH'})}; for a model whose outputs are in another order, use "
            f"{option('head_classes')}."
        )

    has_shifts = bool(options.running(options.shifts))
    list_set = list_images if computed or has_shifts else list_set_or_corruptions
    listed, unlisted = [], []
    for benchmark, location in locations.items():
        needed = _needed_corruptions(benchmark, options)
        if options.corruptions and benchmark.manifest.corruptions and not needed:
            unlisted.append(benchmark)
        else:
            found = list_set(benchmark, narrow(benchmark, replace(location, corruptions=needed)), options)
            listed.append(with_image_facts(found, options))
    if has_shifts:
        shifts = [with_image_facts(shift, options) for shift in list_shifts(listed, options)]
        listed += [with_orientation_doubt(shift, listed, options) for shift in shifts]
    if options.group_by:
        listed = grouped_sets(listed, options)
    _warn_of_unused_options(listed, options)
    for name, path in options.subset or ():
        listed = only_val_images_in(listed, name, path)

    asked = {benchmark.name for benchmark in (sets if options.benchmarks else locations)}
    asked |= {benchmark.clean for benchmark in locations if benchmark.scorer.needs_clean_set}
    own = [found.benchmark for found in listed if isinstance(found.benchmark, Shift)]
    asked |= {name for shift in own for name in (shift.name, shift.clean)}
    data = with_computed(listed, computed, asked, settings or {})
    if options.corruptions is not None or options.severities is not None:
        data = only_chosen_conditions(data, options, unlisted)
    for image_index in dict.fromkeys(data.values()):
        _tell_notices(image_index)
    return data


def _locate(
    options: DataOptions, sets: list[Benchmark], needing_clean: list[str]
) -> dict[Benchmark, Location]:
    """Locate the sets, and a clean one for any computed benchmarks and shifts."""
    if needing_clean:
        clean = find_clean_sets(options, sets, needing_clean[0])
        if options.benchmarks is not None:
            options = replace(options, benchmarks=tuple(benchmark.name for benchmark in (*sets, *clean)))
    return locate_data(options)


def _needed_corruptions(benchmark: Benchmark, options: DataOptions) -> tuple[str, ...]:
    """Return those of a set's corruptions that a run with these options can score."""
    manifest = benchmark.manifest
    if options.corruptions:
        wanted = set(map(loosely, options.corruptions))
        return tuple(name for name in manifest.corruptions if loosely(name) in wanted)
    lacks_severities = options.severities and set(manifest.severities) - set(options.severities)
    lacks_extras = options.quick or options.sample or lacks_severities
    return tuple(manifest.scored_corruptions if lacks_extras else manifest.corruptions)


def list_set_or_corruptions(benchmark: Benchmark, location: Location, options: DataOptions) -> ImageIndex:
    """Return a set's index. A custom set that holds corruptions becomes a shift that has no clean set."""
    try:
        return list_images(benchmark, location, options)
    except HoldsCorruptions:
        return list_own_corruptions(benchmark, location, options)


def _warn_of_unused_options(sets: list[ImageIndex], options: DataOptions) -> None:
    if options.exif == "apply" and not any(found.benchmark.source.exif for found in sets):
        warn(f"{option('exif')} is not used: it is for your own sets, and official sets ignore EXIF data.")
    if options.bit_depth and not any(found.benchmark.source.bit_depth for found in sets):
        warn(f"{option('bit_depth')} is not used: it is for your own sets.")
    if options.labels and not any(found.uses_label_file for found in sets):
        warn(f"{options.labels} is not used: the images have labels of their own.")


def _tell_notices(image_index: ImageIndex) -> None:
    benchmark = image_index.benchmark
    for notice in image_index.all_notices:
        # A doubt either ends the command as an error, or is told with the figures.
        if not notice.is_doubt:
            # Sorted folders are the rule, and an order in real doubt is settled with the model.
            is_usual = notice in image_index.class_order_notices
            (note(notice.text) if is_usual else notice).tell(benchmark.name)
    present = {benchmark.conditions[code] for code in np.unique(image_index.condition)}
    if missing := missing_conditions(benchmark, present):
        warn(incomplete_warning(benchmark, missing), benchmark.name)


def with_computed(
    image_indexes: list[ImageIndex],
    kinds: list[type[ComputedBenchmark]],
    asked: set[str],
    settings: Mapping[str, Any],
) -> DataPlan:
    """Add the computed benchmarks. One whose metrics need clean rows brings its clean set along."""
    needs_clean = any(BUILTIN_METRICS[metric].needs_clean_rows for kind in kinds for metric in kind.metrics)
    data = {found.benchmark: found for found in image_indexes if found.benchmark.name in asked or needs_clean}
    return data | {
        kind.of(found.benchmark, settings_for(kind, settings)): found
        for kind in kinds
        for found in image_indexes
        if found.benchmark.is_clean
    }


def check_one_source(asked: Iterable[Benchmark], fitting: Iterable[Benchmark], model: str) -> None:
    """Raise unless each computed benchmark has exactly one clean set whose classes fit the model."""
    fitting = list(fitting)
    for name in {benchmark.name for benchmark in asked if isinstance(benchmark, ComputedBenchmark)}:
        sources = [benchmark.clean for benchmark in fitting if benchmark.name == name]
        if len(sources) != 1:
            either = " or ".join(sources)
            problem = f"could be computed from {either}" if sources else f"has no clean set for {model}"
            example = sources[0] if sources else "imagenet"
            raise BenchbenchError(
                f"{name} {problem}. Name one beside it, as in {option('benchmarks', example + ',' + name)}."
            )


def for_model(benchmark: Benchmark, image_index: ImageIndex, model: ModelInfo, options: Options) -> Benchmark:
    """Return a benchmark with the settings for this model's input size."""
    if not isinstance(benchmark, ComputedBenchmark):
        return benchmark
    preprocess, resizes_first = options.data.preprocess, options.resizes_first
    if resizes_first and benchmark.keeps_small_images and benchmark.source.small_side(model, preprocess):
        warn(_EARLIER_PROTOCOL, benchmark.name)
    benchmark = benchmark.for_model(model, options.run.seed, preprocess, resizes_first=resizes_first)
    if image_index.draw:
        image_index.draw.plan(benchmark)  # This refuses a small budget before the run.
    return benchmark


def geometry_for(
    benchmark: Benchmark, condition: Condition, model: ModelInfo, options: DataOptions
) -> Geometry:
    """Return how a condition's files become this model's input. The user's transform applies to every set."""
    source = benchmark.source
    if isinstance(options.transform, Transformed):
        return source.decoding(replace(options.transform, border=source.border))
    return source.geometry(model, source.preprocess_for(options.preprocess, model), condition.corruption)


def setup_for(benchmark: Benchmark, model: ModelInfo, options: DataOptions) -> BenchmarkSetup:
    """Return what is stored beside a benchmark's rows, under the geometry of `geometry_for`."""
    if not isinstance(options.transform, Transformed):
        return benchmark.setup(model, options.preprocess)
    return benchmark.setup(model, "standard").model_copy(
        update={
            "preprocess": "transform",
            "geometry": [geometry_for(benchmark, Condition(), model, options).key],
            "standard": False,
        }
    )


def check_data(data: DataPlan, model: ModelInfo, options: DataOptions) -> None:
    """Decode one image of each condition."""
    for benchmark, image_index in data.items():
        setup_for(benchmark, model, options)
        if isinstance(benchmark, Shift):
            check_same_crop(benchmark, model, options)
        for code in np.unique(image_index.condition):
            entries = np.flatnonzero(image_index.condition == code)[:_MAX_TRIES]
            _check_first_image(benchmark, image_index.items(entries), model, options)


def _check_first_image(
    benchmark: Benchmark, items: Iterable[ImageRef], model: ModelInfo, options: DataOptions
) -> None:
    """Decode the first readable image. A wrong edition shows in any one file, and is never skipped."""
    for item in items:
        try:
            to_pixels(item.read()[0], geometry_for(benchmark, item.condition, model, options))
        except UnfitImage as error:
            raise error.at(item.locate()) from error.__cause__
        except WrongFrameSize as error:
            raise BenchbenchError(
                f"Cannot score {item.locate()}: {error}. Resizing would change the benchmark, "
                f"so use the {error.side} px release."
            ) from None
        except (OSError, UnreadableImage) as error:
            if not options.skip_unreadable:
                raise unreadable(item.locate(), reason_of(error)) from None
        else:
            return


def unreadable(path: str, reason: str) -> BenchbenchError:
    """Return the error for an image that cannot be read."""
    return BenchbenchError(
        f"Cannot read the image {path}: {reason}. Replace the file and run the same command to resume, "
        f"or add {option('skip_unreadable', True)}."
    )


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
    if image_index.sample and image_index.place_in_plan is not None:
        return _from_pack(image_index, image_index.sample, image_index.place_in_plan, budget, seed)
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
    place_in_plan = plan.places_of(
        np.array(place, dtype=np.int64)[image_index.image[scored]], slot[image_index.condition[scored]]
    )
    beyond = frozenset(source for source in originals & sources if plan.draw.positions[source] >= plan.passes)
    is_original = np.array(
        [benchmark.source.photograph_of(image) in beyond for image in image_index.ids], dtype=bool
    )

    planned = replace(
        image_index.only(scored[(place_in_plan < plan.passes) | is_original[image_index.image[scored]]]),
        sample=plan.record,
        plan=plan,
        pairing_only=beyond,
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
    image_index: ImageIndex, held: Sample, place_in_plan: Codes, budget: int | None, seed: int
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
        image_index.only(np.flatnonzero(place_in_plan < passes)),
        sample=held.model_copy(update={"passes": passes}),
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
