"""The one screen with which `eval` and `demo` end."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from scipy.stats import binomtest

from benchbench import load_result
from benchbench._core.notices import warn, watched_log
from benchbench._report.run_report import print_result
from benchbench._report.summary import print_summary
from tests.support.made_runs import chances, made_run
from tests.support.paths import REPOSITORY
from tests.support.samples import C_NAMES, NETWORKS, class_folders, corruption_folders

VAL = ["--data", "imagenet=val"]
GOLDEN = sorted(file.parent for file in (REPOSITORY / "tests/golden").glob("*/result.json"))


@pytest.fixture(autouse=True)
def _hundred_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture
def summary(capsys):
    def printed(*results, logged=()):
        capsys.readouterr()
        print_summary(results, logged)
        return capsys.readouterr().out

    return printed


def flat(text):
    return " ".join(text.split())


def screen_lines(text):
    return sum(math.ceil(len(line) / 100) or 1 for line in text.splitlines())


def interval(right, images):
    found = binomtest(right, images).proportion_ci(method="wilson")
    return f"{100 * found.low:.2f} to {100 * found.high:.2f}"


@pytest.mark.slow
def test_val_and_imagenet_c_fit_25_lines_on_both_streams_with_each_assumption_once(cli):
    class_folders("val", [1, 2, 4, 6], shown=[1, 2, 4, 7])
    corruption_folders("c", [1], right_up_to=2)
    shutil.rmtree("c/fog")
    corruption_folders("c", [1], ["fog"], right_up_to=1)
    Path("net.py").write_text("from tests.support.networks import ColourReader as build")
    command = ["eval", "net.py:build", "--mean=0,0,0", "--std=1,1,1", *VAL, "--data", "imagenet-c=c"]
    code, out, err = cli(*command, "--out", "run")
    assert code == 0
    assert screen_lines(err + out) <= 25, err + out
    assert f"top-1 75.00 ({interval(3, 4)})" in out
    assert "Weakest" not in out
    for text in (
        "subset, 4 images",
        "mCE is",
        "AlexNet",
        "Retention divides",
        "centre crop 224",
        "as stored",
    ):
        assert text in out
    assert out.splitlines()[-1].startswith("Report: run/report.html")
    result = load_result("run")
    assert result.model.assumptions
    for text in (*result.model.assumptions, *result.benchmarks["imagenet-c"].warnings):
        assert flat(err + out).count(text) == 1


def test_a_bare_checkpoint_on_real_images_fits_25_lines(cli, real_data):
    torch.save(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), "model.pt")
    data = [f"--data=imagenet={real_data}/imagenet-val", f"--data=imagenet-c={real_data}/imagenet-c"]
    code, out, err = cli("eval", "model.pt", *data)
    assert code == 0
    assert screen_lines(err + out) <= 25, err + out
    assert (err + out).count("Assumed") == 4


def test_details_prints_the_tables_and_stores_the_same_result(cli, capsys):
    class_folders("val", [1, 2])
    command = ["eval", f"{NETWORKS}:small", *VAL, "--out", "run"]
    cli(*command)
    stored = Path("run/result.json").read_text()
    out = cli(*command, "--details")[1]
    print_result(load_result("run"))
    assert out == capsys.readouterr().out
    assert "top-5" in out
    assert cli(*command, "--details", "--json")[1] == stored


def test_the_weakest_corruptions_are_means_over_severities(summary):
    right = np.ones((15, 5, 10), bool)
    right[C_NAMES.index("snow"), 2:] = False
    for name in ("fog", "frost", "pixelate", "contrast"):
        right[C_NAMES.index(name), 4] = False
    text = flat(summary(made_run("run", {"imagenet-c": right.reshape(75, 10)})))
    assert "snow at 40.0, frost at 80.0, fog at 80.0 Figures" in text
    assert "Weakest classes" not in text
    assert "For retention and relative mCE, run it together with the imagenet set." in text
    assert "Retention is" not in text


def test_a_class_that_beats_the_whole_set_is_not_called_weak_for_being_the_only_large_one(summary):
    right = np.arange(91) % 10 == 0
    right[0] = False
    assert "Weakest" not in summary(made_run("run", {"cifar10": right}))


def test_what_was_not_logged_is_printed_and_the_rest_is_counted(summary):
    result = made_run("run", {"imagenet": [True]}, assumptions=["One.", "Two."], warnings=["Random."])
    text = summary(result, logged=["run: One."])
    assert "One." not in text
    for part in ("Assumption: run: Two.", "Warning: run: Random.", "1 assumption above"):
        assert part in text


def test_withheld_figures_and_missing_conditions_are_explained(summary):
    result = made_run("run", {"imagenet-r": np.arange(9) < 4, "imagenet-c": np.ones((5, 3))})
    text = flat(summary(result))
    assert "no figures, as the data lacks 70 conditions; incomplete, 3 images" in text
    assert "For effective robustness, run it together with the imagenet set." in text
    assert "Incomplete: 70 of 75" in text


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)
def test_every_kind_of_benchmark_keeps_its_coverage_geometry_and_warnings(summary, folder):
    result = load_result(folder)
    text = summary(result)
    assert max(map(len, text.splitlines()[:-1])) <= 100
    for benchmark in result.benchmarks.values():
        for part in (f"; {benchmark.coverage}, ", *benchmark.geometry, *benchmark.warnings):
            assert part in flat(text)


def test_a_result_without_rows_has_a_summary_without_classes(summary):
    result = made_run("run", {"cifar10": np.arange(100) < 75})
    assert "Weakest classes, CIFAR-10 top-1: dog at 70.0 (10 images)" in summary(result)
    shutil.rmtree("run/predictions")
    text = summary(result)
    assert "Weakest" not in text
    assert "75.00" in text


def test_several_runs_share_a_table_that_says_where_they_differ(summary):
    name = "[/red]:smile:\x1b"
    first = made_run("a", {"imagenet": np.arange(8) < 6, "imagenet-c": chances(0, 0.5, 8)}, name=name)
    text = summary(first, made_run("b", {"imagenet": np.arange(10) < 5}, input_size=384))
    assert text.count("Model") == 1
    assert re.search(r"\[/red]:smile:\\x1b +75.00", text)
    assert re.search(r"b +50.00 .*not run", text)
    for part in (interval(6, 8), interval(5, 10), "non-standard", "differ in input size and images"):
        assert part in flat(text)
    assert "Report: a/report.html\nReport: b/report.html\n" in text
    assert "benchbench compare . " in text


def test_a_sample_of_a_subset_is_said_to_be_one(cli):
    class_folders("val", [1, 2, 3, 4])
    options = ["--benchmarks", "low-pass", "--low-pass-radii", "5,9", "--sample", 6]
    assert "subset, 6 passes on 4 images" in flat(cli("eval", f"{NETWORKS}:small", *VAL, *options)[1])


def test_several_models_state_a_shared_assumption_once(cli):
    class_folders("val", [1, 2])
    code, out, err = cli("eval", f"{NETWORKS}:small", f"{NETWORKS}:reader", *VAL, "--quiet")
    assert code == 0
    assert (out + err).count("Assumed 224 px input") == 1
    assert "after 'networks.py:small:' also holds for networks.py:reader." in err


def test_a_warning_that_was_held_back_is_logged_even_after_an_error(caplog):
    def run():
        with watched_log(enabled=True):
            for subject, text in ("a1", "a2", "b1", "b3", "c1", "c2"):
                warn(text, subject)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run()
    folded = "What is said above after 'a:' also holds for c."
    assert caplog.messages == ["a: 1", "a: 2", "b: 3", folded, "b: 1"]
