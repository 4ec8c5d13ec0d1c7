"""What a run does for speed must change neither its answers nor the caller's process."""

import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_tensor

from benchbench import BenchbenchError, evaluate, load_model
from benchbench._core import ranks as host
from benchbench._core.temporary import swapped
from benchbench._eval import tuning
from benchbench._eval.device_model import DeviceModel
from benchbench._eval.prepare.dry_run import synthetic_images
from benchbench._eval.speedups import Runner, _PackedForward, can_pack, fuse_conv_bn_weights, packing
from benchbench._options import RunOptions
from tests.support.networks import ColourReader, Then, seeded, varied
from tests.support.own_sets import own_set, run_own
from tests.support.paths import REPOSITORY
from tests.support.samples import UNNORMALISED, class_folders, read_colours


class Block(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.conv, self.norm, self.use = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), use

    def forward(self, pixels):
        return self.use(self, pixels).mean((2, 3))


def hooked():
    block = Block(lambda self, x: self.norm(self.conv(x)))
    block.conv.register_forward_hook(lambda *given: given[-1])
    return block


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (partial(timm.create_model, "resnet10t"), 14),
        (partial(timm.create_model, "tf_mobilenetv3_small_minimal_100"), 34),
        (partial(Block, lambda self, x: self.norm(self.conv(x))), 1),
        (partial(Block, lambda self, x: self.norm(self.conv(x).relu_())), 0),
        # These uses are too faint for the check of outputs, so only the trace can see them.
        (partial(Block, lambda self, x: self.norm(y := self.conv(x)) + 1e-9 * y), 0),
        (partial(Block, lambda self, x: self.norm(self.conv(x)) + 1e-9 * self.conv(x)), 0),
        (partial(Block, lambda self, x: self.norm(self.conv(x)) + 1e-9 * self.norm(x)), 0),
        (partial(Block, lambda self, x: self.norm(self.conv(x)) + 1e-9 * self.conv.bias.sum()), 0),
        (hooked, 0),
        # Another image may take the other branch.
        (partial(Block, lambda self, x: self.conv(x) if x.amin() > 0.9 else self.norm(self.conv(x))), 0),
        (partial(Block, lambda self, x: self.conv(x) if len(x[x > 2]) else self.norm(self.conv(x))), 0),
        (partial(Block, lambda self, x: self.conv(x) if x.max().item() > 2 else self.norm(self.conv(x))), 0),
    ],
)
def test_batch_norm_folds_where_that_is_sound(build, count):
    network = varied(build())
    model = DeviceModel(load_model(network, input_size=32, **UNNORMALISED), torch.device("cpu"), "fp32")
    tuner = tuning.Tuner(
        model,
        model.classifier.info,
        partial(synthetic_images, 32),
        RunOptions(),
        is_auditable=True,
    )
    speedups = tuner.choose(model, 3).speedups
    assert len(speedups.folds) == count
    pixels = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    expected = network(pixels)
    with model.active():
        runner = Runner(model, speedups, 3)
        with torch.profiler.profile() as profile:
            found = runner(pixels)
        assert torch.equal(model.forward(pixels), expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())
    assert any(event.name == "aten::batch_norm" for event in profile.events()) == (count == 0)
    assert torch.equal(network(pixels), expected)


@pytest.mark.slow
def test_threads_follow_the_cores_and_the_models_cost_and_are_put_back(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("benchbench._eval.model_run.usable_cores", lambda: 2)
    data, before, used = {"imagenet": class_folders("val", [1])}, torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        for name, network, threads in (
            ("idle", ColourReader(), 1),
            ("busy", timm.create_model("resnet10t"), 2),
        ):
            read_colours(
                data, Then(network, lambda out: used.append(torch.get_num_threads()) or out), out=name
            )
            assert (used[-1], torch.get_num_threads()) == (threads, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("max 100000", 64), ("-1 100000", 64)])
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(host, "_CPU_QUOTA_FILES", [[tmp_path / "cpu.max"]])
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert host.usable_cores.__wrapped__() == cores


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets glibc's allocator")
def test_freed_memory_is_kept_only_during_a_run():
    # In a new process, since holes in this one's heap would take the block and hide its release.
    script = """
import ctypes, resource
from benchbench._core.device import keeping_freed_memory

libc = ctypes.CDLL(None)
libc.malloc.restype, size = ctypes.c_void_p, 200 << 20

def resident_after_use():
    ctypes.memset(block := libc.malloc(size), 1, size)
    libc.free(ctypes.c_void_p(block))
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

with keeping_freed_memory():
    during = resident_after_use()
print((during - resident_after_use()) / size)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY)) > 0.5


@pytest.mark.slow
def test_importing_changes_nothing_in_the_process():
    script = """if True:
        import ctypes, os, signal, threading, torch
        def state():
            return dict(os.environ), torch.get_num_threads(), threading.active_count(), signal.getsignal(15)
        before, ctypes.CDLL = state(), None
        import benchbench._api, benchbench._core.ranks, benchbench._eval.evaluate, benchbench._eval.loader
        assert state() == before
    """
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.fixture
def backend(monkeypatch):
    """Dynamo with a stand-in for Inductor, which needs a compiler and half a minute."""
    real = torch.compile
    torch.compiler.reset()
    return lambda function: monkeypatch.setattr(torch, "compile", partial(real, backend=function))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16-checked"])
def test_compiling_happens_once_and_gives_the_same_rows(backend, precision):
    graphs = []
    backend(lambda graph, _: graphs.append(graph) or graph)
    data = {name: class_folders(name, range(11)) for name in ("imagenet", "imagenet-sketch")}
    plain, fast = (
        evaluate(seeded(), data, compile=flag, precision=precision, batch_size=4, out=str(flag))
        for flag in (False, True)
    )
    assert len(graphs) == 1
    for name in data:
        assert fast.predictions(name)["loss"].tolist() == pytest.approx(
            plain.predictions(name)["loss"].tolist()
        )


@pytest.mark.slow
def test_the_ninth_model_is_compiled_too(backend):
    passes = []
    backend(lambda graph, _: lambda *inputs: passes.append(1) or graph(*inputs))
    own_set()
    for width in range(1, 11):
        passes.clear()
        network = nn.Sequential(nn.Conv2d(3, width, 32), nn.Flatten(), nn.Linear(width, 3))
        with torch._dynamo.config.patch(cache_size_limit=8):
            run_own(model=network, compile=True, out=False, batch_size=4)
            assert torch._dynamo.config.cache_size_limit == 8
        assert len(passes) >= 3


def test_a_failure_to_compile_is_refused_before_anything_is_written(backend):
    backend(lambda *_: 1 / 0)
    with pytest.raises(BenchbenchError, match=r"Cannot compile.*Leave compile=True out"):
        evaluate(seeded(), {"imagenet": class_folders("val", [1])}, compile=True, out="run")
    assert not Path("run/run.json").exists()


def test_a_wrong_compilation_is_caught_by_the_audit(backend):
    backend(lambda graph, _: lambda *inputs: [-graph(*inputs)[0]])
    network = varied(Block(lambda self, x: self.norm(self.conv(x))))
    assert_as_the_untouched_model(run_own(own_set(), network, compile=True), network)


class ByStrides(nn.Module):
    """Its outputs depend on the memory layout, but only for images as dull as the test's."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)

    def forward(self, pixels):
        maps = nn.functional.adaptive_avg_pool2d(self.norm(self.conv(pixels)), 2)
        is_dull = (pixels.amin((1, 2, 3)) > 0.2)[:, None]
        return torch.where(is_dull, maps.as_strided((len(maps), 3), (12, 1)), maps[:, 0].flatten(1)[:, :3])


def assert_as_the_untouched_model(result, network):
    pixels = torch.stack([to_tensor(Image.open(file)) for file in sorted(Path("own").glob("*/*"))])
    expected = pytest.approx(network(pixels).softmax(1).amax(1).tolist(), abs=1e-5)
    assert result.predictions("custom")["confidence"].tolist() == expected
    assert result.benchmarks["custom"].audit.failed


def test_a_layout_that_changes_the_outputs_on_real_images_is_dropped():
    network = varied(ByStrides())
    assert_as_the_untouched_model(run_own(own_set(each=40), network, strict=True), network)


def test_folding_that_changes_the_outputs_is_dropped(monkeypatch):
    monkeypatch.setattr(
        "benchbench._eval.speedups.fuse_conv_bn_weights",
        lambda weight, *rest: fuse_conv_bn_weights(weight * 1.01, *rest),
    )
    network = varied(Block(lambda self, x: self.norm(self.conv(x))))
    assert_as_the_untouched_model(run_own(own_set(each=40), network), network)


@pytest.mark.parametrize("no_speedups", [False, True])
def test_speedups_can_be_turned_off(no_speedups):
    seen = []

    def use(self, pixels):
        seen.append((pixels.is_contiguous(), "forward" not in vars(self.norm)))
        return self.norm(self.conv(pixels))

    run_own(own_set(), varied(Block(use)), no_speedups=no_speedups)
    assert ((False, False) in seen, seen[-1]) == (not no_speedups, (True, True))


def test_a_run_without_speedups_does_not_reuse_rows_made_with_them(capsys):
    own_set()
    reused = []
    for no_speedups in (False, True, True, False):
        run_own(no_speedups=no_speedups, quiet=False)
        reused.append("12 stored rows reused" in capsys.readouterr().err)
    assert reused == [False, False, True, True]


needs_onednn = pytest.mark.skipif(not can_pack(), reason="needs oneDNN on x86")


def packed_operators(call):
    with torch.profiler.profile() as profile:
        found = call()
    return found, {event.name for event in profile.events() if event.name.endswith("_pointwise")}


@needs_onednn
@pytest.mark.parametrize("name", ["resnet10t", "test_efficientnet", "test_convnext", "test_vit"])
def test_packed_weights_give_the_models_outputs_for_any_batch_and_are_taken_off_again(name):
    network = varied(timm.create_model(name)).to(memory_format=torch.channels_last)
    pixels = torch.rand(3, 3, 160, 160, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = network(pixels)
        with swapped(packing(network, torch.channels_last)):
            found, used = packed_operators(lambda: torch.cat([network(pixels[:1]), network(pixels[1:])]))
        assert torch.equal(network(pixels), expected)
    assert used == {"mkldnn::_convolution_pointwise", "mkldnn::_linear_pointwise"}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())


@needs_onednn
def test_a_packed_layer_follows_an_edit_of_its_weight_and_passes_gradients():
    layer, ones = nn.Linear(4, 2, bias=False).requires_grad_(False), torch.ones(1, 4)
    layer.weight.fill_(1)
    with swapped(packing(layer, torch.contiguous_format)):
        given = ones.clone().requires_grad_()
        layer(given).sum().backward()
        assert given.grad.tolist() == [[2] * 4]
        with torch.no_grad():
            assert layer(ones).tolist() == [[4, 4]]
            layer.weight.mul_(3)
            assert layer(ones).tolist() == [[12, 12]]


@needs_onednn
def test_a_run_packs_a_large_model_unless_that_changes_its_outputs(monkeypatch):
    def run(**options):
        data = {"imagenet": "val"}
        return packed_operators(lambda: evaluate(seeded(), data, out=False, **UNNORMALISED, **options))

    class_folders("val", [1, 2])
    assert not run()[1]
    monkeypatch.setattr(tuning, "_MIN_GMACS_TO_PACK", 0)
    plain, used = run(no_speedups=True)
    assert not used
    assert run()[1]
    call = _PackedForward.__call__
    monkeypatch.setattr(_PackedForward, "__call__", lambda *given: -call(*given))
    faulty = run()[0]
    assert faulty.benchmarks["imagenet"].audit.failed
    assert list(faulty.predictions("imagenet")["prediction"]) == list(
        plain.predictions("imagenet")["prediction"]
    )
