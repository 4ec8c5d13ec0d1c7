"""Making a runner fast. Each change must leave its outputs on the probe images as they were."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from benchbench._engine.folding import find_folds, has_norms
from benchbench._engine.probe import probe_images
from benchbench._engine.runner import ForwardFailed, Runner
from benchbench._errors import BenchbenchError
from benchbench._options import RunOptions
from benchbench._results.model_info import ModelInfo

# As shares of the largest output.
_FOLDED_TOLERANCE = 1e-4
_COMPILED_TOLERANCE = {"fp32": 1e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}

# A CPU is fastest while a batch's activations fit its cache, which takes about four images a thread.
_CPU_PIXELS_PER_THREAD = 4 * 224 * 224
_CPU_BATCHES = (8, 128)
_DECODING_MACS_PER_PIXEL = 200
_DEVICE_BATCHES = {"cuda": 256}
_OTHER_BATCH = 64


def default_batch_size(device: torch.device, side: int) -> int:
    if device.type != "cpu":
        return _DEVICE_BATCHES.get(device.type, _OTHER_BATCH)
    fitting = torch.get_num_threads() * _CPU_PIXELS_PER_THREAD // side**2
    return min(max(fitting, _CPU_BATCHES[0]), _CPU_BATCHES[1])


def threads_for(models: Sequence[ModelInfo]) -> int:
    """The models' share of a CPU. torch's idle threads spin, and would take the decoders' cores."""
    threads = torch.get_num_threads()
    if any(model.gmacs is None and model.parameters for model in models):
        return threads
    macs = sum((model.gmacs or 0) * 1e9 for model in models)
    return max(1, round(threads * macs / (macs + _DECODING_MACS_PER_PIXEL * models[0].input_size ** 2)))


def _outputs(runner: Runner, batch_size: int | None = None) -> Tensor:
    pixels = torch.from_numpy(probe_images(runner.classifier.info.input_size))[:batch_size]
    with runner.active():
        return runner.forward(pixels.to(runner.device), batch_size).cpu().nan_to_num(neginf=0.0)


def _agree(changed: Tensor, plain: Tensor, tolerance: float) -> bool:
    return bool((changed - plain).abs().max() <= tolerance * plain.abs().max())


def with_folds(runner: Runner) -> Runner:
    if not has_norms(runner.classifier):
        return runner
    exact, outputs = replace(runner, precision="fp32"), []
    pixels = torch.from_numpy(probe_images(runner.classifier.info.input_size)).to(runner.device)
    try:
        with exact.active():
            folds = find_folds(runner.classifier, lambda: outputs.append(exact.forward(pixels)))
        plain = outputs[0].cpu().nan_to_num(neginf=0.0)
        is_sound = folds and _agree(_outputs(replace(exact, folds=folds)), plain, _FOLDED_TOLERANCE)
    except ForwardFailed:
        return runner
    return replace(runner, folds=folds) if is_sound else runner


def compiled(runner: Runner, options: RunOptions, batch_size: int) -> Runner:
    """Compiles now, so that a failure comes before the run."""
    fast, name = replace(runner, compiled=True), runner.classifier.name
    while True:
        try:
            outputs = _outputs(fast, batch_size)
            break
        except torch.OutOfMemoryError:
            if (batch_size := batch_size // 2) == 0:
                raise
        except ForwardFailed as error:
            raise BenchbenchError(f"Cannot compile {name}: {error.cause}. Leave --compile out.") from error
    if not _agree(outputs, _outputs(runner, batch_size), _COMPILED_TOLERANCE[options.precision]):
        raise BenchbenchError(f"{name} gives other outputs once it is compiled. Leave --compile out.")
    return fast
