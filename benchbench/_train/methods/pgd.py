"""PGD adversarial training (Madry et al., 2018)."""

from torch import Tensor

from benchbench._perturb.attacks.pgd import pgd
from benchbench._train.methods.plain import PlainTraining
from benchbench._train.schedule import Schedule
from benchbench._train.trainer import Trainer


class PgdTraining(PlainTraining):
    """Training of the classifier on attacked images only."""

    def __init__(self, trainer: Trainer, schedule: Schedule) -> None:
        super().__init__(trainer, schedule)
        self._attack = schedule.recipe.pgd

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Attack the images with the classifier in eval mode, then prepare them as usual."""
        attack = self._attack
        with self.trainer.eval_mode():
            attacked = pgd(
                self.trainer.logits,
                images,
                labels,
                eps=attack.eps,
                steps=attack.steps,
                step_size=attack.step_size,
            )
        return super().inputs(attacked, labels)
