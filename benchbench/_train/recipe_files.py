"""Recipe files: how they are found, merged with their bases, and changed by --set."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_origin

import tomli_w
from pydantic import BaseModel

from benchbench._core.errors import BenchbenchError, log
from benchbench._core.notices import warn
from benchbench._core.text import composed, suggestion
from benchbench._core.user_files import read_toml, validated
from benchbench._options import user_path
from benchbench._results.files import check_format
from benchbench._train.recipe import FORMAT, Recipe

_SHIPPED = Path(__file__).with_name("recipes")
# Format 2 changed or dropped these CIFAR recipes. They are kept for users' files of format 1 that name them.
_OF_FORMAT_1 = _SHIPPED / "format-1"
_TABLES: dict[str, type[BaseModel]] = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
}
_NOT_INHERITED = ("name", "description")

STARTERS = (
    *("cifar10-plain", "cifar10-noise", "cifar10-ant", "cifar10-cond-ant", "cifar10-augmix", "cifar10-prime"),
    *("cifar10-augmix-cond-ant", "cifar10-pgd", "cifar10-vit"),
    *("rbformer-cifar10-pgd", "deit-s", "deit-s-robust", "deit-s-augmix", "deit-s-cond-ant-speckle"),
    *("swin-t", "resnet50-ant-gaussian"),
)
"""The shipped recipes that --list shows. The others are variants of these, or rows of the papers' tables."""


def shipped_names() -> list[str]:
    """Return the names of the recipes that ship with the package."""
    return sorted(file.stem for file in _SHIPPED.glob("*.toml"))


def load_recipe(name_or_path: str, settings: Sequence[str] = (), format: int = FORMAT) -> Recipe:
    """Load a shipped recipe or a TOML file, and apply `settings`, each written KEY=VALUE.

    `format` is that of the recipe which names this one, if any does.
    """
    file = _find(name_or_path, Path(), format)
    content = {"name": composed(file.stem)} | _with_bases(file, ())
    changes = [_setting(text) for text in settings]
    for path, value in changes:
        for key in reversed(path):
            value = {key: value}
        content = _merged(content, value)
    recipe = validated(Recipe, content, f"the recipe {name_or_path}{' with --set' if settings else ''}")
    for path, _ in changes:
        if path[0] in recipe.unused_tables:
            warn(f"--set {'.'.join(path)} does nothing, since the method is {recipe.method}.")
    return recipe


def as_toml(recipe: Recipe) -> str:
    """Return the whole recipe as TOML, which `load_recipe` can read back."""
    return tomli_w.dumps(recipe.model_dump(mode="json", exclude_none=True, exclude=recipe.unused_tables))


def _find(name: str, folder: Path, format: int) -> Path:
    if format != FORMAT and name in {file.stem for file in _OF_FORMAT_1.glob("*.toml")}:
        if folder != _OF_FORMAT_1:
            log.info("The recipe lacks format = %s, so it gets the earlier settings of %s.", FORMAT, name)
        return _OF_FORMAT_1 / f"{name}.toml"
    if name in shipped_names():
        return _SHIPPED / f"{name}.toml"
    if (file := folder / user_path(name)).is_file():
        return file
    raise BenchbenchError(
        f"There is no recipe or file '{name}'.{suggestion(name, shipped_names())} "
        "benchbench train --list --all shows the recipes."
    )


def _with_bases(file: Path, above: tuple[Path, ...]) -> dict[str, Any]:
    if file.resolve() in above:
        raise BenchbenchError(f"The recipe {file} is its own base. Change its 'base'.")
    content = read_toml(file, "recipe")
    check_format(file, content.setdefault("format", 1), FORMAT)
    if not isinstance(base := content.pop("base", ""), str):
        raise BenchbenchError(f'The base of {file} must be a name or a path, as in base = "deit-s".')
    inherited = (
        _with_bases(_find(base, file.parent, content["format"]), (*above, file.resolve())) if base else {}
    )
    return _merged({key: value for key, value in inherited.items() if key not in _NOT_INHERITED}, content)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` applied. Tables merge key by key, and an empty table clears the base's."""
    merged = dict(base)
    for key, value in changes.items():
        is_merged = value and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if is_merged else value
    return merged


def _setting(text: str) -> tuple[list[str], Any]:
    """Parse KEY=VALUE into the key's path and its value."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not (key and separator):
        raise BenchbenchError(f"Cannot read --set {text}. Write KEY=VALUE, as in --set max_steps=100.")
    if re.search("[\ud800-\udfff]", text):
        raise BenchbenchError(f"--set {key} holds bytes that are not UTF-8. Write it in UTF-8.")
    path = key.replace("-", "_").split(".")
    if path == ["format"]:
        raise BenchbenchError('--set cannot change the format. Write it in a file, beside base = "NAME".')
    if path[0] not in Recipe.model_fields:
        path = [_table_with(path[0]), *path]
    owner = _TABLES.get(path[0], Recipe) if len(path) > 1 else Recipe
    field = owner.model_fields.get(path[-1]) if len(path) <= 2 else None
    parsed = _value(value)
    if field and get_origin(field.annotation) is tuple and not isinstance(parsed, list):
        return path, [parsed]
    return path, value if field and field.annotation is str and not isinstance(parsed, str) else parsed


def _table_with(key: str) -> str:
    """Return the one table that has `key`, so that users need not write the table's name."""
    tables = [name for name, table in _TABLES.items() if key in table.model_fields]
    if len(tables) == 1:
        return tables[0]
    if tables:
        raise BenchbenchError(
            f"--set {key} is ambiguous. Write {' or '.join(f'{name}.{key}' for name in tables)}."
        )
    known = [*Recipe.model_fields, *(name for table in _TABLES.values() for name in table.model_fields)]
    hint = suggestion(key, set(known)) or " --show prints the keys."
    raise BenchbenchError(f"--set names an unknown key, '{key}'.{hint}")


def _value(text: str) -> Any:
    """Parse a value as TOML, allowing for the quotes and brackets that a shell has usually removed."""
    for form in (text, text.lower(), f"[{text}]" if "," in text else text):
        with suppress(ValueError):
            return tomllib.loads(f"value = {form}")["value"]
    with suppress(ValueError):
        return float(text)
    return text
