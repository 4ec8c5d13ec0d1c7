"""TOML files that users write, with one clear message for each mistake."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from benchbench._errors import BenchbenchError
from benchbench._text import suggestion
from benchbench._text_files import read_text

_Model = TypeVar("_Model", bound=BaseModel)


def read_toml(path: Path, what: str) -> dict[str, Any]:
    text = "\n".join(read_text(path, what).replace("\r\n", "\n").split("\r"))
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        way_out = "Use straight quotes" if set(text) & set("\u201c\u201d\u2018\u2019") else "Mend that line"
        raise BenchbenchError(f"The {what} {path} is not valid TOML: {error}. {way_out}.") from None


def validated(model: type[_Model], content: object, where: str) -> _Model:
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
