"""A model and a copy of it that changes 12 of 400 answers and keeps its top-1."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from benchbench import evaluate
from tests.support.own_sets import CLASSES, STATED

LABELS = np.arange(400) % 3
# Each answer is this many classes past the label: 4 break, 4 are fixed, and 4 are wrong in another way.
BEFORE = np.repeat([0, 1, 1, 1, 0], [4, 4, 4, 72, 316])
AFTER = np.repeat([1, 0, 2, 1, 0], [4, 4, 4, 72, 316])
OWN = {**STATED, "classes": CLASSES, "quiet": True, "workers": 0}


def numbered(number):
    return Image.new("RGB", (32, 32), (number % 200, number // 200, 0))


ITEMS = [(numbered(number), int(label)) for number, label in enumerate(LABELS)]


class ByNumber(nn.Module):
    def __init__(self, offsets):
        super().__init__()
        self.register_buffer("answers", torch.tensor((LABELS + offsets) % 3))

    def forward(self, pixels):
        red, green, _ = (255 * pixels[:, :, 0, 0]).round().long().T
        return 5.0 * nn.functional.one_hot(self.answers[(red + 200 * green) % 400], 3)


def run_of(offsets, out, data=ITEMS, **options):
    return evaluate(ByNumber(offsets), data, name=out, out=out, **OWN, **options)
