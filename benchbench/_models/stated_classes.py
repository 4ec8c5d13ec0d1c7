"""The class names that a module carries in its attributes."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from benchbench._core.errors import BenchbenchError
from benchbench._models.checkpoint.metadata import names_in_order

# In order of authority: transformers may leave label2id at its default when id2label is set.
_NAMES = (
    "id2label",
    "idx_to_class",
    "class_to_idx",
    "label2id",
    "class_names",
    "label_names",
    "classes",
    "names",
)
_SETTINGS = ("config", "pretrained_cfg", "hparams")


def stated_classes(network: nn.Module) -> tuple[str, ...] | None:
    """Return the names of the outputs, from the outermost module that has any, or from its settings."""
    for module in network.modules():
        holders = [module, *(getattr(module, name, None) for name in _SETTINGS)]
        if found := list(dict.fromkeys(filter(None, map(_names_in, holders)))):
            if any(set(other) == set(found[0]) for other in found[1:]):
                raise BenchbenchError(
                    f"{type(network).__name__} and its settings list the same classes in different orders. "
                    "Correct or remove one of the lists."
                )
            return found[0]
    return None


def _names_in(holder: object) -> tuple[str, ...] | None:
    for key in _NAMES:
        value: Any = holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
        value = value.tolist() if hasattr(value, "tolist") else value
        names = names_in_order(list(value) if isinstance(value, tuple) else value)
        if names and names != tuple(f"LABEL_{index}" for index in range(len(names))):
            return names
    return None
