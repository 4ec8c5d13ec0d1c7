"""The order of a model's outputs, where nothing states it and the usual ways of sorting names disagree."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchbench._core.notices import Notice, assumption, doubt
from benchbench._core.text import natural_key, some_of
from benchbench._data.index import ImageIndex
from benchbench._eval.inference.config_search import is_clearly_more

Order = tuple[str, ...]

_SORT_KEYS: tuple[Callable[[str], object], ...] = (
    str,
    natural_key,
    str.lower,
    lambda name: natural_key(name.lower()),
)
# The share that the chosen order must get of what the best answer for each class would.
_MIN_EXPLAINED = 2 / 3


def usual_orders(image_index: ImageIndex) -> list[Order]:
    """Return the orders that training may have given a set's classes, the set's own first.

    There is only one if the data or the user states it.
    """
    classes = tuple(image_index.benchmark.own_classes)
    is_recorded = any(container.class_names for container in image_index.containers)
    if not image_index.assumes_class_order or is_recorded or classes != tuple(sorted(classes)):
        return [classes]
    return list(dict.fromkeys(tuple(sorted(classes, key=key)) for key in _SORT_KEYS))  # type: ignore[arg-type]


def disputed_images(image_index: ImageIndex, orders: Sequence[Order]) -> ImageIndex:
    """Return the images of the classes whose place differs between the orders."""
    is_disputed = np.array([len(set(names)) > 1 for names in zip(*orders, strict=True)])
    return image_index.only(np.flatnonzero(is_disputed[image_index.labels[image_index.image]]))


class Winner(NamedTuple):
    """The order that a trial chose, and the record of that."""

    order: Order
    notice: Notice


def winning_order(
    orders: Sequence[Order], outputs: NDArray[np.integer], labels: NDArray[np.integer]
) -> Winner | None:
    """Return the order that clearly fits the highest output for each image, if any does.

    Labels count through the first order.
    """
    if not len(labels):
        return None
    right = {order: np.array(order)[outputs] == np.array(orders[0])[labels] for order in orders}
    best, *others = sorted(orders, key=lambda order: -right[order].sum())
    # The true order may be none of these and agree with one in places. A constant answer suits one class.
    reachable = sum(np.bincount(outputs[labels == label]).max() for label in np.unique(labels))
    fits = right[best].sum() >= max(_MIN_EXPLAINED * reachable, np.bincount(labels).max() + 1)
    if not (fits and all(is_clearly_more(right[best], right[other]) for other in others)):
        return None
    figures = f"top-1 {right[best].mean():.0%} against {right[others[0]].mean():.0%}"
    text = (
        f"Chose the class order {some_of(best)} after a trial on {len(labels)} images ({figures}). "
        "Pass --classes to confirm."
    )
    return Winner(best, assumption(text))


def order_in_doubt(orders: Sequence[Order]) -> Notice:
    """Return the doubt that is left when no trial tells these orders apart."""
    first = next(place for place, names in enumerate(zip(*orders, strict=True)) if len(set(names)) > 1)
    shown = " or ".join(dict.fromkeys(f"({some_of(order[max(first - 1, 0) :], 4)})" for order in orders))
    return doubt(
        "class-order",
        f"Nothing states the order of the model's outputs, the class names can be sorted as {shown}, and the "
        "model's answers do not show which is right. Give --classes FILE, with the classes in the "
        "model's order.",
    )
