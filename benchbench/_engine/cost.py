"""What one image costs a network."""

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchbench._engine.runner import ForwardFailed, Runner


def count_macs(runner: Runner) -> int | None:
    """Multiply-accumulates of convolutions and matrix products, attention's included."""
    size = runner.classifier.info.input_size
    was_fast = torch.backends.mha.get_fastpath_enabled()
    # The counter does not see inside fused attention.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with runner.active(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            runner.logits(np.zeros((1, size, size, 3), np.uint8))
    except ForwardFailed:
        return None
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
    # A graph made for one batch size has run the image that many times.
    copies: int = getattr(runner.classifier.network, "images_per_pass", 1)
    return int(counter.get_total_flops()) // (2 * copies) or None
