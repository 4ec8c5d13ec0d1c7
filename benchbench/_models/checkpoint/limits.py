"""Limits that keep a damaged checkpoint from using up memory or time. Real ones are far below them."""

PICKLE_BYTES = 2**30
"""Tensors that torch.save stores beside the pickle do not count."""
PICKLE_INSTRUCTIONS = 10_000_000
DEPTH = 100
TENSORS = 100_000
INFLATION = 100
"""The multiple of its size that a compressed checkpoint may unpack to, unless FREE_BYTES is more."""
FREE_BYTES = 2**30
JSON_BYTES = 2**26
YAML_BYTES = 2**20


class PastLimit(Exception):
    """The error for a checkpoint past a limit. Its message completes the sentence 'The file ...'."""
