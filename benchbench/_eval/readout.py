"""Conversion of logits to the columns of rows, on the device."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from benchbench._benchmarks.base import Benchmark

NOT_FINITE = -1.0
"""The margin of logits that overflowed. It is under any threshold."""

_TOP = 5
_WIDEST = 1e30


class Readout:
    """A benchmark's way to read logits. Predictions index all classes, also under a mask."""

    def __init__(self, benchmark: Benchmark, device: torch.device) -> None:
        self._benchmark = benchmark
        self._mask = None if (mask := benchmark.class_mask) is None else torch.tensor(mask, device=device)
        self._groups = [torch.tensor(members, device=device) for members in benchmark.group_members]
        self._dependants = [
            (other, torch.tensor(other.class_mask, device=device)) for other in benchmark.dependants
        ]

    def _scores(self, logits: Tensor) -> Tensor:
        """Return what competes: the logits in the mask, or one for each group of classes."""
        if self._mask is not None:
            return logits[:, self._mask]
        if not self._groups:
            return logits
        if self._benchmark.pooling == "max":
            return torch.stack([logits[:, group].amax(1) for group in self._groups], 1)
        return torch.stack(
            [logits[:, group].logsumexp(1) - math.log(len(group)) for group in self._groups], 1
        )

    def _target(self, label: Tensor) -> Tensor:
        return label[:, None] if self._mask is None else torch.searchsorted(self._mask, label[:, None])

    def columns(self, logits: Tensor, label: Tensor) -> dict[str, Tensor]:
        """Return the columns. Confidence is NaN where the logits give no distribution."""
        scores, target = self._scores(logits), self._target(label)
        best = scores.max(1).indices
        log_probabilities = scores.log_softmax(1)
        own = scores.gather(1, target)
        # Ties go to the lower index, as in argmax, so that rank 1 means a right prediction.
        earlier = torch.arange(scores.shape[1], device=scores.device) < target
        confidence = log_probabilities.gather(1, best[:, None])[:, 0].exp()
        columns = {
            "prediction": best if self._mask is None else self._mask[best],
            "rank": ((scores > own) | ((scores == own) & earlier)).sum(1, dtype=torch.int32) + 1,
            "confidence": confidence.masked_fill(logits.amax(1).isnan(), torch.nan),
            "loss": -log_probabilities.gather(1, target)[:, 0],
        }
        columns |= self._benchmark.own_values(logits)
        for other, mask in self._dependants:
            is_other_class = (label[:, None] != mask).all(1)
            for name, values in other.values_for_clean_rows(logits[:, mask], mask).items():
                columns[name] = values.masked_fill(is_other_class, -1)
        return columns

    def margins(self, logits: Tensor, label: Tensor, exact: Tensor | None = None) -> dict[str, Tensor]:
        """Return each row's margin, the smallest gap that decides a stored outcome.

        With the `exact` logits, also return by how much that gap is off.
        """
        gaps = self._gaps(torch.stack([logits] if exact is None else [logits, exact]), label)
        margin, closest = gaps[0].abs().nan_to_num(_WIDEST, _WIDEST).min(1, keepdim=True)
        # A masked class may have a logit of minus infinity, unless it is the label.
        own = self._scores(logits).gather(1, self._target(label))[:, 0]
        is_finite = (logits.amax(1) + own).isfinite()
        found = {"margin": margin[:, 0].masked_fill(~is_finite, NOT_FINITE)}
        if exact is not None:
            error = (gaps[0] - gaps[1]).gather(1, closest)[:, 0].abs()
            found["margin_error"] = error.masked_fill(~is_finite, torch.nan)
        return found

    def _gaps(self, versions: Tensor, label: Tensor) -> Tensor:
        """Return versions x images x gaps, each between two classes that the first version picks."""

        def between(scores: Tensor, pair: Tensor) -> Tensor:
            return scores.gather(2, pair.expand(len(scores), -1, -1)).diff(dim=2)

        def of_top_two(scores: Tensor) -> Tensor:
            if scores.shape[2] < 2:
                return torch.full_like(scores, torch.inf)
            return between(scores, scores[0].topk(2).indices)

        scores, target = torch.stack([self._scores(logits) for logits in versions]), self._target(label)
        gaps = [of_top_two(scores)]
        if scores.shape[2] > _TOP:
            rival = scores[0].scatter(1, target, -torch.inf).topk(_TOP).indices[:, -1:]
            gaps.append(between(scores, torch.cat([target, rival], 1)))
        # A further column of integers is a prediction among the logits that it was given.
        if _has_predictions(self._benchmark.own_values(versions[0, :1])):
            gaps.append(of_top_two(versions))
        for other, mask in self._dependants:
            if _has_predictions(other.values_for_clean_rows(versions[0, :1][:, mask], mask)):
                is_other_class = (label[:, None] != mask).all(1, keepdim=True)
                gaps.append(of_top_two(versions[:, :, mask]).masked_fill(is_other_class, torch.inf))
        return torch.cat(gaps, 2)


def _has_predictions(columns: Mapping[str, Tensor]) -> bool:
    return any(not column.is_floating_point() for column in columns.values())
