"""ImageNet-O, a test of whether a model's confidence tells images of unknown classes from its own."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np

from benchbench._benchmarks.base import Benchmark
from benchbench._metrics.metrics import Metric, builtin_metric
from benchbench._metrics.outcomes import Outcomes, Scoring
from benchbench._results.schema import BenchmarkResult
from benchbench._stats import detection
from benchbench._stats.intervals import Estimate, Floats, bounded
from benchbench._stats.paired import Linearised

if TYPE_CHECKING:
    from torch import Tensor

_COLUMN = "confidence_o"
_RECALL = 0.95


class ImageNetO(Benchmark):
    """A set of 2,000 images of classes that ImageNet lacks. Val's images of 200 classes are the negatives."""

    name = "imagenet-o"
    metrics = ("aupr", "auroc", "fpr95")
    overview_metrics = ("aupr", "auroc")
    may_score_near_chance = True
    shows_clean_images = False
    needs_clean_set = True
    clean_columns = (_COLUMN,)

    def values_for_clean_rows(self, logits: "Tensor", mask: "Tensor") -> dict[str, "Tensor"]:
        return {_COLUMN: logits.log_softmax(1).amax(1).exp()}

    def notes(self, result: BenchmarkResult) -> list[str]:
        if not (counts := result.counts):
            return []
        is_weighted = (counts["unknown"], counts["known"]) != (
            counts["unknown_in_set"],
            counts["known_in_set"],
        )
        weights = f"They are weighted as {counts['unknown_in_set']:,} and {counts['known_in_set']:,}. "
        return [
            f"Its {counts['unknown']:,} images are told from {counts['known']:,} val images by the highest "
            f"softmax over its classes. {weights if is_weighted else ''}By chance AUPR would be "
            f"{_chance(counts):.2f}, and AUROC 50. This is detection, not the top-1 that OpenCLIP's tables "
            "call ImageNet-O."
        ]


def _chance(counts: Mapping[str, int]) -> float:
    """Return the AUPR of random scores, in percent."""
    return 100 * counts["unknown_in_set"] / (counts["unknown_in_set"] + counts["known_in_set"])


def _is_whole(outcomes: Outcomes) -> bool:
    return outcomes.pool == outcomes.benchmark.manifest.images


def _known(clean: Outcomes) -> Outcomes:
    """Return the val images of its classes, without those that lie outside val's own sample."""
    is_known = np.isin(clean.label, ImageNetO().class_mask or [])
    if "partner" in clean.rows.column_names:
        is_known &= np.asarray(clean.rows["partner"].is_null())
    return clean.only(np.flatnonzero(is_known))


def _scores(outcomes: Outcomes, known: Outcomes) -> tuple[Floats, Floats] | None:
    """Return the scores of the positives and the negatives, or None if the clean rows have none."""
    if not len(known.source) or known.rows[_COLUMN].null_count:
        return None
    return -outcomes.floats("confidence"), -known.floats(_COLUMN)


class _Detection(Metric):
    """The base of the metrics that hold the set's confidences against those on val."""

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
                "in one command with a copy of val that has some, or take a larger --sample."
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
        if parts := [item.benchmark.name for item in (stored.outcomes, outcomes) if not _is_whole(item)]:
            scoring.warn(
                f"This is only part of {' and of '.join(parts)}. AUPR depends on the proportion of the two "
                f"sets, and is {_chance(scoring.counts):.2f} by chance here, so do not compare it with "
                "published figures."
            )
        if area := self.area(*scores, stored.outcomes.weight / outcomes.weight):
            return bounded(area.value, float(area.influence @ area.influence), area.sources)
        return detection.false_positive_rate(*scores, _RECALL)


@builtin_metric
class _Aupr(_Detection):
    """AUPR is the average precision with which the unknown images are found."""

    name, label, headline = "aupr", "AUPR", True

    def area(self, positives: Floats, negatives: Floats, negative_weight: float) -> Linearised:
        return detection.average_precision(positives, negatives, negative_weight)


@builtin_metric
class _Auroc(_Detection):
    """AUROC is the chance that an unknown image gets less confidence than a known one."""

    name, label, is_on_leaderboard = "auroc", "AUROC", True

    def area(self, positives: Floats, negatives: Floats, negative_weight: float) -> Linearised:
        return detection.auroc(positives, negatives)


@builtin_metric
class _Fpr95(_Detection):
    """The share of known images that are flagged when 95% of the unknown ones are."""

    name, label, is_on_leaderboard = "fpr95", "FPR at 95% recall", True
    better: Literal["higher", "lower"] = "lower"
    is_paired_with_clean = False
