"""The methods by the names that recipes give them."""

from benchbench._train.methods.adversarial import Adversarial
from benchbench._train.methods.ant import AlternatingAnt
from benchbench._train.methods.conditional import ConditionalAnt
from benchbench._train.methods.plain import Plain

METHODS: dict[str, type[Plain]] = {
    "plain": Plain,
    "ant": AlternatingAnt,
    "conditional-ant": ConditionalAnt,
    "pgd": Adversarial,
}
