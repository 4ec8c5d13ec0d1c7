"""The processes that share a run, called ranks, and the cores that they have.

Ranks exchange small messages over torch.distributed. Rows are not sent: each rank writes its own to the run
folder. A single process does not import torch here.
"""

import math
import os
import pickle
import platform
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.subprocess_channel import Channel, Child, channel_to_parent

if TYPE_CHECKING:
    from torch import Tensor

_Value = TypeVar("_Value")

_RESUME = "Finished work is saved: run the same command to resume, with any number of ranks."
_JOINING_TIME = timedelta(minutes=10)
# A rank may finish its shards long before another. A dead one shows at once, by its closed socket.
_WORKING_TIME = timedelta(days=14)
_POLLING_SECONDS = 0.002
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


class _GlooRanks(Ranks):
    """Ranks in a gloo process group. It serves on any device, because no model's tensors are sent."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.index = self.local_index = group.rank()
        self.count = self.local_count = group.size()
        self.failure: BenchbenchError | None = None

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def gather(self, value: _Value) -> list[_Value]:
        import torch

        # all_gather_object needs torch's default group, which belongs to a training job that calls us.
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        longest = max(map(int, self._all_gather(torch.tensor([len(own)]))))
        messages = self._all_gather(torch.nn.functional.pad(own, (0, longest - len(own))))
        return [pickle.loads(message.numpy().data) for message in messages]

    def _all_gather(self, own: "Tensor") -> "list[Tensor]":
        tensors = [own.new_empty(own.shape) for _ in range(self.count)]
        try:
            work = self._group.allgather([tensors], [own])
            while not work.is_completed():  # wait() is deaf to Ctrl-C.
                self.check()
                time.sleep(_POLLING_SECONDS)
            work.wait()
        except RuntimeError as error:
            self.check()
            raise BenchbenchError(
                f"Another rank has stopped, or the ranks cannot communicate ({describe(error)}). A rank that "
                f"stopped says why in its own message. {_RESUME}"
            ) from None
        return tensors

    def find_neighbours(self) -> None:
        """Find which ranks share this machine and its cores, under a launcher that may span several."""
        machine = platform.node()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        places = self.gather((machine, cores))
        earlier = sum(other == machine for other, _ in places[: self.index])
        self.sees_whole_machine = "LOCAL_WORLD_SIZE" in os.environ
        self.local_index = int(os.environ.get("LOCAL_RANK", earlier))
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", places.count((machine, cores))))


def under_torchrun() -> bool:
    """Return whether torchrun, or a launcher like it, started this process as one of several."""
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()


@contextmanager
def torchrun_ranks() -> Iterator[Ranks]:
    """Join the ranks that torchrun or srun started."""
    import torch.distributed

    try:
        torch.distributed.init_process_group("gloo", timeout=_JOINING_TIME)
        group = torch.distributed.new_group(timeout=_WORKING_TIME)
    except (RuntimeError, ValueError) as error:
        raise BenchbenchError(
            f"WORLD_SIZE is set, but the other ranks cannot be reached ({describe(error)}). Check "
            "MASTER_ADDR and GLOO_SOCKET_IFNAME, or add --devices 1 to run alone."
        ) from None
    try:
        ranks = _GlooRanks(group)
        ranks.find_neighbours()
        yield ranks
    finally:
        torch.distributed.destroy_process_group()


@contextmanager
def local_ranks(count: int, module: str, *arguments: object) -> Iterator[Ranks]:
    """Become the first of `count` ranks on this machine. The others run `module`, which calls `follow`."""
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))}
    with ExitStack() as stack:
        address = Path(stack.enter_context(TemporaryDirectory(prefix="benchbench-")), "ranks")
        children = []
        for index in range(1, count):
            children.append(child := Child(module, environment=threads))
            stack.callback(child.close, _PATIENCE)
            child.send((address, index, count, arguments))
        # All are told to stop before any is waited for.
        for child in children:
            stack.callback(child.hang_up)
        yield _join_locally(address, 0, count, dict(enumerate(children, 1)))


def follow(work: Callable[..., None]) -> NoReturn:
    """Call `work(ranks, *arguments)` as a rank that `local_ranks` started. The first reports its error."""
    parent = channel_to_parent()
    address, index, count, arguments = parent.receive()
    with suppress(BenchbenchError):  # The first has stopped before they met.
        ranks = _join_locally(address, index, count, {0: parent})
        try:
            work(ranks, *arguments)
        except BenchbenchError as error:
            _tell(parent, BenchbenchError(str(error)))
        while not ranks.failure:  # Until the first hangs up, since it would take an earlier exit for a crash.
            time.sleep(_POLLING_SECONDS)
    # The thread that watches the parent would hold up an orderly exit.
    os._exit(0)


def _join_locally(address: Path, index: int, count: int, peers: Mapping[int, Channel]) -> _GlooRanks:
    """Meet through the file `address`, connect over the loopback alone, and watch for a peer's end."""
    import torch.distributed

    distributed: Any = torch.distributed
    # gloo would wait for a rank that died while it started. So the others say that they are ready, and the
    # first answers once all have.
    if index:
        _tell(peers[0], None)
    for number, peer in peers.items():
        if failure := _failure_of(number, peer):
            raise failure
    for peer in () if index else peers.values():
        _tell(peer, None)
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = _WORKING_TIME
    store = distributed.FileStore(str(address), -1)
    ranks = _GlooRanks(distributed.ProcessGroupGloo(store, index, count, options))

    def watch(number: int, peer: Channel) -> None:
        failure = _failure_of(number, peer)
        ranks.failure = ranks.failure or failure

    for item in peers.items():
        threading.Thread(target=watch, args=item, daemon=True).start()
    return ranks


def _tell(peer: Channel, failure: BenchbenchError | None) -> None:
    with suppress(OSError):  # It has stopped, which `_failure_of` reports.
        peer.send(failure)


def _failure_of(index: int, peer: Channel) -> BenchbenchError | None:
    """Wait for a process's next word. It is None once it has started, and an error if it has stopped."""
    try:
        return cast(BenchbenchError | None, peer.receive())
    except EOFError:
        return BenchbenchError(f"Rank {index} has stopped. {_RESUME}")
