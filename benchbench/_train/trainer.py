"""The classifier together with its optimiser, mixed precision and weight average."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from timm.optim import create_optimizer_v2  # type: ignore[attr-defined]
from timm.utils.model_ema import ModelEmaV3
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from benchbench._core.device import (
    arithmetic,
    check_precision,
    guard_batch_norms,
    is_out_of_memory,
    needs_contiguous_gradients,
)
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.precision import Arithmetic
from benchbench._models.sources.trained import TrainingCard
from benchbench._train.distributed import RankGroup
from benchbench._train.patch_embedding import speed_up_patch_embedding
from benchbench._train.recipe import Recipe


def _precision(recipe: Recipe, device: torch.device) -> Arithmetic:
    if recipe.precision != "auto":
        check_precision(device, recipe.precision)
        return recipe.precision
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


class Trainer:
    """The classifier and what updates it: the optimiser, gradient scaler and EMA."""

    def __init__(self, network: nn.Module, card: TrainingCard, recipe: Recipe, group: RankGroup) -> None:
        self.group, self.classes = group, len(card.classes)
        self.precision = _precision(recipe, group.device)
        self.network = network.to(group.device).train()
        self._mean, self._std = (
            torch.tensor(values, device=group.device).view(1, 3, 1, 1) for values in (card.mean, card.std)
        )
        guard_batch_norms(network, group.device)
        speed_up_patch_embedding(network)
        self._layout = self._working_layout(card)
        self._settings = settings = recipe.optimiser
        # timm leaves biases, norms, position terms and the class token out of the decay.
        self.optimiser = create_optimizer_v2(
            network,
            "momentum" if settings.kind == "sgd" else settings.kind,
            settings.lr,
            settings.weight_decay,
            settings.momentum,
        )
        self.scaler = self.new_scaler()
        self.ema = ModelEmaV3(network, settings.ema_decay) if settings.ema_decay else None
        self._parallel = group.parallel(network)

    def _working_layout(self, card: TrainingCard) -> torch.memory_format:
        """Return channels-last, which is faster, if the network and device allow it, else contiguous.

        The trial pass also checks the network's input size and number of outputs.
        """
        failure = ""
        faster = [] if needs_contiguous_gradients(self.group.device) else [torch.channels_last]
        for self._layout in (*faster, torch.contiguous_format):
            images = torch.rand(2, 3, card.input_size, card.input_size, device=self.group.device)
            try:
                self.network.to(memory_format=self._layout)
                with self.eval_mode():
                    logits = self.logits(images.requires_grad_())
                torch.autograd.grad(logits.sum(), images)
            except Exception as error:  # A user's network may raise any type of exception.
                if self._layout == torch.contiguous_format and is_out_of_memory(error):
                    raise torch.OutOfMemoryError(str(error)) from error
                failure = describe(error)  # The exception itself would keep its tensors alive.
                continue
            if logits.shape != (2, self.classes):
                raise BenchbenchError(
                    f"{card.arch} gives {' x '.join(map(str, logits.shape[1:]))} outputs, and the data has "
                    f"{self.classes} classes. Give it a head of that size."
                )
            return self._layout
        raise BenchbenchError(
            f"{card.arch} does not run on {card.input_size} px images ({failure}). Check "
            "model.size and model.arguments."
        )

    def new_scaler(self) -> GradScaler:
        """Return a gradient scaler, which does nothing unless the precision is fp16."""
        return GradScaler(self.group.device.type, enabled=self.precision == "fp16")

    def normalised(self, images: Tensor) -> Tensor:
        """Normalise images in 0..1 with the model's mean and std."""
        return (images - self._mean) / self._std

    def _run(self, network: nn.Module, inputs: Tensor) -> Tensor:
        with arithmetic(self.group.device, self.precision):
            logits: Tensor = network(inputs.contiguous(memory_format=self._layout))
        return logits.float()

    def logits(self, images: Tensor) -> Tensor:
        """Return the logits of images in 0..1. It bypasses DDP, so attacks and validation can use it."""
        return self._run(self.network, self.normalised(images))

    def training_logits(self, inputs: Tensor) -> Tensor:
        """Return the logits of normalised inputs, through DDP when there are several ranks."""
        return self._run(self._parallel, inputs)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        """Switch off dropout and freeze BatchNorm's statistics inside the block."""
        self.network.eval()
        try:
            yield
        finally:
            self.network.train()

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[None]:
        """Return a context that delays DDP's gradient exchange until the step's last micro-batch."""
        if is_last or not isinstance(self._parallel, nn.parallel.DistributedDataParallel):
            return nullcontext()
        no_sync: AbstractContextManager[None] = self._parallel.no_sync()
        return no_sync

    def clip(self) -> Tensor:
        """Unscale and clip the gradients, and return their norm before clipping."""
        self.scaler.unscale_(self.optimiser)
        parameters = list(self.network.parameters())
        norm = nn.utils.get_total_norm([item.grad for item in parameters if item.grad is not None])
        if self._settings.clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._settings.clip_norm, norm)
        return norm

    def update(self, lr: float) -> None:
        """Take an optimiser step at the learning rate `lr`, and update the EMA."""
        for parameter_group in self.optimiser.param_groups:
            parameter_group["lr"] = lr
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        # Only the first rank saves, so BatchNorm's statistics must be the same on every rank.
        statistics = [buffer for name, buffer in self.network.named_buffers() if ".running_" in f".{name}"]
        self.group.average(statistics)
        if self.ema:
            self.ema.update(self.network)

    def state(self) -> dict[str, Any]:
        """Return the optimiser's and scaler's state. The weights are saved separately."""
        return {"optimiser": self.optimiser.state_dict(), "scaler": self.scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned."""
        self.optimiser.load_state_dict(state["optimiser"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
