"""Hashes of a state dict's keys and shapes that ignore the class count and input size."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from benchbench._models.identify.architecture import Shapes

# These keys may be absent or extra, because training scripts differ in which they save: counters, tables that
# the network computes for itself, and heads used only in training.
SPARE_KEY = re.compile(
    r"(.*\.)?(num_batches_tracked|relative_position_index|relative_coords_table|attn_mask|attention_bias_idxs"
    r"|total_ops|total_params)|(AuxLogits|aux1|aux2)\..*"
)
_MODULUS = 2**64


@dataclass(frozen=True)
class Signature:
    """A short summary of an architecture's keys and shapes.

    Signatures are stored in index.json, so rebuild that after changing how they are computed.
    """

    total: int
    """The sum of the hashes of the keys and shapes outside the head. A sum lets single keys be subtracted."""
    head: tuple[str, ...]
    """The keys whose shape depends on the number of classes."""
    sized: tuple[str, ...]
    """Patterns that match the keys whose shape depends on the input size."""
    pins_size: bool
    """Whether the shapes reveal the input size. Swin's change only for very small inputs."""
    sketch: int
    """A SimHash, so that architectures that differ in few keys differ in few of its bits."""


def pattern_of(key: str) -> str:
    """Return a key with each number replaced by #."""
    return re.sub(r"\d+", "#", key)


class HashedShapes:
    """The hashes of one state dict's keys and shapes, to compare with many signatures."""

    def __init__(self, shapes: Shapes) -> None:
        self._names: dict[str, int] = {}
        self._shapes: dict[str, int] = {}
        self._keys_by_pattern: dict[str, list[str]] = defaultdict(list)
        digests = []
        for key, shape in shapes.items():
            if SPARE_KEY.fullmatch(key):
                continue
            # Pooling moves a ViT's last norm, and a linear layer may be saved as a 1 x 1 convolution.
            name, sides = re.sub(r"^fc_norm\.", "norm.", key), [side for side in shape if side != 1]
            pair = [hashlib.sha256(text.encode()).digest() for text in (name, f"{name} {sides}")]
            self._names[key], self._shapes[key] = (int.from_bytes(digest[:8]) for digest in pair)
            self._keys_by_pattern[pattern_of(key)].append(key)
            digests += pair
        self._sum = sum(self._names.values()) + sum(self._shapes.values())
        bits = np.unpackbits(np.frombuffer(b"".join(digests), np.uint8)).reshape(-1, 256)
        self.sketch = int.from_bytes(np.packbits(2 * bits.sum(0) > len(bits)).tobytes())

    def total(self, head: tuple[str, ...], sized: tuple[str, ...]) -> int:
        """Return the sum of the hashes, without the `head` keys and the shapes of the `sized` keys."""
        total = self._sum - sum(self._names.get(key, 0) + self._shapes.get(key, 0) for key in head)
        for pattern in sized:
            total -= sum(
                self._shapes[key] for key in self._keys_by_pattern.get(pattern, ()) if key not in head
            )
        return total % _MODULUS

    def matches(self, signature: Signature) -> bool:
        """Return whether the keys and shapes have this signature, with or without a head."""
        return self.total(signature.head, signature.sized) == signature.total

    def distance(self, signature: Signature) -> int:
        """Return a rough measure of how many keys differ from the signature's."""
        return (self.sketch ^ signature.sketch).bit_count()
