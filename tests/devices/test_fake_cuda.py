"""Every benchmark and training method runs on fake CUDA tensors, which shows a tensor left on the CPU."""

import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchbench import load_model
from benchbench._benchmarks.base import Condition
from benchbench._benchmarks.builtin.attacks import AttackBenchmark, AutoAttack, Lipschitz, Pgd
from benchbench._benchmarks.builtin.perturbations import Fourier, GeneratedCorruptions, LowPass
from benchbench._benchmarks.registry import BUILTIN_NAMES, COMPUTED, DATA_SETS
from benchbench._eval.attacker import Attacker
from benchbench._eval.audit import AuditLog
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.doctor import DrawingOnCpu, made_batch, made_benchmark, made_method
from benchbench._eval.job import ModelInput
from benchbench._eval.predictor import Predictor
from benchbench._eval.speedups import HalfPrecision, Runner, Speedups
from benchbench._eval.stored_rows import ROW_KEY
from benchbench._perturb.attacks import AttackBatch
from benchbench._perturb.corruptions import NAMES
from benchbench._train.methods import METHODS
from benchbench._train.noise_generator import NoiseGenerator
from benchbench._train.step import take_step
from tests.support.fake_cuda import CUDA, fake_cuda
from tests.support.networks import small

TWO_DEVICES = "same device|two different devices"


def pixels(side=32):
    return torch.empty(2, side, side, 3, dtype=torch.uint8, device=CUDA)


def rows_recorded(benchmark, condition, side=32):
    """Take two images from their upload to their rows, and return how many rows there are."""
    classes, keys = len(benchmark.class_map.outputs), np.zeros(2, ROW_KEY)
    keys["label"], keys["is_audited"] = 1, True
    job = Mock(
        benchmark=benchmark, audit=AuditLog(2), tuner=Mock(has_failed=False), image_index=Mock(ids="a")
    )
    classifier = load_model(small(classes), input_size=side)
    with fake_cuda():
        model = DeviceModel(classifier, CUDA, "fp32", columns=tuple(range(classes)))
        with model.active():
            shown = pixels(side)
            if benchmark.name in COMPUTED:
                shown = benchmark.perturb(shown, condition, [0, 1])
            assert shown.device == CUDA
            plain = Runner(model, Speedups(), 3, pads=True)
            fast = Runner(model, Speedups(channels_last=True, half=HalfPrecision()), 3, pads=True)
            predictor = (
                Attacker(job, plain, None)
                if isinstance(benchmark, AttackBenchmark)
                else Predictor(job, plain, fast, 1)
            )
            predictor.add(ModelInput(keys, shown))
            predictor.finish()
    return sum(len(call.args[0]) for call in job.record.call_args_list)


@pytest.mark.parametrize("name", [name for name in DATA_SETS if name in BUILTIN_NAMES])
def test_data_sets(name):
    benchmark = DATA_SETS[name]
    benchmark = benchmark.with_source(own_classes=("a", "b")) if benchmark.source.is_custom else benchmark
    assert rows_recorded(benchmark, Condition()) == 2


@pytest.mark.parametrize("name", NAMES)
def test_corruptions(name):
    # 32 px has parameters of its own, and spatter is water up to severity 3 and then mud.
    with fake_cuda():
        for side, severity in ((32, 1), (24, 4)):
            benchmark = made_benchmark(GeneratedCorruptions, side)
            found = benchmark.perturb(pixels(side), Condition(name, severity), [0, 1])
            assert (found.device, found.shape, found.dtype) == (CUDA, (2, side, side, 3), torch.uint8)


COMPUTED_CASES = [
    (GeneratedCorruptions, {}),
    (Fourier, {}),
    (LowPass, {}),
    (Pgd, {"steps": 1}),
    (Pgd, {"steps": 1, "norm": "l2"}),
    (Lipschitz, {"steps": 1}),
    (AutoAttack, {"queries": 2}),
]


@pytest.fixture
def _few_steps(monkeypatch):
    """AutoAttack's library steers by its tensors' values, so only our code around it runs."""
    monkeypatch.setattr("benchbench._perturb.attacks._UNBOUNDED_STEPS", 1)

    def new_suite(*_, **__):
        suite = Mock()
        for part in (suite.apgd, suite.apgd_targeted):
            part.configure_mock(norm="Linf", eps=0.1, normalize=lambda offset: offset)
            part.attack_single_run = lambda images, labels, x_init: x_init
            part.perturb = lambda images, labels, part=part: part.attack_single_run(images, labels)
        suite.fab.perturb = suite.square.perturb = lambda images, labels: images
        return suite

    monkeypatch.setitem(sys.modules, "pyautoattack", Mock(AutoAttack=new_suite))


@pytest.mark.usefixtures("_few_steps")
@pytest.mark.parametrize(("kind", "settings"), COMPUTED_CASES)
def test_computed_benchmarks(kind, settings):
    benchmark = made_benchmark(kind, 32, **settings)
    assert rows_recorded(benchmark, benchmark.conditions[0]) == 2


def test_no_computed_benchmark_is_left_out():
    assert {kind.name for kind, _ in COMPUTED_CASES} == COMPUTED.keys() & BUILTIN_NAMES


def step(name, **tables):
    method = made_method(name, CUDA, pgd={"steps": 1}, **tables)
    take_step(method.trainer, method, [made_batch(CUDA)], 0.1)
    return method


TRAINING_CASES = [
    *((name, {}) for name in METHODS),
    ("plain", {"augment": {"cutmix": 1.0, "noise": "speckle"}, "optimiser": {"ema_decay": 0.9}}),
    ("plain", {"augment": {"prime": "cifar"}, "optimiser": {"clip_norm": 1.0}}),
    ("ant", {"ant": {"noise": "speckle", "kernel": 3, "objective": "random_target"}}),
]


@pytest.mark.parametrize(("name", "tables"), TRAINING_CASES)
def test_training_methods(name, tables):
    with fake_cuda():
        optimiser = step(name, **tables).trainer.optimiser
    assert len(optimiser.state) == 8
    assert all(weight.device == CUDA for weight in optimiser.state)


class NotingDraws(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.on_device = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in function.tags and result.is_cuda:
            self.on_device.append(function)
        return result


@pytest.mark.parametrize("name", METHODS)
def test_doctor_leaves_no_random_draw_of_a_step_to_the_device(name):
    """A GPU draws other numbers, so doctor would report a healthy one."""
    with fake_cuda():
        method, batch = made_method(name, CUDA, pgd={"steps": 1}), made_batch(CUDA)
        with NotingDraws() as plain:
            take_step(method.trainer, method, [batch], 0.1)
        with NotingDraws() as redirected, DrawingOnCpu():
            take_step(method.trainer, method, [batch], 0.1)
    assert plain.on_device
    assert not redirected.on_device


def left_on_the_cpu(values, *_, **__):
    return torch.as_tensor(values)


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("benchbench._eval.predictor.to_device", LowPass),
        ("benchbench._perturb.frequency.to_device", Fourier),
    ],
)
def test_a_benchmarks_tensor_left_on_the_cpu_is_caught(monkeypatch, place, kind):
    monkeypatch.setattr(place, left_on_the_cpu)
    benchmark = made_benchmark(kind, 32)
    with pytest.raises(RuntimeError, match=TWO_DEVICES):
        rows_recorded(benchmark, benchmark.conditions[0])


def test_an_attacks_tensor_left_on_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(AttackBatch, "draw", lambda batch, *_: torch.empty(batch.images.shape))
    benchmark = made_benchmark(Pgd, 32)
    with pytest.raises(RuntimeError, match=TWO_DEVICES):
        rows_recorded(benchmark, benchmark.conditions[0])


def test_a_generator_left_on_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(NoiseGenerator, "to", lambda self, *_: self)
    with pytest.raises(RuntimeError, match=TWO_DEVICES), fake_cuda():
        step("conditional-ant")
