"""A network together with what is known about it."""

import hashlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchbench._errors import BenchbenchError
from benchbench._models.built import Built
from benchbench._results.model_info import ModelInfo


class Classifier(nn.Module):
    """Takes N x 3 x H x W pixels in 0..1, normalises them and runs `network`."""

    def __init__(self, built: Built, info: ModelInfo) -> None:
        super().__init__()
        self.network = network = built.network
        self.name = built.name
        self._built = built
        self.info = info
        self.training = getattr(network, "training", False)  # Frozen TorchScript has no mode.
        self._mean: Tensor
        self._std: Tensor
        device = next((parameter.device for parameter in network.parameters()), None)
        for buffer, values in (("_mean", info.mean), ("_std", info.std)):
            channels = torch.tensor(values, dtype=torch.float32, device=device).view(1, 3, 1, 1)
            self.register_buffer(buffer, channels, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        output: Tensor = self.network((pixels - self._mean) / self._std)
        return output


def _tensors(network: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, entry in sorted(network.state_dict().items()):
        # A quantised layer packs its weight and bias into one tuple.
        for value in entry if isinstance(entry, tuple) else [entry]:
            if isinstance(value, Tensor):
                yield key, value


def weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for key, tensor in _tensors(network):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise BenchbenchError(f"The model's {key} has no values yet. Load its weights first.")
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        # Not reshape alone: a one-element tensor may keep a stride that view() refuses.
        flat = plain.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()
