"""Convolutions and linear layers on weights that are already in oneDNN's own layout.

On a CPU, torch otherwise rearranges a convolution's weights for every batch, and gives linear layers to MKL.
The operators are those that torch.compile emits for a frozen model, without the minutes of compiling.
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from benchbench._core.temporary import Swap
from benchbench._eval.inference.tracing import is_plain

_OPERATORS = (
    "_reorder_convolution_weight",
    "_convolution_pointwise",
    "_reorder_linear_weight",
    "_linear_pointwise",
)
_NO_ACTIVATION: tuple[str, list[float], str] = "none", [], ""


def can_pack() -> bool:
    """Return whether this processor and this build of torch have the operators."""
    return (
        torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and all(hasattr(torch.ops.mkldnn, name) for name in _OPERATORS)
    )


class _PackedForward:
    """A stand-in for one layer's forward, which packs its weight for the first input that it gets."""

    def __init__(self, layer: nn.Conv2d | nn.Linear) -> None:
        self._layer, self._weight, self._version = layer, layer.weight, layer.weight._version
        self._packed: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        layer, operators = self._layer, torch.ops.mkldnn
        if not self._suits(input):
            return type(layer).forward(layer, input)  # type: ignore[arg-type]
        if isinstance(layer, nn.Linear):
            if self._packed is None:
                self._packed = operators._reorder_linear_weight(
                    self._weight, input.numel() // input.shape[-1]
                )
            return cast(Tensor, operators._linear_pointwise(input, self._packed, layer.bias, *_NO_ACTIVATION))
        shape = layer.padding, layer.stride, layer.dilation, layer.groups
        if self._packed is None:
            self._packed = operators._reorder_convolution_weight(self._weight, *shape, input.shape)
        output = operators._convolution_pointwise(input, self._packed, layer.bias, *shape, *_NO_ACTIVATION)
        return cast(Tensor, output)

    def _suits(self, input: Tensor) -> bool:
        layer = self._layer
        # A model's own code may edit its weights, take gradients or switch to another precision.
        is_unchanged = layer.weight is self._weight and layer.weight._version == self._version
        is_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        is_usual = type(input) is Tensor and input.dtype == torch.float32 and not input.is_nested
        is_batch = input.dim() >= 2 if isinstance(layer, nn.Linear) else input.dim() == 4
        return is_unchanged and is_inference and is_usual and is_batch and input.numel() > 0


def _is_packable(module: nn.Module, layout: torch.memory_format) -> bool:
    if isinstance(module, nn.Conv2d):
        # The packed operator always answers in channels-last.
        is_usual = module.padding_mode == "zeros" and not isinstance(module.padding, str)
        is_own_code = type(module)._conv_forward is not nn.Conv2d._conv_forward
        if not is_usual or is_own_code or layout != torch.channels_last:
            return False
    return is_plain(module, (nn.Conv2d.forward, nn.Linear.forward)) and type(module.weight) is nn.Parameter


def packing(model: nn.Module, layout: torch.memory_format) -> Iterator[Swap]:
    """Yield the changes that make the model's plain layers use packed weights."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear) and _is_packable(module, layout):
            yield vars(module), "forward", _PackedForward(module)
