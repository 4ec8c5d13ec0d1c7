"""The loader for a checkpoint with weights but no code, for which an architecture must be found."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchbench._architectures.fastai_model import has_fastai_head
from benchbench._core.device import seeded_randomness
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import assumption, note
from benchbench._core.sizes import Size, size_text
from benchbench._core.text import some_of
from benchbench._models.checkpoint.entries import CheckpointEntry, choose_entry, find_entries, split_copies
from benchbench._models.checkpoint.keys import CandidateState, candidate_states, without_wrappers
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.checkpoint.strict_loading import differences_from, load_strictly, shapes_of
from benchbench._models.checkpoint.training_scripts import (
    read_recorded,
    read_timm_arguments,
    read_timm_folder,
)
from benchbench._models.identify import fastai
from benchbench._models.identify.architecture import Architecture
from benchbench._models.identify.backbone import match_backbone
from benchbench._models.identify.errors import no_match_error
from benchbench._models.identify.fit import Fit
from benchbench._models.identify.match import Match, match_any, match_named, recorded_architectures
from benchbench._models.loaded_model import LoadedModel
from benchbench._models.preprocessing import IMAGENET, PreprocessingHints, from_timm_config
from benchbench._models.sources import clip, serialized_models, user_code
from benchbench._options import ModelOptions

_CIFAR_SIZE = 32


def from_file(content: Any, config: dict[str, Any], file: Path, options: ModelOptions) -> LoadedModel:
    """Load a checkpoint with the settings in it, in timm's `config`, or in an args.yaml beside it."""
    recorded = read_timm_folder(config) if "architecture" in config else read_recorded(content, file)
    beside = None if recorded.stated else read_timm_arguments(file, content)
    if beside and (not options.arch or options.arch in beside.names):
        loaded = from_checkpoint(content, beside, file, options)
        # The only sign that the settings are this file's is that its weights fit the architecture they name.
        if loaded.identified_by != "shapes":
            return loaded.changed(note("Read the settings in args.yaml."))
    return from_checkpoint(content, recorded, file, options)


def from_checkpoint(
    content: Any, recorded: CheckpointMetadata, file: Path, options: ModelOptions
) -> LoadedModel:
    """Choose one network's weights in `content`, and load them into the network that they belong to."""
    whole = find_entries(content)
    if not whole:
        held = f"only {some_of(content)}" if isinstance(content, dict) and content else "no state dict"
        raise BenchbenchError(
            f"{file} has no network's weights in it: it holds {held}. "
            "Save them with torch.save(model.state_dict(), path)."
        )
    arch = options.arch or ""
    own = user_code.from_function(arch) if user_code.names_a_function(arch) else None
    entries = [part for entry in whole for part in _networks_in(entry, own, options)]
    choice = choose_entry(entries, file, options.weights, options.entry)
    entry = choice.entry

    if own:
        loaded = user_code.load_weights(own, entry.state, recorded, file, arch)
    elif entry.module_class and not arch and (options.trust or not has_fastai_head(shapes_of(entry.state))):
        loaded = serialized_models.from_pickled_module(file, entry, recorded, options)
    elif clip.is_clip_model(arch, entry.state):
        loaded = clip.from_state(entry.state, file, options)
    else:
        loaded = from_state_dict(candidate_states(entry.state, file), recorded, file, options)

    origin = replace(
        loaded.origin, entry=entry.name or None, weights=entry.weights, other_weights=choice.other_weights
    )
    return loaded.changed(
        *([note(f"The checkpoint records {', '.join(recorded.stated)}.")] if recorded.stated else []),
        *map(
            assumption, [*choice.assumptions, *recorded.assumptions, *_unused_size(recorded, loaded, options)]
        ),
        origin=origin,
        class_names=recorded.class_names or loaded.class_names,
    )


def _unused_size(recorded: CheckpointMetadata, loaded: LoadedModel, options: ModelOptions) -> list[str]:
    """Return an assumption if the checkpoint records an input size that the model will not get."""
    used = loaded.hints.recorded.get("input_size")
    if options.input_size or not recorded.sizes or repr(used) in recorded.sizes:
        return []
    if used:
        reason = f"{loaded.arch} with these weights takes {size_text(used)} px"
    else:
        reason = "they differ" if len(recorded.sizes) > 1 else "it is not a height and a width"
    return [
        f"Ignored what the checkpoint records as its input size ({'; '.join(recorded.sizes)}), because "
        f"{reason}. Set {option('input_size')} to confirm the size."
    ]


def _networks_in(
    entry: CheckpointEntry, own: LoadedModel | None, options: ModelOptions
) -> list[CheckpointEntry]:
    """Split an entry that holds several copies of a network, unless they form one ensemble."""
    if entry.module_class and not options.arch:
        return [entry]
    if own and not differences_from(own.network, entry.state).unexpected:
        return [entry]
    parts = split_copies(entry)
    is_whole = own and len(own.network.state_dict()) >= len(entry.state) and not options.entry
    return [entry] if is_whole else parts


def from_state_dict(
    candidates: list[CandidateState], recorded: CheckpointMetadata, file: Path, options: ModelOptions
) -> LoadedModel:
    """Build the architecture that --arch names, or else the one that the weights fit, and load them."""
    size = options.input_size or recorded.stated.get("input_size")

    def matched(candidates: list[CandidateState]) -> Match:
        if has_fastai_head(shapes_of(candidates[-1].state)):
            named = Architecture.parse(options.arch) if options.arch else None
            return fastai.match_body(candidates[-1], named, size, file)
        if options.arch:
            return _match_flag(options.arch, candidates, recorded, options.input_size)
        return match_any(candidates, recorded, size)

    match = matched(candidates)
    if options.probe and not match.fits:
        match = match_backbone(candidates, matched) or match
    if not match.fits:
        raise no_match_error(file, match, candidates[0].state)
    if options.input_size and (built_for := _fixed_size(match.fits[0])) and built_for != options.input_size:
        raise BenchbenchError(
            f"The weights in {file} are for {size_text(built_for)} px input, not "
            f"{size_text(options.input_size)}, and resampling them would change the model. "
            f"Leave {option('input_size')} out."
        )
    return _load_fit(match.fits[0], match, recorded, file)


def _match_flag(
    arch: str, candidates: list[CandidateState], recorded: CheckpointMetadata, size: Size | None
) -> Match:
    architecture = Architecture.parse(arch)
    if any(other.name == architecture.name for other in recorded_architectures(recorded)):
        arguments = {**recorded.arguments, **architecture.arguments}
        architecture = architecture.with_arguments(arguments).without_default_pooling()
    tagged = architecture.default_size if architecture.tag else None
    try:
        return match_named(architecture, candidates, size or tagged or recorded.stated.get("input_size"))
    except Exception as error:  # A model's constructor may raise any exception.
        raise BenchbenchError(
            f"Cannot build {architecture} ({describe(error)}). Check {option('arch')}."
        ) from error


def _fixed_size(found: Fit) -> Size | None:
    architecture = found.architecture
    return (found.size or architecture.default_size) if architecture.is_built_for_one_size else None


def _load_fit(found: Fit, match: Match, recorded: CheckpointMetadata, file: Path) -> LoadedModel:
    arch = str(found.architecture)
    with seeded_randomness(torch.device("cpu")):
        network = (
            fastai.build(found)
            if found.has_fastai_head
            else found.architecture.build(found.classes, found.size)
        )
    own_key = {without_wrappers(key): key for key in network.state_dict()}
    state = {own_key.get(key, key): value for key, value in found.candidate.state.items()}
    load_strictly(network, state, file, arch, reshapes=found.candidate.reshapes)
    return LoadedModel(
        network,
        arch,
        file.stem,
        _preprocessing_hints(found, match, recorded),
        identified_by=match.by,
        other_architectures={
            str(other.architecture): partial(_load_fit, other, match, recorded, file)
            for other in match.fits
            if other is not found
        },
        takes_any_size=_fixed_size(found) is None,
        notices=[*map(assumption, _assumptions(found, match, recorded)), *map(note, found.candidate.notes)],
    )


def _assumptions(found: Fit, match: Match, recorded: CheckpointMetadata) -> list[str]:
    """Return a sentence for each thing about the network that the weights do not prove."""
    arch, assumptions = str(found.architecture), []
    if found.has_fastai_head:
        assumptions.append(
            f"Assumed that this is fastai's model on {arch}, with its usual pooling and a ReLU between the "
            f"head's linear layers. For a custom head, use {option('arch', 'file.py:function')}."
        )
    if head := found.candidate.loose_head:
        assumptions.append(
            f"Assumed that {some_of(head)} are the linear head of {arch}, with at most dropout before it. "
            f"If not, use {option('arch', 'file.py:function')}."
        )
    usual = match.fits[0].architecture
    if has_open_stem := match.by == "shapes" and "conv1" in usual.arguments:
        assumptions.append(
            "The first convolution is 3 x 3, and the weights do not show its stride and padding or whether a "
            f"max-pool follows. State them with {option('arch')}, where conv1 is (kernel, stride, padding)."
        )
    named = [other.name for other in recorded_architectures(recorded)]
    if match.by == "shapes" and named and not (has_open_stem and usual.name in named):
        assumptions.append(
            f"Assumed that the recorded name, {named[0]}, is wrong or from another version: "
            f"the weights do not fit it. Set {option('arch')} to confirm."
        )
    return assumptions


def _preprocessing_hints(found: Fit, match: Match, recorded: CheckpointMetadata) -> PreprocessingHints:
    """Collect the preprocessing hints for a matched architecture.

    A tag such as `.a1_in1k` names released weights, so its values count as recorded. Without a tag, the
    library's values are only the usual ones.
    """
    architecture = found.architecture
    library = from_timm_config(architecture.preprocessing())
    usual = _usual_for(architecture, library)
    if match.by == "shapes" and architecture.arguments.get("global_pool") == "avg":
        usual |= IMAGENET  # Such ViTs mostly come from MAE's code.
    if found.has_fastai_head:
        usual["interpolation"] = "bilinear"
    if architecture.has_small_stem:
        usual["input_size"] = _CIFAR_SIZE
    stated = dict(recorded.stated)
    if architecture.arguments.get("in_chans") == 1:
        stated["channels"] = "grey"
    if architecture.tag:
        stated = stated | library if match.by == "user" else library | stated
    elif any(other.name == architecture.name for other in recorded_architectures(recorded)):
        stated = {key: library[key] for key in recorded.left_to_library if key in library} | stated
    usual |= recorded.usual
    if size := _fixed_size(found):
        usual["input_size"] = size
        if found.signature.pins_size or "input_size" in stated:
            stated["input_size"] = size
    others = [other for fit in match.fits for other in fit.architecture.released_normalisations()]
    return PreprocessingHints(
        stated | (found.candidate.normalisation or {}), usual, others, knows_channels=bool(architecture.tag)
    )


def _usual_for(architecture: Architecture, default_tag: dict[str, Any]) -> dict[str, Any]:
    filters = {config.get("interpolation") for config in architecture.released_preprocessing()}
    keys = ["mean", "std", "input_size", *(["interpolation"] if len(filters) == 1 else [])]
    return {key: default_tag[key] for key in keys if key in default_tag}
