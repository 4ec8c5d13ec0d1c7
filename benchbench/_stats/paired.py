"""The comparison of two models, or two groups of them, image by image, which cancels how hard each one is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import bdtr, stdtrit

from benchbench._stats.intervals import Codes, Flags, Floats, Linearised, Z, on_separate_images

CONFIDENCE = 0.95
# Few disagreements make a variance that is too small, and none make it zero. As Bonett and Price
# do, count one more in each direction.
_UNSEEN_DISAGREEMENTS = 2


@dataclass(frozen=True)
class Change:
    """The difference between two models in one metric, with its standard error."""

    first: float
    second: float
    standard_error: float
    sources: int
    span: float
    image_step: float = field(default=0.0, kw_only=True)
    """The most that one source image moves the difference."""

    @property
    def value(self) -> float:
        """The second model's metric minus the first's."""
        return self.second - self.first

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Return Student's confidence interval for the difference."""
        if self.standard_error == 0:
            return self.value, self.value
        quantile = float(stdtrit(self.sources - 1, (1 + confidence) / 2)) if self.sources > 1 else math.inf
        reach = quantile * self.standard_error
        return max(-self.span, self.value - reach), min(self.span, self.value + reach)

    def margin(self, risk: float) -> float:
        """Return how far to one side of the value the true difference may lie, with this risk of more.

        Student's interval misses the images that fail wholly and are too rare to have been drawn. Were the
        difference off by d through those, its variance would be larger by d times `image_step`. So this
        solves for d with that variance, as Wilson's score interval does.
        """
        if self.standard_error == 0:
            return 0.0
        if self.sources < 2:
            return math.inf
        quantile = float(stdtrit(self.sources - 1, 1 - risk))
        unseen = quantile**2 * self.image_step / 2
        return unseen + math.hypot(unseen, quantile * self.standard_error)

    def in_percent(self) -> "Change":
        """Return the change with its fractions converted to percent."""
        first, second, error, span = (
            100 * share for share in (self.first, self.second, self.standard_error, self.span)
        )
        return Change(first, second, error, self.sources, span, image_step=100 * self.image_step)


def change(first: Linearised, second: Linearised, *, is_exact: bool = False) -> Change:
    """Return the paired difference second - first.

    `is_exact` says that both are the same model, which would agree with itself on unseen images too.
    """
    influence = second.influence - first.influence
    unseen, variance = 0 if is_exact else _UNSEEN_DISAGREEMENTS, float(influence @ influence)
    step, image_step = max(first.step, second.step), max(first.largest_step, second.largest_step)
    # More conditions of the same images say nothing about the images that were not drawn.
    error = math.sqrt(max(variance + unseen * step**2, unseen * image_step**2))
    span = max(first.span, second.span)
    found = Change(first.value, second.value, error, first.sources, span, image_step=image_step)
    return _change_of_lowest(found, first.lowest_of, second.lowest_of, is_exact) if first.lowest_of else found


@dataclass(frozen=True)
class LowestChange(Change):
    """The difference between two models' lowest figures, which may be those of different parts.

    Which part is truly the lowest is unknown. The difference is at least the second's lowest part less any
    part of the first, and at most any part of the second less the first's lowest. So each end takes the least
    favourable part for the lowest, and the parts that it may be held against share the risk (Bonferroni).
    """

    of_second: tuple[tuple[Change, ...], ...]
    """For each part of the second model, its change from the same part of the first, and from the lowest."""
    of_first: tuple[tuple[Change, ...], ...]
    """For each part of the first model, the change to the same part of the second, and to the lowest."""

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Return a confidence interval that holds whichever parts are the lowest."""
        each = 1 - (1 - confidence) / len(self.of_first)
        return (
            min(max(item.interval(each)[0] for item in part) for part in self.of_second),
            max(min(item.interval(each)[1] for item in part) for part in self.of_first),
        )

    def margin(self, risk: float) -> float:
        """Return how far below the value the true difference may lie, with this risk of more."""
        each = risk / len(self.of_first)
        return self.value - min(
            max(item.value - item.margin(each) for item in part) for part in self.of_second
        )

    def symmetric(self) -> Change:
        """Return a plain change whose interval takes in this one's, to which other errors can be added."""
        reach = max(abs(end - self.value) for end in self.interval())
        error = max(self.standard_error, reach / Z)
        return Change(self.first, self.second, error, self.sources, self.span, image_step=self.image_step)

    def in_percent(self) -> "LowestChange":
        """Return the change with its fractions converted to percent."""
        of_second, of_first = (
            tuple(tuple(item.in_percent() for item in part) for part in side)
            for side in (self.of_second, self.of_first)
        )
        return LowestChange(**vars(super().in_percent()), of_second=of_second, of_first=of_first)


def _change_of_lowest(
    whole: Change, first: Sequence[Linearised], second: Sequence[Linearised], is_exact: bool
) -> LowestChange:
    same = [change(*both, is_exact=is_exact) for both in zip(first, second, strict=True)]
    before, after = (int(np.argmin([part.value for part in side])) for side in (first, second))

    def between(one: int, other: int) -> Change:
        return same[one] if one == other else change(*on_separate_images(first[one], second[other]))

    return LowestChange(
        **vars(whole),
        of_second=tuple((own, between(before, part)) for part, own in enumerate(same)),
        of_first=tuple((own, between(part, after)) for part, own in enumerate(same)),
    )


def changes_by_group(
    group: Codes, first: Floats, second: Floats, copies: Codes, *, is_exact: bool = False
) -> dict[int, Change]:
    """Return the paired change of a rate within each group, such as a condition.

    For each row, the arrays give its group, 1 where a model is right and 0 elsewhere, and how many copies
    of its image the set has.
    """
    size = np.maximum(np.bincount(group), 1)
    before, after = np.bincount(group, first) / size, np.bincount(group, second) / size
    sources = np.ceil(np.bincount(group, 1 / copies).round(6))
    squares = np.bincount(group, copies * (second - first - (after - before)[group]) ** 2)
    unseen = (0 if is_exact else _UNSEEN_DISAGREEMENTS) * (np.bincount(group, copies) / size) ** 2
    errors = np.sqrt(squares * sources / np.maximum(sources - 1, 1) + unseen) / size
    return {
        code: Change(float(before[code]), float(after[code]), float(errors[code]), int(sources[code]), 1.0)
        for code in np.flatnonzero(sources).tolist()
    }


@dataclass(frozen=True)
class GroupChange(Change):
    """The difference between the means of two groups of models, such as training seeds.

    It varies with the seeds that were trained and with the images that were drawn. The interval counts both,
    and `standard_error` only the images.
    """

    shared_error: float
    """The part of `standard_error` that the spread between seeds does not already contain."""
    seed_errors: tuple[tuple[float, int], ...]
    """For each group of several models, the standard error of its mean and its size."""

    def interval(self, confidence: float = CONFIDENCE) -> tuple[float, float]:
        """Return the confidence interval. It is never narrower than that over the images alone."""
        quantile = (1 + confidence) / 2
        images = float(stdtrit(self.sources - 1, quantile)) if self.sources > 1 else math.inf
        shared = images * self.shared_error if self.shared_error else 0.0
        reach = math.hypot(shared, self._reach_of_seeds(quantile))
        low, high = super().interval(confidence)
        return max(-self.span, min(low, self.value - reach)), min(self.span, max(high, self.value + reach))

    def in_percent(self) -> "GroupChange":
        """Return the change with its fractions converted to percent."""
        seeds = tuple((100 * error, size) for error, size in self.seed_errors)
        return GroupChange(
            **vars(super().in_percent()), shared_error=100 * self.shared_error, seed_errors=seeds
        )

    def _reach_of_seeds(self, quantile: float) -> float:
        variance = sum(error**2 for error, _ in self.seed_errors)
        if variance > 1e-24 and len({size for _, size in self.seed_errors}) == 1:
            freedom = variance**2 / sum(error**4 / (size - 1) for error, size in self.seed_errors)
            return float(stdtrit(freedom, quantile)) * math.sqrt(variance)
        # Welch's interval, above, covers as little as 89% when one group is smaller. Banerjee's always holds.
        return math.hypot(*(float(stdtrit(size - 1, quantile)) * error for error, size in self.seed_errors))


def _mean(members: Sequence[Linearised]) -> Linearised:
    return replace(
        members[0],
        value=float(np.mean([member.value for member in members])),
        influence=np.mean([member.influence for member in members], axis=0),
        step=max(member.step for member in members) / len(members),
        image_step=max(member.image_step for member in members) / len(members),
        span=max(member.span for member in members),
        lowest_of=tuple(map(_mean, zip(*(member.lowest_of for member in members), strict=True))),
    )


def group_change(first: Sequence[Linearised], second: Sequence[Linearised]) -> GroupChange:
    """Return the second group's mean minus the first's. All members' terms are over the same images.

    A group of one is taken as a fixed model, with no spread between seeds.
    """
    means = _mean(first), _mean(second)
    over_images = change(*means)
    if isinstance(over_images, LowestChange):
        over_images = over_images.symmetric()
    variance, seed_errors = over_images.standard_error**2, []
    for members, mean in zip((first, second), means, strict=True):
        if (size := len(members)) > 1:
            spread = float(np.std([member.value for member in members], ddof=1))
            seed_errors.append((spread / math.sqrt(size), size))
            # Seeds also disagree on single images. That is part of both variances, and must count only once.
            squares = sum(float(np.square(member.influence - mean.influence).sum()) for member in members)
            variance -= squares / (size * (size - 1))
    return GroupChange(
        **vars(over_images), shared_error=math.sqrt(max(variance, 0)), seed_errors=tuple(seed_errors)
    )


def has_halved(before: Flags, after: Flags, label: Codes) -> Flags:
    """Return, for each label, whether it kept under half as many correct rows as it had."""
    had, has = (np.bincount(label, side) for side in (before, after))
    return np.asarray(2 * has < had)


def collapsed_classes(before: Flags, after: Flags, label: Codes, source: Codes, risk: float) -> Codes:
    """Return the labels that lost over half of their accuracy, and more images than chance explains.

    That is a sign test over source images. The classes share `risk`, except for those in which too few
    images changed to ever reach their share (Tarone, 1990).
    """
    label_of_source = np.zeros(source.max() + 1, dtype=np.int64)
    label_of_source[source] = label
    gain = np.bincount(source, after) - np.bincount(source, before)
    better, worse = (np.bincount(label_of_source, side).astype(np.int64) for side in (gain > 0, gain < 0))
    least, shares = np.sort(0.5 ** (better + worse)), np.arange(1, len(worse) + 1)
    share = shares[np.argmax(least.searchsorted(risk / shares, side="right") <= shares)]
    is_beyond_chance = bdtr(better, better + worse, 0.5) <= risk / share
    return np.flatnonzero(has_halved(before, after, label) & is_beyond_chance)
