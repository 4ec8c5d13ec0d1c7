"""A prepared model as one that adapts: its identity, and the fresh copy that each stream gets."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.geometry import Geometry
from benchbench._core.device import is_out_of_memory, needs_contiguous_gradients
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, note, warn, warning
from benchbench._core.python_files import load_function
from benchbench._data.containers.base import UnreadableImage, checksum
from benchbench._data.decode.pixels import UnfitImage, to_pixels
from benchbench._data.index import ImageIndex
from benchbench._data.plan import geometry_for
from benchbench._eval.adapt.methods import METHODS, Eata, Forward, Norm, batch_norms, learning_parameters
from benchbench._eval.adapt.settings import in_words, published
from benchbench._eval.adapt.streams import shuffled
from benchbench._eval.adapt.user_code import digest_of_function
from benchbench._eval.device_model import DeviceModel, ForwardFailed
from benchbench._eval.loader import in_pieces
from benchbench._eval.prepare.steps import Prepared
from benchbench._models.loaded_model import Classifier
from benchbench._options import Options, UserFunction
from benchbench._results.schema import Adaptation

_FISHER_IMAGES, _FISHER_BATCH = 2000, 64


class CleanImages:
    """The clean images for EATA's Fisher information. They are the same under every seed."""

    def __init__(self, index: ImageIndex, geometry: Geometry) -> None:
        self._index, self._geometry = index, geometry
        self._entries = shuffled(index, np.arange(len(index)), 0, Condition())[:_FISHER_IMAGES]

    def _contents(self) -> list[bytes]:
        found = dict(self._index.readable(sorted(self._entries.tolist())))
        ids = (self._index.ids[image] for image in self._index.image[self._entries])
        return [found[name] for name in ids if name in found]

    def record(self) -> dict[str, object]:
        """Return the fields of `Adaptation` that say which images they are."""
        sums = np.array(list(map(checksum, self._contents())), "<i8")
        digest = checksum(sums.tobytes() + self._geometry.key.encode()) % 2**64
        return {"fisher_images": len(sums), "fisher_checksum": f"{digest:016x}"}

    def batches(self, device: torch.device) -> Iterator[Tensor]:
        """Yield their pixels. One image that is left over has no batch statistics, and is dropped."""

        def decoded() -> Iterator[Any]:
            for content in self._contents():
                with suppress(OSError, UnreadableImage, UnfitImage):  # The clean set's own pass reports it.
                    yield to_pixels(content, self._geometry)

        for piece in in_pieces(decoded(), _FISHER_BATCH):
            if len(piece) > 1:
                yield torch.from_numpy(np.stack(piece)).to(device)


class _Calling(nn.Module):
    """Whatever the user's function returned, as a module."""

    def __init__(self, adapting: Callable[[Tensor], object]) -> None:
        super().__init__()
        self.adapting = adapting

    def forward(self, pixels: Tensor) -> object:
        return self.adapting(pixels)


@dataclass
class AdaptingMethod:
    """What a model's benchmarks share of the way in which it adapts."""

    adaptation: Adaptation
    function: Callable[..., Any] | None = None
    clean: CleanImages | None = None
    fisher: list[Tensor] | None = None
    """It is computed when the first stream needs it."""


@dataclass(frozen=True, kw_only=True)
class AdaptingModel(DeviceModel):
    """A model that stays as it is, and hands out copies that adapt."""

    method: AdaptingMethod

    def copied(self) -> nn.Module:
        """Return a copy of the network, in eval mode and on the device. Call it inside `active`."""
        try:
            return copy.deepcopy(self.classifier.network)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BenchbenchError(
                f"{self.classifier.name} cannot be copied ({describe(error)}), and only a copy may adapt. "
                f"Make copy.deepcopy work on it, or leave {option('adapt')} out."
            ) from error

    def started(self, network: nn.Module) -> Forward:
        """Return what answers a stream's batches with this copy. Call it inside `adapting`."""
        method, adaptation = self.method, self.method.adaptation
        if method.function:
            for parameter in network.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
            if not callable(adapting := method.function(network)):
                raise BenchbenchError(
                    f"The function {adaptation.method} of {option('adapt')} returned "
                    f"{type(adapting).__name__}. Return the module to call on each batch."
                )
            return self._running(_Calling(adapting))
        started = METHODS[adaptation.method](network, self._running(network), adaptation)
        if isinstance(started, Eata) and method.clean:
            if method.fisher is None:
                spare = self.copied()
                method.fisher = Norm(spare, self._running(spare), adaptation).fisher(
                    method.clean.batches(self.device)
                )
            started.importance = method.fisher
        return started

    def _running(self, network: nn.Module) -> Forward:
        own = self.classifier
        classifier = Classifier(replace(own._loaded, network=network), own.info)
        classifier._mean, classifier._std = own._mean, own._std  # A plain callable does not show its device.
        return replace(self, classifier=classifier).forward

    @contextmanager
    def adapting(self) -> Iterator[None]:
        """Turn gradients on inside the block, and explain a failure. A batch is never made smaller."""
        try:
            with torch.enable_grad():
                yield
        except Exception as error:
            if is_out_of_memory(error) or (isinstance(error, BenchbenchError) and not _has_cause(error)):
                raise
            cause = error.cause if isinstance(error, ForwardFailed) else describe(error)
            raise BenchbenchError(
                f"{self.classifier.name} fails as it adapts by {self.method.adaptation.method} ({cause}). "
                + self._way_out(cause)
            ) from error

    def _way_out(self, cause: str) -> str:
        if "more than 1 value" in cause:
            return f"Give a {option('batch_size')} that leaves no batch of one image."
        if self.method.function:
            return "The function gets a copy of the network, and what it returns gets normalised batches."
        return (
            "Look in its forward for no_grad, detach, NumPy, quantised layers, or a closure over the model."
        )


def _has_cause(error: BenchbenchError) -> bool:
    return isinstance(error, ForwardFailed) and error.__cause__ is not None


def with_adaptation(prepared: Prepared, options: Options) -> Prepared:
    """Return the model as one that adapts, under a name and an identity that say how. Raise if it cannot."""
    method, notices = _method_of(prepared, options)
    models = {}
    for benchmark, model in prepared.device_models.items():
        if needs_contiguous_gradients(model.device):
            model = replace(model, layout=torch.contiguous_format)
        models[benchmark] = AdaptingModel(
            **{f.name: getattr(model, f.name) for f in fields(model)}, method=method
        )
    first = next(iter(models.values()))
    with first.active():
        first.copied()
    adaptation = method.adaptation
    if adaptation.optimiser and adaptation.reset == "condition":
        _warn_of_short_streams(prepared, adaptation)
    info = prepared.info.with_notices([*(prepared.info.notices or ()), note(in_words(adaptation)), *notices])
    suffix = f"+{adaptation.method}{'-continual' if adaptation.reset == 'never' else ''}"
    return replace(
        prepared,
        name=prepared.name.removesuffix(suffix) + suffix,
        info=info.model_copy(update={"adaptation": adaptation}),
        device_models=dict(models),
    )


def _warn_of_short_streams(prepared: Prepared, adaptation: Adaptation) -> None:
    for benchmark, index in prepared.data.items():
        if len(index.ids) <= adaptation.batch_size:
            warn(
                f"Each stream is one batch, which is answered before {adaptation.method} takes a step. For "
                f"steps to count, give more images or a {option('batch_size')} under {len(index.ids):,}.",
                benchmark.name,
            )


def _method_of(prepared: Prepared, options: Options) -> tuple[AdaptingMethod, list[Notice]]:
    given = options.run.adapt
    assert given
    if not isinstance(given, str):
        name, function = _loaded(given)
        own = {"method": name, "code": digest_of_function(function)}
        return AdaptingMethod(_settings("", prepared, options).model_copy(update=own), function), []
    _check_layers(prepared, given)
    if given != "eata":
        return AdaptingMethod(_settings(given, prepared, options)), []
    index = next((item for item in prepared.data.values() if item.benchmark.is_clean), None)
    if index is None:
        clean_set = option("data", {next(iter(prepared.data)).clean: "PATH"})
        lacking = warning(
            "EATA takes its Fisher information from clean images, and this run has none. So it is ETA, which "
            f"is EATA without that term. For EATA, give {clean_set} and name that set in any "
            f"{option('benchmarks')}."
        )
        return AdaptingMethod(_settings("eta", prepared, options)), [lacking]
    clean = CleanImages(index, geometry_for(index.benchmark, Condition(), prepared.info, options.data))
    adaptation = _settings(given, prepared, options).model_copy(update=clean.record())
    source = note(
        f"EATA's Fisher information is from {adaptation.fisher_images:,} images of {index.benchmark.name}, "
        "without their labels. As in its paper, they may be the originals of corrupted test images."
    )
    return AdaptingMethod(adaptation, clean=clean), [source]


def _loaded(given: UserFunction) -> tuple[str, Callable[..., Any]]:
    if isinstance(given, tuple):
        return given[1], load_function(*given, f"file of {option('adapt')}")
    name = getattr(getattr(given, "func", given), "__name__", type(given).__name__)
    return name.strip("<>"), given


def _settings(method: str, prepared: Prepared, options: Options) -> Adaptation:
    """Return the published settings, which must be the same for all the run's benchmarks."""
    (first, adaptation), *others = (
        (benchmark.name, published(method, benchmark, model, options.run))
        for benchmark, model in prepared.device_models.items()
    )
    if odd := next((name for name, other in others if other != adaptation), None):
        raise BenchbenchError(
            f"{option('adapt')} has other settings for {first} than for {odd}, and a run has one of each. "
            f"Run them apart, with {option('benchmarks')}."
        )
    return adaptation


def _check_layers(prepared: Prepared, method: str) -> None:
    network = prepared.dry_run.device_model.classifier.network
    if batch_norms(network) if method == "norm" else learning_parameters(network, method):
        return
    kinds = "BatchNorm layer" if method == "norm" else "scale of a BatchNorm, GroupNorm or LayerNorm"
    other = method == "norm" and learning_parameters(network, "tent")
    raise BenchbenchError(
        f"{prepared.name} has no {kinds}, so {option('adapt', method)} has nothing to adapt. "
        + (
            f"{option('adapt', 'tent')}, eata and sar work on its other normalisation layers."
            if other
            else "Give the PyTorch network before any folding, freezing, scripting or export."
        )
    )
