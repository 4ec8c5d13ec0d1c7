"""Forward passes of a model with one choice of speed-ups."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from benchbench._core.runtime.cuda import captured
from benchbench._core.temporary import swapped
from benchbench._eval.inference.device_model import AdaptiveBatchSize, DeviceModel
from benchbench._eval.inference.speedups import Speedups


class Runner:
    """A model's passes with some speed-ups. Make it and call it inside `untouched.active()`.

    The model is changed only during a pass, so runners of one model can take turns.
    """

    def __init__(
        self,
        untouched: DeviceModel,
        speedups: Speedups,
        batch_size: int,
        *,
        pads: bool = False,
        warns: bool = True,
    ) -> None:
        """Set up the runner. `pads` fills up a short batch, since each new shape would be tuned anew."""
        layout = torch.channels_last if speedups.channels_last else untouched.layout
        self.speedups = speedups
        self.model = replace(untouched, layout=layout, compiled=speedups.compiled)
        self.batch = AdaptiveBatchSize(self.model, batch_size, warns, pads or speedups.compiled)
        self._swaps = speedups.swaps(untouched.classifier, layout)
        self._graphs: dict[tuple[int, torch.dtype], Callable[[Tensor], Tensor] | None] = {}
        """The inputs that it has met, each with its CUDA graph if it has one."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make `self.model` run with the speed-ups inside the block."""
        in_half = (
            torch.autocast(self.model.device.type, torch.float16) if self.speedups.half else nullcontext()
        )
        with swapped(self._swaps), in_half:
            yield

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return the logits of the first images, up to a batch. The next call may overwrite them."""
        return self.batch.run(len(pixels), lambda count: self._logits(pixels[:count]))[1]

    def _logits(self, pixels: Tensor) -> Tensor:
        images, size = len(pixels), self.batch.size
        if not self.batch.pads:
            return self._forward(pixels)
        if images < size:
            pixels = torch.cat([pixels, pixels[-1:].expand(size - images, -1, -1, -1)])
        if (key := (size, pixels.dtype)) in self._graphs:
            return (self._graphs[key] or self._forward)(pixels)[:images]
        # The graphs of a batch size that did not fit still hold their memory.
        self._graphs = {other: graph for other, graph in self._graphs.items() if other[0] == size}
        with _without_recompile_limit() if self.speedups.compiled else nullcontext():
            logits = self._forward(pixels)
            self._graphs[key] = captured(self._forward, pixels) if self.speedups.replays else None
        return logits[:images]

    def _forward(self, pixels: Tensor) -> Tensor:
        with self.applied():
            return self.model.forward(pixels)


@contextmanager
def _without_recompile_limit() -> Iterator[None]:
    """Lift Dynamo's limit on recompiling inside the block.

    Dynamo counts by function, and after eight models it would run `Classifier.forward` eagerly.
    """
    from torch._dynamo import config

    with config.patch(cache_size_limit=sys.maxsize, accumulated_cache_size_limit=sys.maxsize):
        yield
