"""The registry of benchmarks by name: the built-in ones, and those that plug-ins add."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import TypeVar

from benchbench._benchmarks.base import CLEAN_SET_TRAITS, Benchmark, Condition
from benchbench._benchmarks.builtin import cifar10_1, clean_sets, corruption_sets, shifted_sets, tiny_imagenet
from benchbench._benchmarks.builtin.attacks.autoattack import AutoAttack
from benchbench._benchmarks.builtin.attacks.lipschitz import Lipschitz
from benchbench._benchmarks.builtin.attacks.pgd import Pgd
from benchbench._benchmarks.builtin.cue_conflict import CueConflict
from benchbench._benchmarks.builtin.fourier import Fourier
from benchbench._benchmarks.builtin.generated_corruptions import GeneratedCorruptions
from benchbench._benchmarks.builtin.imagenet_o import ImageNetO
from benchbench._benchmarks.builtin.low_pass import LowPass
from benchbench._benchmarks.builtin.objectnet import ObjectNet
from benchbench._benchmarks.computed import ComputedBenchmark
from benchbench._benchmarks.shift import OWN_CORRUPTION_SET, shift_named
from benchbench._core.errors import BenchbenchError
from benchbench._core.text import loosely, some_of, suggestion
from benchbench._metrics.metrics import BUILTIN_METRICS, check_name_is_free
from benchbench._options import OWN_NAME
from benchbench._results.schema import BenchmarkSetup, PluginRecord

_Class = TypeVar("_Class", bound=type[Benchmark])

# They run in this order, with the clean sets first, so that a broken model shows within minutes.
DATA_SETS: dict[str, Benchmark] = {
    benchmark.name: benchmark()
    for benchmark in (
        *(clean_sets.ImageNet, clean_sets.Cifar10, clean_sets.Cifar100),
        *(tiny_imagenet.TinyImageNet, clean_sets.Custom),
        *(corruption_sets.ImageNetC, corruption_sets.ImageNet3DCC),
        *(
            shifted_sets.ImageNetR,
            shifted_sets.ImageNetA,
            shifted_sets.ImageNetSketch,
            shifted_sets.ImageNetV2,
        ),
        *(ObjectNet, CueConflict, ImageNetO),
        *(corruption_sets.ImageNetCBar, corruption_sets.Cifar10C, corruption_sets.Cifar100C),
        *(cifar10_1.Cifar10Point1, tiny_imagenet.TinyImageNetC),
    )
}
COMPUTED: dict[str, type[ComputedBenchmark]] = {
    benchmark.name: benchmark
    for benchmark in (GeneratedCorruptions, Fourier, LowPass, Pgd, AutoAttack, Lipschitz)
}
BUILTIN_NAMES = (*DATA_SETS, *COMPUTED)
# A name is also a file name, part of a flag, and the text before the first dot of a rule.
_VALID_NAME = re.compile(r"[a-z][a-z0-9]{0,29}(-[a-z0-9]{1,20}){0,3}")


def register_benchmark(benchmark: _Class) -> _Class:
    """Make a subclass of `Benchmark` or `ComputedBenchmark` available by its name. Use it as a decorator.

    Raises:
        BenchbenchError: If the class is incomplete, or another benchmark has its name.
    """
    if not (isinstance(benchmark, type) and issubclass(benchmark, Benchmark)):
        raise BenchbenchError(f"register_benchmark takes a subclass of Benchmark, not {benchmark!r:.80}.")
    if problem := _problem_with(benchmark):
        raise BenchbenchError(f"Cannot register the benchmark {benchmark.__name__}: {problem}")
    owners = {name: type(found) for name, found in DATA_SETS.items()} | COMPUTED
    check_name_is_free("benchmark", benchmark.name, benchmark, owners)
    DATA_SETS.pop(benchmark.name, None)
    COMPUTED.pop(benchmark.name, None)
    if issubclass(benchmark, ComputedBenchmark):
        COMPUTED[benchmark.name] = benchmark
    else:
        DATA_SETS[benchmark.name] = _with_traits_of_clean_set(benchmark)()
    return benchmark


def _problem_with(benchmark: type[Benchmark]) -> str | None:
    if not isinstance(benchmark.name, str) or not _VALID_NAME.fullmatch(benchmark.name):
        return f"its name is {benchmark.name!r:.80}. Set one such as 'my-test', in a-z, digits and hyphens."
    if not isinstance(benchmark.title, str) or not isinstance(benchmark.protocol, int):
        return "its title must be text, and its protocol a whole number."
    offered = [name for name, metric in BUILTIN_METRICS.items() if metric.suits_any_benchmark]
    if unknown := [name for name in benchmark.metrics if name not in offered]:
        return f"it lists the metric {unknown[0]!r}. Choose among {', '.join(offered)}."
    if "top1" not in benchmark.metrics:
        return "its metrics must include 'top1'."
    if not issubclass(benchmark, ComputedBenchmark):
        return _problem_with_data_set(benchmark)
    if benchmark.transform is ComputedBenchmark.transform or not inspect.isfunction(benchmark.transform):
        return "it has no method transform(self, pixels, condition, seeds)."
    if benchmark.class_names or benchmark.images or benchmark.class_groups or benchmark.border:
        return "it takes its classes and images from the clean set, so leave class_names and images out."
    if not is_dataclass(benchmark.Settings):
        return "its Settings must be a dataclass. Put @dataclass(frozen=True) above it."
    values = {name for name, value in vars(benchmark.Settings).items() if not hasattr(value, "__get__")}
    if untyped := sorted(
        name for name in values - {item.name for item in fields(benchmark.Settings)} if name[0] != "_"
    ):
        return f"its setting {untyped[0]} has no type. Give it one, as in `{untyped[0]}: float = 0.5`."
    return None


def _problem_with_data_set(benchmark: type[Benchmark]) -> str | None:
    if any(hasattr(benchmark, name) for name in ("transform", "list_conditions", "Settings")):
        return "only a subclass of ComputedBenchmark can have Settings, list_conditions or transform."
    if "retention" in benchmark.metrics:
        return "retention needs the same images clean and perturbed, so a data set cannot list it."
    clean_sets = [name for name, found in DATA_SETS.items() if found.is_clean and found.classes]
    if benchmark.clean not in clean_sets:
        return f"its clean set is {benchmark.clean!r}. Choose among {', '.join(clean_sets)}."
    if problem := _problem_with_groups(benchmark):
        return problem
    classes, shown = DATA_SETS[benchmark.clean].classes, benchmark.class_names
    if foreign := [name for name in shown if name not in classes]:
        return (
            f"{some_of(foreign, 3)} in its class_names are not classes of {benchmark.clean}, whose names "
            f"look like {classes[0]}. If they are another set's, name it with clean = 'cifar10' or the like."
        )
    if len(set(shown)) < len(shown) or len(shown) == 1:
        return "its class_names must be two or more different classes."
    if benchmark.images is not None and not (isinstance(benchmark.images, int) and benchmark.images > 0):
        return "its images must be the number of images in the whole set, or None."
    return None


def _problem_with_groups(benchmark: type[Benchmark]) -> str | None:
    if not (isinstance(benchmark.border, int) and benchmark.border >= 0):
        return "its border must be a number of pixels."
    if not (groups := benchmark.class_groups):
        return None
    classes = set(DATA_SETS[benchmark.clean].classes)
    are_lists = isinstance(groups, Mapping) and all(
        isinstance(item, list | tuple) for item in groups.values()
    )
    if not are_lists or len(groups) < 2 or not all(item and classes >= set(item) for item in groups.values()):
        return f"its class_groups must map two or more names to lists of the classes of {benchmark.clean}."
    if benchmark.class_names or benchmark.pooling not in ("max", "mean"):
        return "with class_groups, leave class_names out, and set pooling to 'max' or 'mean'."
    return None


def _with_traits_of_clean_set(benchmark: _Class) -> _Class:
    for trait in CLEAN_SET_TRAITS:
        setattr(benchmark, trait, getattr(DATA_SETS[benchmark.clean], trait))
    # Its labels are then names of its own, and no wnids.
    benchmark.is_imagenet &= not benchmark.class_groups
    return benchmark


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
        f"{', '.join(names)}. Data with your own classes goes by the name {clean_sets.Custom.name}. To run "
        "one from a plug-in, load its file with --plugin."
    )


def find_data_set(name: str) -> Benchmark:
    """Return the data set that the user means."""
    if (known := benchmark_name(name)) in COMPUTED:
        raise BenchbenchError(
            f"{known} is no data set: it is computed from a clean one. Write --data {Benchmark.clean}=PATH "
            f"--benchmarks {known}."
        )
    return DATA_SETS[known]


def recorded_benchmark(name: str, setup: BenchmarkSetup) -> Benchmark:
    """Return a benchmark as it ran, from what its run folder stores. This never needs a plug-in."""
    benchmark = _unselected(name, setup)
    if classes := setup.class_subset:
        if not set(classes) <= set(benchmark.shown_classes):
            raise BenchbenchError(f"The stored {name} result does not fit that benchmark. Run it again.")
        benchmark = replace(benchmark, class_subset=tuple(classes))
    if not (selection := setup.selection):
        return benchmark
    if not set(selection.corruptions) <= benchmark.manifest.corruptions.keys():
        raise BenchbenchError(f"The stored {name} result does not fit that benchmark. Run it again.")
    return replace(benchmark, selection=selection)


def _unselected(name: str, setup: BenchmarkSetup) -> Benchmark:
    settings, plugin = setup.perturbation, setup.plugin
    clean = DATA_SETS.get(settings.source if settings else plugin.clean if plugin else Benchmark.clean)
    if clean is None or not (plugin or name in BUILTIN_NAMES):
        raise BenchbenchError(f"This release has no benchmark {name}. Upgrade benchbench.")
    # The name goes into the names of files, and a result may come from anyone.
    if plugin and not (OWN_NAME.fullmatch(name) and set(plugin.class_names or ()) <= set(clean.classes)):
        raise BenchbenchError(f"The stored result of {name!r:.80} was altered. Run its eval command again.")
    if settings is None:
        if plugin and plugin.shift:
            return shift_named(name, clean.as_recorded(setup)).as_recorded(setup)
        if plugin:
            return _with_traits_of_clean_set(_stand_in(name, plugin, Benchmark))()
        if name in DATA_SETS:
            return DATA_SETS[name].as_recorded(setup)
    elif computed := _stand_in(name, plugin, ComputedBenchmark) if plugin else COMPUTED.get(name):
        return computed.of(clean.as_recorded(setup), perturbation=settings)
    raise BenchbenchError(f"The stored {name} result does not fit that benchmark. Run it again.")


def _stand_in(name: str, record: PluginRecord, base: _Class) -> _Class:
    """Rebuild a plug-in's class from its record, with all that scoring and reporting need."""
    conditions = list(map(Condition.of, record.conditions or ()))
    declared = record.model_dump(include={"title", "clean", "metrics", "images"})
    own = {"name": name, "class_names": record.class_names or (), "list_conditions": lambda _: conditions}
    groups = {"class_groups": record.class_groups or {}, "pooling": record.pooling}
    return type(name, (base,), declared | own | groups)  # type: ignore[return-value]
