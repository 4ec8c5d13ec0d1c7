"""The command line. Each command has a module, and this one maps errors to exit codes.

The commands import what they need only when they run, which keeps --help quick.
"""

import argparse
import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import pydantic
from cyclopts import App, CycloptsError, Parameter

from benchbench._cli.check import check_command, publish_failure, withdraw_reports
from benchbench._cli.compare import compare_command
from benchbench._cli.data import data_app
from benchbench._cli.demo import demo_command
from benchbench._cli.doctor import doctor_command
from benchbench._cli.eval import eval_command, with_settings_flags
from benchbench._cli.gallery import gallery_command
from benchbench._cli.gate import baseline_command, gate_command
from benchbench._cli.inspect import inspect_command
from benchbench._cli.leaderboard import leaderboard_command
from benchbench._cli.train import train_command
from benchbench._core.errors import (
    COMMAND_VARIABLE,
    BenchbenchError,
    exit_error,
    explaining_os_errors,
    keyword_of,
    log,
)
from benchbench._core.temporary import collecting_seldom_until_exit, swapped
from benchbench._core.text import printable
from benchbench._eval.config import Config, read_config
from benchbench._options import invalid_option, user_path
from benchbench._plugins import using_plugins
from benchbench._version import __version__

_ERROR = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141
# A CI log is published too, and a library's error may quote a URL with its password.
_USER_OF_URL = re.compile(r"(?<=://)[^\s/]*@")


def build_app() -> App:
    """Return the commands, with a flag for each setting of the benchmarks that are registered now."""
    app = App(
        name="benchbench",
        help="Measure how robust an image classifier is.",
        help_format="plaintext",
        version=__version__,
        default_parameter=Parameter(negative=()),
    )
    app.command(with_settings_flags(eval_command), name="eval")
    app.command(inspect_command, name="inspect")
    app.command(compare_command, name="compare")
    app.command(gallery_command, name="gallery")
    app.command(check_command, name="check")
    app.command(with_settings_flags(gate_command), name="gate")
    app.command(baseline_command, name="baseline")
    app.command(leaderboard_command, name="leaderboard")
    app.command(train_command, name="train")
    app.command(data_app)
    app.command(demo_command, name="demo")
    app.command(doctor_command, name="doctor")
    return app


def _say(message: str) -> None:
    # Plain and unwrapped, so that a path in it can be copied or searched for.
    with suppress(OSError):  # An unwritable standard error must not change the exit code.
        print(printable(_USER_OF_URL.sub("", message)), file=sys.stderr)


def _report_bug(error: Exception) -> None:
    """Print an exception that no handler expected. Left to Python it would exit 1, like a failed rule."""
    for line in "".join(traceback.format_exception(error)).splitlines():
        _say(line)
    _say(f"error: This is a bug in benchbench {__version__}. Please report it with the traceback above.")


class _Warnings(logging.Handler):
    """A handler that prints warnings and notes on standard error, one to a line."""

    def emit(self, record: logging.LogRecord) -> None:
        _say(f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {record.getMessage()}")


def _ahead_of_parser(arguments: Sequence[str]) -> argparse.Namespace:
    """Find the flags that are needed before the parser runs, or after it has failed."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--out", "--junit", "--summary", "--config"):
        parser.add_argument(flag, nargs="?")
    parser.add_argument("--plugin", nargs="?", action="append", default=[])
    return parser.parse_known_args(arguments)[0]


def _supersede_outputs(command: str, early: argparse.Namespace, config: Config) -> None:
    """Keep an earlier command's result or report from standing for a command line that cannot be read."""
    if command in ("eval", "gate"):
        from benchbench._eval.evaluate import note_bad_options

        note_bad_options(early.out or config.keywords.get("out"))
    if command in ("check", "gate"):
        publish_failure("The command line is not valid.", early.junit, early.summary)


def _run(arguments: Sequence[str], plugins: ExitStack) -> int:
    """Parse the command line, run the command and return its exit code."""
    name, early, config = next(iter(arguments), ""), _ahead_of_parser(arguments), Config()
    wants_help = {"--help", "-h"} & set(arguments)
    try:
        if name in ("check", "gate") and not wants_help:
            withdraw_reports(early.junit, early.summary)
        if name in ("eval", "gate", "gallery") and early.config != "none" and not wants_help:
            with explaining_os_errors():
                config = read_config(None if early.config is None else user_path(early.config))
        # Plug-ins add flags. The commands on stored results need none, so a broken one cannot stop them.
        if name in ("eval", "gate", "gallery", "inspect", "data"):
            files = [file for file in early.plugin if file is not None]
            plugins.enter_context(using_plugins(config.plugins(files)))
        command, bound, unparsed = build_app().parse_args(arguments, exit_on_error=False, print_error=False)
    except (CycloptsError, BenchbenchError) as error:
        _supersede_outputs(name, early, config)
        if isinstance(error, BenchbenchError):
            raise
        if isinstance(error.__cause__, pydantic.ValidationError):
            raise invalid_option(error.__cause__) from None
        raise BenchbenchError(f"{' '.join(str(error).split())} See --help.") from None
    typed = {keyword_of(word[2:].partition("=")[0]) for word in arguments if word.startswith("--")}
    known = {"filed": config, "typed": typed}
    with explaining_os_errors():
        code = command(
            *bound.args, **bound.kwargs, **{name: known[name] for name in unparsed if name in known}
        )
        sys.stdout.flush()
    return int(code or 0)


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written, or Python would fail on it at exit with another code."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `benchbench` command and return its exit code. docs/start.md lists the codes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler, propagated, level = _Warnings(), log.propagate, log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False
    try:
        with swapped([(os.environ, COMMAND_VARIABLE, "1")]), ExitStack() as stack:
            if arguments is None and sys.argv[1:2] in (["eval"], ["gate"], ["inspect"], ["demo"]):
                stack.enter_context(collecting_seldom_until_exit())
            return _run(sys.argv[1:] if arguments is None else arguments, stack)
    except BenchbenchError as error:
        _say(f"error: {error}")
        return _ERROR
    except MemoryError:
        _say("error: The machine ran out of memory. Free some, or use smaller batches and fewer workers.")
        return _ERROR
    except KeyboardInterrupt:
        _say("Interrupted. Finished work is saved: run the same command to resume.")
        return _INTERRUPTED
    except BrokenPipeError:
        return _BROKEN_PIPE
    except SystemExit as error:
        # rich answers a closed pipe with exit code 1.
        if isinstance(error.__context__, BrokenPipeError):
            return _BROKEN_PIPE
        _say(f"error: {exit_error(error)}")
        return _ERROR
    except Exception as error:
        _report_bug(error)
        return _ERROR
    finally:
        _drop_unwritable_output()
        log.removeHandler(handler)
        log.propagate = propagated
        log.setLevel(level)
