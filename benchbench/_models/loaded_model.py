"""A model once it is loaded, whatever its source.

A `LoadedModel` is a bare network with what is known about it. A `Classifier` puts the preprocessing in front
of it, and takes pixels in 0..1. Users pickle classifiers, so these classes must keep their names.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, assumption
from benchbench._core.text import shareable, some_of
from benchbench._models.graphs import retarget_fx, script_on
from benchbench._models.preprocessing import PreprocessingHints, normalises, resolve_preprocessing
from benchbench._options import ModelOptions, Weights
from benchbench._results.schema import Identification, ModelInfo, ProbeRecord

ABSENT = -1
"""The index that stands for the output of a class that the model lacks."""

_LOGITS = "logits"
Unstated = Literal["input size", "normalisation", "channel order", "architecture"]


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
    """A network with its weights, and what its source and the user say about it."""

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
    probe: ProbeRecord | None = None
    """The head that --probe has fitted, in which `network` then ends."""
    trained_on: tuple[str, ...] = ()
    """The training data and methods that --trained-on or the checkpoint states."""
    other_architectures: Mapping[str, Callable[[], "LoadedModel"]] = field(default_factory=dict)
    """Other architectures that fit the same weights. Each name maps to a function that builds that model."""
    was_trained_sideways: bool = False
    """Whether the checkpoint records that its training ignored EXIF orientation."""
    takes_any_size: bool = True
    """Whether any input size may work. False if the architecture is known to need one size."""
    has_fixed_preprocessing: bool = False
    """Whether this is a `Classifier` that the caller passed in, whose preprocessing no trial may change."""
    notices: list[Notice] = field(default_factory=list)
    sha256: str | None = None
    """The digest of the weights, once `with_flags` has taken it."""

    def mapped(self, change: Callable[["LoadedModel"], "LoadedModel"]) -> "LoadedModel":
        """Return what `change` makes of it. Its other architectures get that change when they are built."""

        def alike(build: Callable[[], LoadedModel]) -> Callable[[], LoadedModel]:
            return lambda: build().mapped(change)

        others = {arch: alike(build) for arch, build in self.other_architectures.items()}
        return replace(change(self), other_architectures=others)

    def changed(self, *notices: Notice, **fields: Any) -> "LoadedModel":
        """Return a copy with more notices and new field values, which hold for any of its architectures."""
        return self.mapped(lambda model: replace(model, notices=[*model.notices, *notices], **fields))

    def with_flags(self, options: ModelOptions) -> "LoadedModel":
        """Return a copy with the preprocessing that the user states, and the digest of its weights."""
        stated = self.mapped(lambda model: replace(model, hints=model.hints.with_flags(options)))
        return replace(stated, sha256=self.graph.sha256 if self.graph else weights_digest(self.network))

    def assuming(self, values: Mapping[str, Any]) -> "LoadedModel":
        """Return a copy with other assumed preprocessing values. Stated values still override them."""
        return replace(self, hints=replace(self.hints, usual={**self.hints.usual, **values}))

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The stated or assumed values, under the field names of `ModelInfo`."""
        return resolve_preprocessing(self.hints)[0]

    @property
    def unstated(self) -> set[Unstated]:
        """What nothing states about it, and labelled images could show."""
        stated = self.hints.recorded
        is_open: dict[Unstated, bool] = {
            "input size": self.takes_any_size and "input_size" not in stated,
            "normalisation": "mean" not in stated and "std" not in stated,
            "channel order": "channels" not in stated and not self.hints.knows_channels,
            "architecture": bool(self.other_architectures),
        }
        return {name for name in is_open if is_open[name]}

    def description(self) -> ModelInfo:
        """Return what a result records about it, with a notice for each thing that is assumed."""
        values, assumed = resolve_preprocessing(self.hints)
        graph, names = self.graph, self.class_names
        if self.other_architectures:
            others = some_of(self.other_architectures, 8)
            assumed.insert(
                0,
                f"Assumed the architecture {self.arch}. The same weights also fit {others}. "
                f"Set {option('arch')} to change it.",
            )
        if graph and graph.takes_bytes and normalises(values):
            raise BenchbenchError(
                f"{self.name} takes pixels as bytes, which cannot be normalised beforehand. Leave "
                f"{option('mean')} and {option('std')} out, and any Normalize of {option('transform')}."
            )
        tensors = chain(self.network.parameters(), packed_weights(self.network))
        info = ModelInfo(
            arch=shareable(self.arch),
            output=self.output,
            probe=self.probe,
            sha256=self.sha256 or weights_digest(self.network),
            code_sha256=self.code_sha256,
            classes_sha256=hashlib.sha256(json.dumps(names).encode()).hexdigest() if names else None,
            parameters=graph.parameters if graph else sum(tensor.numel() for tensor in tensors),
            identified_by=self.identified_by,
            candidates=[self.arch, *self.other_architectures] if self.other_architectures else None,
            trained_on=list(self.trained_on) or None,
            **{**asdict(self.origin), "entry": self.origin.entry and shareable(self.origin.entry)},
            **values,
        )
        return info.with_notices([*self.notices, *map(assumption, assumed)])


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
        if not self.info.output:
            return output
        # An ONNX session computes only the chosen output.
        return chosen_output(output, None if self._loaded.graph else self.info.output, self.name)

    def _as_taken(self, pixels: Tensor) -> Tensor:
        if self._channels == "grey":
            # These are Pillow's weights (ITU-R 601). In this form, a grey image keeps its exact values.
            red, green, blue = pixels[:, :1], pixels[:, 1:2], pixels[:, 2:]
            return green + 0.299 * (red - green) + 0.114 * (blue - green)
        return pixels.flip(1) if self._channels == "bgr" else pixels


def classifier_of(loaded: LoadedModel, options: ModelOptions) -> Classifier:
    """Return the model with the preprocessing that `options` or its source states, or else the usual one."""
    stated = loaded.with_flags(options)
    return Classifier(stated, stated.description())


def use_a_probe() -> str:
    """Return the way out for a model without a classifier head."""
    return (
        f"To score a backbone, add {option('probe', 'knn')} or linear, which fits a head on training images."
    )


def choose_output(holds_floats: Mapping[str, bool], wanted: str | None, model: object) -> str:
    """Return the name of the output that --output gives, else of the logits, else of the only floats."""
    names = list(holds_floats)
    floats = [name for name in names if holds_floats[name]]
    if wanted is None:
        likely = [_LOGITS] if _LOGITS in floats else floats
    elif wanted not in names and wanted.isdecimal():
        likely = names[int(wanted) :][:1]
    else:
        likely = [wanted]
    if len(likely) == 1 and likely[0] in floats:
        return likely[0]
    if not floats:
        raise BenchbenchError(f"{model} returns no tensor of floats. Make it return its logits.")
    problem = "several outputs" if wanted is None else f"no output of floats called {wanted}"
    raise BenchbenchError(
        f"{model} has {problem}. Choose the class scores among {some_of(floats, 8)} with {option('output')}."
        + (f" {use_a_probe()}" if "last_hidden_state" in names else "")
    )


def chosen_output(output: object, wanted: str | None, model: str) -> Tensor:
    """Return the tensor to score of what a network returned: a tensor, a tuple, a mapping or an object."""
    if isinstance(output, Tensor):
        if wanted not in (None, "0", _LOGITS):
            raise BenchbenchError(f"{model} has only one output. Leave {option('output')} out.")
        return output
    parts = _by_name(output)
    holds_floats = {
        name: isinstance(part, Tensor) and part.is_floating_point() for name, part in parts.items()
    }
    found = parts[choose_output(holds_floats, wanted, model)]
    assert isinstance(found, Tensor)
    return found


def _by_name(output: object) -> dict[str, object]:
    if isinstance(output, Mapping):
        return {str(name): part for name, part in output.items()}
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
    names = (
        [item.name for item in fields(output)] if is_dataclass(output) else getattr(output, "__dict__", ())
    )
    return {name: getattr(output, name, None) for name in (*names, _LOGITS)}


def packed_weights(network: nn.Module) -> Iterator[Tensor]:
    """Yield the weights and biases of quantised layers, and the constants of frozen TorchScript."""
    held = [getattr(module, "_packed_params", None) for module in network.modules()]
    if isinstance(network, torch.jit.ScriptModule) and not network.state_dict():
        held += network.code_with_constants[1].const_mapping.values()
    for item in held:
        if isinstance(item, torch.ScriptObject) and item._has_method("unpack"):  # type: ignore[attr-defined]
            yield from (part for part in item.unpack() if isinstance(part, Tensor))  # type: ignore[attr-defined]
        elif isinstance(item, Tensor):
            yield item


def quantises_by_batch(network: nn.Module) -> bool:
    """Return whether some layer picks the scale of its rounding from the batch that it is given."""
    if isinstance(network, torch.jit.ScriptModule):
        return "_dynamic" in str(network.inlined_graph)
    return any("quantized.dynamic" in type(module).__module__ for module in network.modules())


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


@contextmanager
def constants_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move what `Module.to` leaves behind to `device` inside the block: graphs and plain tensor attributes.

    It works from the module as it is now and not from its file, because the caller may have changed it.
    """

    def moved(value: object) -> object:
        if isinstance(value, Tensor):
            # A scalar on the CPU combines with tensors on any device.
            return value if value.is_meta or (value.is_cpu and not value.dim()) else value.to(device)
        return script_on(value, device) if isinstance(value, torch.jit.ScriptModule) else value

    with ExitStack() as restore:
        for module in list(model.modules()):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if isinstance(module, fx.GraphModule):
                retarget_fx(module, device, restore)
            slots: list[dict[str, Any]] = [vars(module), module._modules]
            for slot in slots:
                for name, value in list(slot.items()):
                    if (there := moved(value)) is not value:
                        restore.callback(slot.__setitem__, name, value)
                        slot[name] = there
        yield
