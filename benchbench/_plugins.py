"""Plug-ins: loading them, checking the classes that they register, and computing their metrics."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.computed import ComputedBenchmark, code_digest
from benchbench._benchmarks.registry import COMPUTED, DATA_SETS, add_benchmark
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.python_files import cause_of, run_python_file
from benchbench._core.text import loosely, some_of
from benchbench._metrics.base import Metric
from benchbench._metrics.metrics import BUILTIN_METRICS, PART_METRICS
from benchbench._results.rows import PUBLIC_COLUMNS, metric_column
from benchbench._results.schema import MetricRecord
from benchbench._stats.intervals import Floats

ENTRY_POINT_GROUP = "benchbench"
# A name is also a file name, part of a flag, and the text before the first dot of a rule.
_VALID_NAME = re.compile(r"[a-z][a-z0-9]{0,29}(-[a-z0-9]{1,20}){0,3}")
_MAX_METRIC_VALUE = 1e100
_RECHECKED_ROWS = 1000

_BenchmarkClass = TypeVar("_BenchmarkClass", bound=type[Benchmark])
_MetricClass = TypeVar("_MetricClass", bound=type[Metric])

_METRICS: dict[str, Metric] = {}
_REGISTRIES = (DATA_SETS, COMPUTED, _METRICS)
_in_use: set[Path] = set()


@contextmanager
def using_plugins(files: Iterable[Path]) -> Iterator[None]:
    """Register what the installed plug-ins and these files define. The files' part ends with the block."""
    _load_installed()
    with ExitStack() as restore:
        for file in files:
            if (path := file.absolute()) not in _in_use:
                for registry in _REGISTRIES:
                    restore.callback(registry.update, dict(registry))  # type: ignore[arg-type]
                    restore.callback(registry.clear)
                _in_use.add(path)
                restore.callback(_in_use.remove, path)
                _run_file(file)
        yield


@cache
def _load_installed() -> None:
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            entry.load()
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.module
            raise BenchbenchError(
                f"The installed plug-in {entry.name} ({entry.value}) cannot be loaded: {cause_of(error)} "
                f"Fix it, or uninstall the package {package}."
            ) from error


def _run_file(file: Path) -> None:
    before = [dict(registry) for registry in _REGISTRIES]
    run_python_file(file, "plug-in")
    if before == list(_REGISTRIES):
        raise BenchbenchError(
            f"The plug-in {file} registers nothing. Put @benchbench.register_benchmark or "
            "@benchbench.register_metric above each of its classes."
        )


def register_benchmark(benchmark: _BenchmarkClass) -> _BenchmarkClass:
    """Make a subclass of `Benchmark` or `ComputedBenchmark` available by its name. Use it as a decorator.

    Raises:
        BenchbenchError: If the class is incomplete, or another benchmark has its name.
    """
    if not (isinstance(benchmark, type) and issubclass(benchmark, Benchmark)):
        raise BenchbenchError(f"register_benchmark takes a subclass of Benchmark, not {benchmark!r:.80}.")
    if problem := _problem_with(benchmark):
        raise BenchbenchError(f"Cannot register the benchmark {benchmark.__name__}: {problem}")
    owners = {name: type(found) for name, found in DATA_SETS.items()} | COMPUTED
    _check_name_is_free("benchmark", benchmark.name, benchmark, owners)
    add_benchmark(benchmark)
    return benchmark


def _problem_with(benchmark: type[Benchmark]) -> str | None:
    if not isinstance(benchmark.name, str) or not _VALID_NAME.fullmatch(benchmark.name):
        return f"its name is {benchmark.name!r:.80}. Set one such as 'my-test', in a-z, digits and hyphens."
    if not isinstance(benchmark.title, str) or not isinstance(benchmark.protocol, int):
        return "its title must be text, and its protocol a whole number."
    offered = [name for name, metric in BUILTIN_METRICS.items() if metric.suits_any_benchmark]
    if unknown := [name for name in benchmark.metrics if name not in offered]:
        return f"it lists the metric {unknown[0]!r}. Choose among {', '.join(offered)}."
    if "top1" not in benchmark.metrics:
        return "its metrics must include 'top1'."
    if not issubclass(benchmark, ComputedBenchmark):
        return _problem_with_data_set(benchmark)
    if benchmark.transform is ComputedBenchmark.transform or not inspect.isfunction(benchmark.transform):
        return "it has no method transform(self, pixels, condition, seeds)."
    if benchmark.class_names or benchmark.images or benchmark.class_groups or benchmark.border:
        return "it takes its classes and images from the clean set, so leave class_names and images out."
    if not is_dataclass(benchmark.Settings):
        return "its Settings must be a dataclass. Put @dataclass(frozen=True) above it."
    values = {name for name, value in vars(benchmark.Settings).items() if not hasattr(value, "__get__")}
    if untyped := sorted(
        name for name in values - {item.name for item in fields(benchmark.Settings)} if name[0] != "_"
    ):
        return f"its setting {untyped[0]} has no type. Give it one, as in `{untyped[0]}: float = 0.5`."
    return None


def _problem_with_data_set(benchmark: type[Benchmark]) -> str | None:
    if any(hasattr(benchmark, name) for name in ("transform", "list_conditions", "Settings")):
        return "only a subclass of ComputedBenchmark can have Settings, list_conditions or transform."
    if "retention" in benchmark.metrics:
        return "retention needs the same images clean and perturbed, so a data set cannot list it."
    clean_sets = [name for name, found in DATA_SETS.items() if found.is_clean and found.class_map.labels]
    if benchmark.clean not in clean_sets:
        return f"its clean set is {benchmark.clean!r}. Choose among {', '.join(clean_sets)}."
    if problem := _problem_with_groups(benchmark):
        return problem
    classes, shown = DATA_SETS[benchmark.clean].class_map.labels, benchmark.class_names
    if foreign := [name for name in shown if name not in classes]:
        return (
            f"{some_of(foreign, 3)} in its class_names are not classes of {benchmark.clean}, whose names "
            f"look like {classes[0]}. If they are another set's, name it with clean = 'cifar10' or the like."
        )
    if len(set(shown)) < len(shown) or len(shown) == 1:
        return "its class_names must be two or more different classes."
    if benchmark.images is not None and not (isinstance(benchmark.images, int) and benchmark.images > 0):
        return "its images must be the number of images in the whole set, or None."
    return None


def _problem_with_groups(benchmark: type[Benchmark]) -> str | None:
    if not (isinstance(benchmark.border, int) and benchmark.border >= 0):
        return "its border must be a number of pixels."
    if not (groups := benchmark.class_groups):
        return None
    classes = set(DATA_SETS[benchmark.clean].class_map.labels)
    are_lists = isinstance(groups, Mapping) and all(
        isinstance(item, list | tuple) for item in groups.values()
    )
    if not are_lists or len(groups) < 2 or not all(item and classes >= set(item) for item in groups.values()):
        return f"its class_groups must map two or more names to lists of the classes of {benchmark.clean}."
    if benchmark.class_names or benchmark.pooling not in ("max", "mean"):
        return "with class_groups, leave class_names out, and set pooling to 'max' or 'mean'."
    return None


def register_metric(metric: _MetricClass) -> _MetricClass:
    """Add a subclass of `Metric` to every benchmark that it applies to. Use it as a decorator.

    Raises:
        BenchbenchError: If the class is incomplete, or another metric has its name.
    """
    if not (isinstance(metric, type) and issubclass(metric, Metric)):
        raise BenchbenchError(f"register_metric takes a subclass of Metric, not {metric!r:.80}.")
    is_named = isinstance(metric.name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,59}", metric.name)
    for is_sound, way_out in (
        (is_named, "Give it a name such as 'confident_errors', in a-z, digits and underscores."),
        (isinstance(metric.label, str), "Its label must be text."),
        (metric.better in ("higher", "lower"), "Set its `better` to 'higher' or 'lower'."),
        (
            inspect.isfunction(metric.per_image) and metric.per_image is not Metric.per_image,
            "Give it a method per_image(self, rows).",
        ),
    ):
        if not is_sound:
            raise BenchbenchError(f"Cannot register the metric {metric.__name__}. {way_out}")
    owners = {name: type(found) for name, found in (*BUILTIN_METRICS.items(), *_METRICS.items())}
    of_parts = {kind: part_metric for kind, (part_metric, _) in PART_METRICS.items()}
    _check_name_is_free("metric", metric.name, metric, {**of_parts, **owners})
    _METRICS[metric.name] = metric()
    return metric


def _check_name_is_free(kind: str, name: str, newcomer: type, owners: Mapping[str, type]) -> None:
    """Raise if another class has this name. A class that is defined again, as in a notebook, keeps it."""
    for known, owner in owners.items():
        is_same = (known, owner.__module__, owner.__name__) == (name, newcomer.__module__, newcomer.__name__)
        if loosely(known) == loosely(name) and not is_same:
            is_builtin = owner.__module__.startswith("benchbench.")
            other = f"benchbench's own {known}" if is_builtin else f"the class {owner.__name__} of a plug-in"
            raise BenchbenchError(
                f"The {kind} name '{name}' of {newcomer.__name__} clashes with {other}. Choose another name."
            )


def with_plugin_metrics(benchmark: Benchmark, rows: pa.Table) -> tuple[pa.Table, dict[str, MetricRecord]]:
    """Add a column for each plug-in metric, so that scoring and pairing do not need the plug-in."""
    records = {}
    for name, metric in _METRICS.items():
        try:
            if not metric.applies_to(benchmark):
                continue
            values = _values(metric, rows)
            some = _values(metric, rows[: min(_RECHECKED_ROWS, len(rows) // 3 + 1)])
        except Exception as error:
            raise _bad_metric(name, benchmark, f"failed ({describe(error)}). Fix it") from error
        if values.shape != (len(rows),):
            problem = (
                f"returned shape {list(values.shape)} for {len(rows):,} rows. Return one number for each"
            )
            raise _bad_metric(name, benchmark, problem)
        if not (np.abs(values) < _MAX_METRIC_VALUE).all():
            raise _bad_metric(name, benchmark, "returned NaN or an infinite value. Return finite numbers")
        if some.ndim != 1 or not np.allclose(values[: len(some)], some):
            problem = "gives a row another value among other rows. Compute each from its own row alone"
            raise _bad_metric(name, benchmark, problem)
        if metric.percent and not 0 <= values.min() <= values.max() <= 1:
            problem = f"returned values from {values.min():g} to {values.max():g}"
            raise _bad_metric(name, benchmark, f"{problem}. Return shares in 0..1, or set percent = False")
        rows = rows.append_column(metric_column(name), pa.array(values))
        records[name] = MetricRecord(
            label=metric.label or name,
            better=metric.better,
            percent=metric.percent,
            headline=metric.headline,
            code=code_digest(type(metric).per_image),
        )
    return rows, records


def _values(metric: Metric, rows: pa.Table) -> Floats:
    import pandas as pd

    frame = rows.select(PUBLIC_COLUMNS).to_pandas()
    order, values = frame.index, metric.per_image(frame)
    # A Series that was sorted or grouped still says which row each value belongs to.
    return np.asarray(values.reindex(order) if isinstance(values, pd.Series) else values, dtype=np.float64)


def _bad_metric(name: str, benchmark: Benchmark, problem: str) -> BenchbenchError:
    return BenchbenchError(
        f"On {benchmark.name}, the metric {name} {problem}, and run the same command. The rows are saved."
    )
