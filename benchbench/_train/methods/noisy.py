"""What both kinds of adversarial noise training share: a batch that is half clean and half noisy."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from benchbench._train.augment import batches
from benchbench._train.learner import Learner
from benchbench._train.methods.generator import NoiseGenerator
from benchbench._train.methods.plain import Plain
from benchbench._train.schedule import Schedule

_EARLIER_SHARE = 0.2


class Noisy(Plain, ABC):
    def __init__(self, learner: Learner, schedule: Schedule) -> None:
        super().__init__(learner, schedule)
        self._recipe, self.settings = schedule.recipe, schedule.recipe.ant
        self.generator, self.optimiser = self._new_generator(self.settings.generator_lr)

    def _new_generator(self, lr: float) -> tuple[NoiseGenerator, torch.optim.Adam]:
        generator = NoiseGenerator(self.settings, is_conditional=self._recipe.method == "conditional-ant")
        generator.to(self.learner.team.device)
        ascends = self.settings.objective == "true_label"
        return generator, torch.optim.Adam(generator.parameters(), lr, maximize=ascends)

    @abstractmethod
    def _current_noise(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def _earlier_noise(self, images: Tensor) -> Tensor: ...

    def half_noisy(self, images: Tensor) -> Tensor:
        """50% clean, then 30% from the generator as it is, then 20% from what it was."""
        half, earlier = len(images) // 2, round(_EARLIER_SHARE * len(images))
        parts = images.split([half, half - earlier, earlier])
        with torch.no_grad():
            replayed = self._earlier_noise(parts[2])
        return torch.cat([parts[0], self._current_noise(parts[1]), replayed])

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        mixing, targets = self.settings.mixing, self.targets(labels)
        if mixing == "early":
            images, targets = batches.mix(images, targets, self.augment)
        if self.settings.duplicate:
            images, targets = torch.cat([images, images]), torch.cat([targets, targets])
        inputs = self.shown(self.half_noisy(images))
        if mixing == "early":
            return inputs, targets
        if mixing == "full":
            return batches.mix(inputs, targets, self.augment)
        clean, noisy = (
            batches.mix(*half, self.augment) for half in zip(inputs.chunk(2), targets.chunk(2), strict=True)
        )
        return torch.cat([clean[0], noisy[0]]), torch.cat([clean[1], noisy[1]])

    def state(self) -> dict[str, Any]:
        return {"generator": self.generator.state_dict(), "optimiser": self.optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.generator.load_state_dict(state["generator"])
        self.optimiser.load_state_dict(state["optimiser"])
