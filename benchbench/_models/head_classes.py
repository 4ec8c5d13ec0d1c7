"""The reader of --head-classes, which names the class of each of a model's outputs."""

from pathlib import Path

from timm.data.imagenet_info import ImageNetInfo

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._data.labels.class_lists import read_class_list

_LONGER_LISTS = ("imagenet-12k", "imagenet-22k", "imagenet-21k-goog", "imagenet-21k-miil", "imagenet-22k-ms")


def read_head_classes(given: Path) -> tuple[str, ...]:
    """Return the class names from a file, a benchmark's name, or the name of one of timm's ImageNet lists."""
    name = str(given)
    if not given.is_file():
        if name in DATA_SETS and DATA_SETS[name].shown_classes:
            return tuple(sorted(DATA_SETS[name].shown_classes, key=DATA_SETS[name].classes.index))
        for benchmark in DATA_SETS.values():
            if order := benchmark.manifest.other_orders.get(name):
                return order
        if name in _LONGER_LISTS:
            return tuple(ImageNetInfo(name).label_names())
    return tuple(read_class_list(given))
