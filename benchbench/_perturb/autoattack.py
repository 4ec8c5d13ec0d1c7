"""The four attacks of AutoAttack (Croce and Hein 2020), run through pyautoattack.

The library draws random numbers for a whole batch at once, so an image's result would depend on the rest of
its batch. Here every image gets the draws that it would get alone. That means patching the library's objects,
which is why its version is pinned.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from benchbench._perturb.attacks import Network

_NORMS = {"linf": "Linf", "l2": "L2"}
_MAX_TARGETS = 9
# The library's only message is about zero gradients, for which we have a warning of our own.
_SILENT = logging.Logger("autoattack", logging.CRITICAL)


class AutoAttackSuite:
    """The standard version's four attacks, set up for one model, norm and eps."""

    def __init__(
        self, model: Network, device: torch.device, *, norm: str, eps: float, classes: int, queries: int
    ) -> None:
        import pyautoattack

        self._suite = suite = pyautoattack.AutoAttack(
            model, norm=_NORMS[norm], eps=eps, version="standard", device=device
        )
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(_MAX_TARGETS, classes - 1)
        suite.fab.targeted = True
        suite.square.n_queries = queries
        self._starts = torch.Generator()
        for apgd in (suite.apgd, suite.apgd_targeted):
            apgd.logger = _SILENT
            _share_starts(apgd, self._starts)
        _share_signs(suite.square)

    def perturb(self, name: str, images: Tensor, labels: Tensor, seed: int) -> Tensor:
        """Run the attack called `name`. An image that it cannot break is returned unchanged."""
        suite = self._suite
        attack = {
            "apgd-ce": suite.apgd,
            "apgd-t": suite.apgd_targeted,
            "fab-t": suite.fab,
            "square": suite.square,
        }[name]
        attack.seed = seed
        self._starts.manual_seed(seed)
        # The library reseeds every GPU's generator, so all of them are restored afterwards.
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(devices=gpus), torch.no_grad():
            attacked: Tensor = attack.perturb(images.contiguous(), labels)
        return attacked.detach()


def _share_starts(apgd: Any, generator: torch.Generator) -> None:
    """Patch APGD so that every image in a batch starts from the same random offset."""
    run = apgd.attack_single_run

    def from_shared_start(images: Tensor, labels: Tensor) -> Any:
        shape = (1, *images.shape[1:])
        if apgd.norm == "Linf":
            draw = 2 * torch.rand(shape, generator=generator) - 1
        else:
            draw = torch.randn(shape, generator=generator)
        return run(images, labels, x_init=images + apgd.eps * apgd.normalize(draw.to(images.device)))

    apgd.attack_single_run = from_shared_start


def _share_signs(square: Any) -> None:
    """Patch Square so that every image in a batch gets the same random signs."""
    draw = square.random_choice

    def for_one_image(shape: list[int]) -> Any:
        # Only a shape of four axes starts with the batch. Square already shares its other draws.
        return draw([1, *shape[1:]]).expand(shape) if len(shape) == 4 else draw(shape)

    square.random_choice = for_one_image
