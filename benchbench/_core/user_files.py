"""Reading of the small files that users write: text, CSV, TOML, and a command's table of settings."""

import csv
import math
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import in_bytes, suggestion

_Model = TypeVar("_Model", bound=BaseModel)

MAX_TEXT_BYTES = 256_000_000
MAX_TOML_BYTES = 1_000_000

_FAILED_DOWNLOADS = {
    rb"(?i)<(!doctype|html|head|\?xml|!--|script|meta)": (
        "a web page, not the {}. Download the file itself, which may need a login or a direct link"
    ),
    rb"version https://git-lfs": "a Git LFS pointer, not the {}. Run git lfs pull, or download the file",
    rb"/annex/objects/|\.git/annex/": "a git-annex pointer, not the {}. Run git annex get",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
# Old Windows tools end a file with Ctrl-Z.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\ufeff\u200b\x1a")
_SEPARATORS = "\t;|,"
_NOT_CONTENT = re.compile(r'[\t;|, "]*$|#(\s|#|$)|// |```|sep=.$')

_PYPROJECT = "pyproject.toml"
_TOOL = "benchbench"
_TOOL_PREFIX = f"tool.{_TOOL}."
_COMMANDS = ("eval", "check")


def read_bytes(path: Path, what: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Return the content of a file of at most `limit` bytes. `what` is the kind of file, for messages."""
    try:
        with path.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise BenchbenchError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(content) > limit:
        raise BenchbenchError(f"{path} is over {in_bytes(limit)}, too large for a {what}. Check the path.")
    refuse_failed_download(content[:512], path, what)
    return content


def refuse_failed_download(start: bytes, path: Path, what: str) -> None:
    """Raise if a file's first bytes are those of a web page or a Git pointer. `what` names the real file."""
    for mark, problem in _FAILED_DOWNLOADS.items():
        if re.match(mark, start.removeprefix(b"\xef\xbb\xbf").lstrip()):
            raise BenchbenchError(f"{path} is {problem.format(what)}.")


def read_text(path: Path, what: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Return the text of a file of at most `limit` bytes."""
    return decode_text(read_bytes(path, what, limit), str(path), what)


def decode_text(content: bytes, origin: str, what: str) -> str:
    """Return a text file's content, with accents composed and invisible characters removed."""
    text = decoded(content, ("utf_8", "utf_16", "utf_32", "cp1252"))
    if text is None or _CONTROL.search(text := text.translate(_INVISIBLE)):
        raise BenchbenchError(f"{origin} is not a text file. Save the {what} as plain text or CSV, in UTF-8.")
    return unicodedata.normalize("NFC", text)


def decoded(content: bytes, encodings: Sequence[str]) -> str | None:
    """Return the bytes as text in one of these encodings, or None if none fits.

    A byte order mark decides, and otherwise valid UTF-8 is UTF-8. The library's scoring of how much a text
    looks like prose is switched off, because it rejects or misreads short lists of names.
    """
    from charset_normalizer import from_bytes

    match = from_bytes(content, 1, 1, math.inf, list(encodings), preemptive_behaviour=False).best()
    return None if match is None else str(match)


class Row(NamedTuple):
    """One line of a table, with its line number in the file and its cells."""

    number: int
    text: str
    cells: list[str]


def content_lines(text: str) -> dict[int, str]:
    """Return the lines by their numbers, without empty rows, comments and Excel's sep= line."""
    lines = enumerate((line.strip(" ") for line in text.splitlines()), 1)
    return {number: line for number, line in lines if not _NOT_CONTENT.match(line)}


def table_rows(text: str, path: Path) -> list[Row]:
    """Return the rows of a table, without empty cells at their ends.

    The separator is the tab, semicolon, bar or comma that most of the last 200 lines hold outside quotes.
    If fewer than half hold it, each line is one cell. `csv.Sniffer` fails on a title or a decimal comma.
    """
    lines = content_lines(text)
    sample = [re.sub(r'"[^"]*"', "", line) for line in list(lines.values())[-200:]]
    uses = {mark: sum(mark in line for line in sample) for mark in _SEPARATORS}
    separator = max(uses, key=uses.__getitem__) if 2 * max(uses.values()) >= len(sample) else None
    try:
        return [Row(number, line, split_cells(line, separator)) for number, line in lines.items()]
    except csv.Error as error:
        raise BenchbenchError(f"{path} is not a table ({error}). Check the path.") from None


def split_cells(line: str, separator: str | None) -> list[str]:
    """Return the cells of one CSV line. Without a separator, the line is one cell that may be quoted."""
    cells = next(csv.reader([line], delimiter=separator or "\x1f", skipinitialspace=True))
    while len(cells) > 1 and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def read_toml(path: Path, what: str) -> dict[str, Any]:
    """Return the tables of a TOML file."""
    text = re.sub(r"\r\n?", "\n", read_text(path, what, MAX_TOML_BYTES))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        has_curly_quotes = set(text) & set("\u201c\u201d\u2018\u2019")
        way_out = "Use straight quotes" if has_curly_quotes else "Correct that line"
        raise BenchbenchError(f"The {what} {path} is not valid TOML: {error}. {way_out}.") from None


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


def project_table(command: str) -> tuple[Path | None, Any]:
    """Return the nearest pyproject.toml that has a [tool.benchbench.COMMAND], and that table, or None."""
    for file in (folder / _PYPROJECT for folder in (Path.cwd(), *Path.cwd().parents)):
        if file.is_file():
            tables = _tool_tables(read_toml(file, "project file"), file)
            if command in _checked(tables, file, command, _TOOL_PREFIX):
                return file, tables[command]
    return None, None


def named_table(file: Path, command: str, what: str) -> Any:
    """Return a command's settings from a file: under [tool.benchbench.COMMAND], [COMMAND] or no heading."""
    content = read_toml(file, what)
    tables, prefix = _tables(content, file, command)
    if tables is None:
        return content
    if command not in tables:
        raise BenchbenchError(
            f"{file} has no [{prefix}{command}] table. Put the settings under that heading."
        )
    return tables[command]


def table_beside_settings(file: Path, command: str) -> Any:
    """Return a command's table in a file that was named for another command, or None if it has none."""
    return (_tables(read_toml(file, "config file"), file, command)[0] or {}).get(command)


def _tables(content: dict[str, Any], file: Path, command: str) -> tuple[dict[str, Any] | None, str]:
    """Return the commands' tables, or None for a file without headings, and the start of their headings."""
    if file.name == _PYPROJECT or content.keys() == {"tool"}:
        return _checked(_tool_tables(content, file), file, command, _TOOL_PREFIX), _TOOL_PREFIX
    return _checked(content, file, command, "") if content.keys() & set(_COMMANDS) else None, ""


def _tool_tables(content: dict[str, Any], file: Path) -> Any:
    """Return [tool.benchbench]. Raise for a heading that was meant to be it, since rules would be lost."""
    tables = {key: value for key, value in content.items() if isinstance(value, dict)}
    inner = [f"{key}.{name}" for key in tables if _is_like(key, "tool") for name in tables[key]]
    for heading in (*tables, *inner):
        is_meant = heading in _COMMANDS or any(_is_like(part, _TOOL) for part in heading.split("."))
        if is_meant and heading != f"tool.{_TOOL}":
            raise BenchbenchError(
                f"{file} has a table [{heading}], which nothing reads. Write [{_TOOL_PREFIX}check] or "
                f"[{_TOOL_PREFIX}eval]."
            )
    return tables.get("tool", {}).get(_TOOL, {})


def _is_like(name: str, known: str) -> bool:
    return bool(get_close_matches(name.lower(), [known], cutoff=0.75))


def _checked(tables: Any, file: Path, command: str, prefix: str) -> dict[str, Any]:
    """Return the tables, or raise for anything beside them, which would otherwise be ignored."""
    for key, value in tables.items() if isinstance(tables, dict) else [("benchbench", None)]:
        if key in _COMMANDS and isinstance(value, dict):
            continue
        if not isinstance(value, dict):
            raise BenchbenchError(f"In {file}, move {key} under [{prefix}{command}].")
        hint = suggestion(key, _COMMANDS) or f" The tables are {' and '.join(_COMMANDS)}."
        raise BenchbenchError(f"{file} has an unknown key, '{key}'.{hint}")
    return dict(tables)
