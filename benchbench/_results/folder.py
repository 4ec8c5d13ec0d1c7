"""Guards that keep a run folder to one model's results and to one writer at a time."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from pydantic import ValidationError

from benchbench._core.errors import BenchbenchError
from benchbench._results.files import (
    CACHE_FOLDER,
    PAGE_FILE,
    PREDICTIONS_FOLDER,
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILE,
    explaining_write_errors,
    locked_folder,
    predictions_path,
    read_versioned_json,
    write_text,
)
from benchbench._results.identity import RUN_FORMAT, RunRecord
from benchbench._results.ownership import check_no_other_files, own_plots
from benchbench._results.result import Result, write_result
from benchbench._results.rows import RowFile, RowsHeader, is_row_file, read_rows, read_rows_if_sound
from benchbench._results.store import RowStore
from benchbench._results.unfinished import UNFINISHED_FILE, note_finished, note_start

_REPLACE_IT = "Choose another folder with --out, or replace its run with --overwrite."


class RunFolder:
    """The output folder of one model's run. Lock it with `locked`, then `claim` it, then write."""

    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path = path
        self.record = record
        self.changed_benchmark: str | None = None
        """A benchmark whose stored rows the model no longer gives, which makes them another model's."""

    def locked(self) -> AbstractContextManager[None]:
        """Return a context manager that creates the folder and keeps other processes from writing to it."""
        return locked_folder(self.path, "Wait for it to finish, or choose another folder with --out.")

    def check_other_files(self, has_plot: Mapping[str, bool]) -> None:
        """Raise if a run of these benchmarks would replace a file that benchbench did not write."""
        check_no_other_files(self.path, has_plot, [name for name in has_plot if has_plot[name]])

    def full_rows(self, benchmark: str, *, of_any_conditions: bool) -> int:
        """Return the number of rows behind a result that `eval` did not narrow, or 0 if there is none."""
        with suppress(BenchbenchError):
            file = read_rows(predictions_path(self.path, benchmark), ["partner"])
            header, setup = file.header, file.header.setup
            is_part = (
                header.by_gate
                or setup.sample
                or (not of_any_conditions and (setup.selection or setup.subset))
            )
            if header.model == self.record.digest and not is_part:
                return len(file.table)
        return 0

    def check_owner(self, *, overwrite: bool) -> RunRecord | None:
        """Return the record of this model's earlier run in the folder, or None if there is none.

        Raises BenchbenchError if the folder holds any other run, unless `overwrite` is set.
        """
        try:
            return self._earlier_run()
        except BenchbenchError:
            if not overwrite:
                raise
            return None

    def _earlier_run(self) -> RunRecord | None:
        file = self.path / RUN_FILE
        if not file.exists():
            if found := self._outputs():
                raise BenchbenchError(
                    f"{found[0]} exists, and no {RUN_FILE} says whose run it is. {_REPLACE_IT}"
                )
            return None
        try:
            earlier = RunRecord.model_validate(read_versioned_json(file, RUN_FORMAT, _REPLACE_IT))
        except ValidationError:
            raise BenchbenchError(f"{file} does not describe a benchbench run. {_REPLACE_IT}") from None
        changed = [f"its answers for the same {self.changed_benchmark} images, as when code has changed"]
        if differences := self.record.differences(earlier) or (self.changed_benchmark and changed):
            raise BenchbenchError(
                f"{self.path} holds another model's run ({earlier.name}); it differs in "
                f"{' and '.join(differences)}. {_REPLACE_IT}"
            )
        return earlier

    def _outputs(self) -> list[Path]:
        """Return the files here that a run wrote. The folder may hold the user's own files too."""
        files = [self.path / name for name in (RESULT_FILE, REPORT_FILE, PAGE_FILE)]
        for rows in self._row_files():
            files += [*own_plots(self.path, rows.stem), rows]
        return [file for file in files if file.exists()]

    def claim(self, benchmarks: Iterable[str], *, overwrite: bool) -> None:
        """Write run.json and note the benchmarks to come. An earlier run is continued or overwritten."""
        if earlier := self.check_owner(overwrite=overwrite):
            added = [item for item in self.record.environments if item not in earlier.environments]
            # Keeping the first probe stops small changes from adding up unnoticed.
            kept = {"environments": earlier.environments + added, "probe": earlier.probe}
            trained_on = self.record.model.trained_on or earlier.model.trained_on
            model = self.record.model.model_copy(update={"trained_on": trained_on})
            self.record = self.record.model_copy(update={**kept, "model": model})
        else:
            # The old record goes last, so that a kill in between never leaves old rows under a new name.
            with explaining_write_errors(self.path):
                for file in self._outputs():
                    file.unlink()
                (self.path / UNFINISHED_FILE).unlink(missing_ok=True)
                if (cache := self.path / CACHE_FOLDER).exists():
                    shutil.rmtree(cache)
        write_text(self.path / RUN_FILE, self.record.model_dump_json(exclude_none=True) + "\n")
        note_start(self.path, benchmarks)

    def row_store(self, benchmark: str, header: RowsHeader) -> RowStore:
        """Return the store of one benchmark's rows."""
        return RowStore(self.path, benchmark, header)

    def save(self, result: Result, finished: str) -> Result:
        """Write result.json once a benchmark has finished, and return the result with its folder."""
        result = write_result(result, self.path)
        note_finished(self.path, finished)
        return result

    def benchmark_names(self) -> list[str]:
        """Return the benchmarks that have a file of rows here."""
        return [file.stem for file in self._row_files()]

    def _row_files(self) -> list[Path]:
        return list(filter(is_row_file, sorted((self.path / PREDICTIONS_FOLDER).glob("*.parquet"))))

    def finished(self, benchmark: str) -> RowFile | None:
        """Return this model's stored rows of a benchmark, or None if they are absent or damaged."""
        file = read_rows_if_sound(predictions_path(self.path, benchmark))
        return file if file and file.header.model == self.record.digest else None
