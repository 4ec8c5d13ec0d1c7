"""Fast construction of a network whose weights a checkpoint will replace."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
_RESCALINGS = {"erfinv_", "mul_", "add_", "div_", "clamp_"}


class _BlankParameters(TorchFunctionMode):
    """A mode that skips the initialisation of parameters.

    Buffers are still computed, as a file may lack them.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        name = getattr(func, "__name__", "")
        # Some constructors fill large tables cell by cell, which is wasted on a tensor without values.
        if name == "__setitem__" and getattr(target, "is_meta", False):
            return None
        if name in _RANDOM_FILLS and isinstance(target, nn.Parameter):
            with torch.no_grad():
                return target.zero_()
        if name in _RESCALINGS and isinstance(target, nn.Parameter):
            return target
        return func(*args, **kwargs)


class _ParametersOnMeta(TorchFunctionMode):
    """A mode that sends torch.empty, with which layers allocate their parameters, to the meta device."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def without_weights() -> AbstractContextManager[Any]:
    """Return a context in which layers get their parameters on the meta device, but other tensors are real.

    It serves constructors that compute with tensors, which fails under torch.device("meta").
    """
    return _ParametersOnMeta()


def without_random_weights() -> AbstractContextManager[Any]:
    """Return a context in which parameters are filled with zeros, not with random values."""
    return _BlankParameters()
