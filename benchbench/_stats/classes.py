"""Each class's accuracy, their mean, which is the balanced accuracy, and the test for a collapse.

As everywhere, the unit of sampling is the source image. The number of images in each class is taken as fixed.
"""

import math
from functools import cached_property

import numpy as np
from scipy.special import bdtr

from benchbench._stats.intervals import Codes, Estimate, Flags, Floats, bounded, wilson
from benchbench._stats.paired import Linearised

# An image's rows go wrong together, and a small class may happen to hold no hard image. So the variances
# allow for one more image that differs from the rest in this share of its rows.
_UNSEEN_IMAGE = 0.5


class ClassAccuracies:
    """The share of correct rows in each class that has rows.

    `label` and `source` give each row's class and source image as numbers from 0. `sources` is the number of
    source images, including any that have no row here. `original` is as in `ConditionMeans`.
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
        """The mean of the classes' accuracies.

        Each side of the interval is the wider of two. Combining the classes' own intervals (Zou and Donner's
        MOVER) holds when a few small classes decide the figure, even if they show no error. Wilson's interval
        at the effective sample size holds when there are many small classes.
        """
        value, classes = float(self.rates.mean()), len(self.rates)
        below = math.hypot(*(item.below for item in self.estimates)) / classes
        above = math.hypot(*(item.above for item in self.estimates)) / classes
        pooled = bounded(value, float(self._influence @ self._influence) / classes**2, len(self._rows))
        return Estimate(value, min(value - below, pooled.low), max(value + above, pooled.high))

    @property
    def linearised(self) -> Linearised:
        """The balanced accuracy in the form that a paired difference takes."""
        classes, influence = len(self.rates), np.zeros(len(self._is_shown))
        influence[self._is_shown] = self._influence / classes
        step = float(self._steps.max()) / classes
        image_step = 1 / int(self._distinct.min()) / classes
        return Linearised(float(self.rates.mean()), influence, len(self._rows), step, 1.0, image_step)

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
