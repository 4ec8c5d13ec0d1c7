"""One model's part of an evaluation, from its checks to its locked run folder and its jobs."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from PIL import features

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.attacks import AttackBenchmark
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.registry import warn_of_unused_settings
from benchbench._core.device import check_precision, cudnn_autotuning, device_of_rank, is_cpu, tuned_for
from benchbench._core.errors import BenchbenchError, log, option
from benchbench._core.notices import Notice, settle, warn, warning_texts
from benchbench._core.ranks import Ranks, usable_cores
from benchbench._core.text import shareable
from benchbench._data.containers.torch_dataset import TorchDataset, without_second_resize
from benchbench._data.decode.pixels import Pixels, refusing_truncated_images
from benchbench._data.index import ImageIndex
from benchbench._data.plan import DataPlan, geometry_for, setup_for
from benchbench._eval.adapt.evaluator import Adapter
from benchbench._eval.adapt.model import with_adaptation
from benchbench._eval.adapt.refusals import refuse_data
from benchbench._eval.attacker import Attacker
from benchbench._eval.device_check import check_device
from benchbench._eval.device_model import DeviceModel, explaining_lack_of_memory
from benchbench._eval.inputs import FileOrder, Inputs, PerturbedInputs
from benchbench._eval.job import BenchmarkJob, Evaluator, Task
from benchbench._eval.loader import Loader
from benchbench._eval.loop import EvalContext, has_other_answers
from benchbench._eval.predictor import Predictor
from benchbench._eval.prepare.dry_run import sample_pixels, synthetic_images
from benchbench._eval.prepare.steps import Prepared, prepare
from benchbench._eval.recheck import Recheck
from benchbench._eval.stored_rows import RowCache, with_needed_columns
from benchbench._eval.tuning import Tuner
from benchbench._metrics.base import Outcomes
from benchbench._metrics.result import Result
from benchbench._metrics.score_run import RunScorer
from benchbench._models.load import Model, announce, build_model
from benchbench._models.loaded_model import Classifier, LoadedModel
from benchbench._models.user_preprocessing import with_checked_transform
from benchbench._options import Options, RunOptions
from benchbench._report.gallery import GALLERY_FILE, is_gallery, remove_gallery
from benchbench._results.files import RUN_FILE, check_replaceable
from benchbench._results.folder import RUN_FORMAT, RunFolder, RunRecord
from benchbench._results.in_memory import MemoryFolder
from benchbench._results.rows import ROWS_FORMAT, RowsHeader
from benchbench._results.schema import Environment
from benchbench._version import __version__

_DEFAULT_HOME = Path("reports")
_IMAGES_TO_COMPARE = 6
_MAX_WORKERS = 16


def parts_for(benchmark: Benchmark, options: Options) -> tuple[type[Inputs], type[Evaluator]]:
    """Return what makes a benchmark's images, and what answers them. Only here does its kind count."""
    inputs = PerturbedInputs if isinstance(benchmark, ComputedBenchmark) else Inputs
    if options.run.adapt:
        return inputs, Adapter
    return inputs, Attacker if isinstance(benchmark, AttackBenchmark) else Predictor


class ModelRun:
    """One model's part of an evaluation: how it runs on each benchmark, and its run folder."""

    def __init__(
        self,
        loaded: LoadedModel,
        data: DataPlan,
        device: torch.device,
        options: Options,
        *,
        is_alone: bool,
        is_gate: bool,
        avoiding: Path | None,
    ) -> None:
        """Check that the data and the model fit, and check the device. Nothing is written yet."""
        for benchmark in data:
            parts_for(benchmark, options)[1].refuse(loaded, benchmark.name)
        prepared = prepare(loaded, data, device, options)
        if options.run.adapt:
            prepared = with_adaptation(prepared, options)
        announce(prepared.name, prepared.info, quiet=options.run.quiet)
        self._prepared, self._options, self._is_gate = prepared, options, is_gate
        self.device = device = prepared.dry_run.device_model.device
        images = cache(partial(_some_images, prepared, options))
        # A model that depends on its batch would fail any audit, and ONNX Runtime tunes itself.
        is_auditable = prepared.dry_run.is_steady and not (prepared.dry_run.is_coarse or loaded.graph)
        self.tuner = Tuner(
            prepared.dry_run.device_model, prepared.info, images, options.run, is_auditable=is_auditable
        )
        self._inputs = {
            item.name: self._inputs_of(item, prepared.data[item]) for item in prepared.device_models
        }
        self._on_cpu: dict[str, set[str | None]] = {}
        self.device_models: dict[str, tuple[Benchmark, DeviceModel]] = {}
        """Each benchmark, with the settings for this model's input size, and the model as it runs on it."""
        rows, notices = sum(inputs.rows for inputs in self._inputs.values()), list[Notice]()
        with explaining_lack_of_memory(device):
            if not is_cpu(device):
                needs_gradients = any(
                    parts_for(item, options)[1].needs_gradients for item in prepared.device_models
                )
                # cuDNN keeps the first kernels that it picks for a shape, and this is the run's shape.
                with cudnn_autotuning(self.tuner.is_long(rows)):
                    notices, self._on_cpu = check_device(
                        prepared.dry_run.device_model,
                        prepared.device_models,
                        images(),
                        self.tuner.batch_size,
                        needs_gradients=needs_gradients,
                    )
            notices = settle(prepared.name, notices, options.accepted)
            for benchmark, model in prepared.device_models.items():
                ready = parts_for(benchmark, options)[1].prepare(model, benchmark.name, self.tuner, rows)
                self.device_models[benchmark.name] = benchmark, ready
        if not is_auditable and (options.run.compile or options.run.precision == "fp16-checked"):
            warn(
                f"{prepared.name} cannot be audited, so it runs without {option('compile', True)} or "
                "fp16-checked."
            )
        for notice in notices:
            notice.tell(prepared.name)
        self.folder = self._folder_for(_record_of(prepared, notices, options.run), is_alone, avoiding)
        self._scorer = RunScorer(self.folder)

    def _folder_for(self, record: RunRecord, is_alone: bool, avoiding: Path | None) -> RunFolder:
        """Return the run folder. A default one gets another name if it is `avoiding`, or holds more."""
        out = self._options.run.out
        path = out if out and is_alone else (out or _DEFAULT_HOME) / record.folder_name
        if path.resolve() == avoiding or (not out and self._narrowing(RunFolder(path, record))):
            path = path.with_name(f"{path.name}-{'gate' if self._is_gate else 'part'}")
        return RunFolder(path, record) if self._options.writes_files else MemoryFolder(record)

    def _narrowing(self, folder: RunFolder) -> list[str]:
        """Return the benchmarks whose full results in a folder this run would replace by partial ones."""
        is_sampled = self._is_gate or bool(self._options.data.quick or self._options.data.sample)

        def narrows(inputs: Inputs) -> bool:
            benchmark, index = inputs.benchmark, inputs.index
            if not (
                self._is_gate or index.sample or index.draw or benchmark.selection or benchmark.source.subset
            ):
                return False
            full = folder.full_rows(benchmark.name, of_any_conditions=is_sampled)
            return full > (0 if self._is_gate else inputs.rows)

        return [name for name, inputs in self._inputs.items() if narrows(inputs)]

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
                f"replace. Choose another folder with {option('out')}, or replace it with "
                f"{option('overwrite', True)}."
            )
        if not self._prepared.dry_run.is_steady or folder.record.model.adaptation:
            return  # No row can be computed again on its own.
        precision: str = "bf16" if self._prepared.dry_run.is_coarse else folder.record.precision
        before, now = (
            [(item.versions, item.hardware) for item in record.environments]
            for record in (earlier, folder.record)
        )
        if precision == "fp32" and any(item not in now for item in before):
            precision = "fp16"
        alone = replace(context, ranks=Ranks())
        for name, inputs in self._inputs.items():
            # The gate's index holds only its first stage.
            task = self._task(name, inputs.index.images_for_trials)
            # The job reads them again, since every model's rows would otherwise be held at once.
            stored = self._stored_rows(task, alone.ranks)
            if has_other_answers(alone, Recheck(task, stored, self._options, precision)):
                folder.changed_benchmark = name
                folder.check_owner(overwrite=overwrite)
                return

    def claim_folder(self) -> None:
        """Continue or replace the run in the checked folder."""
        folder, options = self.folder, self._options
        has_gallery = options.writes_files and (folder.path / GALLERY_FILE).exists()
        if has_gallery and remove_gallery(folder.path) and not options.run.gallery:
            log.info(
                "Removed the gallery in %s, which showed an earlier run. `eval --gallery` writes a new one.",
                folder.path,
            )
        folder.claim(self.device_models, overwrite=options.run.overwrite)

    def has(self, benchmark: Benchmark) -> bool:
        """Return whether the model runs on this benchmark."""
        own = self.device_models.get(benchmark.name)
        return own is not None and replace(own[0], class_subset=()) == benchmark

    def job(self, name: str, context: EvalContext, images: ImageIndex | None = None) -> BenchmarkJob:
        """Return the job of this model on one benchmark. `images` takes the place of the planned ones."""
        task = self._task(name, images)
        stored = self._stored_rows(task, context.ranks)
        return BenchmarkJob(task, stored, self.folder, context.options, context.ranks)

    def _inputs_of(self, benchmark: Benchmark, index: ImageIndex) -> Inputs:
        return parts_for(benchmark, self._options)[0](
            benchmark, index, self._prepared.info, self._options.data
        )

    def _task(self, name: str, images: ImageIndex | None) -> Task:
        (benchmark, model), inputs = self.device_models[name], self._inputs[name]
        if images is not None:
            inputs = self._inputs_of(benchmark, replace(images, benchmark=inputs.index.benchmark))
        inputs.on_cpu, evaluator = self._on_cpu.get(name, ()), parts_for(benchmark, self._options)[1]
        order = evaluator.order
        # --accept may also be for a model that shows only on real images that it adapts.
        if "batch-dependent" in self._options.accepted and order is not FileOrder.STREAMS:
            order = FileOrder.SHUFFLED
        return Task(self._prepared.name, model, self.tuner, inputs, evaluator, order)

    def _stored_rows(self, task: Task, ranks: Ranks) -> RowCache:
        """Read a task's stored rows. All ranks must call it."""
        benchmark, folder, options = task.inputs.benchmark, self.folder, self._options
        own = {"sample": task.inputs.sample, "no_speedups": options.run.no_speedups or None}
        header = RowsHeader(
            format=ROWS_FORMAT,
            model=folder.record.digest,
            setup=setup_for(benchmark, folder.record.model, options.data).model_copy(update=own),
            batch_size=ranks.from_first(self.tuner.batch_size) if task.order is FileOrder.SHUFFLED else None,
            by_gate=self._is_gate or None,
        )
        store = folder.row_store(benchmark.name, header)
        # By name, since a network drive may list a folder differently for each node.
        files = ranks.from_first(store.cached_files())
        stored = RowCache(
            benchmark, header, store, with_needed_columns(store.load(files), benchmark, self.device_models)
        )
        ranks.check_alike(stored.count, f"stored rows in {folder.path}", _share_the_folder())
        return stored

    def outcomes(self, name: str) -> Outcomes:
        """Return the rows that a job has just finished."""
        return self._scorer.outcomes(name)

    def scored(self, benchmark: Benchmark) -> Result:
        """Score the locked folder after a job has finished, and write nothing."""
        return self._scorer.result_with_new_rows(benchmark)

    def result_after(self, benchmark: Benchmark) -> Result:
        """Score the locked folder after a benchmark has finished, and write result.json."""
        return self.folder.save(self.scored(benchmark), benchmark.name)


def _record_of(prepared: Prepared, of_device: list[Notice], options: RunOptions) -> RunRecord:
    notices = [*(prepared.info.notices or ()), *(notice for notice in of_device if notice.is_doubt)]
    warnings = list(map(shareable, warning_texts(of_device))) or None
    environment = describe_environment(prepared.dry_run.device_model.device)
    return RunRecord(
        format=RUN_FORMAT,
        name=prepared.name,
        model=prepared.info.with_notices(notices),
        precision=options.arithmetic,
        probe=prepared.dry_run.outputs,
        environments=[environment.model_copy(update={"warnings": warnings})],
    )


def _some_images(prepared: Prepared, options: Options) -> Pixels:
    """Return a synthetic image and a few of each set of the run, on which to check a device and to tune."""
    images, model, data = [synthetic_images(prepared.info.input_size)[1]], prepared.info, prepared.data
    if model.transform:
        images = [images[0].transpose(2, 0, 1) / np.float32(255)]
    sets = {data[benchmark].benchmark: benchmark for benchmark in reversed(prepared.device_models)}
    for benchmark in sets.values():
        geometry = partial(geometry_for, benchmark, model=model, options=options.data)
        images += sample_pixels(data[benchmark], geometry, max(2, _IMAGES_TO_COMPARE // len(sets)))
    return np.stack(images)


@contextmanager
def claimed_runs(
    models: Sequence[Model],
    data: DataPlan,
    options: Options,
    ranks: Ranks,
    *,
    is_gate: bool,
    avoiding: Path | None = None,
) -> Iterator[tuple[list[ModelRun], Callable[[ModelRun], EvalContext]]]:
    """Prepare the models and lock their folders. Yield their runs, and a function for each one's context.

    The gate's runs are always partial. A default run folder that would be `avoiding` gets another name.
    """
    _check_request(data, options)
    device = device_of_rank(options.run.device, ranks)
    check_precision(device, options.run.precision)
    cores = max(1, usable_cores() // ranks.local_count)
    with refusing_truncated_images(), tuned_for(device, cores, autotunes=False), ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            # No gradient passes through a tensor that was made in the caller's inference mode.
            stack.enter_context(torch.inference_mode(False))
        options = _with_users_preprocessing(options, models, data)
        runs, is_alone = [], len(models) == 1
        for model in models:
            loaded = build_model(model, options.model)
            runs.append(
                ModelRun(loaded, data, device, options, is_alone=is_alone, is_gate=is_gate, avoiding=avoiding)
            )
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
            for run in runs:
                run.claim_folder()
        if ranks.count > 1:
            ranks.gather(None)  # Until the first has claimed the folders.
            is_claimed = [(run.folder.path / RUN_FILE).exists() for run in runs]
            ranks.check_alike(is_claimed, f"view of {runs[0].folder.path}", _share_the_folder())
        yield runs, context


def sharing_files(data: DataPlan, options: Options) -> list[list[Benchmark]]:
    """Group the benchmarks that are computed from one clean set, which is then decoded once for them all."""
    groups: dict[object, list[Benchmark]] = {}
    for benchmark in data:
        inputs, evaluator = parts_for(benchmark, options)
        files = inputs.files_of(benchmark) if evaluator.order is FileOrder.ANY else benchmark
        groups.setdefault(files, []).append(benchmark)
    return list(groups.values())


def _with_users_preprocessing(options: Options, models: Sequence[Model], data: DataPlan) -> Options:
    """Return the options with what a Dataset has already done, and with the user's transform loaded."""
    if any(isinstance(found.containers[0], TorchDataset) for found in data.values()):
        is_live = all(
            isinstance(item, torch.nn.Module) and not isinstance(item, Classifier) for item in models
        )
        options = without_second_resize(options, data.values(), is_live_module=is_live)
    return options if options.data.transform is None else with_checked_transform(options, data)


def _check_request(data: DataPlan, options: Options) -> None:
    """Raise for whatever can be refused before a model is loaded."""
    if options.run.adapt:
        refuse_data(data)
    for benchmark, image_index in data.items():
        settle(image_index.benchmark.name, image_index.all_notices, options.accepted)
        benchmark.check_installed()
    warn_of_unused_settings(options.settings, [benchmark.name for benchmark in data])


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


def describe_environment(device: torch.device) -> Environment:
    """Return the library versions and the hardware, which results record."""
    versions = {
        "benchbench": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    versions |= {package: version(package) for package in ("torchvision", "timm", "numpy")}
    versions["pillow"] = str(features.version("pil"))
    versions["libjpeg"] = str(features.version("libjpeg_turbo") or features.version("jpg"))
    hardware: dict[str, str | int] = {
        "device": device.type,
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device.type == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name(device)
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return Environment(versions=versions, hardware=hardware)


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _share_the_folder() -> str:
    return f"Give {option('out')} a folder that all nodes share."
