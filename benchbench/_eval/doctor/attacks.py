"""Checks that each attack is as strong on a device as on the CPU.

Pixels cannot be compared, because a step follows the gradient's sign, which rounding flips where it is faint.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from benchbench._benchmarks.builtin.attacks.autoattack import AutoAttack
from benchbench._benchmarks.builtin.attacks.base import AttackBenchmark
from benchbench._benchmarks.builtin.attacks.lipschitz import Lipschitz
from benchbench._benchmarks.builtin.attacks.pgd import Pgd
from benchbench._core.errors import BenchbenchError
from benchbench._core.runtime.device import to_unit_floats
from benchbench._eval.doctor.checks import Check, Finding
from benchbench._eval.doctor.inputs import (
    SMALL_SIDE,
    device_model_of,
    made_benchmark,
    made_images,
    seeded_network,
    smooth_network,
)
from benchbench._eval.inference.device_check import CPU
from benchbench._options import AttackName, Norm
from benchbench._perturb.attacks import AttackBatch, log_odds_against
from benchbench._perturb.seeds import seed_for

_IMAGES = 8
# Within this bound AutoAttack's gradients break every image, and its random starts alone do not.
_WIDE_EPS = 0.06


class _Measure(NamedTuple):
    """A figure for an attack's strength, with the share by which two devices' figures may differ."""

    label: str
    compute: Callable[[AttackBatch, Tensor], float]
    """The function that gives the figure from the attacked batch and the clean logits."""
    tolerance: float


class _BoundedBatch(AttackBatch):
    """A batch that raises if an attack oversteps its bound, which would pass for strength."""

    norm: Norm

    def attack_in_turn(self, attacks: Mapping[str, Callable[[list[int]], Tensor]]) -> None:
        super().attack_in_turn({name: partial(self._bounded, perturb) for name, perturb in attacks.items()})

    def _bounded(self, perturb: Callable[[list[int]], Tensor], places: list[int]) -> Tensor:
        attacked = perturb(places)
        change = (attacked.cpu() - self.images.cpu()[places]).flatten(1)
        distance = float(change.norm(2 if self.norm == "l2" else torch.inf, dim=1).max())
        if not distance <= 1.001 * self.eps:
            raise BenchbenchError(f"It moves an image by {distance:.3g}, and eps is {self.eps:.3g}.")
        return attacked


def _gain(batch: AttackBatch, clean: Tensor) -> float:
    return float(
        (log_odds_against(batch.logits, batch.labels) - log_odds_against(clean, batch.labels)).mean()
    )


def _broken(batch: AttackBatch, _: Tensor) -> float:
    return float((batch.logits.argmax(1) != batch.labels).sum())


_GAIN = _Measure("gain in loss", _gain, 0.05)
_CONSTANT = _Measure("constant", lambda batch, _: float(batch.columns["lipschitz"].mean()), 0.05)
_BROKEN = _Measure("number of broken images", _broken, 0.25)


def attack_checks(device: torch.device) -> Iterator[Check]:
    """Yield a check for PGD in each norm, for the Lipschitz constant, and for each part of AutoAttack."""

    def check(name: str, kind: type[AttackBenchmark], measure: _Measure, **settings: Any) -> Check:
        return Check("attack", name, partial(_compare, kind, settings, measure, device))

    for norm in get_args(Norm):
        yield check(f"{Pgd.name}, {norm}", Pgd, _GAIN, norm=norm)
    yield check(Lipschitz.name, Lipschitz, _CONSTANT)
    for name in get_args(AttackName):
        settings = {"attacks": (name,), "eps": (_WIDE_EPS,), "queries": 300}
        yield check(f"{AutoAttack.name}, {name}", AutoAttack, _BROKEN, **settings)


def _compare(
    kind: type[AttackBenchmark], settings: dict[str, Any], measure: _Measure, device: torch.device
) -> Finding:
    benchmark = made_benchmark(kind, SMALL_SIDE, **settings)
    assert isinstance(benchmark, AttackBenchmark)
    try:
        benchmark.check_installed()
    except BenchbenchError as error:
        return Finding("skipped", detail=str(error))
    expected, started = _strength(benchmark, measure, CPU), time.perf_counter()
    found, seconds = _strength(benchmark, measure, device), time.perf_counter() - started
    if not abs(found - expected) < measure.tolerance * expected:
        return Finding(
            "MISMATCH", detail=f"The {measure.label} is {found:.3g}, and {expected:.3g} on the CPU."
        )
    return Finding("ok", _IMAGES / seconds)


def _strength(benchmark: AttackBenchmark, measure: _Measure, device: torch.device) -> float:
    model = device_model_of(seeded_network(smooth_network), "a small CNN", SMALL_SIDE, device)
    images = to_unit_floats(torch.from_numpy(made_images(_IMAGES, SMALL_SIDE)).to(device))
    with model.active():
        clean = model.forward(images)
        batch = _BoundedBatch(
            model=model.forward,
            images=images,
            labels=clean.argmax(1),
            logits=clean.clone(),
            image_ids=list(map(str, range(_IMAGES))),
            eps=benchmark.attack.eps[0],
            seed_for=lambda name: seed_for(0, name, ""),
        )
        batch.norm = benchmark.attack.norm
        benchmark.predict(batch)
        return measure.compute(batch, clean)
