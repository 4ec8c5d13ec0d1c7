"""Settings of Python's garbage collector, each of whose full collections visits all of torch's objects."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Python 3.12 freezes a few hundred objects of its own.
_MAX_FROZEN_BY_PYTHON = 10_000
_USUAL_THRESHOLD, _HIGH_THRESHOLD = 700, 100_000


@contextmanager
def collecting_seldom_until_exit() -> Iterator[None]:
    """Save a third of the time of importing torch and of exiting. Use it only in a process of our own."""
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
