"""Conditional ANT: from one backward pass, the classifier descends and the generator ascends."""

import copy
from typing import Any

import torch
from torch import Tensor

from benchbench._train.learner import Learner
from benchbench._train.methods.noisy import Noisy
from benchbench._train.schedule import Schedule


class ConditionalAnt(Noisy):
    def __init__(self, learner: Learner, schedule: Schedule) -> None:
        super().__init__(learner, schedule)
        self.history = copy.deepcopy(self.generator).requires_grad_(False)
        momentum = self.settings.history_momentum
        # By default it remembers about one epoch.
        self._momentum = 1 - 1 / schedule.steps_per_epoch if momentum is None else momentum

    def _current_noise(self, images: Tensor) -> Tensor:
        noisy: Tensor = self.generator(images)
        return noisy

    def _earlier_noise(self, images: Tensor) -> Tensor:
        noisy: Tensor = self.history(images)
        return noisy

    def after_passes(self) -> None:
        self.learner.team.average_gradients(self.generator)
        self.learner.scaler.step(self.optimiser)
        self.optimiser.zero_grad()
        with torch.no_grad():
            for earlier, current in zip(self.history.parameters(), self.generator.parameters(), strict=True):
                earlier.lerp_(current, 1 - self._momentum)

    def state(self) -> dict[str, Any]:
        return super().state() | {"history": self.history.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.history.load_state_dict(state["history"])
