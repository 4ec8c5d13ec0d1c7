"""The linear head: logistic regression with an L2 penalty, whose strength is chosen on held-out bank images.

It minimises C times the summed cross-entropy plus half the weights' squared norm, and the bias is free.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from torch import Tensor

from benchbench._eval.probes.knn import ABSENT_LOGIT

_VALUES_AT_ONCE = 1 << 24
_HELD_OUT_SHARE = 0.1
_VALUES_OF_C = 14
_C_WITHOUT_A_CHOICE = 1.0
_MAX_ITERATIONS = 1000
# A fit ends once a step lowers the loss by less than this. Choosing C needs no exact fit.
_ROUGH, _EXACT = 1e-5, 1e-8
# A typical second derivative of the cross-entropy by a logit. It only sets the scale of the search.
_CURVATURE = 0.02


class LinearFit(NamedTuple):
    """A fitted head."""

    weight: Tensor
    bias: Tensor
    c: float


def fit_linear(features: Tensor, labels: Tensor, classes: int) -> LinearFit:
    """Fit a head on the features' device. The first rows are held out, so their order must be random."""
    present, targets = labels.unique(return_inverse=True)
    problem, is_held_out = _Problem(features, targets), _held_out(targets)
    c, best = _C_WITHOUT_A_CHOICE, features.new_zeros(features.shape[1] + 1, len(present))
    if is_held_out.any():
        held_out, rest = is_held_out.nonzero()[:, 0], (~is_held_out).nonzero()[:, 0]
        # Half a decade apart, from a penalty that outweighs the data until the held-out loss rises again.
        first = math.floor(-2 * math.log10(len(rest) * max(float(problem.variances.mean()), 1e-12)))
        lowest, head = math.inf, best
        for value in (float(f"{10 ** (power / 2):.3g}") for power in range(first, first + _VALUES_OF_C)):
            head = problem.solve(rest, value, head, _ROUGH)
            if (loss := problem.loss(held_out, head)[0]) >= lowest:
                break
            lowest, c, best = loss, value, head
    best = problem.solve(None, c, best, _EXACT)
    weight, bias = features.new_zeros(classes, features.shape[1]), features.new_full([classes], ABSENT_LOGIT)
    weight[present], bias[present] = best[:-1].T, best[-1] - problem.mean @ best[:-1]
    return LinearFit(weight.cpu(), bias.cpu(), c)


def _held_out(targets: Tensor) -> Tensor:
    """Return which rows are the first tenth of their class. A class's only image is never held out."""
    counts, order = targets.bincount(), targets.argsort(stable=True)
    place = order.argsort() - (counts.cumsum(0) - counts)[targets]
    return (place < _HELD_OUT_SHARE * counts[targets]) & (counts[targets] > 1)


class _Problem:
    """The loss of a head on centred features. A head is D + 1 x classes, and its last row is the bias."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        self._features, self._targets, self.mean = features, targets, features.mean(0)
        self._step = max(1, _VALUES_AT_ONCE // max(features.shape[1], int(targets.max()) + 1))
        scatter = sum((chunk.T @ chunk).cpu().double() for chunk, _ in self._chunks(None))
        variances, axes = torch.linalg.eigh(scatter / len(features))
        self.variances: Tensor = variances.clamp_min(0).to(features)
        self._axes: Tensor = axes.to(features)

    def _chunks(self, rows: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self._features if rows is None else rows), self._step):
            part = slice(start, start + self._step)
            chosen = part if rows is None else rows[part]
            yield self._features[chosen] - self.mean, self._targets[chosen]

    def loss(self, rows: Tensor | None, head: Tensor) -> tuple[float, Tensor]:
        """Return the mean cross-entropy of these rows, or of all, and its gradient."""
        total, count, gradient = 0.0, 0, torch.zeros_like(head)
        for chunk, targets in self._chunks(rows):
            # Classes x images, since a CPU is slow to reduce along a short last axis.
            logs = torch.addmm(head[-1][:, None], head[:-1].T, chunk.T).log_softmax(0)
            total -= float(logs.gather(0, targets[None]).cpu().double().sum())
            errors = logs.exp_().scatter_add_(0, targets[None], logs.new_full((1, len(chunk)), -1))
            gradient[:-1] += (errors @ chunk).T
            gradient[-1] += errors.sum(1)
            count += len(chunk)
        return total / count, gradient / count

    def solve(self, rows: Tensor | None, c: float, start: Tensor, tolerance: float) -> Tensor:
        """Return the best head for these rows, by L-BFGS.

        It searches along the features' scaled principal axes, which finds the same head in far fewer steps.
        """
        penalty = 1 / (c * len(self._features if rows is None else rows))
        scaled = self._axes * (_CURVATURE * self.variances + penalty).rsqrt()
        basis = torch.block_diag(scaled, scaled.new_tensor(_CURVATURE**-0.5))

        def head_at(point: NDArray[Any]) -> Tensor:
            return start.addmm(basis, torch.from_numpy(point).float().to(start.device).view_as(start))

        def objective(point: NDArray[Any]) -> tuple[float, NDArray[Any]]:
            loss, gradient = self.loss(rows, head := head_at(point))
            gradient[:-1] += penalty * head[:-1]
            loss += penalty / 2 * float(head[:-1].cpu().double().square().sum())
            return loss, (basis.T @ gradient).flatten().cpu().double().numpy()

        limits = {"maxiter": _MAX_ITERATIONS, "ftol": tolerance, "gtol": 0}
        return head_at(
            minimize(objective, np.zeros(start.numel()), jac=True, method="L-BFGS-B", options=limits).x
        )
