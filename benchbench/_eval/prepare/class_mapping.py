"""The choice of which of a model's outputs stands for each of a benchmark's classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from timm.data.imagenet_info import ImageNetInfo

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.builtin.data_sets import Custom, ImageNet
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET
from benchbench._benchmarks.registry import computed_name, find_data_set
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import warn
from benchbench._core.text import counted, loosely, some_of
from benchbench._data.plan import DataPlan
from benchbench._manifests import imagenet_indices
from benchbench._models.loaded_model import ABSENT, LoadedModel, use_a_probe
from benchbench._models.sources.clip import ZeroShot
from benchbench._options import Options

# ImageNet-21k's lists lack a few of the 1000.
_MAX_ABSENT_SHARE = 0.01


@dataclass(frozen=True)
class ClassMapping:
    """The relation between a model's outputs and one benchmark's classes."""

    columns: tuple[int, ...] | None = None
    """Each class's output index, or ABSENT. None if the outputs are the classes, in order."""
    assumption: str | None = None
    is_binary: bool = False
    """Whether one output stands for two. In `columns`, the negative is then 0 and the positive 1."""
    subset: tuple[str, ...] = ()
    """The classes to score, if the head is for a part of ImageNet and lacks some of the benchmark's."""
    is_imagenet_head: bool = False
    """Whether a head of all ImageNet's classes serves a smaller set that was cut from ImageNet."""
    is_named: bool = False
    """Whether the model's names for its outputs gave the mapping, or confirmed it."""


class _OtherClasses(BenchbenchError):
    """The error for a model whose classes are not this benchmark's."""


Mappings = dict[Benchmark, ClassMapping]


def map_classes(loaded: LoadedModel, width: int, data: DataPlan, options: Options) -> Mappings:
    """Return a mapping for each benchmark that fits a model with `width` outputs.

    If the model is not for a benchmark's classes, that is an error only if the user asked for the benchmark.
    One that was merely found under the data root is left out with a warning.
    """
    if isinstance(loaded.network, ZeroShot) or not data:
        return dict.fromkeys(data, ClassMapping(is_named=True))
    model, names, by_flag = loaded.name, loaded.class_names, options.model.head_classes is not None
    if names and len(names) != width and (len(names), width) != (2, 1):
        if by_flag:
            raise BenchbenchError(
                f"{options.model.head_classes} lists {len(names):,} classes, and {model} has {width:,} "
                "outputs. List one class for each output."
            )
        names = None
    given = options.data.other_benchmarks or dict(options.data.data or ())
    asked = {find_data_set(name).name for name in given if not computed_name(name)}
    asked.update(
        [*options.data.own_names, OWN_CORRUPTION_SET] if Custom.name in asked else options.data.own_names
    )
    mappings, unfit = {}, {}
    for benchmark in dict.fromkeys(images.benchmark for images in data.values()):
        try:
            mappings[benchmark] = (
                _map_binary(benchmark, model, names, by_flag=by_flag)
                if width == 1
                else (benchmark.name in asked and _from_imagenet_head(benchmark, model, width, names))
                or _map_one(benchmark, model, width, names, by_flag=by_flag)
            )
        except _OtherClasses as error:
            if benchmark.name in asked:
                raise
            unfit[benchmark.name] = error
    if not mappings:
        raise next(iter(unfit.values()))
    if unfit:
        warn(
            f"{model}: Left out {', '.join(unfit)}, because the model's {width} outputs are for other "
            "classes."
        )
    return {item: mappings[images.benchmark] for item, images in data.items() if images.benchmark in mappings}


def _map_one(
    benchmark: Benchmark, model: str, width: int, names: Sequence[str] | None, *, by_flag: bool
) -> ClassMapping:
    if benchmark.manifest.class_groups:
        whole = _map_one(find_data_set(benchmark.clean), model, width, names, by_flag=by_flag)
        if whole.subset:
            raise _OtherClasses(
                f"{benchmark.name} needs all the classes of {benchmark.clean}, and {model} has only "
                f"{len(whole.subset):,}. Leave that set out."
            )
        return whole
    classes = benchmark.class_map.labels
    facts = benchmark.class_map.clean_manifest
    if names:
        names = [facts.class_aliases.get(name, name) for name in names]
        for way in (_as_subset, _by_name, _by_description):
            if mapping := way(benchmark, model, names):
                return replace(mapping, is_named=True)
        if by_flag:
            named = set(names)
            absent = [name for name in benchmark.class_map.shown if name not in named]
            foreign = [name for name in names if name not in classes]
            raise _OtherClasses(
                f"{option('head_classes')} lacks {len(absent):,} of the classes of {benchmark.name} "
                f"({some_of(absent, 3)}){f', and lists others ({some_of(foreign, 3)})' if foreign else ''}. "
                f"Write the names as the data has them, or choose other {option('benchmarks')}."
            )
    if width == len(classes):
        assumption = (
            f"Assumed that its {width:,} outputs are in sorted order, as ImageFolder gives it. Confirm it "
            f"with {option('head_classes', benchmark.clean)}, or name another: "
            f"{' or '.join(facts.other_orders)}."
        )
        return ClassMapping(assumption=assumption if facts.other_orders else None)
    if benchmark.class_map.is_imagenet and width == len(classes) + 1:
        assumption = f"Assumed that the first of its {width:,} outputs is a background class. {_name_them()}"
        return ClassMapping(tuple(range(1, width)), assumption)
    raise _OtherClasses(
        f"The head of {model} has {counted(width, 'output')}, and {benchmark.name} needs {len(classes):,} "
        f"classes. {_way_out(benchmark, width)} {use_a_probe()}"
    )


def _is_cut_from_imagenet(benchmark: Benchmark) -> bool:
    """Return whether it is an official set with a class list of its own, all of which ImageNet has too."""
    classes = benchmark.class_map.clean_manifest.classes
    return bool(classes) and set(classes) < imagenet_indices().keys()


def _from_imagenet_head(
    benchmark: Benchmark, model: str, width: int, names: Sequence[str] | None
) -> ClassMapping | None:
    """Map a head of all ImageNet's classes to a set that was cut from ImageNet."""
    indices = imagenet_indices()
    if width != len(indices) or not _is_cut_from_imagenet(benchmark):
        return None
    imagenet = ImageNet.unlisted()
    whole = _map_one(imagenet, model, width, names, by_flag=False)
    columns = whole.columns or range(width)
    assumption = (
        f"Assumed that its {width:,} outputs are ImageNet's classes, and that it is not a model of "
        f"{benchmark.clean} with unused outputs. Confirm that with {option('head_classes', ImageNet.name)}."
    )
    is_named = bool(names and (set(names) & indices.keys() or _by_description(imagenet, model, names)))
    return ClassMapping(
        tuple(columns[indices[name]] for name in benchmark.class_map.labels),
        whole.assumption if is_named else assumption,
        is_imagenet_head=True,
    )


def _way_out(benchmark: Benchmark, width: int) -> str:
    if width == len(benchmark.class_map.shown):
        return (
            "If they are that set's own classes in sorted wnid order, add "
            f"{option('head_classes', benchmark.name)}."
        )
    if not benchmark.class_map.clean_manifest.classes:
        return (
            f"List all of the model's classes, in order, with {option('classes', 'FILE')}. If a table holds "
            f"the labels, name its column with {option('label_column')}."
        )
    if width == len(imagenet_indices()) and _is_cut_from_imagenet(benchmark):
        return f"If they are ImageNet's classes, name the set with {option('benchmarks', benchmark.name)}."
    if width > len(benchmark.class_map.labels):
        return _name_them()
    other = "Use a model that was trained on those classes, or check that it has its classifier head."
    part = (
        " For a head of some ImageNet classes, list their wnids in its order with "
        f"{option('head_classes', 'FILE')}."
    )
    return other + (part if benchmark.class_map.is_imagenet else "")


def _as_subset(benchmark: Benchmark, model: str, names: Sequence[str]) -> ClassMapping | None:
    """Map a head for a part of ImageNet, if it lacks some of the benchmark's classes."""
    output, classes = {name: index for index, name in enumerate(names)}, benchmark.class_map.labels
    is_part = output.keys() <= set(classes) and len(output) == len(names) < (1 - _MAX_ABSENT_SHARE) * len(
        classes
    )
    if not (benchmark.class_map.is_imagenet and is_part) or output.keys() >= set(benchmark.class_map.shown):
        return None
    subset = tuple(sorted(output.keys() & set(benchmark.class_map.shown)))
    if len(subset) < 2:
        raise _OtherClasses(
            f"{model} has {len(subset) or 'none'} of the classes of {benchmark.name}, and a score needs two. "
            "Leave that set out."
        )
    return ClassMapping(tuple(output.get(name, ABSENT) for name in classes), subset=subset)


def _map_binary(
    benchmark: Benchmark, model: str, names: Sequence[str] | None, *, by_flag: bool
) -> ClassMapping:
    """Map a head of one output. Its names are the negative and the positive class, or the positive alone."""
    class_map, classes = benchmark.class_map, benchmark.class_map.labels
    if len(class_map.outputs) != 2 and not (class_map.is_imagenet and len(names or ()) == 2):
        raise _OtherClasses(
            f"The head of {model} has 1 output, which tells two classes apart, and {benchmark.name} has "
            f"{len(classes):,}. Use a data set of two classes, or check the model's classifier head."
        )
    if names and len(names) == 1:
        others = [name for name in classes if loosely(name) != loosely(names[0])]
        names = [others[0], names[0]] if len(others) == 1 else None
    return replace(_map_one(benchmark, model, 2, names, by_flag=by_flag), is_binary=True)


def _by_name(benchmark: Benchmark, model: str, names: Sequence[str]) -> ClassMapping | None:
    shown = benchmark.class_map.shown
    output = {name: index for index, name in enumerate(names)}
    if not output.keys() >= set(shown):
        by_loose_name = {loosely(name): index for index, name in enumerate(names)}
        if len(by_loose_name) == len(names) and len(set(map(loosely, shown))) == len(shown):
            output = {name: by_loose_name[loosely(name)] for name in shown if loosely(name) in by_loose_name}
    absent = [name for name in shown if name not in output]
    may_lack = _MAX_ABSENT_SHARE * len(shown) if benchmark.class_map.is_imagenet else 0
    # Only ImageNet's sets may use part of a longer head. Elsewhere, ignoring outputs would flatter a model
    # whenever a class folder is missing.
    if len(absent) > may_lack or (len(names) > len(shown) and not benchmark.class_map.is_imagenet):
        return None
    columns = tuple(output.get(name, ABSENT) for name in benchmark.class_map.labels)
    assumption = f"Assumed that the model never predicts {some_of(absent)}, for which it has no output."
    return ClassMapping(
        None if columns == tuple(range(len(names))) else columns, assumption if absent else None
    )


def _by_description(benchmark: Benchmark, model: str, names: Sequence[str]) -> ClassMapping | None:
    """Check the order of the outputs against descriptive names, such as 'tench, Tinca tinca' or 'plane'.

    Such names vary too much to map by, but they can confirm an order or reveal a wrong one.
    """
    labels, is_imagenet = benchmark.class_map.labels, benchmark.class_map.is_imagenet
    if len(names) - len(labels) not in ((0, 1) if is_imagenet else (0,)):
        return None
    described = ImageNetInfo().label_descriptions() if is_imagenet else labels
    ours, theirs = ([loosely(name.partition(",")[0]) for name in side] for side in (described, names))
    shared = len(set(ours) & set(theirs))
    if not shared or (is_imagenet and 2 * shared < len(ours)):
        return None
    for first in range(len(theirs) - len(ours) + 1):
        if sum(one == other for one, other in zip(ours, theirs[first:], strict=False)) >= shared:
            return ClassMapping(tuple(range(first, first + len(ours))) if len(theirs) > len(ours) else None)
    raise _OtherClasses(
        f"{model} names its outputs {some_of(names, 3)}, which is another order than that of "
        f"{benchmark.name} ({some_of(labels, 3)}). List the outputs in the model's "
        f"order, spelled as in that data set, with {option('head_classes', 'FILE')}."
    )


def _name_them() -> str:
    return f"Name the class of each output with {option('head_classes', 'FILE')}."
