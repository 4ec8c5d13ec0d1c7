"""Comparison of the class descriptions that a table records with ImageNet's own."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from benchbench._manifests import imagenet_indices


def describe_in_order(names: Sequence[str], wnids: Sequence[str]) -> bool:
    """Return whether the names describe these classes, in this order.

    Popular lists reword some classes, so most names must fit, and none may have taken another's place.
    """
    meanings = [_classes_called(name) for name in names]
    unconfirmed = {
        wnid: meaning for wnid, meaning in zip(wnids, meanings, strict=True) if wnid not in meaning
    }
    is_displaced = any(meaning and meaning <= unconfirmed.keys() for meaning in unconfirmed.values())
    return 2 * len(unconfirmed) < len(wnids) and not is_displaced


def are_unknown(names: Sequence[str]) -> bool:
    """Return whether most names describe no ImageNet class, as in a translation."""
    return 2 * sum(bool(_classes_called(name)) for name in names) < len(names)


def _classes_called(name: str) -> set[str]:
    return _wnids_by_name().get(_letters(name), set())


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def imagenet_descriptions() -> dict[str, str]:
    """Return WordNet's description of each ImageNet class, by wnid."""
    # From timm's file, since importing timm would import torch.
    timm = find_spec("timm")
    file = Path(str(timm and timm.origin)).parent / "data/_info/imagenet_synset_to_lemma.txt"
    rows = (line.partition("\t") for line in file.read_text(encoding="utf-8").splitlines())
    return {wnid: description for wnid, _, description in rows if wnid in imagenet_indices()}


@cache
def _wnids_by_name() -> dict[str, set[str]]:
    """Return the classes behind each WordNet description and each of its synonyms."""
    wnids: dict[str, set[str]] = {}
    for wnid, description in imagenet_descriptions().items():
        for name in (description, *description.split(",")):
            wnids.setdefault(_letters(name), set()).add(wnid)
    return wnids


@cache
def _imagenet_names() -> dict[str, str]:
    names = {wnid: text.partition(",")[0] for wnid, text in imagenet_descriptions().items()}
    # A crane is both a bird and a machine.
    uses = Counter(names.values())
    return {wnid: name if uses[name] == 1 else f"{name} ({wnid})" for wnid, name in names.items()}


def class_name(name: str) -> str:
    """Return what people call a class, which for ImageNet's is a word and not its wnid."""
    return _imagenet_names().get(name, name)
