"""A trace of one forward pass, which shows how a model's layers are joined."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ABOUT_SHAPES = {"__get__", "__len__", "dim", "size", "numel", "stride", "is_contiguous", "is_floating_point"}
# These bring values to the host, or give a shape that depends on values.
_READING_VALUES = {
    *("__bool__", "__int__", "__float__", "__index__", "__contains__", "__array__", "item", "tolist"),
    *("numpy", "equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "unique"),
}


def is_plain(module: nn.Module, forwards: Sequence[object]) -> bool:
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
