"""Changes that hold only inside a block: to mappings, to signal handlers and to the garbage collector."""

import gc
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

Swap = tuple[Any, str, object]
"""A mapping, one of its keys, and the value that the key takes for a while."""

_ABSENT = object()
# Python 3.12 freezes a few hundred objects of its own.
_MAX_FROZEN_BY_PYTHON = 10_000
_USUAL_THRESHOLD, _HIGH_THRESHOLD = 700, 100_000


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    """Make the changes in order inside the block, and undo them afterwards."""
    before: list[Swap] = []
    try:
        for mapping, key, value in swaps:
            # TorchScript's mappings have no get().
            before.append((mapping, key, mapping[key] if key in mapping else _ABSENT))  # noqa: SIM401
            mapping[key] = value
        yield
    finally:
        for mapping, key, value in reversed(before):
            if value is _ABSENT:
                del mapping[key]
            else:
                mapping[key] = value


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], object], *signals: int) -> Iterator[None]:
    """Send these signals to `handler` inside the block. Outside the main thread, this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)


@contextmanager
def collecting_seldom_until_exit() -> Iterator[None]:
    """Save a third of the time of importing torch and of exiting. Use it only in a process of our own.

    Each full collection visits all of torch's objects.
    """
    gc.set_threshold(_HIGH_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()


@contextmanager
def collecting_new_objects_only() -> Iterator[None]:
    """Collect often, since a cycle may hold tensors, but without pausing the thread that feeds a device."""
    with ExitStack() as restore:
        if (before := gc.get_threshold())[0] == _HIGH_THRESHOLD:
            restore.callback(gc.set_threshold, *before)
            gc.set_threshold(_USUAL_THRESHOLD)
        if gc.get_freeze_count() <= _MAX_FROZEN_BY_PYTHON:  # The caller may have frozen its own.
            restore.callback(gc.unfreeze)
            gc.freeze()
        yield
