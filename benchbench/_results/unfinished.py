"""The record of the benchmarks that an `eval` set out to score in a folder and has not finished.

Without that record, the result of an earlier command could be mistaken for that of a later one that failed.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal

from pydantic import ValidationError

from benchbench._core.errors import BenchbenchError
from benchbench._results.files import (
    RESULT_FILE,
    RUN_FILE,
    explaining_write_errors,
    locked_folder,
    predictions_path,
    read_versioned_json,
    write_text,
)
from benchbench._results.record import Record

UNFINISHED_FILE = "unfinished.json"
UNFINISHED_FORMAT: Final = 1


class Unfinished(Record):
    """The content of unfinished.json, which exists only while some work is unfinished."""

    format: Literal[1] = UNFINISHED_FORMAT
    benchmarks: list[str] = []
    """The benchmarks that an eval meant to score, and that no eval has finished since."""
    failed_to_start: bool = False
    """Whether the latest eval stopped before it had accepted the folder, so its model may be another one."""

    def explain(self, folder: Path | str, among: Iterable[str] | None = None) -> str | None:
        """Return why the folder's result, or these benchmarks in it, may be out of date. None if not."""
        names = sorted(set(self.benchmarks).intersection(self.benchmarks if among is None else among))
        if self.failed_to_start:
            return (
                f"The latest eval into {folder} failed or was stopped before it scored anything, so the "
                "result there is an earlier command's."
            )
        if names:
            return (
                f"The run in {folder} is incomplete: its latest eval of {' and '.join(names)} stopped part "
                "way, failed or is still running."
            )
        return None


def read_unfinished(folder: Path) -> Unfinished:
    """Return what is unfinished in a run folder, which is nothing if it has no such file."""
    if not (file := folder / UNFINISHED_FILE).exists():
        return Unfinished()
    if not file.stat().st_size:
        return Unfinished(failed_to_start=True)
    way_out = "Delete it, and run the folder's eval command again."
    with suppress(ValidationError):
        found = Unfinished.model_validate(read_versioned_json(file, UNFINISHED_FORMAT, way_out))
        if "format" in found.model_fields_set:
            return found
    raise BenchbenchError(f"{file} does not describe an unfinished eval. {way_out}")


def note_attempt(folder: Path, benchmarks: Iterable[str]) -> None:
    """Mark a folder's result as superseded, before anything that can fail is tried."""
    # A folder that is locked or cannot be written to gets its own error once the run claims it.
    with suppress(BenchbenchError, OSError):
        if (folder / RUN_FILE).exists() and (folder / RESULT_FILE).exists():
            with locked_folder(folder, ""):
                held = [name for name in benchmarks if predictions_path(folder, name).exists()]
                earlier = read_unfinished(folder).benchmarks
                (folder / UNFINISHED_FILE).touch()  # This much works on a full disk too.
                _write(folder, [*earlier, *held], failed_to_start=True)


def note_start(folder: Path, benchmarks: Iterable[str]) -> None:
    """Record the benchmarks that a run is about to score. The folder must be locked and claimed."""
    _write(folder, [*read_unfinished(folder).benchmarks, *benchmarks])


def note_finished(folder: Path, benchmark: str) -> None:
    """Take a benchmark off the record, once result.json holds its new figures."""
    _write(folder, set(read_unfinished(folder).benchmarks) - {benchmark})


def _write(folder: Path, benchmarks: Iterable[str], *, failed_to_start: bool = False) -> None:
    record = Unfinished(benchmarks=sorted(set(benchmarks)), failed_to_start=failed_to_start)
    file = folder / UNFINISHED_FILE
    if record != Unfinished():
        write_text(file, record.model_dump_json(indent=1) + "\n")
    else:
        with explaining_write_errors(file):
            file.unlink(missing_ok=True)
