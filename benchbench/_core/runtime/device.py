"""The choice of a torch device, and its precision and threads."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.precision import Arithmetic, Precision, arithmetic_of
from benchbench._core.runtime.distributed import Ranks
from benchbench._core.runtime.tf32 import tf32
from benchbench._core.text import counted


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Copy values to the device. On CUDA they go through pinned memory, so the copy waits for no kernel.

    Elsewhere the copy blocks, because MPS would read a temporary's memory after it is freed.
    """
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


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


_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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
            "give --device cpu."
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
            f"{ranks.local_count} ranks cannot share --device {name}. Leave --device out, and choose the "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    if ranks.local_count > (found := torch.cuda.device_count()):
        raise BenchbenchError(
            f"{ranks.local_count} ranks need a GPU each, and this machine shows {found}. Start fewer, or add "
            "--device cpu."
        )
    return choose_device(f"cuda:{ranks.local_index}")


def check_precision(device: torch.device, precision: Precision) -> None:
    """Raise if the device lacks this precision.

    torch would fall back to fp32 with at most a warning, and the result would record the wrong precision.
    """
    if precision == "tf32":
        available = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        try:
            with arithmetic(device, "fp16" if precision == "fp16-checked" else arithmetic_of(precision)):
                available = precision in ("auto", "fp32") or torch.is_autocast_enabled(device.type)
        except RuntimeError:
            available = False
    if not available:
        raise BenchbenchError(f"{device} cannot compute in {precision}. Use --precision fp32.")


@contextmanager
def arithmetic(device: torch.device, precision: Arithmetic) -> Iterator[None]:
    """Compute in `precision` inside the block, whatever the caller's autocast and TF32 settings are."""
    half_type = _HALF_TYPES.get(precision)
    with tf32(precision == "tf32"), torch.autocast(device.type, half_type, enabled=half_type is not None):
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
