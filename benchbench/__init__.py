"""benchbench measures how robust an image classifier is.

`evaluate` runs the benchmarks on a model, and `compare` and `check` work on the results. The names in
`__all__` are the whole public API. Importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "BenchbenchError",
    "Benchmark",
    "BenchmarkResult",
    "Breakdown",
    "Classifier",
    "Comparison",
    "ComputedBenchmark",
    "Condition",
    "ConditionResult",
    "Environment",
    "Finding",
    "Metric",
    "MetricValue",
    "ModelInfo",
    "Result",
    "Verdict",
    "__version__",
    "check",
    "compare",
    "corrupt",
    "create_model",
    "evaluate",
    "gate",
    "load_model",
    "load_result",
    "register_benchmark",
    "register_metric",
]

if TYPE_CHECKING:
    from benchbench._api import check, compare, create_model, evaluate, gate, load_model, load_result
    from benchbench._benchmarks.base import Benchmark, Condition
    from benchbench._benchmarks.computed import ComputedBenchmark
    from benchbench._check.verdict import Finding, Verdict
    from benchbench._core.errors import BenchbenchError
    from benchbench._metrics.base import Metric
    from benchbench._metrics.result import Result
    from benchbench._models.loaded_model import Classifier
    from benchbench._perturb.corrupt_images import corrupt
    from benchbench._plugins import register_benchmark, register_metric
    from benchbench._report.compare.comparison import Comparison
    from benchbench._results.schema import (
        BenchmarkResult,
        Breakdown,
        ConditionResult,
        Environment,
        MetricValue,
        ModelInfo,
    )
    from benchbench._version import __version__
else:
    # Each name is imported on first use, so that a worker process starts in a tenth of a second.
    _NAMES_BY_MODULE = {
        "_api": "check compare create_model evaluate gate load_model load_result",
        "_benchmarks.base": "Benchmark Condition",
        "_benchmarks.computed": "ComputedBenchmark",
        "_plugins": "register_benchmark register_metric",
        "_check.verdict": "Finding Verdict",
        "_models.loaded_model": "Classifier",
        "_perturb.corrupt_images": "corrupt",
        "_report.compare.comparison": "Comparison",
        "_metrics.result": "Result",
        "_results.schema": "BenchmarkResult Breakdown ConditionResult Environment MetricValue ModelInfo",
        "_metrics.base": "Metric",
        "_core.errors": "BenchbenchError",
        "_version": "__version__",
    }

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                return getattr(import_module(f"benchbench.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
