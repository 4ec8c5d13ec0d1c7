"""The weights that quantising or freezing has taken out of a network's `parameters()`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn


def packed_weights(network: nn.Module) -> Iterator[Tensor]:
    """Yield the weights and biases of quantised layers, and the constants of frozen TorchScript."""
    held = [getattr(module, "_packed_params", None) for module in network.modules()]
    if isinstance(network, torch.jit.ScriptModule) and not network.state_dict():
        held += network.code_with_constants[1].const_mapping.values()
    for item in held:
        if isinstance(item, torch.ScriptObject) and item._has_method("unpack"):  # type: ignore[attr-defined]
            yield from (part for part in item.unpack() if isinstance(part, Tensor))  # type: ignore[attr-defined]
        elif isinstance(item, Tensor):
            yield item


def quantises_by_batch(network: nn.Module) -> bool:
    """Return whether some layer picks the scale of its rounding from the batch that it is given."""
    if isinstance(network, torch.jit.ScriptModule):
        return "_dynamic" in str(network.inlined_graph)
    return any("quantized.dynamic" in type(module).__module__ for module in network.modules())
