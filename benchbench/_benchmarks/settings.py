"""The keywords and flags, such as --pgd-eps, that come from each computed benchmark's `Settings`."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from typing import Any, NamedTuple, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.registry import COMPUTED
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._options import (
    OPTION_NAMES,
    Count,
    DataOptions,
    ModelOptions,
    Options,
    RunOptions,
    fill,
    invalid_option,
    reject_unknown,
    split_commas,
)


class Setting(NamedTuple):
    """One field of a benchmark's `Settings`."""

    benchmark: type[ComputedBenchmark]
    field: str
    keyword: str
    annotation: Any

    def parse(self, value: Any) -> Any:
        """Return a value from Python or from the command line as the field's type."""
        adapter = TypeAdapter(self.annotation)
        value = value.tolist() if hasattr(value, "tolist") else value
        schema = adapter.json_schema()
        if any(choice.get("type") == "array" for choice in schema.get("anyOf", [schema])):
            value = [value] if isinstance(value, int | float) else split_commas(value)
        elif isinstance(value, list) and len(value) == 1:
            [value] = value
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            raise invalid_option(error, self.keyword) from None


def _settings_of(benchmark: type[ComputedBenchmark]) -> list[Setting]:
    hints, prefix = get_type_hints(benchmark.Settings, include_extras=True), benchmark.name.replace("-", "_")
    found = []
    for item in fields(benchmark.Settings):
        keyword = item.metadata.get("keyword", f"{prefix}_{item.name}")
        # `images` limits the number of images in every benchmark, so it must be a count.
        annotation = Count | None if item.name == "images" else hints[item.name]
        found.append(Setting(benchmark, item.name, keyword, annotation))
        if item.default is MISSING and item.default_factory is MISSING:
            raise BenchbenchError(f"The setting {item.name} of {benchmark.name} has no default. Give it one.")
    return found


def all_settings() -> dict[str, Setting]:
    """Return the settings of every registered benchmark, by keyword."""
    found: dict[str, Setting] = {}
    for setting in _each_setting():
        keyword_is_taken = found.setdefault(setting.keyword, setting) is not setting
        if setting.keyword in OPTION_NAMES or keyword_is_taken:
            raise BenchbenchError(
                f"The setting {setting.field} of {setting.benchmark.name} would be "
                f"{option(setting.keyword)}, which is taken. Rename the setting or the benchmark."
            )
    return found


def _each_setting() -> Iterator[Setting]:
    for benchmark in COMPUTED.values():
        try:
            yield from _settings_of(benchmark)
        except NameError as error:
            raise BenchbenchError(
                f"Cannot read the types in the Settings of {benchmark.name} ({describe(error)}). Import them "
                "at the top of its file."
            ) from None


def parse_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the keywords that are benchmarks' settings, checked. None stands for the default."""
    parsed = {}
    for keyword, setting in all_settings().items():
        try:
            if keywords.get(keyword) is not None:
                parsed[keyword] = setting.parse(keywords[keyword])
        except PydanticUserError:
            raise BenchbenchError(
                f"{option(setting.keyword)} has a type that cannot be read. Use numbers, text, bool or "
                "tuples of those."
            ) from None
    return parsed


def read_options(keywords: Mapping[str, Any]) -> Options:
    """Return the options that `evaluate`'s keywords give, raising on an unknown name or a bad value."""
    reject_unknown(keywords, ModelOptions, DataOptions, RunOptions, others=all_settings())
    writes_files = keywords.get("out") is not False
    model, data = fill(ModelOptions, keywords), fill(DataOptions, keywords)
    run = fill(RunOptions, keywords if writes_files else {**keywords, "out": None})
    return Options(model, data, run, parse_settings(keywords), writes_files)


def settings_for(benchmark: type[ComputedBenchmark], parsed: Mapping[str, Any]) -> Any:
    """Return a benchmark's `Settings`, with the user's choices in place of the defaults."""
    given = {item.field: parsed[item.keyword] for item in _settings_of(benchmark) if item.keyword in parsed}
    try:
        return benchmark.Settings(**given)
    except Exception as error:  # A plug-in may check its settings in __post_init__.
        raise BenchbenchError(f"The settings of {benchmark.name} are refused ({describe(error)}).") from error


def warn_of_unused_settings(parsed: Mapping[str, Any], running: list[str]) -> None:
    """Warn of each setting whose benchmark is not in the run."""
    for keyword, setting in all_settings().items():
        if keyword in parsed and setting.benchmark.name not in running:
            warn(
                f"{option(setting.keyword)} is not used: add {setting.benchmark.name} to "
                f"{option('benchmarks')}."
            )
