"""Running a module that belongs to the caller, and handing it back untouched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def borrowed(model: nn.Module, device: torch.device, layout: torch.memory_format) -> Iterator[None]:
    """Inside, the model is in eval mode and float32 on the device.

    Module.to() would rewrite the caller's parameters and gradients in place, and a deep copy would
    part the model from its hooks. So stand-ins take the tensors' places for a while.
    """
    stand_ins: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) not in stand_ins:
            is_parameter = isinstance(tensor, nn.Parameter)
            moved = tensor.detach().to(
                device,
                torch.float32 if tensor.is_floating_point() else tensor.dtype,
                copy=not is_parameter,  # Some modules update their buffers even in eval mode.
                memory_format=layout if tensor.dim() == 4 else torch.preserve_format,
            )
            stand_ins[id(tensor)] = nn.Parameter(moved, requires_grad=False) if is_parameter else moved
        return stand_ins[id(tensor)]

    with ExitStack() as restore:
        restore.callback(
            _restore_modes, [(module, getattr(module, "training", None)) for module in model.modules()]
        )
        for module in model.modules():
            slots: list[dict[str, Any]] = [module._parameters, module._buffers]
            for tensors in slots:
                for name, tensor in list(tensors.items()):
                    if tensor is not None:
                        restore.callback(tensors.__setitem__, name, tensor)
                        tensors[name] = stand_in(tensor)
        model.eval()
        restore.enter_context(torch.no_grad())
        gpus = [device] if device.type == "cuda" else []
        restore.enter_context(torch.random.fork_rng(devices=gpus))
        # A model that draws random numbers should not depend on what the caller drew before.
        torch.default_generator.manual_seed(0)
        if gpus:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


def _restore_modes(modes: list[tuple[nn.Module, bool | None]]) -> None:
    for module, training in modes:
        if training is not None:
            module.training = training
