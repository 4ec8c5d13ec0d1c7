"""Limits on the size of input, set far above real use."""

MAX_IMAGE_PIXELS = 150_000_000
"""It holds for a file, and again once the image is resized."""
MAX_IMAGE_BYTES = 256_000_000
MAX_MEMBERS = 20_000_000
MAX_HELD_BYTES = 512_000_000
"""How much of a tar is looked at without the cache."""
MAX_EXPANSION = 100
"""A compressed tar may grow to this many times its size, and by FREE_EXPANSION_BYTES more."""
FREE_EXPANSION_BYTES = 256_000_000
MAX_PICKLE_BYTES = 256_000_000
