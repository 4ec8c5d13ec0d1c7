"""Telling what MODEL names, and building it."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from benchbench._errors import BenchbenchError, log
from benchbench._models import timm_models, user_code
from benchbench._models.built import Built
from benchbench._models.classifier import Classifier, weights_digest
from benchbench._models.preprocessing import settle, with_flags
from benchbench._models.seeding import seeded_randomness
from benchbench._models.state_dicts import load_strictly, read_state_dict
from benchbench._options import ModelOptions, user_path
from benchbench._results.model_info import ModelInfo
from benchbench._text import printable

_FILE_SUFFIXES = (".pt", ".pth", ".safetensors", ".bin", ".ckpt", ".tar", ".th")


def load_classifier(model: str | os.PathLike[str] | nn.Module, options: ModelOptions) -> Classifier:
    # Building draws random weights, and any that stay are part of the model's identity.
    with seeded_randomness(torch.device("cpu")):
        built = _build(model, options)
    built = replace(built, name=printable(options.name or built.name), hints=with_flags(built.hints, options))
    values, assumed = settle(built.hints)
    info = ModelInfo(
        arch=built.arch,
        sha256=weights_digest(built.network),
        file_sha256=built.file_sha256,
        code_sha256=built.code_sha256,
        parameters=sum(parameter.numel() for parameter in built.network.parameters()),
        assumptions=built.assumptions + assumed,
        **values,
    )
    announce(built.name, info.assumptions, options)
    if not isinstance(model, nn.Module):
        built.network.eval()
    return Classifier(built, info)


def announce(name: str, assumptions: list[str], options: ModelOptions) -> None:
    if assumptions and options.strict:
        raise BenchbenchError(
            f"--strict allows no assumptions, and {name} needs these: {' '.join(assumptions)}"
        )
    for assumption in assumptions:
        log.warning("%s: %s", name, assumption)


def _build(model: object, options: ModelOptions) -> Built:
    if isinstance(model, nn.Module):
        _refuse_arch(options, "a live module")
        return user_code.from_module(model)
    if not isinstance(model, str | os.PathLike):
        raise BenchbenchError(
            f"A model is a path, a timm name, file.py:function or an nn.Module, not a {type(model).__name__}."
        )
    spec = os.fspath(model)
    if user_code.names_a_function(spec):
        _refuse_arch(options, spec)
        return user_code.from_function(spec)
    path = user_path(spec)
    if path.is_file():
        return _from_file(path, options)
    if timm_models.is_timm_name(spec) and path.suffix not in _FILE_SUFFIXES:
        _refuse_arch(options, spec)
        return timm_models.pretrained(spec, options.input_size)
    if path.is_dir():
        raise BenchbenchError(f"{path} is a folder. Name the checkpoint file in it.")
    if path.suffix in _FILE_SUFFIXES:
        raise BenchbenchError(f"The checkpoint {path} does not exist. Check the path.")
    raise BenchbenchError(
        f"'{spec}' is not a file, a timm name or file.py:function.{timm_models.nearest_names(spec)}"
    )


def _refuse_arch(options: ModelOptions, what: str) -> None:
    if options.arch:
        raise BenchbenchError(
            f"--arch is for state dict files, and {what} has its own architecture. Leave it out."
        )


def _from_file(path: Path, options: ModelOptions) -> Built:
    state, file_sha256 = read_state_dict(path)
    if not options.arch:
        raise BenchbenchError(
            f"{path} holds weights but no architecture. Name it with --arch: a timm name or file.py:function."
        )
    if user_code.names_a_function(options.arch):
        built = user_code.from_function(options.arch)
    else:
        built = timm_models.untrained(options.arch, options.input_size)
    load_strictly(built.network, state, path, options.arch)
    return replace(built, name=path.stem, file_sha256=file_sha256)
