"""What the rows show about the pixels that the model saw."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchbench._metrics.intervals import Codes, Flags
from benchbench._results.image_facts import Trait
from benchbench._results.schema import BenchmarkSetup
from benchbench._scoring.outcomes import Outcomes
from benchbench._util.notices import Notice, doubt, note, warning
from benchbench._util.text import counted

_MIN_IMAGES_TO_JUDGE_SIZES = 20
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


def pixel_notices(outcomes: Outcomes, setup: BenchmarkSetup) -> Iterator[Notice]:
    """Yield a notice for each way in which the model saw other pixels than a viewer shows."""
    benchmark = outcomes.benchmark
    is_official = benchmark.is_builtin or benchmark.shows_val_images
    if setup.exif is None and len(rows := _images_with(outcomes, Trait.EXIF_ROTATION)):
        yield warning(
            f"{_share_and_example(outcomes, rows)} have an EXIF orientation, which viewers apply and this "
            "run ignored, so the model saw them sideways, upside down or mirrored. Add --exif apply to turn "
            "them upright, or --exif ignore if the model was trained on them as they are stored."
        )
    if benchmark.own_classes and len(rows := _images_with(outcomes, Trait.TRANSPARENT)):
        yield note(
            f"{_share_and_example(outcomes, rows)} have transparent pixels. The model saw the colour that is "
            "stored under them, often black, which a viewer hides. Save them on the background that the "
            "model was trained with."
        )
    narrow = _images_with(outcomes, Trait.NARROW_RANGE)
    if 2 * len(narrow) > len(_images_with(outcomes, Trait.RESCALED)):
        yield doubt(
            "pixel-range",
            f"{_share_and_example(outcomes, narrow)} are stored with 16 bits but hold no value over "
            "4,095, so they are nearly black once 0..65,535 is scaled to 0..255. If they come from a sensor "
            "with 8 to 12 bits, save them scaled to the full range.",
        )
    if benchmark.is_imagenet and is_official and not any(map(benchmark.stored_size, benchmark.conditions)):
        yield from _resized(outcomes)
    if len(rows := _images_with(outcomes, Trait.RESCALED)):
        yield note(
            f"{_share_and_example(outcomes, rows)} have 16-bit or floating-point values. Their whole range, "
            "0..65,535 or 0..1, was scaled to 8 bits."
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
