"""This module looks through Subset and ConcatDataset, at what the Datasets inside say about their items."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchbench._util.errors import BenchbenchError
from benchbench._util.notices import Notice, doubt
from benchbench._util.text import some_of


class Origin(NamedTuple):
    """An origin is the innermost Dataset that an item comes from, and the item's position there."""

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


def class_list(dataset: Any) -> tuple[str, ...]:
    """Return the classes that a Dataset's label numbers count through, or nothing if it lists none."""
    names = getattr(dataset, "wnids", getattr(dataset, "classes", None))
    if is_instance(dataset, "datasets", "Dataset"):
        labels = [feature.names for feature in dataset.features.values() if hasattr(feature, "names")]
        names = labels[0] if len(labels) == 1 else None
    is_usable = isinstance(names, list | tuple) and getattr(dataset, "target_transform", None) is None
    return tuple(map(str, names)) if names and is_usable else ()


def named_labels(
    labels: Sequence[int | str], origins: Sequence[Origin], run_classes: tuple[str, ...], name: str
) -> tuple[list[int | str], tuple[str, ...]]:
    """Return the labels as positions in one list of classes, and that list. It may be empty.

    Each part of a ConcatDataset numbers its own classes, so their labels are joined by name.
    """
    parts = {id(origin.dataset): origin.dataset for origin in origins}
    lists = {key: class_list(part) for key, part in parts.items()}
    classes = max(lists.values(), key=len) or run_classes
    if foreign := [item for names in lists.values() for item in names if item not in classes]:
        classes = run_classes or tuple(sorted({*classes, *foreign}))
        classes += tuple(item for item in dict.fromkeys(sum(lists.values(), ())) if item not in classes)
    positions = {item: place for place, item in enumerate(classes)}
    numbers = {label for label in labels if isinstance(label, int)}
    if not classes and numbers != set(range(len(numbers))):
        raise BenchbenchError(
            f"The labels of {name} are {some_of(sorted(numbers))}, and they must count the model's outputs "
            "from 0. If they count from 1, subtract 1. If some classes have no image, list all in --classes."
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


def hidden_order_doubts(dataset: Any, run_classes: tuple[str, ...], name: str) -> list[Notice]:
    """Return a doubt if a wrapper of the user's may pass on label numbers in another order of classes."""
    inner = () if class_list(dataset) else map(class_list, getattr(dataset, "__dict__", {}).values())
    return [
        doubt(
            "class-order",
            f"The label numbers of {name} are taken to count through {some_of(run_classes)}, but the data "
            f"set inside it lists {some_of(names)}. Give the wrapper an attribute `classes` with the order "
            "of its own labels.",
        )
        for names in inner
        if names != run_classes and set(names) == set(run_classes)
    ]
