"""A run holds its device to the CPU. Each planted fault must leave the CPU's rows, or stop the run."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchbench import BenchbenchError, ComputedBenchmark, evaluate, gate
from benchbench._benchmarks.builtin.perturbations import Fourier, GeneratedCorruptions
from benchbench._benchmarks.registry import COMPUTED
from benchbench._eval.device_check import pixel_difference
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.doctor import made_images, seeded_network, smooth_network
from benchbench._eval.prepare.dry_run import synthetic_images
from benchbench._perturb.corruptions import codec, distort
from tests.support.networks import Then
from tests.support.samples import save

STATED = {"mean": 0.5, "std": 0.25, "input_size": 32, "interpolation": "bilinear", "channels": "rgb"}
CORRUPTED = {"benchmarks": ["corruptions"], "corruptions": ["fog", "contrast"], "severities": [1, 5]}


@pytest.fixture(autouse=True)
def _images():
    for number, image in enumerate(made_images(10, 32)):
        save(f"val/class{number}/{number}.png", Image.fromarray(image))
    Path("classes.txt").write_text("".join(f"class{number}\n" for number in range(10)))


def run(device="cpu", network=None, **options):
    options = {"out": False, "batch_size": 16, "classes": "classes.txt", **STATED, **options}
    return evaluate(network or seeded_network(smooth_network), {"custom": "val"}, device=device, **options)


def losses(result, name="custom"):
    return pytest.approx(result.predictions(name)["loss"].tolist(), rel=1e-5)


def assert_same_rows(found, expected, name="custom"):
    assert found.predictions(name)["loss"].tolist() == losses(expected, name)


def warnings(result):
    return " ".join(result.environments[-1].warnings or ())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_device_passes_in_silence(other_device, precision):
    options = CORRUPTED | {"benchmarks": ["corruptions", "fourier", "low-pass", "pgd"], "fourier_grid": 2}
    result = run(other_device, precision=precision, pgd_steps=1, pgd_images=2, **options)
    assert result.environments[0].warnings is result.model.warnings is None


def test_rounding_is_no_fault(other_device, plant_in_model):
    plant_in_model(lambda _, logits: logits * (1 + 2e-5 * torch.randn_like(logits)))
    assert not warnings(run(other_device))


@pytest.mark.parametrize(
    "fault",
    [
        lambda _, logits: logits.roll(1, 1),
        lambda _, logits: 1.5 * logits,
        lambda _, logits: torch.cat([logits[:15], torch.nan * logits[15:]]),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_wrong_outputs_stop_the_run_before_it_writes(other_device, plant_in_model, fault, precision):
    plant_in_model(fault)
    with pytest.raises(BenchbenchError, match=r"fp32 outputs .* differ .* Use device=.cpu"):
        run(other_device, out="run", precision=precision)
    assert not Path("run/run.json").exists()


def test_a_faulty_precision_stops_the_run(other_device, plant_in_model):
    plant_in_model(lambda model, logits: logits if model.precision == "fp32" else -logits)
    with pytest.raises(BenchbenchError, match=r"bf16 outputs .* precision=.fp32"):
        run(other_device, precision="bf16")


def test_a_small_difference_is_a_doubt(other_device, plant_in_model):
    plant_in_model(lambda _, logits: 1.02 * logits)
    assert "more than fp32 usually rounds" in run(other_device, accept="device").model.warnings[0]
    with pytest.raises(BenchbenchError, match=r"usually rounds.*accept='device'"):
        run(other_device)


def test_wrong_gradients_stop_only_an_attack(other_device, plant_in_model):
    plant_in_model(lambda _, logits: 2 * logits.detach() - logits)
    assert not warnings(run(other_device))
    with pytest.raises(BenchbenchError, match="the gradients of"):
        run(other_device, benchmarks=["pgd"])


def test_the_gate_checks_its_device(other_device, plant_in_model):
    baseline = run(out="baseline")
    plant_in_model(lambda _, logits: -logits)
    with pytest.raises(BenchbenchError, match="fp32 outputs"):
        gate(
            seeded_network(smooth_network),
            baseline,
            data={"custom": "val"},
            device=other_device,
            classes="classes.txt",
            accept="chance",
            **STATED,
        )


def test_a_model_that_cannot_run_on_the_cpu_says_so(other_device, monkeypatch):
    expected, forward = run(), DeviceModel.forward

    def only_on_device(model, *arguments):
        if str(model.device) != other_device:
            raise NotImplementedError("no CPU kernel")
        return forward(model, *arguments)

    monkeypatch.setattr(DeviceModel, "forward", only_on_device)
    found = run(other_device)
    assert_same_rows(found, expected)
    assert "does not run on the CPU (NotImplementedError: no CPU kernel)" in warnings(found)


def test_a_random_model_is_not_blamed_on_the_device(other_device):
    network = Then(seeded_network(smooth_network), lambda logits: logits + torch.randn_like(logits))
    assert "is random or mixes images" in warnings(run(other_device, network, accept="batch-dependent"))


def test_probabilities_that_underflow_sooner_are_no_fault(other_device, plant_in_model):
    network = Then(seeded_network(smooth_network), lambda logits: (2000 * logits).softmax(1))
    plant_in_model(lambda _, logits: logits.masked_fill(logits < -80, -100))
    assert not warnings(run(other_device, network))


def refuse(*_):
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize("fault", [lambda pixels: pixels.flip(3), lambda pixels: pixels // 2, refuse])
def test_a_faulty_corruption_alone_moves_to_the_cpu(other_device, plant_in_benchmark, fault):
    expected, on_device = run(**CORRUPTED), []

    def in_fog(pixels, condition):
        on_device.append(condition.key)
        return fault(pixels) if condition.key == "fog/5" else pixels

    plant_in_benchmark(GeneratedCorruptions, in_fog)
    found = run(other_device, **CORRUPTED)
    assert_same_rows(found, expected, "corruptions")
    assert found.benchmarks["corruptions"].plugin is None
    assert "pixels for fog (under fog/5" in warnings(found)
    assert on_device.count("contrast/5") > on_device.count("fog/1") == 1


def test_a_faulty_frequency_moves_its_benchmark_to_the_cpu(other_device, plant_in_benchmark):
    options = {"benchmarks": ["fourier"], "fourier_grid": 3}
    expected = run(**options)
    plant_in_benchmark(Fourier, lambda pixels, condition: pixels * 0.99 if condition.u == 0 else pixels)
    found = run(other_device, **options)
    assert_same_rows(found, expected, "fourier")
    assert "pixels for fourier" in warnings(found)


def test_a_random_function_passes(other_device):
    def grain(image, severity):
        return (image * random.random() + np.random.rand() * torch.rand_like(image)).clamp(0, 1)  # noqa: NPY002

    assert not warnings(run(other_device, perturbations={"grain": grain}))


def test_a_plug_in_that_draws_on_the_device_gets_the_cpus_numbers(other_device, on_device, monkeypatch):
    class Grain(ComputedBenchmark):
        name = title = "grain"

        def transform(self, pixels, condition, seeds):
            offset = is_running and on_device()
            sources = [torch.Generator().manual_seed(seed + offset) for seed in seeds]
            return pixels * torch.stack([torch.rand(pixels.shape[1:], generator=item) for item in sources])

    monkeypatch.setitem(COMPUTED, "grain", Grain)
    is_running = False
    expected = run(benchmarks=["grain"])
    is_running = True
    found = run(other_device, benchmarks=["grain"])
    assert_same_rows(found, expected, "grain")
    assert "draw with a generator on the CPU" in warnings(found)


def test_flipped_levels_are_no_fault_even_after_jpeg_but_a_wrong_corner_is():
    noisy = distort(torch.from_numpy(synthetic_images(224)), "gaussian_noise", 3, [0, 1])
    flips = torch.rand(noisy.shape, generator=torch.Generator().manual_seed(0)) < 0.05
    expected, flipped = (codec.through_jpeg(pixels, 85) for pixels in (noisy, noisy ^ flips.byte()))
    assert pixel_difference(flipped, expected) is None
    flipped = expected.clone()
    flipped[1, :16, :16] = 0
    assert pixel_difference(flipped, expected)


def test_nan_pixels_are_a_fault():
    expected = torch.zeros(2, 3, 32, 32)
    assert pixel_difference(expected.index_fill(0, torch.tensor(1), torch.nan), expected)


@pytest.mark.gpu
def test_a_real_gpu_passes_in_silence():
    """`doctor` covers every corruption and precision."""
    options = CORRUPTED | {"benchmarks": ["corruptions", "fourier", "low-pass", "pgd"], "fourier_grid": 2}
    assert not warnings(run("cuda", pgd_steps=2, **options))
