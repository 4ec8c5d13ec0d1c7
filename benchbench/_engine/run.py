"""One model's run: from checks, through each benchmark, to result.json."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchbench._benchmarks.scorebook import Scorebook
from benchbench._engine.complete import complete_rows
from benchbench._engine.device import describe_environment
from benchbench._engine.plan import Data, check_data
from benchbench._engine.probe import probe
from benchbench._engine.runner import Runner
from benchbench._models.classifier import Classifier
from benchbench._models.load import announce
from benchbench._options import Options
from benchbench._results.folder import RunFolder
from benchbench._results.identity import RUN_FORMAT, RunRecord
from benchbench._results.schema import Result, write_result

_DEFAULT_HOME = Path("reports")


class Run:
    def __init__(
        self, classifier: Classifier, data: Data, device: torch.device, options: Options, *, alone: bool
    ) -> None:
        """Checks that the data and the model fit. Writes nothing."""
        self._data = data
        self._options = options
        info = classifier.info
        check_data(data, info, options.data)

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
            complete_rows(self._runner, benchmark, self._data, self.folder, self._options)
            yield write_result(scorebook.result_with_new_rows(benchmark), self.folder.path)
