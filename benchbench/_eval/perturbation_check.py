"""The check of a benchmark's perturbations on a device. Those that differ from the CPU's move to the CPU."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.errors import describe
from benchbench._core.precision import Arithmetic
from benchbench._core.runtime.device import arithmetic, seeded_randomness
from benchbench._core.text import some_of
from benchbench._data.decode.pixels import Pixels
from benchbench._data.index import evenly
from benchbench._perturb.seeds import seed_for

# This takes in every corruption at every severity, and every cell of the default Fourier grid.
_MAX_CONDITIONS = 128
# These limit an image's mean difference, in levels of 0..255. Floats differ by 1e-4 of a level, or by 0.1
# where a plug-in convolves in tf32. In bytes, rounding flips a level here and there, and the JPEG coding that
# follows a corruption spreads each flip over a block: a flip in 5% of the values becomes 1.5 on average.
_MAX_MEAN_FLOATS, _MAX_MEAN_BYTES = 0.25, 2.0
# A fault in a small area hardly moves the mean. A few far values are allowed, since thresholds flip too.
_FAR, _MAX_FAR_SHARE = 32, 0.002


@dataclass(frozen=True)
class Mismatch:
    """A condition under which the device does not give the CPU's pixels."""

    condition: Condition
    problem: str

    def __str__(self) -> str:
        return f"under {self.condition}, {self.problem}"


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


def perturb_on_cpu(
    benchmark: ComputedBenchmark, pixels: Tensor, condition: Condition, seeds: Sequence[int]
) -> Tensor:
    """Return the pixels as the CPU perturbs them, on the device that they came from."""
    with torch.autocast("cpu", enabled=False):
        return benchmark.perturb(pixels.cpu(), condition, list(seeds)).to(pixels.device)


def with_cpu_fallback(benchmark: ComputedBenchmark, mismatches: Collection[Mismatch]) -> ComputedBenchmark:
    """Return a copy of the benchmark whose `perturb` computes the mismatched corruptions on the CPU.

    It stays equal to the benchmark and of its class, since what a run records depends on both. So
    `dataclasses.replace` drops the fallback, and this must be the last change.
    """
    corruptions = {mismatch.condition.corruption for mismatch in mismatches}

    def perturb(pixels: Tensor, condition: Condition, seeds: Sequence[int]) -> Tensor:
        if condition.corruption in corruptions:
            return perturb_on_cpu(benchmark, pixels, condition, seeds)
        return benchmark.perturb(pixels, condition, seeds)

    changed = copy.copy(benchmark)
    vars(changed)["perturb"] = perturb
    return changed


def fallback_warning(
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
