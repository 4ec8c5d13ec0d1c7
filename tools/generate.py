"""The files that are generated from declarations. `python -m tools.generate` writes them again."""

import inspect
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from cyclopts import App, Argument
from pydantic import BeforeValidator

from benchbench._benchmarks.registry import all_settings
from benchbench._cli import build_app
from benchbench._core.errors import keyword_of
from benchbench._core.notices import DoubtKind
from benchbench._metrics.result import json_schema
from benchbench._options import CheckOptions, DataOptions, ModelOptions, RunOptions, Takes

_REFERENCE = """# Commands

`--help` shows the same text as this page, which `python -m tools.generate` writes from the declarations.
In [Python](api.md), the flag `--batch-size` is the keyword `batch_size`.
"""
_KEYWORDS = '''"""The keywords of the public functions, for editors and type checkers.

`python -m tools.generate` writes this file from `_options.py` and the benchmarks' `Settings`. Do not edit it.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from benchbench._core.extras import LazyModule
from benchbench._core.notices import DoubtKind

if TYPE_CHECKING:
    import torch
else:
    torch = LazyModule("torch")

StrPath = str | os.PathLike[str]
'''


def _commands(app: App, name: str) -> Iterator[tuple[str, App]]:
    if app.default_command:
        yield name, app
    for word in app:
        if not word.startswith("-"):
            yield from _commands(app[word], f"{name} {word}")


def _arguments(command: App) -> list[Argument]:
    """Return a command's arguments, in the order of --help."""

    def place(argument: Argument) -> tuple[bool, int]:
        keys = [getattr(group, "sort_key", None) for group in argument.parameter.group]  # type: ignore[union-attr]
        return argument.name.startswith("-"), next((key for key in keys if isinstance(key, int)), 0)

    found = command.assemble_argument_collection(parse_docstring=True)
    return sorted((argument for argument in found if argument.show), key=place)


def _row(argument: Argument) -> str:
    usage, meaning = argument.name, argument.parameter.help
    if usage.startswith("-") and not argument.is_flag():
        types = {argument.hint, *get_args(argument.hint)}
        usual = "N" if int in types else "PATH" if Path in types else "TEXT"
        choices = r"\|".join(argument.get_choices() or ())
        usage += " " + ((argument.parameter.metavar or "").replace("|", r"\|") or choices or usual)
    if type(default := argument.field_info.default) in (int, str):
        meaning = f"{meaning} Default: {default}."
    return f"| `{usage}` | {meaning} |"


def command_reference() -> str:
    """Return docs/commands.md. A flag is described under the first command in which it has that meaning."""
    parts, described = [_REFERENCE], dict[str, dict[str, str]]()
    for name, command in _commands(build_app(), "benchbench"):
        rows = {argument.name: _row(argument) for argument in _arguments(command)}
        own, references = dict(rows), []
        for earlier, theirs in described.items():
            if shared := [flag for flag, row in theirs.items() if flag[0] == "-" and own.get(flag) == row]:
                own = {flag: row for flag, row in own.items() if flag not in shared}
                absent = [flag for flag in theirs if flag[0] == "-" and flag not in rows]
                flags = f"all but {_listed(absent)}" if 0 < len(absent) < len(shared) / 2 else _listed(shared)
                references.append(f"As in [`{earlier}`](#{earlier.replace(' ', '-')}): {flags}.\n")
        parts += [f"## {name}\n", inspect.cleandoc(command.help).partition("Args:")[0].strip() + "\n"]
        parts += ["\n".join(["| Argument | Meaning |", "|---|---|", *own.values(), ""])] if own else []
        parts += references
        described[name] = own
    return "\n".join(parts)


def _listed(flags: list[str]) -> str:
    return ", ".join(f"`{flag}`" for flag in flags)


def _given_as(hint: Any) -> list[str]:
    """Return the types that a keyword takes, given the annotation of its parsed value."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        stated = [item.annotation for item in parts[1:] if isinstance(item, Takes)]
        reads_text = any(isinstance(item, BeforeValidator) for item in parts[1:])
        return stated or [*_given_as(parts[0]), *(["str"] if reads_text else [])]
    if origin in (Union, UnionType):
        return [name for part in parts if part is not NoneType for name in _given_as(part)]
    if origin is tuple and get_origin(parts[0]) is tuple:
        return [f"Mapping[str, {_union(_given_as(get_args(parts[0])[1]))}]", "Sequence[str]"]
    if origin is tuple:
        return [f"Sequence[{_union(_given_as(parts[0]))}]", *_given_as(parts[0]), "str"]
    if hint is DoubtKind:
        return ["DoubtKind"]
    if origin is Literal:
        return [f"Literal{list(parts)}"]
    return ["StrPath" if hint is Path else hint.__name__]


def _union(names: list[str]) -> str:
    needless = {"str"} if "StrPath" in names else set()
    return "Any" if "Any" in names else " | ".join(dict.fromkeys(n for n in names if n not in needless))


def _hints(*groups: type) -> dict[str, Any]:
    return {
        name: hint for group in groups for name, hint in get_type_hints(group, include_extras=True).items()
    }


def keywords_module() -> str:
    """Return benchbench/_keywords.py."""
    app = build_app()
    of_eval, of_gate = (
        {keyword_of(item.name.removeprefix("--")): item.parameter.help for item in _arguments(app[command])}
        for command in ("eval", "gate")
    )
    model, check = _hints(ModelOptions), _hints(CheckOptions)
    others = _hints(DataOptions, RunOptions) | {
        name: item.annotation for name, item in all_settings().items()
    }
    del others["data"]  # It is a positional parameter.
    shared = {name: hint for name, hint in others.items() if name in of_gate and name not in check}
    own = {name: hint for name, hint in others.items() if name not in shared}
    lines = [_KEYWORDS]
    for head, users, hints, helps in (
        ("ModelKeywords(TypedDict", "`load_model`", model, of_eval),
        ("CheckKeywords(TypedDict", "`check`", check, of_gate),
        ("_RunKeywords(ModelKeywords", "both `evaluate` and `gate`", shared, of_eval),
        ("EvaluateKeywords(_RunKeywords", "`evaluate`", own, of_eval),
        ("GateKeywords(_RunKeywords, CheckKeywords", "`gate`", {}, of_gate),
    ):
        lines += [f"class {head}, total=False):", f'    """The keywords of {users}."""']
        for name, hint in hints.items():
            annotation = _union([*_given_as(hint), "None"])
            lines += [f"    {name}: {repr(annotation) if 'torch' in annotation else annotation}"]
            lines += [f'    """{helps[name]}"""']
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", __file__]
    return subprocess.check_output(formatter, input="\n".join(lines), text=True)


def generated_files() -> dict[str, str]:
    """Return the text of each generated file, by its path in the repository."""
    return {
        "benchbench/_keywords.py": keywords_module(),
        "docs/commands.md": command_reference(),
        "docs/result.schema.json": json.dumps(json_schema(), indent=1, ensure_ascii=False) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        Path(__file__).parents[1].joinpath(path).write_text(text, encoding="utf-8")
