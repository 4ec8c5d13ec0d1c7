"""Accuracy under projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from benchbench._benchmarks.builtin.attacks.autoattack import AutoAttack
from benchbench._benchmarks.builtin.attacks.base import (
    DEFAULT_STEPS,
    AttackBenchmark,
    Bound,
    Length,
    eps_or_usual,
    step_size_at,
)
from benchbench._benchmarks.builtin.attacks.masked_gradients import (
    SIGN,
    check_steps,
    compare_on_shared,
    correct_at,
    warn_of_masking,
)
from benchbench._core.text import counted, eps_text
from benchbench._metrics.outcomes import Scoring
from benchbench._options import Count, Norm
from benchbench._results.schema import Attack, BenchmarkSetup

if TYPE_CHECKING:
    from torch import Tensor

    from benchbench._perturb.attacks import AttackBatch

# How far PGD may stay above AutoAttack, as a share of the images and as a count.
_MAX_SHARE_APART, _MIN_IMAGES_APART = 0.1, 5


def _threat_model(setup: BenchmarkSetup) -> tuple[object, ...]:
    settings = setup.perturbation
    return setup.geometry, settings and settings.source, settings and settings.attack and settings.attack.norm


def _check_against_autoattack(scoring: Scoring) -> None:
    if not (theirs := scoring.rows_of(AutoAttack.name)):
        return
    pgd, autoattack = scoring.outcomes, theirs.outcomes
    share_files = np.isin(pgd.rows["checksum"], autoattack.rows["checksum"]).any()
    if _threat_model(scoring.setup) != _threat_model(theirs.setup) or not share_files:
        return
    for eps in np.unique(pgd.rows["eps"].to_numpy()).tolist():
        weak, strong = compare_on_shared(correct_at(pgd, eps), correct_at(autoattack, eps))
        if weak.sum() - strong.sum() >= max(_MIN_IMAGES_APART, _MAX_SHARE_APART * len(weak)):
            scoring.doubt(
                "masked-gradients",
                f"{SIGN} at eps {eps_text(eps)}, AutoAttack leaves {strong.mean():.1%} of "
                f"{counted(len(weak), 'image')} and PGD {weak.mean():.1%}. Report AutoAttack's figure.",
            )


class Pgd(AttackBenchmark):
    """One attack on each image, from a random start within the bound."""

    name, title, short_title = "pgd", "Accuracy under PGD", "PGD"
    needs = (AutoAttack.name,)
    row_checks = (
        warn_of_masking("Top-1 may be far too high; hold it against autoattack."),
        check_steps,
        _check_against_autoattack,
    )

    @dataclass(frozen=True)
    class Settings:
        """The attack's bounds and steps, which the --pgd flags set."""

        eps: Annotated[tuple[Bound, ...], Field(min_length=1)] | None = None
        """Bounds on the change of 0..1 pixels. Default: 4/255, or 8/255 up to 64 px; for l2, 3 or 0.5."""
        norm: Norm = "linf"
        """Norm that eps bounds: linf or l2. Default: linf."""
        steps: Count = DEFAULT_STEPS
        """Gradient steps. Default: 10."""
        step_size: Length | None = None
        """Length of each step. Default: 2.5 x eps / steps."""
        images: Count | None = None
        """Most images for PGD. Default: all."""

    def choose_attack(self, size: int) -> Attack:
        chosen = self.settings
        eps = eps_or_usual(chosen.eps, chosen.norm, size)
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
