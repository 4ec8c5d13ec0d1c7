"""The evaluator of attacks, and the check that a model has the gradients for them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.builtin.attacks import AttackBenchmark
from benchbench._benchmarks.display import attack_precision_note
from benchbench._core.device import (
    arithmetic,
    cudnn_autotuning,
    guard_batch_norms,
    is_out_of_memory,
    needs_contiguous_gradients,
    to_unit_floats,
)
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._core.precision import Arithmetic
from benchbench._eval.device_model import DeviceModel, ForwardFailed
from benchbench._eval.inputs import FileOrder
from benchbench._eval.job import Evaluator, Job, ModelInput
from benchbench._eval.predictor import LogitReader
from benchbench._eval.prepare.dry_run import synthetic_images
from benchbench._eval.speedups import Runner
from benchbench._eval.stored_rows import RowCache, RowKeys, RowNumbers
from benchbench._eval.tuning import Tuner
from benchbench._models.loaded_model import LoadedModel
from benchbench._perturb.attacks import AttackBatch, gradient_of
from benchbench._perturb.seeds import seed_for
from benchbench._results.folder import PROBE_TOLERANCE, differing_outputs
from benchbench._results.rows import Flaw


def for_gradients(device_model: DeviceModel) -> DeviceModel:
    """Return the model in full precision. Half precision hides gradients, which passes for robustness."""
    precision: Arithmetic = "tf32" if device_model.precision == "tf32" else "fp32"
    return replace(_in_safe_layout(device_model), precision=precision)


def _in_safe_layout(device_model: DeviceModel) -> DeviceModel:
    """Return the model in a memory layout in which its device's gradients are right."""
    if needs_contiguous_gradients(device_model.device):
        return replace(device_model, layout=torch.contiguous_format)
    return device_model


def _check_gradients(device_model: DeviceModel, benchmark: str) -> None:
    """Raise if no gradient leads from the model's outputs to its input."""
    exact, name = for_gradients(device_model), device_model.classifier.name
    pixels = torch.from_numpy(synthetic_images(device_model.classifier.info.input_size)).to(
        device_model.device
    )
    try:
        with exact.active(), guard_batch_norms(exact.classifier, exact.device):
            gradient_of(exact.forward, to_unit_floats(pixels))
    except (RuntimeError, ForwardFailed) as error:
        if is_out_of_memory(error):
            raise
        cause = error.cause if isinstance(error, ForwardFailed) else describe(error, 200)
        if isinstance(error, ForwardFailed) and exact.layout != device_model.layout:
            raise BenchbenchError(
                f"{benchmark} needs the contiguous memory layout on {exact.device}, and {name} fails with it "
                f"({cause}). Add {option('device', 'cpu')}."
            ) from error
        raise BenchbenchError(
            f"{benchmark} needs gradients, and none lead from the outputs of {name} to its input ({cause}). "
            "Look in its forward for no_grad, inference_mode, detach, NumPy, integers or quantised layers, "
            f"or leave {benchmark} out of {option('benchmarks')}."
        ) from error
    if exact.precision != device_model.precision:
        warn(attack_precision_note(device_model.precision))


class Attacker(Evaluator):
    """A `Predictor`'s counterpart for an attack, in which each model needs pixels of its own.

    Each batch's clean pass is repeated by the untouched model, which audits any speed-ups and shows whether
    the outputs are random.
    """

    # An attack's last digits depend on its batch, and it takes hundreds of passes for each decode.
    order = FileOrder.STORED
    needs_gradients = True

    def __init__(self, job: Job, plain: Runner, fast: Runner | None) -> None:
        assert isinstance(job.benchmark, AttackBenchmark)
        self._job, self._benchmark, self._plain, self._runner = job, job.benchmark, plain, fast or plain
        self._reader = LogitReader(job.benchmark, plain.model.device)

    @classmethod
    def refuse(cls, loaded: LoadedModel, benchmark: str) -> None:
        if loaded.graph:
            raise BenchbenchError(
                f"{benchmark} needs gradients, and ONNX Runtime gives none for {loaded.name}. Give the "
                f"PyTorch checkpoint that it was exported from, or leave {benchmark} out of "
                f"{option('benchmarks')}."
            )

    @classmethod
    def prepare(cls, model: DeviceModel, benchmark: str, tuner: Tuner, rows: int) -> DeviceModel:
        _check_gradients(model, benchmark)
        return _in_safe_layout(model)

    @classmethod
    def start(cls, jobs: Sequence[Job], stack: ExitStack, sharing: int) -> list[Self]:
        model, tuner = jobs[0].model, jobs[0].tuner
        runners = stack.enter_context(tuner.runners(model, tuner.choose_for_gradients(model), pads=False))
        return [cls(job, *runners) for job in jobs]

    @classmethod
    def changed_images(cls, stored: RowCache, rows: RowNumbers) -> NDArray[np.bool_]:
        return stored.were_attacked(rows)

    def add(self, images: ModelInput) -> None:
        """Attack images that share one condition, and record their rows."""
        model = self._plain.model

        def attack(count: int) -> dict[str, NDArray[Any]]:
            return self._columns(images.keys[:count], to_unit_floats(images.pixels[:count]))

        while len(images):
            # An attack drops each image that it breaks, so nearly every pass has a new batch size to tune.
            with cudnn_autotuning(False), guard_batch_norms(model.classifier, model.device):
                size, columns = self._plain.batch.run(len(images), attack)
            self._job.record(images.keys[:size], columns)
            self._job.save_if_due()
            images = images[size:]

    def _columns(self, keys: RowKeys, images: Tensor) -> dict[str, NDArray[Any]]:
        runner, condition = self._runner, self._benchmark.conditions[keys["condition"][0]]
        with runner.applied():
            # They are copied, since they are written to, and a model may hand out a tensor that it keeps.
            logits = runner.model.forward(images).clone()
        differs = differing_outputs(self._plain.model.forward(images).cpu(), logits.cpu(), PROBE_TOLERANCE)
        if differs.any() and runner is not self._plain:
            self._runner, self._job.tuner.has_failed = self._plain, True
            return self._columns(keys, images)
        exact, ids = for_gradients(runner.model), self._job.image_index.ids
        batch = AttackBatch(
            model=lambda inputs: exact.forward(inputs).clone(),
            images=images,
            labels=torch.from_numpy(keys["label"].astype(np.int64)).to(images.device),
            logits=logits,
            image_ids=[ids[image] for image in keys["image"]],
            eps=condition.eps or 0.0,
            seed_for=lambda name: seed_for(self._benchmark.perturbation.seed or 0, name, condition.key),
        )
        with runner.applied(), arithmetic(exact.device, exact.precision):
            self._benchmark.predict(batch)
        batch.columns["flaw"][differs] = Flaw.RANDOM_OUTPUTS.value
        columns = self._reader.columns(logits, batch.labels)
        return batch.columns | {name: item.cpu().numpy() for name, item in columns.items()}
