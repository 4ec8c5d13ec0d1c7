"""Dispatch of the MODEL argument to the loader in `sources` for the kind of model that it names.

MODEL may be a module, file.py:function, a timm, torchvision or Hub name, a file or a folder.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import timm
import torch
from timm.data.imagenet_info import ImageNetInfo
from torch import nn

from benchbench._benchmarks.registry import DATA_SETS
from benchbench._core.device import seeded_randomness
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.notices import assumption, settle, warn
from benchbench._core.text import printable, shareable, some_of, suggestion
from benchbench._data.labels.class_lists import read_class_list
from benchbench._models.checkpoint.files import (
    STANDARD_NAMES,
    SUFFIXES,
    FileFormat,
    checkpoint_files,
    checkpoints_of_training,
    detect_format,
    file_digest,
    read_json,
    read_shards,
    refuse_foreign_folder,
    shards_of,
)
from benchbench._models.checkpoint.training_scripts import read_recorded, recorded_epoch
from benchbench._models.identify.architecture import TORCHVISION
from benchbench._models.loaded_model import Classifier, LoadedModel, classifier_of, has_grey_stem
from benchbench._models.sources import (
    clip,
    onnx,
    released,
    serialized_models,
    state_dicts,
    trained,
    transformers,
    user_code,
)
from benchbench._options import ModelOptions, user_path
from benchbench._results.schema import ModelInfo

Model = str | os.PathLike[str] | nn.Module

_CONFIG = "config.json"
_TRAINER_STATE = "trainer_state.json"
_LONGER_LISTS = ("imagenet-12k", "imagenet-22k", "imagenet-21k-goog", "imagenet-21k-miil", "imagenet-22k-ms")


def load_classifier(model: Model, options: ModelOptions) -> Classifier:
    """Load a model with its preprocessing, and log what was assumed. No images are used to test that."""
    if options.probe:
        raise BenchbenchError(
            f"A probe is fitted for a data set's classes. Give {option('probe')} to `evaluate` instead."
        )
    classifier = classifier_of(build_model(model, options), options)
    settle(classifier.name, classifier.info.notices or (), strict=options.strict)
    announce(classifier.name, classifier.info)
    return classifier


def build_model(model: Model, options: ModelOptions) -> LoadedModel:
    """Load the network that `model` names. It is put in eval mode, unless it is the caller's own module."""
    if isinstance(model, nn.Module):
        _refuse_checkpoint_flags(options, "A live module")
        loaded = user_code.from_module(model)
    elif isinstance(model, str | os.PathLike):
        # The seed is fixed because any random weights that survive loading enter the model's digest.
        with seeded_randomness(torch.device("cpu")):
            loaded = _from_spec(os.fspath(model), options)
        loaded.network.eval()
    else:
        raise BenchbenchError(
            f"A model is a path, a timm name, file.py:function or an nn.Module, not a {type(model).__name__}."
        )
    is_from_library = not loaded.code_sha256 or hasattr(loaded.network, "pretrained_cfg")
    # The user's own code may turn RGB into grey by itself, which only running it shows.
    if is_from_library and has_grey_stem(loaded.network):
        loaded = loaded.assuming({"channels": "grey"})
    return loaded.changed(
        name=shareable(printable(options.name or loaded.name)),
        class_names=read_head_classes(options.head_classes) if options.head_classes else loaded.class_names,
        output=options.output or loaded.output,
        trained_on=options.trained_on or loaded.trained_on,
    )


def check_model_exists(spec: str) -> None:
    """Raise if MODEL names a file that is absent, or nothing known. This loads and downloads nothing."""
    if _source_of(spec) == "function":
        user_code.read_source(spec)


def models_in(spec: str) -> list[str]:
    """Return the checkpoints of a folder that holds a training's. Any other MODEL is returned alone."""
    folder = user_path(spec)
    if not (spec and folder.is_dir()) or _standard_file(folder):
        return [spec]
    if timm.is_model(spec) and not checkpoint_files(folder):
        return [spec]
    found = checkpoints_of_training(folder)
    is_one_model = len(found) == 1 and found[0].is_file()
    return [spec] if is_one_model or not found else [str(path) for path in found]


def announce(name: str, info: ModelInfo, *, quiet: bool = False) -> None:
    """Log the model's assumptions and warnings, and its notes unless `quiet` is set."""
    if info.other_weights or info.weights == "ema":
        warn(info.which_weights(), name)
    for notice in info.notices or ():
        if not (quiet and notice.kind == "note"):
            notice.tell(name)


def read_head_classes(given: Path) -> tuple[str, ...]:
    """Return the class names from a file, a benchmark's name, or the name of one of timm's ImageNet lists."""
    name = str(given)
    if not given.is_file():
        if name in DATA_SETS and DATA_SETS[name].class_map.shown:
            return tuple(sorted(DATA_SETS[name].class_map.shown, key=DATA_SETS[name].class_map.labels.index))
        for benchmark in DATA_SETS.values():
            if order := benchmark.manifest.other_orders.get(name):
                return order
        if name in _LONGER_LISTS:
            return tuple(ImageNetInfo(name).label_names())
    return tuple(read_class_list(given))


def _source_of(spec: str) -> Literal["function", "hub", "torchvision", "file", "timm", "folder"]:
    if user_code.FUNCTION_NAME.fullmatch(spec):
        return "function"
    if released.HUB_NAME.fullmatch(spec):
        return "hub"
    if spec.startswith(TORCHVISION):
        return "torchvision"
    path = user_path(spec)
    if path.is_file():
        return "file"
    is_folder = bool(spec) and path.is_dir()
    # A folder called resnet18 may well be an earlier run's --out.
    is_model_folder = is_folder and any(file.suffix in SUFFIXES for file in path.iterdir())
    if timm.is_model(spec) and path.suffix not in SUFFIXES and not is_model_folder:
        return "timm"
    if is_folder:
        return "folder"
    if path.suffix in SUFFIXES:
        raise BenchbenchError(f"The checkpoint {path} does not exist. Check the path.")
    hint = suggestion(spec.partition(".")[0], timm.list_models())
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", spec):
        # Below a folder that exists, it is more likely a mistyped path.
        if not path.parent.exists():
            return "hub"
        hint = f" For a model on the Hugging Face Hub, write hf-hub:{spec}."
    raise BenchbenchError(f"'{spec}' is not a file, a folder, a timm name or file.py:function.{hint}")


def _from_spec(spec: str, options: ModelOptions) -> LoadedModel:
    source = _source_of(spec)
    if source in ("function", "timm", "torchvision"):
        _refuse_checkpoint_flags(options, spec)
    match source:
        case "function":
            return user_code.from_function(spec)
        case "timm":
            return released.from_timm(spec, options)
        case "torchvision":
            return released.from_torchvision(spec, options)
        case "hub":
            named = spec if released.HUB_NAME.fullmatch(spec) else f"hf-hub:{spec}"
            repository, folder = released.download_from_hub(named, options)
            assumed = f"Assumed the Hub's {spec}, since no such path exists. Write {named} to confirm."
            notices = [] if named == spec else [assumption(assumed)]
            return _from_folder(folder, options).changed(*notices, name=repository)
        case "folder":
            return _from_folder(user_path(spec), options)
        case "file":
            return _from_file(user_path(spec), options)


def _standard_file(folder: Path) -> Path | None:
    names = (*(clip.WEIGHT_NAMES if (folder / clip.CONFIG).is_file() else ()), *STANDARD_NAMES)
    return next((folder / name for name in names if (folder / name).exists()), None)


def _from_folder(folder: Path, options: ModelOptions) -> LoadedModel:
    if file := _standard_file(folder):
        loaded = _from_file(file, options).changed(name=folder.resolve().name)
        state = folder / _TRAINER_STATE
        return _with_epoch(loaded, read_json(state)) if state.is_file() else loaded
    found = checkpoint_files(folder)
    refuse_foreign_folder(folder, has_checkpoint=bool(found))
    if len(found) != 1:
        held = f"several checkpoints ({some_of(file.name for file in found)})" if found else "no checkpoint"
        way_out = ", or give the folder to the command `benchbench eval`, which runs each" if found else ""
        raise BenchbenchError(f"{folder} is a folder with {held} in it. Name the checkpoint file{way_out}.")
    return _from_file(found[0], options, alone=True).changed(name=folder.resolve().name)


def _from_file(file: Path, options: ModelOptions, *, alone: bool = False) -> LoadedModel:
    """Load one file. If it is `alone` in its folder, a config.json there is its own."""
    file_format = detect_format(file)
    if file_format in (FileFormat.TORCHSCRIPT, FileFormat.EXPORT, FileFormat.ONNX):
        _refuse_checkpoint_flags(options, f"{file} is a {file_format} file, which")
        if file_format == FileFormat.ONNX:
            return onnx.from_file(file, options)
        return serialized_models.from_archive(file, file_format, options)
    if file_format == FileFormat.JSON and "weight_map" not in read_json(file):
        if file.name in (_CONFIG, clip.CONFIG):
            return _from_folder(file.parent, options)
        raise BenchbenchError(f"{file} is a JSON file without weights. Name the checkpoint, or its folder.")

    parts = shards_of(file, file_format)
    is_distributed = file_format == FileFormat.DISTRIBUTED
    has_config = (alone or file.name in STANDARD_NAMES or parts != [file]) and not is_distributed
    config = read_json(file.with_name(_CONFIG)) if has_config and file.with_name(_CONFIG).is_file() else {}
    is_transformers = "model_type" in config and "architecture" not in config and not options.arch
    content: Any = None if is_transformers else read_shards(file, file_format, parts)
    if is_transformers:
        _refuse_checkpoint_flags(options, f"{file.parent} is a transformers folder, which")
        kind, loaded = "transformers", transformers.from_folder(file, parts, config, options)
    elif is_distributed:
        loaded = state_dicts.from_checkpoint(content, read_recorded(content, file), file, options)
        kind, loaded = str(file_format), loaded.changed(name=file.parent.resolve().name)
    elif trained.is_ours(content):
        kind, loaded = "benchbench train", trained.from_training(content, file, options)
    else:
        kind = "shards" if len(parts) > 1 else str(file_format)
        loaded = state_dicts.from_file(content, config, file, options)
    origin = replace(loaded.origin, file_format=kind, file_sha256=file_digest(parts))
    return _with_epoch(loaded.changed(origin=origin), content)


def _with_epoch(loaded: LoadedModel, content: object) -> LoadedModel:
    epoch = recorded_epoch(content)
    return loaded if epoch is None else loaded.changed(origin=replace(loaded.origin, epoch=epoch))


def _refuse_checkpoint_flags(options: ModelOptions, subject: str) -> None:
    """Raise if --arch, --weights or --entry was given for a model that is not a state dict."""
    if options.arch:
        raise BenchbenchError(
            f"{option('arch')} is for state dict files. {subject} has its own architecture. Leave "
            f"{option('arch')} out."
        )
    if options.weights == "ema" or options.entry:
        raise BenchbenchError(
            f"{subject} has one set of weights. Leave {option('weights')} and {option('entry')} out."
        )
