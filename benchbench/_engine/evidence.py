"""Whether one configuration of a model is clearly better than another on the same images."""

from enum import Enum, auto

import torch
from scipy import stats
from torch import Tensor

LOOKS = (16, 32, 64, 128, 256)
"""After how many images the evidence is weighed."""

_SURE = 0.99
_HOPELESS = 0.05
_LEAST_GAIN = 0.03
_LEAST_SKILL = 0.1
_ROUNDING = 1e-3
_SHARPNESS = 2.0 ** (torch.arange(-16, 25) / 4)


class Verdict(Enum):
    BETTER = auto()
    WORSE = auto()
    """Or at best too little better to matter."""
    SAME = auto()
    OPEN = auto()


def top1(logits: Tensor, labels: Tensor) -> float:
    return float((logits.argmax(1) == labels).double().mean())


def judge(rival: Tensor, leader: Tensor, labels: Tensor) -> Verdict:
    """By a paired t-test on the loss, which tells more than right and wrong do on few images."""
    if len(labels) < 2:
        return Verdict.OPEN
    if rival.softmax(1).isnan().any():
        return Verdict.WORSE
    rival, leader = _finite(rival), _finite(leader)
    if (rival - leader).abs().max() <= _ROUNDING * leader.abs().max():
        return Verdict.SAME
    ours, theirs = _losses(rival, labels), _losses(leader, labels)
    gains = theirs - ours
    gain, error = float(gains.mean()), float(gains.std()) / len(gains) ** 0.5
    least = _LEAST_GAIN * float(theirs.mean())
    if gain + error * stats.t.isf(_HOPELESS, len(gains) - 1) <= least:
        return Verdict.WORSE
    chance = 1 / rival.shape[1]
    skill = (top1(rival, labels) - chance) / (1 - chance)
    is_sure = gain > max(least, error * stats.t.ppf(_SURE, len(gains) - 1))
    is_as_right = skill >= _LEAST_SKILL and top1(rival, labels) >= top1(leader, labels)
    return Verdict.BETTER if is_sure and is_as_right else Verdict.OPEN


def _finite(logits: Tensor) -> Tensor:
    """A class without an output counts as the least likely one."""
    known = logits.isfinite()
    return logits.where(known, logits.masked_fill(~known, torch.inf).amin(1, keepdim=True)).nan_to_num(
        0, 0, 0
    )


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    """At the temperature that suits these logits best, or merely bolder ones would pass for better."""
    logits = logits.double() - logits.double().mean(1, keepdim=True)
    logits = logits / logits.std().clamp_min(1e-30)
    losses = [
        torch.nn.functional.cross_entropy(logits * scale, labels, reduction="none") for scale in _SHARPNESS
    ]
    return min(losses, key=lambda loss: float(loss.mean()))
