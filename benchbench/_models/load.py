"""Dispatch of the MODEL argument to the loader in `sources` for the kind of model that it names.

MODEL may be a module, file.py:function, a timm, torchvision or Hub name, a file or a folder.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
import yaml
from torch import nn

from benchbench._core.device import seeded_randomness
from benchbench._core.errors import BenchbenchError
from benchbench._core.notices import note, settle, warn
from benchbench._core.text import printable, shareable, some_of, suggestion
from benchbench._models.checkpoint import distributed, limits, other_frameworks, producers
from benchbench._models.checkpoint.folders import (
    STANDARD_NAMES,
    SUFFIXES,
    checkpoint_files,
    checkpoints_of_training,
)
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.checkpoint.read import (
    FileFormat,
    detect_format,
    file_digest,
    read_content,
    read_json,
    read_shards,
    shards_of,
)
from benchbench._models.head_classes import read_head_classes
from benchbench._models.identify.architecture import TORCHVISION
from benchbench._models.loaded_model import Classifier, LoadedModel, classifier_of, has_grey_stem
from benchbench._models.sources import (
    clip,
    onnx,
    released,
    serialized_models,
    trained,
    transformers,
    user_code,
)
from benchbench._models.sources.state_dicts import from_checkpoint
from benchbench._options import ModelOptions, user_path
from benchbench._results.schema import ModelInfo

Model = str | os.PathLike[str] | nn.Module


def load_classifier(model: Model, options: ModelOptions) -> Classifier:
    """Load a model with its preprocessing, and log what was assumed. No images are used to test that."""
    classifier = classifier_of(build_model(model, options), options)
    settle(classifier.name, classifier.info.notices or (), strict=options.strict)
    announce(classifier.name, classifier.info)
    return classifier


def build_model(model: Model, options: ModelOptions) -> LoadedModel:
    """Load the network that `model` names. It is put in eval mode, unless it is the caller's own module."""
    # The seed is fixed because any random weights that survive loading enter the model's digest.
    with seeded_randomness(torch.device("cpu")):
        loaded = _from_spec(model, options)
    if not isinstance(model, nn.Module):
        loaded.network.eval()
    is_from_library = not loaded.code_sha256 or hasattr(loaded.network, "pretrained_cfg")
    # The user's own code may turn RGB into grey by itself, which only running it shows.
    if is_from_library and has_grey_stem(loaded.network):
        loaded = replace(
            loaded, hints=replace(loaded.hints, usual={**loaded.hints.usual, "channels": "grey"})
        )
    names = read_head_classes(options.head_classes) if options.head_classes else loaded.class_names
    name = shareable(printable(options.name or loaded.name))
    return loaded.changed(name=name, class_names=names, output=options.output or loaded.output)


def announce(name: str, info: ModelInfo, *, quiet: bool = False) -> None:
    """Log the model's assumptions and warnings, and its notes unless `quiet` is set."""
    if info.other_weights or info.weights == "ema":
        warn(info.which_weights(), name)
    for notice in info.notices or ():
        if not (quiet and notice.kind == "note"):
            notice.tell(name)


def _from_spec(model: object, options: ModelOptions) -> LoadedModel:
    if isinstance(model, nn.Module):
        _refuse_checkpoint_flags(options, "A live module")
        return user_code.from_module(model)
    if not isinstance(model, str | os.PathLike):
        raise BenchbenchError(
            f"A model is a path, a timm name, file.py:function or an nn.Module, not a {type(model).__name__}."
        )
    spec = os.fspath(model)
    if user_code.names_a_function(spec):
        _refuse_checkpoint_flags(options, spec)
        return user_code.from_function(spec)
    if hub := released.HUB_NAME.fullmatch(spec):
        return _from_folder(released.download_from_hub(hub, options), options).changed(name=hub["repository"])
    if spec.startswith(TORCHVISION):
        _refuse_checkpoint_flags(options, spec)
        return released.from_torchvision(spec, options)
    return _from_path_or_timm(spec, options)


def _from_path_or_timm(spec: str, options: ModelOptions) -> LoadedModel:
    path = user_path(spec)
    if path.is_file():
        return _from_file(path, options)
    # A folder called resnet18 may well be an earlier run's --out.
    is_model_folder = bool(spec) and path.is_dir() and any(file.suffix in SUFFIXES for file in path.iterdir())
    if timm.is_model(spec) and path.suffix not in SUFFIXES and not is_model_folder:
        _refuse_checkpoint_flags(options, spec)
        return released.from_timm(spec, options)
    if spec and path.is_dir():
        return _from_folder(path, options)
    raise _no_such_model(spec)


def check_model_exists(spec: str) -> None:
    """Raise if MODEL names a file that is absent, or nothing known. This loads and downloads nothing."""
    if user_code.names_a_function(spec):
        user_code.read_source(spec)
    elif not (released.HUB_NAME.fullmatch(spec) or spec.startswith(TORCHVISION)):
        path = user_path(spec)
        if not (spec and path.exists()) and (path.suffix in SUFFIXES or not timm.is_model(spec)):
            raise _no_such_model(spec)


def _no_such_model(spec: str) -> BenchbenchError:
    if (path := user_path(spec)).suffix in SUFFIXES:
        return BenchbenchError(f"The checkpoint {path} does not exist. Check the path.")
    hint = suggestion(spec.partition(".")[0], timm.list_models())
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", spec):
        hint = f" For a model on the Hugging Face Hub, write hf-hub:{spec}."
    return BenchbenchError(f"'{spec}' is not a file, a folder, a timm name or file.py:function.{hint}")


_CONFIG = "config.json"
_TRAINER_STATE = "trainer_state.json"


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


def _standard_file(folder: Path) -> Path | None:
    names = (*(clip.WEIGHT_NAMES if (folder / clip.CONFIG).is_file() else ()), *STANDARD_NAMES)
    return next((folder / name for name in names if (folder / name).exists()), None)


def _from_folder(folder: Path, options: ModelOptions) -> LoadedModel:
    if file := _standard_file(folder):
        loaded = _from_file(file, options).changed(name=folder.resolve().name)
        state = folder / _TRAINER_STATE
        return _with_epoch(loaded, read_json(state)) if state.is_file() else loaded
    found = checkpoint_files(folder)
    if found and found[0].suffix == distributed.SUFFIX:
        return _from_file(found[0], options)
    other_frameworks.refuse_folder(folder, has_checkpoint=bool(found))
    if len(found) != 1:
        held = f"several checkpoints ({some_of(file.name for file in found)})" if found else "no checkpoint"
        way_out = ", or give the folder to the command `benchbench eval`, which runs each" if found else ""
        raise BenchbenchError(f"{folder} is a folder with {held} in it. Name the checkpoint file{way_out}.")
    return _from_file(found[0], options, alone=True).changed(name=folder.resolve().name)


def _from_file(file: Path, options: ModelOptions, *, alone: bool = False) -> LoadedModel:
    """Load one file.

    `alone` says that it is its folder's only checkpoint, so a config.json there is its own.
    """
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
    if file_format == FileFormat.DISTRIBUTED:
        content = read_shards(file, file_format, parts)
        loaded = from_checkpoint(content, producers.read_recorded(content, file), file, options)
        loaded = _with_epoch(loaded, content).changed(name=file.parent.resolve().name)
        return _with_origin(loaded, file_format, parts)
    is_standard = alone or file.name in STANDARD_NAMES or parts != [file]
    config = read_json(file.with_name(_CONFIG)) if is_standard and file.with_name(_CONFIG).is_file() else {}
    if "model_type" in config and "architecture" not in config and not options.arch:
        _refuse_checkpoint_flags(options, f"{file.parent} is a transformers folder, which")
        loaded = transformers.from_folder(file, parts, config, options)
        return _with_origin(loaded, "transformers", parts)

    content = read_content(file, file_format) if parts == [file] else read_shards(file, file_format, parts)
    if trained.is_ours(content):
        loaded = _with_epoch(trained.from_training(content, file, options), content)
        return _with_origin(loaded, "benchbench train", parts)
    if "architecture" in config:
        recorded = producers.from_timm_config(config)
    else:
        recorded = producers.read_recorded(content, file)
    with_arguments = None if recorded.stated else _with_timm_arguments(content, file, options)
    loaded = with_arguments or from_checkpoint(content, recorded, file, options)
    return _with_origin(_with_epoch(loaded, content), "shards" if len(parts) > 1 else file_format, parts)


def _with_timm_arguments(content: Any, file: Path, options: ModelOptions) -> LoadedModel | None:
    """Load with the settings of a neighbouring args.yaml, or return None if they are another model's.

    The only sign that they belong to this file is that the weights fit the architecture that they name.
    """
    beside = _timm_arguments(file, content)
    if not beside or (options.arch and options.arch not in beside.names):
        return None
    loaded = from_checkpoint(content, beside, file, options)
    return (
        None if loaded.identified_by == "shapes" else loaded.changed(note("Read the settings in args.yaml."))
    )


def _refuse_checkpoint_flags(options: ModelOptions, subject: str) -> None:
    """Raise if --arch, --weights or --entry was given for a model that is not a state dict."""
    if options.arch:
        raise BenchbenchError(
            f"--arch is for state dict files. {subject} has its own architecture. Leave --arch out."
        )
    if options.weights == "ema" or options.entry:
        raise BenchbenchError(f"{subject} has one set of weights. Leave --weights and --entry out.")


def _with_origin(loaded: LoadedModel, file_format: str, files: list[Path]) -> LoadedModel:
    return loaded.changed(
        origin=replace(loaded.origin, file_format=str(file_format), file_sha256=file_digest(files))
    )


def _with_epoch(loaded: LoadedModel, content: object) -> LoadedModel:
    epoch = producers.recorded_epoch(content)
    return loaded if epoch is None else loaded.changed(origin=replace(loaded.origin, epoch=epoch))


def _timm_arguments(file: Path, content: Any) -> CheckpointMetadata | None:
    """Read the args.yaml that timm's training script leaves beside its checkpoints, if there is one."""
    beside = file.with_name("args.yaml")
    if not beside.is_file() or (isinstance(content, dict) and "args" in content):
        return None
    try:
        with beside.open("rb") as stream:
            arguments = yaml.safe_load(stream.read(limits.YAML_BYTES))
    except (yaml.YAMLError, RecursionError, ValueError):
        return None
    is_timms = isinstance(arguments, dict) and "gp" in arguments
    return producers.read_recorded({"args": arguments}, beside) if is_timms else None
