"""What the files that a listing left out mean for the figures."""

from collections.abc import Iterable

from benchbench._results.schema import LeftOut
from benchbench._util.notices import Notice, doubt, note


def left_out_notices(left_out: Iterable[LeftOut], images: int, *, is_whole: bool = False) -> list[Notice]:
    """Return a notice for each group of files beside `images` scored ones.

    When every image of an official set is there, other files are no part of it.
    """
    return [note(files.warning) if is_whole else doubt("left-out", files.warning) for files in left_out]
