"""What keeps fp16's errors small. Each row that they put in doubt costs an fp32 pass, or eight in fp16."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from benchbench._core.temporary import Swap
from benchbench._eval.inference.bn_folding import Fold
from benchbench._eval.inference.tracing import Trace, is_plain


@dataclass(frozen=True, eq=False)
class HalfPrecision:
    """The changes to a model that runs under autocast to fp16.

    BatchNorm is not folded, so its scale and bias stay in fp32. Compiling fuses it with what follows.
    """

    head: nn.Module | None = None
    """The last layer. It stays in fp32, since fp16 would round a logit of 10 by up to 0.004."""
    offsets: Sequence[tuple[nn.BatchNorm2d, Tensor]] = ()
    """For each BatchNorm, how far rounding the weights before it moves the mean of its input."""

    @cached_property
    def _head_in_fp32(self) -> object:
        """The head's fp32 forward, made once since torch.compile would recompile for another object."""
        return self.head is not None and _InFp32(self.head)

    def swaps(self) -> Iterator[Swap]:
        """Yield the changes."""
        if self.head is not None:
            yield vars(self.head), "forward", self._head_in_fp32
        for norm, offset in self.offsets:
            assert norm.running_mean is not None
            yield norm._buffers, "running_mean", norm.running_mean + offset


def find_head(model: nn.Module, trace: Trace, images: int) -> nn.Module | None:
    """Return the model's last layer, if that takes one vector for each image and so costs little."""
    if trace.last_layer is None:
        return None
    features, weight = trace.last_layer
    layers = (item for item in model.modules() if is_plain(item, (nn.Linear.forward, nn.Conv2d.forward)))
    is_small = features.numel() == images * weight.shape[1]
    return next((layer for layer in layers if layer.weight is weight), None) if is_small else None


def rounding_offsets(pairs: Sequence[Fold], run: Callable[[], object]) -> list[tuple[nn.BatchNorm2d, Tensor]]:
    """Return `HalfPrecision.offsets` for the images that `run` passes through the model.

    A weight rounds alike at every pixel, so pooling does not average that error out. This is the bias
    correction of Nagel et al. (2019), and it removes a third to a half of ResNet-50's largest errors.
    """
    means: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        means[layer] = (*args, *kwargs.values())[0].mean((0, 2, 3), keepdim=True)

    with ExitStack() as hooks:
        for pair in pairs:
            hooks.enter_context(pair.convolution.register_forward_pre_hook(note, with_kwargs=True))
        run()

    def offset(layer: nn.Conv2d) -> Tensor:
        error = (layer.weight.half().float() - layer.weight).sum((2, 3), keepdim=True)
        return torch.conv2d(means[layer], error, groups=layer.groups).flatten()

    return [(pair.norm, offset(pair.convolution)) for pair in pairs]


class _InFp32:
    """A stand-in for a layer's forward, which leaves autocast."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            output: Tensor = type(self._layer).forward(self._layer, input.float())
        return output
