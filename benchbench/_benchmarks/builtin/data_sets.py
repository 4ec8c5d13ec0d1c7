"""The data sets that come with benchbench. Their classes, sizes and downloads are in data_manifests/."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.outputs import DETECTION, MASKED_CLEAN, OPEN_RULE, Scorer, texture_of
from benchbench._benchmarks.source import CIFAR_SIDE, CorruptedSource, CustomSource, Source

CORRUPTION_METRICS = (
    *Benchmark.metrics,
    "mean_error",
    "mce",
    "mce_without_noise",
    "relative_mce",
    "retention",
)


class ImageNet(Benchmark):
    """ImageNet's validation set: 50,000 photographs of 1,000 classes."""

    name = "imagenet"
    metrics = (*Benchmark.metrics, "real_top1")
    source = Source(shows_val_images=True, trial_priority=0)
    # These two are measured against val under their own masks.
    scorer = Scorer(dependants=("imagenet-r", "imagenet-o"))


class Cifar(Benchmark):
    """The base of the CIFAR sets, whose 32 px images are never cropped."""

    source = Source(stored_side=CIFAR_SIDE, trial_priority=1)
    test_batches = training_batches = ""
    """Patterns for the names of the set's own files."""
    has_coarse_labels = False


class Cifar10(Cifar):
    """CIFAR-10's test set: 10,000 images of 10 classes."""

    name = clean = "cifar10"
    test_batches, training_batches = r"test_batch(\.bin)?", r"data_batch_[1-5](\.bin)?"


class Cifar100(Cifar):
    """CIFAR-100's test set: 10,000 images of 100 classes."""

    name = clean = "cifar100"
    test_batches, training_batches = r"test(\.bin)?", r"train(\.bin)?"
    has_coarse_labels = True


class Tiny(Benchmark):
    """The base of the Tiny ImageNet sets, whose 64 px images are never cropped."""

    clean = "tiny-imagenet"


class TinyImageNet(Tiny):
    """Tiny ImageNet's validation set: 10,000 images of 200 classes."""

    name = "tiny-imagenet"
    source = Source(stored_side=64, added_suffix=".JPEG", trial_priority=1)


class Custom(Benchmark):
    """The user's own set, whose classes are known once its data is listed."""

    name = clean = "custom"
    source = CustomSource(trial_priority=2)


class CorruptionSet(Benchmark):
    """A set whose manifest lists its corruptions, and the reference errors that normalise mCE."""

    metrics = CORRUPTION_METRICS


class ImageNetC(CorruptionSet):
    """ImageNet-C: 15 common corruptions at five severities, and four extra ones."""

    name = "imagenet-c"
    source = CorruptedSource(set_name=name, shows_val_images=True)


class ImageNet3DCC(CorruptionSet):
    """ImageNet-3DCC: 12 corruptions that take each scene's depth into account."""

    name = "imagenet-3dcc"
    source = CorruptedSource(set_name=name, shows_val_images=True)


class ImageNetCBar(CorruptionSet):
    """ImageNet-C-bar: ten corruptions that were chosen to be unlike those of ImageNet-C."""

    name = "imagenet-c-bar"
    source = CorruptedSource(set_name=name, shows_val_images=True)


class Cifar10C(CorruptionSet, Cifar):
    """CIFAR-10's test images under ImageNet-C's corruptions."""

    name, clean = "cifar10-c", Cifar10.name
    source = CorruptedSource(set_name=name, stored_side=CIFAR_SIDE)


class Cifar100C(CorruptionSet, Cifar):
    """CIFAR-100's test images under ImageNet-C's corruptions."""

    name, clean = "cifar100-c", Cifar100.name
    source = CorruptedSource(set_name=name, stored_side=CIFAR_SIDE)


class TinyImageNetC(CorruptionSet, Tiny):
    """ImageNet-C's corruptions, on crops that Tiny-ImageNet-C's authors made of ImageNet's val set."""

    name = "tiny-imagenet-c"
    source = CorruptedSource(set_name=name, stored_side=64, added_suffix=".JPEG", has_new_images=True)


class _SetWithTrend(Benchmark):
    """A set whose manifest says how ordinary models do on it, given their top-1 on val."""

    metrics: ClassVar[Sequence[str]] = (*Benchmark.metrics, "effective_robustness")


class ImageNetR(_SetWithTrend):
    """Renditions, such as art and toys, of 200 classes."""

    name = "imagenet-r"
    metrics = (*_SetWithTrend.metrics, "imagenet_200_top1", "imagenet_200_gap")
    source = Source(has_new_images=True, trial_priority=4)
    scorer = MASKED_CLEAN


class ImageNetA(_SetWithTrend):
    """Photographs of 200 classes, chosen because ResNet-50 gets them wrong."""

    name = "imagenet-a"
    metrics = (*_SetWithTrend.metrics, "rms_calibration_error", "rms_calibration_error_all_bins", "aurra")
    source = Source(has_new_images=True)
    scorer = Scorer(may_score_near_chance=True)


class ImageNetSketch(_SetWithTrend):
    """Black-and-white drawings of all 1,000 classes."""

    name = "imagenet-sketch"
    source = Source(has_new_images=True, trial_priority=5)


class ImageNetV2(_SetWithTrend):
    """New photographs that were collected as ImageNet's original ones were."""

    name = "imagenet-v2"
    source = Source(has_new_images=True, trial_priority=3)


class Cifar10Point1(Cifar):
    """New images that were collected as CIFAR-10's were."""

    name, clean = "cifar10-1", Cifar10.name
    metrics = (*Benchmark.metrics, "retention", "gap")
    source = Source(stored_side=CIFAR_SIDE, has_new_images=True, trial_priority=3)


class ObjectNet(Benchmark):
    """The 113 ObjectNet classes that ImageNet has too. The set's terms forbid tuning, so no trial uses it."""

    name = "objectnet"
    metrics = tuple(dict.fromkeys(("top1", "open_top1", *Benchmark.metrics)))
    source, scorer = Source(), OPEN_RULE
    # Its terms speak of one pixel, and its files have two.
    border = 2


class CueConflict(Benchmark):
    """A test of whether a model goes by shape or by texture. An image's label is its shape."""

    name = "cue-conflict"
    metrics = ("shape_bias",)
    source = Source(stored_side=224)
    pooling = "mean"
    scorer = Scorer(check_name=texture_of, may_score_near_chance=True)


class ImageNetO(Benchmark):
    """A set of 2,000 images of classes that ImageNet lacks. Val's images of 200 classes are the negatives."""

    name = "imagenet-o"
    metrics = ("aupr", "auroc", "fpr95")
    source = Source(has_new_images=True)
    scorer = DETECTION


def chance_aupr(counts: Mapping[str, int]) -> float:
    """Return the AUPR of random scores, in percent."""
    return 100 * counts["unknown_in_set"] / (counts["unknown_in_set"] + counts["known_in_set"])
