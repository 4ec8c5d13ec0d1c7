"""Loaders for networks that the user's own code builds: file.py:function, or a module in memory."""

import codecs
import hashlib
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from benchbench._architectures.design import options_of
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.notices import note
from benchbench._core.text import suggestion
from benchbench._models.checkpoint.keys import (
    BOOKKEEPING,
    CandidateState,
    State,
    candidate_states,
    normalisations,
    normaliser_tensors,
    unwrapped,
)
from benchbench._models.checkpoint.metadata import CheckpointMetadata, names_in_order
from benchbench._models.checkpoint.strict_loading import Differences, differences_from, load_strictly
from benchbench._models.identify.architecture import Architecture
from benchbench._models.loaded_model import Classifier, LoadedModel
from benchbench._models.preprocessing import BYTES, UNCHANGED, PreprocessingHints, from_timm_config
from benchbench._options import user_path

FUNCTION_NAME = re.compile(r"(?P<file>.+\.py)(:(?P<function>\w*))?", re.DOTALL | re.IGNORECASE)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MODULE_NAME = "_benchbench_user_model"
# In order of authority: transformers may leave label2id at its default when id2label is set.
_CLASS_ATTRIBUTES = (
    "id2label",
    "idx_to_class",
    "class_to_idx",
    "label2id",
    "class_names",
    "label_names",
    "classes",
    "names",
)
_SETTINGS_ATTRIBUTES = ("config", "pretrained_cfg", "hparams")


def names_a_function(spec: str) -> bool:
    """Return whether `spec` has the form file.py or file.py:function."""
    return bool(FUNCTION_NAME.fullmatch(spec))


def from_module(network: nn.Module) -> LoadedModel:
    """Describe a module that already has its weights. A `Classifier` keeps what was known about it."""
    network = _unwrapped(network)
    if isinstance(network, Classifier):
        # Its weights may have changed since they were loaded, so the file's hash no longer applies.
        loaded = network._loaded
        origin = replace(loaded.origin, file_sha256=None)
        return replace(loaded, network=network.network, origin=origin, has_fixed_preprocessing=True)
    config = getattr(network, "pretrained_cfg", None)
    config = config if isinstance(config, Mapping) else {}
    arch = config.get("architecture") or type(network).__name__
    if (options := options_of(network)) and not arch.startswith("robust_"):
        arch = str(Architecture("timm", arch, arguments=options))
    # timm attaches its default config to any weights, so the values are only the usual ones.
    values = from_timm_config(config)
    tree = _ADDRESS.sub("", repr(network))
    inside = bool(normalisations({**dict(network.named_buffers()), **dict(network.named_parameters())}))
    hints = PreprocessingHints(
        usual=values | (UNCHANGED if inside else {}), other_normalisations=[BYTES], normalises_inside=inside
    )
    return LoadedModel(
        network,
        arch,
        arch,
        hints,
        code_sha256=hashlib.sha256(tree.encode()).hexdigest(),
        class_names=_stated_classes(network),
        takes_any_size=not config.get("fixed_input_size"),
    )


def _stated_classes(network: nn.Module) -> tuple[str, ...] | None:
    """Return the names of the outputs, from the outermost module that has any, or from its settings."""
    for module in network.modules():
        holders = [module, *(getattr(module, name, None) for name in _SETTINGS_ATTRIBUTES)]
        if found := list(dict.fromkeys(filter(None, map(_names_in, holders)))):
            if any(set(other) == set(found[0]) for other in found[1:]):
                raise BenchbenchError(
                    f"{type(network).__name__} and its settings list the same classes in different orders. "
                    "Correct or remove one of the lists."
                )
            return found[0]
    return None


def _names_in(holder: object) -> tuple[str, ...] | None:
    for key in _CLASS_ATTRIBUTES:
        value: Any = holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
        value = value.tolist() if hasattr(value, "tolist") else value
        names = names_in_order(list(value) if isinstance(value, tuple) else value)
        if names and names != tuple(f"LABEL_{index}" for index in range(len(names))):
            return names
    return None


def _unwrapped(network: nn.Module) -> nn.Module:
    """Remove DataParallel, DistributedDataParallel, torch.compile and Fabric, which set how a module runs."""
    while True:
        if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
            network = network.module
        # torch.compile has no public way to return the module that it wraps.
        elif isinstance(compiled := getattr(network, "_orig_mod", None), nn.Module):
            network = compiled
        elif isinstance(inner := getattr(network, "_original_module", None), nn.Module):
            network = inner
        else:
            return network


def read_source(spec: str) -> tuple[Path, str, bytes]:
    """Return the path, the function's name and the source that file.py:function stands for."""
    match = FUNCTION_NAME.fullmatch(spec)
    if not (match and match["function"]):
        raise BenchbenchError(f"Name the function that returns the model, as in {spec.rstrip(':')}:build.")
    path, function = user_path(match["file"]).absolute(), match["function"]
    try:
        return path, function, path.read_bytes()
    except OSError as error:
        raise BenchbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def from_function(spec: str) -> LoadedModel:
    """Run file.py, call its function without arguments, and return the module that it builds."""
    path, function, source = read_source(spec)
    network = _call(path, source, function)
    if not isinstance(network, nn.Module):
        raise BenchbenchError(f"{spec} returned {type(network).__name__}. It must return a torch.nn.Module.")
    loaded = from_module(network)
    text = source.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    code = hashlib.sha256(text + str(loaded.code_sha256).encode()).hexdigest()
    return replace(loaded, arch=function, name=f"{path.name}:{function}", code_sha256=code)


def _call(path: Path, source: bytes, function: str) -> object:
    module = ModuleType(_MODULE_NAME)
    module.__file__ = str(path)
    sys.modules[_MODULE_NAME] = module
    try:
        with importing_from(path.parent):
            # This compiles the bytes that were hashed, where an import might use a stale .pyc.
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            if not callable(build := getattr(module, function, None)):
                raise BenchbenchError(
                    f"{path} has no function '{function}'.{suggestion(function, vars(module))}"
                )
            return build()
    except BenchbenchError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f" at line {lines[-1]}" if lines else ""
        raise BenchbenchError(
            f"{path}:{function} failed{where} ({describe(error)}). "
            "It must return the model when called without arguments."
        ) from error


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Allow imports from `folder`, then forget them, because the next model may have its own net.py."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - before:
            file = Path(vars(sys.modules[name]).get("__file__") or "")
            package = folder / name.partition(".")[0]
            if file.is_relative_to(package) or file == package.with_suffix(".py"):
                del sys.modules[name]


def load_weights(
    loaded: LoadedModel, state: State, recorded: CheckpointMetadata, file: Path, arch: str
) -> LoadedModel:
    """Load a checkpoint's state dict into the network that the user's function built."""
    candidate = _load(loaded.network, state, file, arch)
    hints = loaded.hints
    if hints.normalises_inside:
        stated = {key: value for key, value in recorded.stated.items() if key not in ("mean", "std")}
        usual = {**recorded.usual, **hints.usual}
    else:
        # A saved normaliser counts only as usual, because the function's own code may already apply it.
        saved = candidate.normalisation or {}
        stated = {key: value for key, value in recorded.stated.items() if key not in saved}
        usual = {**hints.usual, **recorded.usual, **saved}
    hints = replace(hints, recorded={**hints.recorded, **stated}, usual=usual)
    return replace(
        loaded, name=file.stem, hints=hints, notices=[*map(note, candidate.notes), *loaded.notices]
    )


def _load(network: nn.Module, state: State, file: Path, arch: str) -> CandidateState:
    nearest: list[Differences] = []
    for candidate in _candidates(network, state, file):
        if not (found := differences_from(network, candidate.state)):
            load_strictly(network, candidate.state, file, arch)
            return candidate
        nearest.append(found)
        if len(nearest) <= 2 and not found.misshapen and _converts_it(network, candidate.state):
            return candidate
    raise BenchbenchError(
        f"{file} does not fit {arch}: {min(nearest, key=len)}. "
        "Make the function build the network as training did, with the same number of classes."
    )


def _converts_it(network: nn.Module, state: State) -> bool:
    """Try torch's own loading, through which a module may convert old keys, as weight normalisation does."""
    with suppress(Exception):
        nn.Module.load_state_dict(network, state, strict=True)
        return True
    return False


def _candidates(network: nn.Module, state: State, file: Path) -> Iterator[CandidateState]:
    yield CandidateState(state)
    own = network.state_dict()
    normaliser = normaliser_tensors(own)
    kept = {key: value for key, value in own.items() if key in normaliser or BOOKKEEPING.fullmatch(key)}
    own_key = {short: key for key, short in unwrapped(key for key in own if key not in kept).items()}
    for candidate in candidate_states(state, file):
        if candidate.loose_head:
            continue
        if candidate.normalisation:
            for pair in normalisations(own):
                saved = next(iter(normalisations(state)))
                kept |= {
                    key: state[other].reshape(own[key].shape) for key, other in zip(pair, saved, strict=True)
                }
        renamed = {own_key.get(key, key): tensor for key, tensor in candidate.state.items()}
        yield replace(candidate, state=renamed | kept)
