"""A saved state dict's keys, freed from wrappers, training state and normalisers to fit a network."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import counted, some_of
from benchbench._models.checkpoint.key_layouts import KeyLayout, translated, with_plain_weights
from benchbench._models.preprocessing import Normalisation

State = dict[str, Tensor]

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# These keys are step counters, GroupDRO's group weights, and Lightning's losses and metrics.
BOOKKEEPING = re.compile(
    r"(.*\.)?(n_averaged|initted|steps?|update_count)|q|(\w*_)?(criterion|loss(_fn|_func)?|acc(uracy)?|metrics?)\..*"
)
TRAINING_STATE = re.compile(r"optim|scheduler|scaler|rng|^(loops|message_hub|amp|opt)$", re.IGNORECASE)
_LOOSE_HEAD = re.compile(r"(\w*(head|classifier|fc|linear)\w*)(\.\w+)*\.(weight|bias)")
_MEAN = re.compile(r"(?P<stem>(.*[._])?)(?<!running_)(?P<word>mean|mu)", re.DOTALL)


def without_wrappers(key: str) -> str:
    """Return the key without segments such as `module.` and `_orig_mod.`."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def unwrapped(keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its form without wrapper segments, and without the prefix that all keys share."""
    paths = {key: without_wrappers(key).split(".") for key in keys}
    columns = zip(*(path[:-1] for path in paths.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
    originals: dict[str, str] = {}
    for key, path in paths.items():
        if (first := originals.setdefault(".".join(path[shared:]), key)) != key:
            raise BenchbenchError(
                f"The keys {first} and {key} are the same once their wrappers are removed, so either could "
                "be meant. Save one network's state dict alone."
            )
    return {key: short for short, key in originals.items()}


def normalisations(values: Mapping[str, Any]) -> dict[tuple[str, str], Normalisation]:
    """Find pairs such as normalize.mean and normalize.std, and map their keys to values on the 0..1 scale."""
    found = {}
    for key, value in values.items():
        if not (match := _MEAN.fullmatch(key)):
            continue
        partner = match["stem"] + ("std" if match["word"] == "mean" else "sigma")
        mean, std = _channels(value), _channels(values.get(partner))
        if mean and std and min(std) > 0 and min(mean) >= 0:
            scale = 255 if max(mean) > 1 else 1
            # Seven digits undo float32's rounding, so that 0.485 is 0.485 however it was saved.
            found[key, partner] = {
                name: tuple(float(f"{channel / scale:.7g}") for channel in channels)
                for name, channels in (("mean", mean), ("std", std))
            }
    return found


def normaliser_tensors(state: State) -> State:
    """Return the tensors of a state dict that hold an input mean or std."""
    return {key: state[key] for pair in normalisations(state) for key in pair}


def unit_channels(value: Any, name: str) -> tuple[float, ...] | None:
    """Return a lone mean or std as three numbers in 0..1, or None if it is not one. `name` says which."""
    channels = _channels(value)
    is_valid = (
        channels and max(channels) <= 1 and (min(channels) > 0 or (name == "mean" and min(channels) == 0))
    )
    return tuple(channels) if channels and is_valid else None


def _channels(value: Any) -> list[float] | None:
    if isinstance(value, Tensor):
        # A lone number counts only if it is shaped to broadcast over an image.
        is_per_channel = value.numel() == 3 or (value.numel() == 1 and value.dim() >= 3)
        return _channels(value.flatten().tolist()) if is_per_channel and not value.is_meta else None
    if not (isinstance(value, list | tuple) and len(value) in (1, 3)):
        return None
    if not all(isinstance(item, int | float) and abs(item) <= 255 and math.isfinite(item) for item in value):
        return None
    return [float(item) for item in value] * (3 // len(value))


def distinct_normalisations(found: Iterable[Normalisation]) -> list[Normalisation]:
    """Return the normalisations without repeats."""
    return list({(pair["mean"], pair["std"]): pair for pair in found}.values())


@dataclass(frozen=True)
class CandidateState:
    """One way to read a saved state dict, to be compared with an architecture."""

    state: State
    notes: list[str] = field(default_factory=list)
    """Sentences that tell the user what was changed from the file."""
    normalisation: Normalisation | None = None
    """The values of saved normaliser buffers, which were taken out of `state`."""
    layout: KeyLayout | None = None
    """The layout that the keys were converted from, if any."""
    loose_head: State = field(default_factory=dict)
    """A linear layer saved under keys of its own, taken out of `state` to become the head."""

    @property
    def reshapes(self) -> bool:
        """Whether axes of length 1 must be ignored when shapes are compared."""
        return bool(self.layout and self.layout.reshapes)

    def with_note(self, note: str, state: State) -> "CandidateState":
        """Return a copy with a new state dict, and a note that says what changed."""
        return replace(self, state=state, notes=[*self.notes, note])


def candidate_states(state: State, file: Path) -> list[CandidateState]:
    """Return the ways to read a saved state dict, starting with the one that changes least."""
    plain = _unwrapped(_without_normaliser(_without_bookkeeping(CandidateState(state)), file))
    if halves := {tensor.dtype for tensor in state.values()} & {torch.float16, torch.bfloat16}:
        names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in halves))
        plain = plain.with_note(f"Converted {names} weights to float32.", plain.state)
    found = [plain]
    # The saved form stays a candidate, because the user's own network may be reparametrised in the same way.
    computed, applied = with_plain_weights(plain.state)
    if applied:
        plain = plain.with_note(
            f"Computed the plain weights from those of {' and '.join(applied)}.", computed
        )
        found.append(plain)
    if single := _without_second_names(plain):
        found.append(plain := single)
    found += _translations(plain)
    if parted := _with_loose_head(plain):
        found += [parted, *_translations(parted)]
    return found


def _without_bookkeeping(candidate: CandidateState) -> CandidateState:
    if not (extra := [key for key in candidate.state if BOOKKEEPING.fullmatch(key)]):
        return candidate
    kept = {key: tensor for key, tensor in candidate.state.items() if key not in extra}
    return candidate.with_note(
        f"Left out {counted(len(extra), 'key')} used only in training ({some_of(extra, 3)}).", kept
    )


def _without_normaliser(candidate: CandidateState, file: Path) -> CandidateState:
    if not (pairs := normalisations(candidate.state)):
        return candidate
    keys = [key for pair in pairs for key in pair]
    if len(values := distinct_normalisations(pairs.values())) > 1:
        raise BenchbenchError(
            f"{file} saves several normalisers that differ ({some_of(keys)}). "
            f"Give the network that uses them with {option('arch', 'file.py:function')}."
        )
    kept = {key: tensor for key, tensor in candidate.state.items() if key not in keys}
    return replace(
        candidate.with_note(f"Found a normaliser in {some_of(keys, 2)}.", kept), normalisation=values[0]
    )


def _without_second_names(candidate: CandidateState) -> CandidateState | None:
    """Drop a part that only repeats all the others, as DomainBed's Sequential of body and head does."""
    state = candidate.state
    for prefix, count in Counter(key.partition(".")[0] for key in state).items():
        if 2 * count != len(state):
            continue
        kept = {key: tensor for key, tensor in state.items() if key.partition(".")[0] != prefix}
        repeats = (tensor for key, tensor in state.items() if key not in kept)
        if all(map(torch.equal, kept.values(), repeats)):
            return _unwrapped(
                candidate.with_note(f"Left out {prefix}, which repeats the other weights.", kept)
            )
    return None


def _unwrapped(candidate: CandidateState) -> CandidateState:
    names = unwrapped(candidate.state)
    if not (changed := next((key for key, short in names.items() if key != short), None)):
        return candidate
    state = {names[key]: tensor for key, tensor in candidate.state.items()}
    return candidate.with_note(f"Removed wrapper prefixes, so {changed} became {names[changed]}.", state)


def _translations(candidate: CandidateState) -> list[CandidateState]:
    if not (found := translated(candidate.state)):
        return []
    state, layout = found
    return [
        replace(
            candidate.with_note(f"Converted the keys from the {layout.name} layout.", state), layout=layout
        )
    ]


def _with_loose_head(candidate: CandidateState) -> CandidateState | None:
    """Separate a head that fine-tuning added: head.fc.* beside backbone.*, or a Linear after a Dropout."""
    head = {key: tensor for key, tensor in candidate.state.items() if _LOOSE_HEAD.fullmatch(key)}
    layers = {key.rpartition(".")[0] for key in head}
    if len(layers) != 1 or (weight := head.get(f"{layers.pop()}.weight")) is None or weight.dim() != 2:
        return None
    body = {key: tensor for key, tensor in candidate.state.items() if key not in head}
    return _unwrapped(replace(candidate, state=body, loose_head=head))
