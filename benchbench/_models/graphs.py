"""TorchScript, FX and ONNX graphs, which have a device or a batch size written into them."""

import io
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map


def script_on(script: Any, device: torch.device) -> Any:
    """Return a copy on the device, or the module itself if part of it is Python, which a copy would lose."""
    is_there = device.type == "cpu" and not _leaves_cpu(script)
    if is_there or not all(map(_is_all_script, script.modules())):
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


def retarget_fx(module: fx.GraphModule, device: torch.device, restore: ExitStack) -> None:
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


def in_batches_of(size: int, run: Callable[[Tensor], Any], pixels: Tensor) -> Any:
    """Run any number of images through a graph made for one batch size, padding the last batch."""

    def joined(first: Any, *others: Any) -> Any:
        # The caller reports an output that is not a batch of logits.
        is_batch = isinstance(first, Tensor) and first.shape[:1] == (size,)
        return torch.cat([first, *others])[: len(pixels)] if is_batch else first

    parts = (torch.cat([part, part[-1:].expand(size - len(part), -1, -1, -1)]) for part in pixels.split(size))
    return tree_map(joined, *map(run, parts))
