"""Device moves for what `Module.to` leaves behind: a graph's constants, and the devices written into it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn


@contextmanager
def constants_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Point the model's graphs and plain tensor attributes at `device` inside the block.

    It works from the module as it is now and not from its file, because the caller may have changed it.
    """
    with ExitStack() as restore:
        for module in list(model.modules()):
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if isinstance(module, fx.GraphModule):
                _retarget_fx(module, device, restore)
            slots: list[dict[str, Any]] = [vars(module), module._modules]
            for slot in slots:
                for name, value in list(slot.items()):
                    if (moved := _moved(value, device)) is not value:
                        restore.callback(slot.__setitem__, name, value)
                        slot[name] = moved
        yield


def _moved(value: object, device: torch.device) -> object:
    if isinstance(value, Tensor):
        # A scalar on the CPU combines with tensors on any device.
        return value if value.is_meta or (value.is_cpu and not value.dim()) else value.to(device)
    if isinstance(value, torch.jit.ScriptModule) and (device.type != "cpu" or _leaves_cpu(value)):
        return _reloaded(value, device)
    return value


def _reloaded(script: Any, device: torch.device) -> Any:
    """Return a copy on the device, or the module itself if part of it is Python, which a copy would lose."""
    if not all(map(_is_all_script, script.modules())):
        return script
    saved = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        try:
            torch.jit.save(script, saved)
        except RuntimeError:  # It calls a function under torch.jit.ignore.
            return script
        saved.seek(0)
        return retargeted_script(torch.jit.load(saved, map_location=device), device)


def _is_all_script(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if not all(isinstance(hook, torch.ScriptFunction) for hook in hooks):
        return False
    # A subclass of ScriptModule may have a forward that was never compiled.
    return type(module).__module__.startswith("torch.") or isinstance(module.forward, torch.ScriptMethod)


def _methods(script: Any) -> list[Any]:
    return [script._c._get_method(name) for name in script._c._method_names()]


def _constants(graph: Any, *kinds: str) -> list[Any]:
    return [node for node in graph.findAllNodes("prim::Constant") if node.output().type().kind() in kinds]


def _devices_in(method: Any) -> set[torch.device]:
    graph = method.inlined_graph  # Its nodes are freed with it.
    values = [node.output().toIValue() for node in _constants(graph, "TensorType", "DeviceObjType")]
    return {getattr(value, "device", value) for value in values}


def _leaves_cpu(script: Any) -> bool:
    return any(device.type != "cpu" for method in _methods(script) for device in _devices_in(method))


def retargeted_script(script: nn.Module, device: torch.device) -> nn.Module:
    """Replace the devices that tracing wrote into a freshly loaded TorchScript module, and return it."""
    for method in _methods(script):
        if _devices_in(method) - {device}:
            torch._C._jit_pass_inline(method.graph)
            for node in _constants(method.graph, "DeviceObjType"):
                node.s_("value", str(device))
    return script


def _retarget_fx(module: fx.GraphModule, device: torch.device, restore: ExitStack) -> None:
    """Do what torch.export's `move_to_device_pass` does to a graph, but reversibly and to a live module."""

    def retargeted(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    changes = [
        (node, field, moved)
        for node in module.graph.nodes
        for field in ("args", "kwargs")
        if (moved := fx.node.map_aggregate(getattr(node, field), retargeted)) != getattr(node, field)
    ]
    if changes:
        restore.callback(module.recompile)
        for node, field, moved in changes:
            restore.callback(setattr, node, field, getattr(node, field))
            setattr(node, field, moved)
        module.recompile()
