"""The metrics of single benchmarks: ImageNet-R, -A and -O, ObjectNet, cue conflict and the attacks."""

from dataclasses import replace
from typing import Literal

import numpy as np

from benchbench._benchmarks.builtin.data_sets import ImageNetO, chance_aupr
from benchbench._benchmarks.outputs import texture_of
from benchbench._core.errors import option
from benchbench._metrics.base import Metric, Outcomes, RateMetric, Scoring
from benchbench._stats import calibration, detection
from benchbench._stats.intervals import (
    Estimate,
    Flags,
    Floats,
    Linearised,
    bounded,
    difference,
    effective_count,
    wilson,
)

_RECALL = 0.95


class ImageNet200Top1(Metric):
    """The accuracy on the val images of ImageNet-R's classes, under ImageNet-R's mask."""

    name, label = "imagenet_200_top1", "ImageNet-200 top-1"
    needs_clean_rows = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        if not (stored := scoring.clean_rows("ImageNet-200 gap")):
            return None
        clean = stored.outcomes.without_pairing_rows()
        prediction = clean.rows["prediction_r"].fill_null(-1).to_numpy()
        if not (images := int((in_mask := prediction >= 0).sum())):
            scoring.warn("No ImageNet-200 gap: the clean set has no image of ImageNet-R's classes.")
            return None
        scoring.record_use_of(stored, images, paired=False)
        return wilson(float((prediction == clean.label)[in_mask].mean()), images)


class ImageNet200Gap(ImageNet200Top1):
    """That accuracy less the accuracy on ImageNet-R."""

    name, label, better = "imagenet_200_gap", "ImageNet-200 gap", "lower"

    def estimate(self, scoring: Scoring) -> Estimate | None:
        clean, error = super().estimate(scoring), scoring.outcomes.errors.mean(scoring.outcomes.required)
        return clean and difference(clean, error.estimate.complement())


class RmsCalibration(Metric):
    """The calibration error that leaves out the last bin, as ImageNet-A's code and its papers do."""

    name, label, better = "rms_calibration_error", "RMS calibration error", "lower"
    skips_last_bin = True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        confidence, correct = scoring.outcomes.floats("confidence"), scoring.outcomes.correct
        found = calibration.rms_calibration_error(confidence, correct, skip_last_bin=self.skips_last_bin)
        if found is None and self.skips_last_bin:
            needed = 2 * calibration.RMS_BIN_SIZE
            scoring.warn(f"No RMS calibration error: it needs at least {needed} images.")
        return found


class RmsCalibrationAllBins(RmsCalibration):
    """The same error with the last bin included."""

    name, label = "rms_calibration_error_all_bins", "RMS calibration error, all bins"
    skips_last_bin = False


class Aurra(Metric):
    """The area under the curve of accuracy against response rate."""

    name, label = "aurra", "AURRA"

    def estimate(self, scoring: Scoring) -> Estimate:
        return calibration.aurra(scoring.outcomes.floats("confidence"), scoring.outcomes.correct)


class OpenTop1(RateMetric):
    """ObjectNet's top-1 if all ImageNet's classes compete, and not only those that count as its own."""

    name, label, is_on_leaderboard = "open_top1", "top-1, open rule", True

    def holds(self, outcomes: Outcomes) -> Flags:
        group_of = np.full(len(outcomes.benchmark.class_map.outputs), -1)
        for group, members in enumerate(outcomes.benchmark.class_map.groups):
            group_of[members] = group
        return np.asarray(group_of[outcomes.rows["prediction_open"].to_numpy()] == outcomes.label)


class ShapeBias(Metric):
    """The share of decisions by shape among those by shape or texture, pooled over images."""

    name, label, headline = "shape_bias", "shape bias", True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        conflicts, shape, texture = (int(flags.sum()) for flags in _decisions(scoring.outcomes))
        scoring.counts |= {"conflicts": conflicts, "shape": shape, "texture": texture}
        # A model that guesses names one of an image's two classes this often.
        if conflicts and shape + texture <= 2 * conflicts / len(scoring.outcomes.benchmark.class_map.labels):
            scoring.doubt(
                "chance",
                "The model names an image's shape or texture no more often than chance would, so it has no "
                f"shape bias to speak of. Check its weights, {option('mean')} and {option('std')} on "
                "ImageNet's val.",
            )
        return wilson(shape / (shape + texture), shape + texture) if shape + texture else None

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        _, shape, texture = _decisions(outcomes)
        if not (decided := int((shape | texture).sum())):
            return None
        by_shape, by_either = (outcomes.linearised(outcomes.means(rows)) for rows in (shape, shape | texture))
        ratio = by_shape.over(by_either)
        return Linearised(ratio.value, ratio.influence, ratio.sources, 1 / decided, 1.0)


def _decisions(outcomes: Outcomes) -> tuple[Flags, Flags, Flags]:
    """Return which images have a conflict, and which of those were decided by shape and by texture."""
    labels = outcomes.benchmark.class_map.labels
    texture = np.array([texture_of(name, labels) for name in outcomes.source_names])[outcomes.source]
    conflicts = texture != outcomes.label
    return conflicts, conflicts & outcomes.correct, conflicts & (outcomes.floats("prediction") == texture)


class _Detection(Metric):
    """The base of the metrics that hold ImageNet-O's confidences against those on val."""

    needs_clean_rows = is_paired_with_clean = True

    def area(self, positives: Floats, negatives: Floats, negative_weight: float) -> Linearised | None:
        return None

    def paired(self, outcomes: Outcomes, clean: Outcomes | None) -> Linearised | None:
        if not clean or not (scores := _scores(outcomes, _known(clean))):
            return None
        return self.area(*scores, clean.weight / outcomes.weight)

    def estimate(self, scoring: Scoring) -> Estimate | None:
        outcomes, stored = scoring.outcomes, scoring.clean_rows("AUPR, AUROC or FPR")
        if not stored or not (scores := _scores(outcomes, known := _known(stored.outcomes))):
            scoring.warn(
                "No AUPR, AUROC or FPR: they need val images of its classes, scored in the same way. Run it "
                f"in one command with a copy of val that has some, or take a larger {option('sample')}."
            )
            return None
        scoring.record_use_of(stored, len(known.source), paired=False)
        unknown, known_count = map(len, scores)
        scoring.counts |= {
            "unknown": unknown,
            "known": known_count,
            "unknown_in_set": round(unknown * outcomes.weight),
            "known_in_set": round(known_count * stored.outcomes.weight),
        }
        sides = stored.outcomes, outcomes
        if parts := [side.benchmark.name for side in sides if side.pool != side.benchmark.manifest.images]:
            scoring.warn(
                f"This is only part of {' and of '.join(parts)}. AUPR depends on the proportion of the two "
                f"sets, and is {chance_aupr(scoring.counts):.2f} by chance here, so do not compare it with "
                "published figures."
            )
        if area := self.area(*scores, stored.outcomes.weight / outcomes.weight):
            return bounded(area.value, float(area.influence @ area.influence), area.sources)
        return detection.false_positive_rate(*scores, _RECALL)


class Aupr(_Detection):
    """The average precision with which the unknown images are found."""

    name, label, headline = "aupr", "AUPR", True

    def area(self, positives: Floats, negatives: Floats, negative_weight: float) -> Linearised:
        return detection.average_precision(positives, negatives, negative_weight)


class Auroc(_Detection):
    """The chance that an unknown image gets less confidence than a known one."""

    name, label, is_on_leaderboard = "auroc", "AUROC", True

    def area(self, positives: Floats, negatives: Floats, negative_weight: float) -> Linearised:
        return detection.auroc(positives, negatives)


class Fpr95(_Detection):
    """The share of known images that are flagged when 95% of the unknown ones are."""

    name, label, is_on_leaderboard = "fpr95", "FPR at 95% recall", True
    better: Literal["higher", "lower"] = "lower"
    is_paired_with_clean = False


def _known(clean: Outcomes) -> Outcomes:
    """Return the val images of ImageNet-O's classes, without those that lie outside val's own sample."""
    clean = clean.without_pairing_rows()
    return clean.only(np.flatnonzero(np.isin(clean.label, ImageNetO.unlisted().class_map.mask or [])))


def _scores(outcomes: Outcomes, known: Outcomes) -> tuple[Floats, Floats] | None:
    """Return the scores of the positives and the negatives, or None if the clean rows have none."""
    if not len(known.source) or known.rows["confidence_o"].null_count:
        return None
    return -outcomes.floats("confidence"), -known.floats("confidence_o")


class CleanTop1(Metric):
    """The accuracy on an attack's images before they were attacked."""

    name, label = "clean_top1", "clean top-1"
    is_on_leaderboard = True

    def estimate(self, scoring: Scoring) -> Estimate:
        outcomes, images = scoring.outcomes, len(scoring.outcomes.source_names)
        wrong = len(np.unique(outcomes.source[~outcomes.correct_before_attack]))
        return wilson(1 - wrong / images, effective_count(np.bincount(outcomes.original)))


class LipschitzConstant(Metric):
    """The mean over images of the steepest change of the logits that was found."""

    name, label, better = "lipschitz", "Lipschitz constant", "lower"
    percent, headline = False, True

    def estimate(self, scoring: Scoring) -> Estimate | None:
        return (found := super().estimate(scoring)) and replace(found, low=max(0.0, found.low))

    @property
    def _column(self) -> str:
        return "lipschitz"
