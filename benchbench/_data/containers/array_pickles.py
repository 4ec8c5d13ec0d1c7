"""A reader for pickles of plain values and NumPy arrays, which runs no code that a pickle names."""

import io
import pickle
import pickletools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchbench._data import limits

_PUTS = ("PUT", "BINPUT", "LONG_BINPUT")
_GETS = ("GET", "BINGET", "LONG_BINGET")
_FILLS = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")


class _Dtype:
    """A stand-in for a pickled NumPy dtype, which records its code."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        self.code = _as_text(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = _as_text(state[1]) + self.code


class PickledArray:
    """A stand-in for ndarray, whose own unpickling trusts its input."""

    def __init__(self, *_: object) -> None:
        self.values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if is_fortran else "C").values


def _as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> PickledArray:
    array = PickledArray()
    array.values = np.frombuffer(content, np.dtype(dtype.code)).reshape(shape, order=order)
    return array


_STAND_INS = {
    ("numpy", "_reconstruct"): PickledArray,
    ("numpy", "ndarray"): PickledArray,
    ("numpy", "dtype"): _Dtype,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda dtype, content: _from_buffer(content, dtype, (), "C").values.item(),
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that replaces NumPy's constructors with safe ones, and refuses all others."""

    def find_class(self, module: str, name: str) -> Any:
        """Return the safe replacement for a name in the pickle."""
        if stand_in := _STAND_INS.get((module.partition(".")[0], name)):
            # A fresh function, so that the pickle cannot set attributes on ours.
            return lambda *arguments: stand_in(*arguments)  # type: ignore[operator]
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is never done for data")


def _check_shape(content: bytes) -> None:
    """Refuse a pickle that is so deep or sparse that it would crash the unpickler.

    It steps through the opcodes, keeping only each value's depth of nesting.
    """
    stack: list[int] = []
    marks: list[int] = []
    memo: dict[int, int] = {}
    for step, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if step > limits.MAX_PICKLE_STEPS or (opcode.name in _PUTS and int(argument or 0) > step + 1):
            raise pickle.UnpicklingError(f"it is over the limit of {limits.MAX_PICKLE_STEPS:,} steps")
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in (*_PUTS, "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in _GETS:
            stack.append(memo[argument or 0])
        else:
            before = opcode.stack_before
            is_marked = pickletools.markobject in before
            start = (
                marks.pop() - before.index(pickletools.markobject) if is_marked else len(stack) - len(before)
            )
            taken, stack[start:] = stack[start:], []
            depth = max(
                (item + (index > 0 or opcode.name not in _FILLS) for index, item in enumerate(taken)),
                default=0,
            )
            if depth > limits.MAX_PICKLE_DEPTH:
                raise pickle.UnpicklingError(f"it nests deeper than the limit of {limits.MAX_PICKLE_DEPTH}")
            stack += [depth] * len(opcode.stack_after)


def load_array_pickle(content: bytes) -> dict[str, Any]:
    """Return the entries of a pickled dictionary. A damaged pickle may raise any Exception."""
    _check_shape(content)
    entries = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {
        _as_text(key): item.values if isinstance(item, PickledArray) else item
        for key, item in entries.items()
    }
