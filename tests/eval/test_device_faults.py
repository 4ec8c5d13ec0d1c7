"""What a GPU, its libraries or a cluster's launcher would do to an evaluation, shown with mocks."""

import os
import platform
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from benchbench import BenchbenchError
from benchbench._core import device as devices
from benchbench._core.device import Download, Uploader
from benchbench._core.ranks import _GlooRanks
from benchbench._eval import attacker
from tests.support.attacked import Brightness, attack, grey_set
from tests.support.networks import ColourReader, Then
from tests.support.samples import class_folders, read_colours

LACK_OF_MEMORY = [
    "CUDA error: out of memory",
    "FIND was unable to find an engine to execute this computation",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "The following operation failed in the TorchScript interpreter.\nRuntimeError: CUDA out of memory.",
    "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false.",
    "input tensor must fit into 32-bit index math",
]


@pytest.mark.parametrize("text", LACK_OF_MEMORY)
def test_each_librarys_lack_of_memory_halves_the_batch(caplog, text):
    def exhaust(logits):
        if len(logits) > 2:
            raise RuntimeError(text)
        return logits

    result = read_colours({"imagenet": class_folders("val", range(5))}, Then(ColourReader(), exhaust))
    assert result.predictions("imagenet")["prediction"].tolist() == list(range(5))
    assert "goes on with batches of 2" in caplog.text


def failing_backward(text, room):
    def check(gradient):
        if len(gradient) > room:
            raise RuntimeError(text)

    def before(pixels):
        if pixels.requires_grad:
            pixels.register_hook(check)
        return pixels

    grey_set()
    return Brightness(before=before)


def test_lack_of_memory_in_a_backward_pass_halves_the_batch(caplog):
    halved = attack(failing_backward(LACK_OF_MEMORY[0], 3)).predictions("pgd")
    assert "goes on with batches of 3" in caplog.text
    assert halved["prediction"].tolist() == attack(out="whole").predictions("pgd")["prediction"].tolist()


def test_a_backward_pass_that_never_fits_is_not_blamed_on_the_models_code():
    with pytest.raises(BenchbenchError, match=r"ran out of memory.*unable to find an engine"):
        attack(failing_backward(LACK_OF_MEMORY[1], 0))


def test_other_errors_do_not_halve_the_batch():
    with pytest.raises(RuntimeError, match="illegal memory access"):
        attack(failing_backward("CUDA error: an illegal memory access was encountered", 3))


def test_cudnn_is_not_tuned_for_the_batch_sizes_that_an_attack_leaves(monkeypatch):
    tuned, untuned = set(), set()

    def note(pixels):
        (tuned if torch.backends.cudnn.benchmark else untuned).add(len(pixels))
        return pixels

    grey_set()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    attack(Brightness(before=note))
    assert tuned == {1, 2}  # These are the probes before the run.
    assert len(untuned) > 2
    assert torch.backends.cudnn.benchmark


class Permuting(nn.Module):
    """It hands BatchNorm a transposed tensor, and notes the layouts in passes that need gradients."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        nn.init.dirac_(self.convolution.weight)
        nn.init.zeros_(self.convolution.bias)
        self.seen = set()

    def forward(self, pixels):
        output = self.norm(self.convolution(pixels).transpose(2, 3))
        if pixels.requires_grad:
            self.seen.add((pixels.is_contiguous(), output.grad_fn._saved_input.is_contiguous()))
        return output


@pytest.mark.parametrize("is_mps", [False, True])
def test_an_attack_on_mps_gives_batch_norm_contiguous_inputs(monkeypatch, is_mps):
    for module in ("_core.device", "_eval.attacker", "_eval.device_model"):
        monkeypatch.setattr(f"benchbench.{module}.needs_contiguous_gradients", lambda _: is_mps)
    grey_set()
    attack(Brightness(before=(stem := Permuting())))
    assert ((False, False) in stem.seen, stem.seen == {(True, True)}) == (not is_mps, is_mps)
    assert not stem.norm._forward_pre_hooks


def test_only_mps_gives_up_channels_last_for_gradients():
    for name, layout in (("mps", torch.contiguous_format), ("cuda", torch.channels_last)):
        model = attacker.DeviceModel(Mock(), torch.device(name), "fp32", torch.channels_last)
        assert attacker.for_gradients(model).layout == layout


def test_no_copy_to_or_from_mps_outlives_its_source(monkeypatch):
    """MPS keeps no hold on the source of a non-blocking copy."""
    copies, mps = [], torch.device("mps")
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **named: copies.append(named) or tensor)
    devices.to_device(torch.zeros(2), mps)
    Uploader(mps)([torch.zeros(1)])
    Download({"rank": torch.zeros(1)}, mps).arrived()
    assert [named.get("non_blocking", False) for named in copies] == [False] * 3


def test_the_generator_of_mps_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    with devices.seeded_randomness(torch.device("mps")):
        assert generator.initial_seed() == 0
    assert generator.initial_seed() == 5


@pytest.fixture
def srun(monkeypatch):
    """Return a function that gives the last of four ranks on two machines, without LOCAL_WORLD_SIZE."""

    def last_rank(gpus, neighbours_cores=frozenset({0, 1})):
        def gather(values, own, _):
            values[:] = [("a", {0, 1}), ("a", {0, 1}), ("b", neighbours_cores), own]

        monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return _GlooRanks(SimpleNamespace(rank=lambda: 3, size=lambda: 4))

    monkeypatch.setattr(platform, "node", lambda: "b")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "choose_device", torch.device)
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return last_rank


@pytest.mark.parametrize(
    ("local_rank", "gpus", "name", "expected"),
    [("2", 4, "auto", 2), (None, 4, "cuda", 1), ("1", 1, "auto", 0), ("1", 4, "cuda:3", 3)],
)
def test_each_rank_under_srun_takes_its_own_gpu(srun, monkeypatch, local_rank, gpus, name, expected):
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert devices.device_of_rank(name, srun(gpus)) == torch.device("cuda", expected)


def test_ranks_under_srun_divide_only_the_cores_that_they_share(srun):
    assert (srun(2).local_count, srun(2, neighbours_cores={2, 3}).local_count) == (2, 1)
