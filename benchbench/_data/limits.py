"""Limits on the size of input, set far above real use. docs/data.md states them."""

MAX_IMAGE_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 256_000_000
MAX_MEMBERS = 20_000_000
MAX_HELD_BYTES = 512_000_000
MAX_EXPANSION = 100
"""A compressed tar may grow to this many times its size, and by FREE_EXPANSION_BYTES more."""
FREE_EXPANSION_BYTES = 256_000_000
MAX_PICKLE_BYTES = 128_000_000
