"""The changes that make a model faster, and the `Runner` that applies them around each pass.

The audit holds each of them to the untouched model. `Trace` shows which of them a model allows.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.overrides import TorchFunctionMode

from benchbench._core.cuda import captured
from benchbench._core.temporary import Swap, swapped
from benchbench._eval.device_model import AdaptiveBatchSize, DeviceModel

_ABOUT_SHAPES = {"__get__", "__len__", "dim", "size", "numel", "stride", "is_contiguous", "is_floating_point"}
# These bring values to the host, or give a shape that depends on values.
_READING_VALUES = {
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item", "tolist"),
    *("numpy", "equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique"),
}


def _is_plain(module: nn.Module, forwards: Sequence[object]) -> bool:
    """Return whether a module runs one of these forwards, with no hook or parametrisation."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    # torch has no public way to list a module's hooks.
    is_changed = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module).forward in forwards and not is_changed and not hasattr(module, "parametrizations")


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Trace(TorchFunctionMode):
    """What the code inside its block did with tensors, which are known by their ids."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: Counter[int] = Counter()
        self.weight_behind: dict[int, Tensor] = {}
        """The weight of the convolution that gave each tensor."""
        self.normalised: dict[int, Tensor] = {}
        """The input of each BatchNorm, by its running mean."""
        self.last_layer: tuple[Tensor, Tensor] | None = None
        """The input and the weight of the last convolution or linear layer."""
        self.reads_values = False
        """Whether Python saw a value, so that another image might take another path through the code."""
        self._alive: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        inputs = _tensors_in([args, *(kwargs or {}).values()])
        # Python reuses the id of a freed object.
        self._alive += [inputs, result]
        if isinstance(result, Tensor) or name not in _ABOUT_SHAPES:
            self.uses.update(map(id, inputs))
        is_masking = name == "__getitem__" and any(item.dtype == torch.bool for item in inputs[1:])
        self.reads_values |= (
            name in _READING_VALUES or is_masking or (name == "where" and len(args) == 1 and not kwargs)
        )
        if func in (torch.conv2d, nn.functional.linear) and len(args) > 1:
            self.last_layer = args[:2]
        if func is torch.conv2d and len(args) > 1:
            self.weight_behind[id(result)] = args[1]
        elif func is nn.functional.batch_norm and len(args) > 1:
            self.normalised[id(args[1])] = args[0]
        return result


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
        and _is_plain(module, _CONVOLUTIONS)
        and all(isinstance(tensor, nn.Parameter | None) for tensor in (module.weight, module.bias))
    }
    folds = []
    for norm in model.modules():
        if not isinstance(norm, nn.BatchNorm2d) or not _is_plain(norm, _NORMS) or norm.training:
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


def _folding(folds: Sequence[Fold]) -> Iterator[Swap]:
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


@dataclass(frozen=True, eq=False)
class HalfPrecision:
    """The changes to a model that runs under autocast to fp16, which keep its errors small.

    Each row that they put in doubt costs an fp32 pass, or eight in fp16. BatchNorm is not folded, so its
    scale and bias stay in fp32. Compiling fuses it with what follows.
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
    layers = (item for item in model.modules() if _is_plain(item, (nn.Linear.forward, nn.Conv2d.forward)))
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
    """A stand-in for one layer's forward, which puts its weight in oneDNN's layout for its first input.

    On a CPU, torch otherwise rearranges a convolution's weights for every batch, and gives linear layers to
    MKL. The operators are those that torch.compile emits for a frozen model, without minutes of compiling.
    """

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
    return _is_plain(module, (nn.Conv2d.forward, nn.Linear.forward)) and type(module.weight) is nn.Parameter


def packing(model: nn.Module, layout: torch.memory_format) -> Iterator[Swap]:
    """Yield the changes that make the model's plain layers use packed weights."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear) and _is_packable(module, layout):
            yield vars(module), "forward", _PackedForward(module)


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
            lambda: _folding(self.folds),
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


class Runner:
    """A model's passes with some speed-ups. Make it and call it inside `untouched.active()`.

    The model is changed only during a pass, so runners of one model can alternate.
    """

    def __init__(
        self,
        untouched: DeviceModel,
        speedups: Speedups,
        batch_size: int,
        *,
        pads: bool = False,
        warns: bool = True,
    ) -> None:
        """Set up the runner. `pads` fills up a short batch, since each new shape would be tuned anew."""
        layout = torch.channels_last if speedups.channels_last else untouched.layout
        self.speedups = speedups
        self.model = replace(untouched, layout=layout, compiled=speedups.compiled)
        self.batch = AdaptiveBatchSize(self.model, batch_size, warns, pads or speedups.compiled)
        self._swaps = speedups.swaps(untouched.classifier, layout)
        self._graphs: dict[tuple[int, torch.dtype], Callable[[Tensor], Tensor] | None] = {}
        """The inputs that it has met, each with its CUDA graph if it has one."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make `self.model` run with the speed-ups inside the block."""
        in_half = (
            torch.autocast(self.model.device.type, torch.float16) if self.speedups.half else nullcontext()
        )
        with swapped(self._swaps), in_half:
            yield

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the logits of the first images, up to a batch. The next call may overwrite them."""
        return self.batch.run(len(pixels), lambda count: self._logits(pixels[:count]))[1]

    def _logits(self, pixels: Tensor) -> Tensor:
        images, size = len(pixels), self.batch.size
        if not self.batch.pads:
            return self._forward(pixels)
        if images < size:
            pixels = torch.cat([pixels, pixels[-1:].expand(size - images, -1, -1, -1)])
        if (key := (size, pixels.dtype)) in self._graphs:
            return (self._graphs[key] or self._forward)(pixels)[:images]
        # The graphs of a batch size that did not fit still hold their memory.
        self._graphs = {other: graph for other, graph in self._graphs.items() if other[0] == size}
        with _without_recompile_limit() if self.speedups.compiled else nullcontext():
            logits = self._forward(pixels)
            self._graphs[key] = captured(self._forward, pixels) if self.speedups.replays else None
        return logits[:images]

    def _forward(self, pixels: Tensor) -> Tensor:
        with self.applied():
            return self.model.forward(pixels)


@contextmanager
def _without_recompile_limit() -> Iterator[None]:
    """Lift Dynamo's limit on recompiling inside the block.

    Dynamo counts by function, and after eight models it would run `Classifier.forward` eagerly.
    """
    from torch._dynamo import config

    with config.patch(cache_size_limit=sys.maxsize, accumulated_cache_size_limit=sys.maxsize):
        yield
