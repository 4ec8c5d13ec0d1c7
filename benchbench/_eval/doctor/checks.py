"""The form of doctor's checks, and how one is run and timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from benchbench._core.errors import BenchbenchError, describe

_TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    status: Literal["ok", "MISMATCH", "FAILED", "skipped"]
    rate: float | None = None
    """Images per second on the device."""
    detail: str = ""

    @property
    def is_bad(self) -> bool:
        """Whether the device did not do what the CPU does."""
        return self.status in ("MISMATCH", "FAILED")


@dataclass(frozen=True)
class Check:
    """A comparison of one thing that a device computes with the CPU's result."""

    kind: str
    name: str
    compare: Callable[[], Finding]

    def run(self) -> Finding:
        """Return the finding. An exception is one too, so that the other checks still run."""
        try:
            return self.compare()
        except Exception as error:
            text = str(error) if isinstance(error, BenchbenchError) else describe(error)
            return Finding("FAILED", detail=text)


def images_per_second(step: Callable[[], Tensor], images: int) -> float:
    """Repeat a step for a moment, after one untimed call in which the device chooses its kernels."""
    _wait_for(step())
    started, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() - started < _TIMED_SECONDS:
        _wait_for(step())
        steps += 1
    return steps * images / (time.perf_counter() - started)


def timed_batch_size(device: torch.device) -> int:
    """Return how many images of 224 px are timed at once."""
    return 2 if device.type == "cpu" else 64


def _wait_for(output: Tensor) -> None:
    output[(0,) * output.dim()].item()
