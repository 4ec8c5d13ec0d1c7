"""A hash of the user's own method, which is part of a run's identity.

Nothing but its stream may reach a model that adapts, so the hash comes from code and values, not outputs.
"""

import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import xxhash
from torch import Tensor, nn

from benchbench._benchmarks.computed import code_digest

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def digest_of_function(function: object) -> str:
    """Return a hash of a callable's code, and of the values and the user's other code that it refers to."""
    return xxhash.xxh3_64_hexdigest(_Describer().text_of(function).encode(errors="replace"))[:10]


@dataclass
class _Describer:
    """A walk over objects that refer to each other, which visits each once."""

    seen: dict[int, object] = field(default_factory=dict)

    def text_of(self, value: object) -> str:
        if value is None or isinstance(value, int | float | str | bytes | PurePath | np.generic | range):
            return repr(value)
        if isinstance(value, Enum):
            return str(value)
        if isinstance(value, Tensor | np.ndarray):
            return xxhash.xxh3_64_hexdigest(_numbers(value))
        if isinstance(value, tuple):
            return f"({','.join(map(self.text_of, value))})"
        if id(value) in self.seen:
            return "again"
        self.seen[id(value)] = value
        if isinstance(value, Set):
            return str(sorted(map(self.text_of, value)))
        return self.text_of(tuple(_parts(value)))


def _numbers(array: Tensor | np.ndarray) -> bytes:
    return (array.detach().cpu().double().numpy() if isinstance(array, Tensor) else array).tobytes()


def _parts(value: object) -> Iterable[object]:
    """Return what decides how an object behaves. Of a library's code, that is only its name."""
    match value:
        case list():
            return value
        case Mapping():
            return value.items()
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
        case FunctionType():
            return _of_function(value)
        case ModuleType():
            file = getattr(value, "__file__", None) or ""
            return [Path(file).read_bytes() if _is_users(file) and Path(file).is_file() else value.__name__]
        case type():
            return _of_class(value)
        case nn.Module() if not _is_users_class(type(value)):
            return type(value), value.extra_repr(), value._parameters, value._buffers, value._modules
    # A library's object, such as a logger, holds passing state, unless it is a namespace of settings.
    has_settings = _is_users_class(type(value)) or type(value).__name__.endswith("Namespace")
    return type(value), getattr(value, "__dict__" if has_settings else "__qualname__", None)


def _of_function(function: FunctionType) -> Iterator[object]:
    if _is_users(function.__code__.co_filename):
        yield code_digest(function)
        yield {name: function.__globals__.get(name) for name in _names_in(function.__code__)}
    else:
        yield function.__qualname__
    # A library's decorator holds the user's function in its closure.
    yield from (function.__defaults__, function.__kwdefaults__, inspect.getclosurevars(function).nonlocals)


def _of_class(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    if _is_users_class(kind):
        yield kind.__bases__
        for name, item in vars(kind).items():
            member = getattr(item, "__func__", getattr(item, "fget", item))
            if inspect.isfunction(member) or not name.startswith("__"):
                yield name, member


def _names_in(code: CodeType) -> list[str]:
    inner = (name for item in code.co_consts if isinstance(item, CodeType) for name in _names_in(item))
    return sorted({*code.co_names, *inner})


def _is_users(file: str) -> bool:
    return not (file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file)


def _is_users_class(kind: type) -> bool:
    try:
        return _is_users(inspect.getfile(kind))
    except (TypeError, OSError):  # It is built in, or was typed at a prompt.
        return kind.__module__.partition(".")[0] not in sys.stdlib_module_names
