"""The edits that people commonly make to a library's network, recognised from the shapes.

The index holds unedited architectures only, so each edit is undone in the shapes before they are looked up.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchbench._architectures.saved_design import without_additions
from benchbench._models.identify.architecture import Shapes

Edit = tuple[Shapes, dict[str, Any]]
"""The shapes before an edit, and the architecture's arguments that make the edit."""

_RESNET_STEM = "conv1.weight"
_FIRST_PROJECTION = "layer2.0.downsample.0.weight"
_STOCK_KERNEL, _SMALL_KERNEL = 7, 3
CIFAR_STEM: dict[str, Any] = {"conv1": (3, 1, 1), "maxpool": False}
# Stride, padding and pooling leave no trace in the weights, so each of these fits wherever CIFAR_STEM does.
OTHER_SMALL_STEMS: tuple[dict[str, Any], ...] = (
    {"conv1": (3, 1, 1), "maxpool": True},
    {"conv1": (3, 2, 1), "maxpool": True},
    {"conv1": (3, 2, 1), "maxpool": False},
    {"conv1": (3, 1, 2), "maxpool": False},
)
# These fit wherever the stock 7 x 7 stem does.
OTHER_STOCK_STEMS: tuple[dict[str, Any], ...] = (
    {"maxpool": False},
    {"conv1": (7, 1, 3), "maxpool": True},
    {"conv1": (7, 1, 3), "maxpool": False},
)


def possible_edits(shapes: Shapes) -> Iterator[Edit]:
    """Yield each edit that could have led to these shapes.

    A one-channel input needs no argument here, because `fit` finds it.
    """
    for coloured in (shapes, *with_three_channels(shapes)):
        if coloured is not shapes:
            yield coloured, {}
        if (added := without_additions(coloured))[1]:
            yield added
        if has_small_stem(coloured):
            stock = (*coloured[_RESNET_STEM][:2], _STOCK_KERNEL, _STOCK_KERNEL)
            yield {**coloured, _RESNET_STEM: stock}, CIFAR_STEM
            if coloured.get(_FIRST_PROJECTION) == (32, 16, 1, 1):
                yield _without_projections(coloured), {"projection": True}


def _without_projections(shapes: Shapes) -> Shapes:
    return {key: shape for key, shape in shapes.items() if ".downsample." not in key}


def has_small_stem(shapes: Shapes) -> bool:
    """Return whether a ResNet's first convolution is 3 x 3."""
    return shapes.get(_RESNET_STEM, ())[2:] == (_SMALL_KERNEL, _SMALL_KERNEL)


def with_three_channels(shapes: Shapes) -> Iterator[Shapes]:
    """Yield the shapes with each convolution that could read a grey image widened to three channels.

    Depthwise convolutions look the same, and a file may list its keys in any order, so each is tried. So are
    those of one outer module together, since some stems have several branches.
    """
    grey = [key for key, shape in shapes.items() if len(shape) == 4 and shape[1] == 1]
    by_module = defaultdict(list)
    for key in grey:
        for depth in (1, 2):
            by_module[tuple(key.split(".")[:depth])].append(key)
    for keys in dict.fromkeys([*((key,) for key in grey), *map(tuple, by_module.values())]):
        yield {**shapes, **{key: (shapes[key][0], 3, *shapes[key][2:]) for key in keys}}
