"""The output folder of `data corrupt`, kept so that an export can resume safely."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchbench._core.errors import BenchbenchError
from benchbench._data.containers.base import is_clutter, read_entries
from benchbench._data.locate import Location
from benchbench._results.files import explaining_write_errors, locked_folder, resolved, write_text
from benchbench._results.made_set import MADE_SET_FILE, MadeSet, read_made_set

_SOURCES_FILE = ".sources.jsonl"
_ELSEWHERE = "Choose a new or empty folder with --out."


def check_apart(source: Location, out: Path) -> None:
    """Raise if the output folder and the clean set lie one inside the other."""
    target = resolved(out)
    inputs = [source.path.joinpath(*file) for file in source.files] or [source.path]
    for path in map(resolved, inputs):
        if path.is_relative_to(target) or target.is_relative_to(path):
            raise BenchbenchError(f"{out} and the clean set {source} lie one inside the other. {_ELSEWHERE}")


def check_file_name(image: str, class_name: str) -> None:
    """Raise unless an image's id can be written as the path CLASS/NAME."""
    name = image.removeprefix(f"{class_name}/")
    for part in (class_name, name):
        if not part or Path(part).name != part or is_clutter(part):
            raise BenchbenchError(
                f"Cannot write {image}: '{part}' is a path or a hidden name. Rename that class or image."
            )


class CorruptFolder:
    """An output folder, with a record of the settings and source images that it was made from."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sources: dict[str, int] = {}
        """The checksum of each source image that has files here."""

    @property
    def has_matching_names(self) -> bool:
        """Whether the names match, unlike in a set that the first release began.

        New names would hold the images of such a set twice.
        """
        earlier = read_made_set(self.path) if self.path.is_dir() else None
        return earlier is None or earlier.matching_names

    @contextmanager
    def claimed(self, settings: MadeSet) -> Iterator[None]:
        """Lock the folder. It must be empty, or have been begun with the same settings."""
        self._check(settings)
        with locked_folder(self.path, "Wait for it to finish."):
            if not self._check(settings):
                write_text(self.path / _SOURCES_FILE, "")
                write_text(self.path / MADE_SET_FILE, settings.model_dump_json(indent=2) + "\n")
            self._read_sources()
            yield

    def _check(self, settings: MadeSet) -> bool:
        """Return whether the set was begun before. Raise if the folder holds anything else."""
        if not self.path.exists():
            return False
        if not self.path.is_dir():
            raise BenchbenchError(f"{self.path} is a file. {_ELSEWHERE}")
        if (earlier := read_made_set(self.path)) is None:
            entries = read_entries(self.path)
            sources = self.path / _SOURCES_FILE
            # A kill may have left the empty list that a new set begins with.
            hidden = [_SOURCES_FILE] if sources.exists() and sources.stat().st_size else []
            if held := [*entries.folders, *entries.files, *hidden]:
                raise BenchbenchError(
                    f"{self.path} holds {held[0]}, and no {MADE_SET_FILE} says how it was made. {_ELSEWHERE}"
                )
            return False
        for field, value in settings:
            # The geometry and the sources' checksums decide the pixels, however those were asked for.
            if field not in ("preprocess", "exif") and (before := getattr(earlier, field)) != value:
                raise BenchbenchError(
                    f"{self.path} was made with the {field} {before}, not {value}, and one set cannot mix "
                    f"the two. {_ELSEWHERE}"
                )
        return True

    def _read_sources(self) -> None:
        with suppress(FileNotFoundError):
            for line in (self.path / _SOURCES_FILE).read_bytes().splitlines():
                with suppress(ValueError, TypeError, RecursionError):  # A kill may have cut a line short.
                    image, checksum = json.loads(line)
                    self.sources[image] = checksum

    def check_source(self, image: str, checksum: int, where: str) -> None:
        """Raise if the folder's files for this image were made from other content."""
        if self.sources.get(image, checksum) != checksum:
            raise BenchbenchError(
                f"{self.path} was made from another image than {where} now is, or with another --exif. "
                + _ELSEWHERE
            )

    def record_sources(self, checksums: dict[str, int]) -> None:
        """Record the checksums of source images. Call it before writing their files."""
        new = {image: checksum for image, checksum in checksums.items() if image not in self.sources}
        file = self.path / _SOURCES_FILE
        with explaining_write_errors(file), file.open("a") as stream:
            stream.writelines(f"\n{json.dumps(entry)}" for entry in new.items())
        self.sources |= new

    @property
    def ignores_case(self) -> bool:
        """Whether the file system ignores letter case."""
        return (self.path / MADE_SET_FILE.upper()).exists()

    def has(self, file: str) -> bool:
        """Return whether a file has been written."""
        try:
            # Millions of files are too many to sync, so a power cut can leave empty ones.
            return (self.path / file).stat().st_size > 0
        except OSError:
            return False

    def write(self, file: str, content: bytes) -> None:
        """Write a file atomically. Only one thread at a time may write to a class folder."""
        path = self.path / file
        draft = path.with_name(".draft")
        with explaining_write_errors(path):
            if not resolved(path.parent).is_relative_to(resolved(self.path)):
                raise BenchbenchError(f"A link leads {path} out of {self.path}. Remove the link.")
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.unlink(missing_ok=True)
                draft.write_bytes(content)
                draft.replace(path)
            except BaseException:
                with suppress(OSError):
                    draft.unlink()
                raise
