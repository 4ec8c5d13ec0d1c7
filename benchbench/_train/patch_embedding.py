"""A faster gradient through a transformer's patch embedding, for the methods that need the images' own."""

from torch import Tensor, nn
from torch.nn import functional


class _PatchConvolution(nn.Conv2d):
    """A convolution over patches that do not overlap, computed as a 1 x 1 one over their stacked pixels.

    Otherwise the gradient of DeiT's three input channels costs several times the rest of the layer.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Return what nn.Conv2d returns, up to rounding."""
        height, width = self.kernel_size
        if not input.requires_grad or input.dim() != 4 or input.shape[2] % height or input.shape[3] % width:
            return super().forward(input)
        grid = input.reshape(*input.shape[:2], -1, height, input.shape[3] // width, width)
        # Channels last throughout, so that whole rows of a patch are copied at once.
        patches, weight = (
            grid.permute(0, 2, 4, 3, 5, 1).flatten(3),
            self.weight.permute(0, 2, 3, 1).flatten(1),
        )
        return functional.conv2d(patches.permute(0, 3, 1, 2), weight[..., None, None], self.bias)


def speed_up_patch_embedding(network: nn.Module) -> None:
    """Change the class of each layer that cuts an image into patches. Its weights and their keys stay."""
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.kernel_size == layer.stride != (1, 1)
            and (layer.in_channels, layer.padding, layer.dilation, layer.groups) == (3, (0, 0), (1, 1), 1)
        ):
            layer.__class__ = _PatchConvolution
