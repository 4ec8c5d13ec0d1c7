"""The exception that users see, and how its messages name options and other failures."""

import errno
import logging
import os
import shlex
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

log = logging.getLogger("benchbench")


class BenchbenchError(Exception):
    """The error that benchbench raises on bad input or a failing environment.

    The message says what to do about it.
    """


# Each of these flags gives one entry, and its keyword a mapping of them all.
_PLURAL_KEYWORDS = {"shift": "shifts", "perturbation": "perturbations"}


def keyword_of(flag: str) -> str:
    """Return the Python keyword of a flag, which is given without its leading hyphens."""
    return _PLURAL_KEYWORDS.get(flag, flag.replace("-", "_"))


# Set while the command runs. It is in the environment, so that worker processes word their errors alike.
COMMAND_VARIABLE = "_BENCHBENCH_COMMAND"


def option(keyword: str, value: object = None) -> str:
    """Return an option as its caller writes it: `--precision fp32`, or in Python `precision='fp32'`.

    Args:
        keyword: The option's name in Python.
        value: None for the name alone, and True for a switch. Text in capitals, such as FILE, stands for the
            user's own value, and a mapping for NAME=VALUE.
    """
    if COMMAND_VARIABLE not in os.environ:
        return f"{keyword}={'' if value is None else _in_python(value)}"
    flag = "--" + (keyword[:-1] if keyword in _PLURAL_KEYWORDS.values() else keyword.replace("_", "-"))
    if isinstance(value, Mapping):
        return " ".join(f"{flag} {name}={item}" for name, item in value.items())
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def _in_python(value: object) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_in_python(name)}: {_in_python(item)}" for name, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    return str(value) if isinstance(value, int | float) or str(value).isupper() else repr(str(value))


def describe(error: BaseException, limit: int = 300) -> str:
    """Return another library's exception as one short line, to quote inside one of our messages."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = text[:limit] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def link_loop(path: object) -> BenchbenchError:
    """Return the error for a path whose symbolic links never reach a file."""
    return BenchbenchError(
        f"Cannot use {path}: its symbolic links form a loop. Remove the link, or name another path."
    )


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Turn any OSError in the block into a BenchbenchError that names the path.

    This catches what no narrower handler expects: even asking whether a path exists can fail.
    """
    try:
        yield
    except BrokenPipeError:
        raise
    except RuntimeError as error:
        # Before Python 3.13, this is how Path.resolve reports a loop.
        if isinstance(cause := error.__context__, OSError) and cause.errno == errno.ELOOP:
            raise link_loop(cause.filename) from error
        raise
    except OSError as error:
        where = error.filename or "the output"
        raise BenchbenchError(
            f"Cannot use {where}: {error.strerror or error}. Check its path, permissions and free space."
        ) from error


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
