"""The classes and splits that a Dataset states, also from inside a Subset, ConcatDataset or other wrapper."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchbench._benchmarks.base import Benchmark
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, doubt
from benchbench._core.text import loosely, some_of
from benchbench._data.containers.dataset_items import LABEL_KEYS
from benchbench._data.labels.columns import are_classes, group_columns
from benchbench._data.splits import find_split_column

_MAX_WRAPPERS, _MAX_PARTS = 5, 100


class Origin(NamedTuple):
    """The innermost Dataset that an item comes from, and the item's position there."""

    dataset: Any
    place: int


def is_instance(value: Any, module: str, name: str) -> bool:
    """Test a type without importing its library, which is imported already if the value is of that type."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def reads_items_as(dataset: Any, module: str, name: str) -> bool:
    """Return whether a Dataset is of a library's class, and does not read its items in a way of its own."""
    is_of_class = is_instance(dataset, module, name)
    return is_of_class and type(dataset).__getitem__ is getattr(sys.modules[module], name).__getitem__


def origins_of(dataset: Any) -> list[Origin]:
    """Return the origin of each item."""
    if reads_items_as(dataset, "torch.utils.data", "Subset"):
        inner = origins_of(dataset.dataset)
        return [inner[int(index)] for index in dataset.indices]
    if reads_items_as(dataset, "torch.utils.data", "ConcatDataset"):
        return [origin for part in dataset.datasets for origin in origins_of(part)]
    return [Origin(dataset, place) for place in range(len(dataset))]


def class_list(dataset: Any, benchmark: Benchmark, label_key: str | None) -> tuple[str, ...]:
    """Return the classes that a Dataset's label numbers count through, or nothing if it lists none.

    `label_key` is where its items have their label, if they are dicts.
    """
    if is_instance(dataset, "datasets", "Dataset"):
        return _class_label(dataset, benchmark, label_key)
    names = _stated_classes(dataset)
    return names if _keeps_numbers(dataset, len(names)) else ()


def _stated_classes(dataset: Any) -> tuple[str, ...]:
    names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    listed = tuple(map(str, names)) if isinstance(names, list | tuple) else ()
    numbers = getattr(dataset, "class_to_idx", None)
    if not isinstance(numbers, Mapping) or not set(listed) <= set(map(str, numbers)):
        return listed
    # The numbers that an ImageFolder's samples carry are the ones that count, whatever was edited since.
    samples = dataset.samples if is_instance(dataset, "torchvision.datasets", "DatasetFolder") else ()
    carried = {(os.path.basename(os.path.dirname(path)), int(label)) for path, label in samples}  # noqa: PTH119, PTH120
    pairs = {(str(name), int(number)) for name, number in numbers.items()}
    if not carried <= pairs and len(dict(carried)) == len(carried) and dict(carried).keys() <= numbers.keys():
        pairs = carried
    by_number = {number: name for name, number in pairs}
    if len(by_number) < len(pairs):  # Several folders make one class, which has no name.
        return ()
    return tuple(by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1))


def _keeps_numbers(dataset: Any, count: int) -> bool:
    """Return whether any target_transform leaves the label numbers as they are, as torch.tensor does."""
    change = getattr(dataset, "target_transform", None)
    try:
        return change is None or all(int(change(number)) == number for number in range(count))
    except Exception:  # The user's function may take only the labels that occur, or return anything.
        return False


def _class_label(dataset: Any, benchmark: Benchmark, label_key: str | None) -> tuple[str, ...]:
    """Return the names of the ClassLabel that the items' labels come from. A transform may rename it."""
    features = dataset.features
    lists = {key: tuple(item.names) for key, item in features.items() if hasattr(item, "names")}
    if column := next((key for key in (label_key, *LABEL_KEYS) if key in features), None):
        return lists.get(column, ())
    fitting = [names for names in lists.values() if are_classes(benchmark, names)] or list(lists.values())
    if len(set(fitting)) > 1:
        raise BenchbenchError(
            f"The data set has several ClassLabel columns ({some_of(lists)}), and nothing says which gives "
            "its items' labels. Remove the others with remove_columns."
        )
    return fitting[0] if fitting else ()


def splits_of(origins: Sequence[Origin], benchmark: Benchmark) -> list[str]:
    """Return each item's split, if all come from a `datasets.Dataset` that has a column for it."""
    columns = {}
    for part in {id(origin.dataset): origin.dataset for origin in origins}.values():
        headings = part.column_names if is_instance(part, "datasets", "Dataset") else []
        if not (found := find_split_column(benchmark, headings, partial(_column_texts, part))):
            return []
        columns[id(part)] = found[1]
    return [columns[id(dataset)][place] for dataset, place in origins]


def groups_of(origins: Sequence[Origin], benchmark: Benchmark) -> list[tuple[str, ...]]:
    """Return each item's cells for --group-by, if all come from a `datasets.Dataset` that has the columns."""
    cells = {}
    for part in {id(origin.dataset): origin.dataset for origin in origins}.values():
        headings = part.column_names if is_instance(part, "datasets", "Dataset") else []
        if not (columns := group_columns(benchmark, headings)):
            return []
        cells[id(part)] = list(zip(*(_column_texts(part, column) for column in columns), strict=True))
    return [cells[id(dataset)][place] for dataset, place in origins]


def _column_texts(dataset: Any, position: int) -> list[str]:
    column = dataset.column_names[position]
    names = dict(enumerate(getattr(dataset.features[column], "names", ())))
    values = dataset.with_format("arrow").select_columns(column)[:][column].to_pylist()
    return ["" if value is None else str(names.get(value, value)) for value in values]


def named_labels(
    labels: Sequence[int | str],
    origins: Sequence[Origin],
    lists: Mapping[int, tuple[str, ...]],
    run_classes: tuple[str, ...],
    name: str,
) -> tuple[list[int | str], tuple[str, ...]]:
    """Return the labels as positions in one list of classes, and that list. It may be empty.

    Each part of a ConcatDataset numbers its own classes, so their labels are joined by name. `lists` holds
    those classes by the id of the part.
    """
    classes = max(lists.values(), key=len) or run_classes
    if foreign := [item for names in lists.values() for item in names if item not in classes]:
        classes = run_classes or tuple(sorted({*classes, *foreign}))
        classes += tuple(item for item in dict.fromkeys(sum(lists.values(), ())) if item not in classes)
    positions = {item: place for place, item in enumerate(classes)}
    numbers = {label for label in labels if isinstance(label, int)}
    if not classes and numbers != set(range(len(numbers))):
        raise BenchbenchError(
            f"The labels of {name} are {some_of(sorted(numbers))}, and they must count the model's outputs "
            "from 0. If they count from 1, subtract 1. If some classes have no image, list all in "
            f"{option('classes')}."
        )
    found = list(labels)
    for key, (label, origin) in enumerate(zip(labels, origins, strict=True)):
        if isinstance(label, int) and (names := lists[id(origin.dataset)] or classes):
            if label >= len(names):
                raise BenchbenchError(
                    f"{name} has the label {label}, and there are only {len(names):,} classes, numbered "
                    "from 0. If its labels count from 1, subtract 1."
                )
            found[key] = label if names is classes else positions[names[label]]
    return found, classes if numbers else ()


def hidden_order_doubts(
    dataset: Any, run_classes: tuple[str, ...], labels: Collection[int | str], name: str
) -> list[Notice]:
    """Return a doubt if a wrapper of the user's may pass on label numbers that count other classes."""
    highest = max(map(int, labels))
    return [
        doubt(
            "class-order",
            f"The label numbers of {name} are taken to count through {some_of(run_classes)}, but the data "
            f"set inside it lists {some_of(names)}. Give the wrapper an attribute `classes` with the order "
            "of its own labels.",
        )
        for names in dict.fromkeys(_lists_inside(dataset, _MAX_WRAPPERS))
        if highest < len(names) and _may_be_misread(names, run_classes)
    ]


def _may_be_misread(names: tuple[str, ...], run_classes: tuple[str, ...]) -> bool:
    """Return whether positions in `names` may be other classes in the run. Other names may be synonyms."""
    own, run = list(map(loosely, names)), list(map(loosely, run_classes))
    return own != run[: len(own)] and (len(own) < len(run) or not set(own).isdisjoint(run))


def _lists_inside(wrapper: Any, depth: int) -> Iterator[tuple[str, ...]]:
    """Yield the class lists of the Datasets among a wrapper's attributes, at any depth."""
    for value in getattr(wrapper, "__dict__", {}).values() if depth else ():
        for inner in value[:_MAX_PARTS] if isinstance(value, list | tuple) else [value]:
            if is_instance(inner, "datasets", "Dataset"):
                lists = {key: item.names for key, item in inner.features.items() if hasattr(item, "names")}
                yield from map(tuple, [lists[key] for key in LABEL_KEYS if key in lists] or lists.values())
            elif hasattr(type(inner), "__getitem__") and hasattr(inner, "__dict__"):
                if not (names := _stated_classes(inner)):
                    yield from _lists_inside(inner, depth - 1)
                elif _keeps_numbers(inner, len(names)):
                    yield names
