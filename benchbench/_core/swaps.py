"""Temporary changes to mappings, such as a module's attributes or parameters."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Swap = tuple[Any, str, object]
"""A mapping, one of its keys, and the value that the key takes for a while."""

_ABSENT = object()


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    """Make the changes in order inside the block, and undo them afterwards."""
    before: list[Swap] = []
    try:
        for mapping, key, value in swaps:
            # TorchScript's mappings have no get().
            before.append((mapping, key, mapping[key] if key in mapping else _ABSENT))  # noqa: SIM401
            mapping[key] = value
        yield
    finally:
        for mapping, key, value in reversed(before):
            if value is _ABSENT:
                del mapping[key]
            else:
                mapping[key] = value
