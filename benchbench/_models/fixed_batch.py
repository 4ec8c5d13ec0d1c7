"""Running any number of images through a graph that was made for one batch size."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def in_batches_of(size: int, run: Callable[[Tensor], Any], pixels: Tensor) -> Any:
    outputs = []
    for part in pixels.split(size):
        output = run(torch.cat([part, part[-1:].expand(size - len(part), -1, -1, -1)]))
        output = output.get("logits", output) if isinstance(output, Mapping) else output
        if not (isinstance(output, Tensor) and output.shape[:1] == (size,)):
            return output  # The caller says what is wrong with it.
        outputs.append(output[: len(part)])
    return torch.cat(outputs)
