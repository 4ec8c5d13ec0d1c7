"""Projected gradient descent (Madry et al. 2018), and the attacks' shared parts."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Model = Callable[[Tensor], Tensor]


def pgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int,
    step_size: float,
    norm: Literal["linf", "l2"] = "linf",
    start: Tensor | None = None,
) -> Tensor:
    """Return the images after `steps` steps of ascent on the cross-entropy, within eps and within 0..1.

    `labels` are class indices. `start` holds the images to begin from. Without it, they are drawn uniformly
    from the ball, with torch's global generator. The model runs in whatever mode it is in.
    """
    images = images.detach()
    start = images + eps * draw_from_ball(images, norm) if start is None else start.detach()
    attacked = project(start, images, eps, norm)
    for _ in range(steps):
        gradient = gradient_of(lambda pixels: log_odds_against(model(pixels), labels), attacked)
        attacked = project(attacked + step_size * steepest(gradient, norm), images, eps, norm)
    return attacked


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """Return log((1 - p) / p) for each image, where p is the probability of its label.

    Its gradient is the cross-entropy's divided by 1 - p. So it points the same way, but does not round to
    zero when the model is confident.
    """
    logits, own = logits.float(), labels[:, None]
    return logits.scatter(1, own, -torch.inf).logsumexp(1) - logits.gather(1, own)[:, 0]


def gradient_of(objective: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return the gradient of `objective`, which gives one value per image, with respect to the images.

    The values are summed. Their mean would shrink the gradient as the batch grows, and underflow sooner.
    """
    with torch.enable_grad():
        pixels = images.detach().requires_grad_()
        return torch.autograd.grad(objective(pixels).sum(), pixels)[0]


def steepest(gradient: Tensor, norm: str) -> Tensor:
    """Return the steepest-ascent step of length 1 in `norm`. A pixel whose gradient is NaN does not move."""
    gradient = gradient.nan_to_num()
    if norm == "linf":
        return gradient.sign()
    # Scaled first, since the squares of a faint gradient would underflow.
    gradient = gradient / _at_least_tiny(gradient.abs().amax(_within_image(gradient), keepdim=True))
    return gradient / _lengths(gradient)


def project(attacked: Tensor, images: Tensor, eps: float, norm: str) -> Tensor:
    """Project `attacked` into the ball of radius eps around `images`, and clip it to 0..1."""
    if norm == "linf":
        return attacked.clamp(images - eps, images + eps).clamp_(0, 1)
    change = attacked - images
    return (images + change * (eps / _lengths(change)).clamp_(max=1)).clamp_(0, 1)


def draw_from_ball(images: Tensor, norm: str, generator: torch.Generator | None = None) -> Tensor:
    """Return a random change for each image, drawn uniformly from the unit ball of `norm`."""
    change = images.new_empty(images.shape)
    if norm == "linf":
        return change.uniform_(-1, 1, generator=generator)
    lengths = _lengths(change.normal_(generator=generator))
    radii = torch.empty_like(lengths).uniform_(generator=generator) ** (1 / images.shape[1:].numel())
    return change.mul_(radii / lengths)


def _within_image(values: Tensor) -> list[int]:
    return list(range(1, values.dim()))


def _at_least_tiny(values: Tensor) -> Tensor:
    return values.clamp(min=torch.finfo(values.dtype).tiny)


def _lengths(values: Tensor) -> Tensor:
    return _at_least_tiny(torch.linalg.vector_norm(values, dim=_within_image(values), keepdim=True))
