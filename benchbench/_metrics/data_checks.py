"""Checks of how much of a set the rows cover, and of whether its images are what the user thinks."""

import numpy as np

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._core.notices import doubt, warning
from benchbench._core.text import counted, some_of
from benchbench._metrics.copies import copies_notices
from benchbench._metrics.left_out import left_out_notices
from benchbench._metrics.outcomes import Scoring
from benchbench._metrics.pixel_checks import pixel_notices
from benchbench._results.schema import BenchmarkSetup, Coverage
from benchbench._stats.intervals import Codes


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
    settings, warnings = setup.perturbation, []
    found = (settings and settings.drawn_from) or (setup.sample.drawn_from if setup.sample else images)
    if not subset.official:
        warnings.append(
            f"The list of {counted(subset.listed, 'image')} is not the one that {subset.name} publishes, so "
            "these figures do not compare with its own."
        )
    if found < subset.listed:
        warnings.append(f"The data has only {found:,} of the {subset.listed:,} images on the list.")
    return warnings


def _has_official_classes(benchmark: Benchmark, class_sizes: Codes) -> bool:
    each = benchmark.manifest.images_per_class
    return len(class_sizes) == len(benchmark.shown_classes) and (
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

    kept = outcomes.required[outcomes.condition]
    label_of_source = np.full(len(outcomes.source_names), -1)
    label_of_source[outcomes.source[kept]] = outcomes.label[kept]
    labels, class_sizes = np.unique(label_of_source[label_of_source >= 0], return_counts=True)
    if manifest.images is None:
        shown = benchmark.class_mask or range(len(benchmark.classes))
        if empty := [benchmark.classes[label] for label in np.setdiff1d(shown, labels)]:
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
    scoring.notices += [*(setup.notices or ()), *pixel_notices(outcomes, setup)]
    # When every official image is there, other files are no part of the set.
    is_whole = bool(outcomes.benchmark.manifest.images) and coverage in ("full", "sample")
    drawn_from = setup.perturbation and setup.perturbation.drawn_from
    images = drawn_from or (setup.sample.drawn_from if setup.sample else len(outcomes.source_names))
    found = left_out_notices(setup.left_out or (), images, is_whole=is_whole)
    if setup.skipped:
        skipped = f"Skipped {counted(len(setup.skipped), 'unreadable image')}; result.json names each one."
        found.append(warning(skipped) if is_whole else doubt("unreadable", skipped))
    found += copies_notices(outcomes, is_whole_official_set=is_whole)
    scoring.notices += found
    return not any(notice.is_doubt for notice in found)
