"""Augmentation of whole batches on the training device, and the loss. No function here changes its input.

PRIME (Modas et al., 2022), at the end, mixes random filters, colour maps and warps.
"""

# Each micro-batch reseeds NumPy's global generator, which timm draws from too.
# ruff: noqa: NPY002

import math
import random
from typing import NamedTuple

import numpy as np
import torch
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import to_device
from benchbench._train.recipe import Augment

_CHAINS = 3
_MAX_CHAIN_LENGTH = 3
_MAX_FILTER_DEVIATION = 4.0


def perturb(images: Tensor, settings: Augment) -> Tensor:
    """Apply PRIME and then noise to images in 0..1. With three views, the first is left clean."""
    if not (settings.prime or settings.noise):
        return images
    views = list(_by_view(images, settings))
    for index in range(1 if settings.jsd else 0, settings.views):
        if settings.prime:
            views[index] = prime(views[index], PRESETS[settings.prime])
        if settings.noise:
            views[index] = _second_half_noisy(views[index], settings)
    return torch.cat(views) if settings.jsd else views[0]


def _second_half_noisy(images: Tensor, settings: Augment) -> Tensor:
    # The middle image of an odd batch joins either half at random, so that batches of one get noise too.
    first = (len(images) + random.getrandbits(1)) // 2
    clean, chosen = images[:first], images[first:]
    drawn = torch.tensor(random.choices(settings.noise_deviations, k=len(chosen)), dtype=images.dtype)
    noise = torch.randn_like(chosen) * to_device(drawn, images.device).view(-1, 1, 1, 1)
    if settings.noise == "speckle":
        noise = noise * chosen
    return torch.cat([clean, (chosen + noise).clamp(0, 1)])


def soft_targets(labels: Tensor, classes: int, settings: Augment) -> Tensor:
    """Return the labels as N x classes distributions, with label smoothing."""
    share = settings.label_smoothing / classes
    targets = torch.full((len(labels), classes), share, dtype=torch.float32, device=labels.device)
    return targets.scatter_(1, labels.long()[:, None], 1 - settings.label_smoothing + share)


def mix(images: Tensor, targets: Tensor, settings: Augment) -> tuple[Tensor, Tensor]:
    """Apply Mixup or CutMix between the batch and its reverse, and return the images and targets.

    timm's Mixup would not do: it works in place, and only on even batches with hard labels.
    """
    if not settings.mixes:
        return images, targets
    cuts = np.random.rand() < 0.5 if settings.mixup and settings.cutmix else bool(settings.cutmix)
    alpha = settings.cutmix if cuts else settings.mixup
    kept = float(np.random.beta(alpha, alpha))
    if cuts:
        (top, bottom, left, right), kept = cutmix_bbox_and_lam(images.shape, kept)
        mixed = images.clone()
        mixed[..., top:bottom, left:right] = images[..., top:bottom, left:right].flip(0)
    else:
        mixed = images.flip(0).lerp(images, kept)
    return mixed, targets.flip(0).lerp(targets, float(kept))


def erase(normalised_images: Tensor, settings: Augment) -> Tensor:
    """Fill a random box in some images with N(0, 1) noise. With three views, the first is left whole."""
    if not settings.erasing:
        return normalised_images
    # timm erases a blank tensor: inside the graph, each box would copy the whole batch's gradient.
    boxes = torch.full_like(normalised_images, torch.nan)
    RandomErasing(settings.erasing, mode="pixel", num_splits=settings.views, device=boxes.device)(boxes)
    return torch.where(boxes.isnan(), normalised_images, boxes)


def loss(logits: Tensor, targets: Tensor, settings: Augment) -> Tensor:
    """Return the first view's cross-entropy, plus `jsd` times the views' Jensen-Shannon divergence."""
    views = _by_view(logits.float(), settings)
    cross_entropy = functional.cross_entropy(views[0], targets.float())
    if not settings.jsd:
        return cross_entropy
    # Work from logarithms, because the gradient of timm's form is NaN once a probability underflows to 0.
    logarithms = views.log_softmax(dim=-1)
    probabilities = logarithms.exp()
    middle = probabilities.mean(dim=0).clamp(1e-7, 1).log()
    return cross_entropy + settings.jsd * (probabilities * (logarithms - middle)).sum(dim=-1).mean()


def _by_view(rows: Tensor, settings: Augment) -> Tensor:
    if len(rows) % settings.views:
        raise ValueError(f"{len(rows)} rows are not {settings.views} views of each image.")
    return rows.reshape(settings.views, len(rows) // settings.views, *rows.shape[1:])


class PrimeLimits(NamedTuple):
    """The maximum strengths of PRIME's transforms for one kind of data set."""

    frequency: int
    """The highest frequency of both the colour map and the warp."""
    colour_variance: float
    colour_band: int | None
    """How many consecutive frequencies a colour map has. None means all from 1 up."""


PRESETS = {"imagenet": PrimeLimits(500, 0.05, 20), "cifar": PrimeLimits(100, 0.01, None)}


@torch.no_grad()
def prime(images: Tensor, limits: PrimeLimits) -> Tensor:
    """Blend each image, in 0..1, with three random chains of transforms of itself."""
    count, device = len(images), images.device
    original = images.float()
    chains = original.repeat(_CHAINS, 1, 1, 1)
    # Rows are chosen on the CPU, so that nothing waits for the device.
    lengths = torch.randint(1, _MAX_CHAIN_LENGTH + 1, (len(chains),))
    primitives = (_random_filter, _random_colours, _random_warp)
    with torch.autocast(device.type, enabled=False):
        for step in range(_MAX_CHAIN_LENGTH):
            choices = torch.randint(len(primitives), (len(chains),))
            for choice, primitive in enumerate(primitives):
                rows = to_device(((choices == choice) & (lengths > step)).nonzero()[:, 0], device)
                if len(rows):
                    chains[rows] = primitive(chains[rows], limits)
    # Normalised exponentials are Dirichlet(1, 1, 1), and Beta(1, 1) is uniform.
    shares = torch.empty(_CHAINS, count, 1, 1, 1, device=device).exponential_().clamp_(min=1e-20)
    mixture = (chains.unflatten(0, (_CHAINS, count)) * (shares / shares.sum(0))).sum(0)
    return original.lerp(mixture, torch.rand(count, 1, 1, 1, device=device)).clamp_(0, 1).to(images.dtype)


def filtered(images: Tensor, deviation: float) -> Tensor:
    """Apply a random 3 x 3 filter to each image. Its channels share the kernel."""
    kernels = deviation * torch.randn(len(images), 1, 3, 3, device=images.device)
    # The authors' code has this impulse in a corner, which also shifts the image by a pixel.
    kernels[:, :, 1, 1] += 1
    by_channel = functional.conv2d(images.transpose(0, 1), kernels, padding=1, groups=len(images))
    return by_channel.transpose(0, 1).clamp(0, 1)


def recoloured(images: Tensor, variance: float, frequencies: range) -> Tensor:
    """Apply a smooth random tone curve to each channel of each image."""
    amplitudes = torch.randn(len(frequencies), *images.shape[:2], 1, 1, device=images.device)
    result = images.clone()
    # A frequency at a time: all at once would take up to 100 times the batch's memory.
    for frequency, amplitude in zip(frequencies, amplitudes * math.sqrt(variance), strict=True):
        result.addcmul_((images * (math.pi * frequency)).sin_(), amplitude)
    return result.clamp_(0, 1)


def warped(images: Tensor, temperature: float, cutoff: int) -> Tensor:
    """Warp all the images by one smooth random displacement field."""
    height, width = images.shape[2:]
    device = images.device
    frequencies = torch.arange(1, cutoff + 1, dtype=torch.float32, device=device)
    radii = frequencies.hypot(frequencies[:, None])
    amplitudes = torch.randn(2, cutoff, cutoff, device=device) * (radii < cutoff + 0.5) / radii
    down, across = (torch.linspace(0, 1, side, device=device) for side in (height, width))
    waves_down, waves_across = ((math.pi * axis.outer(frequencies)).sin() for axis in (down, across))
    fields = math.sqrt(temperature) * waves_down @ amplitudes @ waves_across.T
    # A field is in units of the side, and the grid runs from 0 to 1 over one pixel less.
    x = across + fields[0] * (width / max(width - 1, 1))
    y = down[:, None] + fields[1] * (height / max(height - 1, 1))
    # Clamping equals border padding, which MPS lacks in older releases of torch.
    grid = (2 * torch.stack([x, y], dim=-1) - 1).clamp_(-1, 1).expand(len(images), -1, -1, -1)
    return functional.grid_sample(images, grid, align_corners=True)


def _random_filter(images: Tensor, _: PrimeLimits) -> Tensor:
    return filtered(images, random.uniform(0, _MAX_FILTER_DEVIATION))


def _random_colours(images: Tensor, limits: PrimeLimits) -> Tensor:
    frequencies = range(1, random.randint(1, limits.frequency) + 1)
    if limits.colour_band:
        frequencies = frequencies[random.randrange(len(frequencies)) :][: limits.colour_band]
    return recoloured(images, random.uniform(0, limits.colour_variance), frequencies)


def _random_warp(images: Tensor, limits: PrimeLimits) -> Tensor:
    cutoff = random.randint(2, random.randint(3, limits.frequency))
    # From a typical shift of half a pixel to the most that does not fold the image.
    least = 1 / (math.pi * images.shape[-1] ** 2 * math.log(cutoff))
    most = 4 / (math.pi**3 * cutoff**2 * math.log(cutoff))
    return warped(images, random.uniform(least, max(least, most)), cutoff)
