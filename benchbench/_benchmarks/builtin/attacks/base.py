"""The shared parts of the three gradient-based benchmarks."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BeforeValidator, Field, FiniteFloat

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.display import (
    NORM_NAMES,
    Curve,
    DetailTable,
    Plot,
    Row,
    condition_row,
    describe_settings,
    top1_of,
)
from benchbench._core.errors import BenchbenchError
from benchbench._core.sizes import Size, area, equal_side, size_text
from benchbench._core.text import eps_text, read_eps
from benchbench._options import Norm
from benchbench._results.schema import Attack, BenchmarkResult

if TYPE_CHECKING:
    from torch import Tensor

    from benchbench._perturb.attacks import AttackBatch

DEFAULT_STEPS = 10
MAX_SMALL_SIZE = 64
# For small images and for large ones: the usual bounds on CIFAR-10 and on ImageNet.
_USUAL_EPS = {"linf": (8 / 255, 4 / 255), "l2": (0.5, 3.0)}
# Madry et al.: enough to cross the ball from any start, with some to spare.
_PATH_IN_EPS = 2.5

_READ_FRACTION = BeforeValidator(lambda value: read_eps(value) if isinstance(value, str) else value)
Bound = Annotated[FiniteFloat, Field(ge=0), _READ_FRACTION]
Length = Annotated[FiniteFloat, Field(gt=0), _READ_FRACTION]


class AttackBenchmark(ComputedBenchmark):
    """A benchmark with one condition for each eps, whose perturbations depend on the model."""

    metrics: ClassVar[Sequence[str]] = ("top1", "balanced_accuracy", "clean_top1")
    needs_gradients = True
    resembles = "attacks"

    def choose_attack(self, size: int) -> Attack:
        """Return the attack that the settings ask for, with the defaults for this input size."""
        raise NotImplementedError

    def predict(self, batch: "AttackBatch") -> None:
        """Attack one batch, and leave the logits and columns of its rows in it."""
        raise NotImplementedError

    @property
    def attack(self) -> Attack:
        """The attack's settings, which are known once `for_model` has run."""
        assert self.perturbation.attack
        return self.perturbation.attack

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        if len(self.classes) < 2:
            raise BenchbenchError(
                f"{self.name} needs two classes or more. List them all with --classes FILE."
            )
        attack = self.choose_attack(equal_side(size))
        _check_units(f"--{self.name}-eps", attack.eps[-1], attack.norm, size)
        _check_units(f"--{self.name}-step-size", attack.step_size or 0, attack.norm, size)
        return {"seed": seed, "attack": attack}

    def list_conditions(self) -> list[Condition]:
        return [Condition(eps=eps) for eps in self.attack.eps] if self.perturbation.attack else []

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        """Return the pixels unchanged, because `predict` perturbs them for each model."""
        return pixels

    def meaning(self, result: BenchmarkResult) -> str:
        """Return a sentence that says what its main figure is."""
        mean = f", as a mean over the {count} eps" if (count := len(result.conditions)) > 1 else ""
        return self.caveat or f"Top-1 counts the images that are right both clean and attacked{mean}."

    def notes(self, result: BenchmarkResult) -> list[str]:
        return [f"{self.meaning(result)} Run at {describe_settings(result)}."]

    def table(self, result: BenchmarkResult) -> DetailTable | None:
        rows = [([eps_text(item.eps or 0), f"{item.images:,}"], top1_of(item)) for item in result.conditions]
        return DetailTable(" by eps", ["eps", "Images", "Top-1"], rows) if rows[1:] else None

    def plot(self, result: BenchmarkResult) -> Plot | None:
        rows: list[Row] = [
            {"eps": item.eps or 0.0, **condition_row(item, "top1")} for item in result.conditions
        ]
        return Curve(rows, "eps", "eps", y_label="Robust top-1", tick_text=eps_text) if rows[1:] else None


def eps_or_usual(given: Sequence[float] | None, norm: Norm, size: int) -> list[float]:
    """Return the bounds in ascending order, or the usual one for this norm and input size."""
    return sorted(set(given or [_USUAL_EPS[norm][size > MAX_SMALL_SIZE]]))


def step_size_at(attack: Attack, eps: float) -> float:
    """Return the length of each step within one bound."""
    return attack.step_size or _PATH_IN_EPS * eps / attack.steps


def unit_length(norm: Norm, size: Size) -> float:
    """Return the norm of a change by 1 in every pixel."""
    return 1.0 if norm == "linf" else math.sqrt(3 * area(size))


def _check_units(flag: str, value: float, norm: Norm, size: Size) -> None:
    # Half the way from black to white turns any image grey. Under L-infinity, only 1 and up is surely a slip.
    if value >= (1 if norm == "linf" else unit_length(norm, size) / 2):
        raise BenchbenchError(
            f"{flag} {value:g} looks like 0..255 units: under {NORM_NAMES[norm]} it could erase any "
            f"{size_text(size)} px image. Pixels are on a 0..1 scale here, so write {value:g}/255."
        )
