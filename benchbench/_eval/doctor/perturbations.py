"""Checks of every corruption and frequency, made as a run checks those that it will use."""

from collections.abc import Iterator
from functools import partial

import torch

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.registry import BUILTIN_NAMES, COMPUTED
from benchbench._eval.doctor.checks import Check, Finding, images_per_second, timed_batch_size
from benchbench._eval.doctor.inputs import LARGE_SIDE, SMALL_SIDE, made_benchmark, made_images
from benchbench._eval.perturbation_check import find_mismatches, perturb_on_cpu, pixel_difference
from benchbench._eval.prepare.probe import probe_images


def perturbation_checks(device: torch.device) -> Iterator[Check]:
    """Yield a check for each corruption, and one for each other benchmark that perturbs images."""
    for name, kind in COMPUTED.items():
        if name in BUILTIN_NAMES and not kind.needs_gradients:
            # The small size has other parameters, and no JPEG coding to blur a difference.
            sized = {side: made_benchmark(kind, side) for side in (SMALL_SIDE, LARGE_SIDE)}
            for corruption in dict.fromkeys(item.corruption for item in sized[LARGE_SIDE].conditions):
                compare = partial(_compare, sized, corruption, device)
                yield Check("corruption" if corruption else "frequency", corruption or name, compare)


def _conditions(benchmark: ComputedBenchmark, corruption: str | None) -> list[Condition]:
    return [condition for condition in benchmark.conditions if condition.corruption == corruption]


def _compare(sized: dict[int, ComputedBenchmark], corruption: str | None, device: torch.device) -> Finding:
    for side, benchmark in sized.items():
        conditions = _conditions(benchmark, corruption)
        if found := find_mismatches(benchmark, probe_images(side), device, "fp32", conditions):
            return Finding("MISMATCH", detail=f"At {side} px {found[0]}.")
    benchmark, size = sized[LARGE_SIDE], timed_batch_size(device)
    conditions = _conditions(benchmark, corruption)
    batch, middle = (
        torch.from_numpy(made_images(size, LARGE_SIDE)).to(device),
        conditions[len(conditions) // 2],
    )
    # A large batch may take other kernels, or be split. Its last images show whether that went wrong.
    seeds = list(range(size))
    found_last = benchmark.perturb(batch, middle, seeds)[-2:].cpu()
    if problem := pixel_difference(
        found_last, perturb_on_cpu(benchmark, batch[-2:].cpu(), middle, seeds[-2:])
    ):
        return Finding("MISMATCH", detail=f"In a batch of {size} under {middle}, {problem}.")
    return Finding("ok", images_per_second(lambda: benchmark.perturb(batch, middle, seeds), size))
