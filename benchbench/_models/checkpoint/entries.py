"""The state dicts in a checkpoint, and the choice of the one to evaluate."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError, option
from benchbench._core.text import some_of
from benchbench._models.checkpoint.keys import BOOKKEEPING, TRAINING_STATE, State, normaliser_tensors
from benchbench._models.checkpoint.torch_files import ModuleWeights
from benchbench._options import Weights

_AVERAGED = re.compile(r"(?<![a-zA-Z])(ema|swa|avg)(?![a-z])|EMA|SWA|Ema(?![a-z])|[Aa]veraged?|shadow")
# These are the keys under which scripts usually save weights, in order of preference.
_USUAL_NAMES = ("", "state_dict", "model", "model_state_dict", "model_state", "net", "network", "best")
_MAX_ENTRY_DEPTH = 5
_MAX_PREFIX_DEPTH = 4
# A state dict under this share of the largest one's size is not a network, but a loss or the like.
_ACCESSORY_SHARE = 0.05


@dataclass(frozen=True)
class CheckpointEntry:
    """One state dict inside a checkpoint. --entry chooses one by its `name`."""

    path: tuple[str, ...]
    """The keys that lead to the state dict, followed by any key prefix that sets it apart from its copies."""
    state: State
    weights: Weights
    module_class: str | None = None
    """The module's class, if the weights were read out of a whole pickled module."""

    @property
    def name(self) -> str:
        """The dotted path, which is empty if the checkpoint is a bare state dict."""
        return ".".join(self.path)

    @property
    def size(self) -> int:
        """The number of values in its tensors."""
        return sum(tensor.numel() for tensor in self.state.values())


@dataclass(frozen=True)
class EntryChoice:
    """The chosen entry, with the other kind of weights (raw or EMA) if the file has it."""

    entry: CheckpointEntry
    other_weights: Weights | None
    assumptions: list[str] = field(default_factory=list)


def find_entries(content: Any) -> list[CheckpointEntry]:
    """Return every state dict nested in `content`, except those of optimisers and other training state."""
    entries = list(_walk(content, (), set()))
    if isinstance(content, dict):
        # Lightning's averaging and mmengine both put the average where the raw weights usually are.
        mmengine = "meta" in content and any(
            "steps" in item.state for item in entries if item.name == "ema_state_dict"
        )
        raw = "ema_state_dict" if mmengine else "current_model_state"
        if any(entry.name == raw for entry in entries):
            swapped: dict[str, Weights] = {raw: "raw", "state_dict": "ema"}
            entries = [replace(entry, weights=swapped.get(entry.name, entry.weights)) for entry in entries]
    return entries


def _walk(content: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[CheckpointEntry]:
    if not isinstance(content, dict | list) or len(path) > _MAX_ENTRY_DEPTH or id(content) in seen:
        return
    seen.add(id(content))
    items = content if isinstance(content, dict) else dict(enumerate(content))
    state = {key: value for key, value in items.items() if isinstance(key, str) and isinstance(value, Tensor)}
    if any(tensor.dim() >= 2 for tensor in state.values()) or (not path and 0 < len(state) == len(items)):
        module_class = content.class_name if isinstance(content, ModuleWeights) else None
        yield CheckpointEntry(path, state, _kind(path, state), module_class)
    for key, value in items.items():
        if isinstance(value, dict | list) and not TRAINING_STATE.search(str(key)):
            yield from _walk(value, (*path, str(key)), seen)


def _kind(path: tuple[str, ...], state: State) -> Weights:
    return "ema" if any(map(_AVERAGED.search, path)) or "n_averaged" in state else "raw"


def split_copies(entry: CheckpointEntry) -> list[CheckpointEntry]:
    """Split a state dict that holds one network several times, such as under `model.` and `model_ema.`."""
    shared = normaliser_tensors(entry.state)
    keys = [key for key in entry.state if key not in shared and not BOOKKEEPING.fullmatch(key)]
    under: dict[str, set[tuple[str, torch.Size]]] = defaultdict(set)
    for key in keys:
        parts = key.split(".")
        for depth in range(1, min(_MAX_PREFIX_DEPTH + 1, len(parts))):
            under[".".join(parts[:depth])].add((".".join(parts[depth:]), entry.state[key].shape))
    alike: dict[frozenset[tuple[str, torch.Size]], list[str]] = defaultdict(list)
    for prefix, layout in under.items():
        alike[frozenset(layout)].append(prefix)
    for common, prefixes in alike.items():
        if len(prefixes) > 1 and len(common) * len(prefixes) == len(keys):
            return [_under(entry, prefix, shared) for prefix in prefixes]
    return [entry]


def _under(entry: CheckpointEntry, prefix: str, shared: State) -> CheckpointEntry:
    state = {key: tensor for key, tensor in entry.state.items() if key.startswith(f"{prefix}.")}
    weights = "ema" if _AVERAGED.search(prefix) else entry.weights
    return replace(entry, path=(*entry.path, *prefix.split(".")), state=state | shared, weights=weights)


def choose_entry(
    entries: list[CheckpointEntry], file: Path, weights: Weights | None, name: str | None
) -> EntryChoice:
    """Choose the entry that --entry and --weights ask for, or else raw weights under a usual key."""
    largest = max(entry.size for entry in entries)
    networks = [entry for entry in entries if entry.size >= _ACCESSORY_SHARE * largest]
    kinds = {entry.weights for entry in networks}
    if name is not None:
        pool = [_named(entries, name, file)]
        kinds.add(pool[0].weights)
    else:
        wanted = weights or ("raw" if "raw" in kinds else "ema")
        pool = _without_repeats([entry for entry in networks if entry.weights == wanted])
    if not pool or pool[0].weights != (weights or pool[0].weights):
        raise BenchbenchError(
            f"{file} has no {weights} weights{f' under {name}' if name else ''}. Leave {option('weights')} "
            "out."
        )
    other = next(iter(kinds - {pool[0].weights}), None)
    if len(pool) == 1:
        return EntryChoice(pool[0], other)
    first, second, *_ = pool = sorted(pool, key=_preference)
    if _preference(first) == _preference(second) or _preference(first) == len(_USUAL_NAMES):
        raise BenchbenchError(
            f"{file} holds several networks: {some_of(entry.name for entry in pool)}. Choose one with "
            f"{option('entry')}."
        )
    others = some_of(entry.name for entry in pool[1:])
    return EntryChoice(
        first,
        other,
        [f"Assumed the weights under '{first.name}', not {others}. Set {option('entry')} to change it."],
    )


def _preference(entry: CheckpointEntry) -> int:
    """Rank an entry by the least usual word in its path. Lower is better."""
    words = [word for word in entry.path if word != "module"] or [""]
    return max(_USUAL_NAMES.index(word) if word in _USUAL_NAMES else len(_USUAL_NAMES) for word in words)


def _without_repeats(entries: list[CheckpointEntry]) -> list[CheckpointEntry]:
    """Drop entries with equal weights, keeping a state dict over a pickled module, which needs --trust."""
    kept: list[CheckpointEntry] = []
    for entry in sorted(entries, key=lambda entry: (entry.module_class is not None, _preference(entry))):
        if not any(_equal(entry.state, other.state) for other in kept):
            kept.append(entry)
    return kept


def _equal(ours: State, theirs: State) -> bool:
    return len(ours) == len(theirs) and all(
        one.dtype == other.dtype and torch.equal(one, other)
        for one, other in zip(ours.values(), theirs.values(), strict=True)
    )


def _named(entries: list[CheckpointEntry], name: str, file: Path) -> CheckpointEntry:
    for entry in sorted(entries, key=lambda entry: -len(entry.path)):
        if entry.name == name:
            return entry
        if not entry.path or name.startswith(f"{entry.name}."):
            shared = normaliser_tensors(entry.state)
            inner = _under(entry, name.removeprefix(f"{entry.name}."), shared)
            if len(inner.state) > len(shared):
                return inner
    names = some_of(entry.name for entry in entries if entry.name)
    others = f", or one of {names}" if names else ""
    raise BenchbenchError(
        f"{file} has no weights under '{name}'. Give {option('entry')} a prefix of its keys{others}."
    )
