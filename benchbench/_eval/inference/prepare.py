"""Preparation of a loaded model for evaluation.

`prepare` probes it on two synthetic images, maps its outputs to each benchmark's classes, and tests its
assumed preprocessing on labelled images. `benchbench inspect` does the same, and stops there.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchbench._benchmarks.base import Benchmark
from benchbench._core.device import choose_device, to_unit_floats
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import Notice, assumption, doubt, note, settle, texts
from benchbench._core.sizes import Size, sides
from benchbench._data.decode.pixels import Pixels, refusing_truncated_images
from benchbench._data.plan import (
    DataPlan,
    check_data,
    check_one_source,
    for_model,
    with_class_subsets,
)
from benchbench._eval.device_model import DeviceModel, ForwardFailed, invalid_logits
from benchbench._eval.inference.check_cache import cached_check
from benchbench._eval.inference.class_mapping import ClassMapping, map_classes
from benchbench._eval.inference.class_order import (
    Order,
    disputed_images,
    order_in_doubt,
    usual_orders,
    winning_order,
)
from benchbench._eval.inference.config_search import plausible_sizes, run_trials, trial_scores, with_usual
from benchbench._eval.inference.steadiness import ADAPTS, DEPENDS_ON_BATCH, half_types_seen, state_sums
from benchbench._models.load import Model, build_model
from benchbench._models.loaded_model import Classifier, LoadedModel, classifier_of, has_grey_stem
from benchbench._models.own_input import with_checked_transform, with_own_input
from benchbench._models.packed_weights import packed_weights, quantises_by_batch
from benchbench._models.preprocessing import with_flags
from benchbench._models.sources.clip import ZeroShot
from benchbench._models.sources.onnx import device_for
from benchbench._options import Options
from benchbench._results.folder import PROBE_TOLERANCE
from benchbench._results.schema import Inspection, ModelInfo
from benchbench._stats.agreement import differing_outputs

# The tolerance and rounding of `differing_outputs` for a model that computes in 16 bits or fewer.
_COARSE = 0.3, 3e-2
_USUAL_SIDES = (224, 32, 28, 64, 96, 112, 128, 160, 192, 240, 256, 288, 299, 300, 320, 384, 448, 512)

_ROUNDS_BY_BATCH = "The model rounds coarsely, so another --batch-size may turn a near tie."
_TRAINED_SIDEWAYS = (
    "Its training ignored EXIF orientation, and these photographs have one. Give --exif ignore to show them "
    "as training did, or --exif apply to turn them upright."
)
_GREY = (
    "The model takes one channel, so it gets each image's luminance. Perturbations act on the three channels "
    "before that, so independent noise and an L2 bound reach it at about two thirds of their strength."
)
_SUBSET = (
    "The head has only some of ImageNet's classes, so only their images are scored. These figures do not "
    "compare with those over all classes."
)
_SUM_TO_ONE = "Assumed that the outputs, which sum to 1, are probabilities. Return logits to avoid this."
_WITHIN_ONE = (
    "Assumed that the one output, which stayed within 0..1 on extreme inputs, is a probability and not a "
    "logit. Return the logit, or one logit for each class, to avoid this."
)


@dataclass(frozen=True)
class Probe:
    """The findings from running the model on two synthetic images."""

    device_model: DeviceModel
    """The model, with the memory layout that worked and its number of outputs filled in."""
    outputs: list[float]
    """The outputs for both images, flattened. A run stores them to detect a changed model."""
    notices: list[Notice]
    is_coarse: bool
    """Whether the model's own arithmetic rounds far more than fp32 does."""

    @property
    def fingerprint(self) -> object:
        """What must be unchanged for an earlier call's checks of this model to hold."""
        model = self.device_model
        info = model.classifier.info.model_dump(exclude={"assumptions", "notes", "notices"})
        return info, self.outputs, model.device, model.layout

    @property
    def is_steady(self) -> bool:
        """Whether an image gets the same outputs in any batch."""
        return not texts(self.notices, "batch-dependent")

    @property
    def width(self) -> int:
        """The model's number of outputs."""
        return len(self.outputs) // 2


def probe_images(size: Size) -> Pixels:
    """Return the two synthetic images. Never change them: stored runs hold outputs for these exact pixels.

    Only integer arithmetic is used, so they are the same on every machine.
    """
    height, width = sides(size)
    y, x, channel = np.ogrid[:height, :width, :3]
    ramps = (x * (channel + 1) + y * (3 - channel)) * 64 // max(height, width)
    texture = (x * x * 7 + y * y * 3 + x * y * (channel + 1)) // 5
    return np.asarray(np.stack([ramps, texture]) % 256, dtype=np.uint8)


def _outputs(device_model: DeviceModel) -> tuple[Tensor, Tensor, bool]:
    """Return the logits for both probe images in one batch, for the first alone, and whether it adapted."""
    pixels, network = probe_images(device_model.classifier.info.input_size), device_model.classifier.network
    with device_model.active():
        both = device_model.logits(pixels)
        # The first pass may fill a cache.
        before = state_sums(network)
        logits = torch.cat([both, replace(device_model, width=both.shape[1]).logits(pixels[:1])]).cpu()
        adapts = state_sums(network) != before
    if logits.softmax(1).isnan().any():
        raise invalid_logits(device_model.classifier.name, "a synthetic test image", device_model.precision)
    return logits[:2], logits[2], adapts


def probe(device_model: DeviceModel) -> Probe:
    """Check that the model runs, and find whether it returns probabilities or depends on its batch."""
    exact, classifier = replace(device_model, precision="fp32"), device_model.classifier
    with half_types_seen() as halves:
        try:
            outputs, alone, adapts = _outputs(exact)
        except ForwardFailed:
            # Code that was written for channels-last may call view() on a permuted input.
            exact = replace(exact, layout=torch.channels_last)
            outputs, alone, adapts = _outputs(exact)
    graph = classifier._loaded.graph
    is_coarse = graph.is_coarse if graph else bool(halves) or quantises_by_batch(classifier.network)
    limits = _COARSE if is_coarse else (PROBE_TOLERANCE,)
    is_unsteady = differing_outputs(torch.stack([alone, outputs[1]]), outputs, *limits).any()
    outputs = outputs.nan_to_num(neginf=0.0)
    probabilities = bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())
    if is_single := outputs.shape[1] == 1:
        probabilities = _stays_within_one(exact, outputs)
    device_model = replace(
        exact, precision=device_model.precision, gives_probabilities=probabilities, width=outputs.shape[1]
    )
    if device_model.precision != "fp32":
        _outputs(device_model)
    notices = [assumption(_WITHIN_ONE if is_single else _SUM_TO_ONE)] if probabilities else []
    notices += [ADAPTS] if adapts else [DEPENDS_ON_BATCH] if is_unsteady else []
    notices += [
        note(f"The model's own code computes in {name.removeprefix('torch.')}, whatever --precision says.")
        for name in sorted(map(str, halves))
    ]
    notices += [note(_ROUNDS_BY_BATCH)] if is_coarse else []
    rounded = [float(f"{value:.6g}") for value in outputs.flatten().tolist()]
    return Probe(device_model, rounded, notices, is_coarse)


def _stays_within_one(device_model: DeviceModel, outputs: Tensor) -> bool:
    """Return whether a single output looks like a sigmoid's. A logit leaves 0..1 on some extreme input."""
    pixels = torch.from_numpy(probe_images(device_model.classifier.info.input_size))
    centred, found = to_unit_floats(pixels.to(device_model.device)) - 0.5, [outputs]
    with suppress(ForwardFailed), device_model.active():
        for scale, level in ((0, 0), (0, 1), (-1, 0.5), (30, 0), (-30, 0), (1, 30), (1, -30)):
            found.append(device_model.forward(centred * scale + level).cpu())
    seen = torch.cat(found)
    return not ((seen < 0) | (seen > 1)).any()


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


# A zero-shot model is probed on these, so that its identity does not depend on the benchmarks.
_PROBE_CLASSES = ("cat", "dog", "car", "tree")


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to be evaluated, with its final description in `info`."""

    name: str
    info: ModelInfo
    probe: Probe
    device_models: dict[Benchmark, DeviceModel]
    """The model to run for each benchmark, except those whose classes the model is not for."""
    data: DataPlan
    """The images of those benchmarks. A head for part of ImageNet gets only its own classes."""


@dataclass(frozen=True)
class _Probed:
    """One configuration of the model, with the result of probing it."""

    loaded: LoadedModel
    classifier: Classifier
    probe: Probe

    def device_model(
        self, benchmark: Benchmark, mapping: ClassMapping, classifier: Classifier | None = None
    ) -> DeviceModel:
        classifier = with_classes(classifier or self.classifier, benchmark.output_classes)
        width = self.probe.width if mapping.columns or mapping.is_binary else len(benchmark.output_classes)
        return replace(
            self.probe.device_model,
            classifier=classifier,
            width=width,
            columns=mapping.columns,
            is_binary=mapping.is_binary,
        )


def prepare(loaded: LoadedModel, data: DataPlan, device: torch.device, options: Options) -> Prepared:
    """Probe the model, map its classes and test its assumptions. With empty `data` it is only probed."""
    if loaded.graph:
        if options.run.precision not in ("auto", "fp32"):
            raise BenchbenchError(
                f"{loaded.name} is an ONNX model, whose precision is fixed. Leave --precision out."
            )
        device = device_for(loaded.network, device)
    loaded = with_own_input(loaded, data, options)
    is_turned = any(image_index.has_turned_images for image_index in data.values())
    if loaded.was_trained_sideways and is_turned and not options.data.exif:
        loaded = loaded.changed(doubt("preprocessing", _TRAINED_SIDEWAYS))
    first = classifier_of(loaded, options.model).info
    check_data(data, first, options.data)
    probed = _probe_likeliest_size(loaded, list(data), device, options, first.sha256)
    mappings = _class_mappings(probed, data, options)
    check_one_source(data, mappings, loaded.name)
    if mappings.keys() != data.keys():
        data = {benchmark: data[benchmark] for benchmark in mappings}
        probed = _probe_likeliest_size(loaded, list(data), device, options, first.sha256)
    if any(mapping.is_imagenet_head for mapping in mappings.values()):
        # Such a model was made for its own input size, however small the set's images are.
        probed = _probe_likeliest_size(loaded, [], device, options, first.sha256)
    data = with_class_subsets(data, {benchmark: item.subset for benchmark, item in mappings.items()}, options)
    mappings = dict(zip(data, mappings.values(), strict=True))
    of_mappings = [assumption(mapping.assumption) for mapping in mappings.values() if mapping.assumption]

    def settled(*others: Notice) -> list[Notice]:
        notices = [*(probed.classifier.info.notices or ()), *of_mappings, *probed.probe.notices, *others]
        return settle(loaded.name, notices, options.accepted, strict=options.model.strict)

    named = set(loaded.class_names or ())
    states_order = all(named == set(own) for found in data.values() if (own := found.benchmark.own_classes))
    of_data = (found.notices if states_order else found.all_notices for found in data.values())
    settled(*(notice for notices in of_data for notice in notices if notice.kind == "assumption"))

    if data:
        probed, mappings = _after_all_trials(probed, mappings, data, options)
    info = probed.classifier.info
    macs = loaded.graph.macs if loaded.graph else _macs(probed)
    info = info.with_notices(settled(*map(note, _notes(info, mappings))))
    info = info.model_copy(update={"gmacs": macs and macs / 1e9})
    device_models = {
        for_model(benchmark, data[benchmark], info, options): probed.device_model(benchmark, mapping)
        for benchmark, mapping in mappings.items()
    }
    return Prepared(loaded.name, info, probed.probe, device_models, data)


def _macs(probed: _Probed) -> int | None:
    info = probed.classifier.info
    layers = info.code_sha256, info.parameters, info.input_size
    return cached_check(probed.loaded.network, "MACs", layers, lambda: count_macs(probed.probe.device_model))


def _notes(info: ModelInfo, mappings: dict[Benchmark, ClassMapping]) -> list[str]:
    """Return a sentence for each way in which the model's input or output is converted."""
    notes = [_GREY] if info.channels == "grey" else []
    for benchmark, mapping in mappings.items():
        if mapping.is_imagenet_head:
            notes.append(
                f"Only {len(benchmark.classes)} of the model's outputs compete on {benchmark.clean}. It "
                "was cut from ImageNet, so the model may have been trained on its photographs."
            )
        if mapping.subset:
            notes.append(_SUBSET)
        if mapping.is_binary:
            negative, positive = (
                benchmark.classes[(mapping.columns or (0, 1)).index(place)] for place in (0, 1)
            )
            notes.append(
                f"The model has one output. A high value means {positive}, and a low one {negative}."
            )
    return list(dict.fromkeys(notes))


def _probed(
    loaded: LoadedModel, device: torch.device, options: Options, sha256: str | None = None
) -> _Probed:
    classifier = classifier_of(loaded, options.model, sha256)
    device_model = DeviceModel(with_classes(classifier, _PROBE_CLASSES), device, options.run.arithmetic)
    return _Probed(loaded, classifier, probe(device_model))


def _probe_likeliest_size(
    loaded: LoadedModel, benchmarks: list[Benchmark], device: torch.device, options: Options, sha256: str
) -> _Probed:
    """Probe the likeliest input on which the model runs.

    Grey comes last even for a stem of one channel, because the model may convert RGB by itself.
    """
    hints = with_flags(loaded.hints, options.model)
    is_known = "channels" in hints.recorded or "channels" in hints.usual
    sizes, failures = plausible_sizes(loaded, benchmarks, options.model), []
    for channels in [{}] if is_known else [{}, {"channels": "grey"}]:
        for size in sizes:
            try:
                return _probed(with_usual(loaded, {"input_size": size, **channels}), device, options, sha256)
            except ForwardFailed as error:
                failures.append(error)
    if not has_grey_stem(loaded.network):
        first = classifier_of(with_usual(loaded, {"input_size": sizes[0]}), options.model, sha256)
        raise _with_size_advice(failures[0], DeviceModel(with_classes(first, _PROBE_CLASSES), device, "fp32"))
    if hints.recorded.get("channels", "grey") != "grey":
        raise BenchbenchError(f"{failures[0]} Its first layer takes one channel, so try --channels grey.")
    grey = classifier_of(
        with_usual(loaded, {"input_size": sizes[0], "channels": "grey"}), options.model, sha256
    )
    raise _with_size_advice(failures[-len(sizes)], DeviceModel(grey, device, "fp32"))


def _with_size_advice(failure: ForwardFailed, model: DeviceModel) -> ForwardFailed:
    """Blame the input size if another one works, or changes the numbers in the same error."""
    if failure.__cause__ is None:
        return failure
    setting = "the size that the transform gives" if model.classifier.info.transform else "--input-size"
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


def _class_mappings(probed: _Probed, data: DataPlan, options: Options) -> dict[Benchmark, ClassMapping]:
    loaded = probed.loaded
    if isinstance(loaded.network, ZeroShot) or not data:
        return {benchmark: ClassMapping() for benchmark in data}
    sets = dict.fromkeys(image_index.benchmark for image_index in data.values())
    mappings = map_classes(sets, loaded.name, probed.probe.width, loaded.class_names, options)
    return {
        benchmark: mappings[found.benchmark]
        for benchmark, found in data.items()
        if found.benchmark in mappings
    }


def _after_all_trials(
    probed: _Probed, mappings: dict[Benchmark, ClassMapping], data: DataPlan, options: Options
) -> tuple[_Probed, dict[Benchmark, ClassMapping]]:
    """Try the preprocessing, and the order of the classes if that is open. Either fault hides the other."""
    is_named = isinstance(probed.loaded.network, ZeroShot)
    unnamed = [item for item in data if not (is_named or mappings[item].is_named)]
    if not (benchmark := next((item for item in unnamed if usual_orders(data[item])[1:]), None)):
        return _after_trials(probed, mappings, data, options), mappings
    orders = usual_orders(data[benchmark])
    images = disputed_images(
        data[benchmark].trial_pool or data[benchmark].before_sampling or data[benchmark], orders
    )

    def in_order(order: Order, *notices: Notice) -> tuple[_Probed, dict[Benchmark, ClassMapping]]:
        loaded = probed.loaded.changed(*notices)
        if order == orders[0]:
            return _after_trials(replace(probed, loaded=loaded), mappings, data, options), mappings
        named = replace(probed, loaded=loaded.changed(class_names=order))
        own = mappings | _class_mappings(
            named, {item: data[item] for item in data if item.own_classes}, options
        )
        return _after_trials(named, own, data, options), own

    for candidate in chain([probed], (in_order(order)[0] for order in orders)):
        model = replace(candidate.device_model(benchmark, mappings[benchmark]), precision="fp32")
        logits, labels = trial_scores(candidate.loaded, model, benchmark, images, options)
        if winner := winning_order(orders, logits.argmax(1).numpy(), labels.numpy()):
            return in_order(*winner)
    return in_order(orders[0], order_in_doubt(orders))


def _after_trials(
    probed: _Probed, mappings: dict[Benchmark, ClassMapping], data: DataPlan, options: Options
) -> _Probed:
    def device_model_of(loaded: LoadedModel, benchmark: Benchmark) -> DeviceModel:
        classifier = classifier_of(loaded, options.model, probed.classifier.info.sha256)
        # Trials run in fp32, so that --precision does not sway the choice.
        return replace(probed.device_model(benchmark, mappings[benchmark], classifier), precision="fp32")

    chosen = run_trials(probed.loaded, data, device_model_of, options, probed.probe.fingerprint)
    if chosen.network is probed.loaded.network and chosen.hints == probed.loaded.hints:
        return replace(probed, classifier=classifier_of(chosen, options.model, probed.classifier.info.sha256))
    return _probed(chosen, probed.probe.device_model.device, options)


def inspect_model(model: Model, data: DataPlan, options: Options) -> Inspection:
    """Load and prepare a model as an evaluation would, and return its description."""
    loaded = build_model(model, options.model)
    with refusing_truncated_images():
        options = with_checked_transform(options, data)
        prepared = prepare(loaded, data, choose_device(options.run.device), options)
    return Inspection(
        name=prepared.name,
        outputs=None if isinstance(loaded.network, ZeroShot) else prepared.probe.width,
        **prepared.info.model_dump(),
    )


def with_classes(classifier: Classifier, classes: Sequence[str]) -> Classifier:
    """Return a zero-shot classifier set up for these classes. Any other classifier is returned unchanged."""
    if not isinstance(network := classifier.network, ZeroShot):
        return classifier
    return Classifier(replace(classifier._loaded, network=network.with_classes(classes)), classifier.info)
