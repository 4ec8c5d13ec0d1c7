"""A hash of a user's validation transform, so that a changed transform is a changed model.

The hash covers its code and settings, and what it does to synthetic images. Each shows changes that the
other misses: a branch that those images do not take, or a file that the code reads.
"""

import inspect
import json
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from benchbench._benchmarks.computed import code_digest

IMAGE_LIBRARIES = ("torch", "torchvision", "timm", "PIL", "numpy")
_MAX_DEPTH = 10


def transform_digest(transform: object, outputs: Iterable[Tensor]) -> str:
    """Return a short hash of a transform and of its C x H x W outputs for the synthetic images."""
    text = json.dumps([_described(transform, 0, {}), *map(_summary, outputs)])
    return xxhash.xxh3_64_hexdigest(text.encode())[:10]


def _summary(pixels: Tensor) -> list[int]:
    """Return each quarter's brightness and sharpness, rounded so that machines agree on them."""
    pixels = pixels.double().nan_to_num()
    planes = torch.cat([pixels, (pixels - pixels.roll(1, 1)).abs(), (pixels - pixels.roll(1, 2)).abs()])
    return [*pixels.shape, *(adaptive_avg_pool2d(planes, 2) * 4999).round().long().flatten().tolist()]


def _described(value: Any, depth: int, seen: dict[int, object]) -> object:
    """Return a value's content as plain lists, with nothing that differs from one process to the next."""
    if value is None or isinstance(value, str | bytes | int | float | Enum | torch.dtype | np.generic):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
        return None if array.dtype.hasobject else xxhash.xxh3_64_hexdigest(array.tobytes())
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(item, depth + 1, seen)) for item in value)
    name = getattr(
        value if inspect.isroutine(value) or isinstance(value, type) else type(value), "__name__", ""
    )
    if depth > _MAX_DEPTH or id(value) in seen:
        return name
    seen[id(value)] = value  # Kept alive, so that no other value takes its id.
    return [name, [_described(part, depth + 1, seen) for part in _parts(value)]]


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | ModuleType) or _package_of(value) in sys.stdlib_module_names:
        return ()
    if isinstance(value, FunctionType):
        if _package_of(value) in IMAGE_LIBRARIES:
            return ()
        used = {name: value.__globals__.get(name) for name in sorted(_names_in(value.__code__))}
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return code_digest(value), value.__defaults__, value.__kwdefaults__, captured, used
    state = getattr(value, "__dict__", {})
    if _package_of(value) in IMAGE_LIBRARIES:
        # Private attributes come and go with the library's releases.
        return [item for item in state.items() if item[0] == "_modules" or item[0][0] != "_"]
    return [item for item in vars(type(value)).values() if isinstance(item, FunctionType)], state


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    )
