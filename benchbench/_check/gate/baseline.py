"""The part of a run that a gate needs, which is small enough to commit."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.registry import recorded_benchmark
from benchbench._check.gate.stopping import order_of
from benchbench._core.errors import BenchbenchError, option
from benchbench._metrics.base import Outcomes, StoredBenchmark
from benchbench._metrics.paired import check_finished
from benchbench._metrics.result import Result
from benchbench._metrics.score_run import score
from benchbench._results.files import PREDICTIONS_FOLDER, RESULT_FILE, RUN_FILE, predictions_path
from benchbench._results.folder import check_no_other_files, read_unfinished, write_result
from benchbench._results.rows import ROW_SCHEMA, RowFile, data_checksum, is_row_file, write_rows
from benchbench._results.schema import Sample


def write_baseline(run: Result, out: Path, most: int) -> Result:
    """Write a run's result and rows to a folder, keeping at most `most` rows where conditions are many."""
    _check(run, out)
    files = {name: _cut(name, run._row_file(name, ROW_SCHEMA.names), most) for name in run.benchmarks}

    def rows_of(name: str) -> StoredBenchmark | None:
        if not (file := files.get(name)):
            return None
        setup = file.header.setup
        return StoredBenchmark(Outcomes.of(recorded_benchmark(name, setup), file.table, setup.sample), setup)

    results = dict(run.benchmarks)
    for name, file in files.items():
        if file.header.setup.sample != results[name].sample and (stored := rows_of(name)):
            results[name] = score(stored.outcomes, stored.setup, rows_of)
    for path in filter(is_row_file, sorted((out / PREDICTIONS_FOLDER).glob("*.parquet"))):
        if path.stem not in files:
            path.unlink()
    for name, file in files.items():
        write_rows(predictions_path(out, name), file.header, file.table)
    return write_result(run.model_copy(update={"benchmarks": results}), out)


def _check(run: Result, out: Path) -> None:
    if reason := read_unfinished(run.path).explain(run.path):
        raise BenchbenchError(f"{reason} Finish that eval first.")
    is_baseline = (out / RESULT_FILE).exists() and not (out / RUN_FILE).exists()
    if out.resolve() == run.path.resolve() or (out.exists() and any(out.iterdir()) and not is_baseline):
        raise BenchbenchError(f"{out} holds a run or other files. Give a new folder, or an earlier baseline.")
    check_no_other_files(out, run.benchmarks, ())
    for name in run.benchmarks:
        check_finished(run, name)


def _cut(name: str, file: RowFile, most: int) -> RowFile:
    """Return a benchmark's rows without what only resuming needs, cut to the start of the gate's order."""
    setup, table = file.header.setup, file.table
    # Stamps come from the files' times, so they would also differ from one checkout to the next.
    table = table.set_column(
        table.column_names.index("stamp"), "stamp", pa.array(np.zeros(len(table), np.int64))
    )
    outcomes = Outcomes.of(recorded_benchmark(name, setup), table, setup.sample)
    conditions = int(outcomes.required.sum())
    if conditions > 1 and outcomes.required[outcomes.condition].sum() > most:
        if most < conditions:
            raise BenchbenchError(
                f"{option('sample', most)} cannot reach the {conditions} conditions of {name}."
            )
        seed = setup.sample.seed if setup.sample else 0
        kept = order_of(outcomes, seed, most).outcomes
        table = kept.rows.take(np.lexsort((kept.source, kept.condition)))
        is_whole = (
            setup.sample.of_whole_set if setup.sample else kept.benchmark.manifest.images in (None, kept.pool)
        )
        sample = Sample(
            seed=seed, passes=most, drawn_from=kept.pool, of_whole_set=is_whole and not setup.skipped
        )
        setup = setup.model_copy(update={"sample": sample, "data_checksum": data_checksum(table)})
    return replace(file, header=file.header.model_copy(update={"setup": setup}), table=table)
