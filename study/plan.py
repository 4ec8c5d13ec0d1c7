"""What the study trains: two bases, the trials that chose the settings, and the seeds."""

from dataclasses import dataclass

from benchbench._train.recipe import Recipe
from benchbench._train.recipe_files import load_recipe

EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")


@dataclass(frozen=True)
class Training:
    """A recipe with some settings changed, under a name of its own."""

    name: str
    recipe: str
    settings: tuple[str, ...] = ()

    def loaded(self) -> Recipe:
        """Return the recipe with the settings applied."""
        return load_recipe(self.recipe, list(self.settings))


@dataclass(frozen=True)
class Method:
    """One row of the comparison. Its recipe has the settings of the best of its trials."""

    title: str
    recipe: str
    trials: tuple[Training, ...]

    def with_seed(self, seed: int) -> Training:
        """Return the training of this method's recipe with one seed."""
        return Training(f"{self.loaded().name}-seed-{seed}", self.recipe, (f"seed={seed}",))

    def loaded(self) -> Recipe:
        """Return the method's recipe."""
        return load_recipe(self.recipe)


@dataclass(frozen=True)
class Plan:
    """Every training of a study."""

    architectures: tuple[Training, ...]
    """These are trained from scratch. The fine-tunings start from the one that their recipe names."""
    methods: tuple[Method, ...]
    """The first is the control, which has one trial."""
    ablations: tuple[Training, ...]
    """These are scored like trials, to explain a result, but cannot be chosen."""
    seeds: tuple[int, ...]
    """The trials have seed 0, which is left out so that a lucky trial is not counted as a result."""

    @property
    def trials(self) -> list[Training]:
        """These trainings are scored on the held-out images alone. One that methods share is listed once."""
        candidates = dict.fromkeys(trial for method in self.methods for trial in method.trials)
        return [*candidates, *self.ablations]

    @property
    def seeded(self) -> list[Training]:
        """These trainings are each method's recipe with each seed."""
        return [method.with_seed(seed) for seed in self.seeds for method in self.methods]


def _trial(name: str, *settings: str) -> Training:
    return Training(name, "cifar10-vit-fine-tune", settings)


_SPECKLE = "augment.noise=speckle"
_ANT = "method=ant", "ant.noise=speckle"
_CONDITIONAL = "method=conditional-ant", "ant.noise=speckle"
# This is an eighth of the paper's rate, since 16 experts change the generator about eight times as fast.
_SLOW = "generator_lr=1e-5"
_RESTARTS = "restart_steps=1001", "restart_when=before_epoch"
_WHITENED = "constraint=whitened"
_UNTUNED = _trial("cond-ant-eps-80", *_CONDITIONAL)

STUDY = Plan(
    architectures=(
        Training("cifar10-vit", "cifar10-vit"),
        Training("cifar10-vit-robust", "cifar10-vit-robust"),
    ),
    methods=(
        Method("Plain", "cifar10-vit-fine-tune", (_trial("plain"),)),
        Method(
            "Speckle noise",
            "cifar10-vit-speckle",
            (
                _trial("speckle-whole", _SPECKLE),
                _trial("speckle-half", _SPECKLE, "noise_levels=0.075,0.1,0.175,0.225,0.3"),
                _trial("speckle-quarter", _SPECKLE, "noise_levels=0.0375,0.05,0.0875,0.1125,0.15"),
            ),
        ),
        Method(
            "ANT",
            "cifar10-vit-ant",
            (
                _trial("ant-eps-80", *_ANT),
                _trial("ant-eps-40", *_ANT, "ant.eps=40"),
                _trial("ant-eps-40-restarts", *_ANT, "ant.eps=40", *_RESTARTS),
                _trial("ant-eps-20", *_ANT, "ant.eps=20"),
                _trial("ant-eps-20-slow", *_ANT, "ant.eps=20", _SLOW),
            ),
        ),
        Method(
            "Conditional ANT",
            "cifar10-vit-cond-ant",
            (
                _UNTUNED,
                _trial("cond-ant-eps-40", *_CONDITIONAL, "ant.eps=40"),
                _trial("cond-ant-eps-40-slow", *_CONDITIONAL, "ant.eps=40", _SLOW),
                _trial("cond-ant-eps-20", *_CONDITIONAL, "ant.eps=20"),
                _trial("cond-ant-eps-20-slow", *_CONDITIONAL, "ant.eps=20", _SLOW),
            ),
        ),
        Method("Conditional ANT, untuned", "cifar10-vit-cond-ant-untuned", (_UNTUNED,)),
        Method(
            "Conditional ANT, untuned, whitened (ours)",
            "cifar10-vit-cond-ant-whitened",
            (_trial("whitened-eps-80", *_CONDITIONAL, _WHITENED),),
        ),
    ),
    ablations=(
        # A rate of 0 is refused, and one this small leaves the generator as it began.
        _trial("frozen-eps-80", *_CONDITIONAL, "generator_lr=1e-30"),
        _trial("one-expert-eps-80", *_CONDITIONAL, "experts=1"),
        _trial("whitened-eps-40", *_CONDITIONAL, "ant.eps=40", _WHITENED),
        _trial("whitened-eps-20", *_CONDITIONAL, "ant.eps=20", _WHITENED),
    ),
    seeds=(1, 2, 3),
)
