"""Sets that show ImageNet's classes in images other than those of its validation set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.effective_robustness import EffectiveRobustness

if TYPE_CHECKING:
    from torch import Tensor


class _SetWithTrend(Benchmark):
    """A set whose manifest says how ordinary models do on it, given their top-1 on val."""

    metrics: ClassVar[Sequence[str]] = (*Benchmark.metrics, EffectiveRobustness.name)
    shows_clean_images = False


class ImageNetR(_SetWithTrend):
    """Renditions, such as art and toys, of 200 classes."""

    name = "imagenet-r"
    metrics = (*_SetWithTrend.metrics, "imagenet_200_top1", "imagenet_200_gap")
    trial_priority = 4

    def values_for_clean_rows(self, logits: "Tensor", mask: "Tensor") -> dict[str, "Tensor"]:
        return {"prediction_r": mask[logits.argmax(1)]}


class ImageNetA(_SetWithTrend):
    """Photographs of 200 classes, chosen because ResNet-50 gets them wrong."""

    name = "imagenet-a"
    metrics = (*_SetWithTrend.metrics, "rms_calibration_error", "rms_calibration_error_all_bins", "aurra")
    may_score_near_chance = True


class ImageNetSketch(_SetWithTrend):
    """Black-and-white drawings of all 1,000 classes."""

    name = "imagenet-sketch"
    trial_priority = 5


class ImageNetV2(_SetWithTrend):
    """New photographs that were collected as ImageNet's original ones were."""

    name = "imagenet-v2"
    trial_priority = 3
