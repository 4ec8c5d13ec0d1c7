"""The reader of users' pickles, which treats them as data and neither imports nor calls what they name.

torch.load(weights_only=True) refuses a whole file if a Namespace, NumPy scalar or config is saved beside the
weights, and no allow-list covers them all. Here every such object becomes an `InertObject`.
"""

import io
import pickle
import re
from collections.abc import Callable, Mapping
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

MAX_INSTRUCTIONS = 10_000_000

Builders = Mapping[str, Callable[..., Any]]
"""Functions of ours, by the dotted name of the pickled call that each stands in for."""


class InertObject:
    """A record of a pickled class, function or instance, with its arguments and state."""

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name = name
        self.arguments = arguments
        """None for the class or function itself."""
        self.state: Any = None
        self.items: dict[Any, Any] = {}
        self.elements: list[Any] = []

    def extend(self, elements: list[Any]) -> None:
        """Record items that the pickle appends to a list-like object."""
        self.elements += elements

    def append(self, element: Any) -> None:
        """Record one item that the pickle appends to a list-like object."""
        self.elements.append(element)


def _key(key: Any) -> Any:
    """Replace unusual dict keys with a placeholder.

    Hashing a deeply nested tuple would overflow the C stack.
    """
    is_flat = key is None or isinstance(key, str | int | float | bytes | InertObject)
    return key if is_flat else InertObject("key")


class _LimitedDispatch(dict[int, Callable[[Any], None]]):
    """A table of opcodes that raises once more than MAX_INSTRUCTIONS have been looked up."""

    done = 0

    def __getitem__(self, opcode: int) -> Callable[[Any], None]:
        self.done += 1
        if self.done > MAX_INSTRUCTIONS:
            raise pickle.UnpicklingError(f"it is over the limit of {MAX_INSTRUCTIONS:,} instructions")
        return super().__getitem__(opcode)


class _InertUnpickler(pickle._Unpickler):
    """An unpickler that replaces each instruction that would call, hash or change an object.

    It extends the pure-Python unpickler, because the C one does not let instructions be replaced.
    """

    stack: list[Any]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]

    def __init__(self, stream: IO[bytes], builders: Builders, persistent: Callable[[Any], Any]) -> None:
        super().__init__(stream, encoding="latin1")
        # Protocol 2 has no instruction for bytes, and writes them as this call.
        self._builders = {"_codecs.encode": lambda text, *_: text.encode("latin1"), **builders}
        self._persistent = persistent
        own = type(self)
        replaced: dict[bytes, Callable[[Any], None]] = {
            pickle.REDUCE: own._reduce,
            pickle.NEWOBJ: own._reduce,
            pickle.NEWOBJ_EX: own._reduce_with_keywords,
            pickle.BUILD: own._build,
            pickle.SETITEM: own._set_item,
            pickle.SETITEMS: own._set_items,
            pickle.DICT: own._dict,
            pickle.EMPTY_SET: lambda self: self.stack.append(InertObject("set", ())),
            pickle.ADDITEMS: lambda self: self.pop_mark(),
            pickle.FROZENSET: own._frozenset,
            pickle.BYTEARRAY8: own._bytearray,
        }
        table = pickle._Unpickler.dispatch | {code[0]: run for code, run in replaced.items()}
        self.dispatch = _LimitedDispatch(table)  # type: ignore[misc]

    def find_class(self, module: str, name: str) -> InertObject:
        return InertObject(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(InertObject("extension"))

    def persistent_load(self, pid: Any) -> Any:
        return self._persistent(pid)

    def _call(self, callee: Any, arguments: Any) -> Any:
        if not (isinstance(callee, InertObject) and isinstance(arguments, tuple)):
            raise pickle.UnpicklingError("it calls an object that is not callable")
        if callee.name == "torch._tensor._rebuild_from_type_v2":  # A subclass is read as a plain tensor.
            callee, _, arguments, _ = arguments
        if callee.arguments is None and (build := self._builders.get(callee.name)):
            return build(*arguments)
        return InertObject(callee.name, arguments)

    def _instantiate(self, callee: Any, arguments: list[Any]) -> None:
        self.stack.append(self._call(callee, tuple(arguments)))

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self._call(self.stack[-1], arguments)

    def _reduce_with_keywords(self) -> None:
        self.stack.pop()
        self._reduce()

    def _build(self) -> None:
        state = self.stack.pop()
        if isinstance(target := self.stack[-1], InertObject):
            target.state = state

    def _store(self, pairs: list[Any]) -> None:
        target = self.stack[-1]
        items = target.items if isinstance(target, InertObject) else target
        if not isinstance(items, dict):
            raise pickle.UnpicklingError("it stores an item in an object that is not a mapping")
        items.update(zip(map(_key, pairs[::2]), pairs[1::2], strict=True))

    def _set_item(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._store([key, value])

    def _set_items(self) -> None:
        self._store(self.pop_mark())

    def _dict(self) -> None:
        pairs = self.pop_mark()
        self.stack.append({})
        self._store(pairs)

    def _frozenset(self) -> None:
        self.pop_mark()
        self.stack.append(InertObject("frozenset", ()))

    def _bytearray(self) -> None:
        self.stack.append(self.read(int.from_bytes(self.read(8), "little")))


def _no_persistent_ids(_: Any) -> NoReturn:
    raise pickle.UnpicklingError("it refers to data outside itself")


def unpickle(
    stream: IO[bytes], builders: Builders, persistent: Callable[[Any], Any] = _no_persistent_ids
) -> Any:
    """Read one pickle, making only the calls in `builders`. A damaged one may raise any Exception.

    `persistent` resolves persistent ids, which is how torch refers to a tensor's storage.
    """
    return _InertUnpickler(stream, builders, persistent).load()


def numpy_array(pickled: InertObject) -> NDArray[Any]:
    """Rebuild an array or scalar of numbers or text, as NumPy 1 or 2 pickled it."""
    package, *_, function = pickled.name.split(".")
    match package, function, pickled.arguments:
        case "numpy", "scalar", (dtype, content):
            shape, order = (), "C"
        case "numpy", "_frombuffer", (content, dtype, shape, order):
            pass
        case "numpy", "_reconstruct", _:
            _, shape, dtype, is_fortran, content = pickled.state
            order = "F" if is_fortran else "C"
        case _:
            raise pickle.UnpicklingError(f"it asks to run {pickled.name}, which is never done for data")
    if not re.fullmatch(r"[biufU]\d+", code := dtype.arguments[0]):
        raise pickle.UnpicklingError(f"it holds an array of {code}")
    # Python 2 had no other type for bytes.
    content = content.encode("latin1") if isinstance(content, str) else content
    values = np.frombuffer(content, np.dtype(code).newbyteorder(dtype.state[1]))
    return values.reshape(shape, order="F" if order == "F" else "C")


def load_array_pickle(content: bytes) -> dict[str, Any]:
    """Return a pickled dictionary of plain values, lists and NumPy arrays, such as a batch of CIFAR."""

    def rebuilt(value: Any) -> Any:
        if isinstance(value, list):
            return [numpy_array(item).item() if isinstance(item, InertObject) else item for item in value]
        return numpy_array(value) if isinstance(value, InertObject) else value

    entries = unpickle(io.BytesIO(content), {})
    return {key.decode() if isinstance(key, bytes) else key: rebuilt(item) for key, item in entries.items()}
