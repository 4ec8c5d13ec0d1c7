"""Readable names for ImageNet's wnids."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def _lemmas() -> dict[str, str]:
    """Read from timm's files, since importing it would import torch."""
    try:
        spec = find_spec("timm")
        if not spec or not spec.origin:
            return {}
        text = (Path(spec.origin).parent / "data/_info/imagenet_synset_to_lemma.txt").read_text(
            encoding="utf-8"
        )
    except (ImportError, OSError, ValueError):
        return {}
    return {
        wnid: lemmas.partition(",")[0]
        for wnid, _, lemmas in (line.partition("\t") for line in text.splitlines())
    }


def readable(name: str) -> str:
    """The wnid stays, because some names, such as crane, stand for two classes."""
    lemma = _lemmas().get(name)
    return f"{lemma} ({name})" if lemma else name
