"""A command's table of settings, in pyproject.toml or in a TOML file of the user's."""

from difflib import get_close_matches
from pathlib import Path
from typing import Any

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import suggestion
from benchbench._core.user_files.toml import read_toml

_PYPROJECT = "pyproject.toml"
_TOOL = "benchbench"
_TOOL_PREFIX = f"tool.{_TOOL}."
_COMMANDS = ("eval", "check")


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
