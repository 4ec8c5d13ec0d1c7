"""The network that training starts from, and the card that describes it."""

from pathlib import Path
from typing import Any

import timm
from torch import nn

from benchbench._architectures.design import OPTIONS, VariantOptions, redesign
from benchbench._architectures.factory import create_model
from benchbench._core.errors import BenchbenchError, log, option
from benchbench._core.notices import warn
from benchbench._core.text import shareable
from benchbench._models.checkpoint.strict_loading import differences_from, load_strictly
from benchbench._models.identify.architecture import Architecture
from benchbench._models.load import build_model
from benchbench._models.loaded_model import LoadedModel
from benchbench._models.preprocessing import IMAGENET, resolve_preprocessing
from benchbench._models.sources import user_code
from benchbench._models.sources.trained import TrainingCard
from benchbench._options import ModelOptions, user_path
from benchbench._results.schema import CUT_SHORT, says_cut_short
from benchbench._train.recipe import ModelSettings, Recipe
from benchbench._train.schedule import reseed, seed_at

# The leaderboard does not know this word, so it shows that part of the training as unjudged.
_UNKNOWN_PRETRAINING = "pretraining"


def build_network(arch: str, arguments: dict[str, Any], classes: int) -> nn.Module:
    """Build a newly initialised network from a timm name or from file.py:function."""
    if not user_code.names_a_function(arch):
        return create_model(arch, **arguments, num_classes=classes)
    if arguments:
        raise BenchbenchError(f"{arch} is called without arguments. Add --set 'model.arguments={{}}'.")
    return user_code.from_function(arch).network


def build_initial_network(
    recipe: Recipe, classes: tuple[str, ...], steps: int, weights: str
) -> tuple[nn.Module, TrainingCard]:
    """Return the recipe's network and its card, starting from `weights` unless that is empty."""
    model, arguments = recipe.model, _arguments(recipe.model)
    source = _load_initial_weights(weights, model, arguments) if weights else None
    reseed(seed_at(recipe.seed, "weights"))
    network = build_network(model.arch, arguments, len(classes))
    values, trained_on = {**IMAGENET, **getattr(network, "pretrained_cfg", {})}, recipe.trained_on()
    if source:
        network = _with_weights(network, source, model.arch, arguments, classes)
        values, assumed = resolve_preprocessing(source.hints)
        for assumption in [] if model.mean and model.std else assumed:
            if option("mean") in assumption:
                warn(f"{weights}: {assumption.split('. ')[0]}. Set model.mean and model.std to change it.")
        if not all(weight.isfinite().all() for weight in network.parameters()):
            raise BenchbenchError(
                f"{weights} holds weights that are not finite. Start from an earlier checkpoint."
            )
        trained_on += source.trained_on or [_UNKNOWN_PRETRAINING]
    return network, TrainingCard.model_validate(
        {
            "name": recipe.name,
            "arch": shareable(model.arch),
            "arguments": arguments,
            "mean": model.mean or values["mean"],
            "std": model.std or values["std"],
            "interpolation": model.interpolation,
            "input_size": model.size,
            "data": recipe.data,
            "classes": classes,
            "trained_on": list(dict.fromkeys(trained_on)),
            "start": source and _as_start(source),
            "steps": steps,
        }
    )


def _as_start(source: LoadedModel) -> str:
    """Return the name of the initial weights, and that their own training was cut short if it was."""
    is_short = any(says_cut_short(notice.text) for notice in source.notices)
    return shareable(source.name) + f", itself trained{CUT_SHORT}part of its steps" * is_short


def _arguments(model: ModelSettings) -> dict[str, Any]:
    """Return the constructor's arguments, refusing any that `eval` would drop on loading."""
    if user_code.names_a_function(model.arch):
        return model.arguments
    architecture = Architecture.parse(model.arch)
    if architecture.arguments or architecture.library != "timm" or architecture.tag:
        raise BenchbenchError(
            f"model.arch must be a plain timm name or file.py:function, not {model.arch}. Its arguments go "
            "in model.arguments, and released weights in model.weights."
        )
    architecture = architecture.with_arguments(model.arguments)
    if refused := [
        key for key in model.arguments if key == "num_classes" or key not in architecture.arguments
    ]:
        raise BenchbenchError(
            f"model.arguments cannot hold {refused[0]}. The data gives the classes, and model.weights the "
            "weights to start from."
        )
    needs_size = architecture.is_built_for_one_size and architecture.default_size != model.size
    return {**({"img_size": model.size} if needs_size else {}), **model.arguments}


def _load_initial_weights(weights: str, model: ModelSettings, arguments: dict[str, Any]) -> LoadedModel:
    try:
        return build_model(weights, ModelOptions())
    except BenchbenchError as error:
        if not user_path(weights).is_file():
            raise BenchbenchError(
                f"{error} (To start training from a file, add --set model.weights=FILE.)"
            ) from error
    # A state dict that fits nothing known may still fit the recipe's network.
    arch = (
        str(Architecture.named(model.arch).with_arguments(arguments))
        if timm.is_model(model.arch)
        else model.arch
    )
    return build_model(weights, ModelOptions(arch=arch))


def _with_weights(
    network: nn.Module, source: LoadedModel, arch: str, arguments: dict[str, Any], classes: tuple[str, ...]
) -> nn.Module:
    """Load the source's weights into `network`, or into the stock architecture and then add the options."""
    options = {key: value for key, value in arguments.items() if key in OPTIONS}
    state = _with_fitting_head(network, source, classes)
    if not (found := differences_from(network, state)):
        load_strictly(network, state, Path(source.name), arch)
        return network
    if options and not (design := VariantOptions(**options)).removes_layers:
        others = {key: value for key, value in arguments.items() if key not in options}
        if not differences_from(stock := build_network(arch, others, len(classes)), state):
            load_strictly(stock, state, Path(source.name), arch)
            redesign(stock, arch, design, keep_function=True)
            return stock
    raise BenchbenchError(
        f"The weights of {source.name} ({source.arch}) do not fit {arch}: {found}. Check model.weights, "
        "model.arguments and model.size."
    )


def _with_fitting_head(network: nn.Module, source: LoadedModel, classes: tuple[str, ...]) -> dict[str, Any]:
    """Return the source's state dict, with the network's new head if the classes differ."""
    state, own = dict(source.network.state_dict()), network.state_dict()
    named = getattr(network, "pretrained_cfg", {}).get("classifier", ())
    heads = tuple(f"{name}." for name in ([named] if isinstance(named, str) else named))
    head = {key: value for key, value in own.items() if key.startswith(heads) and key in state}
    if source.class_names in (None, classes) and all(state[key].shape == own[key].shape for key in head):
        return state
    if head:
        log.info("The head of %s is for other classes, so it starts afresh from random weights.", source.name)
    return state | head
