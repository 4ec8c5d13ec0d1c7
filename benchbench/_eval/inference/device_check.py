"""The check of a model's outputs on a device against the CPU's, and of its gradients if they are needed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import Notice, doubt, warning
from benchbench._core.precision import Arithmetic
from benchbench._core.runtime.device import to_unit_floats
from benchbench._data.decode.pixels import Pixels
from benchbench._eval.inference.device_model import DeviceModel, ForwardFailed
from benchbench._perturb.attacks import gradient_of
from benchbench._stats.agreement import MAX_COMPETING_GAP, differing_outputs

CPU = torch.device("cpu")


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


class DeviceMismatch(BenchbenchError):
    """The error for a device that does not give the CPU's results, however plainly the model runs."""

    def __init__(self, finding: str, advice: str = "") -> None:
        super().__init__(f"{finding} {advice}".strip())
        self.finding = finding


def is_cpu(device: torch.device) -> bool:
    """Return whether the device is the one that all others are held to, and so needs no check."""
    return device.type == "cpu"


def check_model(
    model: DeviceModel, pixels: Pixels, batch_size: int, *, needs_gradients: bool
) -> Notice | None:
    """Raise if the untouched model does not give the CPU's outputs. Speed-ups are left to the audit."""
    device, name, unchecked = model.device, model.classifier.name, None
    reference = Reference(replace(model, device=CPU), pixels, batch_size, needs_gradients)
    try:
        is_steady = reference.is_steady()
    except Exception as error:  # Code that was written for one device may fail in any way on another.
        cause = error.cause if isinstance(error, ForwardFailed) else describe(error, 120)
        unchecked = f"The model does not run on the CPU ({cause}), so its outputs on {device} are unchecked."
        # Its precision can still be held to plain fp32 on the device.
        reference = Reference(model, pixels, batch_size, needs_gradients)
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
            "`benchbench doctor`, and compare a sample with --device cpu.",
        )
    is_precision = mismatch == _outputs_in(model.precision) and model.precision != "fp32"
    raise DeviceMismatch(
        f"On {device}, the {mismatch} of {name} differ from those of {basis} by more than rounding.",
        f"Use {'--precision fp32' if is_precision else '--device cpu'}, and run "
        f"`benchbench doctor --device {device}` to see whether the device or the model is the cause.",
    )


def _outputs_in(precision: Arithmetic) -> str:
    return f"{precision} outputs"


@dataclass
class Reference:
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
                return _outputs_in(precision)
        if self.needs_gradients and (expected := self._expected_gradients) is not None:
            try:
                error = (self._gradients(model) - expected).norm(dim=1)
            except RuntimeError as failure:
                raise ForwardFailed(
                    f"The backward pass of {model.classifier.name} fails on {model.device} "
                    f"({describe(failure)}). Use --device cpu for attacks."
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
