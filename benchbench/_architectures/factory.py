"""An extension of timm.create_model that takes the options of `VariantOptions`."""

from typing import Any

import timm
from timm.models import load_checkpoint
from torch import nn

from benchbench._architectures.design import OPTIONS, VariantOptions, redesign
from benchbench._core.errors import BenchbenchError, describe
from benchbench._core.text import suggestion


def create_model(name: str, overlap: int = 0, conv_ffn: bool = False, **timm_arguments: Any) -> nn.Module:
    """Build a network or a variant, and explain any failure.

    `benchbench.create_model` lists the arguments.
    """
    if not isinstance(name, str):
        raise BenchbenchError(f"create_model takes a timm name, not a {type(name).__name__}.")
    if ":" not in name and not timm.is_model(name):
        hint = suggestion(name.partition(".")[0], timm.list_models())
        raise BenchbenchError(f"timm has no architecture '{name}'.{hint or ' See timm.list_models().'}")
    try:
        return build(name, overlap=overlap, conv_ffn=conv_ffn, **timm_arguments)
    except BenchbenchError:
        raise
    except Exception as error:  # Constructors, loaders and the Hub client share no base class.
        raise BenchbenchError(
            f"Cannot build {name} ({describe(error)}). Check its arguments and any weights they name."
        ) from error


def build(name: str, **arguments: Any) -> nn.Module:
    """Build a network or a variant, letting timm's own exceptions through."""
    options = {option: value for option in OPTIONS if (value := arguments.pop(option, None)) is not None}
    design = VariantOptions(**options)
    if not design.options:
        return timm.create_model(name, **arguments)

    file, is_trained = arguments.pop("checkpoint_path", None), bool(arguments.get("pretrained"))
    if is_trained and design.removes_layers:
        raise _cannot_start_from_stock(name)
    network = timm.create_model(name, **arguments)
    file_is_stock = bool(file) and _loads(network, file)
    if file_is_stock and design.removes_layers:
        raise _cannot_start_from_stock(name)
    redesign(network, name, design, keep_function=is_trained or file_is_stock)
    if file and not file_is_stock:
        load_checkpoint(network, str(file))
    return network


def _loads(network: nn.Module, file: object) -> bool:
    try:
        load_checkpoint(network, str(file))
    except RuntimeError:
        return False
    return True


def _cannot_start_from_stock(name: str) -> BenchbenchError:
    return BenchbenchError(
        f"The stock weights of {name} need the layers that this variant removes. Train it from scratch."
    )
