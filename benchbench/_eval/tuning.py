"""The choice of speed-ups, batch size and threads: the usual ones on a CPU, and elsewhere by timing."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from benchbench._core.cuda import can_capture
from benchbench._core.device import cudnn_autotuning, is_cpu
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._core.sizes import Size, area
from benchbench._data.decode.pixels import Pixels
from benchbench._eval.device_model import DeviceModel, ForwardFailed
from benchbench._eval.speedups import (
    Fold,
    HalfPrecision,
    Runner,
    Speedups,
    Trace,
    can_pack,
    find_folds,
    find_head,
    may_convolve,
    rounding_offsets,
)
from benchbench._options import RunOptions
from benchbench._results.schema import ModelInfo

# A CPU is fastest while a batch's activations fit its cache, which takes about four images a thread.
_CPU_PIXELS_PER_THREAD = 4 * 224 * 224
_CPU_BATCHES = (8, 128)
_DECODING_MACS_PER_PIXEL = 200
_DEVICE_BATCHES = {"cuda": 256}
_OTHER_BATCH = 64
# In a smaller model, the cost of each call eats the gain.
_MIN_GMACS_TO_PACK = 0.2
# Decoded pixels are channels-last, so even without convolutions that layout saves 0.1 ms an image.
_MIN_ROWS_TO_SAVE_TRANSPOSING = 5000

# Timing takes a few seconds, most of them cuDNN's. This is 15,000 passes of ResNet-50, or 4 s on an H100.
_MIN_GMACS_TO_TIME = 60_000
_MIN_SECONDS_TO_SIZE = 60.0
# On an H100, compiling ResNet-50 takes 27 s and halves the time of a pass.
_MIN_SECONDS_TO_COMPILE = 75.0
_TIMED_SECONDS = 0.1
_MIN_GAIN = 1.03
_USUAL_RERUN_SHARE = 0.06


def _default_batch_size(device: torch.device, size: Size) -> int:
    """Return the batch size for a device, for images of this size."""
    if device.type != "cpu":
        return _DEVICE_BATCHES.get(device.type, _OTHER_BATCH)
    fitting = torch.get_num_threads() * _CPU_PIXELS_PER_THREAD // area(size)
    return min(max(fitting, _CPU_BATCHES[0]), _CPU_BATCHES[1])


def threads_for(models: Sequence[ModelInfo]) -> int:
    """Return how many CPU threads the models should use, in proportion to their work against decoding's.

    torch's idle threads spin, so spare ones would take cores from the image decoders.
    """
    threads = torch.get_num_threads()
    if any(model.gmacs is None and model.parameters for model in models):
        return threads
    macs = sum((model.gmacs or 0) * 1e9 for model in models)
    return max(1, round(threads * macs / (macs + _DECODING_MACS_PER_PIXEL * area(models[0].input_size))))


class Choice(NamedTuple):
    """How a model is to run."""

    speedups: Speedups
    batch_size: int
    max_rerun_share: float = 0.5
    """Beyond this share of near ties, half precision saves nothing."""


class _Structure(NamedTuple):
    """What a traced pass shows about a model."""

    takes_channels_last: bool = False
    is_static: bool = False
    folds: tuple[Fold, ...] = ()
    head: torch.nn.Module | None = None


class Tuner:
    """The chooser of one model's speed-ups. It remembers its timings, and whether an audit has failed."""

    def __init__(
        self,
        untouched: DeviceModel,
        info: ModelInfo,
        read_images: Callable[[], Pixels],
        options: RunOptions,
        *,
        is_auditable: bool,
    ) -> None:
        """Take a model that is not `is_auditable`, such as a random one, to allow no speed-up."""
        self.info, self._untouched, self._read_images = info, untouched, read_images
        self._options, self._is_auditable = options, is_auditable
        self._is_timed = not is_cpu(untouched.device)
        self.batch_size = options.batch_size or _default_batch_size(untouched.device, info.input_size)
        """The batch size of the untouched model."""
        self.has_failed = False
        self._rows = 0
        self._timings: dict[tuple[object, Speedups, int], float] = {}

    def is_long(self, more_rows: int = 0) -> bool:
        """Return whether the rows so far and these repay timing the choices, ours and cuDNN's."""
        gmacs = (self._rows + more_rows) * max(self.info.gmacs or 4, 1)
        return self._is_timed and self._is_auditable and gmacs >= _MIN_GMACS_TO_TIME

    @property
    def plain(self) -> Choice:
        """The choice of the untouched model."""
        return Choice(Speedups(), self.batch_size)

    @contextmanager
    def runners(
        self, model: DeviceModel, choice: Choice, *, pads: bool
    ) -> Iterator[tuple[Runner, Runner | None]]:
        """Put the model on its device, and yield its plain runner and, with speed-ups, its fast one.

        With `pads` all batches have one shape, for which cuDNN times its kernels.
        """
        with ExitStack() as stack:
            if pads:
                stack.enter_context(cudnn_autotuning(True))
            stack.enter_context(model.active())
            chosen = Runner(model, choice.speedups, choice.batch_size, pads=pads)
            stack.callback(self._keep_halved_size, chosen, choice.batch_size)
            if not choice.speedups:
                yield chosen, None
                return
            plain = Runner(model, Speedups(), self.batch_size, pads=pads)
            stack.callback(self._keep_halved_size, plain, self.batch_size)
            yield plain, chosen

    def _keep_halved_size(self, runner: Runner, started_with: int) -> None:
        """Start later benchmarks with the batch size that a runner came down to."""
        if runner.batch.size < started_with:
            self.batch_size = min(self.batch_size, runner.batch.size)

    def compile_early(self, model: DeviceModel, rows: int) -> None:
        """Compile the model under --compile, so that a failure comes before anything is written."""
        if self._options.compile:
            self.choose(model, 0 if self.is_long() else rows)

    def choose_for_gradients(self, model: DeviceModel) -> Choice:
        """Return the fastest way to run that lets gradients through."""
        if self.has_failed or not self._is_auditable or self._is_timed or model.precision != "fp32":
            return self.plain
        return Choice(replace(self._usual(), packs=False), self.batch_size)

    def choose(self, model: DeviceModel, rows: int) -> Choice:
        """Return the fastest way to compute so many rows. `model` is the untouched one, for some classes."""
        options, plain = self._options, self.plain
        if self.has_failed or not self._is_auditable:
            return plain
        self._rows += rows
        stated = Speedups(half=self._half if options.precision == "fp16-checked" else None)
        with cudnn_autotuning(self.is_long()):
            if not self._is_timed:
                choice = plain._replace(speedups=self._usual(stated.half))
            elif self.is_long() and not options.no_speedups:
                choice = self._fastest(model, stated, rows)
            else:
                choice = plain._replace(speedups=stated)
            return self._compiled(model, choice) if options.compile else choice

    def _usual(self, half: HalfPrecision | None = None) -> Speedups:
        """Return what is fastest on a CPU."""
        options, speedups = self._options, Speedups(half=half)
        if options.no_speedups:
            return speedups
        convolves = may_convolve(self._untouched.classifier.network)
        if convolves or self._rows >= _MIN_ROWS_TO_SAVE_TRANSPOSING:
            speedups = replace(speedups, channels_last=self._structure.takes_channels_last)
        if half or self._untouched.precision != "fp32":
            return speedups
        return replace(
            speedups,
            folds=self._structure.folds if convolves else (),
            packs=not options.compile and (self.info.gmacs or 0) >= _MIN_GMACS_TO_PACK and can_pack(),
        )

    def _fastest(self, model: DeviceModel, stated: Speedups, rows: int) -> Choice:
        size, structure = self.batch_size, self._structure
        replays = can_capture(model.device) and structure.is_static
        plain = self._seconds(model, Speedups(), size)

        def cost(speedups: Speedups, size: int) -> float:
            return self._seconds(model, speedups, size) + _USUAL_RERUN_SHARE * plain * bool(speedups.half)

        def in_best_layout(base: Speedups) -> Speedups:
            layouts = {False, structure.takes_channels_last}
            ways = (replace(base, channels_last=each, replays=replays) for each in layouts)
            return min(ways, key=lambda way: cost(way, size))

        is_auto = self._options.precision == "auto"
        best = in_best_layout(Speedups(half=self._half) if is_auto else stated)
        if is_auto and cost(best, size) > plain:
            best = in_best_layout(stated)
        if not stated.half and cost(best, size) * _MIN_GAIN > plain:
            best = Speedups()
        if not self._options.batch_size and rows * cost(best, size) >= _MIN_SECONDS_TO_SIZE:
            other = min(2 * size, max(size // 2, 1), key=lambda other: cost(best, other))
            size = other if cost(best, other) * _MIN_GAIN < cost(best, size) else size
        compiled = replace(best, compiled=True)
        # In fp32 the convolutions take nearly all the time, so fusing gains little.
        pays = (best.half or model.precision != "fp32") and structure.is_static
        repays = rows * self._seconds(model, best, size) >= _MIN_SECONDS_TO_COMPILE
        # An earlier benchmark may have paid for it.
        for classifier, earlier, its_size in self._timings:
            if (classifier, earlier) == (model.classifier, compiled):
                repays, size = True, its_size
        if pays and repays and cost(compiled, size) * _MIN_GAIN < cost(best, size):
            best = compiled
        return Choice(best, size, max(1 - self._seconds(model, best, size) / plain, 0.0 if is_auto else 0.5))

    def _compiled(self, model: DeviceModel, choice: Choice) -> Choice:
        """Compile now, so that a failure comes before the run."""
        speedups = replace(choice.speedups, compiled=True)
        try:
            seconds = self._time(model, speedups, choice.batch_size, _TIMED_SECONDS * self.is_long())
        except ForwardFailed as error:
            name = model.classifier.name
            raise BenchbenchError(
                f"Cannot compile {name}: {error.cause}. Leave {option('compile', True)} out."
            ) from error
        if self.is_long():
            self._timings[model.classifier, speedups, choice.batch_size] = seconds
        return choice._replace(speedups=speedups)

    def _seconds(self, model: DeviceModel, speedups: Speedups, size: int) -> float:
        """Return the time for one image, which is infinite if the model cannot run in this way."""
        if (key := (model.classifier, speedups, size)) not in self._timings:
            try:
                self._timings[key] = self._time(model, speedups, size, _TIMED_SECONDS)
            except (ForwardFailed, torch.OutOfMemoryError) as error:
                if not speedups:
                    raise
                cause = error.cause if isinstance(error, ForwardFailed) else describe(error)
                warn(f"{model.classifier.name} fails with {speedups} ({cause}), so it runs without.")
                self._timings[key] = math.inf
        return self._timings[key]

    def _time(self, model: DeviceModel, speedups: Speedups, size: int, seconds: float) -> float:
        images = self._read_images()
        pixels = torch.from_numpy(images).to(model.device)[np.arange(size) % len(images)]
        with model.active():
            runner = Runner(model, speedups, size, pads=True, warns=False)
            runner(pixels).cpu()
            started, done = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < seconds:
                done += len(runner(pixels)) + len(runner(pixels).cpu())
        return elapsed / max(done, 1)

    @cached_property
    def _structure(self) -> _Structure:
        model = self._untouched
        pixels = torch.from_numpy(self._read_images()[-2:]).to(model.device)
        # Code that calls view() on activations needs the contiguous layout.
        for channels_last in (False,) if model.layout == torch.channels_last else (True, False):
            layout = torch.channels_last if channels_last else model.layout
            exact = replace(model, precision="fp32", layout=layout)
            with suppress(ForwardFailed), exact.active():
                with Trace() as trace:
                    exact.forward(pixels)
                network = model.classifier
                folds, head = find_folds(network, trace), find_head(network, trace, len(pixels))
                return _Structure(channels_last, not trace.reads_values, folds, head)
        return _Structure()

    @cached_property
    def _half(self) -> HalfPrecision:
        model, structure = self._untouched, self._structure
        if not structure.folds:
            return HalfPrecision(structure.head)
        images = self._read_images()
        real = images[1:] if len(images) > 1 else images
        with model.active():
            return HalfPrecision(
                structure.head, rounding_offsets(structure.folds, lambda: model.logits(real))
            )
