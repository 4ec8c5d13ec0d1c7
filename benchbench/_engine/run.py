"""One model's run: its checks, its folder and its result.json."""

from dataclasses import replace
from pathlib import Path

import torch

from benchbench._benchmarks.scorebook import Scorebook
from benchbench._benchmarks.table import ATTACK_NAMES, Benchmark
from benchbench._engine.device import describe_environment
from benchbench._engine.gradients import check_gradients, refuse_graph
from benchbench._engine.infer import Machinery
from benchbench._engine.job import Job
from benchbench._engine.plan import Data
from benchbench._engine.prepare import prepare
from benchbench._engine.runner import explaining_lack_of_memory
from benchbench._engine.tuning import compiled, default_batch_size, with_folds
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
        refuse_graph(built, data)
        prepared = prepare(built, data, device, options)
        announce(prepared.name, prepared.info, quiet=options.run.quiet)
        self._data = data
        self.device = device = prepared.probe.runner.device
        self.batch_size = options.run.batch_size or default_batch_size(device, prepared.info.input_size)
        with explaining_lack_of_memory(device):
            folds = with_folds(prepared.probe.runner).folds
            # Under its own key, each benchmark carries the settings for this model's input size.
            self.runners = {
                benchmark.name: (benchmark, replace(runner, folds=folds))
                for benchmark, runner in prepared.runners.items()
            }
            for name, (benchmark, runner) in self.runners.items():
                if name in ATTACK_NAMES:
                    check_gradients(runner, name)
                elif options.run.compile:
                    self.runners[name] = benchmark, compiled(runner, options.run, self.batch_size)
        record = RunRecord(
            format=RUN_FORMAT,
            name=prepared.name,
            model=prepared.info,
            precision=options.run.precision,
            probe=prepared.probe.outputs,
            environments=[describe_environment(device)],
        )
        out = options.run.out
        self.folder = RunFolder(out if out and alone else (out or _DEFAULT_HOME) / record.folder_name, record)
        self._scorebook = Scorebook(self.folder)

    def has(self, benchmark: Benchmark) -> bool:
        return benchmark.name in self.runners and self.runners[benchmark.name][0] == benchmark

    def job(self, name: str, machinery: Machinery) -> Job:
        benchmark, runner = self.runners[name]
        catalogue = self._data[benchmark]
        return Job(
            runner, benchmark, catalogue, self.folder, machinery.options, self.batch_size, machinery.ranks
        )

    def result_after(self, benchmark: Benchmark) -> Result:
        """Writes it. The folder must be locked and claimed."""
        return write_result(self._scorebook.result_with_new_rows(benchmark), self.folder.path)
