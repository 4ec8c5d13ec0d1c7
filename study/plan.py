"""What the study trains: the base, the trials that chose the settings, the seeds, and two side results."""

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

    base: Training
    """The model that every fine-tuning starts from."""
    methods: tuple[Method, ...]
    """The first is the control."""
    contrasts: dict[str, tuple[str, ...]]
    """Further comparisons by file name, each of some methods' titles with the first of them."""
    seeds: tuple[int, ...]
    """The trials have seed 0, which is left out so that a lucky trial is not counted as a result."""
    hardened: Training
    """The fine-tuning against attacks, which is compared with the base under attack."""
    architectures: tuple[Training, ...]
    """These are trained from scratch, and compared with each other."""

    @property
    def trials(self) -> list[Training]:
        """These trainings are scored on the held-out images alone."""
        return [trial for method in self.methods for trial in method.trials]

    @property
    def seeded(self) -> list[Training]:
        """These trainings are each method's recipe with each seed."""
        return [method.with_seed(seed) for seed in self.seeds for method in self.methods]

    @property
    def tested(self) -> list[Training]:
        """These trainings are scored on the test images, and go on the leaderboard."""
        return [self.base, *self.seeded, self.hardened, *self.architectures]


def _shipped(name: str) -> Training:
    return Training(name, name)


def _trial(name: str, *settings: str) -> Training:
    return Training(name, "cifar10-fine-tune", settings)


_NOISE, _ANT, _CONDITIONAL = "augment.noise=gaussian", "method=ant", "method=conditional-ant"
_PRIME, _AUGMIX = "prime=cifar", "augmix=augmix-m5-w3-d2"
# This is an eighth of the paper's rate, since 16 experts change the generator about eight times as fast.
_SLOW = "generator_lr=1e-5"
_OURS = "Ours: AugMix + cond. ANT"

STUDY = Plan(
    base=_shipped("cifar10-plain"),
    methods=(
        Method("Control", "cifar10-fine-tune", (_trial("control"),)),
        Method(
            "Gaussian noise",
            "cifar10-noise",
            (
                _trial("noise-to-0.1", _NOISE, "noise_levels=0.04,0.06,0.08,0.1"),
                _trial("noise-to-0.2", _NOISE, "noise_levels=0.08,0.12,0.16,0.2"),
                _trial("noise-to-0.3", _NOISE, "noise_levels=0.12,0.18,0.24,0.3"),
            ),
        ),
        Method(
            "ANT",
            "cifar10-ant",
            (_trial("ant-eps-30", _ANT, "ant.eps=30"), _trial("ant-eps-50", _ANT, "ant.eps=50")),
        ),
        Method(
            "Conditional ANT",
            "cifar10-cond-ant",
            (
                _trial("cond-ant-eps-30", _CONDITIONAL, "ant.eps=30"),
                _trial("cond-ant-eps-50", _CONDITIONAL, "ant.eps=50"),
                _trial("cond-ant-eps-30-slow", _CONDITIONAL, "ant.eps=30", _SLOW),
                _trial("cond-ant-eps-50-slow", _CONDITIONAL, "ant.eps=50", _SLOW),
                _trial("cond-ant-eps-70-slow", _CONDITIONAL, "ant.eps=70", _SLOW),
                _trial(
                    "cond-ant-eps-50-slow-speckle", _CONDITIONAL, "ant.eps=50", _SLOW, "ant.noise=speckle"
                ),
                _trial("cond-ant-eps-50-slow-3x3", _CONDITIONAL, "ant.eps=50", _SLOW, "kernel=3"),
            ),
        ),
        Method("AugMix", "cifar10-augmix", (_trial("augmix", _AUGMIX),)),
        Method("PRIME", "cifar10-prime", (_trial("prime", _PRIME),)),
        Method(
            _OURS,
            "cifar10-augmix-cond-ant",
            (
                _trial("prime-cond-ant-eps-20", _PRIME, _CONDITIONAL, "ant.eps=20"),
                _trial("prime-cond-ant-eps-30-slow", _PRIME, _CONDITIONAL, "ant.eps=30", _SLOW),
                _trial("augmix-cond-ant-eps-30", _AUGMIX, _CONDITIONAL, "ant.eps=30"),
                _trial("augmix-cond-ant-eps-40-slow", _AUGMIX, _CONDITIONAL, "ant.eps=40", _SLOW),
            ),
        ),
    ),
    contrasts={
        "against-noise": ("Gaussian noise", "ANT", "Conditional ANT"),
        "against-ant": ("ANT", "Conditional ANT"),
        "against-prime": ("PRIME", _OURS),
    },
    seeds=(1, 2, 3),
    hardened=_shipped("cifar10-pgd"),
    architectures=(_shipped("cifar10-vit"), _shipped("cifar10-vit-robust")),
)
