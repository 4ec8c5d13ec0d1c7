"""Images with identical bytes."""

import numpy as np

from benchbench._core.notices import Notice, doubt, note
from benchbench._core.text import counted
from benchbench._metrics.outcomes import Outcomes

# The official sets hold some copies themselves, but val only a few.
_MAX_SHARE_OF_COPIES_IN_VAL = 0.01


def copies_notices(outcomes: Outcomes, *, is_whole_official_set: bool) -> list[Notice]:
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
    if is_whole_official_set and outcomes.benchmark.shows_val_images and is_too_many:
        return [doubt("copies", f"{text} The official set has far fewer. Get it again.")]
    return [note(f"{text} Each counts as an image, as in published figures.")]
