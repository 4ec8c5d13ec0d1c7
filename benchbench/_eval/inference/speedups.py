"""The changes that make a model faster. The audit holds each of them to the untouched model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from benchbench._core.temporary import Swap, swapped
from benchbench._eval.inference.bn_folding import Fold, folding
from benchbench._eval.inference.half_precision import HalfPrecision
from benchbench._eval.inference.weight_packing import packing


@dataclass(frozen=True)
class Speedups:
    """One way to run a model. Without any, it is the untouched model."""

    channels_last: bool = False
    folds: tuple[Fold, ...] = ()
    packs: bool = False
    """Whether the weights are packed for oneDNN, which allows no gradients."""
    half: HalfPrecision | None = None
    """Set if it runs under autocast to fp16, so that near ties must be rerun."""
    compiled: bool = False
    replays: bool = False
    """Whether each pass is the replay of a CUDA graph."""

    def __bool__(self) -> bool:
        return self != Speedups()

    def __str__(self) -> str:
        names = {
            "fp16": self.half,
            "channels-last": self.channels_last,
            "folded BatchNorm": self.folds,
            "packed weights": self.packs,
            "torch.compile": self.compiled,
            "a CUDA graph": self.replays,
        }
        return ", ".join(name for name, is_used in names.items() if is_used)

    def swaps(self, model: nn.Module, layout: torch.memory_format) -> list[Swap]:
        """Return the changes to a model that is on its device. They are cheap to make around each pass."""
        steps: list[Callable[[], Iterable[Swap]]] = [
            lambda: folding(self.folds),
            lambda: _in_channels_last(model) if self.channels_last else (),
            lambda: packing(model, layout) if self.packs else (),
            lambda: self.half.swaps() if self.half else (),
        ]
        swaps: list[Swap] = []
        with ExitStack() as restore:
            for step in steps:  # Each works on the weights that the last one left.
                restore.enter_context(swapped(new := list(step())))
                swaps += new
        return swaps


def may_convolve(network: nn.Module) -> bool:
    """Return whether channels-last could help. Frozen TorchScript hides its weights, so it counts too."""
    tensors = (*network.parameters(), *network.buffers())
    return isinstance(network, torch.jit.ScriptModule) or any(tensor.dim() == 4 for tensor in tensors)


def _in_channels_last(model: nn.Module) -> Iterator[Swap]:
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.dim() == 4:
                moved = weight.detach().to(memory_format=torch.channels_last)
                yield module._parameters, name, nn.Parameter(moved, requires_grad=False)
