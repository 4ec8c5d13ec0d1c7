"""The training methods. `METHODS` maps a recipe's `method` to its class."""

from benchbench._train.methods.ant import AlternatingAnt, ConditionalAnt
from benchbench._train.methods.pgd import PgdTraining
from benchbench._train.methods.plain import PlainTraining

METHODS: dict[str, type[PlainTraining]] = {
    "plain": PlainTraining,
    "ant": AlternatingAnt,
    "conditional-ant": ConditionalAnt,
    "pgd": PgdTraining,
}
