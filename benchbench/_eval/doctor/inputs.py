"""The images and networks that doctor uses, which are the same in every call."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from benchbench._benchmarks.builtin.data_sets import Cifar10
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._core.runtime.device import seeded_randomness
from benchbench._data.decode.pixels import Pixels
from benchbench._eval.inference.device_model import DeviceModel
from benchbench._models.loaded_model import LoadedModel, classifier_of
from benchbench._models.preprocessing import PreprocessingHints
from benchbench._options import ModelOptions

CLASSES = 10
SMALL_SIDE, LARGE_SIDE = 32, 224


def made_images(count: int, side: int) -> Pixels:
    """Return uint8 images with coloured patches under fine noise."""
    generator, patch = np.random.default_rng(0), side // 4
    patches = generator.integers(192, size=(count, 4, 4, 3), dtype=np.uint8).repeat(patch, 1).repeat(patch, 2)
    return np.asarray(patches + generator.integers(64, size=patches.shape, dtype=np.uint8))


def smooth_network() -> nn.Module:
    """Return a small CNN without ReLU or max-pooling, whose kinks would amplify rounding in its gradients."""
    layers = [
        layer
        for before, after in ((3, 16), (16, 32))
        for layer in (nn.Conv2d(before, after, 3, 2, 1, bias=False), nn.BatchNorm2d(after), nn.GELU())
    ]
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(128, CLASSES))


def seeded_network(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a network with fixed weights, and move those at 0 or 1, where a wrong use would not show."""
    with seeded_randomness(torch.device("cpu")), torch.no_grad():
        network = build()
        for tensor in network.state_dict().values():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor += 0.1 * torch.rand(tensor.shape)
    return network.eval()


def device_model_of(network: nn.Module, name: str, side: int, device: torch.device) -> DeviceModel:
    """Return the network as a run would hold it in fp32, before any speed-up."""
    options = ModelOptions(mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25), input_size=side)
    classifier = classifier_of(LoadedModel(network, name, name, PreprocessingHints()), options)
    return DeviceModel(classifier, device, "fp32")


def made_benchmark(kind: type[ComputedBenchmark], side: int, **settings: object) -> ComputedBenchmark:
    """Return a built-in benchmark as it runs on a clean set of ten classes, for images of this side."""
    benchmark = kind.of(Cifar10(), kind.Settings(**settings))
    return benchmark.with_perturbation(size=side, **benchmark.resolve(side, 0))
