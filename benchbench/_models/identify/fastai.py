"""Identification of the timm or torchvision network that is the body of a fastai model."""

import re
from dataclasses import replace
from pathlib import Path

from torch import nn

from benchbench._architectures.fastai_model import TimmBody, torchvision_body, with_fastai_head
from benchbench._core.errors import BenchbenchError, option
from benchbench._core.sizes import Size
from benchbench._models.checkpoint.keys import CandidateState, State
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.checkpoint.strict_loading import differences, shapes_of
from benchbench._models.identify.architecture import Architecture, torchvision_names
from benchbench._models.identify.fit import Fit
from benchbench._models.identify.index import signature_of
from benchbench._models.identify.match import Match, match_any, match_named, most_usual_first

# These families run their children in order, so they survive being cut. The most used come first.
_CUT_FAMILIES = (
    r"resnet|resnext|wide_resnet",
    r"densenet|vgg|alexnet|squeezenet",
    r"convnext|efficientnet|mobilenet|regnet",
)


def match_body(candidate: CandidateState, named: Architecture | None, size: Size | None, file: Path) -> Match:
    """Return the architectures that fit the model's body. `named` is the user's choice, if any."""
    if body := _under("0.model.", candidate.state):
        fits = _timm_fits(body, named, size)
    else:
        fits = _torchvision_fits(_under("0.", candidate.state), named)
    if not fits:
        problem = f"does not fit {named}" if named else "is not one that benchbench recognises"
        raise BenchbenchError(f"{file} has fastai's layout, but its body {problem}. {give_own_function()}")
    fits = [replace(found, candidate=candidate, has_fastai_head=True) for found in fits]
    return Match(fits, "user" if named else "shapes")


def build(found: Fit) -> nn.Module:
    """Build the body that `match_body` found, with the head that the weights imply."""
    architecture = found.architecture
    if architecture.library == "timm":
        body: nn.Module = TimmBody(architecture.build(0, found.size))
    else:
        body = torchvision_body(architecture.build(1))
    return with_fastai_head(body, shapes_of(found.candidate.state))


def _under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def _timm_fits(body: State, named: Architecture | None, size: Size | None) -> list[Fit]:
    candidates = [CandidateState(body)]
    match = (
        match_named(named, candidates, size) if named else match_any(candidates, CheckpointMetadata(), size)
    )
    return most_usual_first(
        found
        for found in match.near_misses
        if found.architecture.library == "timm" and found.lacks_head and not found.differences.unexpected
    )


def _torchvision_fits(body: State, named: Architecture | None) -> list[Fit]:
    """Return the first architecture that fits, since no two of these have the same shapes."""
    saved = shapes_of(body)
    # The first convolution's key has only zeros, however deeply it is nested.
    stem = next((shape for key, shape in saved.items() if re.fullmatch(r"(\w*0\.)+weight", key)), ())
    grey = {"in_chans": 1} if stem[1:2] == (1,) else {}
    names = (name for family in _CUT_FAMILIES for name in torchvision_names() if re.match(family, name))
    for architecture in (Architecture("torchvision", name) for name in names):
        if named and named.name != architecture.name:
            continue
        # A user who types resnet34 means whichever library's the body is.
        if named:
            tag = named.tag if named.library == "torchvision" else ""
            architecture = replace(architecture, tag=tag, arguments=named.arguments)
        architecture = architecture.with_arguments(grey)
        own = shapes_of(torchvision_body(architecture.skeleton(1)).state_dict())
        if not (found := differences(saved, own)):
            return [Fit(architecture, signature_of(architecture), CandidateState(body), 0, None, found)]
    return []


def give_own_function() -> str:
    """Return the way out for a fastai model that cannot be rebuilt from its weights."""
    return (
        f"Give {option('arch', 'file.py:function')}, where the function builds the model as training did, "
        "such as with fastai's create_vision_model(xresnet18, CLASSES, pretrained=False)."
    )
