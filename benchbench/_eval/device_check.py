"""The check of a device against the CPU, before it computes any row. A run on the CPU needs none.

What disagrees is computed in the plain way, and where there is none the run stops. For a perturbation that
way is the CPU's. For speed-ups it is plain fp32, and the audit decides. The untouched model has none.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.device import CPU, arithmetic, seeded_randomness, to_unit_floats
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, doubt, warning
from benchbench._core.precision import Arithmetic
from benchbench._core.text import some_of
from benchbench._data.decode.pixels import Pixels
from benchbench._data.index import evenly
from benchbench._eval.device_model import DeviceModel, ForwardFailed
from benchbench._eval.inputs import perturb_on_cpu
from benchbench._eval.prepare.dry_run import cached_check, synthetic_images
from benchbench._perturb.attacks import gradient_of
from benchbench._perturb.seeds import seed_for
from benchbench._results.folder import MAX_COMPETING_GAP, differing_outputs


class _Limit(NamedTuple):
    """The limit on how far outputs may be from those of fp32 on the CPU, in `differing_outputs`' terms."""

    tolerance: float
    rounding: float
    share: float
    """The share of the images that may be further."""


# One operation rounds by 6e-8 in fp32 (up to 1e-5 in cuDNN's Winograd and FFT algorithms), by 5e-4 in tf32
# and fp16, and by 4e-3 in bf16. A deep network's worst logit moves by some tens of times as much, and on an
# unusual image by more. A faulty kernel moves logits by about their whole range.
_LIMITS: dict[Arithmetic, _Limit] = {
    "fp32": _Limit(5e-3, 1e-4, 0),
    "tf32": _Limit(0.1, 4e-3, 1 / 3),
    "fp16": _Limit(0.1, 4e-3, 1 / 3),
    "bf16": _Limit(0.3, 3e-2, 1 / 3),
}
# A model that quantises its activations or picks among its tokens amplifies fp32's rounding to about this.
_AMPLIFIED = _Limit(0.1, 4e-3, 0)
# Rounding switches a few ReLUs, each of which changes the gradient outright. A zero gradient is off by 1.
_MAX_GRADIENT_ERROR = 0.5
_GRADIENT_IMAGES = 2
_MAX_BATCH_BYTES = 2**28
# This takes in every corruption at every severity, and every cell of the default Fourier grid.
_MAX_CONDITIONS = 128
# These limit an image's mean difference, in levels of 0..255. Floats differ by 1e-4 of a level, or by 0.1
# where a plug-in convolves in tf32. In bytes, rounding flips a level here and there, and the JPEG coding that
# follows a corruption spreads each flip over a block: a flip in 5% of the values becomes 1.5 on average.
_MAX_MEAN_FLOATS, _MAX_MEAN_BYTES = 0.25, 2.0
# A fault in a small area hardly moves the mean. A few far values are allowed, since thresholds flip too.
_FAR, _MAX_FAR_SHARE = 32, 0.002


def check_device(
    untouched: DeviceModel,
    benchmarks: Iterable[object],
    pixels: Pixels,
    batch_size: int,
    *,
    needs_gradients: bool,
) -> tuple[list[Notice], dict[str, set[str | None]]]:
    """Hold the model's outputs for `pixels`, and the run's perturbations, to the CPU's.

    Return the notices, and by benchmark the corruptions that the CPU must compute.
    """
    notice = check_model(untouched, pixels, batch_size, needs_gradients=needs_gradients)
    notices, on_cpu = [notice] if notice else [], {}
    for benchmark in benchmarks:
        if isinstance(benchmark, ComputedBenchmark) and (found := _mismatches(benchmark, untouched)):
            on_cpu[benchmark.name] = {mismatch.condition.corruption for mismatch in found}
            notices.append(warning(_fallback_warning(benchmark, found, untouched.device)))
    return notices, on_cpu


class DeviceMismatch(BenchbenchError):
    """The error for a device that does not give the CPU's results, however plainly the model runs."""

    def __init__(self, finding: str, advice: str) -> None:
        super().__init__(f"{finding} {advice}")
        self.finding = finding


def check_model(
    model: DeviceModel, pixels: Pixels, batch_size: int, *, needs_gradients: bool
) -> Notice | None:
    """Raise if the untouched model does not give the CPU's outputs. Speed-ups are left to the audit."""
    device, name, unchecked = model.device, model.classifier.name, None
    reference = _Expected(replace(model, device=CPU), pixels, batch_size, needs_gradients)
    try:
        is_steady = reference.is_steady()
    except Exception as error:  # Code that was written for one device may fail in any way on another.
        cause = error.cause if isinstance(error, ForwardFailed) else describe(error, 120)
        unchecked = f"The model does not run on the CPU ({cause}), so its outputs on {device} are unchecked."
        # Its precision can still be held to plain fp32 on the device.
        reference = _Expected(model, pixels, batch_size, needs_gradients)
        is_steady = reference.is_steady()
    if not is_steady:
        random = f"The model is random or mixes images, so its outputs on {device} are unchecked."
        return warning(unchecked or random)
    if not reference.mismatch(model):
        return warning(unchecked) if unchecked else None
    basis = "plain fp32" if unchecked else "the CPU"
    if not (mismatch := reference.mismatch(model, _AMPLIFIED)):
        return doubt(
            "device",
            f"On {device}, the model's outputs differ from those of {basis} by more than fp32 usually "
            "rounds. A model that quantises its activations does that, and so may a faulty device. Run "
            f"`benchbench doctor`, and compare a sample with {option('device', 'cpu')}.",
        )
    is_precision = mismatch == f"{model.precision} outputs" and model.precision != "fp32"
    raise DeviceMismatch(
        f"On {device}, the {mismatch} of {name} differ from those of {basis} by more than rounding.",
        f"Use {option('precision', 'fp32') if is_precision else option('device', 'cpu')}, and run "
        f"`benchbench doctor --device {device}` to see whether the device or the model is the cause.",
    )


@dataclass
class _Expected:
    """A model's results in fp32 on a few images, with which other ways to run it are compared."""

    model: DeviceModel
    pixels: Pixels
    batch_size: int
    needs_gradients: bool

    def is_steady(self) -> bool:
        """Return whether an image gets the same outputs alone, without which nothing can be compared."""
        alone = _outputs(replace(self.model, precision="fp32"), self.pixels[-1:], 1)
        return _agree(torch.cat([self._expected[:-1], alone]), self._expected, _LIMITS["fp32"])

    def mismatch(self, model: DeviceModel, fp32_limit: _Limit = _LIMITS["fp32"]) -> str | None:
        """Return what differs when the model runs in this way, such as "bf16 outputs", or else None."""
        # A device chooses its kernels by the batch's shape, so the images are repeated to fill a batch.
        size = max(1, min(self.batch_size, _MAX_BATCH_BYTES // self.pixels[0].nbytes))
        places = np.arange(max(size, len(self.pixels))) % len(self.pixels)
        limits: dict[Arithmetic, _Limit] = {model.precision: _LIMITS[model.precision], "fp32": fp32_limit}
        # fp32 goes first in any case, because its narrow limit shows faults that bf16's would hide.
        for precision in sorted(limits, key=lambda name: name != "fp32"):
            found = _outputs(replace(model, precision=precision), self.pixels[places], size)
            if not _agree(found, self._expected[places.tolist()], limits[precision]):
                return f"{precision} outputs"
        if self.needs_gradients and (expected := self._expected_gradients) is not None:
            try:
                error = (self._gradients(model) - expected).norm(dim=1)
            except RuntimeError as failure:
                raise ForwardFailed(
                    f"The backward pass of {model.classifier.name} fails on {model.device} "
                    f"({describe(failure)}). Use {option('device', 'cpu')} for attacks."
                ) from failure
            if not (error <= _MAX_GRADIENT_ERROR * expected.norm(dim=1)).all():
                return "gradients"
        return None

    @cached_property
    def _expected(self) -> Tensor:
        return _outputs(replace(self.model, precision="fp32"), self.pixels, self.batch_size)

    @cached_property
    def _expected_gradients(self) -> Tensor | None:
        """The reference gradients, or None if they are unusable, which the attacks report themselves."""
        try:
            gradients = self._gradients(self.model)
        except (RuntimeError, ForwardFailed):
            return None
        return gradients if gradients.isfinite().all() and gradients.any(1).all() else None

    def _gradients(self, model: DeviceModel) -> Tensor:
        images = to_unit_floats(torch.from_numpy(self.pixels[-_GRADIENT_IMAGES:]))
        # In a flat area max-pooling has ties, which each device breaks in its own way. Noise leaves none.
        noise = torch.from_numpy(np.random.default_rng(0).random(images.shape, np.float32))
        images = (0.95 * images + 0.05 * noise).to(model.device)
        best = self._expected[-_GRADIENT_IMAGES:].argmax(1, keepdim=True).to(model.device)
        exact = replace(model, precision="fp32", gives_probabilities=False)
        with exact.active():
            gradients = gradient_of(lambda inputs: exact.forward(inputs).gather(1, best), images)
        return gradients.cpu().flatten(1).double()


def _outputs(model: DeviceModel, pixels: Pixels, batch_size: int) -> Tensor:
    if model.width == 1:
        # The logarithm of one probability near 1 is nothing but rounding.
        model = replace(model, gives_probabilities=False)
    with model.active():
        logits = model.logits_in_batches(pixels, batch_size)
    # Further down, a probability underflows, and devices differ in where it does.
    return logits.maximum(logits.amax(1, keepdim=True) - MAX_COMPETING_GAP)


def _agree(found: Tensor, expected: Tensor, limit: _Limit) -> bool:
    return bool(differing_outputs(found, expected, limit.tolerance, limit.rounding).mean() <= limit.share)


@dataclass(frozen=True)
class Mismatch:
    """A condition under which the device does not give the CPU's pixels."""

    condition: Condition
    problem: str

    def __str__(self) -> str:
        return f"under {self.condition}, {self.problem}"


def _mismatches(benchmark: ComputedBenchmark, model: DeviceModel) -> list[Mismatch]:
    """Return the conditions under which the device does not give the CPU's pixels.

    The images are synthetic, so that models which share their perturbed batches get the same answer.
    """
    info = model.classifier.info
    pixels = synthetic_images(info.input_size)
    if info.transform:
        pixels = pixels.transpose(0, 3, 1, 2) / np.float32(255)
    check = partial(find_mismatches, benchmark, pixels, model.device, model.precision)
    if not benchmark.is_builtin:
        return check()  # The user's code may change from one call to the next.
    inputs = benchmark.perturbation, benchmark.conditions, info.transform, model.device, model.precision
    return cached_check(model.classifier.network, f"{benchmark.name} on the device", inputs, check)


def find_mismatches(
    benchmark: ComputedBenchmark,
    pixels: Pixels,
    device: torch.device,
    precision: Arithmetic,
    conditions: Sequence[Condition] | None = None,
) -> list[Mismatch]:
    """Perturb the images on the device and on the CPU, and return each corruption's first mismatch.

    The conditions that name no corruption count as one. `conditions` defaults to the benchmark's.
    """
    conditions = benchmark.conditions if conditions is None else conditions
    found: dict[str | None, Mismatch] = {}
    with torch.no_grad(), seeded_randomness(device):
        for condition in (conditions[place] for place in evenly(len(conditions), _MAX_CONDITIONS)):
            if condition.corruption not in found and (
                problem := _problem(benchmark, torch.from_numpy(pixels), condition, device, precision)
            ):
                found[condition.corruption] = Mismatch(condition, problem)
    return list(found.values())


def _problem(
    benchmark: ComputedBenchmark,
    pixels: Tensor,
    condition: Condition,
    device: torch.device,
    precision: Arithmetic,
) -> str | None:
    seeds = [seed_for(0, str(number), condition.key) for number in range(len(pixels))]
    expected = perturb_on_cpu(benchmark, pixels.clone(), condition, seeds)
    try:
        # A run perturbs its images inside the model's precision.
        with arithmetic(device, precision):
            found = benchmark.perturb(pixels.to(device, copy=True), condition, seeds).cpu()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The CPU has just run the same call, so the device is the cause.
        return f"it fails with {describe(error.__cause__ or error, 120)}"
    return pixel_difference(found, expected)


def pixel_difference(found: Tensor, expected: Tensor) -> str | None:
    """Return how two batches of perturbed images differ, or None if rounding explains it."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"it gives {found.dtype} of shape {list(found.shape)}"
    scale, limit = (255, _MAX_MEAN_FLOATS) if expected.is_floating_point() else (1, _MAX_MEAN_BYTES)
    levels = (found.float() - expected.float()).abs().flatten(1) * scale
    mean, far = float(levels.mean(1).max()), float((levels > _FAR).float().mean(1).max())
    if mean <= limit and far <= _MAX_FAR_SHARE:
        return None
    return f"pixels are off by {mean:.2g} of 255 levels on average, and by up to {float(levels.max()):.0f}"


def _fallback_warning(
    benchmark: ComputedBenchmark, mismatches: Sequence[Mismatch], device: torch.device
) -> str:
    """Return the warning that says what runs on the CPU, and why."""
    names = [mismatch.condition.corruption or benchmark.name for mismatch in mismatches]
    advice = (
        f"Please report this with the output of `benchbench doctor --device {device}`."
        if benchmark.is_builtin
        else "If it is random, draw with a generator on the CPU, since each device draws other numbers."
    )
    return (
        f"{device} does not give the CPU's pixels for {some_of(names, len(names))} ({mismatches[0]}), so the "
        f"CPU computes {'those' if names[1:] else 'that'}, which is slower. {advice}"
    )
