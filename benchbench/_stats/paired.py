"""The comparison of two models image by image, which cancels out how hard each image is."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import stdtrit

from benchbench._stats.intervals import Codes, ConditionMeans, Floats, by_original, effective_count

CONFIDENCE = 0.95
# Few disagreements make a variance that is too small, and none make it zero. As Bonett and Price
# do, count one more in each direction.
_UNSEEN_DISAGREEMENTS = 2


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

    @classmethod
    def of_values(cls, values: Floats, original: Codes | None = None) -> "Linearised":
        """Linearise the mean of one unbounded value for each image."""
        mean, count = float(values.mean()), len(values)
        original = np.arange(count) if original is None else original
        influence = by_original(original, (values - mean) / math.sqrt(max(count * (count - 1), 1)))
        return cls(mean, influence, len(np.unique(original)), 0.0, math.inf)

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
    return Change(first.value, second.value, error, first.sources, span, image_step=image_step)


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
