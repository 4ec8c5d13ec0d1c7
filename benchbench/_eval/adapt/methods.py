"""The built-in methods. Each answers a batch with the logits of the pass before its step."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from benchbench._results.schema import Adaptation

Forward = Callable[[Tensor], Tensor]
"""What gives the logits for a batch of pixels."""

# SAR leaves these alone: a ResNet's last stage, and a ViT's last blocks and final norm.
_TOP_LAYERS = re.compile(
    r"(^|\.)(layer4|(blocks\.|resblocks\.|encoder\.layers?\.|encoder_layer_)(9|10|11))\."
    r"|^((backbone|network|model|module|encoder|visual|vit|deit|dinov2)\.)*(norm|ln|ln_post|layernorm)(\.|$)"
)
_OLD_SHARE = 0.9
_LOWEST_LOGIT = -1e30


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    """Return the layers that can normalise by their batch."""
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


def learning_parameters(network: nn.Module, method: str) -> list[nn.Parameter]:
    """Return the scales and shifts that a method's steps change."""
    found = {
        parameter: None
        for name, layer in network.named_modules()
        if isinstance(layer, _BatchNorm | nn.GroupNorm | nn.LayerNorm)
        and not (method == "sar" and _TOP_LAYERS.search(name))
        for kind, parameter in layer.named_parameters(recurse=False)
        if kind in ("weight", "bias")
    }
    return [] if method == "norm" else list(found)


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of each row's softmax, in nats."""
    # A class that the head lacks has a logit of minus infinity, and zero times that is not a number.
    logits = logits.clamp(min=_LOWEST_LOGIT)
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


class Norm:
    """Batch statistics in place of the stored ones. All other layers stay in eval mode."""

    def __init__(self, network: nn.Module, forward: Forward, adaptation: Adaptation) -> None:
        """Set up `network`, which is a copy and which `forward` runs."""
        self._forward, self._settings = forward, adaptation.settings
        self._parameters = learning_parameters(network, adaptation.method)
        for parameter in self._parameters:
            parameter.requires_grad_(True)
        self._unproved = batch_norms(network)
        for layer in self._unproved:
            layer.running_mean = layer.running_var = None
            layer.track_running_stats = False
            # Not train(), which would reach a dropout inside it. SyncBatchNorm would mix the ranks' streams.
            layer.training = not isinstance(layer, nn.SyncBatchNorm)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        # Otherwise plain answers would pass for adapted ones. A step would fail for lack of gradients.
        layers, self._unproved, used = self._unproved, [], set[nn.Module]()
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: used.add(layer)))
            logits = self._forward(pixels)
        if layers and not used:
            raise RuntimeError("the forward pass of its copy calls none of that copy's BatchNorm layers")
        return logits

    def fisher(self, batches: Iterable[Tensor]) -> list[Tensor]:
        """Return each parameter's mean squared gradient, with the model's own answers as the labels."""
        sums, count = [torch.zeros_like(parameter) for parameter in self._parameters], 0
        for pixels in batches:
            logits, count = self._forward(pixels), count + 1
            loss = nn.functional.cross_entropy(logits, logits.argmax(1))
            gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
            sums = [total + gradient**2 for total, gradient in zip(sums, gradients, strict=True)]
        return [total / max(count, 1) for total in sums]


class Tent(Norm):
    """One step on each batch's mean entropy (Wang et al., 2021)."""

    def __init__(self, network: nn.Module, forward: Forward, adaptation: Adaptation) -> None:
        super().__init__(network, forward, adaptation)
        self._start = [parameter.detach().clone() for parameter in self._parameters]
        rate, momentum = self._settings["rate"], self._settings.get("momentum")
        self._optimiser = (
            torch.optim.Adam(self._parameters, rate)
            if adaptation.optimiser == "adam"
            else torch.optim.SGD(self._parameters, rate, momentum or 0)
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        logits = self._forward(pixels)
        self._learn(pixels, logits)
        return logits

    def _learn(self, pixels: Tensor, logits: Tensor) -> None:
        self._find_gradients(entropy(logits).mean())
        self._optimiser.step()

    def _find_gradients(self, loss: Tensor) -> None:
        self._optimiser.zero_grad()
        torch.autograd.backward(loss)


class Eata(Tent):
    """Tent on the images that are confident and unlike earlier ones (Niu et al., 2022)."""

    importance: Sequence[Tensor] = ()
    """The Fisher information, which holds each parameter near its start. Without it this is ETA."""
    _usual: Tensor | None = None
    """The running mean of the softmax over the images that were learnt from."""

    def _learn(self, pixels: Tensor, logits: Tensor) -> None:
        entropies, limit = entropy(logits), self._settings["max_entropy"]
        probabilities, is_kept = logits.detach().softmax(1), entropies < limit
        if self._usual is not None:
            likeness = torch.cosine_similarity(self._usual[None], probabilities, 1)
            is_kept &= likeness < self._settings["max_cosine"]
        if not len(kept := entropies[is_kept]):
            return
        mean = probabilities[is_kept].mean(0)
        self._usual = mean if self._usual is None else _OLD_SHARE * self._usual + (1 - _OLD_SHARE) * mean
        loss = (kept * (kept.detach() - limit).exp().reciprocal()).mean()
        for weight, parameter, start in zip(self.importance, self._parameters, self._start, strict=False):
            loss = loss + self._settings["fisher_weight"] * (weight * (parameter - start) ** 2).sum()
        self._find_gradients(loss)
        self._optimiser.step()


class Sar(Tent):
    """Sharpness-aware steps on the confident images, and a new start on collapse (Niu et al., 2023)."""

    _usual_loss: float | None = None

    def _learn(self, pixels: Tensor, logits: Tensor) -> None:
        entropies, limit = entropy(logits), self._settings["max_entropy"]
        is_kept = entropies < limit
        self._find_gradients(entropies[is_kept].mean())
        before = [parameter.detach().clone() for parameter in self._parameters]
        self._climb()
        entropies = entropy(self._forward(pixels))
        loss = entropies[is_kept & (entropies < limit)].mean()
        # With no image left the gradients are zero, and the momentum alone makes the step.
        self._find_gradients(loss)
        self._put_back(before)
        self._optimiser.step()
        if not math.isnan(value := loss.item()):
            usual = self._usual_loss
            self._usual_loss = value if usual is None else _OLD_SHARE * usual + (1 - _OLD_SHARE) * value
        if self._usual_loss is not None and self._usual_loss < self._settings["restart_below"]:
            self._put_back(self._start)

    @torch.no_grad()
    def _climb(self) -> None:
        gradients = {item: item.grad for item in self._parameters if item.grad is not None}
        length = torch.stack([gradient.norm() for gradient in gradients.values()]).norm()
        scale = self._settings["radius"] / (length + 1e-12)
        for parameter, gradient in gradients.items():
            parameter.add_(gradient * scale)

    @torch.no_grad()
    def _put_back(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.copy_(value)


METHODS: dict[str, type[Norm]] = {"norm": Norm, "tent": Tent, "eata": Eata, "eta": Eata, "sar": Sar}
