"""The classifiers of fastai's vision_learner, built with fastai's keys but without fastai.

Such a model is a Sequential of a body, which is a timm or torchvision network without its classifier, and a
head of pooling, BatchNorm and linear layers.
"""

import re
from collections.abc import Mapping
from itertools import takewhile

import torch
from torch import Tensor, nn

_Shapes = Mapping[str, tuple[int, ...]]

_HEAD_KEY = re.compile(r"1\.(?P<index>\d{1,2})\.(weight|bias|running_mean|running_var|num_batches_tracked)")


class TimmBody(nn.Module):
    """A timm network without a classifier, run up to its last feature map if it has one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._gives_maps = vars(model)["pretrained_cfg"].get("pool_size") is not None

    def forward(self, images: Tensor) -> Tensor:
        """Return the features."""
        features: Tensor = self.model.forward_features(images) if self._gives_maps else self.model(images)  # type: ignore[operator]
        return features


def torchvision_body(network: nn.Module) -> nn.Sequential:
    """Return the layers of a torchvision network that come before its pooling and classifier."""
    before = takewhile(lambda child: child[0] not in ("avgpool", "classifier"), network.named_children())
    return nn.Sequential(*(module for _, module in before))


class _Head(nn.Sequential):
    """A head that pools features for its layers: maximum and mean joined, or the mean if only that fits."""

    width: int

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits."""
        if features.dim() == 4:
            mean = features.mean((2, 3))
            features = mean if mean.shape[1] == self.width else torch.cat([features.amax((2, 3)), mean], 1)
        for layer in self:
            features = layer(features)
        return features


def _head_weights(shapes: _Shapes) -> dict[int, tuple[int, ...]]:
    """Return the shape of each weight in the head, by its layer's position."""
    found = {
        int(match["index"]): shape
        for key, shape in shapes.items()
        if (match := _HEAD_KEY.fullmatch(key)) and key.endswith(".weight")
    }
    return dict(sorted(found.items()))


def has_fastai_head(shapes: _Shapes) -> bool:
    """Return whether these are a body and a head of BatchNorm and linear layers, as fastai lays them out."""
    weights = _head_weights(shapes)
    linear = [index for index, shape in weights.items() if len(shape) == 2]
    norms = [index for index in weights if f"1.{index}.running_mean" in shapes]
    return (
        all(key.startswith("0.") or _HEAD_KEY.fullmatch(key) for key in shapes)
        and bool(linear and norms)
        and sorted(linear + norms) == list(weights)
        and all(len(weights[index]) == 1 for index in norms)
        # One activation lies between a hidden linear layer and the next BatchNorm.
        and all(index + 1 not in weights and index + 2 in norms for index in linear[:-1])
    )


def with_fastai_head(body: nn.Module, shapes: _Shapes) -> nn.Sequential:
    """Return `body` followed by the head whose weights have these shapes."""
    weights = _head_weights(shapes)
    # Dropout and pooling have no weights, but their places keep the numbers in the keys right.
    layers: list[nn.Module] = [nn.Identity() for _ in range(max(weights) + 1)]
    linear = [index for index, shape in weights.items() if len(shape) == 2]
    for index, shape in weights.items():
        if index in linear:
            layers[index] = nn.Linear(shape[1], shape[0], bias=f"1.{index}.bias" in shapes)
        else:
            layers[index] = nn.BatchNorm1d(shape[0])
    for index in linear[:-1]:
        layers[index + 1] = nn.ReLU()
    head = _Head(*layers)
    head.width = weights[min(weights)][-1]
    return nn.Sequential(body, head)
