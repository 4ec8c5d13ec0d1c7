"""All that the evaluation loop does differently on CUDA: pinned memory, a second stream, and graphs.

On other devices each of these is a plain copy that blocks, or nothing.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._core.errors import describe, log


@contextmanager
def pinned(memory: Tensor, device: torch.device) -> Iterator[None]:
    """Pin existing host memory inside the block. If the driver refuses, copies from it are only slower."""
    if device.type != "cuda":
        yield
        return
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


def _nothing() -> None:
    return None


class Uploader:
    """Copies to a device, which on CUDA run beside the computing of earlier batches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, tensors: list[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Return the tensors on the device, and a function that waits until their sources have been read."""
        if self._stream is None:
            return [tensor.to(self._device) for tensor in tensors], _nothing
        with torch.cuda.stream(self._stream):
            copies = [tensor.to(self._device, non_blocking=True) for tensor in tensors]
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        for copy in copies:
            # Without this, its memory could be reused for the next copy while the model still reads it.
            copy.record_stream(computing)
        return copies, self._stream.record_event().synchronize


class Download:
    """A copy of columns to the host, which on CUDA runs in the background."""

    def __init__(self, columns: Mapping[str, Tensor], device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self._columns = {name: column.to("cpu", non_blocking=is_cuda) for name, column in columns.items()}
        self._wait = torch.cuda.current_stream(device).record_event().synchronize if is_cuda else _nothing

    def arrived(self) -> dict[str, NDArray[Any]]:
        """Wait for the copy to finish, and return the columns as NumPy arrays."""
        self._wait()
        # Copied, so that pinned memory is not held until the rows are saved.
        return {name: column.numpy().copy() for name, column in self._columns.items()}


_GRAPHS: dict[torch.device, WeakSet[torch.cuda.CUDAGraph]] = {}


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def can_capture(device: torch.device) -> bool:
    """Return whether the device has CUDA graphs."""
    return device.type == "cuda"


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
