"""One model's run: from checks, through each benchmark, to result.json."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchbench._benchmarks.scorebook import Scorebook
from benchbench._benchmarks.table import Benchmark
from benchbench._engine.device import describe_environment
from benchbench._engine.infer import infer
from benchbench._engine.plan import Data, Task, check_first_image
from benchbench._engine.probe import probe
from benchbench._engine.progress import progress
from benchbench._engine.reuse import in_listing_order, match_rows
from benchbench._engine.runner import Runner
from benchbench._errors import BenchbenchError
from benchbench._models.classifier import Classifier
from benchbench._models.load import announce
from benchbench._options import Options
from benchbench._results.folder import RunFolder
from benchbench._results.identity import RUN_FORMAT, RunRecord
from benchbench._results.rows import ROWS_FORMAT, RowsHeader, data_checksum, join_rows
from benchbench._results.schema import Result, write_result
from benchbench._results.store import RowStore

_DEFAULT_HOME = Path("reports")


class Run:
    def __init__(
        self, classifier: Classifier, data: Data, device: torch.device, options: Options, *, alone: bool
    ) -> None:
        """Checks that the data and the model fit. Writes nothing."""
        self._data = data
        self._options = options
        info = classifier.info
        for benchmark, sources in data.items():
            for condition, source in sources.items():
                geometry = benchmark.geometry(condition, info, options.data.preprocess)
                check_first_image(source, geometry, skip_unreadable=options.data.skip_unreadable)

        probed = probe(Runner(classifier, device, options.run.precision))
        announce(classifier.name, probed.assumptions, options.model)
        self._runner = probed.runner
        record = RunRecord(
            format=RUN_FORMAT,
            name=classifier.name,
            model=info.model_copy(update={"assumptions": info.assumptions + probed.assumptions}),
            precision=options.run.precision,
            probe=probed.outputs,
            environments=[describe_environment(device)],
        )
        out = options.run.out
        self.folder = RunFolder(out if out and alone else (out or _DEFAULT_HOME) / record.folder_name, record)

    def results(self) -> Iterator[Result]:
        """Writes and yields the result after each benchmark. The folder must be locked and claimed."""
        scorebook = Scorebook(self.folder)
        for benchmark in self._data:
            self._complete_rows(benchmark)
            yield write_result(scorebook.result_with_new_rows(benchmark), self.folder.path)

    def _complete_rows(self, benchmark: Benchmark) -> None:
        sources, record, options = self._data[benchmark], self.folder.record, self._options
        setup = benchmark.setup(record.model, options.data.preprocess)
        header = RowsHeader(format=ROWS_FORMAT, model=record.digest, setup=setup)
        store = RowStore(self.folder.path, benchmark.name, header)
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
            skipped = infer(self._runner, benchmark, tasks, store, options, advance) if total else []

        rows = join_rows([reuse.rows, store.take_added()])
        if not len(rows):
            example = tasks[0].source.path(0)
            raise BenchbenchError(
                f"No {benchmark.name} image can be read ({example}: {skipped[0].reason}). Get the set again."
            )
        rows = in_listing_order(benchmark, rows)
        setup = setup.model_copy(update={"skipped": skipped, "data_checksum": data_checksum(rows)})
        store.commit(header.model_copy(update={"setup": setup}), rows, reuse.set_aside)
