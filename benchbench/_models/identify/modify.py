"""Changes to a built network that its library has no argument for."""

from torch import nn


def stride_first(network: nn.Module) -> None:
    """Move each bottleneck's stride from its 3 x 3 convolution to the first 1 x 1 one, as in He et al."""
    for block in network.modules():
        first, second = getattr(block, "conv1", None), getattr(block, "conv2", None)
        if isinstance(first, nn.Conv2d) and isinstance(second, nn.Conv2d) and hasattr(block, "conv3"):
            first.stride, second.stride = second.stride, first.stride


def set_stem(network: nn.Module, conv1: tuple[int, int, int] | None, *, maxpool: bool) -> None:
    """Give a ResNet's first convolution this kernel size, stride and padding, and keep or drop its pool."""
    first = getattr(network, "conv1", None)
    if not (isinstance(first, nn.Conv2d) and hasattr(network, "maxpool")):
        raise ValueError("conv1 and maxpool are only for ResNets whose stem is one convolution")
    if conv1 is not None:
        kernel, stride, padding = conv1
        network.conv1 = nn.Conv2d(first.in_channels, first.out_channels, kernel, stride, padding, bias=False)
    if not maxpool:
        network.maxpool = nn.Identity()


def set_input_channels(network: nn.Module, channels: int) -> None:
    """Make the network's first convolution read this many channels."""
    first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    first.in_channels = channels
    first.weight = nn.Parameter(first.weight.new_zeros(first.out_channels, channels, *first.kernel_size))
