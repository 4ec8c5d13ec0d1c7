from contextvars import ContextVar

import pytest
import torch

from benchbench._eval import inputs
from benchbench._eval.device_model import DeviceModel

# It computes as the CPU does, and the tests can tell it from the CPU.
OTHER = torch.device("cpu", 1)


@pytest.fixture
def other_device(monkeypatch):
    """Return the name of a device that a run must check."""
    for module in ("model_run", "tuning"):
        monkeypatch.setattr(f"benchbench._eval.{module}.is_cpu", lambda device: device != OTHER)
    return str(OTHER)


@pytest.fixture
def plant_in_model(monkeypatch):
    """Return a function that makes `fault(model, logits)` the output on the other device."""

    def plant(fault):
        forward = DeviceModel.forward

        def faulty(model, *arguments):
            logits = forward(model, *arguments)
            return fault(model, logits) if model.device == OTHER else logits

        monkeypatch.setattr(DeviceModel, "forward", faulty)

    return plant


@pytest.fixture
def on_device(monkeypatch):
    """Return a function that tells whether a perturbation is being computed on the device."""
    is_on_device, on_cpu = ContextVar("is_on_device", default=True), inputs.perturb_on_cpu

    def noted(*arguments):
        token = is_on_device.set(False)
        try:
            return on_cpu(*arguments)
        finally:
            is_on_device.reset(token)

    for module in ("inputs", "device_check", "doctor"):
        monkeypatch.setattr(f"benchbench._eval.{module}.perturb_on_cpu", noted)
    return is_on_device.get


@pytest.fixture
def plant_in_benchmark(monkeypatch, on_device):
    """Return a function that makes `fault(pixels, condition)` a benchmark's output on the device."""

    def plant(kind, fault):
        perturb = kind.perturb

        def faulty(benchmark, pixels, condition, seeds):
            output = perturb(benchmark, pixels, condition, seeds)
            return fault(output, condition) if on_device() else output

        monkeypatch.setattr(kind, "perturb", faulty)

    return plant
