"""Gradient attacks on N x 3 x H x W floats in 0..1, and the state of a batch while it is attacked.

PGD is that of Madry et al. 2018, the local Lipschitz constant that of Yang et al. 2020, and the tests for
masked gradients those of Athalye et al. 2018.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._results.rows import ALREADY_WRONG, Flaw

Network = Callable[[Tensor], Tensor]

_START_DEVIATION = 0.001
_OFFSET = 1e-6
_UNBOUNDED_STEPS = 30
_UNBOUNDED_STEP_SIZE = 0.05


def pgd(
    model: Network,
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


def local_lipschitz(
    model: Network, images: Tensor, noise: Tensor, *, eps: float, steps: int, step_size: float
) -> Tensor:
    """Return a lower bound on each image's local Lipschitz constant within eps.

    The constant is the largest ratio of the L1 change in the logits to the L-infinity change in the pixels.
    `noise` is standard normal, and sets where the search starts.
    """
    with torch.no_grad():
        clean = model(images)

    def ratio(moved: Tensor) -> Tensor:
        # A class that the model has no output for is at minus infinity on both sides.
        change = (model(moved) - clean).masked_fill(clean == -torch.inf, 0)
        return change.abs().sum(1) / (images - moved + _OFFSET).abs().flatten(1).amax(1)

    moved = project(images + _START_DEVIATION * noise, images, eps, "linf")
    for _ in range(steps):
        moved = project(moved + step_size * steepest(gradient_of(ratio, moved), "linf"), images, eps, "linf")
    with torch.no_grad():
        return ratio(moved)


def survives_any_eps(model: Network, images: Tensor, labels: Tensor) -> Tensor:
    """Return which images stay correct under PGD with no bound. With useful gradients, none should."""
    survives = torch.ones_like(labels, dtype=torch.bool)
    for _ in range(_UNBOUNDED_STEPS):
        images = pgd(model, images, labels, eps=1, steps=1, step_size=_UNBOUNDED_STEP_SIZE, start=images)
        with torch.no_grad():
            is_right = model(images).argmax(1) == labels
        survives[survives.clone()] = is_right
        images, labels = images[is_right], labels[is_right]
        if not len(labels):
            break
    return survives


@dataclass
class AttackBatch:
    """Images under one eps, with the logits and columns gathered for their rows.

    A row keeps the very logits that decided it. An attack may leave an image so near the boundary that
    another pass, in another batch, would put it back.
    """

    model: Network
    images: Tensor
    labels: Tensor
    logits: Tensor
    """The logits of the clean images, until an attack replaces them."""
    image_ids: Sequence[str]
    eps: float
    seed_for: Callable[[str], int]

    def __post_init__(self) -> None:
        self.columns: dict[str, NDArray[Any]] = {"flaw": np.full(len(self.images), None, dtype=object)}

    def draw(self, places: list[int], draw: Callable[[torch.Generator], Tensor]) -> Tensor:
        """Return one seeded draw for each of these images. The CPU draws, so every device gets the same."""
        sources = (torch.Generator().manual_seed(self.seed_for(self.image_ids[place])) for place in places)
        return torch.cat(list(map(draw, sources))).to(self.images.device)

    def draw_normal(self, places: list[int]) -> Tensor:
        """Return seeded Gaussian noise for each of these images."""
        return self.draw(places, lambda source: torch.randn(1, *self.images.shape[1:], generator=source))

    def attack_in_turn(self, attacks: Mapping[str, Callable[[list[int]], Tensor]]) -> None:
        """Give each attack the positions of the images that are still correct, and record which broke."""
        broken_by = self.columns["broken_by"] = np.full(len(self.images), None, dtype=object)
        broken_by[(self.logits.argmax(1) != self.labels).cpu().numpy()] = ALREADY_WRONG
        for name, perturb in attacks.items():
            if left := self._still_correct():
                self.logits[left] = self.model(perturb(left))
                broken_by[sorted(set(left) - set(self._still_correct()))] = name
        flaws, left = self.columns["flaw"], self._still_correct()
        self.check_gradients(left)
        if left := [place for place in left if not flaws[place]]:
            survives = survives_any_eps(self.model, self.images[left], self.labels[left]).cpu().numpy()
            flaws[np.compress(survives, left)] = Flaw.SURVIVES_ANY_EPS.value

    def check_gradients(self, places: list[int]) -> None:
        """Record a flaw for each of these images whose gradient is zero or not finite."""
        if places:
            images, labels = self.images[places], self.labels[places]
            gradient = gradient_of(lambda pixels: log_odds_against(self.model(pixels), labels), images)
            sizes = gradient.abs().flatten(1).amax(1).cpu().numpy()
            self.columns["flaw"][np.compress(sizes == 0, places)] = Flaw.ZERO_GRADIENT.value
            self.columns["flaw"][np.compress(~np.isfinite(sizes), places)] = Flaw.NON_FINITE_GRADIENT.value

    def _still_correct(self) -> list[int]:
        # NaN logits are left as they are, so that the run stops with the error for them.
        is_correct = (self.logits.argmax(1) == self.labels) & ~self.logits.isnan().any(1)
        return is_correct.nonzero()[:, 0].tolist()
