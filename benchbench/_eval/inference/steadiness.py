"""Signs that a model's answer for an image depends on more than that image."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from benchbench._core.notices import doubt

_IF_ACCEPTED = "If accepted, each condition's images are shuffled, so that a batch holds several classes."
DEPENDS_ON_BATCH = doubt(
    "batch-dependent",
    "The model gives other outputs for the same image in another batch. It is random or mixes images, so its "
    "figures depend on --batch-size and may not repeat. Look for dropout that ignores eval mode, and for "
    f"BatchNorm without running statistics. {_IF_ACCEPTED}",
)
ADAPTS = doubt(
    "batch-dependent",
    "The model changes its weights or buffers while it is scored, so its figures depend on the order of the "
    f"images and on --batch-size. Look for layers that ignore eval mode. {_IF_ACCEPTED}",
)


def state_sums(network: nn.Module) -> dict[str, int]:
    """Return a checksum of each parameter and buffer. Call it while the network is in float32.

    A buffer of one number is left out, since it is mostly a counter.
    """
    buffers = [(name, tensor) for name, tensor in network.named_buffers() if tensor.numel() > 1]
    sums = {
        name: tensor.detach().view(torch.int32).sum()
        for name, tensor in (*network.named_parameters(), *buffers)
        if tensor.dtype == torch.float32 and tensor.layout == torch.strided and _is_plain(tensor)
    }
    on_one_device = [item.to(next(iter(sums.values())).device) for item in sums.values()]
    return dict(zip(sums, torch.stack(on_one_device).tolist(), strict=True)) if sums else {}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


@contextmanager
def half_types_seen() -> Iterator[set[torch.dtype]]:
    """Yield a set that gathers the 16-bit types in which any module answers inside the block."""
    seen: set[torch.dtype] = set()

    def look(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16):
            seen.add(output.dtype)

    with nn.modules.module.register_module_forward_hook(look):
        yield seen
