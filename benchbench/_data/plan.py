"""The plan of a run's data, checked as far as possible before the first forward pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import Geometry, Transformed
from benchbench._benchmarks.own_tests import Shift, perturbation_named
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS, check_own_names, computed_name, find_data_set
from benchbench._benchmarks.settings import settings_for
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import note, warn
from benchbench._data.class_subset import of_classes
from benchbench._data.containers.base import UnreadableImage, reason_of
from benchbench._data.decode.pixels import UnfitImage, WrongFrameSize, to_pixels
from benchbench._data.first_look import examined
from benchbench._data.index import ImageIndex, ImageRef, evenly
from benchbench._data.listing.build_index import list_images
from benchbench._data.listing.locate import Location, data_root, find_under, locate_data
from benchbench._data.precropped_shifts import check_same_framing, with_orientation_doubt
from benchbench._data.sampling import drawn, on_subset, planned_sources, sampled
from benchbench._data.selection import needed_corruptions, selected
from benchbench._data.shifts import list_set_or_corruptions, list_shifts
from benchbench._metrics.checks import incomplete_warning, missing_conditions
from benchbench._metrics.metrics import BUILTIN_METRICS
from benchbench._options import DataOptions, Options
from benchbench._results.schema import BenchmarkSetup, ModelInfo

DataPlan = dict[Benchmark, ImageIndex]
"""The benchmarks of a run in their order, each with the images that it reads."""

_MAX_TRIES = 20
_EARLIER_PROTOCOL = (
    "The baseline enlarged the images before it perturbed them, so the gate does too. `eval` perturbs them "
    "at their own size, which gives other figures. Make the baseline again to gate on those."
)


def plan_data(options: Options) -> DataPlan:
    """Return each benchmark of the run with its images, narrowed to what --quick or --sample plans."""
    return _sampled(list_data(options.data, options.settings), options)


def plan_one_set(options: Options) -> ImageIndex:
    """Return the planned images of the one set in the options, without any set that scoring it needs."""
    [image_index] = _sampled(list_data(options.data), options).values()
    return image_index


def with_class_subsets(
    data: DataPlan, subsets: Mapping[Benchmark, tuple[str, ...]], options: Options
) -> DataPlan:
    """Return the plan with some benchmarks narrowed to fewer classes, and any sample drawn anew."""
    if not any(subsets.values()):
        return data
    narrowed: DataPlan = {}
    for benchmark, image_index in data.items():
        classes, whole = (
            subsets[benchmark],
            image_index if image_index.before_sampling is None else image_index.before_sampling,
        )
        narrowed[replace(benchmark, class_subset=classes)] = of_classes(whole, classes) if classes else whole
    return _sampled(narrowed, options)


def _sampled(data: DataPlan, options: Options) -> DataPlan:
    budget, seed = options.data.sample, options.run.seed
    if not (options.data.quick or budget):
        return data
    planned: DataPlan = {}
    # The clean sets come last, since they also score the photographs of their corruption sets' samples.
    for benchmark, image_index in sorted(data.items(), key=lambda item: item[0].is_clean):
        if isinstance(benchmark, ComputedBenchmark):
            planned[benchmark] = drawn(image_index, benchmark.max_images, budget, seed)
            continue
        partners = {
            source
            for other, theirs in planned.items()
            if other.clean == benchmark.name and theirs.benchmark.manifest.corruptions
            for source in planned_sources(theirs)
        }
        planned[benchmark] = sampled(image_index, budget, seed, partners)
    return {
        benchmark: replace(planned[benchmark], before_sampling=whole) for benchmark, whole in data.items()
    }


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
        locations = _with_needed_clean_sets(locations, options)
    if options.classes and not any(benchmark.is_custom for benchmark in locations):
        raise BenchbenchError(
            "--classes orders the classes of the custom set, which is not in this run. Add --data "
            "custom=PATH; for a model whose outputs are in another order, use --head-classes."
        )
    list_set = list_images if computed or options.running(options.shifts) else list_set_or_corruptions
    needed = {benchmark: needed_corruptions(benchmark, options) for benchmark in locations}
    unlisted = [
        item for item in locations if options.corruptions and item.manifest.corruptions and not needed[item]
    ]
    image_indexes = [
        list_set(benchmark, narrow(benchmark, replace(location, corruptions=needed[benchmark])), options)
        for benchmark, location in locations.items()
        if benchmark not in unlisted
    ]
    # A shift takes its framing from the clean set, so that is examined first.
    image_indexes = [examined(image_index, options) for image_index in image_indexes]
    shifts = [examined(shift, options) for shift in list_shifts(image_indexes, options)]
    image_indexes += [with_orientation_doubt(shift, image_indexes, options) for shift in shifts]
    _warn_of_unused_options(image_indexes, options)
    for name, path in options.subset or ():
        image_indexes = on_subset(image_indexes, name, path)
    asked = {benchmark.name for benchmark in (sets if options.benchmarks else locations)}
    asked |= {benchmark.clean for benchmark in locations if benchmark.needs_clean_set}
    own = [found.benchmark for found in image_indexes if isinstance(found.benchmark, Shift)]
    asked |= {name for shift in own for name in (shift.name, shift.clean)}
    data = selected(with_computed(image_indexes, computed, asked, settings or {}), options, unlisted)
    for image_index in dict.fromkeys(data.values()):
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
    return data


def _warn_of_unused_options(sets: list[ImageIndex], options: DataOptions) -> None:
    if options.exif == "apply" and not any(found.benchmark.exif for found in sets):
        warn("--exif is not used: it is for your own sets, and official sets ignore EXIF data.")
    if options.bit_depth and not any(found.benchmark.bit_depth for found in sets):
        warn("--bit-depth is not used: it is for your own sets.")
    if options.labels and not any(found.uses_label_file for found in sets):
        warn(f"{options.labels} is not used: the images have labels of their own.")


def _with_needed_clean_sets(
    locations: dict[Benchmark, Location], options: DataOptions
) -> dict[Benchmark, Location]:
    """Add the clean set of a set that needs one. Without it, a set that was merely found is left out."""
    named = {find_data_set(name) for name, _ in options.data or ()}
    for benchmark in [item for item in locations if item.needs_clean_set]:
        clean, root = DATA_SETS[benchmark.clean], data_root(options.data_root)
        problem = f"{benchmark.name} is measured against the {clean.name} set, which was not found."
        if clean in locations:
            continue
        if clean in named or (root and find_under(root, clean)):
            locations = locate_data(replace(options, benchmarks=(clean.name,))) | locations
        elif benchmark in named or options.benchmarks or len(locations) == 1:
            raise BenchbenchError(f"{problem} Give it with --data {clean.name}=PATH.")
        else:
            warn(f"{problem} It is left out.")
            locations = {other: location for other, location in locations.items() if other != benchmark}
    return locations


def _locate(
    options: DataOptions, sets: list[Benchmark], needing_clean: list[str]
) -> dict[Benchmark, Location]:
    """Add any clean set that is needed: from --benchmarks, else from --data, else under the data root."""
    if not needing_clean:
        return locate_data(options)
    root = data_root(options.data_root)
    named = [find_data_set(name) for name, _ in options.data or ()]
    clean = [benchmark for benchmark in sets if benchmark.is_clean] or [
        item for item in named if item.is_clean
    ]
    if not clean and root:
        clean = [
            benchmark
            for benchmark in DATA_SETS.values()
            if benchmark.is_clean and find_under(root, benchmark)
        ]
    if not clean:
        raise BenchbenchError(
            f"{needing_clean[0]} needs a clean set, and none was found. Give one with --data custom=PATH, or "
            "as imagenet, cifar10, cifar100 or tiny-imagenet."
        )
    if options.benchmarks is None:
        return locate_data(options)
    return locate_data(replace(options, benchmarks=tuple(benchmark.name for benchmark in (*sets, *clean))))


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
            problem = (
                f"could be computed from {' or '.join(sources)}"
                if sources
                else f"has no clean set for {model}"
            )
            raise BenchbenchError(
                f"{name} {problem}. Name one beside it, as in --benchmarks "
                f"{(sources or ['imagenet'])[0]},{name}."
            )


def for_model(benchmark: Benchmark, image_index: ImageIndex, model: ModelInfo, options: Options) -> Benchmark:
    """Return a benchmark with the settings for this model's input size."""
    if isinstance(benchmark, ComputedBenchmark):
        if (
            options.resizes_first
            and benchmark.keeps_small_images
            and benchmark.source.small_side(model, options.data.preprocess)
        ):
            warn(_EARLIER_PROTOCOL, benchmark.name)
        benchmark = benchmark.for_model(
            model, options.run.seed, options.data.preprocess, resizes_first=options.resizes_first
        )
        if image_index.draw:
            image_index.draw.plan(benchmark)  # This refuses a small budget before the run.
    return benchmark


class Sources:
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
            return wanted.conditions[benchmark.source_of(image)]
        return self.plan.conditions_of(benchmark.source_of(image)) if self.plan else benchmark.conditions


def geometry_for(
    benchmark: Benchmark, condition: Condition, model: ModelInfo, options: DataOptions
) -> Geometry:
    """Return how a condition's files become this model's input. The user's transform applies to every set."""
    if isinstance(options.transform, Transformed):
        return benchmark.decoding(replace(options.transform, border=benchmark.border))
    return benchmark.geometry(condition, model, benchmark.preprocess_for(options.preprocess, model))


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
        check_same_framing(benchmark, model, options)
        for code in np.unique(image_index.condition):
            entries = np.flatnonzero(image_index.condition == code)[:_MAX_TRIES]
            _check_first_image(benchmark, image_index.items(entries), model, options)


def _check_first_image(
    benchmark: Benchmark, items: Iterable[ImageRef], model: ModelInfo, options: DataOptions
) -> None:
    """Decode the first image, since a wrong edition or an unfetched copy shows in any one file.

    Skipping would hide a wrong edition.
    """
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
        "or add --skip-unreadable."
    )
