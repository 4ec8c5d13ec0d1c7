"""What the rows show about the pixels that the model saw."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from benchbench._core.notices import Notice, doubt, note, texts, warning
from benchbench._core.text import counted
from benchbench._metrics.outcomes import Outcomes
from benchbench._results.image_facts import NARROW_BITS, Trait
from benchbench._results.schema import BenchmarkSetup
from benchbench._stats.intervals import Codes, Flags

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
            "use, as with --bit-depth 12, 14 or 16.",
        )


def pixel_notices(outcomes: Outcomes, setup: BenchmarkSetup) -> Iterator[Notice]:
    """Yield a notice for each way in which the model saw other pixels than the files store."""
    benchmark, traits = outcomes.benchmark, outcomes.rows["traits"].fill_null(0).to_numpy()
    is_official = benchmark.is_builtin or benchmark.shows_val_images
    if len(rows := _images_with(outcomes, Trait.EXIF_ROTATION)):
        if setup.exif:
            done = "were turned upright by it" if setup.exif == "apply" else "were left as they are stored"
            yield note(f"{_share_and_example(outcomes, rows)} have an EXIF orientation, and {done}.")
        else:
            yield warning(
                f"{_share_and_example(outcomes, rows)} have an EXIF orientation, which this run ignored. Run "
                "its eval command again to turn them upright."
            )
    if benchmark.own_classes and len(rows := _images_with(outcomes, Trait.TRANSPARENT)):
        yield note(
            f"{_share_and_example(outcomes, rows)} have transparent pixels. The model saw the colour that is "
            "stored under them, as after convert('RGB')."
        )
    if not (setup.bit_depth or texts(setup.notices or (), "pixel-range")):
        yield from range_doubts(traits, lambda row: str(outcomes.rows["image"][row]))
    if benchmark.is_imagenet and is_official and not any(map(benchmark.stored_size, benchmark.conditions)):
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
        for side, count in pd.Series(sides[long != _USUAL_LONG_SIDE]).value_counts().head(1).items()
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
