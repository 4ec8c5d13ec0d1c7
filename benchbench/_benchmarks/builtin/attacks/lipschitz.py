"""An estimate of the local Lipschitz constant: how fast the logits can change near an image."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchbench._benchmarks.builtin.attacks.base import DEFAULT_STEPS, MAX_SMALL_SIZE, AttackBenchmark, Length
from benchbench._benchmarks.builtin.attacks.masked_gradients import check_steps, warn_of_masking
from benchbench._options import Count
from benchbench._results.schema import Attack

if TYPE_CHECKING:
    from benchbench._perturb.attacks import AttackBatch

# For small images and for large ones.
_USUAL_EPS = (0.031, 0.005)


class Lipschitz(AttackBenchmark):
    """A search for the steepest change around each image, averaged over the images."""

    name, title = "lipschitz", "Local Lipschitz constant"
    metrics = ("lipschitz", "clean_top1")
    row_checks = (warn_of_masking("The constant may be far too low."), check_steps)
    caveat = (
        "The Lipschitz constant is no percentage: it is a lower bound that grows with the scale of "
        "the logits."
    )

    @dataclass(frozen=True)
    class Settings:
        """The search for the steepest slope, which the --lipschitz flags set."""

        eps: Length | None = None
        """L-infinity radius to search. Default: 0.005, or 0.031 up to 64 px."""
        steps: Count = DEFAULT_STEPS
        """Gradient steps. Default: 10."""
        step_size: Length = 0.003
        """Length of each step. Default: 0.003."""
        images: Count | None = None
        """Most images for the Lipschitz constant. Default: all."""

    def choose_attack(self, size: int) -> Attack:
        chosen = self.settings
        eps = chosen.eps or _USUAL_EPS[size > MAX_SMALL_SIZE]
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
