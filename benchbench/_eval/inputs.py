"""Each model's inputs from a decoded batch. Models that see the same pixels share each perturbation."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import Geometry
from benchbench._core.progress import Advance
from benchbench._core.runtime.device import to_bytes
from benchbench._data.decode.batches import Decoded
from benchbench._data.decode.pixels import each_framed
from benchbench._eval.attacker import Attacker
from benchbench._eval.job import BenchmarkJob
from benchbench._eval.predictor import ModelInput, Predictor, rows_at
from benchbench._perturb.seeds import seeds_for


class Feed(NamedTuple):
    """A job, what runs its model, and which of a batch's framings it takes."""

    job: BenchmarkJob
    predictor: Predictor | Attacker
    framing: int


class _Wanted(NamedTuple):
    """Rows that a job lacks, and the place of each one's image in the batch."""

    feed: Feed
    slots: NDArray[np.intp]
    places: NDArray[np.intp]

    def add(self, pixels: Tensor, decoded: Decoded, advance: Advance) -> None:
        self.feed.predictor.add(
            ModelInput(self.feed.job.keys(self.slots, decoded.facts[self.places]), pixels)
        )
        advance(len(self.slots))


def decoded_as(job: BenchmarkJob) -> Sequence[Geometry]:
    """Return the geometry in which a job needs the files of each condition."""
    first = job.benchmark.perturbed_as if isinstance(job.benchmark, ComputedBenchmark) else None
    return [first] if first else job.framing


def feed(
    feeds: Sequence[Feed],
    positions: NDArray[np.int32],
    pixels: Mapping[int, Tensor],
    decoded: Decoded,
    advance: Advance,
) -> None:
    """Give each job the rows that it lacks of the files at these positions. `pixels` are by framing."""
    sharing: dict[tuple[str, int], list[_Wanted]] = {}
    for each in feeds:
        slots = each.job.lacking_between(positions[0], positions[-1])
        places = positions.searchsorted(each.job.plan.file[slots])
        if decoded.unreadable:
            is_readable = ~np.isin(places, list(decoded.unreadable))
            slots, places = slots[is_readable], places[is_readable]
        if len(slots):
            sharing.setdefault((each.job.benchmark.name, each.framing), []).append(
                _Wanted(each, slots, places)
            )
    for (_, framing), group in sharing.items():
        if isinstance(benchmark := group[0].feed.job.benchmark, ComputedBenchmark):
            _feed_perturbed(benchmark, group, pixels[framing], decoded, advance)
            continue
        for wanted in group:
            wanted.add(rows_at(pixels[framing], wanted.places), decoded, advance)


def _feed_perturbed(
    benchmark: ComputedBenchmark, group: Sequence[_Wanted], pixels: Tensor, decoded: Decoded, advance: Advance
) -> None:
    """Perturb the images in one call for each condition."""
    by_condition: dict[int, list[_Wanted]] = {}
    ids = np.empty(len(pixels), object)
    for each, slots, places in group:
        plan, index = each.job.plan, each.job.image_index
        distinct, first = np.unique(places, return_index=True)
        ids[distinct] = [index.ids[image] for image in index.image[plan.entry[slots[first]]].tolist()]
        order = np.argsort(plan.condition[slots], kind="stable")
        codes, starts = np.unique(plan.condition[slots[order]], return_index=True)
        for code, rows in zip(codes.tolist(), np.split(order, starts[1:]), strict=True):
            by_condition.setdefault(code, []).append(_Wanted(each, slots[rows], places[rows]))
    for code, wanting in sorted(by_condition.items()):
        condition, places = (
            benchmark.conditions[code],
            np.unique(np.concatenate([item.places for item in wanting])),
        )
        seeds = seeds_for(benchmark.perturbation.seed or 0, ids[places].tolist(), condition.key)
        perturbed = benchmark.perturb(rows_at(pixels, places), condition, seeds)
        for wanted in wanting:
            own, job = rows_at(perturbed, places.searchsorted(wanted.places)), wanted.feed.job
            if decoded_as(job) is not job.framing:
                resized = each_framed(to_bytes(own).cpu().numpy(), job.framing[0])
                own = torch.from_numpy(resized).to(own.device)
            wanted.add(own, decoded, advance)
