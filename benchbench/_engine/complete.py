"""Bringing one benchmark's stored rows in line with its data."""

from benchbench._benchmarks.table import Benchmark
from benchbench._engine.infer import infer
from benchbench._engine.plan import Data, Task
from benchbench._engine.progress import progress
from benchbench._engine.reuse import in_listing_order, match_rows
from benchbench._engine.runner import Runner
from benchbench._errors import BenchbenchError
from benchbench._options import Options
from benchbench._results.folder import RunFolder
from benchbench._results.rows import ROWS_FORMAT, RowsHeader, data_checksum, join_rows
from benchbench._results.store import RowStore


def complete_rows(
    runner: Runner, benchmark: Benchmark, data: Data, folder: RunFolder, options: Options
) -> None:
    sources, record = data[benchmark], folder.record
    setup = benchmark.setup(record.model, options.data.preprocess)
    header = RowsHeader(format=ROWS_FORMAT, model=record.digest, setup=setup)
    store = RowStore(folder.path, benchmark.name, header)
    reuse = match_rows(benchmark, store.load(), sources)
    tasks = [
        Task(
            condition,
            sources[condition],
            benchmark.geometry(condition, record.model, setup.preprocess),
            todo,
        )
        for condition, todo in reuse.remaining.items()
    ]
    total = sum(len(task.positions) for task in tasks)
    with progress(benchmark.name, total, len(reuse.rows), quiet=options.run.quiet) as advance:
        skipped = infer(runner, benchmark, tasks, store, options, advance) if total else []

    rows = join_rows([reuse.rows, store.take_added()])
    if not len(rows):
        example = tasks[0].source.path(0)
        raise BenchbenchError(
            f"No {benchmark.name} image can be read ({example}: {skipped[0].reason}). Get the set again."
        )
    rows = in_listing_order(benchmark, rows)
    setup = setup.model_copy(update={"skipped": skipped, "data_checksum": data_checksum(rows)})
    store.commit(header.model_copy(update={"setup": setup}), rows, reuse.set_aside)
