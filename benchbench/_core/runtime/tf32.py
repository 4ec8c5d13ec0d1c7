"""torch's global switches for TF32, of which there is an older and a newer set."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import backends

from benchbench._core.temporary import swapped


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
