"""The signatures of all timm and torchvision architectures, stored because they take minutes to build.

The index only proposes architectures: a match counts once the installed library's network confirms it.
`python -m benchbench._models.identify.index` rewrites index.json, and `--add` adds only missing names.
"""

import hashlib
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import timm

from benchbench._core.sizes import equal_side
from benchbench._models.checkpoint.strict_loading import SPARE_KEY, Shapes
from benchbench._models.identify.architecture import TORCHVISION, Architecture, torchvision_names

_FILE = Path(__file__).with_name("index.json")
# No layer of a known architecture is this wide.
_CLASSES, _OTHER_CLASSES = 1000, 1009
_MODULUS = 2**64


@dataclass(frozen=True)
class Signature:
    """Hashes of an architecture's keys and shapes that ignore the class count and input size.

    Signatures are stored in index.json, so rebuild that after changing how they are computed.
    """

    total: int
    """The sum of the hashes of the keys and shapes outside the head. A sum lets single keys be subtracted."""
    head: tuple[str, ...]
    """The keys whose shape depends on the number of classes."""
    sized: tuple[str, ...]
    """Patterns that match the keys whose shape depends on the input size."""
    pins_size: bool
    """Whether the shapes reveal the input size. Swin's change only for very small inputs."""
    sketch: int
    """A SimHash, so that architectures that differ in few keys differ in few of its bits."""


def pattern_of(key: str) -> str:
    """Return a key with each number replaced by #."""
    return re.sub(r"\d+", "#", key)


class HashedShapes:
    """The hashes of one state dict's keys and shapes, to compare with many signatures."""

    def __init__(self, shapes: Shapes) -> None:
        self._names: dict[str, int] = {}
        self._shapes: dict[str, int] = {}
        self._keys_by_pattern: dict[str, list[str]] = defaultdict(list)
        digests = []
        for key, shape in shapes.items():
            if SPARE_KEY.fullmatch(key):
                continue
            # Pooling moves a ViT's last norm, and a linear layer may be saved as a 1 x 1 convolution.
            name, sides = re.sub(r"^fc_norm\.", "norm.", key), [side for side in shape if side != 1]
            pair = [hashlib.sha256(text.encode()).digest() for text in (name, f"{name} {sides}")]
            self._names[key], self._shapes[key] = (int.from_bytes(digest[:8]) for digest in pair)
            self._keys_by_pattern[pattern_of(key)].append(key)
            digests += pair
        self._sum = sum(self._names.values()) + sum(self._shapes.values())
        bits = np.unpackbits(np.frombuffer(b"".join(digests), np.uint8)).reshape(-1, 256)
        self.sketch = int.from_bytes(np.packbits(2 * bits.sum(0) > len(bits)).tobytes())

    def total(self, head: tuple[str, ...], sized: tuple[str, ...]) -> int:
        """Return the sum of the hashes, without the `head` keys and the shapes of the `sized` keys."""
        total = self._sum - sum(self._names.get(key, 0) + self._shapes.get(key, 0) for key in head)
        for pattern in sized:
            total -= sum(
                self._shapes[key] for key in self._keys_by_pattern.get(pattern, ()) if key not in head
            )
        return total % _MODULUS

    def matches(self, signature: Signature) -> bool:
        """Return whether the keys and shapes have this signature, with or without a head."""
        return self.total(signature.head, signature.sized) == signature.total

    def distance(self, signature: Signature) -> int:
        """Return a rough measure of how many keys differ from the signature's."""
        return (self.sketch ^ signature.sketch).bit_count()


def installed_names() -> list[str]:
    """Return the name of every installed architecture."""
    return [*timm.list_models(), *(TORCHVISION + name for name in torchvision_names())]


def signature_of(architecture: Architecture) -> Signature:
    """Return an architecture's signature, from the index or else by building the network."""
    if not architecture.arguments and (stored := _stored().get(str(architecture))):
        return stored
    return _measured(architecture)


def _measured(architecture: Architecture) -> Signature:
    shapes, other = architecture.shapes(_CLASSES), architecture.shapes(_OTHER_CLASSES)
    head = tuple(_changed(shapes, other))
    larger, smaller = (_changed_by_size(architecture, shapes, factor) for factor in (2, 0.5))
    sized = tuple(sorted({pattern_of(key) for key in larger + smaller}))
    hashed = HashedShapes(shapes)
    return Signature(hashed.total(head, sized), head, sized, bool(larger), hashed.sketch)


def _changed(shapes: Shapes, other: Shapes) -> list[str]:
    return [key for key in shapes if other.get(key) != shapes[key] and not SPARE_KEY.fullmatch(key)]


def _changed_by_size(architecture: Architecture, shapes: Shapes, factor: float) -> list[str]:
    if architecture.is_built_for_one_size:
        with suppress(Exception):  # Not every size can be built.
            return _changed(
                shapes, architecture.shapes(_CLASSES, int(factor * equal_side(architecture.default_size)))
            )
    return []


def measured(names: Iterable[str]) -> Iterator[tuple[str, Signature]]:
    """Build each architecture and yield its signature, skipping those that fail to build or have no head."""
    for name in names:
        try:
            signature = _measured(Architecture.named(name))
        except Exception:  # A model's constructor may raise any exception.
            continue
        if signature.head:
            yield name, signature


@cache
def _index() -> dict[str, Any]:
    return dict(json.loads(_FILE.read_bytes()))


@cache
def _stored() -> dict[str, Signature]:
    return {
        name: Signature(int(total, 16), tuple(head), tuple(sized), pins_size, int(sketch, 16))
        for names, head, sized, pins_size, total, sketch in _index()["signatures"]
        for name in names
    }


def indexed() -> dict[str, Signature]:
    """Return the stored signatures of the installed architectures, by name."""
    stored = _stored()
    return {name: stored[name] for name in installed_names() if name in stored}


def unindexed() -> list[str]:
    """Return the installed names that the index lacks: newer ones, and those that the user registered."""
    return [name for name in installed_names() if name not in _stored() and name not in _index()["headless"]]


def _write(*, only_new: bool) -> None:
    known = indexed() | dict(measured(unindexed())) if only_new else dict(measured(installed_names()))
    signatures = {name: known[name] for name in installed_names() if name in known}
    twins: dict[Signature, list[str]] = defaultdict(list)
    for name, signature in signatures.items():
        twins[signature].append(name)
    rows = (
        [names, found.head, found.sized, found.pins_size, f"{found.total:x}", f"{found.sketch:x}"]
        for found, names in twins.items()
    )
    lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
    built_from = json.dumps({library: version(library) for library in ("timm", "torchvision")})
    headless = json.dumps([name for name in installed_names() if name not in signatures])
    _FILE.write_text(f'{{"built_from": {built_from}, "headless": {headless}, "signatures": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    _write(only_new="--add" in sys.argv)
