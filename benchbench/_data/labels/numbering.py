"""Inference of the class that each label number stands for.

Several numberings are in use, and the wrong one gives a plausible figure, so an unclear case is refused.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from benchbench._benchmarks.base import Benchmark
from benchbench._benchmarks.own_tests import OWN_CORRUPTION_SET
from benchbench._benchmarks.registry import find_data_set
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import some_of
from benchbench._data.labels.class_names import whole_number
from benchbench._manifests import devkit_classes
from benchbench._options import DataOptions, Numbering

Origin = Literal["folder names", "label column", "label file", "file names"]

# The first three val images, and the first of class 0. Each has another number under every numbering.
_KNOWN_VAL_CLASSES = {1: "n01751748", 2: "n09193705", 3: "n02105855", 293: "n01440764"}
_NO_SIGN, _MAY_BE_RANKS = "nothing tells which", "they may also just count the classes present"
_MEANINGS: dict[Numbering, str] = {
    "index": "positions in the class list, from 0",
    "index+1": "positions in the class list, from 1",
    "devkit": "ids of ImageNet's devkit",
    "devkit-1": "ids of ImageNet's devkit, minus 1",
    "subset": "positions among the set's own classes, from 0",
    "subset+1": "positions among the set's own classes, from 1",
    "name": "the classes' names",
}


@dataclass
class LabelNumbers:
    """The label numbers that occur in one source: folder names, a column or a label file."""

    origin: Origin
    where: str
    numbers: set[int] = field(default_factory=set)
    of_val_images: dict[int, int] = field(default_factory=dict)

    def add(self, number: int, val_number: int | None) -> None:
        """Record a label number, and the ImageNet val image that has it, if any."""
        self.numbers.add(number)
        if val_number is not None and val_number in _KNOWN_VAL_CLASSES:
            self.of_val_images[val_number] = number


def numberings(benchmark: Benchmark) -> dict[Numbering, dict[int, str]]:
    """Return the class behind each number, for every numbering that the set could have."""
    orders: dict[Numbering, tuple[Collection[str], int]] = {
        "index": (benchmark.class_map.labels, 0),
        "index+1": (benchmark.class_map.labels, 1),
    }
    if mask := benchmark.class_map.mask:
        masked = [benchmark.class_map.labels[index] for index in mask]
        orders |= {"subset": (masked, 0), "subset+1": (masked, 1)}
    elif benchmark.class_map.is_imagenet:
        orders |= {"devkit": (devkit_classes(), 1), "devkit-1": (devkit_classes(), 0)}
    shown = set(benchmark.class_map.shown)
    tables = {
        kind: {number: name for number, name in enumerate(classes, first) if name in shown}
        for kind, (classes, first) in orders.items()
    }
    if named := {
        number: name for name in benchmark.source.own_classes if (number := whole_number(name)) is not None
    }:
        tables["name"] = named
    return tables


def stated_numbering(benchmark: Benchmark, options: DataOptions) -> Numbering | None:
    """Return the numbering that --numbering gives for this set, if any."""
    stated = {
        name if name in (*options.own_names, OWN_CORRUPTION_SET) else find_data_set(name).name: kind
        for name, kind in options.numbering or ()
    }
    # The user gave that corruption set under the clean set's name.
    given_as = benchmark.clean if benchmark.name == OWN_CORRUPTION_SET else benchmark.name
    kind = stated.get(benchmark.name) or stated.get(given_as)
    if kind and kind not in (known := numberings(benchmark)):
        raise BenchbenchError(
            f"{benchmark.name} has no {kind} numbering. Give {option('numbering')} one of {', '.join(known)}."
        )
    return kind


def infer_numbering(benchmark: Benchmark, observed: LabelNumbers) -> tuple[Numbering, str | None]:
    """Return the numbering that fits, and an assumption if only convention speaks for it."""
    tables = numberings(benchmark)
    fitting = [kind for kind, table in tables.items() if observed.numbers <= table.keys()]
    if not fitting or (
        benchmark.source.is_cifar and observed.numbers == set(range(10)) != tables["index"].keys()
    ):
        raise _fits_nothing(benchmark, observed)
    if "name" in fitting:
        if observed.origin == "folder names" or "index" not in fitting or tables["name"] == tables["index"]:
            return "name", None
        raise _ambiguous(benchmark, observed, ["index", "name"])
    if observed.of_val_images and benchmark.source.shows_val_images:
        if confirmed := [kind for kind in fitting if _agrees_with_val(tables[kind], observed.of_val_images)]:
            return confirmed[0], None
        if observed.origin != "label column":
            raise _ambiguous(
                benchmark, observed, fitting, "none gives the known val images their true classes"
            )
        if "index" in fitting:
            return "index", _assumption(benchmark, observed, "index")
    return _by_convention(benchmark, observed, fitting, tables)


def _by_convention(
    benchmark: Benchmark,
    observed: LabelNumbers,
    fitting: list[Numbering],
    tables: Mapping[Numbering, Mapping[int, str]],
) -> tuple[Numbering, str | None]:
    usual: list[Numbering] = [kind for kind in fitting if kind in ("index", "subset")] or fitting
    if len(usual) > 1:
        raise _ambiguous(benchmark, observed, usual)
    kind, count = usual[0], len(observed.numbers)
    if kind == "index" and observed.origin == "folder names" and benchmark.manifest.index_folders:
        return kind, None
    may_be_ranks = observed.numbers == set(range(count)) and count < len(tables[kind])
    if benchmark.class_map.clean_manifest.other_orders:
        is_sure = False
    elif observed.origin == "label column":
        # The Hub and WebDataset count from 0.
        is_sure = kind in ("index", "subset") and not may_be_ranks
    elif "devkit" in fitting:
        raise _ambiguous(benchmark, observed, fitting)
    elif may_be_ranks and benchmark.class_map.is_imagenet:
        raise _ambiguous(benchmark, observed, fitting, _MAY_BE_RANKS)
    else:
        is_sure = fitting in (["index"], ["subset"]) and not may_be_ranks
    if benchmark.source.is_custom and not is_sure and (may_be_ranks or len(fitting) > 1):
        raise _ambiguous(benchmark, observed, fitting, _MAY_BE_RANKS if may_be_ranks else _NO_SIGN)
    return kind, None if is_sure else _assumption(benchmark, observed, kind)


def _agrees_with_val(table: Mapping[int, str], of_val_images: Mapping[int, int]) -> bool:
    first = sorted(of_val_images.items())[:3]
    return all(table[number] == _KNOWN_VAL_CLASSES[image] for image, number in first)


def _assumption(benchmark: Benchmark, observed: LabelNumbers, kind: Numbering) -> str:
    return (
        f"The numbers in the {observed.origin} of {benchmark.name} are assumed to be {_MEANINGS[kind]}. "
        f"Pass {option('numbering', {benchmark.name: kind})} to confirm."
    )


def _ambiguous(
    benchmark: Benchmark, observed: LabelNumbers, kinds: list[Numbering], doubt: str = _NO_SIGN
) -> BenchbenchError:
    return BenchbenchError(
        f"The numbering in the {observed.origin} of {observed.where} is ambiguous. The numbers "
        f"({some_of(sorted(observed.numbers))}) could be "
        f"{' or '.join(f'{kind} ({_MEANINGS[kind]})' for kind in kinds)}, and {doubt}. Say which with "
        f"{option('numbering', {benchmark.name: 'KIND'})}, or label by "
        f"{'wnid' if benchmark.class_map.is_imagenet else 'name'}."
    )


def _fits_nothing(benchmark: Benchmark, observed: LabelNumbers) -> BenchbenchError:
    lowest, highest = min(observed.numbers), max(observed.numbers)
    return BenchbenchError(
        f"The numbers in the {observed.origin} of {observed.where} run from {lowest} to {highest}, which "
        f"fits no numbering of the {len(benchmark.class_map.shown)} classes of {benchmark.name}. Check that "
        f"this is the right set{' and split: -1 marks images without a label' if lowest == -1 else ''}."
    )
