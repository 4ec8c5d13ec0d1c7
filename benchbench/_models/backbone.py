"""A network without its head, which gives one vector of features for each image."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from benchbench._core.errors import BenchbenchError
from benchbench._models.loaded_model import LoadedModel, chosen_output
from benchbench._models.sources.clip import ZERO_SHOT, ZeroShot
from benchbench._models.sources.transformers import _Logits

# What may follow a classifier's last layer.
_ENDINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda logits: logits,
    lambda logits: logits.softmax(1),
    lambda logits: logits.log_softmax(1),
    torch.sigmoid,
)
_LIBRARIES = ("timm.", "benchbench._architectures.")


class Backbone(nn.Module):
    """The features of any network: its output, or the input of its last layer if that is a head."""

    features = "the network's whole output"
    """Which values it gives. It is part of a run's identity, so the words must not change."""
    takes_bgr = False
    _output: str | None = None

    def __init__(self, network: nn.Module, name: str) -> None:
        super().__init__()
        self.network: Any = network
        self.training = getattr(network, "training", False)
        self._name = name
        self._head: str | None = None
        self._has_class_token = any(
            "cls_token" in key or "class_token" in key for key, _ in network.named_parameters()
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """Return N x D features. A map is averaged, and so are tokens unless the first is a class token."""
        values = self._values(pixels.flip(1) if self.takes_bgr else pixels)
        if values.dim() == 3:
            return values[:, 0] if self._has_class_token else values.mean(1)
        return values.mean((2, 3)) if values.dim() == 4 else values

    def _values(self, pixels: Tensor) -> Tensor:
        if not self._head:
            return chosen_output(self.network(pixels), self._output, self._name)
        # A hook for one pass leaves the caller's module as it was.
        seen: list[Tensor] = []
        with self.network.get_submodule(self._head).register_forward_pre_hook(
            lambda _, args, kwargs: seen.append((*args, *kwargs.values())[0]), with_kwargs=True
        ):
            self.network(pixels)
        return seen[-1]

    def set_head_aside(self, run: Callable[[], Tensor]) -> None:
        """Find the layer, if any, that gives the outputs of `run`, and from now on return its input."""
        calls: list[tuple[str, Tensor]] = []
        with ExitStack() as hooks:
            for name, layer in self.network.named_modules():
                if name and isinstance(layer, nn.Linear | nn.Conv2d):
                    hooks.enter_context(
                        layer.register_forward_hook(
                            lambda _, __, out, name=name: calls.append((name, out.flatten(1).float().clone()))
                        )
                    )
            outputs = run()
        for name, found in calls:
            if found.shape == outputs.shape and any(torch.allclose(end(found), outputs) for end in _ENDINGS):
                self._head, self.features = name, f"the input of the layer '{name}'"


class _Chosen(Backbone):
    """The output that the user chose, whatever layer gives it."""

    def __init__(self, network: nn.Module, name: str, output: str, *, is_graph: bool) -> None:
        super().__init__(network, name)
        self.features = f"the output {output}"
        # An ONNX session computes only the chosen output.
        self._output = None if is_graph else output


class _Timm(Backbone):
    """A timm network, whose own code pools its features."""

    features = "timm's pre-logits"

    def _values(self, pixels: Tensor) -> Any:
        return self.network.forward_head(self.network.forward_features(pixels), pre_logits=True)


class _Clip(Backbone):
    """The image tower of an open_clip model, with its projection."""

    features = "CLIP's image embedding"

    def _values(self, pixels: Tensor) -> Any:
        return self.network(pixels)


class _Transformers(Backbone):
    """The base model of a transformers network."""

    features = "the class token or pooled output"

    def _values(self, pixels: Tensor) -> Any:
        found: Mapping[str, Tensor] = self.network(pixels, return_dict=True)
        # A ViT's pooler adds a dense layer, which most checkpoints leave untrained.
        is_dense = hasattr(getattr(self.network, "pooler", None), "dense")
        if "pooler_output" in found and not is_dense:
            return found["pooler_output"]
        if "last_hidden_state" not in found:
            raise BenchbenchError(
                f"{self._name} gives no hidden state. Return its features from file.py:function."
            )
        return found["last_hidden_state"]


def as_backbone(loaded: LoadedModel) -> LoadedModel:
    """Return the model with a `Backbone` for its network. Only a plain one may still hide a head."""
    network: Any = loaded.network
    backbone: Backbone
    inner: Any = network.model if isinstance(network, _Logits) else network
    if loaded.output:
        backbone = _Chosen(inner, loaded.name, loaded.output, is_graph=bool(loaded.graph))
    elif hasattr(inner, "base_model_prefix"):
        backbone = _Transformers(getattr(inner, "vision_model", inner.base_model), loaded.name)
    elif isinstance(network, ZeroShot) or (hasattr(network, "encode_image") and hasattr(network, "visual")):
        backbone = _Clip(getattr(network, "clip", network).visual, loaded.name)
    # A subclass's own forward may do more than its two halves.
    elif hasattr(network, "forward_head") and getattr(network.forward, "__module__", "").startswith(
        _LIBRARIES
    ):
        backbone = _Timm(network, loaded.name)
    else:
        backbone = Backbone(network, loaded.name)
    backbone.takes_bgr = inner is not network and network.takes_bgr
    notices = [notice for notice in loaded.notices if notice != ZERO_SHOT]
    return replace(loaded, network=backbone, output=None, class_names=None, notices=notices)
