"""Pinned memory and graphs, which only CUDA has."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from weakref import WeakSet

import torch
from torch import Tensor

from benchbench._core.errors import describe, log


@contextmanager
def pinned(memory: Tensor, device: torch.device) -> Iterator[None]:
    """Pin existing host memory inside the block. If the driver refuses, copies from it are only slower."""
    runtime = torch.cuda.cudart()
    if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        with suppress(RuntimeError):  # The next kernel's launch reports the refusal, and so clears it.
            torch.ones(1, device=device)
        yield
        return
    try:
        yield
    finally:
        runtime.cudaHostUnregister(memory.data_ptr())


_GRAPHS: dict[torch.device, WeakSet[torch.cuda.CUDAGraph]] = {}


def can_capture(device: torch.device) -> bool:
    """Return whether the device has CUDA graphs."""
    return device.type == "cuda"


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def captured(forward: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor] | None:
    """Return a function that replays `forward` as a CUDA graph, or None if it cannot be captured.

    It takes tensors of the example's shape. A device's graphs share their memory, as eager passes do, so a
    replay of any of them may overwrite the last output.
    """
    computing, side = torch.cuda.current_stream(example.device), _capturing_stream(example.device)
    alive = _GRAPHS.setdefault(example.device, WeakSet())
    pool = next((graph.pool() for graph in alive), None)
    try:
        given, graph = example.clone(), torch.cuda.CUDAGraph()
        side.wait_stream(computing)
        with torch.cuda.stream(side):
            # A capture that fails half-way can leave CUDA unusable, so look for waits first.
            with _refusing_waits():
                forward(given)
            with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                output = forward(given)
    except Exception as error:  # A model's own code may fail in any way.
        log.info(
            "The model cannot be replayed as a CUDA graph (%s), so it runs without.", describe(error, 120)
        )
        return None
    finally:
        computing.wait_stream(side)
    alive.add(graph)

    def replay(pixels: Tensor) -> Tensor:
        given.copy_(pixels)
        graph.replay()
        return output

    return replay


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
