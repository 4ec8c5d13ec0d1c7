"""Evaluating several models: every check first, then the hours of work."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from benchbench._benchmarks.table import CORRUPTIONS
from benchbench._data.pixels import refusing_truncated_images
from benchbench._engine.derive import warn_of_unused_settings
from benchbench._engine.device import check_precision, choose_device
from benchbench._engine.plan import Data
from benchbench._engine.run import Run
from benchbench._errors import BenchbenchError
from benchbench._models.load import Model, build_model
from benchbench._options import Options
from benchbench._perturb.corruptions import check_available
from benchbench._results.schema import Result


def evaluate_models(
    models: Sequence[Model],
    data: Data,
    options: Options,
    on_result: Callable[[Result], None],
) -> list[Result]:
    """`on_result` is called under the folder's lock whenever its result.json has been written."""
    if options.model.name and len(models) > 1:
        raise BenchbenchError("--name names one model. Leave it out, or run the models one at a time.")
    warn_of_unused_settings(options.analysis, data)
    if any(benchmark.name == CORRUPTIONS for benchmark in data):
        check_available()
    device = choose_device(options.run.device)
    check_precision(device, options.run.precision)
    with refusing_truncated_images(), ExitStack() as locks:
        runs = [
            Run(build_model(model, options.model), data, device, options, alone=len(models) == 1)
            for model in models
        ]
        if len({run.folder.path for run in runs}) < len(runs):
            raise BenchbenchError("The same model is given twice. Remove one.")
        for run in runs:
            locks.enter_context(run.folder.locked())
            run.folder.check_owner(overwrite=options.run.overwrite)
        for run in runs:
            run.folder.claim(overwrite=options.run.overwrite)

        results = []
        for run in runs:
            for result in run.results():
                on_result(result)
            results.append(result)
        return results
