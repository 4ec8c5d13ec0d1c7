"""Accuracy under AutoAttack (Croce and Hein 2020), a suite of four attacks."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, get_args

from pydantic import Field

from benchbench._benchmarks.builtin.attacks.base import AttackBenchmark, Length, eps_or_usual
from benchbench._benchmarks.builtin.attacks.masked_gradients import warn_of_masking
from benchbench._core.errors import BenchbenchError
from benchbench._core.extras import import_extra
from benchbench._core.notices import warn
from benchbench._options import AttackName, Count, Norm
from benchbench._results.schema import Attack

if TYPE_CHECKING:
    from torch import Tensor

    from benchbench._perturb.attacks import AttackBatch

_STANDARD_ATTACKS = list(get_args(AttackName))
_STANDARD_STEPS, _STANDARD_QUERIES = 100, 5000
_MIN_CLASSES_FOR_DLR = 4
_MIN_PIXELS_FOR_L2_SQUARE = 5


class AutoAttack(AttackBenchmark):
    """A suite in which each attack takes on the images that the ones before it left correct."""

    name, title, short_title = "autoattack", "Accuracy under AutoAttack", "AutoAttack"
    row_checks = (warn_of_masking("Top-1 may be far too high."),)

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
        chosen, classes = self.settings, len(self.shown_classes)
        attacks = [name for name in _STANDARD_ATTACKS if name in (chosen.attacks or _STANDARD_ATTACKS)]
        if "apgd-t" in attacks and classes < _MIN_CLASSES_FOR_DLR:
            problem = f"apgd-t needs {_MIN_CLASSES_FOR_DLR} classes, and there are {classes}"
            if chosen.attacks:
                raise BenchbenchError(f"{problem}. Leave it out of --autoattack-attacks.")
            warn(f"autoattack: {problem}, so this is a custom version without it.")
            attacks.remove("apgd-t")
        if "square" in attacks and chosen.norm == "l2" and size < _MIN_PIXELS_FOR_L2_SQUARE:
            raise BenchbenchError(
                f"Square needs {_MIN_PIXELS_FOR_L2_SQUARE} px under L2. Name the other attacks in "
                "--autoattack-attacks."
            )
        queries = chosen.queries if "square" in attacks else None
        return Attack(
            norm=chosen.norm,
            eps=eps_or_usual(chosen.eps, chosen.norm, size),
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
                classes=len(self.shown_classes),
                queries=self.attack.queries or 0,
            )
            return suite.perturb(name, batch.images[places], batch.labels[places], batch.seed_for(name))

        batch.attack_in_turn({name: partial(perturb, name) for name in self.attack.attacks or ()})
