"""The start of an evaluation: launching its processes, listing its data and writing its reports.

torch is imported only when it is needed, so that a wrong path is reported at once.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchbench._benchmarks.plugins import using_plugins
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from benchbench._core.errors import BenchbenchError, explaining_os_errors, log, without_repeated_warnings
from benchbench._core.notices import open_doubts
from benchbench._core.runtime.cpu import usable_cores
from benchbench._core.runtime.distributed import PipedRanks, Ranks, torchrun_ranks, under_torchrun
from benchbench._core.subprocess_channel import Child, channel_to_parent
from benchbench._core.text import loosely
from benchbench._data.plan import DataPlan, plan_data
from benchbench._options import InMemory, Options, user_path
from benchbench._report.gallery.stale import GALLERY_FILE
from benchbench._report.run_report import write_reports
from benchbench._report.wording import describe_reruns
from benchbench._results.files import locked_folder
from benchbench._results.result import Result
from benchbench._results.schema import BenchmarkResult
from benchbench._results.unfinished import note_attempt, read_unfinished

if TYPE_CHECKING:
    from benchbench._models.load import Model

# A rank that is told to stop gets this many seconds to end its batch and save its rows.
_PATIENCE = 30.0


def evaluate_all(
    models: "Sequence[Model]", options: Options, *, joins_torchrun: bool = False
) -> list[Result]:
    """Evaluate each model, on as many processes as the options ask for, and return the results.

    Only the command joins torchrun's ranks, because a training job may call `evaluate` on one of its own.
    """
    if options.run.out and not (joins_torchrun and os.environ.get("RANK", "0") != "0"):
        note_attempt(options.run.out, _named_benchmarks(options))
    with (
        explaining_os_errors(),
        ranks_for(models, options, joins_torchrun=joins_torchrun) as (ranks, options),
    ):
        check_before_listing(models, options, ranks)
        return evaluate_and_report(partial(plan_data, options), models, options, ranks)


def with_folders_opened(models: Sequence[str]) -> list[str]:
    """Return the models, with each folder that holds a training's checkpoints replaced by them."""
    with explaining_os_errors():
        if not any(user_path(spec).is_dir() for spec in models):
            return list(models)
        from benchbench._models.load import models_in

        return [found for spec in models for found in models_in(spec)]


def check_before_listing(models: "Sequence[Model]", options: Options, ranks: Ranks) -> None:
    """Raise for the mistakes that are cheap to find, because listing millions of files takes minutes."""
    if options.model.name and len(models) > 1:
        raise BenchbenchError("--name names one model. Leave it out, or run the models one at a time.")
    for flag, path in (("--labels", options.data.labels), ("--classes", options.data.classes)):
        if isinstance(path, Path) and not path.exists():
            raise BenchbenchError(
                f"Cannot read {path}, the file for {flag}: it does not exist. Check the path."
            )
    for spec in (os.fspath(model) for model in models if isinstance(model, str | os.PathLike)):
        if not (spec and user_path(spec).exists()):
            from benchbench._models.load import check_model_exists

            check_model_exists(spec)
    if options.model.head_classes:
        from benchbench._models.head_classes import read_head_classes

        read_head_classes(options.model.head_classes)
    run = options.run
    if (run.device, run.arithmetic, ranks.local_count) != ("auto", "fp32", 1):
        from benchbench._core.runtime.device import check_precision, device_of_rank

        check_precision(device_of_rank(run.device, ranks), run.precision)


def note_bad_options(out: object) -> None:
    """Mark the result in --out as superseded by an eval whose options could not be read."""
    if isinstance(out, str | os.PathLike) and out != "":
        note_attempt(user_path(out), ())


def _named_benchmarks(options: Options) -> list[str]:
    """Return the benchmarks that the options show a run to be for, before any data is looked at."""
    known = [*DATA_SETS, *COMPUTED]
    given = set(map(loosely, options.data.benchmarks or dict(options.data.data or ()) or DATA_SETS))
    own = [*options.data.running(options.data.shifts), *options.data.running(options.data.perturbations)]
    return [name for name in known if loosely(name) in given] + [name for name, _ in own]


def evaluate_and_report(
    find_data: Callable[[], DataPlan], models: "Sequence[Model]", options: Options, ranks: Ranks
) -> list[Result]:
    """List the data and evaluate the models on it, rewriting each run's reports after every benchmark.

    With --gallery, each run's folder also gets its gallery at the end.
    """
    if options.run.gallery and not options.writes_files:
        raise BenchbenchError("--gallery writes into the run folder, and there is none. Give --out DIR.")
    plotted: dict[tuple[Path, str], BenchmarkResult] = {}

    def tell(result: Result, names: Sequence[str]) -> None:
        _tell_notices(result, names, data, has_company=len(models) > 1)

    def report(result: Result) -> None:
        found = result.benchmarks
        if not options.writes_files:
            tell(result, list(found))
            return
        write_reports(result, [name for name in found if plotted.get((result.path, name)) != found[name]])
        plotted.update({(result.path, name): found[name] for name in found})
        # The folder's other figures are an earlier command's, and this one may yet change them.
        finished = {benchmark.name for benchmark in data} - {*read_unfinished(result.path).benchmarks}
        tell(result, [name for name in found if name in finished])

    with explaining_os_errors(), without_repeated_warnings():
        data = find_data()
        from benchbench._eval.evaluate import evaluate_models

        results = evaluate_models(models, data, options, report, ranks)
        for result in results:
            tell(result, list(result.benchmarks))
            _note_reruns(result, options, has_company=len(models) > 1)
            if kept := [name for name in result.benchmarks if name not in {item.name for item in data}]:
                log.info(
                    "%s: The figures of %s are kept from an earlier command into this folder, and were not "
                    "checked against the data again.",
                    result.name,
                    ", ".join(kept),
                )
            if options.run.gallery:
                _write_gallery(result, data, options)
        return results


def _tell_notices(result: Result, names: Sequence[str], data: DataPlan, *, has_company: bool) -> None:
    running = {benchmark.name for benchmark in data}
    for name in names:
        for notice in result.benchmarks[name].notices or ():
            # The listing has told its assumptions, and an open doubt of this command ends it as an error.
            if notice.kind != "assumption" and not (name in running and open_doubts([notice])):
                notice.tell(f"{result.name}, {name}" if has_company else name)


def _note_reruns(result: Result, options: Options, *, has_company: bool) -> None:
    for name, benchmark in result.benchmarks.items():
        if (reruns := describe_reruns(benchmark)) and not options.run.quiet:
            log.info("%s: %s.", f"{result.name}, {name}" if has_company else name, reruns)


def _write_gallery(result: Result, data: DataPlan, options: Options) -> None:
    from benchbench._report.gallery.write import write_gallery

    with locked_folder(result.path, "Once it has finished, run the same command for the gallery."):
        written = write_gallery(
            result,
            data,
            result.path / GALLERY_FILE,
            transform=options.data.transform,
            options=options.gallery_options,
        )
    if not options.run.quiet:
        log.info("%s", written)


@contextmanager
def ranks_for(
    models: Sequence[object], options: Options, *, joins_torchrun: bool
) -> Iterator[tuple[Ranks, Options]]:
    """Start or join the processes of an evaluation, and yield this one's rank and its options."""
    devices = options.run.devices
    is_launched = joins_torchrun and under_torchrun() and devices != 1
    if is_launched and devices:
        raise BenchbenchError("torchrun already starts the ranks. Leave --devices out.")
    with ExitStack() as stack:
        ranks = Ranks()
        if is_launched or (devices or 1) > 1:
            ranks = stack.enter_context(torchrun_ranks() if is_launched else _local_ranks(models, options))
        if not ranks.is_first:
            stack.callback(log.setLevel, log.level)
            options = _silenced(options)
        yield ranks, options


@contextmanager
def _local_ranks(models: Sequence[object], options: Options) -> Iterator[Ranks]:
    count = options.run.devices or 1
    if not all(isinstance(model, str | os.PathLike) for model in models):
        raise BenchbenchError(
            "With several devices, each process loads the model itself. Save it and give the path, or give "
            "file.py:function."
        )
    given = [
        value
        for _, value in (
            *(options.data.data or ()),
            *(options.data.shifts or ()),
            *(options.data.perturbations or ()),
        )
    ]
    if any(isinstance(value, InMemory) or callable(value) for value in given):
        raise BenchbenchError(
            "With several devices, each process loads the data and the perturbations itself. Give paths, and "
            "file.py:function."
        )
    if not options.writes_files:
        raise BenchbenchError("With several devices, the processes meet in the run folder. Give --out DIR.")
    if callable(options.data.transform):
        raise BenchbenchError(
            "With several devices, each process loads the transform itself. Give it as file.py:function."
        )
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))}
    with ExitStack() as stack:
        children = []
        for index in range(1, count):
            children.append(child := Child(__name__, environment=threads))
            stack.callback(child.close, _PATIENCE)
            child.send((index, models, options))
        # All are told to stop before any is waited for.
        for child in children:
            stack.callback(child.hang_up)
        yield PipedRanks(0, count, children)


def _silenced(options: Options) -> Options:
    """Turn off this process's warnings and progress, which the first rank reports for all."""
    log.setLevel(logging.ERROR)
    return replace(options, run=replace(options.run, quiet=True))


def _follow() -> None:
    """Run as one of the further processes that --devices starts."""
    parent = channel_to_parent()
    index, models, options = parent.receive()
    ranks = PipedRanks(index, options.run.devices, [parent])
    options = _silenced(options)
    try:
        with explaining_os_errors(), using_plugins(options.data.plugin):
            data = plan_data(options)
            ranks.check()
            from benchbench._eval.evaluate import evaluate_models

            evaluate_models(models, data, options, lambda _: None, ranks)
    except BenchbenchError as error:
        with suppress(OSError):
            parent.send(BenchbenchError(str(error)))
    parent.hang_up()
    # The thread that listens to the parent would hold up an orderly exit.
    os._exit(0)


if __name__ == "__main__":
    _follow()
