"""Running a model's code on random numbers of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded_randomness(device: torch.device) -> Iterator[None]:
    """Draws inside are the same on every run, and the caller's streams are left alone."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(0)
        if gpus:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield
