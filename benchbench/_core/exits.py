"""The guard against user code that ends the process as if it had succeeded."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from benchbench._core.errors import BenchbenchError


def exit_error(stop: SystemExit) -> BenchbenchError:
    """Return the error for a call of sys.exit in a model, plug-in or transform."""
    frame = traceback.extract_tb(stop.__traceback__)[-1]
    argument = "" if stop.code is None else repr(stop.code)
    return BenchbenchError(
        f"{frame.filename}, line {frame.lineno}, called sys.exit({argument}) before the work was done. "
        "Remove that call."
    )


@contextmanager
def refusing_exit_0() -> Iterator[None]:
    """Turn sys.exit(0) in the block into an error. Any other code already fails the caller's job."""
    try:
        yield
    except SystemExit as stop:
        if stop.code:
            raise
        raise exit_error(stop) from stop
