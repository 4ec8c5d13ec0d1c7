"""What the model is shown of one decoded batch: the batch itself, or it under each of many perturbations."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchbench._benchmarks.derived import Derived
from benchbench._benchmarks.table import Benchmark, Condition
from benchbench._engine.loader import Batch
from benchbench._engine.runner import to_unit_floats
from benchbench._perturb.corruptions import corrupt
from benchbench._perturb.frequency import add_fourier_noise, low_pass
from benchbench._perturb.seeds import seed_for


class View(NamedTuple):
    positions: list[int]
    """In the batch."""
    conditions: list[Condition]
    pixels: Tensor
    """N x 3 x H x W in 0..1."""


def views_of(
    benchmark: Benchmark, batch: Batch, device: torch.device, layout: torch.memory_format
) -> Iterator[View]:
    if not batch.items:
        return
    pixels = torch.from_numpy(batch.pixels).to(device)
    if not isinstance(benchmark, Derived):
        conditions = [item.condition for item in batch.items]
        yield View(list(range(len(pixels))), conditions, to_unit_floats(pixels, layout))
        return
    wanted: dict[Condition, list[int]] = {condition: [] for condition in benchmark.conditions}
    for position, item in enumerate(batch.items):
        for condition in item.perturbations:
            wanted[condition].append(position)
    for condition, positions in wanted.items():
        if positions:
            chosen = pixels if len(positions) == len(pixels) else pixels[positions]
            images = [batch.items[position].image for position in positions]
            perturbed = _perturbed(benchmark, condition, chosen, images, layout)
            yield View(positions, [condition] * len(positions), perturbed.contiguous(memory_format=layout))


def _perturbed(
    benchmark: Derived, condition: Condition, pixels: Tensor, images: list[str], layout: torch.memory_format
) -> Tensor:
    if condition.radius is not None:
        return low_pass(to_unit_floats(pixels, torch.contiguous_format), condition.radius)
    settings = benchmark.settings
    seeds = [seed_for(settings.seed or 0, image, str(condition)) for image in images]
    if condition.corruption and condition.severity:
        return to_unit_floats(corrupt(pixels, condition.corruption, condition.severity, seeds), layout)
    u, v = condition.u or 0, condition.v or 0
    return add_fourier_noise(to_unit_floats(pixels, layout), u, v, settings.eps or 0.0, seeds)
