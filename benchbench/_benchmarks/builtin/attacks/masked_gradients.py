"""Checks of an attack's rows for signs that it failed for a reason other than robustness."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from benchbench._benchmarks.builtin.attacks.base import step_size_at, unit_length
from benchbench._core.sizes import Size
from benchbench._core.text import counted, eps_text
from benchbench._metrics.outcomes import Outcomes, Scoring
from benchbench._results.rows import Flaw
from benchbench._results.schema import Attack
from benchbench._stats.intervals import Flags

SIGN = "Sign of masked gradients:"

_FLAWS = {
    Flaw.RANDOM_OUTPUTS: "the model gives other outputs each time for",
    Flaw.NON_FINITE_GRADIENT: "the gradient is NaN or infinite for",
    Flaw.ZERO_GRADIENT: "the gradient is zero for",
    Flaw.SURVIVES_ANY_EPS: "PGD fails even with no bound on eps for",
}
_BY_SQUARE = "Square, which uses no gradients, succeeds where the other attacks fail for"
# As a share of the images. AutoAttack holds Square to the same one.
_NEGLIGIBLE = 0.002
# Images times grey levels of eps. If each level breaks 3% of the images, none break one time in 400.
_MIN_EXPOSURE, _MAX_LEVELS = 200, 8
_NEARLY = 0.9


def _attack(scoring: Scoring) -> Attack:
    settings = scoring.setup.perturbation
    assert settings
    assert settings.attack
    return settings.attack


def warn_of_masking(consequence: str) -> Callable[[Scoring], None]:
    """Return a check that reports each sign of masked gradients, followed by what it means for the figure."""

    def check(scoring: Scoring) -> None:
        outcomes, attack = scoring.outcomes, _attack(scoring)
        signs = list(_flaws(outcomes, attack))
        if "top1" in outcomes.benchmark.metrics:
            size = scoring.setup.perturbation and scoring.setup.perturbation.size
            signs += _accuracy_does_not_fall(outcomes, attack, size or 1)
        scoring.doubt("masked-gradients", *(f"{SIGN} {sign}. {consequence}" for sign in signs))

    return check


def check_steps(scoring: Scoring) -> None:
    """Warn if the steps are too short to reach the bound."""
    attack, name = _attack(scoring), scoring.outcomes.benchmark.name
    if attack.steps * step_size_at(attack, attack.eps[-1]) < _NEARLY * attack.eps[-1]:
        scoring.warn(
            f"The steps add up to less than eps {eps_text(attack.eps[-1])}, so the search is weaker than "
            f"that bound allows. Raise --{name}-steps or --{name}-step-size."
        )


def correct_at(outcomes: Outcomes, eps: float) -> dict[str, bool]:
    """Return whether each source image is still classified correctly at one eps."""
    rows = np.flatnonzero(outcomes.rows["eps"].to_numpy() == eps)
    return {outcomes.source_names[outcomes.source[row]]: bool(outcomes.correct[row]) for row in rows}


def compare_on_shared(first: dict[str, bool], second: dict[str, bool]) -> tuple[Flags, Flags]:
    """Return both sides' outcomes on the images that both have, in one order."""
    shared = sorted(first.keys() & second.keys())
    return np.array([first[name] for name in shared], bool), np.array([second[name] for name in shared], bool)


def _flaws(outcomes: Outcomes, attack: Attack) -> Iterator[str]:
    images = len(outcomes.source_names)
    found = {text: outcomes.where("flaw", flaw) for flaw, text in _FLAWS.items()}
    if attack.attacks != ["square"]:
        found[_BY_SQUARE] = outcomes.where("broken_by", "square")
    for text, rows in found.items():
        if (count := len(np.unique(outcomes.source[rows]))) > _NEGLIGIBLE * images:
            yield f"{text} {count:,} of {counted(images, 'image')}"


def _accuracy_does_not_fall(outcomes: Outcomes, attack: Attack, size: Size) -> Iterator[str]:
    """Either it rises by more than chance, or it stays level where some of many images should have gone."""
    names = (outcomes.source_names[source] for source in outcomes.source)
    levels = {0.0: dict(zip(names, outcomes.correct_before_attack.tolist(), strict=True))}
    levels |= {eps: correct_at(outcomes, eps) for eps in attack.eps}
    for lower, higher in pairwise(levels):
        before, after = compare_on_shared(levels[lower], levels[higher])
        lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
        grey_levels = min(_MAX_LEVELS, 255 * (higher - lower) / unit_length(attack.norm, size))
        is_level = gained >= lost and grey_levels * before.sum() >= _MIN_EXPOSURE
        if is_level or gained - lost > 2 * math.sqrt(gained + lost):
            yield (
                f"top-1 does not fall from eps {eps_text(lower)} ({before.mean():.1%}) to eps "
                f"{eps_text(higher)} ({after.mean():.1%})"
            )
