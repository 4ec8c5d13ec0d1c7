"""What NCCL, cuDNN and MPS would do to a training, shown with mocks."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchbench._core.errors import BenchbenchError
from benchbench._train import augment_batches, loop
from benchbench._train.distributed import RankGroup
from tests.support.trainings import colour_set, command, method_around, toy_network


def averaging_with(error, monkeypatch):
    monkeypatch.setattr(torch.distributed, "all_reduce", Mock(side_effect=error))
    RankGroup(torch.device("cpu"), SimpleNamespace(count=2)).average([torch.ones(1)])


@pytest.mark.parametrize(
    ("cause", "opening"),
    [
        ("Duplicate GPU detected", "NCCL failed"),
        ("Cuda failure 2 'out of memory'", "NCCL failed"),
        ("remote process exited", "Another rank has stopped"),
    ],
)
def test_an_nccl_error_keeps_its_cause_and_blames_no_other_rank_unseen(monkeypatch, cause, opening):
    error = RuntimeError(f"NCCL error in: {'a/long/path ' * 40}\nLast error:\n{cause}")
    with pytest.raises(BenchbenchError, match=f"^{opening}.*{cause}"):
        averaging_with(error, monkeypatch)


def test_lack_of_memory_in_an_exchange_is_not_a_lost_rank(monkeypatch):
    with pytest.raises(torch.OutOfMemoryError):
        averaging_with(torch.OutOfMemoryError(), monkeypatch)


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "GET was unable to find an engine"])
def test_each_librarys_lack_of_memory_names_the_way_out(cli, monkeypatch, text):
    colour_set()
    monkeypatch.setattr(loop, "take_step", Mock(side_effect=RuntimeError(text)))
    code, _, errors = cli(*command("cifar10-plain"))
    assert code == 2
    assert "ran out of memory. Add --set accumulate=2" in errors
    assert text in errors


def test_a_network_that_does_not_fit_is_not_said_to_refuse_its_input():
    network = toy_network()
    network.register_forward_pre_hook(Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    with pytest.raises(torch.OutOfMemoryError):
        method_around(network, "cifar10-plain")


class Transposed(nn.Module):
    def forward(self, features):
        return features.transpose(2, 3)


@pytest.mark.parametrize("is_mps", [False, True])
def test_training_on_mps_gives_batch_norm_contiguous_inputs(monkeypatch, is_mps):
    for module in ("_core.device", "_train.trainer"):
        monkeypatch.setattr(f"benchbench.{module}.needs_contiguous_gradients", lambda _: is_mps)
    network, seen = toy_network().insert(1, Transposed()), []
    trainer = method_around(network, "cifar10-plain").trainer
    for layer in (network[0], network[2]):
        layer.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].is_contiguous()))
    trainer.training_logits(torch.rand(2, 3, 8, 8))
    assert seen == [is_mps, is_mps]


class OldMps(TorchFunctionMode):
    """It refuses what MPS lacks or gets wrong, and notes which functions ran."""

    def __init__(self):
        super().__init__()
        self.called = set()

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        keywords = keywords or {}
        assert not keywords.get("non_blocking")
        assert keywords.get("padding_mode") != "border"
        self.called.add(function)
        return function(*arguments, **keywords)


def test_training_neither_copies_in_the_background_nor_pads_with_the_border_off_cuda(cli):
    colour_set()
    with OldMps() as mode:
        code, _, errors = cli(*command("cifar10-noise", "augment.prime=cifar", "max_steps=2"))
    assert code == 0, errors
    assert {functional.grid_sample, torch.randn_like} <= mode.called


def test_a_warp_equals_border_padding(monkeypatch):
    images, sample = torch.rand(2, 3, 9, 14), functional.grid_sample
    torch.manual_seed(0)
    found = augment_batches.warped(images, 0.5, 4)

    def with_border(images, grid, **options):
        assert grid.abs().max() > 1.1
        return sample(images, grid, padding_mode="border", **options)

    monkeypatch.setattr(torch.Tensor, "clamp_", lambda self, *_: self)
    monkeypatch.setattr(functional, "grid_sample", with_border)
    torch.manual_seed(0)
    assert torch.equal(found, augment_batches.warped(images, 0.5, 4))
