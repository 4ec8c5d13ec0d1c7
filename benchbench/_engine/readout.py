"""From a batch of logits to the columns of its rows."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._benchmarks.table import BENCHMARKS, CLEAN, RENDITIONS, Benchmark
from benchbench._perturb.transfer import to_device


class Readout:
    """Labels and predictions are always indices among the benchmark's classes, also under a mask."""

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        self._mask = _mask_on(device, benchmark)
        self._rendition_mask = _mask_on(device, BENCHMARKS[RENDITIONS]) if benchmark.name == CLEAN else None

    def __call__(self, logits: Tensor, labels: NDArray[np.int64]) -> dict[str, Tensor]:
        """Confidence is NaN where the logits give no distribution."""
        label = to_device(labels, logits.device)
        scores, target = logits, label[:, None]
        if self._mask is not None:
            scores, target = logits[:, self._mask], torch.searchsorted(self._mask, target)
        best = scores.argmax(1)
        log_probabilities = scores.log_softmax(1)
        own = scores.gather(1, target)
        # Ties go to the lower index, as in argmax, so that rank 1 means a right prediction.
        earlier = torch.arange(scores.shape[1], device=scores.device) < target
        confidence = log_probabilities.amax(1).exp()
        columns = {
            "label": label,
            "prediction": best if self._mask is None else self._mask[best],
            "rank": ((scores > own) | ((scores == own) & earlier)).sum(1) + 1,
            "confidence": confidence.masked_fill(logits.isnan().any(1), torch.nan),
            "loss": -log_probabilities.gather(1, target)[:, 0],
        }
        if (mask := self._rendition_mask) is not None:
            in_mask = (label[:, None] == mask).any(1)
            columns["prediction_r"] = mask[logits[:, mask].argmax(1)].masked_fill(~in_mask, -1)
        return columns


def _mask_on(device: torch.device, benchmark: Benchmark) -> Tensor | None:
    mask = benchmark.class_mask
    return None if mask is None else torch.tensor(mask, device=device)
