"""The benchmark that is made from the plain function of --perturbation."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import xxhash

from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.computed import ComputedBenchmark, code_digest
from benchbench._core.python_files import load_function
from benchbench._core.sizes import Size
from benchbench._options import UserFunction
from benchbench._results.schema import ConditionRecord, PluginRecord

if TYPE_CHECKING:
    from torch import Tensor

    from benchbench._perturb.user_function import FunctionDigests

_SEVERITIES = (1, 2, 3, 4, 5)


@dataclass(frozen=True, kw_only=True)
class FunctionPerturbation(ComputedBenchmark):
    """A benchmark that shows each clean image as the user's `function(image, severity)` returns it."""

    metrics = (*ComputedBenchmark.metrics, "gap")
    function: ClassVar[Callable[..., Any]]

    def list_conditions(self) -> list[Condition]:
        severities = self.selection.severities if self.selection else _SEVERITIES
        return [Condition(severity=level, parameter="severity", value=level) for level in severities]

    def perturb(self, pixels: "Tensor", condition: Condition, seeds: Sequence[int]) -> "Tensor":
        from benchbench._perturb.user_function import apply_to_each

        return apply_to_each(self.function, self.name, pixels, condition.severity or 0, seeds)

    def resolve(self, size: Size, seed: int) -> Mapping[str, object]:
        return {"seed": seed}

    @cached_property
    def _digests(self) -> "FunctionDigests":
        from benchbench._perturb.user_function import examine

        severities = [condition.severity or 0 for condition in self.conditions]
        return examine(self.function, self.name, self.perturbation.size or 0, severities)

    def _fingerprint(self, size: Size) -> str:
        return self._digests.coarse

    def _plugin_record(self) -> PluginRecord:
        function = _python_code_of(self.function)
        file = Path(function.__code__.co_filename if function else "")
        outputs = self._digests.exact if self.perturbation.size else ""
        text = (file.read_bytes() if file.is_file() else b"") + outputs.encode()
        return PluginRecord(
            title=self.name,
            clean=self.clean,
            metrics=list(self.metrics),
            conditions=[ConditionRecord(**vars(condition)) for condition in self.conditions],
            code=function and code_digest(function),
            file_digest=xxhash.xxh3_64_hexdigest(text),
        )


def _python_code_of(function: Any) -> Any:
    """Return the Python function that runs when this is called, or None if it is compiled code."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    if not inspect.isroutine(function):
        function = getattr(function, "forward", function.__call__)
    return function if hasattr(function, "__code__") else None


def perturbation_named(name: str, given: UserFunction) -> type[FunctionPerturbation]:
    """Return the benchmark for one function, which is loaded from its file if it is not given itself."""
    function = given if callable(given) else load_function(*given, "perturbation's file")
    return type(
        name, (FunctionPerturbation,), {"name": name, "title": name, "function": staticmethod(function)}
    )
