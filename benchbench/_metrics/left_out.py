"""Why a listing leaves files out, and what that means for the figures."""

from collections.abc import Iterable
from enum import StrEnum

from benchbench._core.notices import Notice, doubt, note
from benchbench._results.schema import LeftOut


class Reason(StrEnum):
    """Why a file is not scored. The user reads the value, and results store it, so it is never reworded."""

    NO_IMAGE_FORMAT = "They have no known image extension. Convert or rename any images, and move the rest."
    NESTED = "An archive inside an archive is not opened. Unpack them."
    BROKEN_LINK = "They are links that cannot be followed. Fix or remove them."
    SPECIAL = "They are pipes, sockets or devices. Replace them with regular files, or remove them."
    UNFINISHED = "They are unfinished downloads. Finish or remove them."
    STRAY = "They lie outside any class folder. Move them into one, or out of the set."
    NO_CONDITION = "Their folders name no corruption and severity of this set. Rename or move them."
    MISSING_SHARD = (
        "These shards are missing, judging by the others' names. Get every shard, and name them all."
    )
    NOT_CACHED = "The Hub cannot be reached, and its cache lacks them. Run the same command online."


# Each of these files is one image at most, while an archive or a link may stand for any number.
_SINGLE_FILES = (Reason.NO_IMAGE_FORMAT, Reason.SPECIAL, Reason.STRAY, Reason.NO_CONDITION)
_MISSING = (Reason.MISSING_SHARD, Reason.NOT_CACHED, Reason.UNFINISHED)
_FEW_FILES, _SMALL_SHARE, _LARGE_SHARE = 5, 0.02, 0.25


def left_out_notices(left_out: Iterable[LeftOut], images: int, *, is_whole: bool = False) -> list[Notice]:
    """Return a notice for each group of files beside `images` scored ones. A few strays are only a note.

    When every image of an official set is there, other files are no part of it.
    """
    few = max(_SMALL_SHARE * images, min(_FEW_FILES, _LARGE_SHARE * images), 1)
    return [
        note(files.warning)
        if is_whole or (files.reason in _SINGLE_FILES and files.count <= few)
        else doubt(
            "missing-files" if files.named_in or files.reason in _MISSING else "left-out", files.warning
        )
        for files in left_out
    ]


def are_missing(files: LeftOut) -> bool:
    """Return whether these are parts of the set that are known to be absent, before any row shows it."""
    return files.reason in (Reason.MISSING_SHARD, Reason.NOT_CACHED)
