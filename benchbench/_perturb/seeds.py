"""The seed of each image's perturbation."""

import hashlib
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted

import numpy as np


def seed_for(seed: int, image: str, condition: str) -> int:
    """Return a 63-bit seed for one image under one condition. It is the same in every process and release."""
    return seeds_for(seed, [image], condition)[0]


def seeds_for(seed: int, images: Sequence[str], condition: str) -> list[int]:
    """Return each image's seed under one condition: a hash of the JSON list [seed, image, condition]."""
    # JSON keeps the fields apart, and escapes file names that are not valid Unicode.
    opening = hashlib.blake2b(f"[{int(seed)}, ".encode(), digest_size=8)
    closing = f", {quoted(condition)}]"
    digests = []
    for image in images:
        hashed = opening.copy()
        hashed.update((quoted(image) + closing).encode())
        digests.append(hashed.digest())
    seeds: list[int] = (np.frombuffer(b"".join(digests), ">u8") >> 1).tolist()
    return seeds
