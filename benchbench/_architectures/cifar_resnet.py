"""The CIFAR ResNets of He et al., arXiv 1512.03385, section 4.2.

The keys are those of akamaster/pytorch_resnet_cifar10, so its released weights load as they are.
"""

from functools import partial
from typing import Any

from timm.models import build_model_with_cfg
from torch import Tensor, nn

from benchbench._architectures.registry import CIFAR10, register
from benchbench._core.errors import BenchbenchError


class _PaddedShortcut(nn.Module):
    """The paper's option A shortcut, which keeps every second pixel and adds zero channels on both sides."""

    def forward(self, maps: Tensor) -> Tensor:
        """Return the maps at half the resolution and twice the width."""
        added = maps.shape[1] // 2
        return nn.functional.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, added, added))


class _Block(nn.Module):
    """Two 3 x 3 convolutions and a shortcut. A block that doubles the width halves the resolution."""

    def __init__(self, inputs: int, outputs: int, *, projection: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity() if inputs == outputs else _PaddedShortcut()
        if projection and inputs != outputs:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, maps: Tensor) -> Tensor:
        """Return the block's output."""
        residual: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        residual += self.downsample(maps)
        return residual.relu_()


def _stage(inputs: int, outputs: int, blocks: int, *, projection: bool) -> nn.Sequential:
    return nn.Sequential(
        *(_Block(outputs if index else inputs, outputs, projection=projection) for index in range(blocks))
    )


class CifarResNet(nn.Module):
    """A ResNet with a 3 x 3 stem, three stages of 16, 32 and 64 channels, and a linear head.

    With `projection`, a shortcut that widens is a 1 x 1 convolution, which is the paper's option B.
    """

    def __init__(
        self, depth: int, num_classes: int = 10, in_chans: int = 3, projection: bool = False
    ) -> None:
        super().__init__()
        blocks = (depth - 2) // 6
        self.num_classes = num_classes
        self.conv1 = nn.Conv2d(in_chans, 16, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks, projection=projection)
        self.layer2 = _stage(16, 32, blocks, projection=projection)
        self.layer3 = _stage(32, 64, blocks, projection=projection)
        self.linear = nn.Linear(64, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        maps = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu_())))
        logits: Tensor = self.linear(maps.mean((2, 3)))
        return logits


def _build(depth: int, name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    if pretrained:
        raise BenchbenchError(f"benchbench has no weights of {name} to download. Give a checkpoint file.")
    return build_model_with_cfg(CifarResNet, name, pretrained, depth=depth, **arguments)


for _depth in (20, 32, 44, 56, 110, 1202):
    register(
        f"cifar_resnet{_depth}.untrained",
        partial(_build, _depth),
        **CIFAR10,
        first_conv="conv1",
        classifier="linear",
    )
