"""The summary that `compare` prints by default, and folders of runs."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchbench import compare
from benchbench._report.compare.tables import paired_interval
from benchbench._results.files import PICTURE_KINDS
from benchbench._results.schema import Sample
from benchbench._stats.paired import Change
from tests.report.test_compare import GOOD, IMAGES, ONE_EACH, POOR, mce_by_image
from tests.report.test_plots import texts
from tests.support.made_runs import chances, made_run

ASSUMED = (
    "The checkpoint does not state its normalisation, so ImageNet's mean and std are assumed. Pass --mean."
)


def clean(right, images=8):
    return {"imagenet": np.arange(images) < right}


def names_of(*runs, **options):
    return [run["name"] for run in json.loads(compare(*runs, **options).render("json"))["runs"]]


@pytest.mark.parametrize("name", ["a", "deit_small_patch16_224.fb_in1k-epoch"])
def test_four_runs_fit_in_30_lines_of_100_columns(cli, name):
    flags = [
        {"imagenet": chances(n, 0.8, 60, 1), "imagenet-c": chances(n, 0.3 + n / 9, 60)} for n in range(4)
    ]
    for number, correct in enumerate(flags):
        made_run(f"runs/{name}{number}", correct, assumptions=[ASSUMED], warnings=["It may be broken."])
    code, out, err = cli("compare", "runs")
    assert code == 0
    assert len(out.splitlines()) <= 30
    assert max(map(len, out.splitlines())) <= 100
    errors = [mce_by_image(correct["imagenet-c"]).mean() for correct in flags]
    assert all(f"{error:.2f}" in out for error in errors)
    assert f"{errors[3] - errors[0]:.2f} better" in out
    assert " ".join(out.split()).count(ASSUMED) == 1
    assert all("It may be broken." in text for text in (out, err))
    assert all(
        words in out for words in ("mCE is the mean", "Retention divides top-1", "subset", "--details")
    )
    # The last line names options, which Python spells otherwise.
    assert out.splitlines()[:-1] == compare("runs").render(details=False).splitlines()[:-1]


@pytest.mark.slow
def test_four_real_checkpoints_fit_in_30_lines(cli, real_data):
    """Real runs add what made ones lack: ReaL top-1, unequal classes and the assumptions of a bare file."""
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    for epoch in range(4):
        torch.save(model.state_dict(), f"resnet18-with-augmentation-epoch{epoch}.pt")
        model.fc.bias.data[epoch] += 1
    data = ["--data", f"imagenet={real_data}/imagenet-val", "--data", f"imagenet-c={real_data}/imagenet-c"]
    assert cli("eval", *Path().glob("*.pt"), *data, "--sample", 150, "--out", "runs")[0] == 0
    lines = cli("compare", "runs")[1].splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 100


def test_details_prints_every_table(cli):
    runs = made_run("good", GOOD), made_run("poor", POOR)
    for flags in (["--details"], ["--format", "table"]):
        assert (
            cli("compare", "good", "poor", *flags)[1] == str(compare(runs)) == compare(runs).render("table")
        )
    assert all(words in str(compare(runs)) for words in ("by corruption", "lost most", "mCE is the mean"))


@pytest.mark.slow
def test_one_reader_of_both_streams_gets_a_warning_once():
    made_run("run", clean(6), warnings=["It may be broken."])
    command = [sys.executable, "-m", "benchbench", "compare", "run"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT).count(b"It may be broken.") == 1


def test_a_change_within_chance_gets_no_verdict(cli):
    made_run("a", clean(50, 100))
    made_run("b", clean(49, 100))
    made_run("c", clean(10, 100))
    out = cli("compare", "a", "b")[1]
    assert "-1.00" in out
    assert not re.search("worse|better", out)
    for format in ("table", "markdown", "latex", "html"):
        assert not re.search('(worse|better) on|class="(worse|better)', compare("a", "b").render(format))
    assert "-40.00 worse" in cli("compare", "a", "c")[1]


def test_an_interval_that_excludes_zero_is_not_rounded_to_it():
    # 0.1 less 1.96 x 0.05 is 0.002.
    assert paired_interval(Change(0, 0.1, 0.05, 10**9, 100)) == "+0.002 to +0.198"
    assert paired_interval(Change(0, 0.097, 0.05, 10**9, 100)) == "+0.00 to +0.19"


def test_a_sample_beside_a_whole_run_stays_marked(cli):
    sample = Sample(seed=7, passes=IMAGES, drawn_from=IMAGES, of_whole_set=True)
    made_run("whole", {"imagenet-c": GOOD["imagenet-c"]})
    made_run("quick", {"imagenet-c": POOR["imagenet-c"]}, shown=ONE_EACH, setup={"sample": sample})
    out = cli("compare", "whole", "quick")[1]
    assert re.search(r"quick +[\d.]+† \(.*, sample\)", out)
    assert re.search(r"quick +\+[\d.]+‡ worse", out)


def test_a_folder_is_in_order_of_epoch_and_otherwise_of_name():
    for folder, epoch in (("best", 9), ("deep/down/last", 10), ("first", 0), (".hidden", 1)):
        made_run(f"runs/{folder}", clean(4), epoch=epoch)
    Path("runs/loop").symlink_to(".")
    Path("runs/again").symlink_to("best")
    compare("runs").write("runs/comparison.json")
    assert names_of("runs") == ["first", "best", "last"]
    for name in ("step10", "step9"):
        made_run(f"runs/{name}", clean(4))
    assert names_of("runs") == ["best", "first", "last", "step9", "step10"]
    assert names_of("runs/step9", "runs/deep") == ["step9", "last"]


def test_a_folder_warns_of_unfinished_runs_and_refuses_damaged_ones(cli):
    for name in "ab":
        made_run(f"runs/{name}", clean(4))
    Path("runs/b/result.json").unlink()
    assert compare("runs").warnings == ["The run in b has no result.json yet, so it is left out."]
    Path("runs/b/result.json").write_text("{")
    assert "Cannot read" in cli("compare", "runs")[2]
    shutil.rmtree("runs")
    Path("runs").mkdir()
    assert "holds no finished run" in cli("compare", "runs")[2]


def test_names_replace_the_runs_own_and_a_folder_says_which_is_which(cli):
    for name in "ab":
        made_run(f"runs/{name}", clean(4))
    assert names_of("runs", names="x, y") == ["x", "y"]
    assert names_of("runs", names=["x, k = 2", "y"]) == ["x, k = 2", "y"]
    assert "a is x; b is y" in cli("compare", "runs", "--names", "x,y")[2]
    for names, message in (("x", "1 name for 2 rows"), ("x,x", "Two rows are named x"), ("x,", "empty name")):
        assert message in cli("compare", "runs", "--names", names)[2]


def test_a_folder_of_checkpoints_is_drawn_against_its_epochs(monkeypatch):
    from benchbench._report.compare import plots

    for epoch, right, images in ((30, 6, 8), (5, 2, 8), (10, 4, 8), (20, 4, 5)):
        made_run(f"runs/e{epoch}", clean(right, images), epoch=epoch)
    lines, draw = [], plots._draw_training

    def watched(*arguments):
        draw(*arguments)
        lines.append(arguments[-1].axes[0].lines[0].get_xydata().tolist())

    monkeypatch.setattr(plots, "_draw_training", watched)
    compare("runs").write("out")
    assert lines == [[[5, 25], [10, 50], [30, 75]]]
    assert {file.suffix[1:] for file in Path("out/plots").iterdir()} == set(PICTURE_KINDS)
    assert "Epoch" in texts("out/plots/robustness-over-training.svg")
    made_run("runs/other", clean(4), arch="vit", epoch=1)
    compare("runs").write("out")
    assert not list(Path("out/plots").iterdir())


def test_plots_show_no_hashes():
    flags = {"imagenet": chances(1, 0.8, 8, 1), "imagenet-c": chances(1, 0.5, 8)}
    for place, name in enumerate(("net", "net", "resnet20-12fca82f", "run-20240101")):
        run = made_run("new", flags, name=name, mean=(place, 0, 0))
        shutil.move("new", f"{name}-{run.identity[:10]}")
    compare(sorted(Path().iterdir())).write("out")
    labels = {text.split(" (subset")[0] for text in texts("out/plots/clean-against-imagenet-c.svg")}
    assert {"net (run 1)", "net (run 2)", "resnet20", "run-20240101"} <= labels
