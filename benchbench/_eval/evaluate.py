"""Evaluation of several models. Every check comes first, and then the hours of work."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.settings import warn_of_unused_settings
from benchbench._core.errors import BenchbenchError, log
from benchbench._core.notices import settle, warn, warning_texts
from benchbench._core.runtime.cpu import usable_cores
from benchbench._core.runtime.device import check_precision, cudnn_autotuning, device_of_rank, tuned_for
from benchbench._core.runtime.distributed import Ranks
from benchbench._core.sharing import shareable
from benchbench._data.decode.pixels import Pixels, refusing_truncated_images
from benchbench._data.in_memory.preprocessing import without_second_resize
from benchbench._data.index import ImageIndex
from benchbench._data.plan import DataPlan, geometry_for
from benchbench._data.sampling import SourceImages
from benchbench._eval.attacker import (
    check_gradients,
    in_safe_layout,
    refuse_graph,
)
from benchbench._eval.device_checks import DeviceFindings, check_device
from benchbench._eval.environment import describe_environment
from benchbench._eval.inference.device_check import is_cpu
from benchbench._eval.inference.device_model import DeviceModel, explaining_lack_of_memory
from benchbench._eval.inference.prepare import Prepared, prepare, probe_images
from benchbench._eval.inference.trial_images import sample_pixels
from benchbench._eval.inference.tuning import Tuner
from benchbench._eval.job import BenchmarkJob
from benchbench._eval.loader import Loader
from benchbench._eval.loop import EvalContext, has_other_answers, run_jobs
from benchbench._eval.perturbation_check import with_cpu_fallback
from benchbench._metrics.outcomes import Outcomes
from benchbench._metrics.score_run import RunScorer
from benchbench._models.load import Model, announce, build_model
from benchbench._models.loaded_model import Classifier, LoadedModel
from benchbench._models.own_input import with_checked_transform
from benchbench._options import Options, RunOptions, user_path
from benchbench._report.gallery.stale import GALLERY_FILE, is_gallery, remove_gallery
from benchbench._results.files import RUN_FILE, check_replaceable
from benchbench._results.folder import RunFolder
from benchbench._results.identity import RUN_FORMAT, RunRecord
from benchbench._results.in_memory import MemoryFolder
from benchbench._results.result import Result

_DEFAULT_HOME = Path("reports")
_IMAGES_TO_COMPARE = 6


class ModelRun:
    """One model's part of an evaluation: how it runs on each benchmark, and its run folder."""

    def __init__(
        self,
        loaded: LoadedModel,
        data: DataPlan,
        device: torch.device,
        options: Options,
        *,
        alone: bool,
        avoiding: Path | None = None,
    ) -> None:
        """Check that the data and the model fit, and check the device.

        Nothing is written yet.
        """
        refuse_graph(loaded, data)
        prepared = prepare(loaded, data, device, options)
        announce(prepared.name, prepared.info, quiet=options.run.quiet)
        self._data = data = prepared.data
        self.device = device = prepared.probe.device_model.device
        self.device_models: dict[str, tuple[Benchmark, DeviceModel]] = {}
        untouched = prepared.probe.device_model
        images = cache(partial(_some_images, prepared, data, options))
        self._probe = prepared.probe
        # A model that depends on its batch would fail any audit, and ONNX Runtime tunes itself.
        is_auditable = prepared.probe.is_steady and not (prepared.probe.is_coarse or loaded.graph)
        self.tuner = Tuner(
            untouched,
            prepared.info,
            images,
            options.run,
            is_auditable=is_auditable,
            is_timed=not is_cpu(device),
        )
        planned = {item.name: _planned_rows(item, data[item]) for item in prepared.device_models}
        rows = sum(planned.values())
        self._is_gate = any(image_index.trial_pool for image_index in data.values())
        self._is_sampled = self._is_gate or bool(options.data.quick or options.data.sample)
        self._narrowed = {
            item.name: planned[item.name] for item in prepared.device_models if _is_narrowed(item, data[item])
        }
        with explaining_lack_of_memory(device):
            findings = DeviceFindings()
            if not is_cpu(device):
                # cuDNN keeps the first kernels that it picks for a shape, and this is the run's shape.
                with cudnn_autotuning(self.tuner.is_long(rows)):
                    findings = check_device(prepared, images(), self.tuner.batch_size)
            of_device = settle(prepared.name, findings.notices, options.accepted)
            self._mismatches = findings.mismatches
            for benchmark, device_model in prepared.device_models.items():
                if benchmark.needs_gradients:
                    check_gradients(device_model, benchmark.name)
                    device_model = in_safe_layout(device_model)
                elif options.run.compile:
                    # A failure to compile comes before anything is written.
                    self.tuner.choose(device_model, 0 if self.tuner.is_long() else rows)
                # Under its own key, each benchmark carries the settings for this model's input size.
                self.device_models[benchmark.name] = benchmark, device_model
        if not is_auditable and (options.run.compile or options.run.precision == "fp16-checked"):
            warn(f"{prepared.name} cannot be audited, so it runs without --compile or fp16-checked.")
        for notice in of_device:
            notice.tell(prepared.name)
        notices = [*(prepared.info.notices or ()), *(notice for notice in of_device if notice.is_doubt)]
        environment = describe_environment(device)
        record = RunRecord(
            format=RUN_FORMAT,
            name=prepared.name,
            model=prepared.info.with_notices(notices),
            precision=options.run.arithmetic,
            probe=prepared.probe.outputs,
            environments=[
                environment.model_copy(
                    update={"warnings": list(map(shareable, warning_texts(of_device))) or None}
                )
            ],
        )
        out = options.run.out
        path = out if out and alone else (out or _DEFAULT_HOME) / record.folder_name
        if path.resolve() == avoiding or (not out and self._narrowing(RunFolder(path, record))):
            path = path.with_name(f"{path.name}-{'gate' if self._is_gate else 'part'}")
        self.folder = RunFolder(path, record) if options.writes_files else MemoryFolder(record)
        self._scorer = RunScorer(self.folder)

    def _narrowing(self, folder: RunFolder) -> list[str]:
        """Return the benchmarks whose full results in a folder this run would replace by partial ones."""
        return [
            name
            for name, rows in self._narrowed.items()
            if folder.full_rows(name, of_any_conditions=self._is_sampled) > (0 if self._is_gate else rows)
        ]

    def check_folder(self, context: EvalContext) -> None:
        """Raise unless the locked folder may be continued or replaced. A sample of its rows is rechecked."""
        folder, overwrite = self.folder, context.options.run.overwrite
        benchmarks = [benchmark for benchmark, _ in self.device_models.values()]
        folder.check_other_files(
            {
                item.name: isinstance(item, ComputedBenchmark) or len(item.conditions) > 1
                for item in benchmarks
            }
        )
        if context.options.run.gallery:
            check_replaceable(folder.path / GALLERY_FILE, is_gallery)
        if not (earlier := folder.check_owner(overwrite=overwrite)):
            return
        if not overwrite and (names := self._narrowing(folder)):
            raise BenchbenchError(
                f"{folder.path} holds a full result of {' and '.join(names)}, which this partial run would "
                "replace. Choose another folder with --out, or replace it with --overwrite."
            )
        if not self._probe.is_steady:
            return
        precision: str = "bf16" if self._probe.is_coarse else folder.record.precision
        if precision == "fp32" and earlier.environments != folder.record.environments:
            precision = "fp16"
        alone = replace(context, ranks=Ranks())
        for benchmark in benchmarks:
            job = self.job(benchmark.name, alone, self._data[benchmark].trial_pool)
            if has_other_answers(alone, job, precision):
                folder.changed_benchmark = benchmark.name
                folder.check_owner(overwrite=overwrite)
                return

    def has(self, benchmark: Benchmark) -> bool:
        """Return whether the model runs on this benchmark."""
        own = self.device_models.get(benchmark.name)
        return own is not None and replace(own[0], class_subset=()) == benchmark

    def job(self, name: str, context: EvalContext, images: ImageIndex | None = None) -> BenchmarkJob:
        """Return the job of this model on one benchmark. `images` takes the place of the planned ones."""
        benchmark, device_model = self.device_models[name]
        image_index = self._data[benchmark]
        if images is not None:
            image_index = replace(images, benchmark=image_index.benchmark)
        job = BenchmarkJob(
            device_model,
            self.tuner,
            benchmark,
            image_index,
            self.folder,
            context.options,
            context.ranks,
            self.device_models,
            is_gate=self._is_gate,
        )
        if name in self._mismatches and isinstance(job.benchmark, ComputedBenchmark):
            job.benchmark = with_cpu_fallback(job.benchmark, self._mismatches[name])
        return job

    def outcomes(self, name: str) -> Outcomes:
        """Return the rows that a job has just finished."""
        return self._scorer.outcomes(name)

    def scored(self, benchmark: Benchmark) -> Result:
        """Score the locked folder after a job has finished, and write nothing."""
        return self._scorer.result_with_new_rows(benchmark)

    def result_after(self, benchmark: Benchmark) -> Result:
        """Score the locked folder after a benchmark has finished, and write result.json."""
        return self.folder.save(self.scored(benchmark), benchmark.name)


def _planned_rows(benchmark: Benchmark, image_index: ImageIndex) -> int:
    if isinstance(benchmark, ComputedBenchmark):
        return SourceImages(benchmark, image_index).passes
    return len(image_index)


def _is_narrowed(benchmark: Benchmark, image_index: ImageIndex) -> bool:
    drawn = image_index.sample or image_index.draw or image_index.trial_pool
    return bool(drawn or benchmark.selection or benchmark.subset)


def _some_images(prepared: Prepared, data: DataPlan, options: Options) -> Pixels:
    """Return a synthetic image and a few of each set of the run, on which to check a device and to tune."""
    images, model = [probe_images(prepared.info.input_size)[1]], prepared.info
    if model.transform:
        images = [images[0].transpose(2, 0, 1) / np.float32(255)]
    sets = {data[benchmark].benchmark: benchmark for benchmark in reversed(prepared.device_models)}
    for benchmark in sets.values():
        framing = partial(geometry_for, benchmark, model=model, options=options.data)
        images += sample_pixels(data[benchmark], framing, max(2, _IMAGES_TO_COMPARE // len(sets)))
    return np.stack(images)


_MAX_WORKERS = 16
# Models that share a decode are on the device together. This many parameters take 4 GB.
_MAX_PARAMETERS_AT_ONCE = 1_000_000_000
_MAX_BYTES_LOADED = 8 * 2**30


def evaluate_models(
    models: Sequence[Model],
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


def _fitting_in_memory(models: Sequence[Model]) -> list[list[Model]]:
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
    models: Sequence[Model],
    data: DataPlan,
    options: Options,
    on_result: Callable[[Result], None],
    ranks: Ranks,
) -> list[Result]:
    with claimed_runs(models, data, options, ranks) as (runs, context):
        results: dict[ModelRun, Result] = {}

        def run_on(benchmarks: Sequence[Benchmark], candidates: Sequence[ModelRun]) -> None:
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

        passes = _sharing_files(data)
        for number, benchmarks in enumerate(passes):
            trusted = [run for run in runs if not run.tuner.has_failed]
            run_on(benchmarks, runs)
            # A fault that one benchmark's audit has found may have slipped through the earlier ones'.
            for earlier in passes[:number]:
                run_on(earlier, [run for run in trusted if run.tuner.has_failed])
        return [results[run] for run in runs if ranks.is_first]


@contextmanager
def claimed_runs(
    models: Sequence[Model], data: DataPlan, options: Options, ranks: Ranks, avoiding: Path | None = None
) -> Iterator[tuple[list[ModelRun], Callable[[ModelRun], EvalContext]]]:
    """Prepare the models and lock their folders. Yield their runs, and a function for each one's context.

    A default run folder that would be `avoiding` gets another name.
    """
    _check_request(models, data, options)
    device = device_of_rank(options.run.device, ranks)
    check_precision(device, options.run.precision)
    cores = max(1, usable_cores() // ranks.local_count)
    with refusing_truncated_images(), tuned_for(device, cores, autotunes=False), ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            # No gradient passes through a tensor that was made in the caller's inference mode.
            stack.enter_context(torch.inference_mode(False))
        is_live = all(
            isinstance(model, torch.nn.Module) and not isinstance(model, Classifier) for model in models
        )
        options = without_second_resize(options, data.values(), is_live_module=is_live)
        options = with_checked_transform(options, data)
        runs = [
            ModelRun(
                build_model(model, options.model),
                data,
                device,
                options,
                alone=len(models) == 1,
                avoiding=avoiding,
            )
            for model in models
        ]
        if len({run.folder.path for run in runs}) < len(runs):
            raise BenchbenchError("The same model is given twice. Remove one.")
        if ranks.count > 1:
            _check_ranks_agree(runs, data, ranks)
        workers = min(cores, _MAX_WORKERS) if options.run.workers is None else options.run.workers
        loader = stack.enter_context(closing(Loader(workers)))

        def context(run: ModelRun) -> EvalContext:
            return EvalContext(options, run.device, loader, ranks, run.tuner.batch_size)

        if ranks.is_first:
            for run in runs:
                stack.enter_context(run.folder.locked())
                run.check_folder(context(run))
            _claim_folders(runs, options.run)
        if ranks.count > 1:
            _check_shared_folders(runs, ranks)
        yield runs, context


def _check_request(models: Sequence[Model], data: DataPlan, options: Options) -> None:
    """Raise for whatever can be refused before a model is loaded."""
    for benchmark, image_index in data.items():
        settle(image_index.benchmark.name, image_index.all_notices, options.accepted)
        benchmark.check_installed()
    warn_of_unused_settings(options.settings, [benchmark.name for benchmark in data])


def _sharing_files(data: DataPlan) -> list[list[Benchmark]]:
    """Group the benchmarks that are computed from one clean set, which is then decoded once for them all.

    An attack stays alone, since it needs whole batches of its own and hundreds of passes for each decode.
    """
    groups: dict[object, list[Benchmark]] = {}
    for benchmark in data:
        shares = isinstance(benchmark, ComputedBenchmark) and not benchmark.needs_gradients
        groups.setdefault(benchmark.clean if shares else benchmark, []).append(benchmark)
    return list(groups.values())


def _score(benchmarks: Sequence[Benchmark], runs: list[ModelRun], context: EvalContext) -> None:
    run_jobs(context, [run.job(item.name, context) for item in benchmarks for run in runs if run.has(item)])


def _sharing_batches(runs: Sequence[ModelRun], benchmarks: Sequence[Benchmark]) -> Iterator[list[ModelRun]]:
    """Group models that can share a decoded batch: same device and classes, and few enough parameters."""
    alike: dict[object, list[ModelRun]] = {}
    for run in runs:
        if names := [benchmark.name for benchmark in benchmarks if run.has(benchmark)]:
            alike.setdefault((run.device, run.device_models[names[0]][0].class_subset), []).append(run)
    for members in alike.values():
        group: list[ModelRun] = []
        for run in members:
            parameters = sum(other.folder.record.model.parameters for other in (*group, run))
            if group and parameters > _MAX_PARAMETERS_AT_ONCE:
                yield group
                group = []
            group.append(run)
        yield group


def _claim_folders(runs: list[ModelRun], options: RunOptions) -> None:
    for run in runs:
        if (
            not isinstance(run.folder, MemoryFolder)
            and remove_gallery(run.folder.path)
            and not options.gallery
        ):
            log.info(
                "Removed the gallery in %s, which showed an earlier run. `eval --gallery` writes a new one.",
                run.folder.path,
            )
        run.folder.claim(run.device_models, overwrite=options.overwrite)


def _check_ranks_agree(runs: list[ModelRun], data: DataPlan, ranks: Ranks) -> None:
    listings = {benchmark.name: image_index.digest() for benchmark, image_index in data.items()}
    ranks.check_alike(listings, "data", "Give every node the same copy and the same flags.")
    ranks.check_alike(
        [list(run.device_models) for run in runs], "models", "Give every node the same command."
    )
    for run in runs:
        records = ranks.gather(run.folder.record)
        for index, record in enumerate(records):
            if differences := record.differences(records[0]):
                raise BenchbenchError(
                    f"Ranks 0 and {index} differ in the {' and '.join(differences)} of {record.name}. Give "
                    "every node the same checkpoint, and state its preprocessing with flags."
                )
        settings = [item for record in records for item in record.environments]
        distinct = [item for place, item in enumerate(settings) if item not in settings[:place]]
        run.folder.record = run.folder.record.model_copy(update={"environments": distinct})


def _check_shared_folders(runs: list[ModelRun], ranks: Ranks) -> None:
    ranks.gather(None)  # Until the first has claimed them.
    is_claimed = [(run.folder.path / RUN_FILE).exists() for run in runs]
    ranks.check_alike(
        is_claimed, f"view of {runs[0].folder.path}", "Give --out a folder that all nodes share."
    )
