"""`benchbench eval` runs the benchmarks on one or more models."""

import logging
import signal
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from dataclasses import make_dataclass
from functools import cache
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter
from docstring_parser import parse_from_object

from benchbench._benchmarks.registry import Setting, all_settings
from benchbench._core.errors import BenchbenchError, log
from benchbench._core.notices import watched_log
from benchbench._core.temporary import handling_signals
from benchbench._eval.config import Config
from benchbench._options import (
    DATA,
    MODEL,
    RUNNING,
    SETTINGS,
    DataOptions,
    ModelOptions,
    RunOptions,
    as_typed,
    flags,
    typed_values,
)
from benchbench._report.run_report import print_result
from benchbench._report.summary import print_summary

_Command = TypeVar("_Command", bound=Callable[..., object])


def eval_command(
    *models: Annotated[str, Parameter(name="MODEL")],
    data: Annotated[DataOptions | None, flags(group=DATA)] = None,
    model: Annotated[ModelOptions | None, flags(group=MODEL)] = None,
    run: Annotated[RunOptions | None, flags(group=RUNNING)] = None,
    settings: Any = None,
    config: Annotated[str | None, Parameter(group=RUNNING, metavar="FILE")] = None,
    details: Annotated[bool, Parameter(group=RUNNING)] = False,
    json: Annotated[bool, Parameter(group=RUNNING)] = False,
    filed: Annotated[Config, Parameter(parse=False)],
    typed: Annotated[Collection[str], Parameter(parse=False)],
) -> None:
    """Run the benchmarks on each model and write its run folder. Run it again to resume.

    Args:
        models: A checkpoint file or folder, a timm name, hf-hub:REPO, torchvision:NAME or file.py:function.
        config: Read settings from this TOML file, or none. Default: pyproject.toml's [tool.benchbench.eval].
        filed: What that file holds. It is read before the flags, because it may name plug-ins.
        typed: The keywords of the flags on the command line, which replace the file's settings.
        details: Print each benchmark's tables instead of the summary.
        json: Print result.json and nothing else. Several models give a JSON list.
    """
    from benchbench._eval.evaluate import evaluate_all, note_bad_options, with_folders_opened

    given = typed_values(typed, model, data, run, settings)
    try:
        options = filed.options(given)
        models = tuple(with_folders_opened(models or filed.models))
    except BenchbenchError:
        note_bad_options(filed.with_given(given).get("out"))
        raise
    if not models:
        raise BenchbenchError("Name a model: a checkpoint file, a timm name or file.py:function. See --help.")
    if options.run.quiet:
        log.setLevel(logging.WARNING)
    if filed.file:
        log.info("Settings from %s.", filed.file)
    # Model code may print, and standard output is for results alone. torchrun and Slurm stop a job
    # with SIGTERM: treating it as Ctrl-C saves the rows that are still in memory.
    with (
        redirect_stdout(sys.stderr),
        handling_signals(signal.default_int_handler, signal.SIGTERM),
        watched_log(enabled=not (details or json)) as logged,
    ):
        results = evaluate_all(models, options, joins_torchrun=True)
    if not (details or json):
        print_summary(results, logged)
    elif not json:
        for result in results:
            print_result(result)
    elif len(results) == 1:
        print(results[0].to_json(), end="")
    elif results:
        print("[" + ",\n".join(result.to_json().rstrip() for result in results) + "]")


def with_settings_flags(command: _Command) -> _Command:
    """Return a command with a flag for each setting of the benchmarks that are registered now."""
    fields = [
        (keyword, Annotated[list[str] | None, as_typed("VALUE"), Parameter(help=_help(setting))], None)
        for keyword, setting in all_settings().items()
    ]
    settings = make_dataclass("Settings", fields, kw_only=True)
    settings.__module__ = __name__  # cyclopts does not look inside a class of the standard library.
    command.__annotations__["settings"] = Annotated[settings | None, flags(group=SETTINGS)]
    return command


def _help(setting: Setting) -> str:
    return _field_docstrings(setting.benchmark.Settings).get(setting.field) or ""


@cache
def _field_docstrings(settings: type) -> dict[str, str | None]:
    return {item.arg_name: item.description for item in parse_from_object(settings).params}
