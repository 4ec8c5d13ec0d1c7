"""Measure how robust an image classifier is. The names in __all__ are the whole public API."""

from benchbench._api import check, evaluate, load_model, load_result
from benchbench._errors import BenchbenchError
from benchbench._results.schema import Result
from benchbench._version import __version__

__all__ = ["BenchbenchError", "Result", "__version__", "check", "evaluate", "load_model", "load_result"]
