"""Conversion of the output of `unpickle` to dicts, lists, numbers, strings and tensors."""

from typing import Any

import numpy as np
from torch import Tensor

from benchbench._models.checkpoint import limits
from benchbench._models.checkpoint.unpickle import InertObject

# Configs hold settings within a few objects. Further in lie loggers and trainers, which link to everything.
_MAX_OBJECT_DEPTH = 4
_MAX_ARRAY_LENGTH = 64
_PARAMETER = "torch.nn.parameter.Parameter"
# OmegaConf, mmengine and ml_collections keep a node's value in these attributes.
_VALUE_ATTRIBUTES = ("_content", "_val", "_cfg_dict", "_fields")


class ModuleWeights(dict[str, Any]):
    """The state dict of a whole pickled module, read without importing its class."""

    class_name = ""


def to_plain(content: Any) -> Any:
    """Replace each `InertObject` in `content` with the plain values that it holds."""
    return _Converter().convert(content, 0, 0)


class _Converter:
    """A converter that handles each object once, so shared and cyclic references cost nothing extra."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}

    def convert(self, value: Any, depth: int, objects: int) -> Any:
        if not isinstance(value, dict | list | tuple | InertObject):
            return value
        if depth > limits.DEPTH:
            raise limits.PastLimit(f"nests more than {limits.DEPTH} levels deep")
        if id(value) not in self._done:
            self._done[id(value)] = None  # A reference cycle resolves to None.
            self._done[id(value)] = self._new(value, depth + 1, objects)
        return self._done[id(value)]

    def _new(self, value: Any, depth: int, objects: int) -> Any:
        if isinstance(value, dict):
            return {key: self.convert(item, depth, objects) for key, item in value.items()}
        if isinstance(value, InertObject):
            return self._object(value, depth, objects)
        return [self.convert(item, depth, objects) for item in value]

    def _object(self, value: InertObject, depth: int, objects: int) -> Any:
        state = value.state if isinstance(value.state, dict) else {}
        if value.name.startswith("numpy."):
            return _numpy_values(value)
        if value.name == "torch.Size" and value.arguments:
            return self.convert(value.arguments[0], depth, objects)
        if value.name == _PARAMETER:
            return value.arguments[0] if value.arguments else None
        if "_modules" in state and "_parameters" in state:
            return self._module(value, depth, objects)
        if value.items or value.elements:
            return self._new(value.items or value.elements, depth, objects)
        if value.name == "collections.OrderedDict":
            # Python 2 passed the items as an argument.
            pairs = self.convert(value.arguments[0], depth, objects) if value.arguments else []
            return {key: item for key, item in pairs if isinstance(key, str)}
        if attribute := next((name for name in _VALUE_ATTRIBUTES if name in state), None):
            return self.convert(state[attribute], depth, objects)
        return self._new(state, depth, objects + 1) if state and objects < _MAX_OBJECT_DEPTH else None

    def _module(self, module: InertObject, depth: int, objects: int) -> ModuleWeights:
        def part(name: str) -> dict[Any, Any]:
            return self.convert(module.state.get(name), depth, objects) or {}

        weights = ModuleWeights()
        weights.class_name = module.name
        weights.update(part("_parameters"))
        unsaved = getattr(module.state.get("_non_persistent_buffers_set"), "arguments", None) or [()]
        weights.update({name: buffer for name, buffer in part("_buffers").items() if name not in unsaved[0]})
        for name, child in part("_modules").items():
            weights.update({f"{name}.{key}": tensor for key, tensor in (child or {}).items()})
        if len(weights) > limits.TENSORS:
            raise limits.PastLimit(f"has a module of over {limits.TENSORS:,} tensors")
        for key in [key for key, tensor in weights.items() if not isinstance(tensor, Tensor)]:
            del weights[key]
        return weights


def _numpy_values(value: InertObject) -> Any:
    """Decode a scalar or a short array pickled by NumPy 1 or 2. Longer arrays are not settings."""
    try:
        match value.name.rpartition(".")[2], value.arguments:
            case "scalar", (dtype, content):
                return _decode(dtype, content)[0]
            case "_frombuffer", (content, dtype, *_):
                return _decode(dtype, content)
            case "_reconstruct", _:
                return _decode(value.state[2], value.state[4])
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        pass
    return None


def _decode(dtype: InertObject, content: Any) -> list[Any]:
    code = dtype.arguments[0] if dtype.arguments else None
    if isinstance(content, InertObject) and content.arguments:
        content = content.arguments[0]
    content = content.encode("latin1") if isinstance(content, str) else content
    if not (isinstance(code, str) and code[:1] in "biufU" and code[1:].isdigit()):
        raise TypeError
    values = np.frombuffer(content, np.dtype(code).newbyteorder(dtype.state[1]))
    if len(values) > _MAX_ARRAY_LENGTH:
        raise ValueError
    return list(values.tolist())
