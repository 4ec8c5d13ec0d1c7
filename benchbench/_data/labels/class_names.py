"""The ways to write a class: as a number, as a wnid, or by ImageNet's description of it."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from benchbench._manifests import imagenet_indices

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,9})(?:[.,]0{1,2}|\.0{4,})?")
_EXPONENT_FORM = re.compile(r"[0-9](\.[0-9]+)?[eE]\+0[0-8]")
_WNID = re.compile(r"n[0-9]{8}", re.IGNORECASE)


def whole_number(text: str) -> int | None:
    """Return the integer that a text spells, or None. It may be written 65, 65.0 or 6.5e+01."""
    if _EXPONENT_FORM.fullmatch(text):
        return int(float(text)) if float(text).is_integer() else None
    found = _WHOLE_NUMBER.fullmatch(text)
    return int(found[1]) if found else None


def is_wnid(name: str) -> bool:
    """Return whether the name is a WordNet id such as n01440764, by which ImageNet names its classes."""
    return bool(_WNID.fullmatch(name))


def leading_wnid(text: str) -> str | None:
    """Return the wnid at the start of a text such as "n01440764 tench", if there is one."""
    return text[:9].lower() if is_wnid(text[:9]) and re.match(r"$|[\s,;:|]", text[9:10]) else None


def imagenet_descriptions() -> dict[str, str]:
    """Return WordNet's description of each ImageNet class, by wnid."""
    # From timm's file, since importing timm would import torch.
    timm = find_spec("timm")
    file = Path(str(timm and timm.origin)).parent / "data/_info/imagenet_synset_to_lemma.txt"
    rows = (line.partition("\t") for line in file.read_text(encoding="utf-8").splitlines())
    return {wnid: description for wnid, _, description in rows if wnid in imagenet_indices()}


def class_name(name: str) -> str:
    """Return what people call a class, which for ImageNet's is a word and not its wnid."""
    return _imagenet_names().get(name, name)


@cache
def _imagenet_names() -> dict[str, str]:
    names = {wnid: text.partition(",")[0] for wnid, text in imagenet_descriptions().items()}
    # A crane is both a bird and a machine.
    uses = Counter(names.values())
    return {wnid: name if uses[name] == 1 else f"{name} ({wnid})" for wnid, name in names.items()}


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


@cache
def _wnids_by_name() -> dict[str, set[str]]:
    """Return the classes behind each WordNet description and each of its synonyms."""
    wnids: dict[str, set[str]] = {}
    for wnid, description in imagenet_descriptions().items():
        for name in (description, *description.split(",")):
            wnids.setdefault(_letters(name), set()).add(wnid)
    return wnids


def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())
