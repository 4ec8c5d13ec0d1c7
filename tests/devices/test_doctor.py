"""`benchbench doctor` covers all that runs on a device, and each kind of check finds a planted fault."""

import pytest
import torch

from benchbench._benchmarks.builtin.perturbations import GeneratedCorruptions, LowPass
from benchbench._benchmarks.registry import BUILTIN_NAMES, COMPUTED
from benchbench._eval.doctor import all_checks
from benchbench._perturb import attacks
from benchbench._train.ant import ConditionalAnt
from benchbench._train.methods import METHODS
from benchbench._train.trainer import Trainer
from tests.devices.conftest import OTHER
from tests.support.samples import C_EXTRA, C_NAMES


@pytest.fixture
def doctor(cli, monkeypatch):
    """Return a function that runs the command with only the named checks, and gives its code and output."""
    monkeypatch.setattr("benchbench._eval.doctor._TIMED_SECONDS", 0)
    monkeypatch.setattr("benchbench._eval.doctor._ARCHITECTURES", ("test_resnet",))

    def only(*names):
        monkeypatch.setattr(
            "benchbench._eval.doctor.all_checks",
            lambda device: [check for check in all_checks(device) if check.name in names],
        )
        return cli("doctor", "--device", OTHER)[:2]

    return only


def test_nothing_is_left_out():
    names = {check.name.partition(",")[0] for check in all_checks(OTHER)}
    computed = (COMPUTED.keys() & BUILTIN_NAMES) - {GeneratedCorruptions.name}
    assert names >= {*C_NAMES, *C_EXTRA, *computed, *METHODS}


def test_a_healthy_device_passes(doctor):
    names = ["test_resnet, fp32", "fog", "low-pass", "pgd, l2", "lipschitz", *METHODS]
    code, output = doctor(*names)
    assert code == 0
    assert f"torch {torch.__version__}" in output
    rows = [line.split() for line in output.splitlines() if " ok " in line]
    assert len(rows) == len(names)
    assert all(float(row[-1].replace(",", "")) >= 0 for row in rows)
    assert f"{len(names)} checks passed. The device is the CPU, so it was only compared with itself" in output


def assert_found(doctor, name, text):
    code, output = doctor(name, "contrast")
    assert code == 1
    assert text in next(line for line in output.splitlines() if f" {name} " in line)
    assert "failed 1 of 2 checks" in output


def test_a_wrong_model_is_found(doctor, plant_in_model):
    plant_in_model(lambda _, logits: -logits)
    assert_found(doctor, "test_resnet, fp32", "MISMATCH")


def test_one_wrong_severity_is_found(doctor, plant_in_benchmark):
    plant_in_benchmark(GeneratedCorruptions, lambda pixels, item: ~pixels if item.key == "fog/2" else pixels)
    assert_found(doctor, "fog", "under fog/2")


def test_a_fault_in_a_large_batch_is_found(doctor, plant_in_benchmark, monkeypatch):
    monkeypatch.setattr("benchbench._eval.doctor._timed_batch_size", lambda _: 3)
    plant_in_benchmark(LowPass, lambda pixels, _: pixels if len(pixels) < 3 else pixels.flip(0))
    assert_found(doctor, "low-pass", "In a batch of 3")


@pytest.mark.parametrize("name", ["pgd, linf", "lipschitz", "autoattack, apgd-ce"])
def test_a_weak_attack_is_found(doctor, plant_in_model, name):
    if name.startswith("autoattack"):
        pytest.importorskip("pyautoattack")
    plant_in_model(lambda _, logits: 2 * logits.detach() - logits)
    assert_found(doctor, name, "MISMATCH")


def test_an_attack_that_oversteps_its_bound_is_found(doctor, monkeypatch):
    monkeypatch.setattr(attacks, "project", lambda attacked, *_: attacked)
    assert_found(doctor, "pgd, linf", "It moves an image by")


def test_one_wrong_gradient_in_training_is_found(doctor, monkeypatch):
    clip = Trainer.clip

    def faulty(trainer):
        trainer.network[1].bias.grad *= 0.9 if trainer.group.device == OTHER else 1
        return clip(trainer)

    monkeypatch.setattr(Trainer, "clip", faulty)
    assert_found(doctor, "plain", "update of 1.bias")


def test_a_wrong_gradient_of_the_generator_is_found(doctor, monkeypatch):
    after_passes = ConditionalAnt.after_passes

    def faulty(method):
        for weight in method.generator.parameters() if method.trainer.group.device == OTHER else ():
            weight.grad.neg_()
        after_passes(method)

    monkeypatch.setattr(ConditionalAnt, "after_passes", faulty)
    assert_found(doctor, "conditional-ant", "generator's gradient")


def test_a_device_that_is_not_there_is_bad_input(cli):
    code, _, errors = cli("doctor", "--device", "cuda:99")
    assert code == 2
    assert "Cannot use the device" in errors
