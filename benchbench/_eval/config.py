"""The settings of `eval`, read from keywords, the file of --config or pyproject.toml."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchbench._benchmarks.registry import all_settings, parse_settings
from benchbench._core.errors import BenchbenchError, keyword_of
from benchbench._core.notices import warn
from benchbench._core.user_files import named_table, project_table
from benchbench._options import (
    DataOptions,
    ModelOptions,
    Options,
    RunOptions,
    fill,
    reject_unknown,
    user_path,
)
from benchbench._results.files import check_format

CONFIG_FORMAT = 1

# Files of format 1 may hold these. There is now one loader, and its pixels are Pillow's.
_WITHOUT_EFFECT = ("loader", "decoder")

_NAMED_PATHS = ("data", "shifts", "perturbations", "subset")
_PATHS = ("data_root", "plugin", "labels", "classes", "transform", "reference", "out", "probe_data")
_PATHS_OR_NAMES = ("model", "arch", "head_classes")
# Giving one of a pair sets the file's other one aside, since they contradict each other.
_ALTERNATIVES = (("quick", "sample"), ("compile", "no_speedups"), ("transform", "preprocess"))


@dataclass(frozen=True)
class Config:
    """A file's settings as keywords of `evaluate`, with paths that work from here."""

    file: Path | None = None
    models: list[str] = field(default_factory=list)
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def plugins(self, given: object) -> tuple[Path, ...]:
        """Return the plug-in files, which must be loaded before `options`, since they add settings."""
        return fill(DataOptions, {"plugin": given or self.keywords.get("plugin")}).plugin

    def with_given(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords, in which each given one but None replaces the file's."""
        replaced = {name for pair in _ALTERNATIVES if any(map(given.get, pair)) for name in pair}
        kept = {key: value for key, value in self.keywords.items() if key not in replaced}
        return kept | {key: value for key, value in given.items() if value is not None or key not in kept}

    def options(self, given: Mapping[str, Any]) -> Options:
        """Return the options of the file and the given keywords."""
        try:
            read_options(self.keywords)
        except BenchbenchError as error:
            raise BenchbenchError(f"In {self.file}: {error}") from None
        return read_options(self.with_given(given))


def read_options(keywords: Mapping[str, Any]) -> Options:
    """Return the options that `evaluate`'s keywords give, raising on an unknown name or a bad value."""
    reject_unknown(keywords, ModelOptions, DataOptions, RunOptions, others=all_settings())
    writes_files = keywords.get("out") is not False
    model, data = fill(ModelOptions, keywords), fill(DataOptions, keywords)
    run = fill(RunOptions, keywords if writes_files else {**keywords, "out": None})
    return Options(model, data, run, parse_settings(keywords), writes_files)


def read_config(file: Path | None) -> Config:
    """Read the settings in a file. Without one, read those of the nearest pyproject.toml, if it has any."""
    file, table = (file, named_table(file, "eval", "config file")) if file else project_table("eval")
    if not file:
        return Config()
    if table.get("out") is False:
        raise BenchbenchError(f"In {file}: out must be a folder. Only a call in Python can give out=False.")
    version = table.pop("format", CONFIG_FORMAT)
    check_format(file, version, CONFIG_FORMAT)
    if version != CONFIG_FORMAT:
        raise BenchbenchError(f"Bad value for format in {file}. Write format = {CONFIG_FORMAT}.")
    keywords: dict[str, Any] = {}
    for key, value in table.items():
        keyword = "model" if key == "models" else keyword_of(key)
        if keyword in keywords:
            raise BenchbenchError(f"{file} sets {keyword} twice, under two spellings. Keep one.")
        keywords[keyword] = _with_paths(keyword, value, Path(os.path.relpath(file.parent)))
    for keyword in _WITHOUT_EFFECT:
        if keywords.pop(keyword, None) is not None:
            warn(f"{file} sets {keyword}, which has no effect any more. Remove that line.")
    models = keywords.pop("model", [])
    models = models if isinstance(models, list) else [models]
    if not all(isinstance(model, str) for model in models):
        raise BenchbenchError(
            f'Bad value for model in {file}. Write a path or a name, as in model = "best.pt".'
        )
    return Config(file, models, keywords)


def _with_paths(keyword: str, value: Any, folder: Path) -> Any:
    """Return a setting with its relative paths taken from the file's folder."""
    if isinstance(value, dict):
        return (
            {name: _beside(path, folder) for name, path in value.items()}
            if keyword in _NAMED_PATHS
            else value
        )
    if isinstance(value, list):
        return value if keyword == "classes" else [_with_paths(keyword, item, folder) for item in value]
    if not isinstance(value, str):
        return value
    if keyword in _NAMED_PATHS and "=" in value:
        name, _, path = value.partition("=")
        return f"{name}={_beside(path.strip(), folder)}"
    file = value.rpartition(":")[0] if ".py:" in value else value
    is_path = keyword in _PATHS_OR_NAMES and ((folder / file).exists() or Path(file).exists())
    is_path |= keyword == "adapt" and file != value
    return _beside(value, folder) if is_path or keyword in _PATHS else value


def _beside(path: Any, folder: Path) -> Any:
    is_local = isinstance(path, str) and path and not path.startswith("hf:")
    return str(folder / user_path(path)) if is_local else path
