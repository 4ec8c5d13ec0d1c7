"""The dry run, which runs a model on two synthetic images to find its outputs and what they depend on.

Later checks of the device and of speed-ups take their images, and the cache of their findings, from here too.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchbench._benchmarks.base import Benchmark, Condition
from benchbench._benchmarks.geometry import STANDARD_SIZE, Geometry
from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.device import to_unit_floats
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import Notice, assumption, doubt, note, texts
from benchbench._core.precision import Arithmetic
from benchbench._core.sizes import Size, sides
from benchbench._data.containers.base import UnreadableImage
from benchbench._data.decode.pixels import Pixels, to_pixels
from benchbench._data.index import ImageIndex, evenly
from benchbench._eval.device_model import DeviceModel, ForwardFailed, invalid_logits
from benchbench._eval.prepare.class_mapping import ClassMapping
from benchbench._models.loaded_model import (
    Classifier,
    LoadedModel,
    has_grey_stem,
    packed_weights,
    quantises_by_batch,
)
from benchbench._models.sources.clip import ZeroShot
from benchbench._results.folder import PROBE_TOLERANCE, differing_outputs

# The tolerance and rounding of `differing_outputs` for a model that computes in 16 bits or fewer.
_COARSE = 0.3, 3e-2
# A zero-shot model has its dry run on these, so that its identity does not depend on the benchmarks.
_DRY_RUN_CLASSES = ("cat", "dog", "car", "tree")
_USUAL_SIDES = (224, 32, 28, 64, 96, 112, 128, 160, 192, 240, 256, 288, 299, 300, 320, 384, 448, 512)
SMALL_SIZE = 32

_IF_ACCEPTED = "If accepted, each condition's images are shuffled, so that a batch holds several classes."
_SUM_TO_ONE = "Assumed that the outputs, which sum to 1, are probabilities. Return logits to avoid this."
_WITHIN_ONE = (
    "Assumed that the one output, which stayed within 0..1 on extreme inputs, is a probability and not a "
    "logit. Return the logit, or one logit for each class, to avoid this."
)

_Found = TypeVar("_Found")
_CHECKS: WeakKeyDictionary[nn.Module, dict[str, tuple[object, Any]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class DryRun:
    """The findings from running a model on two synthetic images."""

    model: LoadedModel
    """The model, with the input on which it ran."""
    device_model: DeviceModel
    """The same on its device, with the memory layout that worked and its number of outputs filled in."""
    outputs: list[float]
    """The outputs for both images, flattened. A run stores them to detect a changed model."""
    notices: list[Notice]
    is_coarse: bool
    """Whether its outputs may move by far more than fp32 rounds, by its arithmetic or by a k-NN's vote."""

    @property
    def fingerprint(self) -> object:
        """What must be unchanged for an earlier call's checks of this model to hold."""
        placed = self.device_model
        info = placed.classifier.info.model_dump(exclude={"assumptions", "notes", "notices"})
        return info, self.outputs, placed.device, placed.layout

    @property
    def is_steady(self) -> bool:
        """Whether an image gets the same outputs in any batch."""
        return not texts(self.notices, "batch-dependent")

    @property
    def width(self) -> int:
        """The model's number of outputs."""
        return len(self.outputs) // 2

    def scoring(self, classifier: Classifier, benchmark: Benchmark, mapping: ClassMapping) -> DeviceModel:
        """Set a classifier up to run as in the dry run, and to give a benchmark's logits."""
        return replace(
            self.device_model,
            classifier=with_classes(classifier, benchmark.class_map.outputs),
            width=self.width if mapping.columns or mapping.is_binary else len(benchmark.class_map.outputs),
            columns=mapping.columns,
            is_binary=mapping.is_binary,
        )


def dry_run_likeliest_input(
    model: LoadedModel, benchmarks: Sequence[Benchmark], device: torch.device, precision: Arithmetic
) -> DryRun:
    """Return the dry run at the likeliest input size and channels on which the model runs.

    Grey comes last even for a stem of one channel, because the model may convert RGB by itself.
    """
    sizes, failures = plausible_sizes(model, benchmarks), []
    for channels in [{}] if "channels" in model.preprocessing else [{}, {"channels": "grey"}]:
        for size in sizes:
            candidate = model.assuming({"input_size": size, **channels})
            try:
                return dry_run_of(candidate, device, precision)
            except ForwardFailed as error:
                failures.append((error, candidate))
    is_grey = has_grey_stem(model.network)
    if is_grey and model.hints.recorded.get("channels", "grey") != "grey":
        raise BenchbenchError(
            f"{failures[0][0]} Its first layer takes one channel, so try {option('channels', 'grey')}."
        )
    failure, likeliest = failures[-len(sizes) if is_grey else 0]
    raise _with_size_advice(failure, _on_device(likeliest, device))


def plausible_sizes(model: LoadedModel, benchmarks: Sequence[Benchmark]) -> list[Size]:
    """Return the input sizes worth trying, likeliest first.

    There are several only if the size is not stated and some benchmark does not have ImageNet's classes.
    """
    size: Size = model.preprocessing["input_size"]
    if "input size" not in model.unstated or all(
        DATA_SETS[item.clean].class_map.is_imagenet for item in benchmarks
    ):
        return [size]
    large = STANDARD_SIZE if size == SMALL_SIZE else size
    stored = [side for benchmark in benchmarks if (side := benchmark.source.stored_side)]
    likeliest = stored[0] if len(stored) == len(benchmarks) and len(set(stored)) == 1 else size
    return list(dict.fromkeys([likeliest, size, large, *stored, SMALL_SIZE]))


def dry_run_of(model: LoadedModel, device: torch.device, precision: Arithmetic) -> DryRun:
    """Check that the model runs, and find whether it returns probabilities or depends on its batch."""
    exact = _on_device(model, device)
    with _half_types_seen() as halves:
        try:
            outputs, alone, adapts = _outputs(exact)
        except ForwardFailed:
            # Code that was written for channels-last may call view() on a permuted input.
            exact = replace(exact, layout=torch.channels_last)
            outputs, alone, adapts = _outputs(exact)
    is_coarse = model.graph.is_coarse if model.graph else bool(halves) or quantises_by_batch(model.network)
    limits = _COARSE if is_coarse else (PROBE_TOLERANCE,)
    # Rounding may swap the last neighbour, and with it a whole vote. The backbone had a dry run of its own.
    votes = bool(model.probe and model.probe.k)
    is_unsteady = not votes and differing_outputs(torch.stack([alone, outputs[1]]), outputs, *limits).any()
    outputs = outputs.nan_to_num(neginf=0.0)
    probabilities = bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())
    if is_single := outputs.shape[1] == 1:
        probabilities = _stays_within_one(exact, outputs)
    device_model = replace(
        exact, precision=precision, gives_probabilities=probabilities, width=outputs.shape[1]
    )
    if precision != "fp32":
        _outputs(device_model)
    notices = [assumption(_WITHIN_ONE if is_single else _SUM_TO_ONE)] if probabilities else []
    notices += [changes_as_it_runs()] if adapts else [depends_on_batch()] if is_unsteady else []
    notices += [
        note(
            f"The model's own code computes in {name.removeprefix('torch.')}, whatever "
            f"{option('precision')} says."
        )
        for name in sorted(map(str, halves))
    ]
    notices += [note(_rounds_by_batch())] if is_coarse else []
    rounded = [float(f"{value:.6g}") for value in outputs.flatten().tolist()]
    return DryRun(model, device_model, rounded, notices, is_coarse or votes)


def _on_device(model: LoadedModel, device: torch.device) -> DeviceModel:
    return DeviceModel(with_classes(Classifier(model, model.description()), _DRY_RUN_CLASSES), device, "fp32")


def with_classes(classifier: Classifier, classes: Sequence[str]) -> Classifier:
    """Return a zero-shot classifier set up for these classes. Any other classifier is returned unchanged."""
    if not isinstance(network := classifier.network, ZeroShot):
        return classifier
    return Classifier(replace(classifier._loaded, network=network.with_classes(classes)), classifier.info)


def _outputs(device_model: DeviceModel) -> tuple[Tensor, Tensor, bool]:
    """Return the logits for both images in one batch, for the first alone, and whether it adapted."""
    pixels, network = (
        synthetic_images(device_model.classifier.info.input_size),
        device_model.classifier.network,
    )
    with device_model.active():
        both = device_model.logits(pixels)
        # The first pass may fill a cache.
        before = state_sums(network)
        logits = torch.cat([both, replace(device_model, width=both.shape[1]).logits(pixels[:1])]).cpu()
        adapts = state_sums(network) != before
    if logits.softmax(1).isnan().any():
        raise invalid_logits(device_model.classifier.name, "a synthetic test image", device_model.precision)
    return logits[:2], logits[2], adapts


def _stays_within_one(device_model: DeviceModel, outputs: Tensor) -> bool:
    """Return whether a single output looks like a sigmoid's. A logit leaves 0..1 on some extreme input."""
    pixels = torch.from_numpy(synthetic_images(device_model.classifier.info.input_size))
    centred, found = to_unit_floats(pixels.to(device_model.device)) - 0.5, [outputs]
    with suppress(ForwardFailed), device_model.active():
        for scale, level in ((0, 0), (0, 1), (-1, 0.5), (30, 0), (-30, 0), (1, 30), (1, -30)):
            found.append(device_model.forward(centred * scale + level).cpu())
    seen = torch.cat(found)
    return not ((seen < 0) | (seen > 1)).any()


def _with_size_advice(failure: ForwardFailed, model: DeviceModel) -> ForwardFailed:
    """Blame the input size if another one works, or changes the numbers in the same error."""
    if failure.__cause__ is None:
        return failure
    setting = "the size that the transform gives" if model.classifier.info.transform else option("input_size")
    causes, advice = set(), None
    with model.active():
        for side in _USUAL_SIDES:
            try:
                model.forward(torch.zeros(2, 3, side, side, device=model.device))
            except (BenchbenchError, torch.OutOfMemoryError) as error:
                cause = describe(error.__cause__ or error)
                if re.sub(r"\d+", "", cause) == re.sub(r"\d+", "", failure.cause):
                    # A message that only quotes the input's shape is the same at any size.
                    causes.add(cause.replace(f"{side}, {side}", ""))
            else:
                advice = f"It runs at {side} px. Set {setting} to the size that it was trained at."
                break
    if not advice and len(causes) < 2:
        return failure
    problem = str(failure).rpartition("). ")[0]
    blamed = ForwardFailed(f"{problem}). {advice or f'Check {setting}.'}", failure.cause)
    blamed.__cause__ = failure.__cause__
    return blamed


@contextmanager
def _half_types_seen() -> Iterator[set[torch.dtype]]:
    """Yield a set that gathers the 16-bit types in which any module answers inside the block."""
    seen: set[torch.dtype] = set()

    def look(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16):
            seen.add(output.dtype)

    with nn.modules.module.register_module_forward_hook(look):
        yield seen


def state_sums(network: nn.Module) -> dict[str, int]:
    """Return a checksum of each parameter and buffer. Call it while the network is in float32.

    A buffer of one number is left out, since it is mostly a counter.
    """
    buffers = [(name, tensor) for name, tensor in network.named_buffers() if tensor.numel() > 1]
    plain = Tensor, nn.Parameter
    sums = {
        name: tensor.detach().view(torch.int32).sum()
        for name, tensor in (*network.named_parameters(), *buffers)
        if tensor.dtype == torch.float32 and tensor.layout == torch.strided and type(tensor) in plain
    }
    on_one_device = [item.to(next(iter(sums.values())).device) for item in sums.values()]
    return dict(zip(sums, torch.stack(on_one_device).tolist(), strict=True)) if sums else {}


def count_macs(device_model: DeviceModel) -> int | None:
    """Count one image's multiply-accumulates in convolutions and matrix products, including attention."""
    if any(tensor.is_quantized for tensor in packed_weights(device_model.classifier.network)):
        return None  # The counter would miss the quantised layers.
    size = device_model.classifier.info.input_size
    was_fast = torch.backends.mha.get_fastpath_enabled()
    # The counter does not see inside fused attention.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with device_model.active(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            device_model.logits(np.zeros((1, *sides(size), 3), np.uint8))
    except ForwardFailed:
        return None
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
    # A graph made for one batch size has run the image that many times.
    copies: int = getattr(device_model.classifier.network, "images_per_pass", 1)
    return int(counter.get_total_flops()) // (2 * copies) or None


def synthetic_images(size: Size) -> Pixels:
    """Return the two synthetic images. Never change them: stored runs hold outputs for these exact pixels.

    Only integer arithmetic is used, so they are the same on every machine.
    """
    height, width = sides(size)
    y, x, channel = np.ogrid[:height, :width, :3]
    ramps = (x * (channel + 1) + y * (3 - channel)) * 64 // max(height, width)
    texture = (x * x * 7 + y * y * 3 + x * y * (channel + 1)) // 5
    return np.asarray(np.stack([ramps, texture]) % 256, dtype=np.uint8)


def sample_pixels(
    image_index: ImageIndex, geometry_of: Callable[[Condition], Geometry], count: int
) -> list[Pixels]:
    """Return up to `count` readable images, spread over a data set, as the model will see them."""
    found = []
    # Damage is ignored here. The evaluation reports it, after saving the rows before it.
    with suppress(BenchbenchError):
        for item in image_index.items(np.array(evenly(len(image_index), count), dtype=np.int64)):
            with suppress(OSError, UnreadableImage):
                found.append(to_pixels(item.read()[0], geometry_of(item.condition)))
    return found


def cached_check(network: nn.Module, name: str, inputs: object, check: Callable[[], _Found]) -> _Found:
    """Return what `check` finds, without running it if it last ran on this module with equal `inputs`.

    `inputs` must hold everything that the finding depends on. Neither may refer to the module itself.
    """
    earlier = _CHECKS.setdefault(network, {})
    if name not in earlier or earlier[name][0] != inputs:
        earlier[name] = inputs, check()
    return earlier[name][1]  # type: ignore[no-any-return]


def depends_on_batch() -> Notice:
    """Return the doubt about a model whose output for an image depends on the others."""
    return doubt(
        "batch-dependent",
        "The model gives other outputs for the same image in another batch. It is random or mixes images, "
        f"so its figures depend on {option('batch_size')} and may not repeat. Look for dropout that ignores "
        f"eval mode, and for BatchNorm without running statistics. {_adapt_instead()}",
    )


def changes_as_it_runs() -> Notice:
    """Return the doubt about a model that learns from the images that it is scored on."""
    return doubt(
        "batch-dependent",
        "The model changes its weights or buffers while it is scored, so its figures depend on the order "
        f"of the images and on {option('batch_size')}. Look for layers that ignore eval mode. "
        f"{_adapt_instead()}",
    )


def _adapt_instead() -> str:
    return f"For test-time adaptation, give the plain model and {option('adapt')}. {_IF_ACCEPTED}"


def _rounds_by_batch() -> str:
    return f"The model rounds coarsely, so another {option('batch_size')} may turn a near tie."
