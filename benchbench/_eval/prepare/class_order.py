"""The order of a model's outputs, where nothing states it and the usual ways of sorting names disagree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from benchbench._core.errors import option
from benchbench._core.notices import Notice, doubt
from benchbench._core.text import natural_key, some_of
from benchbench._data.index import ImageIndex
from benchbench._data.plan import DataPlan
from benchbench._eval.prepare.class_mapping import Mappings, map_classes
from benchbench._eval.prepare.dry_run import DryRun
from benchbench._eval.prepare.trials import (
    TRIAL_SIZES,
    Contender,
    chosen_by_trial,
    is_clearly_more,
    labelled_sample,
    run_trials,
)
from benchbench._options import Options
from benchbench._results.schema import CLASS_ORDER

Order = tuple[str, ...]

_SORT_KEYS: tuple[Callable[[str], object], ...] = (
    str,
    natural_key,
    str.lower,
    lambda name: natural_key(name.lower()),
)
# The share that the chosen order must get of what the best answer for each class would.
_MIN_EXPLAINED = 2 / 3


def run_trials_with_class_order(
    dry_run: DryRun, mappings: Mappings, data: DataPlan, options: Options
) -> tuple[DryRun, Mappings]:
    """Try the order of the classes together with the preprocessing, since either fault hides the other."""
    unnamed = (item for item in data if not mappings[item].is_named)
    if not (benchmark := next((item for item in unnamed if _usual_orders(data[item])[1:]), None)):
        return run_trials(dry_run, mappings, data, options), mappings
    images, orders = data[benchmark], _usual_orders(data[benchmark])
    disputed = _disputed_images(images.images_for_trials or images.before_sampling or images, orders)
    sample = labelled_sample(disputed, TRIAL_SIZES[-1]) if len(disputed) else []

    def in_order(order: Order, *notices: Notice) -> tuple[DryRun, Mappings]:
        model, own = dry_run.model.changed(*notices), mappings
        if order != orders[0]:
            model = model.changed(class_names=order)
            own = own | map_classes(
                model, dry_run.width, {item: data[item] for item in data if item.source.own_classes}, options
            )
        return run_trials(replace(dry_run, model=model), own, data, options), own

    for tried in chain([dry_run], (in_order(order)[0] for order in orders)):
        contender = Contender(tried.model, tried, benchmark, mappings[benchmark], sample, options)
        logits, labels = contender.scores(len(sample))
        if winner := _winning_order(orders, logits.argmax(1).numpy(), labels.numpy()):
            return in_order(*winner)
    return in_order(orders[0], _order_in_doubt(orders))


def _usual_orders(image_index: ImageIndex) -> list[Order]:
    """Return the orders that training may have given a set's classes, the set's own first.

    There is only one if the data or the user states it.
    """
    classes = tuple(image_index.benchmark.source.own_classes)
    is_recorded = any(container.class_names for container in image_index.containers)
    if not image_index.assumes_class_order or is_recorded or classes != tuple(sorted(classes)):
        return [classes]
    return list(dict.fromkeys(tuple(sorted(classes, key=key)) for key in _SORT_KEYS))  # type: ignore[arg-type]


def _disputed_images(image_index: ImageIndex, orders: Sequence[Order]) -> ImageIndex:
    """Return the images of the classes whose place differs between the orders."""
    is_disputed = np.array([len(set(names)) > 1 for names in zip(*orders, strict=True)])
    return image_index.only(np.flatnonzero(is_disputed[image_index.labels[image_index.image]]))


def _winning_order(
    orders: Sequence[Order], outputs: NDArray[np.integer], labels: NDArray[np.integer]
) -> tuple[Order, Notice] | None:
    """Return the order that clearly fits the highest output for each image, if any does, and its record.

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
    change, advice = f"the {CLASS_ORDER} {some_of(best)}", f"Pass {option('classes')} to confirm."
    return best, chosen_by_trial(change, f"{len(labels)} images ({figures})", advice)


def _order_in_doubt(orders: Sequence[Order]) -> Notice:
    """Return the doubt that is left when no trial tells these orders apart."""
    first = next(place for place, names in enumerate(zip(*orders, strict=True)) if len(set(names)) > 1)
    shown = " or ".join(dict.fromkeys(f"({some_of(order[max(first - 1, 0) :], 4)})" for order in orders))
    return doubt(
        "class-order",
        f"Nothing states the order of the model's outputs, the class names can be sorted as {shown}, and "
        f"the model's answers do not show which is right. Give {option('classes', 'FILE')}, with the "
        "classes in the model's order.",
    )
