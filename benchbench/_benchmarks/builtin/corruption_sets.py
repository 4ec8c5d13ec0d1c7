"""Sets of a clean set's images under several corruptions, each at several severities."""

from typing import ClassVar

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.clean_sets import Cifar, Cifar10, Cifar100

CORRUPTION_METRICS = (
    *Benchmark.metrics,
    "mean_error",
    "mce",
    "mce_without_noise",
    "relative_mce",
    "retention",
)


class CorruptionSet(Benchmark):
    """A set whose manifest lists its corruptions, and the reference errors that normalise mCE."""

    metrics = CORRUPTION_METRICS
    trial_priority: ClassVar[int | None] = 9


class ImageNetC(CorruptionSet):
    """ImageNet-C: 15 common corruptions at five severities, and four extra ones."""

    name = "imagenet-c"
    shows_val_images = True
    overview_metrics = ("mce", "retention")


class ImageNet3DCC(CorruptionSet):
    """ImageNet-3DCC: 12 corruptions that take each scene's depth into account."""

    name = "imagenet-3dcc"
    shows_val_images = True
    overview_metrics = ("top1", "mce")


class ImageNetCBar(CorruptionSet):
    """ImageNet-C-bar: ten corruptions that were chosen to be unlike those of ImageNet-C."""

    name = "imagenet-c-bar"
    shows_val_images = True


class Cifar10C(CorruptionSet, Cifar):
    """CIFAR-10's test images under ImageNet-C's corruptions."""

    name, clean = "cifar10-c", Cifar10.name


class Cifar100C(CorruptionSet, Cifar):
    """CIFAR-100's test images under ImageNet-C's corruptions."""

    name, clean = "cifar100-c", Cifar100.name
