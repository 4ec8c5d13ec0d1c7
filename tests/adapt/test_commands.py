"""What --adapt refuses, and how the other commands treat an adapted run."""

import json
import statistics
from pathlib import Path

import pytest
import torch
from torch import nn

from benchbench import BenchbenchError, check, compare, evaluate, gate, load_result
from tests.support import adapting
from tests.support.adapting import SETTINGS, TWO_CONDITIONS, Watcher, files, network, run
from tests.support.containers import as_folder

INTERVAL = "leaves out the order of the stream"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quick": True}, "short stream"),
        ({"sample": 10}, "short stream"),
        ({"precision": "bf16"}, "Half precision"),
        ({"precision": "fp16-checked"}, "Half precision"),
        ({"compile": True}, "without speed-ups"),
        ({"benchmarks": "pgd"}, "learn from every query"),
        ({"adapt": "cotta"}, "give norm, tent"),
        ({"adapt": "absent.py:adapt"}, "does not exist"),
        (
            {"adapt": "norm", "model": network(lambda size: nn.GroupNorm(1, size))},
            "nothing to adapt. adapt='tent'",
        ),
        ({"model": network(lambda size: nn.BatchNorm2d(size, affine=False))}, "nothing to adapt"),
        ({"adapt": Watcher, "model": f"{adapting.__file__}:network", "devices": 2}, "as file.py:function"),
    ],
)
def test_what_cannot_be_valid_is_refused_before_anything_is_written(options, message):
    with pytest.raises(BenchbenchError, match=message):
        run(**{"adapt": "tent", "out": "run", **options})
    assert not Path("run").exists()


def _out_of_memory(pixels):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda model: None, "returned NoneType"),
        (lambda model: model.absent, "fails as it adapts.*AttributeError"),
        (lambda model: lambda x: model(x)[9, 9], "fails as it adapts.*IndexError"),
        (lambda model: lambda x: model(x) * torch.nan, "NaN or infinite logits in batch 1 "),
        (lambda model: lambda x: model(x) if len(x) < 8 else _out_of_memory(x), "ran out of memory"),
    ],
)
def test_a_failing_method_stops_the_run_and_no_batch_is_halved(method, message):
    with pytest.raises(BenchbenchError, match=message):
        run(method)


@pytest.mark.parametrize("method", ["norm", "tent"])
def test_a_copy_that_calls_the_original_does_not_pass_for_adapted(method):
    model = network()
    model.forward = lambda pixels: nn.Sequential.forward(model, pixels)
    with pytest.raises(BenchbenchError, match="a closure over the model"):
        run(method, model=model)


def test_a_stream_of_one_batch_gets_a_warning(caplog):
    run("tent", batch_size=41)
    assert "one batch" not in caplog.text
    run("tent", batch_size=42)
    assert "one batch" in caplog.text


def test_a_pack_of_a_sample_is_refused(cli):
    as_folder("own", files())
    assert cli("data", "pack", "custom=own", "--sample=12", "--out=part.parquet")[0] == 0
    with pytest.raises(BenchbenchError, match="pack of a sample"):
        run("norm", {"custom": "part.parquet"})


def test_the_gate_takes_no_adapting_model_or_baseline():
    for baseline, method in ((run(None, out="plain"), "tent"), (run("tent", out="tent"), None)):
        with pytest.raises(BenchbenchError, match="needs its whole stream"):
            gate(network(), baseline, {"custom": "own"}, adapt=method, **SETTINGS)


def test_a_model_that_adapts_by_itself_is_told_about_the_option():
    with pytest.raises(BenchbenchError, match="give the plain model and adapt="):
        run(None, model=network(lambda size: nn.BatchNorm2d(size, track_running_stats=False)))


def test_the_settings_file_names_a_function_beside_it_and_the_command_can_turn_it_off(cli):
    as_folder("project/own", files())
    Path("project/method.py").write_text("def keep(model):\n    return model\n")
    Path("project/eval.toml").write_text(
        f'model = "{adapting.__file__}:network"\ndata = ["custom=own"]\nadapt = "method.py:keep"\n'
        'adapt-reset = "never"\nmean = 0\nstd = 1\ninput-size = 32\nchannels = "rgb"\n'
    )
    code, out, _ = cli("eval", "--config=project/eval.toml", "--out=run")
    assert code == 0
    for text in (out, Path("run/report.md").read_text()):
        assert "adapted by the function keep in batches of 200, never reset, with seed 0" in " ".join(
            text.split()
        )
        assert INTERVAL in " ".join(text.split())
    assert cli("eval", "--config=project/eval.toml", "--adapt=none", "--out=plain")[0] == 0
    assert load_result("run").name == load_result("plain").name + "+keep-continual"


def test_several_models_each_get_their_own_streams(cli):
    as_folder("own", files())
    torch.save(network().state_dict(), "a.pt")
    torch.save(network().state_dict() | {"1.bias": torch.ones(3)}, "b.pt")
    arch = f"{adapting.__file__}:network"
    flags = ["--mean=0", "--std=1", "--input-size=32", "--channels=rgb", "--batch-size=8", f"--arch={arch}"]
    assert cli("eval", "a.pt", "b.pt", "--data=custom=own", "--adapt=Tent", "--out=runs", *flags)[0] == 0
    alone = evaluate("b.pt", {"custom": "own"}, adapt="tent", arch=arch, batch_size=8, out=False, **SETTINGS)
    assert adapting.losses(load_result(next(Path("runs").glob("b-tent*")))) == adapting.losses(alone)


def test_check_pairs_an_adapted_run_with_its_plain_one_and_with_its_own_cut_baseline(cli):
    plain, adapted = run(None, out="plain", **TWO_CONDITIONS), run("norm", out="norm", **TWO_CONDITIONS)
    verdict = check(adapted, plain)
    assert (verdict.name, verdict.baseline) == ("Sequential+norm", "Sequential")
    assert INTERVAL in str(verdict)
    assert cli("baseline", "norm", "--out=cut", "--sample=20")[0] == 0
    assert all(item.value == item.baseline for item in check(adapted, "cut").findings)


def test_seeds_form_a_group_that_pairs_with_the_plain_run_and_is_ranked_apart(cli):
    run(None, out="runs/plain", **TWO_CONDITIONS)
    seeds = [run("norm", out=f"runs/norm-{seed}", seed=seed, **TWO_CONDITIONS) for seed in range(3)]
    comparison = compare("runs/plain", group={"norm": "runs/norm-*"})
    figures = [item.to_dict()["corruptions/top1"] for item in seeds]
    assert f"{statistics.fmean(figures):.2f} ± {statistics.stdev(figures):.2f}" in str(comparison)
    assert not [text for text in comparison.warnings if "differ" in text]
    with pytest.raises(BenchbenchError, match="differ in their adaptation"):
        compare(group={"all": "runs/*"})
    with pytest.raises(BenchbenchError, match="same weights"):
        compare(group={"twice": [seeds[0], seeds[0]]})

    run("tent", out="runs/tent", **TWO_CONDITIONS)
    Path("runs/seed-groups.toml").write_text('format = 1\n[groups]\nnorm = "*+norm"\n')
    assert cli("leaderboard", "runs", "--out=board.md")[0] == 0
    tables = [part for part in Path("board.md").read_text().split("\n### ") if part.startswith("Table")]
    assert [("adapted in batches of 8" in part.split("\n")[0], "+tent" in part) for part in tables] == [
        (False, False),
        (True, True),
    ] * 2
    assert all("norm (3 runs)" in part and INTERVAL in part for part in tables[1::2])
    assert "Sequential+norm (seed 2)" in Path("board.md").read_text()
    assert "adaptation (none against adapted in batches of 8" in tables[0]


def test_answers_under_other_noise_are_never_counted_as_changed():
    plain, adapted = run(None, out="plain", **TWO_CONDITIONS), run("norm", seed=1, **TWO_CONDITIONS)
    answers = json.loads(compare(plain, adapted).render("json"))["answers"]
    assert [item["benchmark"] for item in answers] == ["custom"]
    with pytest.raises(BenchbenchError, match="differ in the seed of their perturbations"):
        check(adapted, plain)
