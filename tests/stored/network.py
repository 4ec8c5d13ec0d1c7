import torch
from torch import nn


def build():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000, bias=False))
    network[2].weight.data = (torch.arange(3000).reshape(1000, 3) * 37 % 101) / 64
    return network
