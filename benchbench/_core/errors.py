"""The exception that users see, the logger for warnings, and helpers around both."""

import errno
import inspect
import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar, get_args

log = logging.getLogger("benchbench")


_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")


class BenchbenchError(Exception):
    """The error that benchbench raises on bad input or a failing environment.

    The message says what to do about it.
    """

    _with_flags: str | None = None


# Each of these flags gives one entry, and its keyword a mapping of them all.
_PLURAL_KEYWORDS = {"shift": "shifts", "perturbation": "perturbations"}


def keyword_of(flag: str) -> str:
    """Return the Python keyword of a flag, which is given without its leading hyphens."""
    return _PLURAL_KEYWORDS.get(flag, flag.replace("-", "_"))


def flag_of(keyword: str) -> str:
    """Return the flag of a Python keyword."""
    return "--" + (keyword[:-1] if keyword in _PLURAL_KEYWORDS.values() else keyword.replace("_", "-"))


def command_line_message(error: BenchbenchError) -> str:
    """Return an error's message as it was written, with flags instead of Python keywords."""
    return error._with_flags or str(error)


def naming_keywords(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
    """Make a public function's errors name its keywords: `batch_size=` instead of `--batch-size`.

    Every message is written for the command line, and this is the one place that adapts them to Python.
    """

    @wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Returned:
        try:
            return function(*args, **kwargs)
        except BenchbenchError as error:
            parameters = inspect.signature(function).parameters
            hints = dict.fromkeys(kwargs) | {name: item.annotation for name, item in parameters.items()}
            error._with_flags = command_line_message(error)
            error.args = (_with_keywords(str(error), hints, list(_words_like_flags([args, kwargs]))),)
            raise

    return wrapper


# These spans are left as they are: a quoted command, a command that runs to the end of its sentence, and
# one name in a path.
_VERBATIM = (
    r"`[^`]*`",
    r"\b(?:benchbench (?:eval|inspect|compare|check|gate|baseline|leaderboard|train|data|demo)|pip install)"
    r" .*?(?=\. |$)",
    r"/(?:(?![.:,] )[^/])*(?=/|\.\w)",
)
_FLAG = (
    r"(?<![^\s(])--(?P<flag>[a-z][a-z0-9-]*)"
    r"(?: (?P<word>'[^']*'|\d+/\d+|\w(?:[\w.:,=@+-]*\w)?))?(?=[.,;:)]*(?:\s|$))"
)


def _words_like_flags(value: object) -> Iterator[str]:
    """Yield the parts of a caller's names and paths that contain two hyphens."""
    if isinstance(value, str | os.PathLike):
        yield from (part for part in re.split(r"[/\\=]", str(value)) if "--" in part)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _words_like_flags(item)


def _with_keywords(message: str, hints: Mapping[str, Any], users_words: list[str]) -> str:
    def replace(match: re.Match[str]) -> str:
        keyword, word = keyword_of(match["flag"] or ""), match["word"] or ""
        if keyword not in hints:
            return match[0]
        rest = f" {word}" if word else ""
        if hints[keyword] is bool:
            return f"{keyword}=True{rest}"
        value = _as_python(word, {"auto", "cpu", *_choices(hints[keyword])})
        return f"{keyword}={value or rest}"

    return re.sub("|".join([*map(re.escape, users_words), *_VERBATIM, _FLAG]), replace, message)


def _choices(hint: Any) -> Iterator[str]:
    for argument in get_args(hint):
        yield from [argument] if isinstance(argument, str) else _choices(argument)


def _as_python(word: str, choices: set[str]) -> str | None:
    """Return the word after a flag as a Python value, or None if it just goes on with the sentence."""
    name, is_pair, value = word.partition("=")
    if re.fullmatch(r"'.*'|[A-Z]+|[\d./]+", word):
        return word
    if is_pair:
        return f"{{{_as_python(name, {name})}: {inner}}}" if (inner := _as_python(value, choices)) else None
    return repr(word) if word in choices or re.search(r"[\d:,_-]", word) else None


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


@contextmanager
def without_repeated_warnings() -> Iterator[None]:
    """Log each distinct message only once inside the block."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], object], *signals: int) -> Iterator[None]:
    """Send these signals to `handler` inside the block. Outside the main thread, this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier or signal.SIG_DFL)
