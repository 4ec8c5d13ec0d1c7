"""What a benchmark's rows show about its data and model: coverage, files, pixels, classes and guessing."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin.data_sets import Tiny
from benchbench._core.errors import option
from benchbench._core.notices import Notice, doubt, note, texts, warning
from benchbench._core.text import counted, printable, some_of
from benchbench._manifests import imagenet_indices
from benchbench._metrics.base import Outcomes, Scoring
from benchbench._results.image_facts import NARROW_BITS, Trait
from benchbench._results.schema import BenchmarkSetup, Coverage, MetricValue, left_out_notices
from benchbench._stats.intervals import Codes, Flags

# The official sets hold some copies themselves, but val only a few.
_MAX_SHARE_OF_COPIES_IN_VAL = 0.01

_MIN_IMAGES_TO_JUDGE_SIZES = 20
# A few stray files, such as depth maps, stop no run.
_MIN_NARROW_SHARE = 0.01
# With less than one image for each class, a figure stands beside no published one.
_MIN_IMAGES_TO_QUOTE = 1000
_UNIFORM_SHARE = 0.9
# Flickr's medium size, which most of val and of ImageNetV2 has.
_USUAL_LONG_SIDE = 500
# The median short side in val is 375 px.
_MIN_MEDIAN_SHORT_SIDE = 224

_MISLEADING_POINTS = 3
# With fewer, a single image moves either figure by that much.
_MIN_IMAGES_TO_MISLEAD = 30

# Shares of the way from chance to 100%. AlexNet has 56% on val and 11% or more on the shifted sets.
_NEAR_CHANCE_CLEAN = 0.05
_NEAR_CHANCE_SHIFTED = 0.02
# On few images, guessing gets this far by luck.
_LUCKY = 0.25
# A model that guesses, or always gives one answer, hardly ever does this well in another order.
_TELLING_TOP1, _TELLING_CLASSES = 0.1, 5


def missing_conditions(benchmark: Benchmark, present: set[Condition]) -> list[Condition]:
    """Return the conditions that the metrics need and the data lacks."""
    return [condition for condition in benchmark.required_conditions if condition not in present]


def incomplete_warning(benchmark: Benchmark, missing: list[Condition]) -> str:
    """Return the warning for a benchmark that lacks conditions."""
    return (
        f"Incomplete: {len(missing)} of {len(benchmark.required_conditions)} conditions have no images "
        f"({some_of(missing)}), so there is no mCE or other overall figure. Add them and run again."
    )


def subset_warnings(setup: BenchmarkSetup, images: int) -> list[str]:
    """Return the warnings about the list of --subset."""
    if not (subset := setup.subset):
        return []
    found, warnings = _images_found(setup, images), []
    if not subset.official:
        warnings.append(
            f"The list of {counted(subset.listed, 'image')} is not the one that {subset.name} publishes, so "
            "these figures do not compare with its own."
        )
    if found < subset.listed:
        warnings.append(f"The data has only {found:,} of the {subset.listed:,} images on the list.")
    return warnings


def _images_found(setup: BenchmarkSetup, scored: int) -> int:
    """Return how many images the data had, before a sample or a benchmark's limit chose among them."""
    drawn_from = setup.perturbation and setup.perturbation.drawn_from
    return drawn_from or (setup.sample.drawn_from if setup.sample else scored)


def _has_official_classes(benchmark: Benchmark, class_sizes: Codes) -> bool:
    each = benchmark.manifest.images_per_class
    return len(class_sizes) == len(benchmark.class_map.shown) and (
        each is None or bool((class_sizes == each).all())
    )


def is_official_set(benchmark: Benchmark, class_sizes: Codes) -> bool:
    """Return whether these counts are the whole set's. A custom set needs an image of each class."""
    return benchmark.manifest.images in (None, class_sizes.sum()) and _has_official_classes(
        benchmark, class_sizes
    )


def assess_coverage(scoring: Scoring) -> Coverage:
    """Return the coverage of rows in which no required condition is missing, and add warnings about it."""
    outcomes, setup = scoring.outcomes, scoring.setup
    benchmark, skipped = outcomes.benchmark, len(setup.skipped)
    manifest = benchmark.manifest
    if sample := setup.sample:
        absent = 0 if skipped else sample.passes - len(outcomes.source)
        if absent:
            scoring.doubt(
                "missing-files", f"The data lacks {absent:,} of the files planned. Was it unpacked whole?"
            )
        return "sample" if sample.of_whole_set and not skipped and not absent else "subset"
    if drawn_from := setup.perturbation and setup.perturbation.drawn_from:
        return "sample" if manifest.images in (None, drawn_from) and not skipped else "subset"
    images = outcomes.errors.images

    most = int(images[outcomes.required].max())
    if short := [
        f"{benchmark.conditions[index]} has {images[index]:,}"
        for index in np.flatnonzero((images > 0) & (images < most))
    ]:
        # The extra corruptions enter no overall figure.
        is_scored = (outcomes.required & (images < most)).any()
        text = (
            f"Conditions differ in size: most is {counted(most, 'image')}, but {some_of(short)}. "
            + ("" if skipped else "Was the set unpacked whole? ")
            + "Each condition still counts equally."
        )
        scoring.notices.append(
            doubt("unreadable" if skipped else "missing-files", text) if is_scored else warning(text)
        )

    kept = outcomes.is_scored
    label_of_source = np.full(len(outcomes.source_names), -1)
    label_of_source[outcomes.source[kept]] = outcomes.label[kept]
    labels, class_sizes = np.unique(label_of_source[label_of_source >= 0], return_counts=True)
    if manifest.images is None:
        shown = benchmark.class_map.mask or range(len(benchmark.class_map.labels))
        if empty := [benchmark.class_map.labels[label] for label in np.setdiff1d(shown, labels)]:
            scoring.warn(f"These classes have no image: {some_of(empty)}.")
        return "subset" if empty or skipped else "full"

    as_official = _has_official_classes(benchmark, class_sizes)
    all_there = bool((images[outcomes.required] == manifest.images).all())
    if all_there and not as_official:
        scoring.doubt(
            "other-set",
            f"The image count is that of {manifest.title}, but the classes are not filled as they are there. "
            "This is not the official set.",
        )
    return "full" if all_there and as_official else "subset"


def check_images(scoring: Scoring, coverage: Coverage) -> bool:
    """Add the warnings about the set's files, and return whether each of its images counts exactly once."""
    outcomes, setup = scoring.outcomes, scoring.setup
    scoring.notices += [*(setup.notices or ()), *_pixel_notices(outcomes, setup)]
    # When every official image is there, other files are no part of the set.
    is_whole = bool(outcomes.benchmark.manifest.images) and coverage in ("full", "sample")
    images = _images_found(setup, len(outcomes.source_names))
    found = left_out_notices(setup.left_out or (), images, is_whole=is_whole)
    if setup.skipped:
        skipped = f"Skipped {counted(len(setup.skipped), 'unreadable image')}; result.json names each one."
        found.append(warning(skipped) if is_whole else doubt("unreadable", skipped))
    found += _copies_notices(outcomes, is_whole_official_set=is_whole)
    scoring.notices += found
    return not any(notice.is_doubt for notice in found)


def _copies_notices(outcomes: Outcomes, *, is_whole_official_set: bool) -> list[Notice]:
    """Return a notice about images with identical bytes, if there are any."""
    checksums = outcomes.rows["checksum"].to_numpy()
    order = np.argsort(checksums, kind="stable")
    first, second = order[:-1], order[1:]
    is_copy = (checksums[first] == checksums[second]) & (outcomes.source[first] != outcomes.source[second])
    if not is_copy.any():
        return []
    first, second = first[is_copy], second[is_copy]
    images = len(np.union1d(outcomes.source[first], outcomes.source[second]))
    across = outcomes.label[first] != outcomes.label[second]
    conflicting = len(np.union1d(outcomes.source[first[across]], outcomes.source[second[across]]))
    names = sorted(str(outcomes.rows["image"][int(rows[across.argmax()])]) for rows in (first, second))
    text = (
        f"{images:,} of {counted(len(outcomes.source_names), 'image')} are byte-identical copies of each "
        f"other, such as {' and '.join(names)}"
        + (f", and {conflicting:,} of those have copies in another class." if conflicting else ".")
    )
    if not outcomes.is_official:
        return [note(f"{text} Intervals count copies as one image.")]
    is_too_many = images > _MAX_SHARE_OF_COPIES_IN_VAL * len(outcomes.source_names)
    if is_whole_official_set and outcomes.benchmark.source.shows_val_images and is_too_many:
        return [doubt("copies", f"{text} The official set has far fewer. Get it again.")]
    return [note(f"{text} Each counts as an image, as in published figures.")]


def _first_rows(outcomes: Outcomes, rows: Flags) -> Codes:
    """Return one of these rows for each source image among them."""
    found = np.flatnonzero(rows)
    return found[np.unique(outcomes.source[found], return_index=True)[1]]


def _images_with(outcomes: Outcomes, trait: Trait) -> Codes:
    return _first_rows(outcomes, outcomes.rows["traits"].fill_null(0).to_numpy() & int(trait) > 0)


def _share_and_example(outcomes: Outcomes, rows: Codes) -> str:
    return (
        f"{len(rows):,} of {counted(len(outcomes.source_names), 'image')} "
        f"(such as {outcomes.rows['image'][int(rows[0])]})"
    )


def range_doubts(traits: NDArray[np.integer], name_of: Callable[[int], str]) -> Iterator[Notice]:
    """Yield a doubt if most of the deep images among these leave their highest bits unused."""
    narrow = np.flatnonzero(traits & int(Trait.NARROW_RANGE))
    deep = np.count_nonzero(traits & int(Trait.RESCALED))
    if 2 * len(narrow) > deep and len(narrow) >= _MIN_NARROW_SHARE * len(traits):
        yield doubt(
            "pixel-range",
            f"Most of its 16-bit files, such as {name_of(int(narrow[0]))}, hold no value over "
            f"{2**NARROW_BITS - 1:,}, so they are nearly black if 65,535 is white. Say how many bits they "
            f"use, as with {option('bit_depth', 12)}, 14 or 16.",
        )


def _pixel_notices(outcomes: Outcomes, setup: BenchmarkSetup) -> Iterator[Notice]:
    """Yield a notice for each way in which the model saw other pixels than the files store."""
    benchmark, traits = outcomes.benchmark, outcomes.rows["traits"].fill_null(0).to_numpy()
    is_official = (benchmark.is_builtin or benchmark.source.shows_val_images) and not setup.generated
    if len(rows := _images_with(outcomes, Trait.EXIF_ROTATION)):
        if setup.exif:
            done = "were turned upright by it" if setup.exif == "apply" else "were left as they are stored"
            yield note(f"{_share_and_example(outcomes, rows)} have an EXIF orientation, and {done}.")
        else:
            yield warning(
                f"{_share_and_example(outcomes, rows)} have an EXIF orientation, which this run ignored. Run "
                "its eval command again to turn them upright."
            )
    if benchmark.source.own_classes and len(rows := _images_with(outcomes, Trait.TRANSPARENT)):
        yield note(
            f"{_share_and_example(outcomes, rows)} have transparent pixels. The model saw the colour that is "
            "stored under them, as after convert('RGB')."
        )
    if not (setup.bit_depth or texts(setup.notices or (), "pixel-range")):
        yield from range_doubts(traits, lambda row: str(outcomes.rows["image"][row]))
    if benchmark.class_map.is_imagenet and is_official and not benchmark.is_precropped:
        yield from _resized(outcomes)
    if len(rows := _images_with(outcomes, Trait.RESCALED)):
        yield note(
            f"{_share_and_example(outcomes, rows)} have 16-bit or floating-point values, which were scaled "
            "to 8 bits."
        )


def _resized(outcomes: Outcomes) -> Iterator[Notice]:
    """Yield a doubt if the sizes of an official set's photographs are too alike or too small."""
    width, height = (outcomes.rows[name].fill_null(0).to_numpy() for name in ("width", "height"))
    rows = _first_rows(outcomes, width > 0)
    if len(rows) < _MIN_IMAGES_TO_JUDGE_SIZES:
        return
    short, long = np.minimum(width[rows], height[rows]), np.maximum(width[rows], height[rows])
    signs = [
        f"{count:,} of its {len(rows):,} images have a {name} side of {side} px"
        for name, sides in (("short", short), ("long", long))
        for side, count in zip(*np.unique(sides[long != _USUAL_LONG_SIDE], return_counts=True), strict=True)
        if count >= _UNIFORM_SHARE * len(rows)
    ]
    if (median := int(np.median(short))) < _MIN_MEDIAN_SHORT_SIDE:
        signs.append(f"half of its images have a short side of {median} px or less")
    if signs:
        text = (
            f"This copy seems to have been resized: {signs[0]}, while the original photographs are of many "
            "sizes, mostly 500 px or more across. Resizing twice changes the figures, so use the original "
            "files."
        )
        yield doubt("resized", text) if len(rows) >= _MIN_IMAGES_TO_QUOTE else warning(text)


def is_top1_misleading(metrics: Mapping[str, MetricValue]) -> bool:
    """Return whether top-1 lies far from the balanced accuracy, which only unequal classes can cause."""
    top1, balanced = metrics.get("top1"), metrics.get("balanced_accuracy")
    return bool(top1 and balanced and abs(top1.value - balanced.value) >= _MISLEADING_POINTS)


def imbalance_notes(scoring: Scoring, metrics: Mapping[str, MetricValue]) -> Iterator[str]:
    """Yield notes about the class sizes of the user's own set."""
    benchmark, perturbation = scoring.outcomes.benchmark, scoring.setup.perturbation
    if not (benchmark.source.own_classes and "balanced_accuracy" in metrics):
        return
    found, names = scoring.outcomes.by_class, benchmark.class_map.labels
    sizes = {names[label]: int(size) for label, size in zip(found.labels, found.images, strict=True)}
    is_drawn = scoring.setup.sample or (perturbation and perturbation.drawn_from)
    if is_drawn and (absent := [name for name in benchmark.class_map.shown if name not in sizes]):
        yield f"Balanced accuracy leaves out the classes of which no image was drawn: {some_of(absent)}."
    # A computed benchmark has the clean set's classes, and would repeat its note.
    if is_top1_misleading(metrics) and not perturbation and sum(sizes.values()) >= _MIN_IMAGES_TO_MISLEAD:
        largest, smallest = max(sizes, key=sizes.__getitem__), min(sizes, key=sizes.__getitem__)
        yield (
            f"Top-1 is {metrics['top1'].value:.1f}, but balanced accuracy, which counts every class equally, "
            f"is {metrics['balanced_accuracy'].value:.1f}. The classes are imbalanced: "
            f"'{printable(largest)}' has {counted(sizes[largest], 'image')} and '{printable(smallest)}' has "
            f"{sizes[smallest]:,}."
        )


def near_chance(benchmark: Benchmark, figures: Mapping[str, MetricValue]) -> Iterator[str]:
    """Yield a text if the model seems to guess, on a benchmark where no sound model does."""
    if benchmark.scorer.may_score_near_chance:
        return
    chance = 1 / max(len(benchmark.class_map.shown), 2)
    least = _NEAR_CHANCE_CLEAN if benchmark.is_clean else _NEAR_CHANCE_SHIFTED
    outputs = benchmark.class_map.outputs
    order = "sorted wnids" if outputs == tuple(imagenet_indices()) else some_of(outputs, 3)
    # Always answering the largest class gives a good top-1.
    for key, label in (("top1", "Top-1"), ("balanced_accuracy", "Balanced accuracy")):
        if not (figure := figures.get(key)):
            continue
        share = (figure.value / 100 - chance) / (1 - chance)
        if share < least or (benchmark.is_clean and share < _LUCKY and figure.low / 100 <= chance):
            yield (
                f"{label} is {figure.value:.1f}%, near chance ({chance:.1%}) or below it. Likely causes: "
                f"untrained weights; the wrong {option('arch')} or {option('channels')}; the wrong "
                f"{option('mean')} and {option('std')}, or a model that also normalises inside; outputs in "
                f"another class order than {order}; wrong labels, or labels in another numbering."
            )
            return


def check_class_order(scoring: Scoring) -> None:
    """Doubt the figures if the predictions fit another usual order of Tiny ImageNet's classes better.

    The Hub's order begins as the sorted one does, so a mix-up need not score near chance.
    """
    outcomes = scoring.outcomes
    if not isinstance(benchmark := outcomes.benchmark, Tiny):
        return
    right, predicted = outcomes.correct.mean(), outcomes.rows["prediction"].to_numpy()
    classes = benchmark.class_map
    for name, order in classes.clean_manifest.other_orders.items():
        fits = np.array([classes.labels.index(wnid) for wnid in order])[predicted] == outcomes.label
        if (
            fits.mean() >= max(2 * right, _TELLING_TOP1)
            and len(set(outcomes.label[fits])) >= _TELLING_CLASSES
        ):
            scoring.doubt(
                "class-order",
                f"The model's outputs seem to be in another class order: {fits.mean():.1%} of its "
                f"predictions would be right instead of {right:.1%}. Run it with "
                f"{option('head_classes', name)}.",
            )
