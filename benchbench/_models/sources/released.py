"""Downloads of released weights: timm's, torchvision's, and any model on the Hugging Face Hub."""

import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import assumption
from benchbench._core.sizes import size_text
from benchbench._models.checkpoint.keys import candidate_states
from benchbench._models.checkpoint.metadata import CheckpointMetadata, names_in_order
from benchbench._models.identify.architecture import TORCHVISION, Architecture, torchvision_weights
from benchbench._models.loaded_model import LoadedModel, use_a_probe
from benchbench._models.preprocessing import PreprocessingHints, from_timm_config
from benchbench._models.sources import clip
from benchbench._models.sources.state_dicts import from_state_dict
from benchbench._options import ModelOptions

HUB_NAME = re.compile(r"hf[-_]hub:(?P<repository>[^@]*)(@(?P<revision>.+))?")


def from_timm(text: str, options: ModelOptions) -> LoadedModel:
    """Load timm's pretrained weights for NAME or NAME.TAG, with the preprocessing that timm records."""
    architecture = Architecture.parse(text)
    arch, config = architecture.name, architecture.preprocessing()
    if architecture.arguments:
        raise BenchbenchError(
            f"Released weights take no arguments. For weights of your own: FILE "
            f"{option('arch', str(architecture))}."
        )
    if not architecture.has_released_weights:
        raise BenchbenchError(
            f"timm has no trained weights for {text}. Give your own: FILE {option('arch', arch)}."
        )
    name = f"{arch}.{config['tag']}" if config.get("tag") else arch
    assumptions = []
    if not architecture.tag and len(architecture.released_tags) > 1:
        assumptions.append(f"Assumed timm's default weights, {name}. Write NAME.TAG to choose others.")
    hints = PreprocessingHints(recorded=from_timm_config(config), knows_channels=True)
    arguments: dict[str, Any] = {}
    if (
        architecture.is_built_for_one_size
        and options.input_size
        and options.input_size != architecture.default_size
    ):
        arguments["img_size"] = options.input_size
        assumptions.append(
            f"Assumed that {name} still works after timm adapts it to {size_text(options.input_size)} px "
            f"input. Leave {option('input_size')} out to run it as released."
        )
    try:
        network = timm.create_model(name, pretrained=True, **arguments)
    except Exception as error:  # The Hub client and the loaders share no base class.
        source = config.get("url") if not config.get("hf_hub_id") else None
        raise _unreachable(name, source or "huggingface.co", error) from error
    if not (network.num_classes or options.probe):
        raise BenchbenchError(
            f"{name} is a backbone without a classifier head. {use_a_probe()} Or choose a fine-tuned tag."
        )
    class_names = names_in_order(names) if (names := config.get("label_names")) else None
    return LoadedModel(network, arch, name, hints, class_names=class_names).changed(
        *map(assumption, assumptions)
    )


def from_torchvision(text: str, options: ModelOptions) -> LoadedModel:
    """Load torchvision's pretrained weights for torchvision:NAME[@WEIGHTS]."""
    architecture = Architecture.parse(text)
    weights = torchvision_weights(architecture.name, architecture.tag)
    name = f"{TORCHVISION}{architecture.name}@{weights.name}"
    try:
        with warnings.catch_warnings(action="ignore"):
            state = weights.get_state_dict(progress=False, check_hash=True, map_location="cpu")
    except Exception as error:
        raise _unreachable(name, weights.url, error) from error
    file = Path(weights.url.rpartition("/")[2])
    loaded = from_state_dict(
        candidate_states(state, file), CheckpointMetadata(), file, replace(options, arch=name)
    )
    is_open = not architecture.tag and len(architecture.released_tags) > 1
    assumed = f"Assumed torchvision's default weights, {name}. Write @WEIGHTS to choose others."
    return loaded.changed(*([assumption(assumed)] if is_open else []), name=name)


def download_from_hub(spec: str, options: ModelOptions) -> tuple[str, Path]:
    """Download a repository's configs and one form of its weights, and return its name and folder."""
    text = HUB_NAME.fullmatch(spec)
    assert text
    folder = _fetch(text, ["*.json", "*.txt", "*.model", *(["*.py"] if options.trust else [])])
    # One form of the weights is enough, and repositories often hold several.
    clip_names = clip.WEIGHT_NAMES if (folder / clip.CONFIG).is_file() else ()
    for pattern in (
        *clip_names,
        "model*.safetensors",
        "pytorch_model*.bin",
        "*.safetensors",
        "*.pth",
        "*.pt",
    ):
        if any(_fetch(text, [pattern]).glob(pattern)):
            break
    return text["repository"], folder


def _fetch(text: re.Match[str], patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if hides_bars := not (sys.stderr.isatty() or are_progress_bars_disabled()):
        disable_progress_bars()
    try:
        return Path(snapshot_download(text["repository"], revision=text["revision"], allow_patterns=patterns))
    except Exception as error:
        raise BenchbenchError(
            f"Cannot get {text[0]} ({describe(error, 200)}). Check the name, your access to it and the "
            "connection to huggingface.co, or give a local folder."
        ) from error
    finally:
        if hides_bars:
            enable_progress_bars()


def _unreachable(name: str, source: str, error: Exception) -> BenchbenchError:
    return BenchbenchError(
        f"Cannot get the weights of {name} ({describe(error)}). "
        f"Check the connection to {source}, or give a local file: FILE {option('arch', name)}."
    )
