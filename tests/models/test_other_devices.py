"""Graphs must follow a run to its device. The meta device, which mixes with no other, stands for a GPU."""

import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import onnxruntime
import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, load_model
from benchbench._eval.device_model import temporarily_on_device
from benchbench._eval.prepare import steps
from benchbench._models.load import build_model
from benchbench._options import DataOptions, ModelOptions, Options, RunOptions

META, GPU = torch.device("meta"), torch.device("cuda:1")
PIXELS = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _without_deprecations():
    with warnings.catch_warnings(action="ignore"):
        yield


class Offsets(nn.Module):
    def forward(self, logits):
        return logits + torch.arange(4, device=logits.device)


class WithConstants(nn.Module):
    """It has a tensor that is no buffer, and a device that tracing writes into a submodule's graph."""

    def __init__(self):
        super().__init__()
        self.convolution, self.offsets = nn.Conv2d(3, 4, 3), Offsets()
        self.scale = torch.rand(1, 4)

    def forward(self, pixels):
        return self.offsets(self.convolution(pixels).mean((2, 3)) * self.scale)


def in_file(save, program):
    save(program, "model.pt2")
    return "model.pt2"


def as_script(module):
    return Path(in_file(torch.jit.save, module)).rename("model.pt")


FORMS = {
    "live": lambda network: network,
    "scripted": lambda network: as_script(torch.jit.script(network)),
    "traced": lambda network: as_script(torch.jit.trace(network, PIXELS)),
    "frozen": lambda network: as_script(torch.jit.freeze(torch.jit.trace(network, PIXELS))),
    "live trace": lambda network: torch.jit.trace(network, PIXELS),
    "frozen inside a module": lambda network: nn.Sequential(torch.jit.freeze(torch.jit.script(network))),
    "exported": lambda network: in_file(torch.export.save, torch.export.export(network, (PIXELS,))),
}


@pytest.mark.parametrize("form", FORMS)
def test_constants_go_to_the_device_and_come_back(form):
    network = WithConstants().eval()
    if "frozen" in form:
        # Loading compares a graph's tensors with each other, which meta tensors refuse. So it gets one.
        network.convolution = nn.ZeroPad2d((0, 0, 0, 0, 0, 1)).eval()
    model = load_model(FORMS[form](network), trust=True, mean=0, std=1)
    with temporarily_on_device(model, META, torch.contiguous_format):
        assert model(PIXELS.to(META)).is_meta
    torch.testing.assert_close(model(PIXELS), network(PIXELS))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_cpus_outputs_on_cuda(form):
    network = WithConstants().eval()
    model = load_model(FORMS[form](network), trust=True, mean=0, std=1)
    expected = network(PIXELS)  # A live network is itself on the GPU inside the block.
    with temporarily_on_device(model, torch.device("cuda"), torch.contiguous_format):
        torch.testing.assert_close(model(PIXELS.cuda()).cpu(), expected, atol=1e-2, rtol=0)


def test_a_trace_from_another_device_runs_on_the_cpu():
    network = nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(4), Offsets())
    traced = torch.jit.trace(network, PIXELS.to(META), check_trace=False)
    for source in (traced, as_script(traced)):
        model = load_model(source, trust=True, mean=0, std=1)
        with temporarily_on_device(model, torch.device("cpu"), torch.contiguous_format):
            torch.testing.assert_close(model(PIXELS), network(PIXELS))


def test_a_script_keeps_its_python_hooks_on_the_device():
    script = torch.jit.trace(nn.Conv2d(3, 4, 8), PIXELS)
    nn.Module.register_forward_hook(script, lambda _, __, output: output[:, :2])
    model = load_model(script)
    with temporarily_on_device(model, META, torch.contiguous_format):
        assert model(PIXELS.to(META)).shape[1] == 2


@pytest.fixture
def runtime(monkeypatch):
    """Export a model, and give ONNX Runtime a CUDA provider whose session answers with sevens."""
    torch.onnx.export(WithConstants().eval(), (PIXELS,), "model.onnx", dynamo=False)
    on_cpu, gpu = onnxruntime.InferenceSession, Mock()
    gpu.open.return_value = gpu.session
    gpu.session.get_providers.return_value = gpu.available.return_value = ["CUDAExecutionProvider"]
    gpu.session.run.return_value = [torch.full((2, 4), 7.0).numpy()]

    def session(file, settings, providers):
        return gpu.open(providers) if providers[1:] else on_cpu(file, settings, providers=providers)

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", gpu.available)
    return gpu


def probed_on(loaded, monkeypatch):
    """Return the device on which `prepare` would run the model when a run asks for the GPU."""
    probe = Mock(side_effect=StopIteration)
    monkeypatch.setattr(steps, "dry_run_likeliest_input", probe)
    with pytest.raises(StopIteration):
        steps.prepare(loaded, {}, GPU, Options(ModelOptions(), DataOptions(), RunOptions()))
    return probe.call_args.args[2]


def test_onnx_runs_on_the_ranks_gpu_without_tf32(runtime, monkeypatch):
    loaded = build_model("model.onnx", ModelOptions())
    assert probed_on(loaded, monkeypatch) == GPU
    (_, options), _ = runtime.open.call_args.args[0]
    assert (options["device_id"], options["use_tf32"]) == ("1", "0")
    runtime.session.disable_fallback.assert_called_once()
    assert (loaded.network._run(SimpleNamespace(device=GPU, detach=PIXELS.detach)) == 7).all()
    assert (loaded.network(PIXELS) != 7).all()


@pytest.mark.parametrize("fault", ["has no CUDA provider", "does not start", "libcudnn"])
def test_onnx_says_why_it_stays_on_the_cpu(runtime, monkeypatch, caplog, fault):
    if fault == "libcudnn":
        runtime.open.side_effect = RuntimeError("libcudnn is missing")
    else:
        (runtime.available if "no" in fault.split() else runtime.session.get_providers).return_value = []
    assert probed_on(build_model("model.onnx", ModelOptions()), monkeypatch).type == "cpu"
    assert fault in caplog.text


def test_the_gpu_never_gets_other_weights_than_were_hashed(runtime, monkeypatch):
    loaded = build_model("model.onnx", ModelOptions())
    torch.onnx.export(WithConstants().eval(), (PIXELS,), "model.onnx", dynamo=False)
    with pytest.raises(BenchbenchError, match="has changed since it was loaded"):
        probed_on(loaded, monkeypatch)
