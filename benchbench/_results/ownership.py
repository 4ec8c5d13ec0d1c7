"""Which files in a run folder benchbench wrote. It replaces and deletes no others."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchbench._core.errors import BenchbenchError
from benchbench._results.files import (
    PAGE_FILE,
    PLOT_KINDS,
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILE,
    check_replaceable,
    plot_path,
    predictions_path,
)
from benchbench._results.rows import is_row_file, read_rows
from benchbench._results.unfinished import UNFINISHED_FILE

# Every release has begun its records like this. One that was cut short may end sooner.
_RECORD = re.compile(r'\{\s*(\Z|"format":\s*\d+\s*(\Z|,\s*"(name|benchmarks)"))').match
_REPORT = re.compile("SHA-256 of the tensors").search
_SIGNS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys((RUN_FILE, RESULT_FILE, UNFINISHED_FILE), _RECORD),
    **dict.fromkeys((REPORT_FILE, PAGE_FILE), _REPORT),
}


def check_no_other_files(folder: Path, benchmarks: Iterable[str], plotted: Iterable[str]) -> None:
    """Raise if a run of these benchmarks would write where someone else's file is."""
    for name, is_ours in _SIGNS.items():
        check_replaceable(folder / name, is_ours)
    rows = [predictions_path(folder, name) for name in benchmarks]
    taken = [file for file in rows if not is_row_file(file) and not _is_damaged(file, folder)]
    taken += [
        plot_path(folder, name, kind)
        for name in plotted
        if not own_plots(folder, name)
        for kind in PLOT_KINDS
    ]
    for file in taken:
        check_replaceable(file, lambda _: False)


def own_plots(folder: Path, benchmark: str) -> list[Path]:
    """Return the plot files of a benchmark, if its rows here are of a kind that has a plot."""
    rows = predictions_path(folder, benchmark)
    # The numbers are written before the pictures.
    if not (plot_path(folder, benchmark, "csv").exists() and rows.exists()):
        return []
    try:
        file = read_rows(rows, ["corruption"])
        has_plot = bool(file.header.setup.perturbation) or file.table["corruption"].null_count < len(
            file.table
        )
    except BenchbenchError:
        has_plot = _is_damaged(rows, folder)
    return [plot_path(folder, benchmark, kind) for kind in PLOT_KINDS if has_plot]


def _is_damaged(rows: Path, folder: Path) -> bool:
    """Return whether a run's file of rows is ours or no Parquet at all, as opposed to the user's table."""
    try:
        with rows.open("rb") as stream:
            pq.read_metadata(stream)
    except (OSError, pa.ArrowException):
        return (folder / RUN_FILE).exists()
    return is_row_file(rows)
