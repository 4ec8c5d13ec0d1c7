"""Checks of a CNN and a transformer in each precision, made as a run checks the user's model."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import get_args

import timm
import torch

from benchbench._core.errors import BenchbenchError
from benchbench._core.precision import Arithmetic
from benchbench._core.runtime.device import check_precision
from benchbench._eval.doctor.checks import Check, Finding, images_per_second, timed_batch_size
from benchbench._eval.doctor.inputs import LARGE_SIDE, device_model_of, made_images, seeded_network
from benchbench._eval.inference.device_check import DeviceMismatch, check_model
from benchbench._eval.inference.device_model import DeviceModel

_ARCHITECTURES = ("resnet18", "deit_tiny_patch16_224")
_IMAGES = 3


def model_checks(device: torch.device) -> Iterator[Check]:
    """Yield a check for each architecture in each precision."""
    for name in _ARCHITECTURES:
        build = cache(partial(_untrained, name, device))
        for precision in get_args(Arithmetic):
            yield Check("model", f"{name}, {precision}", partial(_compare, build, device, precision))


def _untrained(name: str, device: torch.device) -> DeviceModel:
    return device_model_of(seeded_network(partial(timm.create_model, name)), name, LARGE_SIDE, device)


def _compare(build: Callable[[], DeviceModel], device: torch.device, precision: Arithmetic) -> Finding:
    if device.type == "cpu" and precision != "fp32":
        return Finding("skipped", detail="A CPU is checked in fp32 only.")
    try:
        check_precision(device, precision)
    except BenchbenchError:
        return Finding("skipped", detail="The device lacks this precision.")
    model, size = replace(build(), precision=precision), timed_batch_size(device)
    try:
        notice = check_model(
            model, made_images(_IMAGES, LARGE_SIDE), size, needs_gradients=precision == "fp32"
        )
    except DeviceMismatch as error:
        return Finding("MISMATCH", detail=error.finding)
    if notice:
        return Finding("MISMATCH", detail=notice.text)
    batch = torch.from_numpy(made_images(size, LARGE_SIDE)).to(device)
    with model.active():
        return Finding("ok", images_per_second(lambda: model.forward(batch), size))
