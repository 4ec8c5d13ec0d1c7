"""Folding of each BatchNorm into the convolution before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from benchbench._core.temporary import Swap
from benchbench._eval.inference.tracing import Trace, is_plain

# A subclass with a forward of its own may do anything with its weights.
_CONVOLUTIONS = (nn.Conv2d.forward, Conv2dSame.forward)
_NORMS = (nn.BatchNorm2d.forward, BatchNormAct2d.forward)


@dataclass(frozen=True)
class Fold:
    """A convolution and the BatchNorm that can be merged into it."""

    convolution: nn.Conv2d
    norm: nn.BatchNorm2d
    rest: Callable[[Tensor], Tensor]
    """What the norm's module does besides normalising, such as timm's fused activation."""


def find_folds(model: nn.Module, trace: Trace) -> tuple[Fold, ...]:
    """Return the pairs that can be folded: nothing else uses either module or the tensor between them."""
    if trace.reads_values:
        return ()  # Another image may send a convolution's output elsewhere.
    convolutions = {
        id(module.weight): module
        for module in model.modules()
        if isinstance(module, nn.Conv2d)
        and is_plain(module, _CONVOLUTIONS)
        and all(isinstance(tensor, nn.Parameter | None) for tensor in (module.weight, module.bias))
    }
    folds = []
    for norm in model.modules():
        if not isinstance(norm, nn.BatchNorm2d) or not is_plain(norm, _NORMS) or norm.training:
            continue
        between = trace.normalised.get(id(norm.running_mean))
        weight = trace.weight_behind.get(id(between))
        if (convolution := convolutions.get(id(weight))) is None or norm.running_mean is None:
            continue
        tensors = (between, weight, norm.running_mean, convolution.bias)
        if all(trace.uses[id(tensor)] == 1 for tensor in tensors if tensor is not None):
            after = [norm.drop, norm.act] if isinstance(norm, BatchNormAct2d) else []
            folds.append(Fold(convolution, norm, nn.Sequential(*after).forward))
    return tuple(folds)


def folding(folds: Sequence[Fold]) -> Iterator[Swap]:
    """Yield the changes that apply the folds."""
    for fold in folds:
        convolution, norm = fold.convolution, fold.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        statistics = norm.running_mean, norm.running_var, norm.eps
        weight, bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, *statistics, norm.weight, norm.bias
        )
        yield convolution._parameters, "weight", weight
        yield convolution._parameters, "bias", bias
        yield vars(norm), "forward", fold.rest
