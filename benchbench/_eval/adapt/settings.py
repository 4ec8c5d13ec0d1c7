"""Each method's published settings for a data set, and a sentence that gives them."""

import math

from torch import nn

from benchbench._benchmarks.base import Benchmark
from benchbench._core.sizes import area
from benchbench._eval.adapt.methods import batch_norms
from benchbench._eval.device_model import DeviceModel
from benchbench._models.loaded_model import ABSENT
from benchbench._options import RunOptions
from benchbench._results.schema import Adaptation

# A set without published settings gets CIFAR's if its images are this small, and otherwise ImageNet's.
_SMALL_AREA = 64 * 64
_MAX_COSINES = {10: 0.4, 100: 0.1, 1000: 0.05}
# A confident answer has a cosine of 1 / sqrt(classes) with an even mean. CIFAR-10's limit is this times that.
_COSINE_FACTOR = 1.25


def published(method: str, benchmark: Benchmark, model: DeviceModel, options: RunOptions) -> Adaptation:
    """Return how a method runs on a benchmark. A user's function gets only the batch size."""
    is_small = benchmark.source.is_cifar or area(model.classifier.info.input_size) <= _SMALL_AREA
    batch_size = options.batch_size or (200 if is_small else 64)
    classes = len(benchmark.class_map.outputs) - (model.columns or ()).count(ABSENT)
    optimiser, settings = None, dict[str, float]()
    if method in ("tent", "eata", "eta") and is_small:
        optimiser, settings = "adam", {"rate": 0.001}
    elif method in ("tent", "eata", "eta", "sar"):
        rate = _rate(model.classifier.network, batch_size) * (2 if (method, batch_size) == ("sar", 1) else 1)
        optimiser, settings = "sgd", {"rate": rate, "momentum": 0.9}
    if method in ("eata", "eta", "sar"):
        settings["max_entropy"] = round(0.4 * math.log(classes), 12)
    if method in ("eata", "eta"):
        settings["max_cosine"] = _MAX_COSINES.get(classes, round(_COSINE_FACTOR / math.sqrt(classes), 3))
    if method == "eata":
        settings["fisher_weight"] = 1 if is_small else 2000
    if method == "sar":
        settings |= {"radius": 0.05, "restart_below": 0.2}
    return Adaptation(
        method=method,
        optimiser=optimiser,
        settings=settings,
        batch_size=batch_size,
        reset=options.adapt_reset or "condition",
        seed=options.seed,
    )


def _rate(network: nn.Module, batch_size: int) -> float:
    """Return SGD's rate, which SAR's authors give for ResNets and for ViTs."""
    if batch_norms(network) or any(isinstance(layer, nn.GroupNorm) for layer in network.modules()):
        return 0.00025 * min(1, batch_size / 32)
    return 0.001 * batch_size / 64


def in_words(adaptation: Adaptation) -> str:
    """Return a sentence with all that a run stores about its method."""
    parts = [
        *filter(None, [adaptation.optimiser and f"optimiser {adaptation.optimiser}"]),
        *(f"{name} {value:.4g}" for name, value in adaptation.settings.items()),
        *filter(None, [adaptation.code and f"code {adaptation.code}"]),
    ]
    return f"The model is {adaptation}{': ' if parts else ''}{', '.join(parts)}."
