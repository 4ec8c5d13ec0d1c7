"""A run folder: whose it is, its result, what is unfinished in it, and which files there may be replaced."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Final, Literal, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, PrivateAttr

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.precision import Arithmetic
from benchbench._results.files import (
    CACHE_FOLDER,
    PAGE_FILE,
    PLOT_KINDS,
    PLOTS_FOLDER,
    PREDICTIONS_FOLDER,
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILE,
    UNFINISHED_FILE,
    explaining_write_errors,
    has_content,
    locked_folder,
    not_ours,
    plot_path,
    predictions_path,
    read_start,
    write_text,
)
from benchbench._results.rows import (
    RowFile,
    RowsHeader,
    RowStore,
    is_row_file,
    read_rows,
    read_rows_if_sound,
    without_pairing_rows,
)
from benchbench._results.schema import BenchmarkResult, BenchmarkSetup, Environment, ModelInfo, Record

RUN_FORMAT: Final = 1
RESULT_FORMAT: Final = 1
UNFINISHED_FORMAT: Final = 1

# The tolerance for `differing_outputs`. It is well above fp32 rounding, which differs between devices.
PROBE_TOLERANCE = 1e-3
# A logit this far below an image's highest has no probability left. Masks such as -1e4 are among those.
MAX_COMPETING_GAP = 50.0
# This relative error covers fp32's rounding over many layers, and the six digits that run.json keeps.
FP32_ROUNDING = 2e-5

# Every release has begun its records like this. One that was cut short may end sooner.
_START_OF_RECORD = re.compile(r'\{\s*(\Z|"format":\s*\d+\s*(\Z|,\s*"(name|benchmarks)"))')
_IN_EVERY_REPORT = "SHA-256 of the tensors"


class RunRecord(Record):
    """The content of run.json, which names a folder's model. It is written before any row.

    The model's identity covers what can change a prediction, and leaves out paths, batch size and the like.
    """

    format: Literal[1]
    name: str
    model: ModelInfo
    precision: Arithmetic
    """The run's arithmetic. fp16-checked counts as fp32, whose predictions it gives."""
    probe: list[float]
    """Outputs on two fixed synthetic images. They expose changes of code that leave the weights alone."""
    environments: list[Environment]

    def _identity(self) -> dict[str, object]:
        # These keys and values are hashed into stored rows: changing them needs a migration.
        model = self.model
        return {
            "weights": model.sha256,
            "architecture": [model.arch, model.code_sha256],
            "normalisation": [model.mean, model.std],
            "interpolation": model.interpolation,
            "input size": model.input_size,
            "precision": self.precision,
            **({"transform": model.transform} if model.transform else {}),
            **({"probe": model.probe.model_dump(exclude_none=True)} if model.probe else {}),
            **({"output": model.output} if model.output else {}),
            **({"order of classes": model.classes_sha256} if model.classes_sha256 else {}),
            **({"order of channels": model.channels} if model.channels not in (None, "rgb") else {}),
            **({"adaptation": model.adaptation.model_dump(exclude_none=True)} if model.adaptation else {}),
        }

    @property
    def digest(self) -> str:
        """The SHA-256 of the identity, which results and files of rows store."""
        return hashlib.sha256(json.dumps(self._identity(), sort_keys=True).encode()).hexdigest()

    @property
    def folder_name(self) -> str:
        """The default name of the run folder: the model's name and the start of the digest."""
        safe_name = re.sub(r"[^\w.]+", "-", self.name).strip("-.")[:50]
        return f"{safe_name or 'model'}-{self.digest[:10]}"

    def differences(self, other: "RunRecord") -> list[str]:
        """Return the ways in which another run's model differs from this one, such as "weights"."""
        ours, theirs = self._identity(), other._identity()
        named = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
        return named or ([] if self._behaves_like(other) else ["outputs for the same weights and input"])

    def _behaves_like(self, other: "RunRecord") -> bool:
        if self.probe == other.probe:
            return True
        if len(self.probe) != len(other.probe) or len(self.probe) % 2:
            return False
        ours, theirs = (np.reshape(record.probe, (2, -1)) for record in (self, other))
        return not differing_outputs(ours, theirs, PROBE_TOLERANCE).any()


def differing_outputs(
    ours: ArrayLike, theirs: ArrayLike, tolerance: float, rounding: float = FP32_ROUNDING
) -> NDArray[np.bool_]:
    """Return, for each image, whether its outputs differ between two images x outputs arrays.

    `tolerance` is relative to the typical gap between an image's highest output and the others. It is not
    relative to the outputs' size, because one masked logit or a common offset would then hide any change.
    """
    first, second = np.asarray(ours, dtype=np.float64), np.asarray(theirs, dtype=np.float64)
    if second.shape[1] == 1:
        # A binary model's one logit competes with zero.
        first, second = (np.pad(side, ((0, 0), (1, 0))) for side in (first, second))
    is_finite = np.isfinite(first) & np.isfinite(second)
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    first, second = np.where(is_finite, first, 0), np.where(is_finite, second, 0)
    top = second.max(1, keepdims=True, where=is_finite, initial=-np.inf)
    gaps = np.where(is_finite, top - second, 0)
    below = gaps[gaps > 0]
    competing = below[below < MAX_COMPETING_GAP]
    typical = np.median(competing) if len(competing) else below.min() if len(below) else 0
    allowed = tolerance * np.maximum(gaps, typical) + rounding * np.abs(second)
    return np.asarray(~(is_equal | (is_finite & (np.abs(first - second) <= allowed))).all(1))


class ResultRecord(Record):
    """The content of result.json, with the way to its rows. The public `Result` adds views of both."""

    format: Literal[1]
    name: str
    identity: str
    """Digest of the weights, architecture, preprocessing and precision."""
    model: ModelInfo
    precision: Literal[Arithmetic, "fp16-checked"]
    """The run's precision: fp16-checked if any row was computed so.

    Such a run has the identity of one in fp32.
    """
    benchmarks: dict[str, BenchmarkResult]
    environments: list[Environment] = Field(min_length=1)
    """More than one when the run was resumed or extended elsewhere."""

    _folder: Path | None = PrivateAttr(default_factory=Path)
    _held: Mapping[str, RowFile] = PrivateAttr(default_factory=dict)
    """The rows of a result that has no folder."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a run folder's result, or a JSON file, exactly as it is stored."""
        file = path / RESULT_FILE if path.is_dir() else path
        if not file.exists():
            raise BenchbenchError(
                f"{file} does not exist. Name a run folder in which a benchmark has finished."
            )
        way_out = "Run its eval command again to rewrite it from the stored rows."
        return cls.read(file, RESULT_FORMAT, "result", way_out)._kept_in(file.parent)

    @property
    def path(self) -> Path:
        """The path of the run folder. A result of `out=False` has none, and raises an error."""
        if self._folder is None:
            raise BenchbenchError("This result has no run folder, because of out=False. Give `out` a path.")
        return self._folder

    def to_json(self) -> str:
        """Return the text of result.json."""
        return self.model_dump_json(indent=1, exclude_none=True, ensure_ascii=True) + "\n"

    def _has_rows(self, benchmark: str) -> bool:
        return benchmark in self._held or predictions_path(self.path, benchmark).exists()

    def _rows(self, benchmark: str, columns: Sequence[str], *, with_pairing_rows: bool = False) -> pa.Table:
        table = self._row_file(benchmark, [*columns, "partner"]).table
        return (table if with_pairing_rows else without_pairing_rows(table)).drop_columns("partner")

    def _row_file(self, benchmark: str, columns: Sequence[str]) -> RowFile:
        if benchmark not in self.benchmarks:
            raise BenchbenchError(f"This run has no {benchmark}. It has {', '.join(self.benchmarks)}.")
        if held := self._held.get(benchmark):
            file = held.with_columns(columns)
        else:
            file = read_rows(predictions_path(self.path, benchmark), columns)
        # Sentences name options as the latest caller wrote them, and say nothing about the rows.
        facts = BenchmarkSetup.model_fields.keys() - {"notices", "assumptions", "data_warnings"}
        scored = self.benchmarks[benchmark].model_dump(include=facts)
        if file.header.model != self.identity or not scored.items() <= file.header.setup.model_dump().items():
            raise BenchbenchError(
                f"A later run replaced the {benchmark} rows in {self._folder}. "
                "Let that run finish, and read its result with load_result."
            )
        return file

    def _kept_in(self, folder: Path) -> Self:
        self._folder = folder.absolute()
        return self

    def _holding(self, rows: Mapping[str, RowFile]) -> Self:
        self._folder, self._held = None, dict(rows)
        return self


AnyResult = TypeVar("AnyResult", bound=ResultRecord)


def write_result(result: AnyResult, folder: Path) -> AnyResult:
    """Write result.json to a folder, and return the result with its `path` set to that folder."""
    write_text(folder / RESULT_FILE, result.to_json())
    return result._kept_in(folder)


class Unfinished(Record):
    """The content of unfinished.json, which exists only while some work is unfinished.

    Without it, the result of an earlier command could be mistaken for that of a later one that failed.
    """

    format: Literal[1]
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
        return Unfinished(format=UNFINISHED_FORMAT)
    if not file.stat().st_size:
        return Unfinished(format=UNFINISHED_FORMAT, failed_to_start=True)
    way_out = "Delete it, and run the folder's eval command again."
    return Unfinished.read(file, UNFINISHED_FORMAT, "record of an unfinished eval", way_out)


def note_attempt(folder: Path, benchmarks: Iterable[str]) -> None:
    """Mark a folder's result as superseded, before anything that can fail is tried."""
    # A folder that is locked or cannot be written to gets its own error once the run claims it.
    with suppress(BenchbenchError, OSError):
        if (folder / RUN_FILE).exists() and (folder / RESULT_FILE).exists():
            with locked_folder(folder, ""):
                held = [name for name in benchmarks if predictions_path(folder, name).exists()]
                earlier = read_unfinished(folder).benchmarks
                (folder / UNFINISHED_FILE).touch()  # This much works on a full disk too.
                _write_unfinished(folder, [*earlier, *held], failed_to_start=True)


def _write_unfinished(folder: Path, benchmarks: Iterable[str], *, failed_to_start: bool = False) -> None:
    record = Unfinished(
        format=UNFINISHED_FORMAT, benchmarks=sorted(set(benchmarks)), failed_to_start=failed_to_start
    )
    file = folder / UNFINISHED_FILE
    if record.benchmarks or failed_to_start:
        write_text(file, record.model_dump_json(indent=1) + "\n")
    else:
        with explaining_write_errors(file):
            file.unlink(missing_ok=True)


class RunFolder:
    """The output folder of one model's run. Lock it with `locked`, then `claim` it, then write."""

    def __init__(self, path: Path, record: RunRecord) -> None:
        self.path = path
        self.record = record
        self.changed_benchmark: str | None = None
        """A benchmark whose stored rows the model no longer gives, which makes them another model's."""

    def locked(self) -> AbstractContextManager[None]:
        """Return a context manager that creates the folder and keeps other processes from writing to it."""
        return locked_folder(
            self.path, f"Wait for it to finish, or choose another folder with {option('out')}."
        )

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
                    f"{found[0]} exists, and no {RUN_FILE} says whose run it is. {_replace_it()}"
                )
            return None
        earlier = RunRecord.read(file, RUN_FORMAT, "record of a run", _replace_it())
        changed = [f"its answers for the same {self.changed_benchmark} images, as when code has changed"]
        if differences := self.record.differences(earlier) or (self.changed_benchmark and changed):
            raise BenchbenchError(
                f"{self.path} holds another model's run ({earlier.name}); it differs in "
                f"{' and '.join(differences)}. {_replace_it()}"
            )
        return earlier

    def _outputs(self) -> list[Path]:
        """Return the results, reports, plots and rows here. The folder may hold the user's own files too."""
        names = self.benchmark_names()
        return [file for file in _output_paths(self.path, names, names) if _is_ours(self.path, file)]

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
        _write_unfinished(self.path, [*read_unfinished(self.path).benchmarks, *benchmarks])

    def row_store(self, benchmark: str, header: RowsHeader) -> RowStore:
        """Return the store of one benchmark's rows."""
        return RowStore(self.path, benchmark, header)

    def save(self, result: AnyResult, finished: str) -> AnyResult:
        """Write result.json once a benchmark has finished, and return the result with its folder."""
        result = write_result(result, self.path)
        _write_unfinished(self.path, set(read_unfinished(self.path).benchmarks) - {finished})
        return result

    def benchmark_names(self) -> list[str]:
        """Return the benchmarks that have a file of rows here."""
        files = sorted((self.path / PREDICTIONS_FOLDER).glob("*.parquet"))
        return [file.stem for file in files if is_row_file(file)]

    def finished(self, benchmark: str) -> RowFile | None:
        """Return this model's stored rows of a benchmark, or None if they are absent or damaged."""
        file = read_rows_if_sound(predictions_path(self.path, benchmark))
        return file if file and file.header.model == self.record.digest else None


def check_no_other_files(folder: Path, benchmarks: Iterable[str], plotted: Iterable[str]) -> None:
    """Raise if a run of these benchmarks would write where someone else's file is."""
    for file in (folder / RUN_FILE, folder / UNFINISHED_FILE, *_output_paths(folder, benchmarks, plotted)):
        if has_content(file) and not _is_ours(folder, file):
            raise not_ours(file)


def _output_paths(folder: Path, benchmarks: Iterable[str], plotted: Iterable[str]) -> list[Path]:
    # Plots are known by their rows and their numbers, so a deletion that is cut short must leave those.
    return [
        *(folder / name for name in (RESULT_FILE, REPORT_FILE, PAGE_FILE)),
        *(plot_path(folder, name, kind) for name in plotted for kind in reversed(PLOT_KINDS)),
        *(predictions_path(folder, name) for name in benchmarks),
    ]


def _is_ours(folder: Path, file: Path) -> bool:
    """Return whether a run wrote this file of its folder. No other file is ever replaced or deleted."""
    if not file.is_file():
        return False
    if file.parent == folder / PREDICTIONS_FOLDER:
        try:
            with file.open("rb") as stream:
                pq.read_metadata(stream)
        except (OSError, pa.ArrowException):
            return (folder / RUN_FILE).exists()  # It is no table of the user's, so a run's rows were damaged.
        return is_row_file(file)
    if file.parent == folder / PLOTS_FOLDER:
        # The numbers are written after the rows, and before the pictures.
        rows = predictions_path(folder, file.stem)
        return file.with_suffix(".csv").exists() and _is_ours(folder, rows) and _have_a_plot(rows)
    text = read_start(file)
    return bool(_START_OF_RECORD.match(text)) if file.suffix == ".json" else _IN_EVERY_REPORT in text


def _have_a_plot(rows: Path) -> bool:
    try:
        file = read_rows(rows, ["corruption"])
    except BenchbenchError:
        return True
    return bool(file.header.setup.perturbation) or file.table["corruption"].null_count < len(file.table)


def _replace_it() -> str:
    return f"Choose another folder with {option('out')}, or replace its run with {option('overwrite', True)}."
