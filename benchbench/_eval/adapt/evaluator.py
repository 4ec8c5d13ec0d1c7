"""The evaluator of a model that adapts, which meets each image once, in its stream, and nothing else."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from benchbench._core.device import guard_batch_norms
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.ranks import Ranks
from benchbench._eval.adapt import streams
from benchbench._eval.adapt.methods import Forward
from benchbench._eval.adapt.model import AdaptingModel
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.inputs import FileOrder, Files, RowPlan
from benchbench._eval.job import Evaluator, Job, ModelInput
from benchbench._eval.predictor import LogitReader, joined
from benchbench._eval.stored_rows import Columns, RowCache, RowKeys, RowNumbers
from benchbench._eval.tuning import Tuner
from benchbench._models.loaded_model import LoadedModel
from benchbench._perturb.seeds import seed_for
from benchbench._perturb.user_code import restoring_generators


@dataclass
class _Stream:
    """A copy of the model since its reset, and all that it has been given."""

    answer: Forward
    condition: int
    waiting: list[ModelInput] = field(default_factory=list)
    answered: list[tuple[RowKeys, Columns]] = field(default_factory=list)


def _model_of(job: Job) -> AdaptingModel:
    assert isinstance(job.model, AdaptingModel)
    return job.model


class Adapter(Evaluator):
    """A job's streams, in batches of exactly the run's size. Only a condition's last one is shorter.

    A stream's rows are recorded at its end, since no run can take it up in the middle.
    """

    order = FileOrder.STREAMS

    def __init__(self, job: Job) -> None:
        self._job, self._model = job, _model_of(job)
        self._adaptation = self._model.method.adaptation
        self._reader = LogitReader(job.benchmark, job.model.device)
        self._stream: _Stream | None = None

    @classmethod
    def refuse(cls, loaded: LoadedModel, benchmark: str) -> None:
        if loaded.graph:
            raise BenchbenchError(
                f"{loaded.name} is an ONNX model, whose layers cannot adapt. Give the PyTorch checkpoint "
                f"that it was exported from, or leave {option('adapt')} out."
            )

    @classmethod
    def prepare(cls, model: DeviceModel, benchmark: str, tuner: Tuner, rows: int) -> DeviceModel:
        return model

    @classmethod
    def schedule(cls, jobs: Sequence[Job], ranks: Ranks, batch_size: int) -> tuple[Files, list[RowPlan]]:
        [job] = jobs
        files, plan = streams.schedule(job.inputs, _model_of(job).method.adaptation, ranks)
        return files, [plan]

    @classmethod
    def reusable(cls, job: Job, stored: RowCache, found: RowNumbers) -> NDArray[np.bool_]:
        adaptation = _model_of(job).method.adaptation
        return streams.of_whole_streams(job.plan, job.benchmark.conditions, adaptation, stored, found)

    @classmethod
    def start(cls, jobs: Sequence[Job], stack: ExitStack, sharing: int) -> list[Self]:
        stack.enter_context(jobs[0].model.active())
        stack.enter_context(restoring_generators())
        return list(map(cls, jobs))

    def add(self, images: ModelInput) -> None:
        """Take the next images, and answer each batch that they fill."""
        for run in streams.runs_of(images.keys["condition"]):
            part, code = images[run], int(images.keys["condition"][run.start])
            if self._stream and self._stream.condition != code and self._adaptation.reset == "condition":
                self.finish()
            # A stream that fails is dropped, since its model may have made half a step.
            stream, self._stream = self._stream or self._reset(code), None
            if stream.condition != code:
                self._answer(stream, least=1)
            # On a CPU the pixels are a view of the loader's ring.
            stream.waiting.append(ModelInput(part.keys, part.pixels.clone()))
            stream.condition = code
            self._answer(stream, least=self._adaptation.batch_size)
            self._stream = stream
        self._job.save_if_due()

    def finish(self) -> None:
        """End the stream and record its rows. If it was cut short, its digest prevents their reuse."""
        stream, self._stream = self._stream, None
        if stream is None:
            return
        self._answer(stream, least=1)
        keys, answers = np.concatenate([keys for keys, _ in stream.answered]), stream.answered
        columns = {name: np.concatenate([part[name] for _, part in answers]) for name in answers[0][1]}
        digest = streams.digest_of(self._job.benchmark.conditions, keys["condition"], keys["checksum"])
        self._job.record(keys, columns | {"stream": np.full(len(keys), digest, np.int64)})

    def _reset(self, code: int) -> _Stream:
        model, device = self._model, self._model.device
        # A method that draws random numbers must draw the same ones in a resumed run, and on any rank.
        seed = seed_for(self._adaptation.seed, "reset", self._job.benchmark.conditions[code].key)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        if device.type in ("cuda", "mps"):
            torch.get_device_module(device).manual_seed(seed)
        network = model.copied()
        guard_batch_norms(network, device)  # The hooks go with the copy.
        with model.adapting():
            return _Stream(model.started(network), code)

    def _answer(self, stream: _Stream, *, least: int) -> None:
        """Answer batches while at least so many images wait."""
        if sum(map(len, stream.waiting)) < least:
            return
        images, size = joined(stream.waiting), self._adaptation.batch_size
        while len(images) >= least:
            batch, images = images[:size], images[size:]
            with self._model.adapting():
                logits = stream.answer(batch.pixels).detach()
            labels = torch.from_numpy(batch.keys["label"].astype(np.int64)).to(logits.device)
            columns = {
                name: item.cpu().numpy() for name, item in self._reader.columns(logits, labels).items()
            }
            if np.isnan(columns["confidence"]).any():
                raise self._diverged(stream)
            stream.answered.append((batch.keys, columns))
        stream.waiting = [images] if len(images) else []

    def _diverged(self, stream: _Stream) -> BenchbenchError:
        benchmark = self._job.benchmark
        return BenchbenchError(
            f"{self._job.name} gives NaN or infinite logits in batch {len(stream.answered) + 1:,} of its "
            f"stream on {benchmark.name} ({benchmark.conditions[stream.condition]}). If it runs without "
            f"{option('adapt')}, it has diverged: try a larger {option('batch_size')} or another method."
        )
