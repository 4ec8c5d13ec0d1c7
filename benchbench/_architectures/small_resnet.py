"""A residual network for 32 px images that trains in minutes on a CPU."""

from typing import Any

from timm.models import resolve_pretrained_cfg
from torch import Tensor, nn

from benchbench._architectures.registry import CIFAR10, register
from benchbench._core.errors import BenchbenchError


def _convolution(inputs: int, outputs: int, *, halves: bool = False) -> nn.Sequential:
    pool = nn.MaxPool2d(2) if halves else nn.Identity()
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        pool,
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class _Stage(nn.Module):
    """A stage that halves the resolution, and then applies one residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = _convolution(inputs, outputs, halves=True)
        self.residual = nn.Sequential(_convolution(outputs, outputs), _convolution(outputs, outputs))

    def forward(self, maps: Tensor) -> Tensor:
        """Return the maps at half the resolution."""
        maps = self.down(maps)
        joined: Tensor = maps + self.residual(maps)
        return joined


class SmallResNet(nn.Module):
    """A network with a stem, two residual stages and a linear head."""

    def __init__(self, num_classes: int = 10, width: int = 24) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.stem = _convolution(3, width, halves=True)
        self.stages = nn.Sequential(_Stage(width, 2 * width), _Stage(2 * width, 4 * width))
        self.head = nn.Linear(4 * width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        logits: Tensor = self.head(self.stages(self.stem(images)).mean((2, 3)))
        return logits


def _build(name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    config = resolve_pretrained_cfg(
        name, arguments.pop("pretrained_cfg", None), arguments.pop("pretrained_cfg_overlay", None)
    )
    if pretrained:
        raise BenchbenchError(
            f"No weights of {name} are released. To train some, run: benchbench train cifar10-plain"
        )
    arguments.pop("cache_dir", None)
    network = SmallResNet(**arguments)
    vars(network)["pretrained_cfg"] = config.to_dict()
    return network


register("cifar_resnet8.untrained", _build, **CIFAR10)
