"""WebDataset's way of labelling: 001.cls beside 001.jpg."""

from benchbench._data.entries import joined

_SUFFIXES = (".cls", ".class")


def is_sidecar(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def sample_key(folder: str, name: str) -> str:
    """Up to the last dot, since ImageNet-A's names hold several."""
    return joined(folder, name.rpartition(".")[0])


def sidecar_label(content: bytes) -> str:
    return content[:200].decode("utf-8-sig", "replace").strip()
