"""Imports of modules that are optional or slow to load."""

import importlib
from typing import Any

from benchbench._core.errors import BenchbenchError, describe


def import_extra(module: str, extra: str, needed_by: object) -> Any:
    """Import a module, or raise an error that names the package extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BenchbenchError(
            f"{needed_by} needs {module} ({describe(error)}). Install benchbench-vision with its [{extra}] "
            "extra."
        ) from None


class LazyModule:
    """A stand-in for a module that is imported when one of its attributes is first read.

    Public annotations name heavy modules through it, so that `typing.get_type_hints` can resolve them.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        # Tools such as doctest and inspect probe every global for private attributes.
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)
