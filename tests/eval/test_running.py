"""The forward pass: what is checked before it, its arithmetic, and what it leaves of a live module."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, evaluate, load_model
from benchbench._core.device import choose_device
from tests.support.networks import ColourReader, Then, seeded, small
from tests.support.samples import class_folders, read_colours, val_id, values


@pytest.fixture
def data():
    return {"imagenet": class_folders("val", [1, 2, 3])}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (small(classes=200), "has 200 outputs"),
        (small(classes=1002), "has 1,002 outputs"),
        (nn.Conv2d(3, 4, 32, 32), r"shape \[2, 4, 7, 7\].*head"),
        (nn.Linear(5, 1000), "fails on a 2 x 3 x 224 x 224 batch"),
        (Then(small(), lambda logits: (logits, logits)), "several outputs.*0, 1 with output="),
        (Then(small(), lambda logits: logits * torch.nan), "NaN"),
        (Then(small(), lambda logits: logits + torch.inf), "infinite"),
        (nn.Linear(5, 1000, device="meta"), "no values yet"),
    ],
)
def test_an_unfit_model_is_refused_before_anything_is_written(data, model, message):
    with pytest.raises(BenchbenchError, match=message):
        evaluate(model, data, out="run")
    assert not Path("run").exists()


@pytest.mark.parametrize("benchmark", ["imagenet", "imagenet-r"])
def test_nan_on_one_image_names_it_even_outside_the_mask(benchmark):
    def poison(logits):
        logits[logits.argmax(1) == 4, 999] = torch.nan
        return logits

    with pytest.raises(BenchbenchError, match=f"NaN.*{val_id(4, 3)}"):
        read_colours({benchmark: class_folders("set", [1, 2, 4])}, Then(ColourReader(), poison))


@pytest.mark.parametrize(
    "after",
    [
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: logits.squeeze(),
        lambda logits: logits[:, :, None, None],
        lambda logits: logits.softmax(1),
        lambda logits: logits.log_softmax(1),
    ],
)
def test_other_forms_of_output_give_the_same_rows(data, after):
    plain = read_colours(data, out="plain").predictions("imagenet")
    rows = read_colours(data, Then(ColourReader(), after), batch_size=2).predictions("imagenet")
    assert rows["prediction"].tolist() == [1, 2, 3]
    assert rows["confidence"].tolist() == pytest.approx(plain["confidence"].tolist(), rel=1e-4)


def test_taking_outputs_for_probabilities_is_recorded(data):
    result = read_colours(data, Then(ColourReader(), lambda logits: logits.softmax(1)))
    assert "probabilities" in result.model.assumptions[-1]


def test_a_model_that_calls_view_runs(data):
    model = Then(nn.Conv2d(3, 250, 112, 112), lambda maps: maps.view(len(maps), -1))
    assert evaluate(model, data).benchmarks["imagenet"].images == 3


def test_a_model_that_stays_random_is_flagged(data):
    assert not evaluate(small(), data).model.warnings
    with pytest.raises(BenchbenchError, match="may not repeat"):
        evaluate(Then(small(), nn.functional.dropout), data)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_the_batch_size_backs_off_when_memory_runs_out(caplog, error):
    def with_room_for(images):
        def exhaust(logits):
            if len(logits) > images:
                raise error
            return logits

        return Then(ColourReader(), exhaust)

    data = {"imagenet": class_folders("val", range(21))}
    result = read_colours(data, with_room_for(3), batch_size=16)
    assert result.predictions("imagenet")["prediction"].tolist() == list(range(21))
    assert "goes on with batches of 2" in caplog.text
    with pytest.raises(BenchbenchError, match="ran out of memory"):
        read_colours(data, with_room_for(0), out="other")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_live_module_is_left_as_it_was_found(data, dtype, fails):
    model = small(classes=7 if fails else 1000)
    model(torch.rand(2, 3, 32, 32)).sum().backward()
    model.to(dtype)[3].eval()
    tensors = model.state_dict(keep_vars=True)
    before = copy.deepcopy(model)
    random_state = torch.get_rng_state()
    with pytest.raises(BenchbenchError, match="has 7 outputs") if fails else nullcontext():
        evaluate(model, data)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    for key, original in before.state_dict().items():
        now = model.state_dict(keep_vars=True)[key]
        assert now is tensors[key]
        assert (now.dtype, now.stride()) == (original.dtype, original.stride())
        assert torch.equal(now, original)
    assert all(parameter.requires_grad and parameter.grad is not None for parameter in model.parameters())


def test_a_buffer_that_counts_calls_is_put_back(data):
    model = small()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] + 0 * module.calls.add_(1))
    evaluate(model, data)
    assert model.calls == 0


def test_a_module_that_rewrites_its_weights_in_eval_mode_is_put_back(data):
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -0.1 if mode else 0.1
                self.merged = not mode
            return super().train(mode)

    model = small()
    model[-1] = Merging(32, 1000)
    before = model[-1].weight.clone()
    evaluate(model, data)
    assert torch.equal(model[-1].weight, before)
    assert not model[-1].merged


def test_a_module_in_training_mode_is_scored_in_eval_mode_under_any_wrapper(data):
    expected = evaluate(seeded().eval(), data, out="plain").predictions("imagenet")["loss"].tolist()
    wrapped = [
        seeded(),
        nn.DataParallel(seeded()),
        torch.compile(seeded(), backend="eager"),
        load_model(seeded()),
    ]
    for number, model in enumerate(wrapped):
        assert evaluate(model, data, out=f"run{number}").predictions("imagenet")["loss"].tolist() == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_frozen_module_runs_and_an_exported_one_is_explained(data):
    frozen = torch.jit.freeze(torch.jit.script(seeded().eval()))
    assert evaluate(frozen, data).benchmarks["imagenet"].images == 3
    exported = torch.export.export(seeded().eval(), (torch.rand(2, 3, 224, 224),)).module()
    with pytest.raises(BenchbenchError, match="exported from"):
        evaluate(exported, data)


def tf32_is_on():
    if hasattr(torch.backends.cudnn, "conv"):
        return [
            part.fp32_precision == "tf32" for part in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)
        ]
    return [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32]


def test_fp32_means_fp32_whatever_the_caller_has_set(data):
    seen = []
    model = Then(small(), lambda logits: seen.append((logits.dtype, *tf32_is_on())) or logits)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert evaluate(model, data).precision == "fp32"
        assert tf32_is_on() == [True, True]
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {(torch.float32, False, False)}


SWITCHES = """if True:
    import torch
    from benchbench._core.device import tf32

    backends = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul

    def behaviour():
        own, found = backends.fp32_precision, []
        for backends.fp32_precision in ("none", "ieee", "tf32", own):
            found.append([switch.fp32_precision for switch in switches])
        return found

    for setting in (
        "pass",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('high')",
        "backends.cudnn.conv.fp32_precision = 'tf32'",
    ):
        exec(setting)
        before = behaviour()
        for allowed in (False, True):
            with tf32(allowed):
                assert {switch.fp32_precision for switch in switches} == {"tf32" if allowed else "ieee"}
                assert backends.cudnn.allow_tf32 == allowed
            assert behaviour() == before, setting
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9's switches")
def test_each_tf32_switch_inherits_afterwards_as_it_did_before():
    # In a new process, since a switch that has been written cannot be made new again.
    assert subprocess.run([sys.executable, "-c", SWITCHES], check=False).returncode == 0


def test_reduced_precision_is_used_and_recorded(data):
    seen = []
    model = Then(small(), lambda logits: seen.append(logits.dtype) or logits)
    assert evaluate(model, data, precision="bf16", device="cpu").precision == "bf16"
    assert seen[-1] == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "Cannot use the device 'cuda:99'"),
        ({"device": "gpu"}, "Cannot use the device 'gpu'.* names are cuda"),
        ({"device": "cpu", "precision": "tf32"}, "cannot compute in tf32"),
        ({"batchsize": 2}, "Did you mean batch_size"),
    ],
)
def test_impossible_settings_are_refused(data, options, message):
    with pytest.raises(BenchbenchError, match=message):
        evaluate(small(), data, **options)


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_cuda_is_preferred_to_mps_and_mps_to_the_cpu(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: torch.ones(1))
    assert choose_device("auto").type == chosen


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (3, 4), (100, 1)])
def test_batch_size_and_workers_change_no_row(batch_size, workers):
    data = {"imagenet": class_folders("val", range(20))}
    result = read_colours(data, batch_size=batch_size, workers=workers)
    assert result.predictions("imagenet")["prediction"].tolist() == list(range(20))
    assert values(result, "imagenet")["top1"] == 100
