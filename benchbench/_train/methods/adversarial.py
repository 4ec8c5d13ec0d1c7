"""PGD adversarial training: the classifier sees attacked images alone."""

from torch import Tensor

from benchbench._perturb.attacks.pgd import pgd
from benchbench._train.learner import Learner
from benchbench._train.methods.plain import Plain
from benchbench._train.schedule import Schedule


class Adversarial(Plain):
    def __init__(self, learner: Learner, schedule: Schedule) -> None:
        super().__init__(learner, schedule)
        self._attack = schedule.recipe.pgd

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        attack = self._attack
        with self.learner.judging():
            attacked = pgd(
                self.learner.logits,
                images,
                labels,
                eps=attack.eps,
                steps=attack.steps,
                step_size=attack.step_size,
            )
        return super().inputs(attacked, labels)
