"""What generated corruptions ask of a GPU and of the thread that feeds it, counted without one.

    python -m perf.host_work

A batch of 256 images of 224 px runs on meta tensors, which take a GPU's path and compute nothing. A row is
the mean of five severities, and includes the JPEG save.

- Launches are the operations that torch dispatches for the device, apart from views and allocations.
- Traffic counts each operand once, as if caches served every repeated read within an operation.
- Host is the thread's CPU time outside the torch calls on the device, whose meta kernels are slow Python.
  It includes part of the timer's own cost.
- The two estimates assume 8 microseconds a launch and 2.5 TB/s. The larger one bounds the rate.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchbench._core.device import to_unit_floats
from benchbench._perturb.corruptions import NAMES, SEVERITIES, codec, corrupt
from benchbench._perturb.frequency import add_fourier_noise

_BATCH, _SIDE = 256, 224
_LAUNCH_MICROSECONDS, _MB_PER_MICROSECOND = 8, 2.5
_FREE = ("_unsafe_view", "empty", "empty_like", "new_empty")
_GATHERS = ("index", "index_select", "gather")


def _on_device(*values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_meta]


def _bytes(tensor: Tensor) -> int:
    distinct = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return min(distinct * tensor.element_size(), tensor.untyped_storage().nbytes())


class Counter(TorchDispatchMode):
    """The launches on meta tensors, and the bytes that they read and write."""

    launches = traffic = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name, written = function.overloadpacket.__name__, list(map(_bytes, _on_device(result)))
        if written and not function.is_view and name not in _FREE:
            read = list(map(_bytes, _on_device(args[1:] if name == "copy_" else args)))
            if name in _GATHERS:
                read[0] = min(read[0], written[0])
            self.launches += 1
            self.traffic += sum(read) + sum(written)
        return result


class Timer(TorchFunctionMode):
    """The CPU time of the torch calls on meta tensors."""

    seconds = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.thread_time()
        result = function(*args, **(kwargs or {}))
        if _on_device(result):
            self.seconds += time.thread_time() - started
        return result


def measure(perturb: Callable[[], Tensor]) -> list[float]:
    """Return the launches of a batch, and an image's megabytes and host microseconds."""
    perturb()  # This fills the tables, which a run does once.
    with Counter() as counter:
        perturb()
    with Timer() as timer:
        started = time.thread_time()
        perturb()
        host = time.thread_time() - started - timer.seconds
    return [counter.launches, counter.traffic / 1e6 / _BATCH, host * 1e6 / _BATCH]


def show(title: str, launches: float, megabytes: float, host: float) -> None:
    feeding, moving = host + launches * _LAUNCH_MICROSECONDS / _BATCH, megabytes / _MB_PER_MICROSECOND
    print(f"| {title} | {launches:.0f} | {megabytes:.0f} | {host:.1f} | {feeding:.0f} | {moving:.0f} |")


def main() -> None:
    torch.set_num_threads(1)
    pixels = torch.empty(_BATCH, _SIDE, _SIDE, 3, dtype=torch.uint8, device="meta")
    seeds = np.random.default_rng(0).integers(2**63, size=_BATCH).tolist()
    print("| | Launches a batch | MB an image | Host, µs | Estimate: host, µs | Estimate: GPU, µs |")
    print("|---|--:|--:|--:|--:|--:|")
    rows = []
    # Meta tensors have no values, so water's edges are taken to be traced at the first wait.
    with (
        patch.object(codec, "_matches_pillow", lambda _: True),
        patch.object(torch, "equal", lambda *_: True),
    ):
        for name in NAMES:
            calls = [partial(corrupt, pixels, name, severity, seeds) for severity in SEVERITIES]
            rows.append(np.mean([measure(call) for call in calls], 0))
            show(f"`{name}`", *rows[-1])
        show("**Mean of the 95 conditions**", *np.mean(rows, 0))
        show("The JPEG save alone", *measure(partial(codec.through_jpeg, pixels, codec.RELEASE_QUALITY)))
    floats = partial(to_unit_floats, pixels, channels_last=True)
    show("Fourier noise", *measure(lambda: add_fourier_noise(floats(), 15, -30, 15.7, seeds)))


if __name__ == "__main__":
    main()
