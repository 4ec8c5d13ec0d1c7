"""The processes that share a run, called ranks, and the cores that they have.

Ranks exchange only small messages: each writes its own rows to the run folder. Those of --devices talk over
the pipes that start them. torch.distributed would still need those pipes, and would open a port, wait for
torch to load, and take the default process group from a training job that calls `evaluate`.
"""

import math
import os
import platform
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.subprocess_channel import Channel, Child, channel_to_parent

_Value = TypeVar("_Value")

_RESUME = "Finished work is saved: run the same command to resume, with any number of ranks."
_JOINING_TIME = timedelta(minutes=10)
# A rank may finish its shards long before another. A dead one shows at once, by its closed socket.
_WORKING_TIME = timedelta(days=14)
# A rank that is told to stop gets this many seconds to end its batch and save its rows.
_PATIENCE = 30.0
_CPU_QUOTA_FILES = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


@cache
def usable_cores() -> int:
    """Return how many cores this process may use. A container's quota may be far below the visible count."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


class Ranks:
    """The processes that share one evaluation. The base class is the single-process case.

    `index` and `count` cover all machines, and `local_index` and `local_count` this one.
    """

    index = local_index = 0
    count = local_count = 1
    sees_whole_machine = True
    """False if the launcher may have given each rank cores or GPUs of its own, as srun does. `local_count`
    is then the number of ranks that share this one's cores."""

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0."""
        return self.index == 0

    def gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value, on every rank. It blocks until all ranks have called it."""
        return [value]

    def check(self) -> None:
        """Raise if another rank is known to have stopped."""

    def from_first(self, value: _Value) -> _Value:
        """Return rank 0's value on every rank."""
        return self.gather(value)[0]

    def check_alike(self, value: object, what: str, way_out: str) -> None:
        """Raise unless all ranks have the same value. `what` and `way_out` go into the message."""
        values = self.gather(value)
        if unlike := [index for index, other in enumerate(values) if other != values[0]]:
            raise BenchbenchError(f"Ranks 0 and {unlike[0]} differ in their {what}. {way_out}")


class _PipedRanks(Ranks):
    """Ranks on one machine that talk over pipes, so that no port is opened. Rank 0 starts the others."""

    def __init__(self, index: int, count: int, peers: Sequence[Channel]) -> None:
        self.index = self.local_index = index
        self.count = self.local_count = count
        self._peers = peers
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in peers]
        self._failure: BenchbenchError | None = None
        for number, peer in enumerate(peers):
            threading.Thread(target=self._listen, args=(number, peer), daemon=True).start()

    def _listen(self, number: int, peer: Channel) -> None:
        failure = BenchbenchError(f"Rank {number + 1 if self.is_first else 0} has stopped. {_RESUME}")
        with suppress(EOFError):
            while not isinstance(message := peer.receive(), BenchbenchError):
                self._inboxes[number].put(message)
            failure = message
        self._failure = self._failure or failure
        self._inboxes[number].put(failure)

    def check(self) -> None:
        """Raise if a listener thread has seen another rank stop."""
        if self._failure:
            raise self._failure

    def _send(self, message: object) -> None:
        for peer in self._peers:
            with suppress(OSError):  # The peer's listener thread reports why it stopped.
                peer.send(message)

    def _received(self) -> list[Any]:
        messages = [inbox.get() for inbox in self._inboxes]
        if failures := [message for message in messages if isinstance(message, BenchbenchError)]:
            raise self._failure or failures[0]
        return messages

    def gather(self, value: _Value) -> list[_Value]:
        """Collect every rank's value at rank 0, which sends the list back to all."""
        if not self.is_first:
            self._send(value)
            return list(self._received()[0])
        values = [value, *self._received()]
        self._send(values)
        return values


class _GlooRanks(Ranks):
    """The ranks that torchrun or srun started, which may be on several machines."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.index, self.count = group.rank(), group.size()
        machine = platform.node()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = self.gather((machine, cores))
        earlier = sum(other == machine for other, _ in places[: self.index])
        self.sees_whole_machine = "LOCAL_WORLD_SIZE" in os.environ
        self.local_index = int(os.environ.get("LOCAL_RANK", earlier))
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", places.count((machine, cores))))

    def gather(self, value: _Value) -> list[_Value]:
        import torch.distributed

        values: list[Any] = [None] * self.count
        try:
            torch.distributed.all_gather_object(values, value, self._group)
        except RuntimeError as error:
            raise BenchbenchError(
                f"Another rank has stopped, or the ranks cannot communicate ({describe(error)}). A rank that "
                f"stopped says why in its own message. {_RESUME}"
            ) from None
        return values


def under_torchrun() -> bool:
    """Return whether torchrun, or a launcher like it, started this process as one of several."""
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def torchrun_ranks() -> Iterator[Ranks]:
    """Join torchrun's process group. It uses gloo on any device, because no tensors are sent."""
    import torch.distributed

    try:
        torch.distributed.init_process_group("gloo", timeout=_JOINING_TIME)
        group = torch.distributed.new_group(timeout=_WORKING_TIME)
    except (RuntimeError, ValueError) as error:
        raise BenchbenchError(
            f"WORLD_SIZE is set, but the other ranks cannot be reached ({describe(error)}). Check "
            f"MASTER_ADDR and GLOO_SOCKET_IFNAME, or add {option('devices', 1)} to run alone."
        ) from None
    try:
        yield _GlooRanks(group)
    finally:
        torch.distributed.destroy_process_group()


@contextmanager
def local_ranks(count: int, module: str, *arguments: object) -> Iterator[Ranks]:
    """Become the first of `count` ranks on this machine. The others run `module`, which calls `follow`."""
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))}
    with ExitStack() as stack:
        children = []
        for index in range(1, count):
            children.append(child := Child(module, environment=threads))
            stack.callback(child.close, _PATIENCE)
            child.send((index, count, arguments))
        # All are told to stop before any is waited for.
        for child in children:
            stack.callback(child.hang_up)
        yield _PipedRanks(0, count, children)


def follow(work: Callable[..., None]) -> NoReturn:
    """Call `work(ranks, *arguments)` as a rank that `local_ranks` started. The first reports its error."""
    parent = channel_to_parent()
    index, count, arguments = parent.receive()
    try:
        work(_PipedRanks(index, count, [parent]), *arguments)
    except BenchbenchError as error:
        with suppress(OSError):
            parent.send(BenchbenchError(str(error)))
    parent.hang_up()
    # The thread that listens to the parent would hold up an orderly exit.
    os._exit(0)
