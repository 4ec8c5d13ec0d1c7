"""Identification of a state dict that has no classifier head, for --probe."""

import re
from collections.abc import Callable

import torch

from benchbench._core.text import some_of
from benchbench._models.checkpoint.keys import CandidateState
from benchbench._models.identify.match import Match

# What pretraining adds to a backbone. Any other spare key may be a layer of a deeper network.
_PRETRAINING = re.compile(
    r"(mask_token|decoder\w*|(\w+_)?head|fc|classifier|project(or|ion)\w*|predictor|prototypes)(\..*)?"
)


def match_backbone(
    candidates: list[CandidateState], matched: Callable[[list[CandidateState]], Match]
) -> Match | None:
    """Return what `matched` finds once a head of zeros, which no probe reads, completes the weights."""
    own = [candidate for candidate in candidates if not candidate.loose_head]
    # As they are first, since a backbone's own layers may have such names, as ConvNeXt's head.norm has.
    return _completed(matched(own), matched) or _completed(matched(list(map(_without_heads, own))), matched)


def _completed(match: Match, matched: Callable[[list[CandidateState]], Match]) -> Match | None:
    if match.fits:
        return match
    for found in match.near_misses:
        if found.lacks_head and not found.differences.unexpected:
            shapes = found.architecture.shapes(found.classes, found.size)
            head = {key: torch.zeros(shapes[key]) for key in found.differences.missing}
            whole = found.candidate.with_note("The weights have no head.", found.candidate.state | head)
            if (match := matched([whole])).fits:
                return match
    return None


def _without_heads(candidate: CandidateState) -> CandidateState:
    if not (spare := [key for key in candidate.state if _PRETRAINING.fullmatch(key)]):
        return candidate
    kept = {key: tensor for key, tensor in candidate.state.items() if key not in spare}
    return candidate.with_note(f"Set aside {some_of(spare, 3)}.", kept) if kept else candidate
