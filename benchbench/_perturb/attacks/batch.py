"""The state of one batch of images while a benchmark attacks it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchbench._perturb.attacks.masking import gradient_sizes, survives_any_eps
from benchbench._results.rows import ALREADY_WRONG, Flaw


@dataclass
class AttackBatch:
    """Images under one eps, with the logits and columns gathered for their rows.

    A row keeps the very logits that decided it. An attack may leave an image so near the boundary that
    another pass, in another batch, would put it back.
    """

    model: Callable[[Tensor], Tensor]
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
            sizes = gradient_sizes(self.model, self.images[places], self.labels[places]).cpu().numpy()
            self.columns["flaw"][np.compress(sizes == 0, places)] = Flaw.ZERO_GRADIENT.value
            self.columns["flaw"][np.compress(~np.isfinite(sizes), places)] = Flaw.NON_FINITE_GRADIENT.value

    def _still_correct(self) -> list[int]:
        # NaN logits are left as they are, so that the run stops with the error for them.
        is_correct = (self.logits.argmax(1) == self.labels) & ~self.logits.isnan().any(1)
        return is_correct.nonzero()[:, 0].tolist()
