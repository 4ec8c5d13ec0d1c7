"""A classifier on a device, which takes batches of pixels and returns checked logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from benchbench._core.device import (
    arithmetic,
    is_out_of_memory,
    needs_contiguous_gradients,
    seeded_randomness,
    to_device,
    to_unit_floats,
)
from benchbench._core.errors import BenchbenchError, describe, option
from benchbench._core.notices import warn
from benchbench._core.precision import Arithmetic
from benchbench._core.sizes import sides
from benchbench._core.temporary import swapped
from benchbench._data.decode.pixels import Pixels
from benchbench._models.loaded_model import ABSENT, Classifier, chosen_output, constants_on, use_a_probe

_Output = TypeVar("_Output")


def _no_gradients() -> str:
    return (
        "It is scored with gradients off, on a copy of its weights, so it cannot adapt by gradient steps. "
        f"Give the network without that step, and the method with {option('adapt')}."
    )


@contextmanager
def temporarily_on_device(
    model: nn.Module, device: torch.device, layout: torch.memory_format
) -> Iterator[None]:
    """Put a model on the device, in eval mode and float32, and hand it back untouched afterwards.

    Module.to() would rewrite the caller's parameters and gradients in place, and a deep copy would
    part the model from its hooks. So stand-ins take the tensors' places for a while.
    """
    stand_ins: dict[int, Tensor] = {}
    is_rearranged = layout == torch.channels_last or needs_contiguous_gradients(device)

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) not in stand_ins:
            moved = tensor.detach().to(
                device,
                torch.float32 if tensor.is_floating_point() else tensor.dtype,
                copy=True,  # Some modules write to their tensors in eval(), or in every forward pass.
                memory_format=layout if is_rearranged and tensor.dim() == 4 else torch.preserve_format,
            )
            is_parameter = isinstance(tensor, nn.Parameter)
            stand_ins[id(tensor)] = nn.Parameter(moved, requires_grad=False) if is_parameter else moved
        return stand_ins[id(tensor)]

    with ExitStack() as restore:
        restore.enter_context(constants_on(model, device))
        for module in model.modules():
            # accelerate wraps `forward` in the autocast of training, and keeps the plain one beside it.
            if plain := vars(module).get("_original_forward"):
                restore.enter_context(swapped([(vars(module), "forward", plain)]))
            slots: list[dict[str, Any]] = [module._parameters, module._buffers]
            for tensors in slots:
                for name, tensor in list(tensors.items()):
                    if tensor is not None:
                        restore.callback(tensors.__setitem__, name, tensor)
                        tensors[name] = stand_in(tensor)
        modes = [(module, module.training) for module in model.modules() if hasattr(module, "training")]
        restore.callback(_restore_modes, modes)
        try:
            model.eval()
        except NotImplementedError as error:
            raise BenchbenchError(
                f"The model cannot be put in eval mode ({describe(error)}). "
                "Pass the module it was exported from."
            ) from error
        restore.enter_context(torch.no_grad())
        restore.enter_context(seeded_randomness(device))
        yield


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Go through train(), parents first, because a module may do more there than set the flag."""
    for module, training in modes:
        if module.training != training:
            try:
                module.train(training)
            except NotImplementedError:
                module.training = training


class ForwardFailed(BenchbenchError):
    """The error for a model whose own code raised, or gave no row of logits for each image."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause or message


@dataclass(frozen=True)
class DeviceModel:
    """A classifier together with how it runs: its device, precision, memory layout and class mapping."""

    classifier: Classifier
    device: torch.device
    precision: Arithmetic
    layout: torch.memory_format = torch.contiguous_format
    gives_probabilities: bool = False
    width: int | None = None
    """How many outputs it must give, once that is known."""
    columns: tuple[int, ...] | None = None
    """The output for each of a benchmark's classes. None takes the outputs as they are."""
    is_binary: bool = False
    """Whether its one output stands for two classes, as the second one's score against the first."""
    compiled: bool = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """Set the model up for forward passes, for the length of the block."""
        with (
            temporarily_on_device(self.classifier, self.device, self.layout),
            arithmetic(self.device, self.precision),
        ):
            yield

    def logits(self, pixels: Pixels) -> Tensor:
        """Return float32 logits for a batch of pixels. Call it inside `active`."""
        with explaining_lack_of_memory(self.device):
            return self.forward(torch.from_numpy(pixels).to(self.device))

    def logits_in_batches(self, pixels: Pixels, batch_size: int) -> Tensor:
        """Return `logits` on the CPU, from smaller batches if memory runs out."""
        with explaining_lack_of_memory(self.device):
            batch, rest, parts = AdaptiveBatchSize(self, batch_size, warns=False), pixels, []

            def forward(count: int) -> Tensor:
                return self.forward(torch.from_numpy(rest[:count]).to(self.device)).cpu()

            while len(rest):
                count, logits = batch.run(len(rest), forward)
                rest = rest[count:]
                parts.append(logits)
            return torch.cat(parts)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return logits for pixels on the device: uint8 N x H x W x 3, or floats N x 3 x H x W in 0..1."""
        classifier, is_bytes = self.classifier, pixels.dtype == torch.uint8
        is_normalised = is_bytes and not self.compiled
        if is_normalised:
            pixels = self._normalised(pixels)
        elif is_bytes:
            pixels = to_unit_floats(pixels, channels_last=self.layout == torch.channels_last)
        else:
            pixels = pixels.contiguous(memory_format=self.layout)
        try:
            output = classifier._run(pixels) if is_normalised else self._module(pixels)
        except (torch.OutOfMemoryError, BenchbenchError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            info = self.classifier.info
            shape = len(pixels), 1 if info.channels == "grey" else 3, *pixels.shape[2:]
            raise ForwardFailed(
                f"{self.classifier.name} fails on a {' x '.join(map(str, shape))} "
                f"batch on {self.device} ({describe(error)}). "
                + (_no_gradients() if "require grad" in str(error) else "Check the model's code."),
                describe(error),
            ) from error
        logits = self._as_class_scores(output, len(pixels)).float()
        if self.is_binary:
            # The softmax of (0, z) is the sigmoid of z.
            logits = torch.cat(
                [1 - logits if self.gives_probabilities else torch.zeros_like(logits), logits], 1
            )
        if self.gives_probabilities:
            logits = logits.masked_fill(logits == 0, torch.finfo(torch.float32).tiny).log()
        if self.columns is None:
            return logits
        return logits[:, self._columns].masked_fill(self._columns == ABSENT, -torch.inf)

    def _normalised(self, pixels: Tensor) -> Tensor:
        """Return (pixels / 255 - mean) / std, bit for bit, in two passes over one new tensor."""
        levels = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=self.layout)
        white, minus_mean, std = self._constants
        return torch.addcdiv(minus_mean, levels, white, out=levels).div_(std)

    @cached_property
    def _constants(self) -> tuple[Tensor, ...]:
        info = self.classifier.info
        channels = torch.tensor([[-value for value in info.mean], info.std], dtype=torch.float32)
        # Repeating mean and std along a row lets a CPU vectorise over rows, not over three values.
        rows = channels.view(2, 3, 1, 1).expand(-1, -1, -1, sides(info.input_size)[1])
        both = to_device(rows.contiguous(memory_format=self.layout), self.device)
        return torch.full((), 255.0, dtype=torch.float32, device=self.device), both[:1], both[1:]

    @cached_property
    def _module(self) -> Callable[[Tensor], object]:
        return torch.compile(self.classifier, dynamic=False) if self.compiled else self.classifier

    @cached_property
    def _columns(self) -> Tensor:
        return torch.tensor(self.columns, device=self.device)

    def _as_class_scores(self, output: object, images: int) -> Tensor:
        name = self.classifier.name
        output = chosen_output(output, None, name)
        # A model that ends in squeeze() loses the batch axis of a single image.
        scores = output[None] if images == 1 and output.dim() == 1 else output
        if scores.is_floating_point() and scores.dim() < 2 and scores.numel() == images:
            scores = scores.reshape(images, 1)  # Binary models often drop the axis of their one output.
        if scores.dim() < 2 or len(scores) != images or scores.numel() != images * scores.shape[1]:
            raise ForwardFailed(
                f"{name} returns shape {list(output.shape)} for {images} images, not [{images}, classes]. "
                f"Check that it has its classifier head. {use_a_probe()}"
            )
        if self.width not in (None, scores.shape[1]):
            raise ForwardFailed(
                f"{name} returns {scores.shape[1]:,} outputs here and {self.width:,} elsewhere. Check its "
                "code."
            )
        return scores.flatten(1)


def invalid_logits(name: str, where: str, precision: Arithmetic) -> BenchbenchError:
    """Return the error for logits that give no distribution."""
    overflow = (
        f"Try {option('precision', 'bf16')} or fp32; if that fails too, check"
        if precision == "fp16"
        else "Check"
    )
    return BenchbenchError(
        f"{name} gives NaN or infinite logits for {where}. "
        f"{overflow} the weights for a diverged training run, "
        f"and {option('mean')} and {option('std')}."
    )


@dataclass
class AdaptiveBatchSize:
    """A batch size that halves whenever the device runs out of memory."""

    model: DeviceModel
    size: int
    warns: bool = True
    pads: bool = False
    """Whether a short batch is computed at the full size."""

    def run(self, available: int, compute: Callable[[int], _Output]) -> tuple[int, _Output]:
        """Call `compute` with as many of the available images as fit. Return that count and its output."""
        while True:
            count = min(self.size, available)
            try:
                return count, compute(count)
            except RuntimeError as error:
                tried = self.size if self.pads else count
                if tried == 1 or not is_out_of_memory(error):
                    raise
            # Only out here has the exception let go of the failed pass's tensors.
            self.size = tried // 2
            if self.model.device.type == "cuda":
                torch.cuda.empty_cache()  # cuDNN and cuBLAS cannot use the blocks that torch keeps.
            if self.warns:
                device, name = self.model.device, self.model.classifier.name
                warn(f"A batch is too large for {device}, so {name} goes on with batches of {self.size}.")


@contextmanager
def explaining_lack_of_memory(device: torch.device) -> Iterator[None]:
    """Turn a lack of device memory into an error that says what to do."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        # The cause is quoted, because cuDNN uses the same words for an operation that it lacks.
        raise BenchbenchError(
            f"{device} ran out of memory ({describe(error, 160)}). Free some, or run again with a smaller "
            f"{option('batch_size')} or fewer models."
        ) from error
