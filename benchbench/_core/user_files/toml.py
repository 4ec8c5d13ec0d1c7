"""A reader for the TOML files that users write, with one clear message for each mistake."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import suggestion
from benchbench._core.user_files.text import read_text

_Model = TypeVar("_Model", bound=BaseModel)

MAX_TOML_BYTES = 1_000_000
_MAX_DEPTH = 32
_MAX_DIGITS = 30
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} levels deep. Flatten it"
_TOO_LONG = f"holds a number of more than {_MAX_DIGITS} digits. Write a smaller one"
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*{_KEY_PART}[ \t]*){{{_MAX_DEPTH}}}")


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """Return the tables of a TOML file. `what` is the kind of file, for messages."""
    text = re.sub(r"\r\n?", "\n", read_text(path, what, MAX_TOML_BYTES))
    try:
        return parse_toml(text, f"The {what} {path}")
    except tomllib.TOMLDecodeError as error:
        way_out = (
            "Use straight quotes" if set(text) & set("\u201c\u201d\u2018\u2019") else "Correct that line"
        )
        raise BenchbenchError(f"The {what} {path} is not valid TOML: {error}. {way_out}.") from None


def parse_toml(text: str, subject: str) -> dict[str, Any]:
    """Parse TOML within the limits on depth and numbers. Bad syntax raises TOMLDecodeError."""
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _DEEP_KEY.search(text):
        raise BenchbenchError(f"{subject} {_TOO_DEEP}.")
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise BenchbenchError(f"{subject} {_TOO_DEEP}.") from None
    except ValueError:  # Python's own limit on the digits of an integer.
        raise BenchbenchError(f"{subject} {_TOO_LONG}.") from None
    check_limits(content, subject)
    return content


def check_limits(value: object, subject: str, depth: int = 0) -> None:
    """Refuse values that later code could not walk, turn into floats or use as paths."""
    if depth > _MAX_DEPTH:
        raise BenchbenchError(f"{subject} {_TOO_DEEP}.")
    if isinstance(value, int) and abs(value) >= 10**_MAX_DIGITS:
        raise BenchbenchError(f"{subject} {_TOO_LONG}.")
    if isinstance(value, str) and "\0" in value:
        raise BenchbenchError(f"{subject} holds a null character. Remove it.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            check_limits(item, subject, depth + 1)


def validated(model: type[_Model], content: object, where: str) -> _Model:
    """Return the content as a pydantic model, or raise an error about its first fault in `where`."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, which says less.
        first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    key, subject = ".".join(map(str, first["loc"])), re.sub(r"^the ", "The ", where)
    if first["type"] == "extra_forbidden":
        known = _keys_at(model, first["loc"][:-1])
        hint = suggestion(str(first["loc"][-1]), known) or f" The keys are {', '.join(known)}."
        raise BenchbenchError(f"{subject} has an unknown key, '{key}'.{hint}")
    if first["type"] == "missing":
        raise BenchbenchError(f"{subject} lacks the key '{key}'. Add it.")
    cause = first["msg"].removeprefix("Value error, ")
    raise BenchbenchError(f"Bad value{f' for {key}' if key else ''} in {where}: {cause}.")


def _keys_at(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for step in location:
        if field := model.model_fields.get(str(step)):
            model = _model_in(field.annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_in(annotation: object) -> type[BaseModel] | None:
    if inner := get_args(annotation):
        return next(filter(None, map(_model_in, inner)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
