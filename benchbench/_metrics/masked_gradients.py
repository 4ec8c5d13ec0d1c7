"""Checks of an attack's rows for signs that it failed for a reason other than robustness."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from benchbench._benchmarks.builtin.attacks import AutoAttack, Pgd, step_size_at, unit_length
from benchbench._core.errors import option
from benchbench._core.sizes import Size
from benchbench._core.text import counted, eps_text
from benchbench._metrics.base import Outcomes, Scoring
from benchbench._results.rows import Flaw
from benchbench._results.schema import Attack, BenchmarkSetup
from benchbench._stats.intervals import Flags

_SIGN = "Sign of masked gradients:"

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
# How far PGD may stay above AutoAttack, as a share of the images and as a count.
_MAX_SHARE_APART, _MIN_IMAGES_APART = 0.1, 5


def check_attack(scoring: Scoring, attack: Attack, size: Size) -> None:
    """Add a doubt for each sign of masked gradients, and a warning if the steps cannot reach the bound."""
    outcomes, benchmark = scoring.outcomes, scoring.outcomes.benchmark
    is_pgd = isinstance(benchmark, Pgd)
    signs, consequence = list(_flaws(outcomes, attack)), "The constant may be far too low"
    if "top1" in benchmark.metrics:
        signs += _accuracy_does_not_fall(outcomes, attack, size)
        consequence = f"Top-1 may be far too high{'; hold it against autoattack' if is_pgd else ''}"
    scoring.doubt("masked-gradients", *(f"{_SIGN} {sign}. {consequence}." for sign in signs))
    eps = attack.eps[-1]
    if attack.steps * step_size_at(attack, eps) < _NEARLY * eps:
        scoring.warn(
            f"The steps add up to less than eps {eps_text(eps)}, so the search is weaker than that bound "
            f"allows. Raise {option(benchmark.name + '_steps')} or {option(benchmark.name + '_step_size')}."
        )
    if is_pgd:
        _check_against_autoattack(scoring)


def _correct_at(outcomes: Outcomes, eps: float) -> dict[str, bool]:
    """Return whether each source image is still classified correctly at one eps."""
    rows = np.flatnonzero(outcomes.rows["eps"].to_numpy() == eps)
    return {outcomes.source_names[outcomes.source[row]]: bool(outcomes.correct[row]) for row in rows}


def _on_shared_images(first: dict[str, bool], second: dict[str, bool]) -> tuple[Flags, Flags]:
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
    """Yield a sign where top-1 rises with eps beyond chance, or stays level on many images."""
    names = (outcomes.source_names[source] for source in outcomes.source)
    levels = {0.0: dict(zip(names, outcomes.correct_before_attack.tolist(), strict=True))}
    levels |= {eps: _correct_at(outcomes, eps) for eps in attack.eps}
    for lower, higher in pairwise(levels):
        before, after = _on_shared_images(levels[lower], levels[higher])
        lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
        grey_levels = min(_MAX_LEVELS, 255 * (higher - lower) / unit_length(attack.norm, size))
        is_level = gained >= lost and grey_levels * before.sum() >= _MIN_EXPOSURE
        if is_level or gained - lost > 2 * math.sqrt(gained + lost):
            yield (
                f"top-1 does not fall from eps {eps_text(lower)} ({before.mean():.1%}) to eps "
                f"{eps_text(higher)} ({after.mean():.1%})"
            )


def _check_against_autoattack(scoring: Scoring) -> None:
    if not (theirs := scoring.rows_of(AutoAttack.name)):
        return
    pgd, autoattack = scoring.outcomes, theirs.outcomes
    share_files = np.isin(pgd.rows["checksum"], autoattack.rows["checksum"]).any()
    if _threat_model(scoring.setup) != _threat_model(theirs.setup) or not share_files:
        return
    for eps in np.unique(pgd.rows["eps"].to_numpy()).tolist():
        weak, strong = _on_shared_images(_correct_at(pgd, eps), _correct_at(autoattack, eps))
        if weak.sum() - strong.sum() >= max(_MIN_IMAGES_APART, _MAX_SHARE_APART * len(weak)):
            scoring.doubt(
                "masked-gradients",
                f"{_SIGN} at eps {eps_text(eps)}, AutoAttack leaves {strong.mean():.1%} of "
                f"{counted(len(weak), 'image')} and PGD {weak.mean():.1%}. Report AutoAttack's figure.",
            )


def _threat_model(setup: BenchmarkSetup) -> tuple[object, ...]:
    settings = setup.perturbation
    return setup.geometry, settings and settings.source, settings and settings.attack and settings.attack.norm
