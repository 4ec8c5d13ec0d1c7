"""What a checkpoint may cost to open. Each limit is far above what training scripts write."""

PICKLE_BYTES = 2**30
"""Tensors that torch.save stores beside the pickle do not count."""
PICKLE_INSTRUCTIONS = 10_000_000
DEPTH = 100
TENSORS = 100_000
INFLATION = 100
"""How many times its own size a compressed checkpoint over FREE_BYTES may unpack to."""
FREE_BYTES = 2**30
JSON_BYTES = 2**26
YAML_BYTES = 2**20


class PastLimit(Exception):
    """The message completes 'The file ...'."""
