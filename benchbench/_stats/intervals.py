"""One model's means, with 95% intervals that stay valid on few images and near 0 or 1.

Conditions show the same photographs, so their rows are not independent. The unit of sampling is therefore the
source image: the photograph that a row was made from. Byte-identical files are one photograph.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

Floats = NDArray[np.float64]
Codes = NDArray[np.integer]
Flags = NDArray[np.bool_]

UPPER_QUANTILE = 0.975
Z = float(ndtri(UPPER_QUANTILE))
# An image's rows go wrong together, and a small class may happen to hold no hard image. So the variances
# allow for one more image that differs from the rest in this share of its rows.
_UNSEEN_IMAGE = 0.5


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def below(self) -> float:
        """How far the interval reaches below the value."""
        return self.value - self.low

    @property
    def above(self) -> float:
        """How far the interval reaches above the value."""
        return self.high - self.value

    def scaled(self, factor: float) -> "Estimate":
        """Return the estimate multiplied by a positive factor."""
        return Estimate(self.value * factor, self.low * factor, self.high * factor)

    def complement(self) -> "Estimate":
        """Return one minus the estimate, which turns an error into an accuracy."""
        return Estimate(1 - self.value, 1 - self.high, 1 - self.low)


def wilson(share: float, trials: float) -> Estimate:
    """Return a proportion with Wilson's score interval."""
    pull = Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half_width = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    # The bounds hold in exact arithmetic; rounding can break them at 0 and 1.
    return Estimate(
        share, min(share, max(0.0, centre - half_width)), max(share, min(1.0, centre + half_width))
    )


def bounded(share: float, variance: float, sources: int, most_trials: float = math.inf) -> Estimate:
    """Return a proportion of known variance, with Wilson's interval at its effective sample size.

    The method is Korn and Graubard's. `sources` counts the source images, and `most_trials` caps the
    effective sample size.
    """
    share = min(1.0, max(0.0, share))
    spread = share * (1 - share)
    if sources < 2 or variance < 1e-18 or spread == 0:
        # No variation was seen, which does not show that there is none.
        return wilson(share, sources)
    few_sources_penalty = (Z / float(stdtrit(sources - 1, UPPER_QUANTILE))) ** 2
    return wilson(share, min(most_trials, spread / variance * few_sources_penalty))


def difference(first: Estimate, second: Estimate, correlation: float = 0.0) -> Estimate:
    """Return first - second by Newcombe's method, which recovers the variances from the two intervals."""

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(0.0, one**2 + other**2 - 2 * correlation * one * other))

    value = first.value - second.value
    return Estimate(value, value - reach(first.below, second.above), value + reach(first.above, second.below))


def ratio(top: Estimate, bottom: Estimate, correlation: float = 0.0) -> Estimate:
    """Return top / bottom, which needs bottom.low > 0.

    The interval holds every r for which the interval of top - r * bottom contains zero.
    """

    def limit(top_reach: float, bottom_reach: float, side: int) -> float:
        square = bottom.value**2 - bottom_reach**2
        cross = top.value * bottom.value - correlation * top_reach * bottom_reach
        constant = top.value**2 - top_reach**2
        root = math.sqrt(max(0.0, cross**2 - square * constant))
        if side > 0:
            return (cross + root) / square
        # This is the other root, in a form that stays finite when `square` is zero or negative.
        return constant / (cross + root) if constant > 0 else 0.0

    value = top.value / bottom.value
    low, high = limit(top.below, bottom.above, -1), limit(top.above, bottom.below, 1)
    return Estimate(value, min(low, value), max(high, value))


def effective_count(copies: Codes) -> float:
    """Return how many independent images are worth as much as images with these numbers of files (Kish)."""
    return float(copies.sum()) ** 2 / float(np.square(copies, dtype=np.float64).sum())


@dataclass(frozen=True)
class Mean:
    """An estimate that keeps each source image's contribution, so that means can be combined."""

    estimate: Estimate
    influence: Floats
    """Each source image's contribution to the value. The squares sum to its variance."""

    def complement(self) -> "Mean":
        """Return one minus the mean."""
        return Mean(self.estimate.complement(), -self.influence)

    def less(self, other: "Mean", factor: float = 1) -> Estimate:
        """Return this mean minus `factor` times another over the same source images."""
        return difference(self.estimate, other.estimate.scaled(factor), self._correlation(other))

    def over(self, other: "Mean") -> Estimate:
        """Return this mean divided by another over the same source images, which must not be zero."""
        return ratio(self.estimate, other.estimate, self._correlation(other))

    def _correlation(self, other: "Mean") -> float:
        norms = float(np.linalg.norm(self.influence) * np.linalg.norm(other.influence))
        return float(self.influence @ other.influence) / norms if norms > 1e-18 else 0.0


class ConditionMeans:
    """The rate of a yes-or-no outcome under each condition, ready to be averaged.

    `condition` and `source` give each row's condition and source image as numbers from 0, and no pair
    repeats. `shape` is (conditions, source images). `original` maps each source image to the first of its
    byte-identical copies.
    """

    def __init__(
        self,
        outcome: Flags,
        condition: Codes,
        source: Codes,
        shape: tuple[int, int],
        original: Codes | None = None,
    ) -> None:
        from scipy.sparse import csr_array

        self._original = np.arange(shape[1]) if original is None else original
        self.images: Codes = np.bincount(condition, minlength=shape[0])
        self.hits: Codes = np.bincount(condition[outcome], minlength=shape[0])
        self._rates = self.hits / np.maximum(self.images, 1)
        # A lone image has no spread about its condition's rate, so the overall rate is used for it.
        centres = np.where(self.images == 1, self.hits.sum() / max(len(outcome), 1), self._rates)
        pull: Floats = outcome - centres[condition]
        pull /= np.sqrt(np.maximum(self.images * (self.images - 1), 1))[condition]
        # The matrix is sparse because a sampled run shows each image under few of the conditions.
        order = (
            slice(None) if (condition[1:] >= condition[:-1]).all() else np.argsort(condition, kind="stable")
        )
        starts = np.append(0, self.images.cumsum()).astype(np.int32)
        self._influence = csr_array((pull[order], source[order], starts), shape=shape)

    def sources(self, used: Flags) -> int:
        """Return how many source images appear under the `used` conditions, counting every copy."""
        return int(self.copies(used).sum())

    def copies(self, used: Flags) -> Codes:
        """Return the number of copies of each distinct image that appears under the `used` conditions."""
        is_shown = np.full(len(self._original), len(self._original) in self.images[used])
        if not is_shown.all():
            is_shown[self._influence.indices[np.repeat(used, self.images)]] = True
        copies = np.bincount(self._original[is_shown])
        return copies[copies > 0]

    def mean(self, chosen: Flags) -> Mean:
        """Return the mean over the chosen conditions. Each counts equally, however many images it has."""
        return self.weighted_sum(chosen / chosen.sum())

    def weighted_sum(self, weights: Floats) -> Mean:
        """Return the sum of the conditions' rates, each multiplied by its weight."""
        used = weights > 0
        if not self.images[used].all():
            raise ValueError("a condition without images cannot be averaged")
        total = float(weights.sum())
        share = float(weights @ self._rates) / total
        # Taking out a few conditions costs less than multiplying the others by zero.
        terms = weights[used] @ self._influence[used] if used.mean() < 0.25 else weights @ self._influence
        influence = np.bincount(self._original, terms, len(self._original)).astype(float)
        rows, copies = int(self.images[used].sum()), self.copies(used)
        if used.sum() == 1:
            estimate = wilson(share, effective_count(copies))
        else:
            variance = float(influence @ influence) / total**2
            # Stratifying by condition beats as many independent trials, but not by more than a factor of two.
            estimate = bounded(share, variance, len(copies), most_trials=2 * rows)
        return Mean(estimate.scaled(total), influence)


@dataclass(frozen=True)
class Linearised:
    """One model's metric, approximated as a sum of one term for each source image.

    Subtracting two models' terms gives the variance of their difference (the delta method).
    """

    value: float
    influence: Floats
    """Each source image's term. The squares sum to the metric's variance."""
    sources: int
    step: float
    """How far the metric moves if one row changes."""
    span: float
    """The most that two models can differ by."""
    image_step: float = 0.0
    """How far the metric moves if all the rows of one source image change, where that exceeds `step`."""
    lowest_of: tuple["Linearised", ...] = ()
    """If the metric is the lowest of several, each on images of its own: all of them."""

    @property
    def largest_step(self) -> float:
        """The most that one source image moves the metric."""
        return max(self.step, self.image_step)

    @classmethod
    def of(cls, means: ConditionMeans, weights: Floats) -> "Linearised":
        """Linearise a weighted sum of the conditions' rates."""
        mean, used, total = means.weighted_sum(weights), weights > 0, float(weights.sum())
        rows = int(means.images[used].sum())
        return cls.of_shares(mean.estimate.value, mean.influence, means.copies(used), rows, total)

    @classmethod
    def of_shares(
        cls, value: float, influence: Floats, copies: Codes, rows: int, span: float = 1.0
    ) -> "Linearised":
        """Linearise a mean of rows from 0 to `span`. `copies` counts the files of each distinct image."""
        image_step = span / effective_count(copies)
        return cls(value, influence, len(copies), image_step * (int(copies.sum()) / rows), span, image_step)

    def complement(self) -> "Linearised":
        """Return one minus the metric."""
        return replace(self, value=1 - self.value, influence=-self.influence)

    def less(self, other: "Linearised") -> "Linearised":
        """Return this metric minus another of the same model."""
        influence, step = self.influence - other.influence, math.hypot(self.step, other.step)
        span, image_step = self.span + other.span, math.hypot(self.largest_step, other.largest_step)
        return Linearised(self.value - other.value, influence, self.sources, step, span, image_step)

    def over(self, other: "Linearised") -> "Linearised":
        """Return this metric divided by another of the same model."""
        value = self.value / other.value
        influence = (self.influence - value * other.influence) / other.value
        step = math.hypot(self.step, value * other.step) / other.value
        image_step = math.hypot(self.largest_step, value * other.largest_step) / other.value
        return Linearised(value, influence, self.sources, step, self.span / other.value, image_step)


def on_separate_images(first: Linearised, second: Linearised) -> tuple[Linearised, Linearised]:
    """Return two metrics of different sets as terms over the images of both, so that they can be combined."""
    before, after, sources = len(first.influence), len(second.influence), min(first.sources, second.sources)
    return (
        replace(first, influence=np.pad(first.influence, (0, after)), sources=sources),
        replace(second, influence=np.pad(second.influence, (before, 0)), sources=sources),
    )


class ClassAccuracies:
    """The share of correct rows in each class that has rows, and their mean: the balanced accuracy.

    `label` and `source` give each row's class and source image as numbers from 0. `sources` is the number of
    source images, including any that have no row here. `original` is as in `ConditionMeans`.
    The number of images in each class is taken as fixed.
    """

    def __init__(
        self, correct: Flags, label: Codes, source: Codes, sources: int, original: Codes | None = None
    ) -> None:
        label_of_source = np.zeros(sources, dtype=np.int64)
        label_of_source[source] = label
        files = np.bincount(label_of_source[np.bincount(source, minlength=sources) > 0])
        if original is not None:
            # Copies in different classes stay apart.
            key = label_of_source * sources + original
            _, first, copy = np.unique(key, return_index=True, return_inverse=True)
            source = first[copy][source]
        rows, hits = np.bincount(source, minlength=sources), np.bincount(source[correct], minlength=sources)
        self._is_shown = rows > 0
        self._rows, self._hits = rows[self._is_shown], hits[self._is_shown]
        self.labels, self._class, self._distinct = np.unique(
            label_of_source[self._is_shown], return_inverse=True, return_counts=True
        )
        self.images = files[self.labels]
        """Each class's number of source images, counting every copy."""
        self._class_rows = np.bincount(self._class, self._rows)
        self.rates = np.bincount(self._class, self._hits) / self._class_rows

    @cached_property
    def _influence(self) -> Floats:
        """Each source image's term. Within a class, the squares sum to the variance of its accuracy."""
        # A lone image has no spread about its class's accuracy, so it is held against the mean of all.
        centres = np.where(self._distinct == 1, self.rates.mean(), self.rates)
        scale = np.sqrt(self._distinct / np.maximum(self._distinct - 1, 1)) / self._class_rows
        return np.asarray((self._hits - self._rows * centres[self._class]) * scale[self._class])

    @cached_property
    def estimates(self) -> list[Estimate]:
        """Each class's accuracy with its interval, in the order of `labels`."""
        variances = np.bincount(self._class, self._influence**2)
        columns = (item.tolist() for item in (self.rates, variances, self._distinct, self._class_rows))
        return [_class_estimate(*values) for values in zip(*columns, strict=True)]

    @property
    def balanced(self) -> Estimate:
        """The mean of the classes' accuracies."""
        return self.weighted(np.ones(len(self.rates)))

    def weighted(self, weights: Floats) -> Estimate:
        """Return a weighted mean of the classes' accuracies.

        Each side of the interval is the wider of two. Combining the classes' own intervals (Zou and Donner's
        MOVER) holds when a few small classes decide the figure, even if they show no error. Wilson's interval
        at the effective sample size holds when there are many small classes.
        """
        mean, shares = self.linearised_mean(weights), weights / weights.sum()
        below = math.hypot(*(shares * [item.below for item in self.estimates]))
        above = math.hypot(*(shares * [item.above for item in self.estimates]))
        pooled = bounded(value := mean.value, float(mean.influence @ mean.influence), mean.sources)
        return Estimate(value, min(value - below, pooled.low), max(value + above, pooled.high))

    @property
    def linearised(self) -> Linearised:
        """The balanced accuracy in the form that a paired difference takes."""
        return self.linearised_mean(np.ones(len(self.rates)))

    def linearised_mean(self, weights: Floats) -> Linearised:
        """Return a weighted mean of the classes' accuracies, as a paired difference takes it."""
        shares, influence = weights / weights.sum(), np.zeros(len(self._is_shown))
        influence[self._is_shown] = self._influence * shares[self._class]
        step, image_step = float((shares * self._steps).max()), float((shares / self._distinct).max())
        value = float(np.average(self.rates, weights=weights))
        return Linearised(value, influence, len(self._rows), step, 1.0, image_step)

    def linearised_class(self, place: int) -> Linearised:
        """Return the accuracy of the class at this place in `labels`, as a paired difference takes it."""
        influence, step = self._influence[self._class == place], float(self._steps[place])
        return Linearised(float(self.rates[place]), influence, len(influence), step, 1.0, 1 / len(influence))

    @cached_property
    def _steps(self) -> Floats:
        """How far one more disagreement would move each class's accuracy."""
        return np.asarray(np.maximum(1 / self._class_rows, _UNSEEN_IMAGE / self._distinct))


def _class_estimate(rate: float, variance: float, images: int, rows: float) -> Estimate:
    once = wilson(rate, images)
    if rows == images:
        return once
    # An image under several conditions tells at least as much as under one.
    found = bounded(rate, variance + (_UNSEEN_IMAGE / images) ** 2, images, most_trials=rows)
    return Estimate(rate, max(found.low, once.low), min(found.high, once.high))
