"""The architecture, preprocessing and classes that a checkpoint's settings record."""

import ast
import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from torch import Tensor

from benchbench._core.errors import BenchbenchError
from benchbench._core.sizes import Size, size_of
from benchbench._models.checkpoint.keys import distinct_normalisations, normalisations
from benchbench._options import MAX_SIDE, Interpolation

_NAME_KEYS = {"arch", "architecture", "model", "model_name", "backbone", "net", "network"}
_SIZE_KEYS = {"img_size", "input_size", "image_size", "val_crop_size", "input_shape", "image_shape"}
_HEIGHT_KEYS = {"img_height", "input_height", "image_height"}
_CLASS_KEYS = {"classes", "class_names", "label_names", "class_to_idx", "label2id", "id2label"}
# Among a checkpoint's settings these could be anything. In an exported model's metadata they are classes.
_EXPORTED_CLASS_KEYS = {"names", "labels", "categories"}
# Settings under these paths describe something other than the classifier and its input.
_OTHER_PART = re.compile(r"noise|generator|teacher|(^|\.)(head|neck|mlp|proj\w*|classifier|lstm|rnn)\.")
_MAX_SETTING_DEPTH = 4
_MAX_CHANNELS = 4


@dataclass(frozen=True)
class CheckpointMetadata:
    """The facts that a checkpoint, or a config beside it, records besides the weights."""

    names: list[str] = field(default_factory=list)
    """Possible names of the architecture. None of them counts until the weights' shapes confirm it."""
    library: str | None = None
    """The library whose names they are, "timm" or "torchvision", if the training script shows it."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments for the named architecture."""
    family: str = ""
    """A name prefix. `arguments` also apply to any architecture whose name starts with it."""
    stated: Mapping[str, Any] = field(default_factory=dict)
    """The recorded preprocessing, under the field names of `ModelInfo`."""
    sizes: tuple[str, ...] = ()
    """All recorded input sizes as text, including any that conflict or could not be read."""
    usual: Mapping[str, Any] = field(default_factory=dict)
    """The preprocessing that the training script is known to use, but does not save."""
    left_to_library: tuple[str, ...] = ()
    """The preprocessing fields that are recorded as unset, which means the named architecture's default."""
    class_names: tuple[str, ...] | None = None
    assumptions: list[str] = field(default_factory=list)


def settings(content: Any) -> dict[tuple[str, ...], Any]:
    """Flatten nested dicts into one, whose keys are paths of lower-case names."""
    return dict(_walk(content, (), set()))


def _walk(content: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(content, dict) and len(path) < _MAX_SETTING_DEPTH and id(content) not in seen:
        seen.add(id(content))
        for key, value in content.items():
            if key in _SIZE_KEYS and isinstance(value, Tensor) and value.numel() <= 4:
                value = value.tolist()
            if isinstance(key, str) and not hasattr(value, "shape"):
                yield (*path, key.lower()), value
                yield from _walk(value, (*path, key.lower()), seen)


def read_conventional(content: Any) -> CheckpointMetadata:
    """Read the settings that have conventional names, such as `img_size`. Conflicting values are ignored."""
    found = {
        path: value for path, value in settings(content).items() if not _OTHER_PART.search(".".join(path))
    }
    names = [
        value
        for path, value in found.items()
        if isinstance(value, str) and (path[-1] in _NAME_KEYS or path[-2:] == ("model", "name"))
    ]
    stated: dict[str, Any] = {}
    pairs = distinct_normalisations(
        normalisations({".".join(path): value for path, value in found.items()}).values()
    )
    if len(pairs) == 1:
        stated |= pairs[0]
    sizes = _size_settings(found)
    options: dict[str, set[Any]] = {
        "input_size": set(map(recorded_size, sizes)),
        "interpolation": {
            value
            for path, value in found.items()
            if path[-1] == "interpolation" and value in get_args(Interpolation)
        },
        "crop_pct": {
            float(value)
            for path, value in found.items()
            if path[-1] in ("crop_pct", "eval_crop_ratio")
            and isinstance(value, int | float)
            and 0 < value < 2
        },
    }
    for key, values in options.items():
        if len(values := values - {None}) == 1:
            stated[key] = values.pop()
    lists = {names_in_order(value) for path, value in found.items() if path[-1] in _CLASS_KEYS} - {None}
    return CheckpointMetadata(
        names=[name.strip()[:200] for name in dict.fromkeys(names) if name.strip()],
        stated=stated,
        sizes=tuple(dict.fromkeys(reprlib.repr(recorded_size(size) or size) for size in sizes)),
        usual={"crop_mode": "center"} if "crop_pct" in stated else {},
        class_names=lists.pop() if len(lists) == 1 else None,
    )


def class_names_in(metadata: Mapping[str, Any], file: Path) -> tuple[str, ...] | None:
    """Return the class names in an exported model's metadata, as JSON, Python literals or plain text."""
    lists = {
        names_in_order(_parsed(value) if isinstance(value, str) else value)
        for key, value in metadata.items()
        if key.lower() in _CLASS_KEYS | _EXPORTED_CLASS_KEYS
    } - {None}
    if len(lists) > 1:
        raise BenchbenchError(f"The metadata of {file} holds class lists that differ. Export it with one.")
    return lists.pop() if lists else None


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            value = parse(text)
            return list(value) if isinstance(value, tuple) else value
    names = [name.strip() for name in text.strip().split("\n" if "\n" in text.strip() else ",")]
    return names if len(names) > 1 else None


def recorded_size(value: Any) -> Size | None:
    """Return the size that a setting gives, or None if it is not one.

    It may be 224, (32, 64), "32x64" or a dict of height and width, and may have the channels first or last.
    """
    if isinstance(value, dict):
        value = [value.get("height"), value.get("width")]
    if isinstance(value, str) and re.fullmatch(r"[\s(\[]*\d{1,9}([x, ]+\d{1,9})*[\s)\]]*", value):
        value = [int(number) for number in re.findall(r"\d+", value)]
    found = list(value) if isinstance(value, list | tuple) else [value]
    found = found[1:] if len(found) == 4 else found  # The first axis of a whole input shape is the batch.
    if not (0 < len(found) <= 3 and all(type(side) is int and 0 < side <= MAX_SIDE for side in found)):
        return None
    if len(found) == 3 and min(found[0], found[2]) > _MAX_CHANNELS:
        return None
    if len(found) == 3:
        found = found[1:] if found[0] <= _MAX_CHANNELS else found[:2]
    return size_of(found[0], found[-1])


def square_side(value: Any) -> int | None:
    """Return the side of the size that a setting gives, or None if it is not a square."""
    return size if isinstance(size := recorded_size(value), int) else None


def _size_settings(found: Mapping[tuple[str, ...], Any]) -> list[Any]:
    """Return each setting that gives the input size. A height and a width are joined as a pair."""
    pairs = [
        [value, found.get((*path[:-1], path[-1].replace("height", "width")))]
        for path, value in found.items()
        if path[-1] in _HEIGHT_KEYS and value
    ]
    return [value for path, value in found.items() if path[-1] in _SIZE_KEYS and value] + pairs


def names_in_order(value: Any) -> tuple[str, ...] | None:
    """Return class names in output order, from a list or from a name-to-index or index-to-name dict."""
    if isinstance(value, dict):
        if all(type(index) is int for index in value.values()):
            by_index = {str(index): name for name, index in value.items()}
        else:
            by_index = {str(index): name for index, name in value.items()}
        value = [by_index.get(str(index)) for index in range(len(value))]
    if isinstance(value, list) and value and all(isinstance(name, str) for name in value):
        return tuple(value)
    return None
