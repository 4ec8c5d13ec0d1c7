"""Communication between the ranks of a training run under torchrun."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from benchbench._core.device import device_of_rank, is_out_of_memory
from benchbench._core.errors import BenchbenchError, describe, log
from benchbench._core.ranks import Ranks, torchrun_ranks, under_torchrun

_LOST_PEER = ("ncclremoteerror", "remote process exited", "connection reset", "connection closed")


@dataclass(frozen=True)
class RankGroup:
    """One rank's device and its link to the other ranks. The default is a single process."""

    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    process_group: Any = None

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Average the tensors over the ranks in place, with one all-reduce."""
        if self.ranks.count == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        try:
            torch.distributed.all_reduce(flat, group=self.process_group)
        except RuntimeError as error:
            if not is_communication_error(error) and is_out_of_memory(error):
                raise
            raise failed_exchange(error) from error
        parts = flat.div_(self.ranks.count).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    def average_gradients(self, module: nn.Module) -> None:
        """Average the gradients of a module that is not wrapped in DDP."""
        self.average([parameter.grad for parameter in module.parameters() if parameter.grad is not None])

    def any(self, is_true: bool) -> bool:
        """Return whether `is_true` holds on any rank."""
        if self.ranks.count == 1:
            return is_true
        self.average([flag := torch.tensor(float(is_true), device=self.device)])
        return bool(flag)

    def parallel(self, network: nn.Module) -> nn.Module:
        """Return the network wrapped in DDP, or unchanged if there is one rank."""
        if self.ranks.count == 1:
            return network
        return nn.parallel.DistributedDataParallel(network, process_group=self.process_group)


def is_communication_error(error: RuntimeError) -> bool:
    """Return whether `error` came from gloo or NCCL."""
    text = str(error).lower()
    return isinstance(error, torch.distributed.DistError) or "gloo" in text or "nccl" in text


def failed_exchange(error: RuntimeError) -> BenchbenchError:
    """Return the error for a failed exchange. It keeps NCCL's long text, which ends with the cause."""
    text = str(error).lower()
    if "nccl" in text and not any(sign in text for sign in _LOST_PEER):
        return BenchbenchError(
            f"NCCL failed ({describe(error, 4000)}). Set NCCL_DEBUG=INFO to see more. The same command "
            "resumes."
        )
    return BenchbenchError(
        f"Another rank has stopped, or the ranks cannot communicate ({describe(error, 4000)}). A rank that "
        "stopped says why in its own message. The same command resumes."
    )


@contextmanager
def join_rank_group(device_name: str) -> Iterator[RankGroup]:
    """Join the other ranks if torchrun started this process, and yield the group."""
    if not under_torchrun():
        yield RankGroup(device_of_rank(device_name, Ranks()))
        return
    with ExitStack() as stack:
        ranks = stack.enter_context(torchrun_ranks())
        device = device_of_rank(device_name, ranks)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if not ranks.is_first:
            stack.callback(log.setLevel, log.level)
            log.setLevel("ERROR")
        try:
            process_group = torch.distributed.new_group(backend="nccl" if device.type == "cuda" else "gloo")
        except RuntimeError as error:
            raise failed_exchange(error) from error
        yield RankGroup(device, ranks, process_group)
