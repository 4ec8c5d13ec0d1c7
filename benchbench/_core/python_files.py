"""Running a user's Python file, and taking a function from it."""

import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.text import suggestion


def run_python_file(file: Path, what: str) -> ModuleType:
    """Run a file as a module of its own and return that. `what` is the kind of file, for messages."""
    if not file.is_file():
        raise BenchbenchError(f"The {what} {file} does not exist. Give the path of a Python file.")
    path = file.resolve()
    module = ModuleType(f"benchbench_plugin_{xxhash.xxh3_64_hexdigest(bytes(path))}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    # As when Python runs a script, it can import the files beside it.
    sys.path.insert(0, str(path.parent))
    try:
        # Compiled from the text, since cached bytecode misses an edit within the same second.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = f", line {frames[-1].lineno}," if frames else ""
        raise BenchbenchError(f"The {what} {file}{line} cannot be loaded: {cause_of(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module


def load_function(file: Path, name: str, what: str) -> Callable[..., Any]:
    """Return the function, or other callable, that a file defines under this name."""
    found = vars(run_python_file(file, what))
    if not callable(function := found.get(name)):
        raise BenchbenchError(f"The {what} {file} has no function '{name}'.{suggestion(name, found)}")
    return function  # type: ignore[no-any-return]


def cause_of(error: BaseException) -> str:
    """Return an error from the user's code as a sentence."""
    return str(error) if isinstance(error, BenchbenchError) else f"{describe(error)}."
