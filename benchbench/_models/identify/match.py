"""The search for architectures that fit a state dict. A recorded name is tried before all others."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benchbench._architectures.design import without_additions
from benchbench._benchmarks.geometry import STANDARD_SIZE
from benchbench._core.sizes import Size, equal_side
from benchbench._models.checkpoint.keys import CandidateState
from benchbench._models.checkpoint.metadata import CheckpointMetadata
from benchbench._models.checkpoint.strict_loading import Shapes, shapes_of
from benchbench._models.identify.architecture import CAFFE_STYLE, TORCHVISION, Architecture
from benchbench._models.identify.fit import Fit, fit
from benchbench._models.identify.index import (
    HashedShapes,
    Signature,
    indexed,
    measured,
    signature_of,
    unindexed,
)

_MAX_PATCH_SIZE = 32
_NEAREST_TO_BUILD = 8
# Hand-written networks mostly resemble these. They are always compared, because a signature's sketch is too
# coarse to rank distant architectures.
_COMMON_ARCHITECTURES = ("resnet18", "resnet50", "vit_tiny_patch16_224")
_STOCK_RESNET = re.compile(r"resnet\d+|resnext\d+_\d+x\d+d|wide_resnet\d+_2")
# A ResNet with ImageNet's head, or for images of this size or more, is taken to have kept its 7 x 7 stem.
_IMAGENET_CLASSES = 1000
_MIN_SIZE_FOR_STOCK_STEM = 128


_RESNET_STEM = "conv1.weight"
_FIRST_PROJECTION = "layer2.0.downsample.0.weight"
_STOCK_KERNEL, _SMALL_KERNEL = 7, 3
CIFAR_STEM: dict[str, Any] = {"conv1": (3, 1, 1), "maxpool": False}
# Stride, padding and pooling leave no trace in the weights, so each of these fits wherever CIFAR_STEM does.
_OTHER_SMALL_STEMS: tuple[dict[str, Any], ...] = (
    {"conv1": (3, 1, 1), "maxpool": True},
    {"conv1": (3, 2, 1), "maxpool": True},
    {"conv1": (3, 2, 1), "maxpool": False},
    {"conv1": (3, 1, 2), "maxpool": False},
)
# These fit wherever the stock 7 x 7 stem does.
_OTHER_STOCK_STEMS: tuple[dict[str, Any], ...] = (
    {"maxpool": False},
    {"conv1": (7, 1, 3), "maxpool": True},
    {"conv1": (7, 1, 3), "maxpool": False},
)


@dataclass(frozen=True)
class Match:
    """The architectures that fit a state dict, and how they were found."""

    fits: list[Fit]
    """The architectures that fit, the most usual first. The list is empty if nothing fits."""
    by: Literal["user", "metadata", "shapes"]
    near_misses: list[Fit] = field(default_factory=list)
    """The architectures that came close if nothing fits, nearest first."""


def match_named(architecture: Architecture, candidates: list[CandidateState], size: Size | None) -> Match:
    """Compare the weights with one named architecture."""
    signature, near_misses = signature_of(architecture), []
    for candidate in candidates:
        if (found := fit(architecture, signature, candidate, size)).is_exact:
            return Match([found], "user")
        near_misses.append(found)
    return Match([], "user", [min(near_misses, key=lambda found: len(found.differences))])


def match_any(candidates: list[CandidateState], recorded: CheckpointMetadata, size: Size | None) -> Match:
    """Try the architectures that the checkpoint names, and then search all of them by signature."""
    for architecture in recorded_architectures(recorded):
        try:
            named = match_named(architecture.without_default_pooling(), candidates, size)
        except Exception:  # The recorded arguments may be another version's.
            continue
        if named.fits:
            return replace(named, by="metadata")

    hashed = [(candidate, HashedShapes(shapes_of(candidate.state))) for candidate in candidates]
    tried = _by_signature(hashed, indexed(), recorded, size)
    if not any(found.is_exact or found.lacks_head for found in tried):
        tried += _with_edits(candidates, recorded, size)
    if not any(found.is_exact or found.lacks_head for found in tried):
        tried += _by_signature(hashed, dict(measured(unindexed())), recorded, size)
    if fits := [found for found in tried if found.is_exact]:
        fits = _recorded_names_first(most_usual_first(fits), recorded)
        return Match([fits[0], *_other_stems(fits[0], size), *fits[1:], *_hidden_variants(fits[0])], "shapes")
    return Match([], "shapes", sorted(tried or _nearest(hashed), key=lambda found: len(found.differences)))


def recorded_architectures(recorded: CheckpointMetadata) -> Iterator[Architecture]:
    """Yield the installed architectures that the checkpoint's metadata names."""
    for name in recorded.names:
        name = name.lower().removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
        prefixes = {"timm": [""], "torchvision": [TORCHVISION]}.get(recorded.library or "", ["", TORCHVISION])
        for prefix in prefixes:
            if (architecture := Architecture.named(prefix + name)).is_installed:
                yield architecture.without_unknown_tag().with_arguments(recorded.arguments)


def _with_edits(
    candidates: list[CandidateState], recorded: CheckpointMetadata, size: Size | None
) -> list[Fit]:
    """Try the library's architectures with common edits, such as a grey input or a 3 x 3 stem.

    The index holds unedited architectures only, so each edit is undone in the shapes before the look-up.
    """
    known = indexed()
    tried: list[Fit] = []
    for candidate in candidates:
        if candidate.loose_head and any(found.is_exact for found in tried):
            break
        for stock, options in _possible_edits(shapes_of(candidate.state)):
            tried += (
                new := _by_signature([(candidate, HashedShapes(stock))], known, recorded, size, options)
            )
            if any(found.is_exact for found in new):
                break
    return tried


def _possible_edits(shapes: Shapes) -> Iterator[tuple[Shapes, dict[str, Any]]]:
    """Yield the shapes before each edit that could have led to these, and the arguments that make the edit.

    A one-channel input needs no argument here, because `fit` finds it.
    """
    for coloured in (shapes, *_with_three_channels(shapes)):
        if coloured is not shapes:
            yield coloured, {}
        if (added := without_additions(coloured))[1]:
            yield added
        if has_small_stem(coloured):
            stock = (*coloured[_RESNET_STEM][:2], _STOCK_KERNEL, _STOCK_KERNEL)
            yield {**coloured, _RESNET_STEM: stock}, CIFAR_STEM
            if coloured.get(_FIRST_PROJECTION) == (32, 16, 1, 1):
                padded = {key: shape for key, shape in coloured.items() if ".downsample." not in key}
                yield padded, {"projection": True}


def has_small_stem(shapes: Shapes) -> bool:
    """Return whether a ResNet's first convolution is 3 x 3."""
    return shapes.get(_RESNET_STEM, ())[2:] == (_SMALL_KERNEL, _SMALL_KERNEL)


def _with_three_channels(shapes: Shapes) -> Iterator[Shapes]:
    """Yield the shapes with each convolution that could read a grey image widened to three channels.

    Depthwise convolutions look the same, and a file may list its keys in any order, so each is tried. So are
    those of one outer module together, since some stems have several branches.
    """
    grey = [key for key, shape in shapes.items() if len(shape) == 4 and shape[1] == 1]
    by_module = defaultdict(list)
    for key in grey:
        for depth in (1, 2):
            by_module[tuple(key.split(".")[:depth])].append(key)
    for keys in dict.fromkeys([*((key,) for key in grey), *map(tuple, by_module.values())]):
        yield {**shapes, **{key: (shapes[key][0], 3, *shapes[key][2:]) for key in keys}}


def _by_signature(
    hashed: list[tuple[CandidateState, HashedShapes]],
    known: Mapping[str, Signature],
    recorded: CheckpointMetadata,
    size: Size | None,
    options: Mapping[str, Any] | None = None,
) -> list[Fit]:
    tried: list[Fit] = []
    for candidate, keys in hashed:
        if candidate.loose_head and any(found.is_exact for found in tried):
            break
        matching = {signature for signature in set(known.values()) if keys.matches(signature)}
        for name in (name for name, signature in known.items() if signature in matching):
            architecture = Architecture.named(name).with_arguments(options or {})
            if any(_rules_out(found, architecture) for found in tried):
                continue
            if recorded.family and name.startswith(recorded.family):
                architecture = architecture.with_arguments(recorded.arguments)
            tried += _fit_if_it_builds(architecture, known[name], candidate, size)
    return tried


def _rules_out(found: Fit, other: Architecture) -> bool:
    """Return whether `other` is a fitted architecture at a clearly different size, so need not be built."""
    size = found.size or found.architecture.default_size
    is_same_family = without_size(str(other)) == without_size(str(found.architecture))
    is_far = abs(equal_side(other.default_size) - equal_side(size)) >= _MAX_PATCH_SIZE
    return found.is_exact and found.signature.pins_size and is_same_family and is_far


def _fit_if_it_builds(
    architecture: Architecture, signature: Signature, candidate: CandidateState, size: Size | None
) -> list[Fit]:
    try:
        return [fit(architecture, signature, candidate, size)]
    except Exception:  # A model's constructor may raise any exception.
        return []


def without_size(name: str) -> str:
    """Return a name without its trailing input size, such as _224."""
    return re.sub(r"_\d{3,4}$", "", name)


def most_usual_first(fits: Iterable[Fit]) -> list[Fit]:
    """Sort fits by how likely it is that the user trained each, and drop repeats.

    The 224 px ViT built for 384 px is the same network as the 384 px ViT.
    """
    kept, seen = [], set()
    for found in sorted(fits, key=_how_usual):
        family = found.architecture.library, without_size(found.architecture.name)
        if found.size is None or family not in seen:
            kept.append(found)
        seen.add(family)
    return kept


def _how_usual(found: Fit) -> tuple[int, bool, bool, bool, bool, bool, int, str]:
    """Return a sort key that puts the architecture that the user most likely trained first."""
    architecture = found.architecture
    return (
        len(architecture.arguments) + (found.size is not None),
        # Converted keys win, because DeiT III's unconverted files also fit a rarer timm network.
        found.candidate.layout is None,
        architecture.library != "timm",
        not architecture.has_released_weights,
        architecture.default_size != STANDARD_SIZE,
        # These layers were published on DeiT. ViT has the same keys, but another normalisation.
        bool(architecture.arguments.keys() & {"overlap", "conv_ffn"}) and "deit" not in architecture.name,
        len(architecture.name),
        architecture.name,
    )


def _recorded_names_first(fits: list[Fit], recorded: CheckpointMetadata) -> list[Fit]:
    """Put first the architectures whose name starts with a recorded one, such as vit_base_patch16 or deit."""
    starts = tuple(re.sub(r"\W", "_", name.lower()) for name in recorded.names)
    return sorted(fits, key=lambda found: not found.architecture.name.startswith(starts))


def _other_stems(usual: Fit, size: Size | None) -> Iterator[Fit]:
    """Yield a ResNet with each other stride and pooling that its stem may have had in training."""
    architecture = usual.architecture
    stems: Iterable[Mapping[str, Any]] = ()
    if CIFAR_STEM.items() <= architecture.arguments.items():
        stems = _OTHER_SMALL_STEMS
    elif _STOCK_RESNET.fullmatch(architecture.name) and usual.classes < _IMAGENET_CLASSES:
        stems = _OTHER_STOCK_STEMS if size is None or equal_side(size) < _MIN_SIZE_FOR_STOCK_STEM else ()
    return (replace(usual, architecture=architecture.with_arguments(stem)) for stem in stems)


def _hidden_variants(usual: Fit) -> Iterator[Fit]:
    """Yield common variants that no library names, and that have the same keys and shapes."""
    architecture, keys = usual.architecture, usual.candidate.state
    variants: list[dict[str, object]] = []
    if architecture.library == "timm" and re.match(
        r"(vit|deit)_(tiny|small|base|large)_patch", architecture.name
    ):
        if "_small_" in architecture.name:
            variants.append({"num_heads": 12})
        if "norm.weight" in keys and "cls_token" in keys:
            variants.append({"global_pool": "avg", "fc_norm": False})
    if re.fullmatch(r"resnet(50|101|152)", architecture.name):
        variants.append({CAFFE_STYLE: True})
    return (replace(usual, architecture=architecture.with_arguments(variant)) for variant in variants)


def _nearest(hashed: list[tuple[CandidateState, HashedShapes]]) -> Iterable[Fit]:
    shortest: dict[Signature, str] = {}
    for name, signature in sorted(indexed().items(), key=lambda item: len(item[0])):
        shortest.setdefault(signature, name)

    def closest_candidate(signature: Signature) -> tuple[CandidateState, HashedShapes]:
        return min(hashed, key=lambda pair: pair[1].distance(signature))

    near = sorted(shortest, key=lambda signature: closest_candidate(signature)[1].distance(signature))
    common = [signature for signature, name in shortest.items() if name in _COMMON_ARCHITECTURES]
    for signature in dict.fromkeys([*near[:_NEAREST_TO_BUILD], *common]):
        architecture = Architecture.named(shortest[signature])
        yield from _fit_if_it_builds(architecture, signature, closest_candidate(signature)[0], None)
