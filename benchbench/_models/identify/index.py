"""The stored signatures of all timm and torchvision architectures, which take minutes to build.

The index only proposes architectures: a match counts once the installed library's network confirms it.
`python -m benchbench._models.identify.index` rewrites index.json, and `--add` adds only missing names.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import timm

from benchbench._core.sizes import equal_side
from benchbench._models.identify.architecture import TORCHVISION, Architecture, Shapes, torchvision_names
from benchbench._models.identify.signature import SPARE_KEY, HashedShapes, Signature, pattern_of

_FILE = Path(__file__).with_name("index.json")
# No layer of a known architecture is this wide.
_CLASSES, _OTHER_CLASSES = 1000, 1009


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
