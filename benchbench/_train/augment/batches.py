"""Augmentation of whole batches on the training device, and the loss.

No function here changes its input.
"""

# Each micro-batch reseeds NumPy's global generator, which timm draws from too.
# ruff: noqa: NPY002

import random

import numpy as np
import torch
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import to_device
from benchbench._train.augment.prime import PRESETS, prime
from benchbench._train.augment.settings import Augment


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
