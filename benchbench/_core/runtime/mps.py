"""A workaround that keeps gradients right on Apple's GPUs.

In some releases of torch, BatchNorm's backward pass on MPS is silently wrong unless its input is contiguous.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


def needs_contiguous_gradients(device: torch.device) -> bool:
    """Return whether a backward pass on this device must avoid the channels-last layout."""
    return device.type == "mps"


def guard_batch_norms(network: nn.Module, device: torch.device) -> ExitStack:
    """Make each BatchNorm's input contiguous on MPS, until the returned stack is closed.

    A contiguous batch is not enough, because a network that permutes tokens into a grid makes its own layout.
    """
    hooks = ExitStack()
    for module in network.modules() if needs_contiguous_gradients(device) else ():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            hooks.callback(module.register_forward_pre_hook(_contiguous).remove)
    return hooks


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(item.contiguous() if isinstance(item, Tensor) else item for item in inputs)
