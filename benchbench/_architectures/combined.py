"""The three models of Tian et al.'s Table IV, registered with timm.

Each combines an overlapping patch embedding with convolutional FFNs.
"""

from typing import Any, cast

from timm.models import (
    generate_default_cfgs,
    load_pretrained,
    model_entrypoint,
    register_model,
    resolve_pretrained_cfg,
)
from torch import nn

from benchbench._architectures.config import imagenet_config
from benchbench._architectures.design import VariantOptions, redesign
from benchbench._core.errors import BenchbenchError

_SHARED = {"first_conv": "patch_embed.proj", "fixed_input_size": True}

# timm looks up `default_cfgs` in the module of each model that it registers.
default_cfgs = generate_default_cfgs(
    {
        "robust_deit_small_patch16_224.untrained": imagenet_config(**_SHARED),
        "robust_swin_tiny_patch4_window7_224.untrained": imagenet_config(**_SHARED, classifier="head.fc"),
        "robust_swin_base_patch4_window7_224.untrained": imagenet_config(**_SHARED, classifier="head.fc"),
    }
)


def _combined(stock: str, overlap: int, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    name = f"robust_{stock}"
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


@register_model
def robust_deit_small_patch16_224(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """Build DeiT-S with an overlap of 2 and convolutional FFNs."""
    return _combined("deit_small_patch16_224", 2, pretrained, arguments)


@register_model
def robust_swin_tiny_patch4_window7_224(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """Build Swin-T with an overlap of 4 and convolutional FFNs."""
    return _combined("swin_tiny_patch4_window7_224", 4, pretrained, arguments)


@register_model
def robust_swin_base_patch4_window7_224(pretrained: bool = False, **arguments: Any) -> nn.Module:
    """Build Swin-B with an overlap of 4 and convolutional FFNs."""
    return _combined("swin_base_patch4_window7_224", 4, pretrained, arguments)
