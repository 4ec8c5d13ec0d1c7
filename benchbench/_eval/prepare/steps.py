"""The steps from a loaded model to one that is ready to be evaluated.

1. What the user states is laid over the preprocessing that the model's source gave.
   With --probe, a head is then fitted, which makes an ordinary classifier of a backbone.
2. The model has a dry run on two synthetic images.
3. Its outputs are mapped to each benchmark's classes.
4. Whatever is still unstated is tried on labelled images.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch

from benchbench._benchmarks.base import Benchmark
from benchbench._core.device import choose_device
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import Notice, assumption, doubt, note, settle
from benchbench._data.decode.pixels import refusing_truncated_images
from benchbench._data.plan import DataPlan, check_data, check_one_source, for_model, with_class_subsets
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.prepare.class_mapping import Mappings, map_classes
from benchbench._eval.prepare.class_order import run_trials_with_class_order
from benchbench._eval.prepare.dry_run import DryRun, cached_check, count_macs, dry_run_likeliest_input
from benchbench._eval.prepare.trials import run_trials
from benchbench._models.load import Model, build_model
from benchbench._models.loaded_model import Classifier, LoadedModel
from benchbench._models.sources import onnx
from benchbench._models.sources.clip import ZeroShot
from benchbench._models.user_preprocessing import with_checked_transform, with_user_preprocessing
from benchbench._options import Options
from benchbench._results.schema import Inspection, ModelInfo

_GREY = (
    "The model takes one channel, so it gets each image's luminance. Perturbations act on the three channels "
    "before that, so independent noise and an L2 bound reach it at about two thirds of their strength."
)
_SUBSET = (
    "The head has only some of ImageNet's classes, so only their images are scored. These figures do not "
    "compare with those over all classes."
)


@dataclass(frozen=True)
class Prepared:
    """A model that is ready to be evaluated, with its final description in `info`."""

    name: str
    info: ModelInfo
    dry_run: DryRun
    device_models: dict[Benchmark, DeviceModel]
    """The model to run for each benchmark, except those whose classes the model is not for."""
    data: DataPlan
    """The images of those benchmarks. A head for part of ImageNet gets only its own classes."""


def prepare(loaded: LoadedModel, data: DataPlan, device: torch.device, options: Options) -> Prepared:
    """Take a model through all the steps. With empty `data` it has only its dry run."""
    device, precision = _device_for(loaded, device, options), options.run.arithmetic
    model = _with_stated_preprocessing(loaded, data, options)
    check_data(data, model.description(), options.data)
    if options.model.probe:
        from benchbench._eval.probes.classifier import with_probe

        model = with_probe(model, data, device, options)

    dry_run = dry_run_likeliest_input(model, list(data), device, precision)

    mappings = map_classes(model, dry_run.width, data, options)
    check_one_source(data, mappings, model.name)
    is_imagenet_head = any(mapping.is_imagenet_head for mapping in mappings.values())
    if is_imagenet_head or mappings.keys() != data.keys():
        # Sets that were left out say nothing of the input size, nor do small ones for ImageNet's head.
        dry_run = dry_run_likeliest_input(
            model, [] if is_imagenet_head else list(mappings), device, precision
        )
    subsets = {benchmark: mapping.subset for benchmark, mapping in mappings.items()}
    data = with_class_subsets({benchmark: data[benchmark] for benchmark in mappings}, subsets, options)
    mappings = dict(zip(data, mappings.values(), strict=True))
    # Trials take long, so whatever can stop the run is settled first.
    _settled(dry_run, mappings, _assumptions_about(data, model), options)

    if any(data[item].assumes_class_order and not mappings[item].is_named for item in data):
        dry_run, mappings = run_trials_with_class_order(dry_run, mappings, data, options)
    elif data and model.unstated:
        dry_run = run_trials(dry_run, mappings, data, options)
    return _prepared(dry_run, mappings, data, options)


def inspect_model(model: Model, data: DataPlan, options: Options) -> Inspection:
    """Load and prepare a model as an evaluation would, and return its description."""
    loaded = build_model(model, options.model)
    with refusing_truncated_images():
        options = with_checked_transform(options, data)
        prepared = prepare(loaded, data, choose_device(options.run.device), options)
    return Inspection(
        name=prepared.name,
        outputs=None if isinstance(loaded.network, ZeroShot) else prepared.dry_run.width,
        **prepared.info.model_dump(),
    )


def _device_for(loaded: LoadedModel, wanted: torch.device, options: Options) -> torch.device:
    if not loaded.graph:
        return wanted
    if options.run.precision not in ("auto", "fp32"):
        raise BenchbenchError(
            f"{loaded.name} is an ONNX model, whose precision is fixed. Leave {option('precision')} out."
        )
    return onnx.device_for(loaded.network, wanted)


def _with_stated_preprocessing(loaded: LoadedModel, data: DataPlan, options: Options) -> LoadedModel:
    if options.data.transform is not None or options.data.preprocess == "none":
        loaded = loaded.mapped(lambda model: with_user_preprocessing(model, data, options))
    is_turned = any(images.has_turned_images for images in data.values())
    if loaded.was_trained_sideways and is_turned and not options.data.exif:
        loaded = loaded.changed(doubt("preprocessing", _trained_sideways()))
    return loaded.with_flags(options.model)


def _assumptions_about(data: DataPlan, model: LoadedModel) -> list[Notice]:
    """Return what was assumed about the data, without its class order if the model states that."""
    named = set(model.class_names or ())
    states_order = all(
        named == set(own) for images in data.values() if (own := images.benchmark.source.own_classes)
    )
    of_sets = (images.notices if states_order else images.all_notices for images in data.values())
    return [notice for notices in of_sets for notice in notices if notice.kind == "assumption"]


def _settled(dry_run: DryRun, mappings: Mappings, others: Iterable[Notice], options: Options) -> list[Notice]:
    """Return all notices about the model, or raise for those that stop the run."""
    of_model = dry_run.model.description().notices or ()
    of_mappings = (assumption(mapping.assumption) for mapping in mappings.values() if mapping.assumption)
    notices = [*of_model, *of_mappings, *dry_run.notices, *others]
    return settle(dry_run.model.name, notices, options.accepted, strict=options.model.strict)


def _prepared(dry_run: DryRun, mappings: Mappings, data: DataPlan, options: Options) -> Prepared:
    model, info = dry_run.model, dry_run.model.description()
    classifier = Classifier(model, info)
    layers = info.code_sha256, info.parameters, info.input_size
    count = partial(count_macs, dry_run.device_model)
    macs = model.graph.macs if model.graph else cached_check(model.network, "MACs", layers, count)
    info = info.with_notices(_settled(dry_run, mappings, map(note, _notes(info, mappings)), options))
    info = info.model_copy(update={"gmacs": macs and macs / 1e9})
    device_models = {
        for_model(benchmark, data[benchmark], info, options): dry_run.scoring(classifier, benchmark, mapping)
        for benchmark, mapping in mappings.items()
    }
    return Prepared(model.name, info, dry_run, device_models, data)


def _notes(info: ModelInfo, mappings: Mappings) -> list[str]:
    """Return a sentence for each way in which the model's input or output is converted."""
    notes = [_GREY] if info.channels == "grey" else []
    for benchmark, mapping in mappings.items():
        if mapping.is_imagenet_head:
            notes.append(
                f"Only {len(benchmark.class_map.labels)} of the model's outputs compete on "
                f"{benchmark.clean}. It was cut from ImageNet, so the model may have been trained on its "
                "photographs."
            )
        if mapping.subset:
            notes.append(_SUBSET)
        if mapping.is_binary:
            negative, positive = (
                benchmark.class_map.labels[(mapping.columns or (0, 1)).index(place)] for place in (0, 1)
            )
            notes.append(
                f"The model has one output. A high value means {positive}, and a low one {negative}."
            )
    return list(dict.fromkeys(notes))


def _trained_sideways() -> str:
    return (
        "Its training ignored EXIF orientation, and these photographs have one. Give "
        f"{option('exif', 'ignore')} to show them as training did, or {option('exif', 'apply')} to turn them "
        "upright."
    )
