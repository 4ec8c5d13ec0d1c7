"""The training methods, by the name that a recipe's `method` gives.

To add one, subclass `PlainTraining` and list the class here. Then list its name in `METHOD_FACTS` of
recipe.py, with a table there if it has settings.
"""

from torch import Tensor

from benchbench._perturb.attacks import pgd
from benchbench._train.ant import AlternatingAnt, ConditionalAnt
from benchbench._train.step import PlainTraining


class PgdTraining(PlainTraining):
    """Training on attacked images only (Madry et al., 2018)."""

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Attack the images with the classifier in eval mode, then prepare them as usual."""
        with self.trainer.eval_mode():
            attacked = pgd(self.trainer.logits, images, labels, **dict(self.recipe.pgd))
        return super().inputs(attacked, labels)


METHODS: dict[str, type[PlainTraining]] = {
    "plain": PlainTraining,
    "ant": AlternatingAnt,
    "conditional-ant": ConditionalAnt,
    "pgd": PgdTraining,
}
