"""A cache of what checks found out about a live module, so that a later call can skip them."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

_Found = TypeVar("_Found")

_CHECKS: WeakKeyDictionary[nn.Module, dict[str, tuple[object, Any]]] = WeakKeyDictionary()


def cached_check(network: nn.Module, name: str, inputs: object, check: Callable[[], _Found]) -> _Found:
    """Return what `check` finds, without running it if it last ran on this module with equal `inputs`.

    `inputs` must hold everything that the finding depends on. Neither may refer to the module itself.
    """
    earlier = _CHECKS.setdefault(network, {})
    if name not in earlier or earlier[name][0] != inputs:
        earlier[name] = inputs, check()
    return earlier[name][1]  # type: ignore[no-any-return]
