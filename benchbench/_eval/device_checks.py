"""The checks that a device must pass before it computes any of a model's rows."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.notices import Notice, warning
from benchbench._data.decode.pixels import Pixels
from benchbench._eval.inference.device_check import check_model
from benchbench._eval.inference.device_model import DeviceModel
from benchbench._eval.perturbation_check import Mismatch, fallback_warning, find_mismatches
from benchbench._eval.prepare.probe import cached_check, probe_images
from benchbench._eval.prepare.steps import Prepared


@dataclass(frozen=True)
class DeviceFindings:
    """What holding a device to the CPU showed."""

    mismatches: dict[str, list[Mismatch]] = field(default_factory=dict)
    """The perturbations that the CPU must compute, by benchmark."""
    notices: list[Notice] = field(default_factory=list)


def check_device(prepared: Prepared, pixels: Pixels, batch_size: int) -> DeviceFindings:
    """Hold the model's outputs for `pixels`, and the run's perturbations, to the CPU's."""
    untouched, benchmarks = prepared.probe.device_model, list(prepared.device_models)
    needs_gradients = any(benchmark.needs_gradients for benchmark in benchmarks)
    notice = check_model(untouched, pixels, batch_size, needs_gradients=needs_gradients)
    notices, mismatches = [notice] if notice else [], {}
    for benchmark in benchmarks:
        if not isinstance(benchmark, ComputedBenchmark) or benchmark.needs_gradients:
            continue
        if found := _mismatches(benchmark, untouched):
            mismatches[benchmark.name] = found
            notices.append(warning(fallback_warning(benchmark, found, untouched.device)))
    return DeviceFindings(mismatches, notices)


def _mismatches(benchmark: ComputedBenchmark, model: DeviceModel) -> list[Mismatch]:
    """Return the conditions under which the device does not give the CPU's pixels.

    The images are synthetic, so that models which share their perturbed batches get the same answer.
    """
    info = model.classifier.info
    pixels = probe_images(info.input_size)
    if info.transform:
        pixels = pixels.transpose(0, 3, 1, 2) / np.float32(255)
    check = partial(find_mismatches, benchmark, pixels, model.device, model.precision)
    if not benchmark.is_builtin:
        return check()  # The user's code may change from one call to the next.
    inputs = benchmark.perturbation, benchmark.conditions, info.transform, model.device, model.precision
    return cached_check(model.classifier.network, f"{benchmark.name} on the device", inputs, check)
