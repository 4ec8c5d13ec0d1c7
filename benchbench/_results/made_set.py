"""The record that `data corrupt` leaves in each set that it generates."""

from pathlib import Path

from benchbench._results.schema import Record

MADE_SET_FILE = "benchbench-corruptions.json"
MADE_SET_FORMAT = 1


class MadeSet(Record):
    """Everything, besides the source image, that decides a generated file's pixels and name."""

    format: int = MADE_SET_FORMAT
    source: str
    """The clean set's name, such as imagenet or custom."""
    geometry: str
    seed: int
    version: int
    """The version of the corruption code."""
    preprocess: str | None = None
    """The value of --preprocess that gives `geometry`. Earlier releases left it out."""
    exif: str | None = None
    """What was done about EXIF orientation. Earlier releases left it out, and by default ignored that."""

    @property
    def resized_as(self) -> str:
        """The value of --preprocess that its images were resized with."""
        is_whole = self.geometry.startswith(("squash", "not resized", "as stored"))
        return self.preprocess or ("squash" if is_whole else "standard")


def read_made_set(folder: Path) -> MadeSet | None:
    """Return a folder's record, or None if `data corrupt` did not generate the folder."""
    file = folder / MADE_SET_FILE
    way_out = "Make the set again in another folder."
    return MadeSet.read(file, MADE_SET_FORMAT, "record of `data corrupt`", way_out) if file.exists() else None
