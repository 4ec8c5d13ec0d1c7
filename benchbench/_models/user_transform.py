"""The user's own validation transform, checked and turned into a geometry.

A final `Normalize` is taken off and becomes the model's mean and std, so that the rest of the transform
gives pixels in 0..1 for perturbations to act on. They stay floats, because a transform may leave values
between the 256 levels. Any other normalisation, such as an image processor's, is measured and undone.
"""

import copy
import inspect
import json
import random
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from torchvision import transforms
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification

from benchbench._benchmarks.computed import code_digest
from benchbench._benchmarks.geometry import Transformed
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.python_files import load_function
from benchbench._core.sizes import size_of
from benchbench._data.containers.dataset_items import MODEL_INPUT
from benchbench._data.decode.pixels import UnfitImage
from benchbench._models.preprocessing import UNCHANGED, Normalisation
from benchbench._options import UserFunction
from benchbench._perturb.user_code import restoring_generators

_Step = Callable[[Any], Any]

# How far values may leave 0..1. Bicubic resizing of a tensor overshoots by up to 0.45 at a sharp corner,
# and hardly at all on a smooth ramp.
_OVERSHOOT, _SMOOTH_OVERSHOOT = 0.5, 0.1
# A transform that draws from a global generator gets more tries, since it may act only now and then.
_REPEATS, _REPEATS_IF_DRAWING = 16, 300


_IMAGE_LIBRARIES = ("torch", "torchvision", "timm", "PIL", "numpy")
_MAX_DEPTH = 10


class _Steps:
    """The steps of a transform, run on one image at a time. Several threads may call them at once."""

    def __init__(self, steps: list[_Step]) -> None:
        self._steps = steps
        self.levels: tuple[Tensor, Tensor] | None = None
        """What the steps make of black and of white, if that is to be undone."""
        # A DataLoader gives each worker a copy, so the user's own code need not be safe in threads.
        self._lock = nullcontext() if all(map(_is_from_library, steps)) else threading.Lock()

    def output(self, image: Image.Image) -> Tensor:
        """Return the last step's output as C x H x W, either as floats or as uint8."""
        value: Any = image.copy()
        try:
            with self._lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
                for step in self._steps:
                    value = step(value)
        except (Exception, SystemExit) as error:
            raise UnfitImage(
                f"the transform failed ({describe(error)}). It is called with one RGB PIL image, so wrap "
                "one that takes keywords, as in lambda image: pipeline(image=np.array(image))['image']"
            ) from error
        planes = _as_planes(value)
        return (planes - self.levels[0]) / (self.levels[1] - self.levels[0]) if self.levels else planes

    def __call__(self, image: Image.Image) -> NDArray[np.float32]:
        """Return the image as 3 x H x W floats in 0..1."""
        return _in_unit_range(self.output(image), _OVERSHOOT).expand(3, -1, -1).numpy()


def _is_from_library(step: _Step) -> bool:
    is_wrapper = isinstance(step, transforms.Lambda | v2.Lambda)
    return type(step).__module__.partition(".")[0] in _IMAGE_LIBRARIES and not is_wrapper


def _as_planes(output: object) -> Tensor:
    if isinstance(output, Mapping) and MODEL_INPUT in output:  # An image processor returns a batch.
        output = output[MODEL_INPUT]
        output = output[0] if isinstance(output, list) and len(output) == 1 else output
    if isinstance(output, Tensor | np.ndarray) and output.ndim == 4 and len(output) == 1:
        output = output[0]
    found = f"a {type(output).__name__}"
    if isinstance(output, Image.Image) and output.mode in ("RGB", "L"):
        output = np.asarray(output)
    if isinstance(output, np.ndarray) and output.dtype.kind in "uif":
        is_channels_last = output.ndim == 3 and output.shape[2] in (1, 3)
        output = torch.from_numpy((output.transpose(2, 0, 1) if is_channels_last else output).copy())
    if isinstance(output, Tensor):
        planes = output.as_subclass(Tensor).detach().cpu()
        planes = planes[None] if planes.dim() == 2 else planes
        is_image = planes.dim() == 3 and len(planes) in (1, 3) and planes.numel()
        if is_image and (planes.is_floating_point() or planes.dtype == torch.uint8):
            return planes
        found = f"{output.dtype} of shape {list(output.shape)}"
    raise UnfitImage(
        f"the transform returned {found}. Return one image: a float tensor of 3 x H x W or 1 x H x W, or a "
        "PIL image in mode RGB or L"
    )


def _as_floats(planes: Tensor) -> Tensor:
    return planes.float() if planes.is_floating_point() else planes.float().div(255)


def _in_unit_range(planes: Tensor, slack: float) -> Tensor:
    planes = _as_floats(planes)
    low, high = map(float, planes.aminmax())
    if not -slack <= low <= high <= 1 + slack:
        raise UnfitImage(
            f"the transform returned values from {low:.3g} to {high:.3g}, by no fixed mean and std, and "
            "perturbations need pixels in 0..1. Return those, and let the model do the rest"
        )
    return planes


def _loaded(given: UserFunction) -> _Step:
    """Return the transform itself. A function that takes no argument is called to build it."""
    transform = load_function(*given, "transform file") if isinstance(given, tuple) else given
    if not inspect.isfunction(transform) or _needs_argument(transform):
        return transform
    try:
        built = transform()
    except Exception as error:
        raise BenchbenchError(
            f"Building the transform with {transform.__name__}() failed ({describe(error)})."
        ) from error
    if not callable(built):
        raise BenchbenchError(
            f"{transform.__name__}() returned a {type(built).__name__}. For {option('transform')}, give a "
            "function that takes a PIL image, or one that takes nothing and returns the transform."
        )
    return built  # type: ignore[no-any-return]


def _needs_argument(function: _Step) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(item.default is item.empty and item.kind != item.VAR_KEYWORD for item in parameters)


def _flattened(transform: Any) -> list[_Step]:
    # A subclass may run its steps in another way, so only these very types are taken apart.
    if type(transform) in (transforms.Compose, v2.Compose, nn.Sequential):
        return [step for part in getattr(transform, "transforms", transform) for step in _flattened(part)]
    return [transform]


def _split(transform: _Step) -> tuple[list[_Step], Normalisation | None]:
    """Return the steps before a final Normalize, and its mean and std if there is one."""
    steps = _flattened(transform)
    while steps and type(steps[-1]) in (v2.ToPureTensor, v2.Identity, nn.Identity):
        steps.pop()
    last: Any = steps[-1] if steps else None
    if type(last) in (transforms.Normalize, v2.Normalize):
        steps.pop()
    elif type(last) is ImageClassification:  # This is what torchvision's weights.transforms() returns.
        steps[-1] = copy.copy(last)
        vars(steps[-1]).update(UNCHANGED)
    else:
        return steps, None
    values = {key: np.asarray(getattr(last, key), dtype=np.float32).ravel() for key in UNCHANGED}
    # Through text, so that a float32 0.485 is recorded as 0.485.
    return steps, {key: tuple(float(str(item)) for item in row) for key, row in values.items()}


def _hidden_levels(steps: _Steps, example: Image.Image) -> tuple[Tensor, Tensor] | None:
    """Return what the steps make of black and of white, if they take pixels out of 0..1."""
    try:
        plain = [steps.output(Image.new("RGB", example.size, colour)) for colour in ("black", "white")]
    except UnfitImage:
        return None
    black, white = (_as_floats(item)[:, item.shape[1] // 2, item.shape[2] // 2, None, None] for item in plain)
    is_outside = black.min() < -_SMOOTH_OVERSHOOT or white.max() > 1 + _SMOOTH_OVERSHOOT
    return (
        (black, white) if is_outside and (white > black).all() and (white - black).isfinite().all() else None
    )


def _with_levels(normalisation: Normalisation, black: Tensor, white: Tensor) -> Normalisation:
    """Return the mean and std that turn 0..1 into these levels, and then apply `normalisation`."""
    low, span = black.flatten().double().numpy(), (white - black).flatten().double().numpy()
    values = {"mean": (normalisation["mean"] - low) / span, "std": normalisation["std"] / span}
    return {key: tuple(float(f"{item:.6g}") + 0.0 for item in row) for key, row in values.items()}


def _synthetic_images() -> list[Image.Image]:
    """Return a smooth ramp and two textures, of which one is upright."""
    y, x, channel = np.ogrid[:240, :320, :3]
    ramp = (x * 255 // 319) + 0 * (y + channel)
    texture = (x * x * (channel + 2) + 3 * y * y + x * y) // 50 % 128 + x * y // 600
    return [
        Image.fromarray(item.astype(np.uint8)) for item in (ramp, texture, texture.swapaxes(0, 1)[::2, ::2])
    ]


def _random_state() -> object:
    numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().numpy().tobytes()


def _draws(steps: _Steps, image: Image.Image) -> bool:
    before = _random_state()
    steps.output(image)
    return _random_state() != before


def _refuse_randomness(steps: _Steps, image: Image.Image, repeats: int) -> None:
    first = steps.output(image)
    for _ in range(repeats):
        again = steps.output(image)
        if not torch.equal(again.nan_to_num(), first.nan_to_num()):
            raise BenchbenchError(
                "The transform is random: it gives other pixels each time for the same image, so the figures "
                "would not repeat. Pass the validation transform, without random crops, flips or jitter."
            )


def as_geometry(given: UserFunction, example: Image.Image) -> Transformed:
    """Check a transform on one of the user's images and on synthetic ones, and return it as a geometry.

    Raises:
        UnfitImage: If it fails on the example, or returns something else than pixels.
    """
    with restoring_generators():
        transform = _loaded(given)
        parts, normalisation = _split(transform)
        steps = _Steps(parts)
        if levels := _hidden_levels(steps, example):
            steps.levels, normalisation = levels, _with_levels(normalisation or UNCHANGED, *levels)
        output = steps.output(example)
        _in_unit_range(output, _OVERSHOOT)
        images, outputs = _synthetic_images(), {}
        for place, image in enumerate(images):
            # A transform that is written for the user's images may not take others.
            with suppress(UnfitImage):
                outputs[place] = steps.output(image)
        if 0 in outputs:
            _in_unit_range(outputs[0].nan_to_num(), _SMOOTH_OVERSHOOT)
        draws = _draws(steps, example)
        _refuse_randomness(
            steps, images[1] if 1 in outputs else example, _REPEATS_IF_DRAWING if draws else _REPEATS
        )
    stated: dict[str, Any] = dict(normalisation or {})
    if len(output) == 1:
        stated["channels"] = "grey"
    digest = _digest(parts, map(_as_floats, outputs.values()))
    return Transformed(size_of(*output.shape[1:]), steps, digest, stated, output.is_floating_point(), draws)


def _digest(transform: object, outputs: Iterable[Tensor]) -> str:
    """Return a short hash of a transform's code and settings, and of its outputs for the synthetic images.

    A changed transform is a changed model. Each half shows changes that the other misses: a branch that those
    images do not take, or a file that the code reads.
    """
    text = json.dumps([_described(transform, 0, {}), *map(_summary, outputs)])
    return xxhash.xxh3_64_hexdigest(text.encode())[:10]


def _summary(pixels: Tensor) -> list[int]:
    """Return each quarter's brightness and sharpness, rounded so that machines agree on them."""
    pixels = pixels.double().nan_to_num()
    planes = torch.cat([pixels, (pixels - pixels.roll(1, 1)).abs(), (pixels - pixels.roll(1, 2)).abs()])
    return [*pixels.shape, *(adaptive_avg_pool2d(planes, 2) * 4999).round().long().flatten().tolist()]


def _described(value: Any, depth: int, seen: dict[int, object]) -> object:
    """Return a value's content as plain lists, with nothing that differs from one process to the next."""
    if value is None or isinstance(value, str | bytes | int | float | Enum | torch.dtype | np.generic):
        return repr(value)
    if isinstance(value, Tensor | np.ndarray):
        array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
        return None if array.dtype.hasobject else xxhash.xxh3_64_hexdigest(array.tobytes())
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(item, depth + 1, seen)) for item in value)
    name = getattr(
        value if inspect.isroutine(value) or isinstance(value, type) else type(value), "__name__", ""
    )
    if depth > _MAX_DEPTH or id(value) in seen:
        return name
    seen[id(value)] = value  # Kept alive, so that no other value takes its id.
    return [name, [_described(part, depth + 1, seen) for part in _parts(value)]]


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | ModuleType) or _package_of(value) in sys.stdlib_module_names:
        return ()
    if isinstance(value, FunctionType):
        if _package_of(value) in _IMAGE_LIBRARIES:
            return ()
        used = {name: value.__globals__.get(name) for name in sorted(_names_in(value.__code__))}
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return code_digest(value), value.__defaults__, value.__kwdefaults__, captured, used
    state = getattr(value, "__dict__", {})
    if _package_of(value) in _IMAGE_LIBRARIES:
        # Private attributes come and go with the library's releases.
        return [item for item in state.items() if item[0] == "_modules" or item[0][0] != "_"]
    return [item for item in vars(type(value)).values() if isinstance(item, FunctionType)], state


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    )
