"""One model's run: from checks, through each benchmark, to result.json."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchbench._benchmarks.scorebook import Scorebook
from benchbench._engine.complete import complete_rows
from benchbench._engine.device import describe_environment
from benchbench._engine.plan import Data
from benchbench._engine.prepare import prepare
from benchbench._models.built import Built
from benchbench._models.load import announce
from benchbench._options import Options
from benchbench._results.folder import RunFolder
from benchbench._results.identity import RUN_FORMAT, RunRecord
from benchbench._results.schema import Result, write_result

_DEFAULT_HOME = Path("reports")


class Run:
    def __init__(
        self, built: Built, data: Data, device: torch.device, options: Options, *, alone: bool
    ) -> None:
        """Checks that the data and the model fit. Writes nothing."""
        prepared = prepare(built, data, device, options)
        announce(prepared.name, prepared.info, quiet=options.run.quiet)
        self._data = data
        self._options = options
        self._runners = prepared.runners
        record = RunRecord(
            format=RUN_FORMAT,
            name=prepared.name,
            model=prepared.info,
            precision=options.run.precision,
            probe=prepared.probe.outputs,
            environments=[describe_environment(prepared.probe.runner.device)],
        )
        out = options.run.out
        self.folder = RunFolder(out if out and alone else (out or _DEFAULT_HOME) / record.folder_name, record)

    def results(self) -> Iterator[Result]:
        """Writes and yields the result after each benchmark. The folder must be locked and claimed."""
        scorebook = Scorebook(self.folder)
        for benchmark, runner in self._runners.items():
            complete_rows(runner, benchmark, self._data, self.folder, self._options)
            yield write_result(scorebook.result_with_new_rows(benchmark), self.folder.path)
