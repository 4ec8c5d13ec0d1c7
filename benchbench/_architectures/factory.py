"""timm.create_model extended by the options of `VariantOptions`, and the variants that have names."""

from functools import partial
from typing import Any, cast

import timm
from timm.models import (
    load_checkpoint,
    load_pretrained,
    model_entrypoint,
    resolve_pretrained_cfg,
)
from torch import nn

from benchbench._architectures.design import OPTIONS, VariantOptions, redesign
from benchbench._architectures.registry import register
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


def _build_combined(overlap: int, name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    """Build a model of Tian et al.'s Table IV, with an overlapping patch embedding and convolutional FFNs."""
    stock = name.removeprefix("robust_")
    config = resolve_pretrained_cfg(
        name, arguments.pop("pretrained_cfg", None), arguments.pop("pretrained_cfg_overlay", None)
    )
    # Stock weights under this name would be mistaken for the paper's trained model.
    if pretrained and not config.has_weights:
        raise BenchbenchError(
            f"No weights of {name} are released. To start from stock weights, use "
            f"benchbench.create_model('{stock}', overlap={overlap}, conv_ffn=True, pretrained=True)."
        )
    network = model_entrypoint(stock)(pretrained_cfg=config, **arguments)
    redesign(network, name, VariantOptions(overlap=overlap, conv_ffn=True))
    if pretrained:
        load_pretrained(network, num_classes=network.num_classes, in_chans=arguments.get("in_chans", 3))
    return cast(nn.Module, network)


for _stock, _overlap, _head in (
    ("deit_small_patch16_224", 2, "head"),
    ("swin_tiny_patch4_window7_224", 4, "head.fc"),
    ("swin_base_patch4_window7_224", 4, "head.fc"),
):
    register(
        f"robust_{_stock}.untrained",
        partial(_build_combined, _overlap),
        first_conv="patch_embed.proj",
        fixed_input_size=True,
        classifier=_head,
    )
