"""Loading of plug-ins: the files that --plugin names, and the entry points of installed packages."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from benchbench._benchmarks.registry import COMPUTED, DATA_SETS
from benchbench._core.errors import BenchbenchError
from benchbench._core.python_files import cause_of, run_python_file
from benchbench._metrics.metrics import PLUGIN_METRICS

ENTRY_POINT_GROUP = "benchbench"

_REGISTRIES = (DATA_SETS, COMPUTED, PLUGIN_METRICS)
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
