"""Adversarial noise training (ANT) and its conditional form.

In both, a small generator learns to make noise that fools the classifier, and the classifier trains on
batches that are half clean and half noisy.
"""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchbench._core.device import seeded_randomness, tf32
from benchbench._core.notices import warn
from benchbench._models.sources.trained import Collapse
from benchbench._train.augment_batches import mix
from benchbench._train.loader import MicroBatch
from benchbench._train.noise_generator import NoiseGenerator, noise_shares
from benchbench._train.schedule import Schedule, reseed, seed_at
from benchbench._train.step import PlainTraining, Steps
from benchbench._train.trainer import Trainer

_EARLIER_FRACTION = 0.2


class NoiseTraining(PlainTraining, ABC):
    """The base class of both kinds of ANT, which holds the noise generator and builds half-noisy batches."""

    def __init__(self, trainer: Trainer, schedule: Schedule) -> None:
        super().__init__(trainer, schedule)
        self.settings = self.recipe.ant
        self.generator = self._new_generator()
        self.optimiser = self._new_optimiser(self.settings.generator_lr)

    def _new_generator(self) -> NoiseGenerator:
        generator = NoiseGenerator(self.settings, is_conditional=self.recipe.method == "conditional-ant")
        return generator.to(self.trainer.group.device)

    def _new_optimiser(self, lr: float) -> torch.optim.Adam:
        ascends = self.settings.objective == "true_label"
        return torch.optim.Adam(self.generator.parameters(), lr, maximize=ascends)

    @abstractmethod
    def _current_noise(self, images: Tensor) -> Tensor:
        """Return the images with noise from the generator as it is now."""

    @abstractmethod
    def _earlier_noise(self, images: Tensor) -> Tensor:
        """Return the images with noise from an earlier version of the generator."""

    def half_noisy(self, images: Tensor) -> Tensor:
        """Leave the first 50% of the images clean, and give 30% current noise and 20% earlier noise."""
        half, earlier = len(images) // 2, round(_EARLIER_FRACTION * len(images))
        parts = images.split([half, half - earlier, earlier])
        with torch.no_grad():
            replayed = self._earlier_noise(parts[2])
        return torch.cat([parts[0], self._current_noise(parts[1]), replayed])

    def inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Add noise to half of the images, with Mixup or CutMix where `ant.mixing` puts it."""
        mixing, targets = self.settings.mixing, self.targets(labels)
        if mixing == "early":
            images, targets = mix(images, targets, self.augment)
        if self.settings.duplicate:
            images, targets = torch.cat([images, images]), torch.cat([targets, targets])
        inputs = self.normalise_and_erase(self.half_noisy(images))
        if mixing == "early":
            return inputs, targets
        if mixing == "full":
            return mix(inputs, targets, self.augment)
        clean, noisy = (
            mix(*half, self.augment) for half in zip(inputs.chunk(2), targets.chunk(2), strict=True)
        )
        return torch.cat([clean[0], noisy[0]]), torch.cat([clean[1], noisy[1]])

    def noisy_examples(self, images: Tensor, *, untrained: bool = False) -> Tensor:
        """Return the images with the generator's noise, from draws that are the same at every call."""
        with torch.no_grad(), tf32(False), seeded_randomness(images.device):
            noisy: Tensor = self.generator(images, untrained=untrained)
        return noisy

    def diagnostics(self, examples: Callable[[], Tensor]) -> dict[str, float]:
        """Return the noise's shares in a cast and along one colour axis, and record a collapse."""
        images = examples()
        shares, start = (
            noise_shares(self.noisy_examples(images, untrained=untrained) - images)
            for untrained in (False, True)
        )
        has_collapsed = shares.has_collapsed_from(start)
        if has_collapsed and not self.collapse:
            remedy = (
                "a lower ant.eps"
                if self.settings.constraint == "whitened"
                else "--set ant.constraint=whitened, which is benchbench's own addition to ANT"
            )
            warn(
                f"The noise generator has collapsed: {shares.cast:.0f}% of its noise's energy is a colour "
                f"cast and {shares.axis:.0f}% lies along one colour axis, against {start.cast:.0f}% and "
                f"{start.axis:.0f}% untrained. The classifier may learn to ignore only that kind of noise. "
                f"Training goes on. To prevent it, train into another --out with {remedy}."
            )
        if has_collapsed:
            self.collapse = Collapse(**shares._asdict())
        return {"noise_cast": shares.cast, "noise_axis": shares.axis}

    def state(self) -> dict[str, Any]:
        """Return the state of the generator and its optimiser."""
        return {"generator": self.generator.state_dict(), "optimiser": self.optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned."""
        self.generator.load_state_dict(state["generator"])
        self.optimiser.load_state_dict(state["optimiser"])


class AlternatingAnt(NoiseTraining):
    """ANT (Rusak et al., 2020), in which each step updates the generator and then the classifier."""

    def __init__(self, trainer: Trainer, schedule: Schedule) -> None:
        super().__init__(trainer, schedule)
        self.snapshots: list[NoiseGenerator] = []
        self._scaler = trainer.new_scaler()
        self._restarts_first = self.settings.restart_when == "before_epoch"

    @tf32(False)
    def before_epoch(self, epoch: int, extra_steps: Steps) -> None:
        """Keep a snapshot of the generator, and train a new one if `ant.restart_steps` is set."""
        if self._restarts_first:
            self._restart(epoch, extra_steps)
            self.snapshots.append(copy.deepcopy(self.generator))
        elif epoch:
            self.snapshots.append(copy.deepcopy(self.generator))
            if self.settings.restart_steps:
                self._restart(epoch, extra_steps)

    def _restart(self, epoch: int, extra_steps: Steps) -> None:
        reseed(seed_at(self.recipe.seed, "restart", epoch))
        self.generator = self._new_generator()
        self.optimiser = self._new_optimiser(self.settings.restart_lr)
        with closing(extra_steps()) as steps:
            for micro_batches in islice(steps, self.settings.restart_steps):
                self.before_passes(micro_batches)
        self.optimiser = self._new_optimiser(self.settings.generator_lr)

    def before_passes(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Take one generator step against the classifier, which stays unchanged."""
        trainer = self.trainer
        for micro_batch in micro_batches:
            reseed(seed_at(micro_batch.seed, "attack"), trainer.group.device)
            labels = micro_batch.labels
            if self.settings.objective == "random_target":
                labels = torch.randint_like(labels, trainer.classes)
            with trainer.eval_mode():
                loss = functional.cross_entropy(trainer.logits(self.generator(micro_batch.images)), labels)
            self._scaler.scale(loss / len(micro_batches)).backward(inputs=list(self.generator.parameters()))
        trainer.group.average_gradients(self.generator)
        self._scaler.step(self.optimiser)
        self._scaler.update()
        self.optimiser.zero_grad()

    def _current_noise(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            noisy: Tensor = self.generator(images)
        return noisy

    def _earlier_noise(self, images: Tensor) -> Tensor:
        """Use another random snapshot for each half of the images, or the generator in the first epoch."""
        if len(self.snapshots) > 1:
            chosen = random.sample(self.snapshots, 2)
        else:
            # A lone snapshot from before an epoch means that this is the first one.
            chosen = 2 * (self.snapshots if self.snapshots and not self._restarts_first else [self.generator])
        return torch.cat([earlier(part) for earlier, part in zip(chosen, images.chunk(2), strict=False)])

    def state(self) -> dict[str, Any]:
        """Return the base state, with the snapshots and the generator's gradient scaler."""
        snapshots = [snapshot.state_dict() for snapshot in self.snapshots]
        return super().state() | {"snapshots": snapshots, "scaler": self._scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned."""
        super().restore(state)
        self.snapshots = [copy.deepcopy(self.generator) for _ in state["snapshots"]]
        for snapshot, weights in zip(self.snapshots, state["snapshots"], strict=True):
            snapshot.load_state_dict(weights)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


class ConditionalAnt(NoiseTraining):
    """Conditional ANT (Tian et al., 2022), whose noise depends on the image.

    One backward pass serves both networks: the classifier descends the loss and the generator ascends it.
    Earlier noise comes from `history`, a moving average of the generator.
    """

    def __init__(self, trainer: Trainer, schedule: Schedule) -> None:
        super().__init__(trainer, schedule)
        self.history = copy.deepcopy(self.generator).requires_grad_(False)
        momentum = self.settings.history_momentum
        # By default the average spans about one epoch.
        self._momentum = 1 - 1 / schedule.steps_per_epoch if momentum is None else momentum

    def _current_noise(self, images: Tensor) -> Tensor:
        noisy: Tensor = self.generator(images)
        return noisy

    def _earlier_noise(self, images: Tensor) -> Tensor:
        noisy: Tensor = self.history(images)
        return noisy

    def after_passes(self) -> None:
        """Update the generator from the classifier's backward pass, and then its moving average."""
        self.trainer.group.average_gradients(self.generator)
        self.trainer.scaler.step(self.optimiser)
        self.optimiser.zero_grad()
        with torch.no_grad():
            for earlier, current in zip(self.history.parameters(), self.generator.parameters(), strict=True):
                earlier.lerp_(current, 1 - self._momentum)

    def state(self) -> dict[str, Any]:
        """Return the base state, with the generator's moving average."""
        return super().state() | {"history": self.history.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned."""
        super().restore(state)
        self.history.load_state_dict(state["history"])
