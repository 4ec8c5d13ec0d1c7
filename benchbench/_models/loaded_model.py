"""The two forms that a model takes once it is loaded.

A `LoadedModel` is a bare network with what its source says about it. `classifier_of` decides the
preprocessing and turns it into a `Classifier`, which takes pixels in 0..1.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import Notice, assumption
from benchbench._core.text import shareable, some_of
from benchbench._models.outputs import chosen_output
from benchbench._models.packed_weights import packed_weights
from benchbench._models.preprocessing import UNCHANGED, PreprocessingHints, resolve_preprocessing, with_flags
from benchbench._options import ModelOptions, Weights
from benchbench._results.schema import Identification, ModelInfo


@dataclass(frozen=True)
class WeightsOrigin:
    """The file that the weights came from, and where they were in it."""

    file_sha256: str | None = None
    file_format: str | None = None
    entry: str | None = None
    weights: Weights = "raw"
    other_weights: Weights | None = None
    epoch: float | None = None


@dataclass(frozen=True)
class OnnxGraphInfo:
    """The facts about a model that torch cannot measure, because ONNX Runtime runs it."""

    sha256: str
    parameters: int
    macs: int | None
    takes_bytes: bool = False
    is_coarse: bool = False
    """Whether it computes in 16 bits, or picks a quantisation from each batch."""


@dataclass(frozen=True)
class LoadedModel:
    """A network with its weights, whose preprocessing is not yet decided."""

    network: nn.Module
    arch: str
    name: str
    hints: PreprocessingHints
    identified_by: Identification = "user"
    code_sha256: str | None = None
    """A hash of the code or config that defines the network, where `arch` alone does not."""
    origin: WeightsOrigin = field(default_factory=WeightsOrigin)
    graph: OnnxGraphInfo | None = None
    class_names: tuple[str, ...] | None = None
    """The names of the outputs, in order."""
    output: str | None = None
    """The output that --output chose."""
    trained_on: tuple[str, ...] = ()
    """The training data and methods that the checkpoint records."""
    other_architectures: Mapping[str, Callable[[], "LoadedModel"]] = field(default_factory=dict)
    """Other architectures that fit the same weights. Each name maps to a function that builds that model."""
    was_trained_sideways: bool = False
    """Whether the checkpoint records that its training ignored EXIF orientation."""
    takes_any_size: bool = True
    """Whether any input size may work. False if the architecture is known to need one size."""
    has_fixed_preprocessing: bool = False
    """Whether this is a `Classifier` that the caller passed in, whose preprocessing no trial may change."""
    notices: list[Notice] = field(default_factory=list)

    def changed(self, *notices: Notice, **fields: Any) -> "LoadedModel":
        """Return a copy with new field values, and with `notices` appended.

        The models in `other_architectures` get the same changes when they are built.
        """

        def alike(build: Callable[[], LoadedModel]) -> Callable[[], LoadedModel]:
            return lambda: build().changed(*notices, **fields)

        return replace(
            self,
            other_architectures={arch: alike(build) for arch, build in self.other_architectures.items()},
            notices=[*self.notices, *notices],
            **fields,
        )


def _tensors(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, entry in sorted(network.state_dict().items()):
        # A quantised layer packs its weight and bias into one tuple.
        for value in entry if isinstance(entry, tuple) else [entry]:
            if isinstance(value, Tensor):
                yield key, value


def weights_digest(network: nn.Module) -> str:
    """Return a SHA-256 of the network's keys, dtypes, shapes and values. It is part of a run's identity."""
    digest = hashlib.sha256()
    for key, tensor in _tensors(network):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise BenchbenchError(f"The model's {key} has no values yet. Load its weights first.")
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        # The clone is needed because a one-element tensor may keep a stride that view() refuses.
        flat = plain.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def has_grey_stem(network: nn.Module) -> bool:
    """Return whether the network's first convolution takes one channel."""
    stem = next((module for module in network.modules() if isinstance(module, nn.Conv2d)), None)
    return stem is not None and stem.in_channels == 1


class Classifier(nn.Module):
    """A module that takes N x 3 x H x W RGB pixels in 0..1, normalises them and runs `network`.

    A network of one channel gets their luminance.
    `info` records the architecture, the preprocessing and every assumption made about them.
    """

    def __init__(self, loaded: LoadedModel, info: ModelInfo) -> None:
        super().__init__()
        self.network = network = loaded.network
        self.name = loaded.name
        self._loaded = loaded
        self.info = info
        self._channels = info.channels
        self.training = getattr(network, "training", False)  # Frozen TorchScript has no mode.
        self._mean: Tensor
        self._std: Tensor
        device = next((parameter.device for parameter in network.parameters()), None)
        for buffer, values in (("_mean", info.mean), ("_std", info.std)):
            channels = torch.tensor(values, dtype=torch.float32, device=device).view(1, 3, 1, 1)
            self.register_buffer(buffer, channels, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the network's output for a batch of pixels in 0..1."""
        return self._run((pixels - self._mean) / self._std)

    def _run(self, normalised: Tensor) -> Tensor:
        output: Tensor = self.network(self._as_taken(normalised))
        return self._scores(output) if self.info.output else output

    def _scores(self, output: object) -> Tensor:
        # An ONNX session computes only the chosen output.
        return chosen_output(output, None if self._loaded.graph else self.info.output, self.name)

    def _as_taken(self, pixels: Tensor) -> Tensor:
        if self._channels == "grey":
            # These are Pillow's weights (ITU-R 601). In this form, a grey image keeps its exact values.
            red, green, blue = pixels[:, :1], pixels[:, 1:2], pixels[:, 2:]
            return green + 0.299 * (red - green) + 0.114 * (blue - green)
        return pixels.flip(1) if self._channels == "bgr" else pixels


def classifier_of(loaded: LoadedModel, options: ModelOptions, sha256: str | None = None) -> Classifier:
    """Decide the model's preprocessing from `options` and its hints, and return it as a `Classifier`.

    Pass `sha256` if the weights' digest is already known, to avoid hashing them again.
    """
    loaded = replace(loaded, hints=with_flags(loaded.hints, options))
    values, assumed = resolve_preprocessing(loaded.hints)
    network, graph = loaded.network, loaded.graph
    if loaded.other_architectures:
        others = some_of(loaded.other_architectures, 8)
        assumed.insert(
            0,
            f"Assumed the architecture {loaded.arch}. The same weights also fit {others}. "
            "Set --arch to change it.",
        )
    is_normalised = any(values[key] != value for key, value in UNCHANGED.items())
    if graph and graph.takes_bytes and is_normalised:
        raise BenchbenchError(
            f"{loaded.name} takes pixels as bytes, which cannot be normalised beforehand. Leave --mean and "
            "--std out, and any Normalize of --transform."
        )
    if loaded.hints.normalises_inside and is_normalised:
        assumed.append(
            "Assumed that pixels must be normalised before the network, although it has a normaliser too. "
            "If that normalises them twice, pass --mean 0,0,0 --std 1,1,1."
        )
    names = loaded.class_names
    tensors = chain(network.parameters(), packed_weights(network))
    info = ModelInfo(
        arch=shareable(loaded.arch),
        output=loaded.output,
        sha256=sha256 or (graph.sha256 if graph else weights_digest(network)),
        code_sha256=loaded.code_sha256,
        classes_sha256=hashlib.sha256(json.dumps(names).encode()).hexdigest() if names else None,
        parameters=graph.parameters if graph else sum(tensor.numel() for tensor in tensors),
        identified_by=loaded.identified_by,
        candidates=[loaded.arch, *loaded.other_architectures] if loaded.other_architectures else None,
        trained_on=list(options.trained_on or loaded.trained_on) or None,
        **{**asdict(loaded.origin), "entry": loaded.origin.entry and shareable(loaded.origin.entry)},
        **values,
    )
    return Classifier(loaded, info.with_notices([*loaded.notices, *map(assumption, assumed)]))
