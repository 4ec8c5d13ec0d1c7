"""The benchmarks that use the model's gradients to search for the worst perturbation of each image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, get_args

from pydantic import BeforeValidator, Field, FiniteFloat

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.geometry import MAX_SMALL_SIDE
from benchbench._benchmarks.outputs import Scorer
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.extras import import_extra
from benchbench._core.notices import warn
from benchbench._core.sizes import Size, area, equal_side, size_text
from benchbench._core.text import read_eps
from benchbench._options import AttackName, Count, Norm
from benchbench._results.schema import Attack

if TYPE_CHECKING:
    from torch import Tensor

    from benchbench._perturb.attacks import AttackBatch


NORM_NAMES = {"linf": "L-inf", "l2": "L2"}
_DEFAULT_STEPS = 10
# For small images and for large ones: the usual bounds on CIFAR-10 and on ImageNet.
_USUAL_EPS = {"linf": (8 / 255, 4 / 255), "l2": (0.5, 3.0)}
_USUAL_LIPSCHITZ_EPS = (0.031, 0.005)
# Madry et al.: enough to cross the ball from any start, with some to spare.
_PATH_IN_EPS = 2.5

_STANDARD_ATTACKS = list(get_args(AttackName))
_STANDARD_STEPS, _STANDARD_QUERIES = 100, 5000
_MIN_CLASSES_FOR_DLR = 4
_MIN_PIXELS_FOR_L2_SQUARE = 5

_READ_FRACTION = BeforeValidator(lambda value: read_eps(value) if isinstance(value, str) else value)
Bound = Annotated[FiniteFloat, Field(ge=0), _READ_FRACTION]
Length = Annotated[FiniteFloat, Field(gt=0), _READ_FRACTION]


class AttackBenchmark(ComputedBenchmark):
    """A benchmark with one condition for each eps, whose perturbations depend on the model."""

    metrics: ClassVar[Sequence[str]] = ("top1", "balanced_accuracy", "clean_top1")
    _preposition = "on"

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
        if len(self.class_map.labels) < 2:
            raise BenchbenchError(
                f"{self.name} needs two classes or more. List them all with {option('classes', 'FILE')}."
            )
        attack = self.choose_attack(equal_side(size))
        _check_units(f"{self.name}_eps", attack.eps[-1], attack.norm, size)
        _check_units(f"{self.name}_step_size", attack.step_size or 0, attack.norm, size)
        return {"seed": seed, "attack": attack}

    def list_conditions(self) -> list[Condition]:
        return [Condition(eps=eps) for eps in self.attack.eps] if self.perturbation.attack else []

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        """Return the pixels unchanged, because `predict` perturbs them for each model."""
        return pixels


def _eps_or_usual(given: Sequence[float] | None, norm: Norm, size: int) -> list[float]:
    """Return the bounds in ascending order, or the usual one for this norm and input size."""
    return sorted(set(given or [_USUAL_EPS[norm][size > MAX_SMALL_SIDE]]))


def step_size_at(attack: Attack, eps: float) -> float:
    """Return the length of each step within one bound."""
    return attack.step_size or _PATH_IN_EPS * eps / attack.steps


def unit_length(norm: Norm, size: Size) -> float:
    """Return the norm of a change by 1 in every pixel."""
    return 1.0 if norm == "linf" else math.sqrt(3 * area(size))


def _check_units(keyword: str, value: float, norm: Norm, size: Size) -> None:
    # Half the way from black to white turns any image grey. Under L-infinity, only 1 and up is surely a slip.
    if value >= (1 if norm == "linf" else unit_length(norm, size) / 2):
        raise BenchbenchError(
            f"{option(keyword, int(value) if value % 1 == 0 else value)} looks like 0..255 units: under "
            f"{NORM_NAMES[norm]} it could erase any {size_text(size)} px image. Pixels are on a 0..1 scale "
            f"here, so write {value:g}/255."
        )


class Pgd(AttackBenchmark):
    """Projected gradient descent (Madry et al. 2018), once for each image, from a random start."""

    name, title = "pgd", "Accuracy under PGD"
    scorer = Scorer(needs=("autoattack",), may_score_near_chance=True)

    @dataclass(frozen=True)
    class Settings:
        """The attack's bounds and steps, which the --pgd flags set."""

        eps: Annotated[tuple[Bound, ...], Field(min_length=1)] | None = None
        """Bounds on the change of 0..1 pixels. Default: 4/255, or 8/255 up to 64 px; for l2, 3 or 0.5."""
        norm: Norm = "linf"
        """Norm that eps bounds: linf or l2. Default: linf."""
        steps: Count = _DEFAULT_STEPS
        """Gradient steps. Default: 10."""
        step_size: Length | None = None
        """Length of each step. Default: 2.5 x eps / steps."""
        images: Count | None = None
        """Most images for PGD. Default: all."""

    def choose_attack(self, size: int) -> Attack:
        chosen = self.settings
        eps = _eps_or_usual(chosen.eps, chosen.norm, size)
        return Attack(norm=chosen.norm, eps=eps, steps=chosen.steps, step_size=chosen.step_size)

    def predict(self, batch: "AttackBatch") -> None:
        from benchbench._perturb.attacks import draw_from_ball, pgd

        attack, eps = self.attack, batch.eps

        def perturb(places: list[int]) -> "Tensor":
            images, template = batch.images[places], batch.images[:1].cpu()
            offsets = batch.draw(places, lambda source: draw_from_ball(template, attack.norm, source))
            return pgd(
                batch.model,
                images,
                batch.labels[places],
                eps=eps,
                steps=attack.steps,
                step_size=step_size_at(attack, eps),
                norm=attack.norm,
                start=images + eps * offsets,
            )

        batch.attack_in_turn({self.name: perturb})


class AutoAttack(AttackBenchmark):
    """The four attacks of Croce and Hein (2020). Each takes on the images that are still correct."""

    name, title = "autoattack", "Accuracy under AutoAttack"

    @dataclass(frozen=True)
    class Settings:
        """AutoAttack's bounds and parts, which the --autoattack flags set."""

        eps: Annotated[tuple[Length, ...], Field(min_length=1)] | None = None
        """Bounds on the change of 0..1 pixels, with the same default as --pgd-eps."""
        norm: Norm = "linf"
        """Norm that eps bounds: linf or l2. Default: linf."""
        attacks: Annotated[tuple[AttackName, ...], Field(min_length=1)] | None = None
        """Some of apgd-ce, apgd-t, fab-t and square, for a custom version. Default: all four."""
        queries: Count = _STANDARD_QUERIES
        """Queries that Square may spend, for a custom version. Default: 5,000."""
        images: Count | None = None
        """Most images for AutoAttack. Default: all."""

    def check_installed(self) -> None:
        import_extra("pyautoattack", "autoattack", self.name)

    def choose_attack(self, size: int) -> Attack:
        chosen, classes = self.settings, len(self.class_map.shown)
        attacks = [name for name in _STANDARD_ATTACKS if name in (chosen.attacks or _STANDARD_ATTACKS)]
        if "apgd-t" in attacks and classes < _MIN_CLASSES_FOR_DLR:
            problem = f"apgd-t needs {_MIN_CLASSES_FOR_DLR} classes, and there are {classes}"
            if chosen.attacks:
                raise BenchbenchError(f"{problem}. Leave it out of {option('autoattack_attacks')}.")
            warn(f"autoattack: {problem}, so this is a custom version without it.")
            attacks.remove("apgd-t")
        if "square" in attacks and chosen.norm == "l2" and size < _MIN_PIXELS_FOR_L2_SQUARE:
            raise BenchbenchError(
                f"Square needs {_MIN_PIXELS_FOR_L2_SQUARE} px under L2. Name the other attacks in "
                f"{option('autoattack_attacks')}."
            )
        queries = chosen.queries if "square" in attacks else None
        return Attack(
            norm=chosen.norm,
            eps=_eps_or_usual(chosen.eps, chosen.norm, size),
            steps=_STANDARD_STEPS,
            version="standard" if (attacks, queries) == (_STANDARD_ATTACKS, _STANDARD_QUERIES) else "custom",
            attacks=attacks,
            queries=queries,
        )

    def predict(self, batch: "AttackBatch") -> None:
        from benchbench._perturb.autoattack import AutoAttackSuite

        def perturb(name: str, places: list[int]) -> "Tensor":
            suite = AutoAttackSuite(
                batch.model,
                batch.images.device,
                norm=self.attack.norm,
                eps=batch.eps,
                classes=len(self.class_map.shown),
                queries=self.attack.queries or 0,
            )
            return suite.perturb(name, batch.images[places], batch.labels[places], batch.seed_for(name))

        batch.attack_in_turn({name: partial(perturb, name) for name in self.attack.attacks or ()})


class Lipschitz(AttackBenchmark):
    """The local Lipschitz constant: the steepest change of the logits that is found near each image."""

    name, title = "lipschitz", "Local Lipschitz constant"
    metrics = ("lipschitz", "clean_top1")

    @dataclass(frozen=True)
    class Settings:
        """The search for the steepest slope, which the --lipschitz flags set."""

        eps: Length | None = None
        """L-infinity radius to search. Default: 0.005, or 0.031 up to 64 px."""
        steps: Count = _DEFAULT_STEPS
        """Gradient steps. Default: 10."""
        step_size: Length = 0.003
        """Length of each step. Default: 0.003."""
        images: Count | None = None
        """Most images for the Lipschitz constant. Default: all."""

    def choose_attack(self, size: int) -> Attack:
        chosen = self.settings
        eps = chosen.eps or _USUAL_LIPSCHITZ_EPS[size > MAX_SMALL_SIDE]
        return Attack(norm="linf", eps=[eps], steps=chosen.steps, step_size=chosen.step_size)

    def predict(self, batch: "AttackBatch") -> None:
        from benchbench._perturb.attacks import local_lipschitz

        every, attack = list(range(len(batch.images))), self.attack
        noise = batch.draw_normal(every)
        constants = local_lipschitz(
            batch.model,
            batch.images,
            noise,
            eps=batch.eps,
            steps=attack.steps,
            step_size=attack.step_size or 0,
        )
        batch.columns["lipschitz"] = constants.cpu().numpy()
        batch.check_gradients(every)
