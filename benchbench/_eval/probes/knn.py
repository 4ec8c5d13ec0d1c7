"""The weighted k-NN head of Caron et al. (2021), with logits for every class."""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

USUAL_K = 20
TEMPERATURE = 0.07
ABSENT_LOGIT = -1e4
"""The logit of a class that the bank lacks."""

_SIMILARITIES_AT_ONCE = 1 << 25


class Neighbours(nn.Module):
    """A head in which each of the k most similar bank images votes exp(cosine / temperature) for its class.

    A logit is the logarithm of a class's votes. Classes without a vote come after all others, in the order
    of their images' mean cosine. So top-5 is defined, and a unanimous vote still has a gradient.
    """

    def __init__(self, features: Tensor, labels: Tensor, classes: int, k: int) -> None:
        """Take over `features`, which are scaled to unit length in place."""
        super().__init__()
        # They are no buffers, which would be copied and summed for every job.
        self._bank, self._labels, self._k = normalize(features, dim=1, out=features), labels, k
        counts = labels.bincount(minlength=classes)
        sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
        self._means = sums / counts.clamp_min(1)[:, None]
        # Together they get at most a tenth of the weakest vote, so the confidence stays the share of votes.
        self._penalty = torch.where(counts > 0, -math.log(10 * classes), ABSENT_LOGIT)

    def __deepcopy__(self, _: object) -> Self:
        """Return the head itself, which never changes, and whose bank may take gigabytes."""
        return self

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits. Gradients pass through the cosines, and not through the choice of neighbours."""
        queries = normalize(features, dim=1)
        nearest = self._nearest(queries.detach())
        weights = ((self._bank[nearest] * queries[:, None]).sum(2) / TEMPERATURE).exp()
        votes = weights.new_zeros(len(queries), len(self._means)).scatter_add(
            1, self._labels[nearest], weights
        )
        unvoted = queries @ self._means.T / TEMPERATURE + self._penalty
        return torch.where(votes == 0, unvoted, votes.masked_fill(votes == 0, 1).log())

    def _nearest(self, queries: Tensor) -> Tensor:
        step, cosines, places = max(_SIMILARITIES_AT_ONCE // len(queries), self._k), [], []
        for start in range(0, len(self._bank), step):
            chunk = self._bank[start : start + step]
            best = (queries @ chunk.T).topk(min(self._k, len(chunk)))
            cosines.append(best.values)
            places.append(best.indices + start)
        return torch.cat(places, 1).gather(1, torch.cat(cosines, 1).topk(self._k).indices)
