"""A torch device: its choice, its precision, its threads and memory, and copies to and from it."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, backends, nn

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.precision import Arithmetic, Precision
from benchbench._core.ranks import Ranks
from benchbench._core.temporary import swapped
from benchbench._core.text import counted

CPU = torch.device("cpu")

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def is_cpu(device: torch.device) -> bool:
    """Return whether the device is the one that all others are held to, and so needs no check."""
    return device.type == "cpu"


def choose_device(name: str) -> torch.device:
    """Return the named device after checking that it works. 'auto' prefers CUDA, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # Each backend reports its absence in its own way.
        raise BenchbenchError(
            f"Cannot use the device '{name}' ({describe(error, 120)}). {how_to_get(name)} To run without it, "
            f"give {option('device', 'cpu')}."
        ) from None
    return device


def how_to_get(name: str) -> str:
    """Return a sentence on what a device that cannot be used may lack."""
    if name.startswith("mps"):
        return "MPS needs a Mac with a GPU that torch supports."
    if not name.startswith("cuda"):
        return "The usual names are cuda, cuda:1 and mps."
    if not torch.version.cuda and not torch.version.hip:
        return "This build of torch has no CUDA, so an NVIDIA GPU needs another build."
    seen = counted(torch.cuda.device_count(), "GPU")
    return f"torch sees {seen}: check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."


def device_of_rank(name: str, ranks: Ranks) -> torch.device:
    """Return this rank's device. Several ranks on one machine take one GPU each, or share the CPU."""
    if not ranks.sees_whole_machine:
        if name in ("auto", "cuda") and torch.cuda.is_available():
            # srun shows a rank all of the machine's GPUs, or only its own.
            name = f"cuda:{ranks.local_index % torch.cuda.device_count()}"
        return choose_device(name)
    if ranks.local_count == 1 or name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return choose_device(name if ranks.local_count == 1 else "cpu")
    if name not in ("auto", "cuda"):
        raise BenchbenchError(
            f"{ranks.local_count} ranks cannot share {option('device', name)}. Leave {option('device')} "
            "out, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if ranks.local_count > (found := torch.cuda.device_count()):
        raise BenchbenchError(
            f"{ranks.local_count} ranks need a GPU each, and this machine shows {found}. Start fewer, or add "
            f"{option('device', 'cpu')}."
        )
    return choose_device(f"cuda:{ranks.local_index}")


def check_precision(device: torch.device, precision: Precision) -> None:
    """Raise if the device lacks this precision.

    torch would fall back to fp32 with at most a warning, and the result would record the wrong precision.
    """
    if precision == "tf32":
        available = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        asked = "fp32" if precision == "auto" else precision
        try:
            with arithmetic(device, "fp16" if asked == "fp16-checked" else asked):
                available = precision in ("auto", "fp32") or torch.is_autocast_enabled(device.type)
        except RuntimeError:
            available = False
    if not available:
        raise BenchbenchError(f"{device} cannot compute in {precision}. Use {option('precision', 'fp32')}.")


@contextmanager
def arithmetic(device: torch.device, precision: Arithmetic) -> Iterator[None]:
    """Compute in `precision` inside the block, whatever the caller's autocast and TF32 settings are."""
    half_type = _HALF_TYPES.get(precision)
    with tf32(precision == "tf32"), torch.autocast(device.type, half_type, enabled=half_type is not None):
        yield


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 inside the block, and leave each switch as it was. By default cuDNN uses it."""
    with ExitStack() as restore:
        (_set_inherited if hasattr(backends, "fp32_precision") else _set_older)(restore, allowed)
        yield


def _set(restore: ExitStack, owner: Any, name: str, value: object) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _set_older(restore: ExitStack, allowed: bool) -> None:
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    _set(restore, backends.cudnn, "allow_tf32", allowed)


def _set_inherited(restore: ExitStack, allowed: bool) -> None:
    """Set the switches of torch 2.9 and later, where an operation inherits from its backend and the root."""
    root: Any = backends
    cuda, cudnn, mkldnn = root.cuda, root.cudnn, root.mkldnn
    wanted, older = "tf32" if allowed else "ieee", None
    with suppress(RuntimeError):  # It raises once the caller has mixed the two sets.
        older = torch.get_float32_matmul_precision()
    # A switch shows its own value only once those above it have none.
    for switch in (root, cudnn, cuda.matmul, mkldnn.matmul):
        _set(restore, switch, "fp32_precision", "none")
    if older:
        restore.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("high" if allowed else "highest")
    root.fp32_precision = wanted
    for switch in (cudnn.conv, cudnn.rnn, mkldnn.conv, mkldnn.rnn):
        if switch.fp32_precision != wanted:
            _set(restore, switch, "fp32_precision", wanted)
    # Writing cuDNN's older switch would end its inheriting for good, and reading it raises until then. A
    # model that calls cudnn.flags() reads it.
    older_switch = vars(type(cudnn))["allow_tf32"]
    readers = (vars(torch._C), "_get_cudnn_allow_tf32"), (vars(older_switch), "getter")
    restore.enter_context(swapped((owner, name, lambda: allowed) for owner, name in readers))


@contextmanager
def seeded_randomness(device: torch.device) -> Iterator[None]:
    """Seed torch's generators with 0 inside the block, and restore the caller's state afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), ExitStack() as restore:
        torch.default_generator.manual_seed(0)
        if device.type == "mps":
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(0)
        if gpus:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Limit torch's threads inside the block, unless the user has set OMP_NUM_THREADS."""
    before = torch.get_num_threads()
    if before <= count or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def tuned_for(device: torch.device, cores: int, *, autotunes: bool = True) -> Iterator[None]:
    """Limit torch to `cores` threads inside the block, and on CUDA select the GPU.

    Left alone, torch uses all of the machine's cores, not this container's or this rank's share.
    """
    with ExitStack() as restore:
        restore.enter_context(at_most_threads(cores))
        if device.type == "cuda":
            restore.enter_context(torch.cuda.device(device))
            restore.enter_context(cudnn_autotuning(autotunes))
        yield


@contextmanager
def cudnn_autotuning(enabled: bool) -> Iterator[None]:
    """Set whether cuDNN times its kernels inside the block, which it does anew for every input shape."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_KEEPING = {_MMAP_THRESHOLD: 1 << 30, _TRIM_THRESHOLD: 1 << 30}
# glibc cannot report its thresholds, so they are restored to the values at which its own tuning ends.
_USUAL = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory for reuse, unless the user has tuned it.

    By default it returns each large tensor to the system, so the next batch pays a page fault per 4 KB.
    """
    is_users = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_users or "threshold" in os.environ.get("GLIBC_TUNABLES", ""):
        yield
        return
    libc = ctypes.CDLL(None)
    try:
        for setting in _KEEPING.items():
            libc.mallopt(*setting)
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


# torch has an exception of its own only for its caching allocator, and TorchScript loses even that type.
_LACK_OF_MEMORY = (
    "out of memory",  # CUDA, HIP and MPS
    "_ALLOC_FAILED",  # cuBLAS, cuFFT and cuDNN 8
    "_ALLOCATION_FAILED",  # cuDNN 9
    "unable to find an engine",  # cuDNN, when no kernel's workspace fits
    "Unable to find a valid cuDNN algorithm",
    "Invalid buffer size",  # MPS
    "Failed to allocate memory",  # ONNX Runtime
    "DefaultCPUAllocator",
    "Unable to allocate",  # NumPy, in a DataLoader's worker
    # A smaller batch also cures a tensor of over 2**31 values, which some CUDA kernels cannot index.
    "canUse32BitIndexMath",
    "32-bit index",
    "less than INT_MAX",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a library's error means that the host or the device ran out of memory."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return not isinstance(error, BenchbenchError) and any(sign in str(error) for sign in _LACK_OF_MEMORY)


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy values to the device. On CUDA they go through pinned memory, so the copy waits for no kernel.

    Elsewhere the copy blocks, because MPS would read a temporary's memory after it is freed.
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def rows_at(tensor: Tensor, positions: NDArray[np.integer]) -> Tensor:
    """Return the rows at these ascending positions, without a copy if they are adjacent."""
    if positions[-1] - positions[0] == len(positions) - 1:
        return tensor[positions[0] : positions[-1] + 1]
    return tensor.index_select(0, to_device(positions, tensor.device))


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


def to_unit_floats(pixels: torch.Tensor, *, channels_last: bool = False) -> torch.Tensor:
    """Return a batch as new floats N x 3 x H x W in 0..1. It is uint8 N x H x W x 3, or such floats."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if pixels.is_floating_point():
        return pixels.clamp(0, 1).contiguous(memory_format=layout)
    # A tensor, because CUDA divides by a plain number through its reciprocal, which rounds otherwise.
    white = torch.full((), 255.0, dtype=torch.float32, device=pixels.device)
    return pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=layout).div_(white)


def to_bytes(pixels: torch.Tensor) -> torch.Tensor:
    """Return a batch as uint8 N x H x W x 3, rounding it if it is floats N x 3 x H x W."""
    if not pixels.is_floating_point():
        return pixels
    return pixels.clamp(0, 1).mul_(255).round_().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def needs_contiguous_gradients(device: torch.device) -> bool:
    """Return whether a backward pass on this device must avoid the channels-last layout.

    In some releases of torch, BatchNorm's on MPS is silently wrong unless its input is contiguous.
    """
    return device.type == "mps"


def guard_batch_norms(network: nn.Module, device: torch.device) -> ExitStack:
    """Make each BatchNorm's input contiguous on MPS, until the returned stack is closed.

    A contiguous batch is not enough, because a network that permutes tokens into a grid makes its own layout.
    """
    hooks = ExitStack()
    for module in network.modules() if needs_contiguous_gradients(device) else ():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            hooks.callback(module.register_forward_pre_hook(_contiguous).remove)
    return hooks


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(item.contiguous() if isinstance(item, Tensor) else item for item in inputs)
