"""The noise generator of Rusak et al., Tian et al.'s conditional form of it, and signs of its collapse."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchbench._train.recipe import AntSettings

_WIDTHS = (3, 20, 20, 20, 3)
_STANDARD_VALUES = 3 * 224 * 224
_INITIAL_STD = 0.01
_TINY = 1e-20

# Added to the colour covariance, as a part of its trace, so that noise of one colour can still be factored.
_RIDGE = 1e-5
# A share counts as collapsed when it has gone this far from the untrained generator's towards 100%.
_CAST_LIMIT, _AXIS_LIMIT = 0.25, 0.5


class ExpertConvolution(nn.Module):
    """An unpadded convolution that gives each image its own kernel and bias, mixed from the experts'."""

    def __init__(self, inputs: int, outputs: int, kernel: int, experts: int, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, outputs, inputs, kernel, kernel) * std)
        self.bias = nn.Parameter(torch.zeros(experts, outputs))

    def forward(self, maps: Tensor, routing: Tensor, *, relu: bool = False) -> Tensor:
        """Convolve the maps. `routing` is N x experts, and holds each image's mixing weights."""
        weight, bias = torch.tensordot(routing, self.weight, 1), routing @ self.bias
        count, _, height, width = maps.shape
        if weight.shape[-1] == 1:
            # A batched matrix product is far faster than a grouped convolution.
            found = torch.baddbmm(bias[..., None], weight.flatten(2), maps.flatten(2))
        else:
            found = functional.conv2d(
                maps.flatten(0, 1)[None], weight.flatten(0, 1), bias.flatten(), groups=count
            )
            height, width = found.shape[2:]
        # In place saves a pass over memory, but only before the result becomes a view.
        return (found.relu_() if relu else found).reshape(count, -1, height, width)


class NoiseGenerator(nn.Module):
    """A network that adds learnt noise of a fixed L2 norm to images in 0..1.

    It must run in float32, because at first it changes its random input by only a millionth.
    """

    def __init__(self, settings: AntSettings, *, is_conditional: bool) -> None:
        super().__init__()
        self._settings = settings
        self._margin = settings.kernel // 2
        experts = settings.experts if is_conditional else 1
        self.router = nn.Linear(3, experts) if is_conditional else None
        # Experts that are weighted about a half each add up to the plain generator's spread.
        std = 2 * _INITIAL_STD / math.sqrt(experts) if is_conditional else _INITIAL_STD
        self.layers = nn.ModuleList(
            ExpertConvolution(inputs, outputs, settings.kernel if index == 1 else 1, experts, std)
            for index, (inputs, outputs) in enumerate(pairwise(_WIDTHS))
        )

    def routing(self, images: Tensor) -> Tensor:
        """Return each image's weights for the experts, which depend on its mean colour.

        Tian et al. leave the details open. That one router serves all layers, that biases are mixed too, and
        the experts' initial spread (0.005 for 16) are our choices.
        """
        if self.router is None:
            return images.new_ones(len(images), 1)
        return torch.sigmoid(self.router(images.mean((2, 3))))

    def shaped(self, noise: Tensor, routing: Tensor) -> Tensor:
        """Turn random noise, which has a margin if the kernel is 3 x 3, into the direction to add."""
        maps = noise
        for layer in self.layers[:-1]:
            maps = layer(maps, routing, relu=True)
        direction: Tensor = self._inner(noise) + self.layers[-1](maps, routing)
        return direction

    def _inner(self, noise: Tensor) -> Tensor:
        margin = self._margin
        return noise[..., margin:-margin, margin:-margin] if margin else noise

    def forward(self, images: Tensor, *, untrained: bool = False) -> Tensor:
        """Return the images with noise added, still in 0..1. `untrained` leaves out all that was learnt."""
        padded = functional.pad(images, [self._margin] * 4, mode="replicate") if self._margin else images
        noise = torch.randn_like(padded)
        if self._settings.noise == "speckle":
            noise *= padded
        eps = self._settings.eps * math.sqrt(images[0].numel() / _STANDARD_VALUES)
        direction = self._inner(noise) if untrained else self.shaped(noise, self.routing(images))
        return project(images, constrained(direction, self._settings.constraint), eps)


def constrained(direction: Tensor, constraint: str) -> Tensor:
    """Remove each image's colour cast from the direction, and for "whitened" its main colour axis too.

    Whitening leaves the channels uncorrelated and equally strong. The generator can still learn the
    distribution of the values, such as rare large ones in place of many small ones.
    """
    if constraint == "none":
        return direction
    centred = direction - direction.mean((2, 3), keepdim=True)
    if constraint == "zero_mean":
        return centred
    pixels = centred.flatten(2)
    pixels = pixels / pixels.detach().norm(dim=(1, 2), keepdim=True).clamp_min(_TINY)
    covariance = pixels @ pixels.mT + _RIDGE * torch.eye(3, device=pixels.device)
    # Cholesky, because an eigendecomposition has no gradient where the noise is white, as it is at first.
    factor = torch.linalg.cholesky_ex(covariance).L
    whitened: Tensor = torch.linalg.solve_triangular(factor, pixels, upper=False)
    return whitened.unflatten(2, direction.shape[2:])  # type: ignore[no-any-return]


def project(images: Tensor, direction: Tensor, eps: float) -> Tensor:
    """Add `direction` to the images, scaled so that the L2 distance is exactly eps after clipping to 0..1.

    If eps is out of reach, every element that can move goes to its bound. The problem is that of Rauber and
    Bethge, "Fast differentiable clipping-aware normalization and rescaling".
    """
    x, d = images.flatten(1), direction.flatten(1)
    largest = d.detach().abs().amax(1, keepdim=True)
    d = d / torch.where(largest > _TINY, largest, torch.inf)
    bound = (d >= 0).to(x.dtype)
    squares, room = d.square(), (bound - x).square()
    free = _unsaturated(squares.detach(), room.detach(), eps)
    # The scale stays in the graph, so that the gradient reflects that a longer direction changes nothing.
    scale = _squared_scale(squares, room, free, eps).clamp_min(_TINY).sqrt()
    return torch.lerp(bound, x + scale * d, free).clamp(0, 1).view_as(images)


def _squared_scale(squares: Tensor, room: Tensor, free: Tensor, eps: float) -> Tensor:
    left = eps**2 - (room * (1 - free)).sum(1, keepdim=True)
    moving = (squares * free).sum(1, keepdim=True)
    return left.clamp_min(0) * (moving > _TINY) / moving.clamp_min(_TINY)


def _unsaturated(squares: Tensor, room: Tensor, eps: float) -> Tensor:
    """Return 1 for the elements that stay within 0..1, and 0 for those that are clipped.

    The squared distance is concave and piecewise linear in the squared scale. So Newton's method climbs to
    the answer without overshooting, and ends on it exactly, in a few passes and with no sort.
    """
    free = torch.ones_like(squares)
    while True:
        still = free * (_squared_scale(squares, room, free, eps) * squares <= room)
        if torch.equal(still, free):
            return free
        free = still


class NoiseShares(NamedTuple):
    """Two percentages of the noise's energy, its squared L2 norm, that show how little variety it has."""

    cast: float
    """The share in a colour cast, which is the mean colour of an image's noise. White noise has almost 0."""
    axis: float
    """The share along the main colour axis of an image's noise, cast included. White noise has a third."""

    def has_collapsed_from(self, untrained: "NoiseShares") -> bool:
        """Return whether either share is far above that of an untrained generator on the same images.

        A fixed limit would not do: clipping gives dark images a cast, and speckle gives red ones an axis.
        """
        limits = zip(self, untrained, (_CAST_LIMIT, _AXIS_LIMIT), strict=True)
        return any(share > start + limit * (100 - start) for share, start, limit in limits)


def noise_shares(noise: Tensor) -> NoiseShares:
    """Return the shares of N x 3 x H x W noise, in which each image has its own cast and axis."""
    pixels = noise.detach().cpu().double().flatten(2)
    moments = pixels @ pixels.mT / pixels.shape[2]
    energy = moments.diagonal(dim1=1, dim2=2).sum().item()
    if not energy > 0:  # Speckle on black images is no noise, and a diverged generator's is NaN.
        return NoiseShares(0.0, 0.0)
    cast, axis = pixels.mean(2).square().sum().item(), torch.linalg.eigvalsh(moments)[:, -1].sum().item()
    return NoiseShares(100 * cast / energy, 100 * axis / energy)
