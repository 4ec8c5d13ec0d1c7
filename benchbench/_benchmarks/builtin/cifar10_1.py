"""CIFAR-10.1, a second test set for CIFAR-10."""

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.clean_sets import Cifar, Cifar10


class Cifar10Point1(Cifar):
    """New images that were collected as CIFAR-10's were."""

    name, clean = "cifar10-1", Cifar10.name
    metrics = (*Benchmark.metrics, "retention", "gap")
    shows_clean_images = False
    trial_priority = 3
