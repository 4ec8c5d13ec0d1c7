"""The benchmarks by name: those built in, those of plug-ins, and those that stored results describe.

Each computed one's `Settings` become keywords and flags here, such as --pgd-eps.
"""

from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.builtin import data_sets as sets
from benchbench._benchmarks.builtin.attacks import AutoAttack, Lipschitz, Pgd
from benchbench._benchmarks.builtin.perturbations import Fourier, GeneratedCorruptions, LowPass
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET, shift_named
from benchbench._benchmarks.source import Source
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._core.text import loosely, suggestion
from benchbench._options import OPTION_NAMES, OWN_NAME, Count, invalid_option, split_commas
from benchbench._results.schema import BenchmarkSetup, PluginRecord

_Class = TypeVar("_Class", bound=type[Benchmark])

# They run in this order, with the clean sets first, so that a broken model shows within minutes.
DATA_SETS: dict[str, Benchmark] = {
    benchmark.name: benchmark.unlisted()
    for benchmark in (
        *(sets.ImageNet, sets.Cifar10, sets.Cifar100, sets.TinyImageNet, sets.Custom),
        *(sets.ImageNetC, sets.ImageNet3DCC),
        *(sets.ImageNetR, sets.ImageNetA, sets.ImageNetSketch, sets.ImageNetV2),
        *(sets.ObjectNet, sets.CueConflict, sets.ImageNetO),
        *(sets.ImageNetCBar, sets.Cifar10C, sets.Cifar100C, sets.Cifar10Point1, sets.TinyImageNetC),
    )
}
COMPUTED: dict[str, type[ComputedBenchmark]] = {
    benchmark.name: benchmark
    for benchmark in (GeneratedCorruptions, Fourier, LowPass, Pgd, AutoAttack, Lipschitz)
}
BUILTIN_NAMES = (*DATA_SETS, *COMPUTED)


def add_benchmark(benchmark: type[Benchmark]) -> None:
    """Add a plug-in's class, in place of any earlier one of its name."""
    DATA_SETS.pop(benchmark.name, None)
    COMPUTED.pop(benchmark.name, None)
    if issubclass(benchmark, ComputedBenchmark):
        COMPUTED[benchmark.name] = benchmark
    else:
        DATA_SETS[benchmark.name] = _plugin_set(benchmark)


def _plugin_set(kind: type[Benchmark]) -> Benchmark:
    """Return a plug-in's data set, whose files are stored at a final size if its clean set's are."""
    return kind.unlisted(Source(stored_side=DATA_SETS[kind.clean].source.stored_side))


def check_own_names(names: Iterable[str]) -> None:
    """Raise if a name that the user gave a shift or a perturbation is another benchmark's too."""
    taken = {loosely(name): name for name in (*DATA_SETS, *COMPUTED, OWN_CORRUPTION_SET)}
    for name in names:
        if loosely(name) in taken:
            raise BenchbenchError(
                f"There is already a benchmark named {taken[loosely(name)]}. Give the shift or perturbation "
                f"{name} another name, such as my-{name}."
            )
        taken[loosely(name)] = name


def in_order(names: Iterable[str]) -> list[str]:
    """Return these names in the order of reports, which does not depend on the plug-ins that are loaded."""
    present = set(names)
    return [name for name in BUILTIN_NAMES if name in present] + sorted(present - set(BUILTIN_NAMES))


def computed_name(name: str) -> str | None:
    """Return the computed benchmark that the user means, or None if it is no such benchmark."""
    return next((known for known in COMPUTED if loosely(known) == loosely(name)), None)


def benchmark_name(name: str, stored: Iterable[str] = ()) -> str:
    """Return the benchmark that the user means, among the registered ones and those in `stored` results."""
    names = list(dict.fromkeys([*stored, *DATA_SETS, *COMPUTED]))
    for known in [name] if name in names else names:
        if loosely(known) == loosely(name):
            return known
    raise BenchbenchError(
        f"There is no benchmark or data set '{name}'.{suggestion(name, names)} The names are "
        f"{', '.join(names)}. Data with your own classes goes by the name {sets.Custom.name}. To run "
        f"one from a plug-in, load its file with {option('plugin')}."
    )


def find_data_set(name: str) -> Benchmark:
    """Return the data set that the user means."""
    if (known := benchmark_name(name)) in COMPUTED:
        raise BenchbenchError(
            f"{known} is no data set: it is computed from a clean one. Write "
            f"{option('data', {Benchmark.clean: 'PATH'})} {option('benchmarks', known)}."
        )
    return DATA_SETS[known]


def recorded_benchmark(name: str, setup: BenchmarkSetup) -> Benchmark:
    """Return a benchmark as it ran, from what its run folder stores. This never needs a plug-in."""
    benchmark = _unselected(name, setup)
    if classes := setup.class_subset:
        if not set(classes) <= set(benchmark.class_map.shown):
            raise _does_not_fit(name)
        benchmark = replace(benchmark, class_subset=tuple(classes))
    if not (selection := setup.selection):
        return benchmark
    if not set(selection.corruptions) <= benchmark.manifest.corruptions.keys():
        raise _does_not_fit(name)
    return replace(benchmark, selection=selection)


def _unselected(name: str, setup: BenchmarkSetup) -> Benchmark:
    settings, plugin = setup.perturbation, setup.plugin
    clean = DATA_SETS.get(settings.source if settings else plugin.clean if plugin else Benchmark.clean)
    if clean is None or not (plugin or name in BUILTIN_NAMES):
        raise BenchbenchError(f"This release has no benchmark {name}. Upgrade benchbench.")
    # The name goes into the names of files, and a result may come from anyone.
    if plugin and not (
        OWN_NAME.fullmatch(name) and set(plugin.class_names or ()) <= set(clean.class_map.labels)
    ):
        raise BenchbenchError(f"The stored result of {name!r:.80} was altered. Run its eval command again.")
    if settings is None:
        if plugin and plugin.shift:
            return _as_recorded(shift_named(name, _as_recorded(clean, setup)), setup)
        if plugin:
            return _plugin_set(_stand_in(name, plugin, Benchmark))
        if name in DATA_SETS:
            return _as_recorded(DATA_SETS[name], setup)
    elif computed := _stand_in(name, plugin, ComputedBenchmark) if plugin else COMPUTED.get(name):
        return computed.of(_as_recorded(clean, setup), perturbation=settings)
    raise _does_not_fit(name)


def _as_recorded(benchmark: Benchmark, setup: BenchmarkSetup) -> Benchmark:
    return replace(benchmark, source=benchmark.source.as_recorded(setup))


def _stand_in(name: str, record: PluginRecord, base: _Class) -> _Class:
    """Rebuild a plug-in's class from its record, with all that scoring and reporting need."""
    conditions = list(map(Condition.of, record.conditions or ()))
    declared = record.model_dump(include={"title", "clean", "metrics", "images"})
    own = {"name": name, "class_names": record.class_names or (), "list_conditions": lambda _: conditions}
    groups = {"class_groups": record.class_groups or {}, "pooling": record.pooling}
    return type(name, (base,), declared | own | groups)  # type: ignore[return-value]


def _does_not_fit(name: str) -> BenchbenchError:
    return BenchbenchError(f"The stored {name} result does not fit that benchmark. Run it again.")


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
    try:
        hints = get_type_hints(benchmark.Settings, include_extras=True)
    except NameError as error:
        raise BenchbenchError(
            f"Cannot read the types in the Settings of {benchmark.name} ({describe(error)}). Import them "
            "at the top of its file."
        ) from None
    prefix, found = benchmark.name.replace("-", "_"), []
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
    for setting in chain.from_iterable(map(_settings_of, COMPUTED.values())):
        keyword_is_taken = found.setdefault(setting.keyword, setting) is not setting
        if setting.keyword in OPTION_NAMES or keyword_is_taken:
            raise BenchbenchError(
                f"The setting {setting.field} of {setting.benchmark.name} would be "
                f"{option(setting.keyword)}, which is taken. Rename the setting or the benchmark."
            )
    return found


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
