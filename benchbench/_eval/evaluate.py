"""An evaluation from start to end: its processes, its data, its passes over the files, and its reports.

Every check comes before the hours of work. torch is imported late, so that a wrong path is reported at once.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from benchbench._core.errors import BenchbenchError, explaining_os_errors, log, option
from benchbench._core.notices import open_doubts, settle, warn, without_repeated_warnings
from benchbench._core.ranks import Ranks, follow, local_ranks, torchrun_ranks, under_torchrun
from benchbench._core.text import loosely
from benchbench._data.plan import DataPlan, plan_data
from benchbench._eval.adapt.refusals import refuse_options
from benchbench._metrics.result import Result
from benchbench._options import InMemory, Options, user_path
from benchbench._plugins import using_plugins
from benchbench._report.gallery import GALLERY_FILE
from benchbench._report.run_report import write_reports
from benchbench._report.wording import describe_reruns
from benchbench._results.files import locked_folder
from benchbench._results.folder import note_attempt, read_unfinished
from benchbench._results.schema import BenchmarkResult

if TYPE_CHECKING:
    from benchbench._eval.loop import EvalContext
    from benchbench._eval.model_run import ModelRun
    from benchbench._models.load import Model

# Models that share a decode are on the device together. This many parameters take 4 GB.
_MAX_PARAMETERS_AT_ONCE = 1_000_000_000
_MAX_BYTES_LOADED = 8 * 2**30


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
        _ranks_for(models, options, joins_torchrun=joins_torchrun) as ranks,
    ):
        options = options if ranks.is_first else _silenced(options)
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
        raise BenchbenchError(
            f"{option('name')} names one model. Leave it out, or run the models one at a time."
        )
    if options.run.adapt:
        refuse_options(options)
    elif options.run.adapt_reset:
        warn(f"{option('adapt_reset')} is not used: it is for {option('adapt')}.")
    for flag, path in ((option("labels"), options.data.labels), (option("classes"), options.data.classes)):
        if isinstance(path, Path) and not path.exists():
            raise BenchbenchError(
                f"Cannot read {path}, the file for {flag}: it does not exist. Check the path."
            )
    for spec in (os.fspath(model) for model in models if isinstance(model, str | os.PathLike)):
        if not (spec and user_path(spec).exists()):
            from benchbench._models.load import check_model_exists

            check_model_exists(spec)
    if options.model.head_classes:
        from benchbench._models.load import read_head_classes

        read_head_classes(options.model.head_classes)
    run = options.run
    if (run.device, run.arithmetic, ranks.local_count) != ("auto", "fp32", 1):
        from benchbench._core.device import check_precision, device_of_rank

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
        raise BenchbenchError(
            f"{option('gallery', True)} writes into the run folder, and there is none. Give "
            f"{option('out', 'DIR')}."
        )
    plotted: dict[tuple[Path, str], BenchmarkResult] = {}

    def tell(result: Result, names: Sequence[str]) -> None:
        _tell_notices(result, names, running, has_company=len(models) > 1)

    def report(result: Result) -> None:
        found = result.benchmarks
        if not options.writes_files:
            tell(result, list(found))
            return
        write_reports(result, [name for name in found if plotted.get((result.path, name)) != found[name]])
        plotted.update({(result.path, name): found[name] for name in found})
        # The folder's other figures are an earlier command's, and this one may yet change them.
        finished = running - {*read_unfinished(result.path).benchmarks}
        tell(result, [name for name in found if name in finished])

    with explaining_os_errors(), without_repeated_warnings():
        data = find_data()
        running = {benchmark.name for benchmark in data}
        results = _evaluate_models(models, data, options, report, ranks)
        for result in results:
            tell(result, list(result.benchmarks))
            _log_remarks(result, running, options, has_company=len(models) > 1)
            if options.run.gallery:
                _write_gallery(result, data, options)
        return results


def _tell_notices(result: Result, names: Sequence[str], running: set[str], *, has_company: bool) -> None:
    for name in names:
        for notice in result.benchmarks[name].notices or ():
            # The listing has told its assumptions, and an open doubt of this command ends it as an error.
            if notice.kind != "assumption" and not (name in running and open_doubts([notice])):
                notice.tell(f"{result.name}, {name}" if has_company else name)


def _log_remarks(result: Result, running: set[str], options: Options, *, has_company: bool) -> None:
    """Say how many rows were rerun in fp32, and which figures this command did not compute."""
    for name, benchmark in result.benchmarks.items():
        if (reruns := describe_reruns(benchmark)) and not options.run.quiet:
            log.info("%s: %s.", f"{result.name}, {name}" if has_company else name, reruns)
    if kept := [name for name in result.benchmarks if name not in running]:
        log.info(
            "%s: The figures of %s are kept from an earlier command into this folder, and were not "
            "checked against the data again.",
            result.name,
            ", ".join(kept),
        )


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


def _evaluate_models(
    models: "Sequence[Model]",
    data: DataPlan,
    options: Options,
    on_result: Callable[[Result], None],
    ranks: Ranks,
) -> list[Result]:
    """Run each model on each benchmark, and return the results. Only the first rank has any.

    `on_result` is called under the folder's lock whenever its result.json has been written.
    """
    return [
        result
        for group in _fitting_in_memory(models)
        for result in _evaluate_group(group, data, options, on_result, ranks)
    ]


def _fitting_in_memory(models: "Sequence[Model]") -> "list[list[Model]]":
    """Split the models into groups that are loaded one after another, as a long training's must be."""
    groups: list[list[Model]] = [[]]
    loaded = 0
    for place, model in enumerate(models):
        size = _size_on_disk(user_path(model)) if isinstance(model, str | os.PathLike) else 0
        # No model is left alone in a group, because a lone model's run folder is --out itself.
        if loaded + size > _MAX_BYTES_LOADED and len(groups[-1]) > 1 and place < len(models) - 1:
            groups.append([])
            loaded = 0
        groups[-1].append(model)
        loaded += size
    return groups


def _size_on_disk(path: Path) -> int:
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def _evaluate_group(
    models: "Sequence[Model]",
    data: DataPlan,
    options: Options,
    on_result: Callable[[Result], None],
    ranks: Ranks,
) -> list[Result]:
    from benchbench._eval.model_run import claimed_runs, sharing_files

    with claimed_runs(models, data, options, ranks, is_gate=False) as (runs, context):
        results: dict[ModelRun, Result] = {}

        def run_on(benchmarks: Sequence[Benchmark], candidates: "Sequence[ModelRun]") -> None:
            for together in _sharing_batches(candidates, benchmarks):
                # All take the first rank's size, since shards are cut by it and devices may differ.
                batch_size = ranks.from_first(max(run.tuner.batch_size for run in together))
                _score(benchmarks, together, replace(context(together[0]), batch_size=batch_size))
                finished = [
                    (run, item) for item in benchmarks for run in together if ranks.is_first and run.has(item)
                ]
                for run, benchmark in finished:
                    results[run] = run.result_after(benchmark)
                    on_result(results[run])
                for run, benchmark in finished:
                    notices = results[run].benchmarks[benchmark.name].notices or ()
                    subject = benchmark.name if len(runs) == 1 else f"{benchmark.name} of {results[run].name}"
                    settle(subject, notices, rows_are_saved=options.writes_files)

        passes = sharing_files(data, options)
        for number, benchmarks in enumerate(passes):
            trusted = [run for run in runs if not run.tuner.has_failed]
            run_on(benchmarks, runs)
            # A fault that one benchmark's audit has found may have slipped through the earlier ones'.
            for earlier in passes[:number]:
                run_on(earlier, [run for run in trusted if run.tuner.has_failed])
        return [results[run] for run in runs if ranks.is_first]


def _score(benchmarks: Sequence[Benchmark], runs: "list[ModelRun]", context: "EvalContext") -> None:
    from benchbench._eval.loop import run_jobs

    run_jobs(context, [run.job(item.name, context) for item in benchmarks for run in runs if run.has(item)])


def _sharing_batches(
    runs: "Sequence[ModelRun]", benchmarks: Sequence[Benchmark]
) -> "Iterator[list[ModelRun]]":
    """Group models that can share a decoded batch: same device and classes, and few enough parameters."""
    alike: dict[object, list[ModelRun]] = {}
    for run in runs:
        if names := [benchmark.name for benchmark in benchmarks if run.has(benchmark)]:
            key = run.device, run.device_models[names[0]][0].class_subset
            # A model that adapts has streams of its own, and needs the device's memory for its gradients.
            alike.setdefault(run if run.folder.record.model.adaptation else key, []).append(run)
    for members in alike.values():
        group: list[ModelRun] = []
        for run in members:
            parameters = sum(other.folder.record.model.parameters for other in (*group, run))
            if group and parameters > _MAX_PARAMETERS_AT_ONCE:
                yield group
                group = []
            group.append(run)
        yield group


@contextmanager
def _ranks_for(models: Sequence[object], options: Options, *, joins_torchrun: bool) -> Iterator[Ranks]:
    """Start or join the processes of an evaluation, and yield this one's rank."""
    devices = options.run.devices
    if joins_torchrun and under_torchrun() and devices != 1:
        if devices:
            raise BenchbenchError(f"torchrun already starts the ranks. Leave {option('devices')} out.")
        with torchrun_ranks() as ranks, ExitStack() as restore:
            restore.callback(log.setLevel, log.level)
            yield ranks
    elif devices and devices > 1:
        _check_portable(models, options)
        with local_ranks(devices, __name__, models, options) as ranks:
            yield ranks
    else:
        yield Ranks()


def _check_portable(models: Sequence[object], options: Options) -> None:
    """Raise unless another process can load all that the evaluation needs."""
    data, loads = options.data, "With several devices, each process loads the"
    if not all(isinstance(model, str | os.PathLike) for model in models):
        raise BenchbenchError(f"{loads} model itself. Save it and give the path, or give file.py:function.")
    given = (
        *(data.data or ()),
        *(data.shifts or ()),
        *(data.perturbations or ()),
        ("", options.model.probe_data),
    )
    if any(isinstance(value, InMemory) or callable(value) for _, value in given):
        raise BenchbenchError(f"{loads} data and the perturbations itself. Give paths, and file.py:function.")
    if not options.writes_files:
        raise BenchbenchError(
            f"With several devices, the processes meet in the run folder. Give {option('out', 'DIR')}."
        )
    for what, function in (("transform", data.transform), ("method of adaptation", options.run.adapt)):
        if callable(function):
            raise BenchbenchError(f"{loads} {what} itself. Give it as file.py:function.")


def _silenced(options: Options) -> Options:
    """Turn off this process's warnings and progress, which the first rank reports for all."""
    log.setLevel(logging.ERROR)
    return replace(options, run=replace(options.run, quiet=True))


def _evaluate_as_follower(ranks: Ranks, models: "Sequence[Model]", options: Options) -> None:
    """Do the share of one of the further processes that --devices starts."""
    options = _silenced(options)
    with explaining_os_errors(), using_plugins(options.data.plugin):
        data = plan_data(options)
        ranks.check()
        _evaluate_models(models, data, options, lambda _: None, ranks)


if __name__ == "__main__":
    follow(_evaluate_as_follower)
