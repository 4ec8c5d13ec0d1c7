"""Candidate forms of a saved state dict, whose keys a timm or torchvision network may accept.

Wrappers and training state are removed, and the keys of the authors' own code are renamed. No value is
resampled.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from benchbench._core.errors import BenchbenchError
from benchbench._core.text import counted, some_of
from benchbench._models.checkpoint.keys import BOOKKEEPING, State, distinct, normalisations, unwrapped
from benchbench._models.checkpoint.reparametrisations import with_plain_weights
from benchbench._models.preprocessing import Normalisation

_Rename = tuple[str, str | Callable[[re.Match[str]], str]]
_MAE_PROBE_EPSILON = 1e-6


@dataclass(frozen=True)
class KeyLayout:
    """The rules for renaming the keys of one code base to those of timm or torchvision."""

    name: str
    marker: str
    """A pattern that matches some key in this layout, and none in the library's."""
    renames: tuple[_Rename, ...]
    reshapes: bool = False
    """Whether the library stores some tensors with more or fewer axes of length 1."""


def _counted(template: str, shift: int) -> Callable[[re.Match[str]], str]:
    return lambda match: template.format(int(match[1]) + shift)


_LAYOUTS = (
    KeyLayout(
        "official Swin",
        r"layers\.0\.downsample\.reduction\.weight",
        ((r"^layers\.(\d)\.downsample", _counted("layers.{}.downsample", 1)), (r"^head\.(?!fc)", "head.fc.")),
    ),
    KeyLayout(
        "official PVTv2",
        r"block1\.0\.mlp\.dwconv\.dwconv\.weight",
        (
            (r"^patch_embed1\.", "patch_embed."),
            (r"^patch_embed(\d)\.", _counted("stages.{}.downsample.", -1)),
            (r"^block(\d)\.", _counted("stages.{}.blocks.", -1)),
            (r"^norm(\d)\.", _counted("stages.{}.norm.", -1)),
            (r"dwconv\.dwconv", "dwconv"),
        ),
    ),
    KeyLayout(
        "official PiT",
        r"pools\.0\.conv\.weight",
        ((r"^pools\.(\d)\.", _counted("transformers.{}.pool.", 1)),),
    ),
    KeyLayout(
        "official ConvNeXt",
        r"stages\.0\.0\.pwconv1\.weight",
        (
            (r"^stages\.(\d)\.(\d+)\.", r"stages.\1.blocks.\2."),
            (r"^downsample_layers\.0\.", "stem."),
            (r"^downsample_layers\.(\d)\.", r"stages.\1.downsample."),
            (r"\.dwconv\.", ".conv_dw."),
            (r"\.pwconv(\d)\.", r".mlp.fc\1."),
            (r"\.grn\.gamma", ".mlp.grn.weight"),
            (r"\.grn\.beta", ".mlp.grn.bias"),
            (r"^head\.", "head.fc."),
            (r"^norm\.", "head.norm."),
        ),
        reshapes=True,
    ),
    KeyLayout("official DeiT III", r"blocks\.0\.gamma_1", ((r"\.gamma_([12])$", r".ls\1.gamma"),)),
    KeyLayout(
        "pytorch-cifar ResNet",
        r"layer2\.0\.shortcut\.0\.weight",
        ((r"\.shortcut\.", ".downsample."), (r"^linear\.", "fc.")),
    ),
    KeyLayout(
        "early torchvision DenseNet",
        r"features\.denseblock1\.denselayer1\.norm\.1\.weight",
        ((r"(denselayer\d+\.(norm|conv))\.([12])\.", r"\1\3."),),
    ),
    KeyLayout(
        "early torchvision ViT",
        r"encoder\.layers\.encoder_layer_0\.mlp\.linear_1\.weight",
        ((r"\.mlp\.linear_1\.", ".mlp.0."), (r"\.mlp\.linear_2\.", ".mlp.3.")),
    ),
)


def translated(state: State) -> tuple[State, KeyLayout] | None:
    """Return the state dict with the library's keys and its old layout, or None if that is unknown."""
    probe = {"head.0.running_var", "head.0.running_mean", "head.1.weight", "head.1.bias", "cls_token"}
    if probe <= set(state):
        return _fold_linear_probe(state)
    for layout in _LAYOUTS:
        if any(re.fullmatch(layout.marker, key) for key in state):
            renamed = {_rename(key, layout): tensor for key, tensor in state.items()}
            return (renamed, layout) if len(renamed) == len(state) else None
    return None


def _rename(key: str, layout: KeyLayout) -> str:
    for pattern, replacement in layout.renames:
        key = re.sub(pattern, replacement, key)
    return key


def _fold_linear_probe(state: State) -> tuple[State, KeyLayout] | None:
    """Merge MAE's linear probe, a BatchNorm without affine terms and a linear layer, into one layer."""
    parts = ("0.running_mean", "0.running_var", "1.weight", "1.bias")
    mean, variance, weight, bias = (state[f"head.{part}"].double() for part in parts)
    if weight.shape != (*bias.shape, *mean.shape) or mean.shape != variance.shape or weight.dim() != 2:
        return None
    weight = weight / (variance + _MAE_PROBE_EPSILON).sqrt()
    folded = {f"head.{part}" for part in (*parts, "0.num_batches_tracked")}
    rest = {key: tensor for key, tensor in state.items() if key not in folded}
    head = {"head.weight": weight.float(), "head.bias": (bias - weight @ mean).float()}
    return rest | head, KeyLayout("MAE linear-probe", "", ())


_LOOSE_HEAD = re.compile(r"(\w*(head|classifier|fc|linear)\w*)(\.\w+)*\.(weight|bias)")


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
    if len(values := distinct(pairs.values())) > 1:
        raise BenchbenchError(
            f"{file} saves several normalisers that differ ({some_of(keys)}). "
            "Give the network that uses them with --arch file.py:function."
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
