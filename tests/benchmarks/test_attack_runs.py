"""pgd, autoattack and lipschitz as benchmarks."""

import copy
import math
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn

from benchbench import BenchbenchError
from tests.support import attacked
from tests.support.attacked import PIXELS, SIDE, Brightness, attack, grey_set, margins
from tests.support.networks import Then, varied
from tests.support.paths import REPOSITORY
from tests.support.samples import values

EVAL = ["--data=custom=greys", f"--input-size={SIDE}", "--mean=0,0,0", "--std=1,1,1", "--workers=0"]


@pytest.fixture(autouse=True)
def _greys():
    grey_set()


def convolutional():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = (
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Dropout(),
            nn.Flatten(),
            nn.Linear(144, 2),
        )
        return varied(nn.Sequential(*layers))


def rows_of(result, name="pgd"):
    return result.predictions(name).drop(columns="stamp")


def assert_same_rows(first, second, name="pgd"):
    pd.testing.assert_frame_equal(
        rows_of(first, name), rows_of(second, name), rtol=1e-4, check_categorical=False
    )


@pytest.mark.parametrize(("norm", "unit"), [("linf", 1), ("l2", math.sqrt(PIXELS))])
def test_pgd_breaks_just_the_images_within_eps_of_the_boundary(norm, unit):
    bounds = [levels * unit / 255 for levels in (8, 0, 2)]
    result = attack(pgd_norm=norm, pgd_eps=bounds, pgd_steps=30)
    rows, benchmark = rows_of(result), result.benchmarks["pgd"]
    margin, is_robust = margins(rows), rows["rank"] == 1
    assert is_robust.tolist() == (margin > rows["eps"] * 255 / unit).tolist()
    assert rows["broken_by"][~is_robust].tolist() == np.where(margin < 0, "clean", "pgd")[~is_robust].tolist()
    assert rows["broken_by"][is_robust].isna().all()
    assert [(item.eps, item.correct) for item in benchmark.conditions] == list(
        zip(sorted(bounds), [10, 6, 2], strict=True)
    )
    found = values(result, "pgd")
    assert (found["top1"], found["clean_top1"]) == pytest.approx((100 * 18 / 36, 100 * 10 / 12))
    assert (benchmark.coverage, benchmark.warnings) == ("full", [])


@pytest.mark.parametrize(("precision", "slope"), [("fp32", 1e7), ("bf16", 1e4), ("fp16", 1e-6)])
def test_neither_a_sure_model_nor_low_precision_passes_for_robust(precision, slope):
    model = Brightness(slope=1.0, boundary=0, before=lambda pixels: pixels - 0.5)
    result = attack(Then(model, lambda logits: logits.float() * slope), precision=precision, pgd_eps="8/255")
    assert result.benchmarks["pgd"].conditions[0].correct == 2


def test_an_image_that_only_the_attack_gets_right_is_not_robust():
    # Only a flat image is taken for class 1, and any random start is rough.
    model = Brightness(before=lambda pixels: pixels - 1000 * pixels.flatten(1).std(1).view(-1, 1, 1, 1))
    rows = rows_of(attack(model, pgd_steps=1, pgd_step_size=1e-6, accept="masked-gradients"))
    assert rows[rows["image"] == "0/005-130.png"][["rank", "broken_by"]].to_numpy().tolist() == [[2, "clean"]]


@pytest.mark.parametrize("name", ["pgd", "lipschitz"])
def test_rows_depend_on_the_seed_and_not_on_the_batch(name):
    def run(out, **options):
        return attack(convolutional(), name, out=out, **{f"{name}_steps": 1}, **options)

    first, column = run("a"), "loss" if name == "pgd" else name
    assert_same_rows(first, run("b", batch_size=5), name)
    assert not np.allclose(rows_of(first, name)[column], rows_of(run("c", seed=1), name)[column], rtol=1e-4)


def test_rows_are_reused_only_under_the_same_settings(capsys):
    def reused(**options):
        attack(**{"pgd_eps": "2/255", "pgd_steps": 2, **options})
        return capsys.readouterr().err.splitlines()[-1].partition(" stored row")[0].rpartition(" ")[2]

    attack(pgd_eps="2/255", pgd_steps=2, sample=5)
    assert reused() == "5"
    assert reused(pgd_eps="1/255,2/255") == "12"
    assert Path("run/plots/pgd.csv").exists()
    for other in ({"pgd_steps": 3}, {"pgd_norm": "l2"}, {"pgd_step_size": "1/255"}, {"seed": 1}):
        assert reused(**other) == "images/s)"
    assert reused(pgd_eps="1/255") == "12"
    assert not Path("run/plots/pgd.csv").exists()


def test_quick_deals_the_eps_out_over_the_images():
    rows = rows_of(attack(pgd_eps="1/255,2/255,4/255", quick=True))
    assert rows["image"].is_unique
    assert rows["eps"].value_counts().tolist() == [4, 4, 4]


def test_an_interrupted_attack_resumes():
    batches = []

    def stop_in_the_third_batch(pixels):
        if Path("run/run.json").exists() and len(batches) < 40:
            batches.append(pixels)
            if len(batches) == 40:
                raise KeyboardInterrupt
        return pixels

    with pytest.raises(KeyboardInterrupt):
        attack(Brightness(before=stop_in_the_third_batch), batch_size=4)
    assert 0 < len(pd.read_parquet("run/.benchbench-cache/pgd")) < 12
    resumed = attack(Brightness(before=stop_in_the_third_batch), batch_size=4)
    assert_same_rows(resumed, attack(out="unbroken"))


def test_each_of_two_models_meets_its_own_gradients(cli):
    models = [f"{attacked.__file__}:{name}" for name in ("bright", "shifted")]
    assert cli("eval", *models, *EVAL, "--benchmarks=pgd", "--pgd-eps=8/255", "--out=both")[0] == 0
    for folder, sign, boundary in zip(sorted(Path("both").iterdir()), (1, -1), (127.5, 124.5), strict=True):
        rows = pd.read_parquet(folder / "predictions")
        assert (rows["rank"] == 1).tolist() == (sign * margins(rows, boundary) > 8).tolist()
        assert (rows["broken_by"] == "pgd").any()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses the loopback's name")
def test_two_ranks_leave_the_rows_of_one(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    command = ["eval", f"{attacked.__file__}:bright", *EVAL, "--benchmarks=pgd,lipschitz", "--batch-size=2"]
    command += ["--pgd-steps=1", "--pgd-step-size=1/255", "--device=cpu"]
    assert cli(*command, "--out=one")[0] == cli(*command, "--out=two", "--devices=2")[0] == 0
    pd.testing.assert_frame_equal(*(pd.read_parquet(f"{run}/predictions") for run in ("one", "two")))


def test_the_attack_follows_the_order_of_the_head():
    Path("order.txt").write_text("1\n0\n")
    flipped = attack(
        Then(Brightness(), lambda logits: logits.flip(1)), head_classes="order.txt", out="flipped"
    )
    assert_same_rows(flipped, attack())


def test_a_live_module_is_left_as_found_whatever_the_callers_mode():
    model = convolutional().train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"benchmarks": "pgd,autoattack,lipschitz", "autoattack_attacks": "fab-t", "autoattack_eps": 0.3}
    with torch.inference_mode():
        result = attack(model, **options, compile=True)
        assert torch.is_inference_mode_enabled()
    assert all(module.training for module in model.modules())
    assert all(tensor.requires_grad and tensor.grad is None for tensor in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    # A hook keeps the BatchNorm from being folded.
    model[1].register_forward_hook(lambda *_: None)
    assert_same_rows(result, attack(model, out="unfolded"))


def test_a_batch_that_does_not_fit_is_halved():
    def small_memory(pixels):
        if pixels.requires_grad and len(pixels) > 3:
            raise torch.OutOfMemoryError
        return pixels

    assert_same_rows(attack(Brightness(before=small_memory)), attack(out="whole"))


def test_the_lipschitz_constant_is_a_mean_with_students_interval():
    result = attack(benchmarks="lipschitz", lipschitz_steps=20)
    assert rows_of(result, "lipschitz")["lipschitz"].between(90, 100.1).all()  # The model's slope is 100.

    result = attack(convolutional(), "lipschitz", out="other")
    found, metric = (
        rows_of(result, "lipschitz")["lipschitz"],
        result.benchmarks["lipschitz"].metrics["lipschitz"],
    )
    expected = stats.ttest_1samp(found.astype(float), 0).confidence_interval()
    assert (metric.low, metric.value, metric.high) == pytest.approx(
        (expected.low, found.mean(), expected.high)
    )


def test_autoattack_breaks_just_the_images_within_eps_of_the_boundary():
    options = {"autoattack_attacks": "square,apgd-ce", "autoattack_queries": 20, "autoattack_eps": "4/255"}
    rows = rows_of(attack(benchmarks="autoattack", **options), "autoattack")
    assert (rows["rank"] == 1).tolist() == (margins(rows) > 4).tolist()
    assert set(rows["broken_by"].dropna()) == {"clean", "apgd-ce"}


@pytest.mark.parametrize(
    ("classes", "options", "version"),
    [
        (4, {}, "standard version, 100 steps"),
        (
            4,
            {"autoattack_queries": 9},
            "custom version (apgd-ce + apgd-t + fab-t + square), 100 steps, 9 queries",
        ),
        (4, {"autoattack_attacks": "apgd-t"}, "custom version (apgd-t), 100 steps"),
        (2, {}, "custom version (apgd-ce + fab-t + square)"),
    ],
)
def test_anything_but_the_standard_version_is_labelled_custom(classes, options, version):
    Path("classes.txt").write_text("\n".join(map(str, range(classes))))
    options = {"classes": "classes.txt", "autoattack_eps": 0.4, "autoattack_images": 2, **options}
    result = attack(Brightness(classes=classes), "autoattack", **options)
    assert values(result, "autoattack")["top1"] == 0
    assert version in Path("run/report.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pgd_eps": "1/255,8"}, "pgd_eps=8 looks like 0..255 units.*write 8/255"),
        ({"pgd_eps": 1}, "write 1/255"),
        ({"pgd_eps": 128, "pgd_norm": "l2"}, "write 128/255"),
        ({"pgd_step_size": 2}, "pgd_step_size=2 looks like"),
        ({"benchmarks": "autoattack", "autoattack_eps": 4}, "autoattack_eps=4 looks like"),
        ({"benchmarks": "lipschitz", "lipschitz_eps": "8"}, "lipschitz_eps=8 looks like"),
        *(({"pgd_eps": text}, "such as 0.5 or 8/255") for text in ("4/0", "-1/255", "nan", "four", "4/")),
        ({"benchmarks": "autoattack", "autoattack_attacks": "apgd-t"}, "apgd-t needs 4 classes"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(BenchbenchError, match=message):
        attack(**options)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "cut",
    [
        torch.Tensor.detach,
        torch.no_grad()(torch.clone),
        torch.inference_mode()(torch.clone),
        lambda pixels: torch.from_numpy(pixels.numpy()),
    ],
    ids=["detach", "no_grad", "inference_mode", "numpy"],
)
def test_a_model_without_gradients_is_refused_before_any_benchmark(cut):
    with pytest.raises(BenchbenchError, match="pgd needs gradients, and none lead"):
        attack(Brightness(before=cut), "custom,pgd")
    assert not Path("run").exists()


def test_an_onnx_graph_is_refused():
    from onnx import TensorProto, helper, save_model

    pixels = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", PIXELS])
    graph = helper.make_graph([helper.make_node("Flatten", ["x"], ["y"])], "flat", [pixels], [logits])
    save_model(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "flat.onnx"
    )
    with pytest.raises(BenchbenchError, match="lipschitz needs gradients, and ONNX Runtime gives none"):
        attack("flat.onnx", "lipschitz")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(BenchbenchError, match=r"\[autoattack\] extra"):
        attack(benchmarks="custom,autoattack")
    assert not Path("run").exists()
